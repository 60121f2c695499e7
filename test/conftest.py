import pytest

from rlkit.graphs import capture, loops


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


@pytest.fixture
def native_turns(monkeypatch):
    """Holds the count of turns that each call of a native loop was asked for."""
    counts, run = [], loops.Part.run

    def spy(self, turn, count=1):
        counts.append(count)
        return run(self, turn, count)

    monkeypatch.setattr(loops.Part, "run", spy)
    return counts
