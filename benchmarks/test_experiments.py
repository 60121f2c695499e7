"""Whole commands, with their imports: a sweep of short runs, and a comparison of many.

The sweep's peer is one process for each core, which trains its share of the same runs back to back.
The peer's time over the sweep's is the share of the cores that the sweep puts to use.
"""

import csv
import json
import shutil
import subprocess
import sys
from contextlib import ExitStack, chdir
from unittest import mock

import numpy as np
import pytest

from benchmarks.harness import conditions
from benchmarks.harness.conditions import sized
from benchmarks.test_training import CARTPOLE
from rlkit.cli import main
from rlkit.recipes import ppo

CORES, RUNS = 2, sized(24, 2)
SETTINGS = {
    **CARTPOLE,
    "normalize_observations": False,
    "normalize_rewards": False,
    "frames": sized(20_000, 256),
    "eval_episodes": sized(10, 1),
    "compile": sized(True, False),
    "backend": sized("auto", "gymnasium"),
}
LOOP = """
import gc, json, sys
gc.disable()
from rlkit.recipes.common.registry import find_recipe
gc.freeze()
gc.enable()
recipe, settings = find_recipe(sys.argv[1]), json.loads(sys.argv[2])
for seed in sys.argv[3:]:
    config = recipe.defaults("CartPole-v1", seed=int(seed), out=seed, progress=False, **settings)
    recipe.train(config)
"""


def run_all(commands, folder):
    """Run Python with these arguments, all at once. Cases that are only checked skip its start."""
    if conditions.tiny:
        for mode, code, *arguments in commands:
            with chdir(folder), mock.patch("sys.argv", [mode, *arguments]):
                assert not (main(arguments) if mode == "-m" else exec(code, {}))
        return
    with ExitStack() as stack:
        options = {"cwd": folder, "stdout": subprocess.DEVNULL}
        jobs = [subprocess.Popen([sys.executable, *each], **options) for each in commands]
        assert [stack.enter_context(job).wait() for job in jobs] == [0] * len(jobs)


@pytest.mark.benchmark(group="24 short runs of PPO on two cores")
@pytest.mark.parametrize("case", ["sweep", "back to back"])
def test_short_runs(benchmark, case, tmp_path_factory):
    seeds = [str(seed) for seed in range(100, 100 + RUNS)]
    if case == "sweep":
        flags = [word for n, value in SETTINGS.items() for word in (f"--{n}", str(value))]
        flags += ["--jobs", str(CORES), "--no-progress", "--out", ".", "--seeds", *seeds]
        commands = [["-m", "rlkit", "sweep", "ppo", "CartPole-v1", *flags]]
    else:
        commands = [
            ["-c", LOOP, "ppo", json.dumps(SETTINGS), *seeds[n::CORES]] for n in range(CORES)
        ]

    def train():
        run_all(commands, folder := tmp_path_factory.mktemp("runs"))
        return folder

    assert len(list(benchmark.pedantic(train, rounds=3).glob("*/summary.json"))) == RUNS


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    """A real run with a full table of metrics."""
    folder = tmp_path_factory.mktemp("template")
    small = {"num_envs": 4, "steps": 8, "epochs": 1, "eval_episodes": 1, "compile": False}
    small |= {"frames": sized(6400, 320), "backend": "gymnasium", "progress": False}
    ppo.train(ppo.defaults("CartPole-v1", out=str(folder), **small))
    return folder


@pytest.mark.benchmark(group="rlkit compare, with 5 variants on 4 tasks")
@pytest.mark.parametrize("runs", [100, 1000])
def test_compare(benchmark, runs, template, tmp_path):
    generator, runs = np.random.default_rng(0), sized(runs, 4)
    config, summary = (
        json.loads((template / f"{n}.json").read_text()) for n in ("config", "summary")
    )
    for number in range(runs):
        folder = shutil.copytree(template, tmp_path / str(number))
        task, variant, seed = number % 4, number // 4 % 5, number // 20
        changes = {"env_kwargs": {"task": task}, "lr": (variant + 1) / 100, "seed": seed}
        (folder / "config.json").write_text(json.dumps(config | changes))
        score = {"eval_return": generator.normal(variant)}
        (folder / "summary.json").write_text(json.dumps(summary | score))

    benchmark.pedantic(run_all, ([["-m", "rlkit", "compare", "."]], tmp_path), rounds=3)
    with open(tmp_path / "compare.csv") as file:
        rows = [row for row in csv.DictReader(file) if row["task"] != "overall"]
    assert sum(int(row["runs"]) for row in rows) == runs
