"""Two ranks of PPO on HalfCheetah, one core each, beside two independent runs on those cores."""

import os
from pathlib import Path

import pytest

import rlkit
from benchmarks.harness import ranks
from benchmarks.harness.conditions import count_only, now, sized

pytestmark = pytest.mark.benchmark(group="PPO on HalfCheetah, two processes")


@pytest.mark.parametrize("case", ranks.CASES)
def test_two_processes(benchmark, case):
    pytest.importorskip("envpool")
    if not hasattr(os, "sched_getaffinity") or len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two cores that it can pin processes to")

    def train():
        began = now()
        count_only(ranks.train(case, sized(20, 1), Path(rlkit.__file__).parents[1]), since=began)

    benchmark.pedantic(train, rounds=3)
