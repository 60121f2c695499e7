"""The tools that time benchmarks in turns. A fake clock stands in for time."""

import pytest

from benchmarks.harness.commits import verdict
from benchmarks.harness.comparisons import COMPARISONS
from benchmarks.harness.turns import ROOT, Worker, race

CASES = """
import itertools, pathlib, pytest

clock = itertools.count(step=6)

@pytest.mark.benchmark(timer=lambda: next(clock))
@pytest.mark.parametrize(("name", "rounds"), [("a", 4), ("b", 2)])
def test_case(benchmark, name, rounds):
    def note():
        with pathlib.Path(__file__).with_name("order").open("a") as file:
            return file.write(name)

    assert benchmark.pedantic(note, rounds=rounds, iterations=2) == 1

def test_wrong(benchmark):
    assert benchmark.pedantic(int) == 1

def test_absent(benchmark):
    pytest.importorskip("no_such_peer")
"""


@pytest.mark.slow
def test_rounds_are_mixed_and_faults_are_reported(tmp_path):
    (tmp_path / "test_cases.py").write_text(CASES)
    with Worker(folder=tmp_path) as one, Worker(folder=tmp_path) as other:
        a, b, wrong, absent = one.cases
        assert [result.seconds for result in race([(one, a), (other, b)])] == [[3] * 4, [3] * 2]
        failed, skipped = race([(one, wrong), (other, absent)])
    assert (tmp_path / "order").read_text() == "aabbaaaabbaa"
    assert (failed.outcome, skipped.outcome) == ("failed", "skipped")
    assert "assert 0 == 1" in failed.problem


def test_every_comparison_names_cases_that_exist():
    with Worker(ROOT) as worker:
        assert {case for each in COMPARISONS for case in each.cases} <= set(worker.cases)


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        ([1.3, 1.4, 1.5], "slower"),
        ([0.7, 0.8, 0.9], "faster"),
        ([1.1, 1.5, 1.6], "within noise"),
        ([0.5, 0.6, 1.05], "within noise"),
    ],
)
def test_a_change_counts_only_beyond_the_spread_of_launches(after, expected):
    assert expected in verdict([1.0, 1.1, 1.2], after)
    assert verdict([1.0, 1.0, 1.0], [1.02, 1.02, 1.03]) == "within noise"
