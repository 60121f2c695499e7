"""What the tasks share: a time limit and uniform starts."""

from typing import Any

import torch
from torch import Tensor

from rlkit._numbers import whole
from rlkit.envs.base import EnvBase
from rlkit.specs import Unbounded


class TimedEnv(EnvBase):
    """An env whose episodes are truncated after `max_episode_steps`."""

    steps: Tensor

    def __init__(self, *specs: Any, max_episode_steps: int, **options: Any) -> None:
        max_episode_steps = whole("max_episode_steps", max_episode_steps)
        super().__init__(*specs, **options)
        self.max_episode_steps = max_episode_steps
        self.register_state("steps", Unbounded(1, torch.int64))

    @property
    def time_limit(self) -> int:  # type: ignore[override]
        return self.max_episode_steps

    def _start_clock(self) -> None:
        self.steps = torch.zeros_like(self.steps)

    def _tick(self) -> Tensor:
        """Count a step, and say which envs are out of time."""
        self.steps = self.steps + 1
        return self.steps >= self.max_episode_steps

    def _uniform(self, like: Tensor) -> Tensor:
        """Noise from -1 to 1."""
        unit = torch.rand(like.shape, dtype=like.dtype, device=like.device, generator=self.rng)
        return 2 * unit - 1
