import json
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from rlkit.cli import main
from rlkit.experiments import processes
from rlkit.recipes.common.registry import find_recipe
from rlkit.training.runs.saved import settings_of

RECIPE = """
import os, signal, time, warnings
from dataclasses import dataclass
from pathlib import Path

from rlkit.recipes import ppo
from rlkit.recipes.ppo import make_collector

STARTED = []


@dataclass(kw_only=True)
class Config(ppo.Config):
    algorithm = "mine"
    fault: str = "none"


def defaults(env, **changes):
    return Config.tuned(env, {"CartPole": {"lr": 0.002}}, **changes)


def train(config, callback=None):
    STARTED.append(config.seed)

    def turn(row):
        with open("turns", "a") as file:
            print(os.getpid(), len(STARTED), config.seed, row["frames"], file=file)
        if config.fault == "warning":
            warnings.warn("Mind the gap.")
        if config.fault == "error" and not Path("mended").exists():
            raise ZeroDivisionError("The plant blew up")
        if config.fault.startswith("SIG"):
            signal.raise_signal(getattr(signal, config.fault))
        if row["frames"] == 32 and Path(f"hold-{config.seed}").exists():
            Path(f"held-{os.getpid()}").touch()
            while Path(f"hold-{config.seed}").exists():
                time.sleep(0.01)

    return ppo.train(config, turn)
"""


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    # Other tests may have used Polars, but these runs do not, and a new interpreter takes seconds.
    monkeypatch.setattr(processes, "_can_fork", lambda job: job.threads == 1)
    yield
    sys.modules.pop("mine", None)


@pytest.fixture
def mine():
    """A recipe. Its runs note each turn, can fail, and wait while a file `hold-SEED` exists."""
    Path("mine.py").write_text(RECIPE)
    return Path("mine.py")


@pytest.fixture
def turns():
    """For each turn of `mine`: the process, the runs that it has seen, the seed and the frames."""
    return lambda: [tuple(map(int, n.split())) for n in Path("turns").read_text().splitlines()]


@pytest.fixture
def tiny():
    sizes = "--frames 64 --num-envs 2 --steps 8 --epochs 1 --minibatch-size 16 --hidden-sizes 8"
    others = "--eval-episodes 1 --max-episode-steps 20 --backend gymnasium --no-compile"
    return f"{sizes} {others} --no-progress".split()


@pytest.fixture
def until():
    def wait(condition, seconds=120):
        deadline = time.monotonic() + seconds
        while not (result := condition()):
            assert time.monotonic() < deadline, "It never came about."
            time.sleep(0.02)
        return result

    return wait


@pytest.fixture
def held(until):
    """Waits until so many more runs of `mine` are held, and returns their processes."""

    def wait(count):
        until(lambda: len(list(Path().glob("held-*"))) == count)
        files = list(Path().glob("held-*"))
        for file in files:
            file.unlink()
        return [int(file.name.removeprefix("held-")) for file in files]

    return wait


@pytest.fixture
def in_background():
    """Starts a command in a fork, and returns its process."""
    started = []

    def start(arguments):
        if not (process := os.fork()):
            try:
                signal.signal(signal.SIGINT, signal.default_int_handler)
                os._exit(main(arguments))
            finally:
                os._exit(99)
        started.append(process)
        return process

    yield start
    for process in started:
        with suppress(ChildProcessError):
            if not os.waitpid(process, os.WNOHANG)[0]:
                os.kill(process, signal.SIGKILL)
                os.waitpid(process, 0)


@pytest.fixture
def write_run():
    """Writes the files of a run that was never trained. It has finished if it has a score."""

    def write(algorithm, env, seed, score=0.0, *, edit=None, summary=None, **changes):
        config = find_recipe(algorithm).defaults(env, seed=seed, **changes)
        folder = Path(f"runs/{len(list(Path().glob('runs/*'))):03}")
        folder.mkdir(parents=True)
        settings = settings_of(config) | {"format_version": 1, "backend": "gymnasium"}
        (folder / "config.json").write_text(json.dumps(settings | (edit or {})))
        (folder / "metrics.csv").write_text(f"frames,train_return\n10,0\n20,{score or 0}\n")
        if score is not None:
            (folder / "summary.json").write_text(json.dumps(summary or {"eval_return": score}))
        return folder

    return write
