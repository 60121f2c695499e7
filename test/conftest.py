import pytest

from rlkit.graphs import capture


@pytest.fixture
def captured_devices(monkeypatch):
    """Makes the meta device capture, as a GPU does. Holds the devices of all that was captured."""
    devices = set()

    def spy(code, arguments):
        results = code(arguments)
        devices.update(tensor.device.type for tensor in (*arguments, *results))
        return (lambda: None), results

    monkeypatch.setenv("RLKIT_BACKEND", "trace")
    monkeypatch.setitem(capture.CAPTURERS, "meta", spy)
    return devices
