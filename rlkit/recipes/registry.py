"""Finding a recipe by its name, and the policy of a run."""

import importlib
import os
from contextlib import closing
from dataclasses import fields
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from rlkit._keys import suggest
from rlkit.training import RunConfig, load
from rlkit.training.run_folder import read_settings

ALGORITHMS = (
    "a2c", "bc", "bear", "cql", "ddpg", "diffuser", "dqn", "impala", "iql", "mappo", "plas", "ppo",
    "ppo-lag", "redq", "reinforce", "sac", "td3", "td3bc",
)  # fmt: skip


def find_recipe(algorithm: str) -> ModuleType:
    """The module of an algorithm."""
    if algorithm not in ALGORITHMS:
        raise ValueError(
            f"There is no algorithm {algorithm!r}.{suggest(str(algorithm), ALGORITHMS)} "
            f"The algorithms are {', '.join(ALGORITHMS)}."
        )
    return importlib.import_module(f"rlkit.recipes.{algorithm.replace('-', '_')}")


def read_config(folder: Path, **changes: Any) -> RunConfig:
    """The settings of the run in `folder`, with `changes`."""
    algorithm, settings = read_settings(folder)
    recipe = find_recipe(algorithm)
    known = [field.name for field in fields(recipe.Config)]
    if odd := [name for name in {**settings, **changes} if name not in known]:
        raise ValueError(f"{algorithm} has no setting {odd[0]!r}.{suggest(odd[0], known)}")
    if "env" not in settings:
        raise ValueError(f"{folder / 'config.json'} names no env.")
    config: RunConfig = recipe.Config(**settings | changes)
    return config


def load_policy(run: str | os.PathLike[str], **changes: Any) -> tuple[nn.Module, RunConfig]:
    """The policy of a run folder, which takes raw observations, and the run's settings.

    It is on the CPU, unless `changes` to the settings name another `device`.
    """
    folder = Path(run)
    config = read_config(folder, **{"device": "cpu", **changes})
    if not (folder / "checkpoint").exists():
        raise FileNotFoundError(f"{folder} has no checkpoint yet.")
    policy = untrained_policy(config)
    load(folder / "checkpoint", policy=policy)
    return policy, config


def untrained_policy(config: RunConfig) -> nn.Module:
    """The policy that a run with these settings starts from."""
    recipe = find_recipe(config.algorithm)
    policy: nn.Module
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        if hasattr(recipe, "make_policy"):
            policy = recipe.make_policy(config).to(config.device).eval()
        else:
            with closing(recipe.make_collector(config)) as collector:
                policy = collector.inference_policy()
    return policy
