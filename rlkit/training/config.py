"""The settings that every run has."""

import math
from dataclasses import dataclass, fields
from typing import Any, ClassVar

import torch

from rlkit.envs import EnvBase, make_env
from rlkit.envs.make import Backend

_EVALUATION_SEEDS = 1_000_003  # Added to a run's seed, so that evaluation meets other episodes.


@dataclass(kw_only=True)
class RunConfig:
    """The base of a recipe's settings. Each field is also a flag of `rlkit train`."""

    algorithm: ClassVar[str] = "custom"
    may_be_zero: ClassVar[tuple[str, ...]] = ("seed",)
    """The numbers that may be zero. Every other is positive, unless it is in `signed`."""
    signed: ClassVar[tuple[str, ...]] = ()
    curve_points: ClassVar[int] = 10
    """How often a run without a collector evaluates its policy for the curve. It may be zero."""
    curve_episodes: ClassVar[int] = 5
    """The episodes of each such evaluation, unless `eval_episodes` is fewer."""

    env: str
    """The env's id."""
    seed: int = 0
    """Seeds the weights, the envs and the sampling."""
    out: str | None = None
    """A new or empty folder for the run. By default, a new one under runs/."""
    compile: bool = True
    """Compile the collector and the learner."""
    device: str = "cpu"
    """Where the networks run."""
    backend: Backend = "auto"
    """The simulator."""
    threads: int = 1
    """Torch threads. Small networks are fastest on one."""
    eval_episodes: int = 100
    """Episodes of the final evaluation."""
    progress: bool = True
    """Show a progress bar."""

    def __post_init__(self) -> None:
        for field in fields(self):
            name, value = field.name, getattr(self, field.name)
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

    @property
    def eval_seed(self) -> int:
        """The seed of the final evaluation."""
        return self.seed + _EVALUATION_SEEDS

    def make_env(self, num_envs: int, *, training: bool = False, **options: Any) -> EnvBase:
        """The task with raw observations. The first call settles which backend `"auto"` is."""
        env = make_env(self.env, num_envs, self.backend, device=self.device, **options)
        self.backend = env.backend  # type: ignore[assignment]
        return env
