"""Numbers that may change during training without a retrace."""

import math
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn


class Schedulable(nn.Module):
    """A module whose settings live in 0-d buffers, which plain assignment fills in place.

    Its own 0-d buffers and parameters start on the device of the networks that it is given, since
    an optimiser's step and a CUDA graph need all their tensors in one place.
    """

    _limits: dict[str, tuple[float, float]]

    def _schedulable(
        self, *, at_least: float = 0, at_most: float = math.inf, **numbers: float
    ) -> None:
        """Register settings that lie between `at_least` and `at_most`."""
        for name, number in numbers.items():
            self._limits = {**getattr(self, "_limits", {}), name: (at_least, at_most)}
            self.register_buffer(name, torch.zeros(()))
            setattr(self, name, number)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        super().register_buffer(name, tensor if tensor is None else self._near(tensor), persistent)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if param is not None and (moved := self._near(param)) is not param:
            param = nn.Parameter(moved.detach(), param.requires_grad)
        super().register_parameter(name, param)

    def _near(self, tensor: Tensor) -> Tensor:
        weight = next((w for child in self.children() for w in child.parameters()), None)
        return tensor if weight is None or tensor.ndim else tensor.to(weight.device)

    def __setattr__(self, name: str, value: Any) -> None:
        limits = self.__dict__.get("_limits", {}).get(name)
        if limits is None and isinstance(value, Real):
            held = self.__dict__.get("_buffers", {}).get(name)
            if held is not None and not held.ndim and held.is_floating_point():
                limits = (-math.inf, math.inf)  # A setting that a subclass registered itself.
        if limits is None:
            super().__setattr__(name, value)
            if isinstance(value, nn.Module):
                for own, buffer in list(self.named_buffers(recurse=False)):
                    super().__setattr__(own, buffer)  # Registers it again, now near `value`.
            return
        low, high = limits
        if not isinstance(value, Tensor) and (value is None or not low <= value <= high):
            raise ValueError(f"{name} must be a number from {low} to {high}, but got {value}.")
        with torch.no_grad():
            getattr(self, name).fill_(value)
