"""Which code made a run, so that it is never rebuilt or resumed as another."""

import inspect
import os
import re
import secrets
import shlex
import shutil
import sys
import time
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict
from tensordict.nn import InteractionType, set_interaction_type
from torch import Tensor, nn

from rlkit._keys import show
from rlkit._seeding import seeded
from rlkit._tensordicts import Leaves, flatten
from rlkit.envs import EnvSpecs
from rlkit.envs.base import scoring
from rlkit.training.distributed.ranks import world_size
from rlkit.training.runs import sources
from rlkit.training.runs.config import RunConfig

_ROWS = 32
_ON_CPUS, _ON_GPUS = 1e-4, 0.02  # A GPU's convolutions differ from a CPU's in the third digit.


class Origin(NamedTuple):
    """The user's own code in a run. Each field is empty where the run used rlkit's.

    Attributes:
        recipe: The file or module of the recipe, as `rlkit train` takes it.
        config: `module:Name` of the class of the settings, unless that is the recipe's.
        loop: The script or module that holds the training loop, unless a recipe ran it.
        makes_env: Whether the class of the settings overrides `make_env`.
        code: A digest of all that code, and of the user's files that it imports.
    """

    recipe: str = ""
    config: str = ""
    loop: str = ""
    makes_env: bool = False
    code: str = ""

    @classmethod
    def of(cls, config: RunConfig, loop: str) -> "Origin":
        """That of a run which the module `loop` is starting."""
        frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
        running = {id(frame.f_code) for frame in frames}
        callers = [frame.f_globals.get("__name__", "") for frame in reversed(frames)]
        for name in config.recipe_module, *callers, type(config).__module__:
            module = sys.modules.get(name)
            if module and _is_own_recipe(module):
                train = inspect.unwrap(module.train)
                if id(getattr(train, "__code__", None)) in running:
                    return cls.of_recipe(module, type(config))
        origin = cls.of_recipe(None, type(config))
        if sources.is_ours(loop):
            return origin
        calls = [frame.f_code for frame in frames if frame.f_globals.get("__name__") == loop]
        file = sources.file_of(sys.modules.get(loop))
        code = sources.digest([origin.code, sources.digest_behind(loop, calls)])
        return origin._replace(loop=sources.shown(file) if file else loop, code=code)

    @classmethod
    def of_recipe(cls, recipe: ModuleType | None, kind: type[RunConfig]) -> "Origin":
        """That of a run which `recipe` trains, with settings of the class `kind`."""
        origin = cls(makes_env=not sources.is_ours(kind.make_env.__module__))
        if recipe and _is_own_recipe(recipe):
            origin = origin._replace(recipe=recipe_name(recipe), code=sources.digest_of(recipe))
            if kind is recipe.Config:
                return origin
        if sources.is_ours(kind.__module__):
            return origin
        digests = [origin.code]
        for base in kind.__mro__[:-1]:
            if not sources.is_ours(base.__module__):
                methods = (getattr(each, "__code__", None) for each in vars(base).values())
                digests.append(sources.digest_behind(base.__module__, filter(None, methods)))
        code = sources.digest(digests)
        return origin._replace(config=f"{kind.__module__}:{kind.__qualname__}", code=code)

    def check_resumes(self, saved: "Origin", folder: object, accept_edits: bool = False) -> None:
        """Raise if this code would go on differently from that which began the run."""
        # A class may have moved from a script to a module, and a recipe to another folder.
        old, new = (
            (bool(o.recipe), o.config.partition(":")[2], bool(o.loop)) for o in (saved, self)
        )
        if old != new:
            way = "Run that code again, with resume=True in its config"
            raise ValueError(
                f"The run in {folder} was trained by {saved.describe()}, and {self.describe()} "
                f"would go on differently. {'Name that recipe' if saved.has_command else way}."
            )
        # A script is edited to resume it at all, so it is not held to its code.
        if saved.has_command and self.code != saved.code and not accept_edits:
            raise ValueError(
                f"The run in {folder} was trained by {saved.describe()}, and that code, or a file "
                "that it imports, differs now. Restore it, or go on with the new code: pass "
                "--accept-edits, or from Python accept_edits=True."
            )

    @property
    def has_command(self) -> bool:
        """Whether `rlkit train` can name the code."""
        return not (self.loop or _is_unnamed(self.config))

    def describe(self) -> str:
        """The code, as a noun."""
        kinds = {"the recipe": self.recipe, "the class": self.config, "a loop in": self.loop}
        parts = [f"{kind} {name}" for kind, name in kinds.items() if name]
        return " and ".join(parts) or "the built-in recipe"


def missing_from_recipe(module: ModuleType) -> list[str]:
    """The names that a recipe needs and this module lacks."""
    kind = getattr(module, "Config", None)
    has = {
        "Config": isinstance(kind, type) and issubclass(kind, RunConfig),
        "defaults": hasattr(module, "defaults"),
        "make_collector": hasattr(module, "make_collector") or hasattr(module, "make_policy"),
        "train": hasattr(module, "train"),
    }
    return [name for name, found in has.items() if not found]


def _is_own_recipe(module: ModuleType) -> bool:
    file = sources.file_of(module)
    if sources.is_ours(module.__name__) or not (file and file.is_file()):
        return False
    if missing_from_recipe(module):
        return False
    return module.__name__ != "__main__" or sources.has_main_guard(file)


