"""Finding a recipe by its name, and the recipe, the settings and the policy of a run."""

import importlib
import os
import pkgutil
import sys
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
from rlkit.envs.names import import_module, stored_in
from rlkit.recipes.common.offline import OfflineConfig
from rlkit.training import RunConfig, SavedRun, load
from rlkit.training.checkpoints.folder import MANIFEST
from rlkit.training.runs import sources
from rlkit.training.runs.origin import Origin, missing_from_recipe, other_behaviour
from rlkit.training.runs.saved import CHECKPOINT, CONFIG
from rlkit.training.runs.values import hints

Recipe = str | os.PathLike[str] | ModuleType
"""The name of a built-in recipe, a file, a module's name, or a module."""

ALGORITHMS = tuple(
    module.name.replace("_", "-")
    for module in pkgutil.iter_modules([str(Path(__file__).parents[1])])
    if not module.ispkg
)
_NAME_IT = "name it with --recipe FILE, or from Python recipe="
_BY_HAND = (
    "Or build the policy as in training, and pass it to rlkit.training.load with the run's "
    "checkpoint folder, as policy=."
)


def find_recipe(recipe: Recipe) -> ModuleType:
    """The module of a built-in recipe, or of one that the user names by its file or module."""
    module = recipe if isinstance(recipe, ModuleType) else _import(os.fspath(recipe))
    if missing := missing_from_recipe(module):
        raise ValueError(
            f"{sources.shown(file) if (file := sources.file_of(module)) else recipe} is no recipe: "
            f"it has no {' and no '.join(missing)}. A recipe has a Config that extends RunConfig, "
            "defaults, make_collector or make_policy, and train, and may import any of them from "
            "another. `rlkit new NAME --from sac` writes one to edit."
        )
    return module


def _import(name: str) -> ModuleType:
    if name in ALGORITHMS:
        return importlib.import_module(f"rlkit.recipes.{name.replace('-', '_')}")
    if (file := _file_named(name)) is None:
        known = [*ALGORITHMS, *(path.as_posix() for path in Path(name).parent.glob("*.py"))]
        raise ValueError(
            f"There is no algorithm, file or module {name!r}.{suggest(name, known)} "
            f"The algorithms are {', '.join(ALGORITHMS)}."
        )
    _check_outside(file)
    if name.endswith(".py") or not ("." in name or file.stem == "__init__"):
        return sources.import_file(file)
    return import_module(name, name)


def _file_named(name: str) -> Path | None:
    if name.endswith(".py") and Path(name).is_file():
        return Path(name).resolve()
    return None if name.endswith(".py") else sources.locate(name)


def _check_outside(file: Path, run: Path | None = None) -> None:
    """Refuse a file in `run`, or in any other run folder."""
    for folder in file.parents:
        if folder == run or all(
            (folder / f).is_file() for f in (CONFIG, Path(CHECKPOINT, MANIFEST))
        ):
            raise PermissionError(
                f"{file} lies inside a run folder. A run folder may come from anyone, so code in "
                "it is never run. If you trust the file, move it out."
            )


def _may_import(saved: SavedRun, file: Path) -> bool:
    """Whether a file that the folder names is the user's: in the working folder, or installed."""
    run, here = saved.folder.resolve(), Path.cwd().resolve()
    # It could import any file of the working folder.
    for each in file, *(here.rglob("*.py") if here.is_relative_to(run) else ()):
        _check_outside(each, run)
    on_the_path = any(file.is_relative_to(Path(place).resolve()) for place in (".", *sys.path))
    return on_the_path or sources.loaded_from(file) is not None


