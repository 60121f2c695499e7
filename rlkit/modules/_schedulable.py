"""Numbers that may change during training without a retrace."""

import math
from typing import Any

import torch
from torch import Tensor, nn


class Schedulable(nn.Module):
    """A module whose settings live in 0-d buffers, which plain assignment fills in place."""

    _limits: dict[str, float]

    def _schedulable(self, *, at_most: float = math.inf, **numbers: float) -> None:
        """Register settings that lie between 0 and `at_most`."""
        for name, number in numbers.items():
            self._limits = {**getattr(self, "_limits", {}), name: at_most}
            self.register_buffer(name, torch.zeros(()))
            setattr(self, name, number)

    def __setattr__(self, name: str, value: Any) -> None:
        limit = self.__dict__.get("_limits", {}).get(name)
        if limit is None:
            super().__setattr__(name, value)
            return
        if not isinstance(value, Tensor) and (value is None or not 0 <= value <= limit):
            raise ValueError(f"{name} must be a number from 0 to {limit}, but got {value}.")
        with torch.no_grad():
            getattr(self, name).fill_(value)