def recipe_name(recipe: ModuleType) -> str:
    """How `rlkit train` names a recipe in the working folder."""
    name, file = recipe.__name__, sources.file_of(recipe)
    if sources.is_ours(name):
        return str(recipe.Config.algorithm)
    by_module = file is None or "." in name or file.stem == "__init__" or sources.is_installed(file)
    found = file is None or sources.is_found_again(name)
    return name if by_module and found else sources.shown(file)  # type: ignore[arg-type]


def _is_unnamed(name: str) -> bool:
    """Whether it stands for something that only the process which defined it has."""
    return name.startswith(("__main__:", "<")) or "<locals>" in name


def default_folder(config: RunConfig, origin: Origin) -> Path:
    """A folder under runs/ that no other run gets, even one that starts at the same moment."""
    recipe = Path(origin.recipe).name.removesuffix(".py") or config.algorithm
    task = config.env or Path(str(getattr(config, "dataset", ""))).stem
    name = re.sub(r"[^\w.]+", "-", f"{recipe[:30]}-{task[-40:]}-{config.seed}")
    return Path("runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}")


def resume_advice(config: RunConfig, origin: Origin, folder: Path, diverged: bool = False) -> str:
    """The end of the sentence "To continue, ...": a command, if there is one that works."""
    ranks, lr = world_size(), _lower_rate(config) if diverged else ""
    how = " under the same torchrun command" if ranks > 1 else ""
    names = [origin.config, config.env, *config.wrappers]
    modules = [name.partition(":")[0] for name in names if ":" in name]
    found = config.command or all(map(sources.is_found_again, modules))
    texts = [value for value in (*vars(config).values(), *names) if isinstance(value, str)]
    if origin.loop or not found or any(map(_is_unnamed, texts)):
        lower = f", lr={lr}" if lr else ""
        return f"run your code again{how}, with resume=True{lower} and out={str(folder)!r}."
    program = ["rlkit"] if shutil.which("rlkit") else [sys.executable, "-m", "rlkit"]
    if ranks > 1 and os.environ.get("LOCAL_WORLD_SIZE") == str(ranks):
        launcher = ["torchrun", "--standalone", "--nproc-per-node", str(ranks)]
        program, how = [*launcher, "-m", "rlkit"], ""
    words = [*program, "train", origin.recipe or config.algorithm, *filter(None, [config.env])]
    words += ["--wrappers", *config.wrappers] if config.wrappers else []
    words += ["--out", str(folder), "--resume", *(["--lr", lr] if lr else [])]
    return f"run this{how} (from Python, pass resume=True):\n  {shlex.join(words)}"


def _lower_rate(config: RunConfig) -> str:
    """A learning rate that may get past a divergence, or "" if the settings have none."""
    rate, usual = getattr(config, "lr", None), getattr(type(config), "lr", None)
    return f"{min(rate / 10, usual or rate):.2g}" if isinstance(rate, float) else ""


def sample_behaviour(policy: nn.Module, specs: EnvSpecs) -> dict[str, Any]:
    """A few raw observations, and all that `policy` writes for them without drawing at random."""
    with seeded(0):
        inputs = {}
        for key, spec in specs.observation.leaves().items():
            value = spec.rand(_ROWS)
            if key in specs.flat.masks or key[-1] == "active":
                value = torch.ones_like(value)
            elif value.is_floating_point():  # Some spaces give the largest float for no bound.
                value = value.where(value.abs() < 1e9, spec.project(torch.randn_like(value)))
            inputs[key] = value
    once, again = (_outputs(policy, specs, inputs, seed) for seed in (0, 1))
    outputs = {key: value for key, value in once.items() if value.equal(again[key])}
    return {"inputs": _as_pairs(inputs), "outputs": _as_pairs(outputs)}


def other_behaviour(
    policy: nn.Module, specs: EnvSpecs, sample: dict[str, Any], on_cpus: bool
) -> str | None:
    """The name of an output in which `policy` differs from the one that gave `sample`."""
    inputs = {tuple(key): value for key, value in sample["inputs"]}
    found, tolerance = _outputs(policy, specs, inputs, 0), _ON_CPUS if on_cpus else _ON_GPUS
    for key, expected in sample["outputs"]:
        if (value := found.get(tuple(key))) is None or value.shape != expected.shape:
            continue  # Another release may write other entries beside the action.
        close = value.double().isclose(expected.double(), tolerance, tolerance)
        # Rounding may tip one choice among near ties.
        if (~close).reshape(len(value), -1).any(1).sum() > (0 if value.is_floating_point() else 1):
            return show(tuple(key))
    return None


def _outputs(policy: nn.Module, specs: EnvSpecs, inputs: Leaves, seed: int) -> Leaves:
    device = next((weight.device for weight in policy.parameters()), torch.device("cpu"))
    rows = len(next(iter(inputs.values())))
    batch: TensorDict = specs.observation.zero(rows).update(TensorDict(inputs, [rows]))
    batch["is_init"] = torch.ones(rows, 1, dtype=torch.bool)
    with (
        seeded(seed, [device] if device.type == "cuda" else []),
        torch.no_grad(),
        scoring(policy),
        set_interaction_type(InteractionType.DETERMINISTIC),
    ):
        written = flatten(policy(batch.clone().to(device)))
    given = flatten(batch).keys()
    return {k: v.cpu() for k, v in written.items() if isinstance(v, Tensor) and k not in given}


def _as_pairs(leaves: Leaves) -> list[Any]:
    return [[list(key), value] for key, value in leaves.items()]