def _recorded_recipe(saved: SavedRun) -> ModuleType:
    """The user's recipe that trained the run. The folder may be a stranger's, and name anything."""
    name, problem = saved.origin.recipe, "which is not here"
    # On another machine or in another working folder, the same code may go by a shorter name.
    for place in name, Path(name).name.removesuffix(".py"):
        file = _file_named(place)
        if file is None or (place != name and sources.file_digest(file) != saved.origin.code):
            continue
        if not _may_import(saved, file):
            problem = "which a run folder may not name from outside the working folder"
        elif sources.looks_like_recipe(file):
            return find_recipe(stored_in(saved.folder, place) if place == name else file)
        else:
            problem = "but that file does not read as a recipe"
    raise ValueError(
        f"The run in {saved.folder} was trained by the recipe {name}, {problem}. Work in the "
        f"folder that has it, or {_NAME_IT}."
    )


def _own_class(saved: SavedRun) -> type[RunConfig] | None:
    """The user's config class, if it has been defined or can be imported."""
    module, _, name = saved.origin.config.partition(":")
    defined: list[type[RunConfig]] = [RunConfig]
    for kind in defined:  # The list grows meanwhile, until it has every descendant.
        defined += kind.__subclasses__()
    # A script's class may since have moved to a module. Of a notebook's versions, the last counts.
    for kind in reversed(defined):
        moved = module == "__main__" and not sources.is_ours(kind.__module__)
        alike = (kind.__qualname__, kind.algorithm) == (name, saved.algorithm)
        if alike and (kind.__module__ == module or moved):
            return kind
    file = None if module == "__main__" else sources.locate(module)  # A script would run again.
    if not (file and _may_import(saved, file) and sources.has_subclass(file, name)):
        return None
    found = getattr(import_module(module, stored_in(saved.folder, saved.origin.config)), name, None)
    return found if isinstance(found, type) and issubclass(found, RunConfig) else None


def recipe_of(saved: SavedRun, named: Recipe | None = None) -> tuple[ModuleType, type[RunConfig]]:
    """The recipe that builds the run's policy, and the class of its settings.

    A recipe that the user has `named` takes the place of the one that the run records.
    """
    origin, recipe = saved.origin, None
    if named is not None:
        recipe = find_recipe(named)
    elif origin.recipe:
        recipe = _recorded_recipe(saved)
    kind = _own_class(saved) if origin.config else None
    if kind and (recipe is None or sources.is_ours(recipe.__name__)):
        recipe = _builder_beside(kind) or recipe
    if recipe is None and saved.algorithm in ALGORITHMS:
        recipe = find_recipe(saved.algorithm)
    lost = bool(origin.config) and kind is None
    if recipe and lost and named is None:
        # Another class may stand in only where `load_policy` can tell that it makes no difference.
        fits = saved.settings.keys() <= hints(recipe.Config).keys()
        recipe = recipe if fits and _can_compare(saved) else None
    if recipe is None:
        code = origin.describe() if any(origin) else f"the algorithm {saved.algorithm}"
        raise ValueError(
            f"The run in {saved.folder} was trained by {code}, for which this process cannot find "
            f"a recipe. Make one of that code and {_NAME_IT}. {_BY_HAND}"
        )
    return recipe, kind or recipe.Config


def _builder_beside(kind: type[RunConfig]) -> ModuleType | None:
    """The nearest module that builds a policy for a `Config` which `kind` extends."""
    for base in kind.__mro__:
        module = sys.modules.get(base.__module__)
        builds = hasattr(module, "make_policy") or hasattr(module, "make_collector")
        if builds and getattr(module, "Config", None) is base:
            return module
    return None


def _behaviour_to_check(saved: SavedRun) -> dict[str, Any] | None:
    """What the policy gave for a few observations, if there is reason to doubt the rebuilt one."""
    sample = saved.state.get("behaviour") if any(saved.origin) or saved.edits() else None
    acts = sample and any("action" in key for key, _ in sample["outputs"])  # Not if it is random.
    return sample if acts else None


def _can_compare(saved: SavedRun) -> bool:
    """Whether that sample shows all that other code could change about an evaluation."""
    return _behaviour_to_check(saved) is not None and not saved.origin.makes_env


