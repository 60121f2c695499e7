"""A pytest plugin that runs the cases it is told to, and times a round only when its turn comes.

Its `benchmark` fixture stands in for pytest-benchmark's, so the same files serve both.
"""

import os
from multiprocessing.connection import Connection

import pytest
from _pytest.runner import runtestprotocol

from benchmarks.harness import conditions

ROUNDS, SECONDS_PER_ROUND = 31, 0.02  # For a case that does not say how to time it.

_driver = Connection(int(os.environ.pop("BENCHMARK_DRIVER")))


class Turns:
    def __init__(self, timer):
        self.timer, self.extra_info = timer, {}

    def __call__(self, target, *args, **kwargs):
        target(*args, **kwargs)
        calls, start = 0, conditions.now()
        while conditions.now() < start + SECONDS_PER_ROUND:
            target(*args, **kwargs)
            calls += 1
        return self.pedantic(target, args, kwargs, rounds=ROUNDS, iterations=calls)

    def pedantic(
        self, target, args=(), kwargs=None, setup=None, rounds=1, warmup_rounds=0, iterations=1
    ):
        def one_round():
            positional, named = (setup and setup()) or (args, kwargs or {})
            start = self.timer()
            for _ in range(iterations):
                result = target(*positional, **named)
            return result, (self.timer() - start) / iterations

        for _ in range(warmup_rounds):
            one_round()
        _driver.send(("ready", rounds))
        result = None
        while _driver.recv() == "round":
            result, seconds = one_round()
            _driver.send(("timed", seconds))
        return result


@pytest.fixture
def benchmark(request):
    marker = request.node.get_closest_marker("benchmark")
    turns = Turns((marker.kwargs if marker else {}).get("timer", conditions.now))
    request.node.extra_info = turns.extra_info
    return turns


def pytest_configure(config):
    config.addinivalue_line("markers", "benchmark: the group and the timer of a case")


def pytest_runtestloop(session):
    items = {item.nodeid.removeprefix("benchmarks/"): item for item in session.items}
    _driver.send(("cases", list(items)))
    while (name := _driver.recv()) is not None:
        reports = runtestprotocol(items[name], log=False)
        bad = next((report for report in reports if not report.passed), None)
        if bad is None:
            _driver.send(("passed", items[name].extra_info))
        else:
            _driver.send((bad.outcome, bad.longrepr[-1] if bad.skipped else bad.longreprtext))
    return True
