import itertools
from pathlib import Path

import pytest

from rlkit.recipes.common.registry import find_recipe

TINY = {
    "frames": 64, "num_envs": 2, "steps": 16, "epochs": 1, "minibatch_size": 16,
    "init_random_frames": 32, "updates_per_frame": 0.25, "batch_size": 8, "buffer_size": 200,
    "updates": 4, "curve_points": 0, "hidden_sizes": (8,), "channels": (2,), "eval_episodes": 2,
    "compile": False, "progress": False,
}  # fmt: skip


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(Path(__file__).parent)
    monkeypatch.setattr("rlkit.training.runs.run.plot_curve", lambda *_: None)  # It takes longest.


@pytest.fixture
def tiny():
    """The settings of a run of a few updates, each in a new folder."""
    numbers = itertools.count()

    def config(algorithm, env, **changes):
        recipe = find_recipe(algorithm)
        small = {k: v for k, v in TINY.items() if k in recipe.Config.__dataclass_fields__}
        return recipe.defaults(env, **small | {"out": f"run{next(numbers)}"} | changes)

    return config


@pytest.fixture
def train(tiny):
    """Makes such a run, and gives its summary."""

    def run(algorithm, env, **changes):
        return find_recipe(algorithm).train(tiny(algorithm, env, **changes))

    return run
