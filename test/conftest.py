import pytest

from rlkit.graphs import loops
from rlkit.graphs.cuda.capture import CAPTURERS


@pytest.fixture
def captures(monkeypatch):
    """Makes the CPU capture, and holds a count of replays for each graph that any device captures.

    Like a CUDA graph, the stand-in knows only its own memory, and overwrites its last results.
    """
    replays = []

    def stand_in(work, device, generators):
        results = []

        def replay():
            new = work()
            results.extend(new[len(results) :])
            return [result.copy_(value) for result, value in zip(results, new, strict=True)]

        return replay

    def counting(capturer):
        def capture(*arguments):
            replay, number = capturer(*arguments), len(replays)
            replays.append(0)

            def counted():
                replays[number] += 1
                return replay()

            return counted

        return capture

    monkeypatch.setitem(CAPTURERS, "cpu", counting(stand_in))
    monkeypatch.setitem(CAPTURERS, "cuda", counting(CAPTURERS["cuda"]))
    return replays


@pytest.fixture
def captured_devices(monkeypatch):
    """Makes the meta device capture, as a GPU does. Holds the devices of all that was captured."""
    devices = set()

    def spy(work, device, generators):
        results = work()
        devices.update({device.type, *(tensor.device.type for tensor in results)})
        return lambda: results

    monkeypatch.setenv("RLKIT_BACKEND", "trace")
    monkeypatch.setitem(CAPTURERS, "meta", spy)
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
