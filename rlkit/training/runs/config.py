"""The settings that every run has."""

import json
import math
import re
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Literal, Self, cast

import numpy as np
import torch

from rlkit.envs import DescribedEnv, EnvBase, EnvSpecs, VelocityCost, env_name, make_env
from rlkit.envs.make import Backend
from rlkit.envs.seeds import stream_seed
from rlkit.training.distributed.ranks import rank
from rlkit.training.runs.sizes import check_sizes, least_memory
from rlkit.training.runs.sources import digest_of_envs, is_ours
from rlkit.training.runs.values import check_names, conform, hints

_EVALUATION_SEEDS = 1_000_003  # Added to a run's seed, so that evaluation meets other episodes.
_SEED_LIMIT = 2**64 - 2**20  # Torch's, less room for that.
_RANK_STREAMS = 1 << 20  # Beyond the streams that an env draws from the same seed.


@dataclass(kw_only=True)
class RunConfig:
    """The base of a recipe's settings. Each field is also a flag of `rlkit train`.

    A field that is added later can say which value keeps the behaviour of the runs before it, as in
    `clip: bool = field(default=True, metadata={"before": False})`.
    """

    algorithm: ClassVar[str] = "custom"
    may_change: ClassVar[tuple[str, ...]] = (
        "out", "compile", "device", "threads", "progress", "checkpoint_seconds", "loggers",
        "profile", "num_workers",
    )  # fmt: skip
    """The settings that a resumed run need not keep."""
    may_grow: ClassVar[tuple[str, ...]] = ("frames", "updates")
    """Those that it may raise, to train for longer."""
    may_change_after_failure: ClassVar[tuple[str, ...]] = (
        "lr", "actor_lr_scale", "anneal_lr", "adam_eps", "max_grad_norm", "batch_size",
        "minibatch_size", "epochs", "entropy_coeff", "critic_coeff", "clip_epsilon", "tau",
        "target_entropy", "temperature", "reward_scale", "clip_rewards", "env_kwargs", "wrappers",
        "max_episode_steps",
    )  # fmt: skip
    """Those that it may change to get past an env's error or a value that is not finite."""
    data_parallel: ClassVar[bool] = False
    """Whether the recipe trains on several ranks. A class that names an algorithm starts at no."""
    presets: ClassVar[dict[str, dict[str, Any]]] = {}
    """Settings by the env's name that suit a whole family of algorithms."""

    env: str = ""
    """An id, module:Id-v0, or module:Name of a class or function that makes the env."""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """Keywords for the env's constructor, as in '{"size": 3}'."""
    wrappers: tuple[str, ...] = ()
    """module:Name of classes or functions that wrap the env, the first innermost."""
    max_episode_steps: int | None = None
    """A time limit, in place of any that the env was registered with."""
    num_workers: int | None = None
    """Step the envs in this many processes."""
    frame_stack: int = 1
    """Let the policy see this many of the latest observations."""
    info_metrics: tuple[str, ...] = ()
    """Numbers in the env's info to log."""
    masks: bool = True
    """Look for an action mask in info and in a method action_masks()."""
    rescale: bool = True
    """Let networks see actions from -1 to 1, and whole numbers and any image as they see others."""
    seed: int = 0
    """Seeds the weights, the envs and the sampling."""
    out: str | None = None
    """A new or empty folder for the run. By default, a new one under runs/."""
    resume: bool = False
    """Continue the run in that folder, with its settings. Start it if there is none."""
    accept_edits: bool = False
    """Resume although the code of your recipe or your env has changed."""
    init_from: str | None = None
    """Start from the weights and normalisers of the run in this folder."""
    keep_best: bool = False
    """Evaluate along the way, and keep the best policy beside the last."""
    stop_at_return: float | None = None
    """End the run once an evaluation along the way reaches this mean return."""
    checkpoint_seconds: float = 300.0
    """The time between checkpoints."""
    loggers: tuple[Literal["tensorboard", "wandb"], ...] = ()
    """Where metrics go, apart from metrics.csv."""
    compile: bool = True
    """Compile the collector and the learner."""
    device: str = "cpu"
    """Where the networks run."""
    backend: Backend = "auto"
    """The simulator."""
    speed_limit: float | None = None
    """Give a MuJoCo task a cost of 1 on each step above this speed."""
    cost_key: str | None = None
    """The entry of the env's info that holds each step's cost."""
    threads: int = 1
    """Torch threads. Small networks are fastest on one."""
    eval_episodes: int = 100
    """Episodes of the final evaluation."""
    curve_points: int = 0
    """Small evaluations along the way, evenly spaced, for the curve."""
    curve_episodes: int = 5
    """The episodes of each, unless eval_episodes is fewer."""
    act_by: Literal["auto", "mode", "sampling"] = field(default="auto", metadata={"before": "mode"})
    """How the trained policy acts. With auto it samples only if that is clearly better."""
    progress: bool = True
    """Show a progress bar."""
    profile: bool = False
    """Say where the time of the training loop goes."""

    # These are no settings.
    stored_specs = cast(EnvSpecs | None, None)
    """Specs to build a policy from, with no env."""
    raw_specs = cast(EnvSpecs | None, None)
    """Those of the first env that `make_env` has made."""
    recipe_module = ""
    """The module of the recipe that the settings were made for by name."""
    command = ""
    """The command that gave the settings."""
    _chosen = cast(Any, None)  # From `tuned`: its presets, and the names that its caller gave.

    def __init_subclass__(cls) -> None:
        if "algorithm" in vars(cls):  # Its loop may keep state that the ranks do not share.
            cls.data_parallel = vars(cls).get("data_parallel", False)

    def __post_init__(self) -> None:
        wrappers: Any = self.wrappers
        wrappers = [wrappers] if isinstance(wrappers, str) or callable(wrappers) else wrappers
        self.env, self.wrappers = env_name(self.env or ""), tuple(map(env_name, wrappers))
        metrics = self.info_metrics
        self.info_metrics = (metrics,) if isinstance(metrics, str) else metrics
        self.env_kwargs = _as_stored(self.env_kwargs)
        if self.cost_key is not None and self.speed_limit is not None:
            raise ValueError("cost_key and speed_limit both give the cost. Set one to None.")
        _check_declared(type(self))
        for each in fields(self):
            if (value := getattr(self, each.name)) is not each.default:
                setattr(self, each.name, conform(each.name, value, hints(type(self))[each.name]))
        self.check_positive("max_episode_steps", "num_workers", "frame_stack", "threads")
        self.check_positive("checkpoint_seconds", "eval_episodes", "curve_episodes")
        self.check_positive("seed", "curve_points", or_zero=True)
        if self.stop_at_return is not None and not math.isfinite(self.stop_at_return):
            raise ValueError(f"stop_at_return must be finite, but got {self.stop_at_return}.")
        if self.seed >= _SEED_LIMIT:
            raise ValueError(f"seed must be below 2**64 - 2**20, but got {self.seed}.")
        try:
            torch.empty(0, device=self.device)
        except (RuntimeError, AssertionError, ImportError) as error:
            cause = str(error).splitlines()[0]
            raise ValueError(f"The device {self.device!r} cannot be used: {cause}") from error

    def check_positive(self, *names: str, or_zero: bool = False) -> None:
        """Raise unless each of these settings is None or above zero, or is a tuple of such.

        It is for settings that the loop itself uses. A part checks those that it is given.
        """
        for name in names:
            value = getattr(self, name)
            for number in value if isinstance(value, tuple | list) else [value]:
                if not (number is None or 0 < number < math.inf or (or_zero and number == 0)):
                    kind = "zero or more" if or_zero else "positive"
                    raise ValueError(f"{name} must be {kind}, but got {value}.")

    @classmethod
    def tuned(cls, env: Any, table: Mapping[str, Mapping[str, Any]], /, **changes: Any) -> Self:
        """The settings that `table` has under the env's name, with `changes`."""
        check_names(cls, changes, cls.algorithm)
        env = env_name(env or "")
        named = _preset(cls, table, env)
        presets = cls.presets_for(env, named | changes) | named
        config = cls(env=env, **presets | changes)
        config._chosen = presets, set(changes)
        return config

    @classmethod
    def presets_for(cls, env: str, changes: Mapping[str, Any]) -> dict[str, Any]:
        """The defaults for `env`, given the settings that are chosen already. `tuned` calls it."""
        return _preset(cls, cls.presets, env)

    def untouched(self) -> list[str]:
        """The settings that are at their default for this env, without having been asked for."""
        presets, asked = self._chosen or ({}, ())
        defaults = {each.name: each.default for each in fields(self)} | presets
        return [n for n, value in defaults.items() if n not in asked and getattr(self, n) == value]

    @property
    def derived(self) -> list[str]:
        """The untouched settings that `tuned` has worked out. A resumed run keeps its own."""
        return [name for name in self.untouched() if self._chosen and name in self._chosen[0]]

    @property
    def workers(self) -> int | None:
        """The processes among which `make_env` shares its envs."""
        return self.num_workers

    @property
    def eval_seed(self) -> int:
        """The seed of the final evaluation."""
        return self.seed + _EVALUATION_SEEDS

    @property
    def rank_seed(self) -> int:
        """The seed of this process: `seed` itself, or on a later rank one that is drawn from it."""
        return stream_seed(self.seed, _RANK_STREAMS + rank()) >> 1 if rank() else self.seed

    def task_digests(self) -> dict[str, str]:
        """What tells two versions of a task apart under one name: the code of the user's env."""
        code = digest_of_envs([self.env, *self.wrappers])
        return {"env_code": code} if code else {}

    def check_longer(self) -> None:
        """Raise if a run with these settings cannot be made longer when it is resumed."""

    def least_memory(self) -> dict[tuple[str, ...], int]:
        """A lower bound, in bytes, on each large thing in the run, by the settings that size it."""
        return least_memory(self)

    def check_fits(self) -> None:
        """Raise if a run with these settings is too large for this machine."""
        check_sizes(self)

    def make_env(self, num_envs: int, *, training: bool = False, **options: Any) -> EnvBase:
        """The task with raw observations. The first call settles which backend `"auto"` is."""
        if self.stored_specs is not None:
            return DescribedEnv(self.stored_specs, num_envs, self.device)
        if not self.env:
            raise ValueError(
                "These settings have no env. Name one with --env, or from Python env=."
            )
        if self.max_episode_steps is not None:
            options["max_episode_steps"] = self.max_episode_steps
        if self.speed_limit is not None:
            options["cost"] = VelocityCost(self.speed_limit)
        elif self.cost_key is not None:
            options["cost"] = self.cost_key
        options = {"masks": self.masks, "info_metrics": self.info_metrics, **options}
        env = make_env(
            self.env,
            num_envs,
            self.backend,
            device=self.device,
            env_kwargs=self.env_kwargs,
            wrappers=self.wrappers,
            num_workers=self.workers if num_envs > 1 else None,
            **options,
        )
        self.backend = env.backend  # type: ignore[assignment]
        self.raw_specs = self.raw_specs or env.specs
        if training:  # The size of an observation is known by now.
            with ExitStack() as stack:
                stack.enter_context(env)
                self.check_fits()
                stack.pop_all()
        return env


