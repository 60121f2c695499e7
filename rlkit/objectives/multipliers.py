"""Lagrange multipliers, which follow how far a cost is above its limit."""

from typing import Any

import torch
from torch import Tensor

from rlkit.modules import Schedulable


class Multiplier(Schedulable):
    """Holds `value`, which `update(excess)` moves and which never falls below zero."""

    value: Tensor

    def __init__(self, init: float) -> None:
        super().__init__()
        if not init >= 0:
            raise ValueError(f"init must be at least 0, but got {init}.")
        self.register_settings(value=init)
        self.register_constants(init=init)

    @torch.no_grad()
    def update(self, excess: Tensor | float) -> None:
        """Take one step. `excess` is the mean cost of an episode, less the limit."""
        excess = torch.as_tensor(excess).to(self.value)
        if excess.ndim or not excess.isfinite():
            raise ValueError(f"The excess cost must be one finite number, but got {excess}.")
        self.value = self._next(excess).clamp_min(0)

    def _next(self, excess: Tensor) -> Tensor:
        raise NotImplementedError


class GradientMultiplier(Multiplier):
    """Gradient ascent with Adam, so that a step is about `lr`, whatever the scale of the cost.

    >>> multiplier = GradientMultiplier(lr=0.5, init=1.0)
    >>> multiplier.update(300.0)
    >>> round(multiplier.value.item(), 4)
    1.5
    """

    betas: tuple[float, float]
    lr: Tensor
    steps: Tensor
    mean: Tensor
    mean_square: Tensor

    def __init__(
        self, *, lr: float = 0.035, init: float = 0.001, betas: tuple[float, float] = (0.9, 0.999)
    ) -> None:
        super().__init__(init)
        self.register_option("betas", betas, _two_shares)
        self.register_settings(lr=lr)
        for name in ("steps", "mean", "mean_square"):
            self.register_buffer(name, torch.zeros(()))

    def _next(self, excess: Tensor) -> Tensor:
        (first, second), steps = self.betas, self.steps.add_(1)
        mean = self.mean.lerp_(excess, 1 - first) / (1 - first**steps)
        square = self.mean_square.lerp_(excess.square(), 1 - second) / (1 - second**steps)
        return self.value + self.lr * mean / (square.sqrt() + 1e-8)


class PIDMultiplier(Multiplier):
    """A controller that sets the multiplier (Stooke et al., 2020), and overshoots less.

    The value is `kp` times the smoothed excess, plus the sum of `ki` times each excess, which stops
    at zero, plus `kd` times the rise of the smoothed excess over the last `delay` updates.
    `smoothing` is the weight of the past in that average.

    >>> multiplier = PIDMultiplier(kp=0.5, ki=0.25, kd=0.0, smoothing=0.0, init=0.0)
    >>> multiplier.update(2.0)
    >>> multiplier.value.item()
    1.5
    """

    delay: int
    kp: Tensor
    ki: Tensor
    kd: Tensor
    smoothing: Tensor
    integral: Tensor
    smoothed: Tensor

    def __init__(
        self,
        *,
        kp: float = 0.1,
        ki: float = 0.01,
        kd: float = 0.01,
        smoothing: float = 0.95,
        delay: int = 10,
        init: float = 0.001,
    ) -> None:
        super().__init__(init)
        self.register_settings(kp=kp, ki=ki, kd=kd, integral=init)
        self.register_settings(smoothing=smoothing, at_most=1)
        self.register_counts(delay=delay)
        self.register_constants(delay=self.delay)
        self.register_buffer("smoothed", torch.zeros(self.delay))  # The newest is last.

    def _next(self, excess: Tensor) -> Tensor:
        self.integral = (self.integral + self.ki * excess).clamp_min(0)
        now = excess.lerp(self.smoothed[-1], self.smoothing)
        rise = (now - self.smoothed[0]).clamp_min(0)
        self.smoothed.copy_(torch.cat([self.smoothed[1:], now[None]]))
        return self.kp * now + self.integral + self.kd * rise


def _two_shares(name: str, value: Any) -> Any:
    if len(value) != 2 or not all(0 <= share < 1 for share in value):
        raise ValueError(f"{name} must be two numbers from 0 to below 1, but got {value}.")
    return value
