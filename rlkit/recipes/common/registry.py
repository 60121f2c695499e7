"""Finding a recipe by its name, and the policy of a run."""

import importlib
import os
import pkgutil
import sys
from contextlib import closing
from dataclasses import fields, replace
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from rlkit._keys import suggest
from rlkit._seeding import seeded
from rlkit.collectors import InferencePolicy
from rlkit.envs import EnvSpecs, Predictor
from rlkit.envs.names import find, stored_in
from rlkit.recipes.common.offline import OfflineConfig
from rlkit.training import RunConfig, SavedRun, load, read_checkpoint
from rlkit.training.runs.origin import other_behaviour

ALGORITHMS = tuple(
    module.name.replace("_", "-")
    for module in pkgutil.iter_modules([str(Path(__file__).parents[1])])
    if not module.ispkg
)
_WAYS_OUT = (
    "Put the Config, and any make_collector or make_policy of your own, into a module, and import "
    "it first or work in its folder. Or build the policy as in training, and pass it to "
    "rlkit.training.load with the run's checkpoint folder, as policy=."
)


def find_recipe(algorithm: str) -> ModuleType:
    """The module of an algorithm."""
    if algorithm not in ALGORITHMS:
        raise ValueError(
            f"There is no algorithm {algorithm!r}.{suggest(str(algorithm), ALGORITHMS)} "
            f"The algorithms are {', '.join(ALGORITHMS)}."
        )
    return importlib.import_module(f"rlkit.recipes.{algorithm.replace('-', '_')}")


def read_config(folder: Path, **changes: Any) -> RunConfig:
    """The settings of the run in `folder`, with `changes`, in the class that trained it."""
    saved = SavedRun(folder)
    if not saved.origin.config:
        return saved.config(find_recipe(saved.algorithm).Config, **changes)
    if own := _own_class(saved):
        return saved.config(own, **changes)
    # The built-in class may stand in only where `load_policy` can tell that it makes no difference.
    if saved.algorithm in ALGORITHMS and not saved.origin.makes_env and _behaviour(saved):
        kind: type[RunConfig] = find_recipe(saved.algorithm).Config
        if saved.settings.keys() <= {field.name for field in fields(kind)}:
            return saved.config(kind, **changes)
    raise ValueError(
        f"The run in {folder} was trained with the class {saved.origin.config}, which this process "
        f"cannot find. {_WAYS_OUT}"
    )


def _own_class(saved: SavedRun) -> type[RunConfig] | None:
    """The user's config class, if it has been defined or can be imported."""
    module, _, name = saved.origin.config.partition(":")
    defined: list[type[RunConfig]] = [RunConfig]
    for kind in defined:
        defined += kind.__subclasses__()
    # A script's class may since have moved to a module. Of a notebook's versions, the last counts.
    for kind in reversed(defined):
        moved = module == "__main__" and not kind.__module__.startswith("rlkit.")
        alike = (kind.__qualname__, kind.algorithm) == (name, saved.algorithm)
        if alike and (kind.__module__ == module or moved):
            return kind
    if module == "__main__" or "<" in name:  # Importing a script would run it again.
        return None
    try:
        found = find(stored_in(saved.folder, saved.origin.config), lambda: (RunConfig,))
    except ImportError as error:
        if isinstance(error.__cause__, ModuleNotFoundError):
            return None
        raise
    return found if isinstance(found, type) and issubclass(found, RunConfig) else None


def _behaviour(saved: SavedRun) -> dict[str, Any] | None:
    """What the policy of a run of the user's own code gave for a few observations."""
    if not (any(saved.origin) and saved.checkpoint.exists()):
        return None
    sample = read_checkpoint(saved.checkpoint, "run")["run"].get("behaviour")
    return sample if sample and sample["outputs"] else None


def _builder_of(config: RunConfig) -> ModuleType:
    """The recipe that builds the policy: the nearest whose `Config` this one is or extends."""
    for kind in type(config).__mro__:
        module = sys.modules.get(kind.__module__)
        builds = hasattr(module, "make_policy") or hasattr(module, "make_collector")
        if module and builds and getattr(module, "Config", None) is kind:
            return module
    return find_recipe(config.algorithm)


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
    saved, specs = SavedRun(folder), trained_specs(folder, config)
    policy = untrained_policy(config, specs)
    load(saved.checkpoint, policy=policy)
    if (sample := _behaviour(saved)) and (key := other_behaviour(policy, specs, sample)):
        raise ValueError(
            f"The run in {folder} was trained by {saved.origin.describe()}, and the policy that "
            f"can be rebuilt here gives another {key} than the trained one. {_WAYS_OUT}"
        )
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
    recipe, config = _builder_of(config), replace(config)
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
