"""The settings that every run has."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Literal, Self, get_args, get_origin

import torch

from rlkit.envs import EnvBase, VelocityCost, make_env
from rlkit.envs.make import Backend
from rlkit.envs.seeds import stream_seed
from rlkit.training.distributed import rank

_EVALUATION_SEEDS = 1_000_003  # Added to a run's seed, so that evaluation meets other episodes.
_RANK_STREAMS = 1 << 20  # Beyond the streams that an env draws from the same seed.


@dataclass(kw_only=True)
class RunConfig:
    """The base of a recipe's settings. Each field is also a flag of `rlkit train`."""

    algorithm: ClassVar[str] = "custom"
    may_be_zero: ClassVar[tuple[str, ...]] = ("seed", "curve_points")
    """The numbers that may be zero. Every other is positive, unless it is in `signed`."""
    signed: ClassVar[tuple[str, ...]] = ()
    may_change: ClassVar[tuple[str, ...]] = (
        "out", "compile", "device", "threads", "progress", "checkpoint_seconds", "loggers",
        "profile",
    )  # fmt: skip
    """The settings that a resumed run need not keep."""
    may_grow: ClassVar[tuple[str, ...]] = ("frames", "updates")
    """Those that it may raise, to train for longer."""
    data_parallel: ClassVar[bool] = False
    """Whether the recipe trains on several ranks. A class that names an algorithm starts at no."""
    presets: ClassVar[dict[str, dict[str, Any]]] = {}
    """Settings by the env's name that suit a whole family of algorithms."""

    env: str
    """The env's id."""
    seed: int = 0
    """Seeds the weights, the envs and the sampling."""
    out: str | None = None
    """A new or empty folder for the run. By default, a new one under runs/."""
    resume: bool = False
    """Continue the run in that folder, with its settings. Start it if there is none."""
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
    progress: bool = True
    """Show a progress bar."""
    profile: bool = False
    """Say where the time of the training loop goes."""

    def __init_subclass__(cls) -> None:
        if "algorithm" in vars(cls):  # Its loop may keep state that the ranks do not share.
            cls.data_parallel = vars(cls).get("data_parallel", False)

    def __post_init__(self) -> None:
        if self.cost_key is not None and self.speed_limit is not None:
            raise ValueError("cost_key and speed_limit both give the cost. Set one to None.")
        for field in fields(self):
            name, value = field.name, getattr(self, field.name)
            _check_choice(name, value, field.type)
            for number in value if isinstance(value, tuple) else [value]:
                if isinstance(number, bool) or not isinstance(number, int | float):
                    continue
                zero = name in self.may_be_zero
                allowed = name in self.signed or number > 0 or (zero and number == 0)
                if not (allowed and math.isfinite(number)):
                    kind = (
                        "finite" if name in self.signed else "zero or more" if zero else "positive"
                    )
                    raise ValueError(f"{name} must be {kind}, but got {value}.")
        try:
            torch.empty(0, device=self.device)
        except (RuntimeError, AssertionError, ImportError) as error:
            cause = str(error).splitlines()[0]
            raise ValueError(f"The device {self.device!r} cannot be used: {cause}") from error

    @classmethod
    def tuned(cls, env: str, table: Mapping[str, Mapping[str, Any]], /, **changes: Any) -> Self:
        """The settings that `table` has under the env's name, with `changes`."""
        name = re.sub(r"[-_]v\d+$", "", env)
        return cls(env=env, **{**cls.presets.get(name, {}), **table.get(name, {}), **changes})

    @property
    def eval_seed(self) -> int:
        """The seed of the final evaluation."""
        return self.seed + _EVALUATION_SEEDS

    @property
    def rank_seed(self) -> int:
        """The seed of this process: `seed` itself, or on a later rank one that is drawn from it."""
        return stream_seed(self.seed, _RANK_STREAMS + rank()) >> 1 if rank() else self.seed

    def check_longer(self) -> None:
        """Raise if a run with these settings cannot be made longer when it is resumed."""

    def make_env(self, num_envs: int, *, training: bool = False, **options: Any) -> EnvBase:
        """The task with raw observations. The first call settles which backend `"auto"` is."""
        if self.speed_limit is not None:
            options["cost"] = VelocityCost(self.speed_limit)
        elif self.cost_key is not None:
            options["cost"] = self.cost_key
        env = make_env(self.env, num_envs, self.backend, device=self.device, **options)
        self.backend = env.backend  # type: ignore[assignment]
        return env


def _check_choice(name: str, value: Any, hint: Any) -> None:
    """Refuse a value that a `Literal`, or a tuple of them, does not list."""
    choices = get_args(hint)
    if get_origin(hint) is Literal and value not in choices:
        raise ValueError(f"{name} must be one of {choices}, but got {value!r}.")
    if get_origin(hint) is tuple and choices[1:] == (...,) and get_origin(choices[0]) is Literal:
        choices = get_args(choices[0])
        if isinstance(value, str) or not {*value} <= {*choices}:
            raise ValueError(f"{name} is a tuple of any of {choices}, but got {value!r}.")