def load_policy(
    run: str | os.PathLike[str], *, recipe: Recipe | None = None, **changes: Any
) -> tuple[Any, RunConfig]:
    """The policy of a run folder, which takes raw observations, and the run's settings.

    The policy is a module from TensorDict to TensorDict, and has `predict(observation, info=None)`
    and `reset()` for a loop of your own. The env is not built. The policy is on the CPU, unless
    `changes` to the settings name another `device`. `recipe` is the file or module of your own
    recipe, if it is not where the run has it.

    `predict`, `evaluate` and `export_policy` follow the policy's `act_by`, which is "mode" or
    "sampling" as the run chose. Assign it, or pass `act_by=`, for the other.
    """
    return policy_of(SavedRun(run), recipe, **changes)


def policy_of(
    saved: SavedRun, named: Recipe | None = None, **changes: Any
) -> tuple[Any, RunConfig]:
    """`load_policy`, for a folder that has been read."""
    origin, (recipe, kind) = saved.origin, recipe_of(saved, named)
    # A recipe that stands in need not know the flags of another, if it is seen to act alike.
    stands_in = named is not None and origin.has_command and _can_compare(saved)
    unknown = saved.settings.keys() - hints(kind).keys() if stands_in else ()
    config = saved.config(kind, unknown, **{"device": "cpu", **changes})
    config.recipe_module = recipe.__name__
    if not saved.checkpoint.exists():
        raise FileNotFoundError(f"{saved.folder} has no checkpoint yet.")
    trained = f"The run in {saved.folder} was trained by {origin.describe()}"
    now = Origin.of_recipe(recipe if origin.recipe else None, kind)
    is_edited = origin.has_command and now.code != origin.code  # A script may be edited freely.
    if is_edited and named is None and (now.makes_env or not _can_compare(saved)):
        raise ValueError(
            f"{trained}, whose code has changed since. If it still builds the same env and "
            f"policy, {_NAME_IT}."
        )
    specs = trained_specs(saved, config)
    policy = untrained_policy(config, specs)
    try:
        load(saved.checkpoint, policy=policy)
    except (ValueError, KeyError, RuntimeError) as error:
        if any(origin):
            error.add_note(f"{trained}, and needs that code as it was.")
        raise
    vars(policy)["act_by"] = saved.act_by if config.act_by == "auto" else config.act_by
    same_network = *config.may_change, "env", "env_kwargs", "wrappers", "backend", "act_by"
    asked = changes.keys() - same_network
    if asked and origin.has_command and not is_edited:  # Other settings may mean other actions.
        return policy, config
    on_cpus = config.device == saved.settings.get("device") == "cpu"
    sample = _behaviour_to_check(saved)
    if sample and (key := other_behaviour(policy, specs, sample, on_cpus)):
        if edits := ", ".join(f"{name}={value!r}" for name, value in saved.edits().items()):
            raise ValueError(
                f"{saved.folder / CONFIG} was edited, and now describes a policy that gives "
                f"another {key}. The run was trained with {edits}: undo the edit."
            )
        raise ValueError(
            f"{trained}, and the policy that can be rebuilt here gives another {key} than the "
            f"trained one. Put that code, as it was, into a recipe and {_NAME_IT}. {_BY_HAND}"
        )
    return policy, config


def trained_specs(saved: SavedRun, config: RunConfig) -> EnvSpecs:
    """The specs of the raw env that the run was trained on."""
    if (specs := saved.specs()) is not None:
        return specs
    # Release 0.1 stored none. Another backend may order the observations differently.
    backend = saved.settings.get("backend", "auto")
    with seeded(None), replace(config, backend=backend).make_env(1) as env:
        return env.specs


def untrained_policy(config: RunConfig, specs: EnvSpecs) -> nn.Module:
    """The policy that a run starts from, given the settings from `load_policy` and the specs."""
    recipe, config = sys.modules[config.recipe_module], replace(config)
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
