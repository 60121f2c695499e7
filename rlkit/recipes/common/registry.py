"""Finding a recipe by its name, and the policy of a run."""

import importlib
import os
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from rlkit._keys import suggest
from rlkit._seeding import seeded
from rlkit.collectors import InferencePolicy
from rlkit.envs import EnvSpecs, Predictor
from rlkit.recipes.common.offline import OfflineConfig
from rlkit.training import RunConfig, SavedRun, load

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
    saved = SavedRun(folder)
    config: RunConfig = saved.config(find_recipe(saved.algorithm).Config, **changes)
    return config


def load_policy(run: str | os.PathLike[str], **changes: Any) -> tuple[Any, RunConfig]:
    """The policy of a run folder, which takes raw observations, and the run's settings.

    The policy is a module from TensorDict to TensorDict, and has `predict(observation, info=None)`
    and `reset()` for a loop of your own. The env is not built. The policy is on the CPU, unless
    `changes` to the settings name another `device`.
    """
    folder = Path(run)
    config = read_config(folder, **{"device": "cpu", **changes})
    if not (folder / "checkpoint").exists():
        raise FileNotFoundError(f"{folder} has no checkpoint yet.")
    policy = untrained_policy(config, trained_specs(folder, config))
    load(folder / "checkpoint", policy=policy)
    return policy, config


def trained_specs(folder: Path, config: RunConfig) -> EnvSpecs:
    """The specs of the raw env that the run in `folder` was trained on."""
    saved = SavedRun(folder)
    if (specs := saved.specs()) is not None:
        return specs
    # Release 0.1 stored none. Another backend may order the observations differently.
    backend = saved.settings.get("backend", "auto")
    with seeded(None), replace(config, backend=backend).make_env(1) as env:
        return env.specs


def untrained_policy(config: RunConfig, specs: EnvSpecs) -> nn.Module:
    """The policy that a run with these settings starts from, on an env with these specs."""
    recipe, config = find_recipe(config.algorithm), replace(config)
    config.stored_specs = specs
    policy: Any
    with seeded(config.seed):
        if hasattr(recipe, "make_policy"):
            policy = recipe.make_policy(config).to(config.device)
            policy = (config.acting(policy) if isinstance(config, OfflineConfig) else policy).eval()
        else:
            with closing(recipe.make_collector(config)) as collector:
                policy = collector.inference_policy()
    if not isinstance(policy, InferencePolicy):  # It keeps its class: a planner can be asked.
        predictor = Predictor(policy, specs)
        policy.predict, policy.reset = predictor.predict, predictor.reset
    return policy