def _check_declared(kind: type[RunConfig]) -> None:
    """Refuse a default that a subclass sets in a way that dataclasses ignore."""
    names = {each.name for each in fields(kind)}
    for base in kind.__mro__:
        own = vars(base)
        declared = base.__annotations__ if "__dataclass_fields__" in own else ()
        if ignored := sorted(name for name in names & own.keys() if name not in declared):
            raise TypeError(
                f"{base.__name__}.{ignored[0]} would be ignored. Put @dataclass(kw_only=True) on "
                f"the class, and give the setting a type, as in {ignored[0]}: int = 1."
            )


def _preset(kind: type, table: Mapping[str, Mapping[str, Any]], env: str) -> dict[str, Any]:
    """What `table` has under the env's name, or else under that name without its version.

    Anyone can register an id with Gymnasium. So a built-in recipe takes such an id only whole, and
    only while it stands for Gymnasium's own task.
    """
    import gymnasium

    bare = env.rpartition(":")[2]
    registered = gymnasium.registry.get(bare)
    is_stock = registered and str(registered.entry_point).startswith("gymnasium.envs.")
    name = bare if is_stock else env
    if registered and is_ours(kind.__module__):
        return dict(table.get(name, {}) if is_stock else {})
    return dict(table.get(name) or table.get(re.sub(r"[-_]v\d+$", "", name), {}))


def _as_stored(kwargs: Any) -> dict[str, Any]:
    """The keywords as config.json gives them back, so that every later env is made alike."""
    try:
        stored = json.loads(json.dumps(dict(kwargs), default=_refuse, allow_nan=True))
        if _keys(stored) != _keys(kwargs):
            raise TypeError("the keys of a dict in it are not strings")
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"env_kwargs must be a dict that JSON can hold, but {error}. Pass anything else "
            "inside a function of your own that makes the env."
        ) from None
    return dict(stored)


def _refuse(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"it holds a {type(value).__name__}")


def _keys(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _keys(item) for key, item in value.items()}
    return list(map(_keys, value)) if isinstance(value, list | tuple) else None
