"""Numbers that may change during training without a retrace."""

import math
from typing import Any

import torch
from torch import Tensor, nn


class Schedulable(nn.Module):
    """A module whose settings live in 0-d buffers, which plain assignment fills in place."""

    _limits: dict[str, tuple[float, float]]

    def _schedulable(
        self, *, at_least: float = 0, at_most: float = math.inf, **numbers: float
    ) -> None:
        """Register settings that lie between `at_least` and `at_most`."""
        for name, number in numbers.items():
            self._limits = {**getattr(self, "_limits", {}), name: (at_least, at_most)}
            self.register_buffer(name, torch.zeros(()))
            setattr(self, name, number)

    def __setattr__(self, name: str, value: Any) -> None:
        limits = self.__dict__.get("_limits", {}).get(name)
        if limits is None:
            super().__setattr__(name, value)
            return
        low, high = limits
        if not isinstance(value, Tensor) and (value is None or not low <= value <= high):
            raise ValueError(f"{name} must be a number from {low} to {high}, but got {value}.")
        with torch.no_grad():
            getattr(self, name).fill_(value)
