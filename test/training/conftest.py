"""Tiny runs, and the comparison of two run folders."""

import csv
import json
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from rlkit.recipes.common.registry import find_recipe
from rlkit.training import Run, read_checkpoint
from rlkit.training.checkpoints.folder import read_manifest

# An eager collector forgets "known" when it loads, and finds it out again with its next step.
INCIDENTAL = ("train_seconds", "compile_seconds", "out", "saves", "known")
# Unused entropy: in a simulator before its seed.
UNUSED = ("anchor",)


@pytest.fixture
def tiny(tmp_path, monkeypatch):
    """Settings for eight batches, in which an off-policy recipe's buffer wraps."""
    monkeypatch.setattr("rlkit.training.runs.run.plot_curve", lambda *arguments: None)

    def make(algorithm="ppo", env="CartPole-v1", out="run", **changes):
        recipe = find_recipe(algorithm)
        settings = {
            "frames": 128, "num_envs": 2, "steps": 8, "hidden_sizes": (8,), "backend": "native",
            "eval_episodes": 1, "compile": False, "progress": False, "out": str(tmp_path / out),
            "init_random_frames": 16, "batch_size": 8, "updates_per_frame": 0.125,
            "buffer_size": 40, "epochs": 1, "minibatch_size": 8,
        }  # fmt: skip
        known = {name: value for name, value in settings.items() if hasattr(recipe.Config, name)}
        return recipe.defaults(env, **known | changes)

    return make


@pytest.fixture
def at_frame(monkeypatch):
    """`at_frame(n, action)` acts once, while the batch that ends with frame n is being learned."""
    actions, batches = {}, Run.batches

    def spy(self, *args, **kwargs):
        for batch in batches(self, *args, **kwargs):
            actions.pop(self._history.done, lambda: None)()
            yield batch

    monkeypatch.setattr(Run, "batches", spy)
    # A shell starts its background jobs with Ctrl-C ignored.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield actions.__setitem__
    signal.signal(signal.SIGINT, previous)


def _comparable(value):
    if isinstance(value, torch.Tensor | np.ndarray):
        array = np.asarray(value)
        return str(array.dtype), array.shape, array.tobytes()
    if isinstance(value, dict):
        return {k: _comparable(v) for k, v in value.items() if k not in INCIDENTAL + UNUSED}
    return list(map(_comparable, value)) if isinstance(value, list | tuple) else value


def _contents(folder):
    found = {}
    for path in [folder / "checkpoint", *folder.glob("ranks/*")]:
        owner = path.name.partition("-")[0]
        found |= {(owner, name): state for name, state in read_checkpoint(path).items()}
        generators = load_file(path / read_manifest(path)["random"]["file"])
        found[owner, "generator"] = generators["0:random['cpu']"]
    with (folder / "metrics.csv").open() as file:
        found["metrics"] = list(csv.DictReader(file))
    found["summary"] = json.loads((folder / "summary.json").read_text())
    return _comparable(found)


def _differences(first, second, where=""):
    if isinstance(first, list) and isinstance(second, list):
        first, second = dict(enumerate(first)), dict(enumerate(second))
    if isinstance(first, dict) and isinstance(second, dict) and first.keys() == second.keys():
        for key in first:
            yield from _differences(first[key], second[key], f"{where}/{key}")
    elif first != second:
        yield where


@pytest.fixture
def run_contents():
    """Every byte of state, every row and every figure of a run folder, apart from timings."""
    return lambda folder: _contents(Path(folder))


@pytest.fixture
def assert_same_run(run_contents):
    def check(first, second):
        assert list(_differences(run_contents(first), run_contents(second))) == []

    return check
