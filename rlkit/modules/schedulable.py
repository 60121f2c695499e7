"""Modules on which an assignment to a setting takes effect, or raises."""

import math
from collections.abc import Callable, Collection, Mapping
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from rlkit._numbers import whole

Check = Callable[[str, Any], Any]
"""From a setting's name and a new value to the value to store. It raises for a bad one."""


class Schedulable(nn.Module):
    """A module whose settings can be assigned to, as in `loss.gamma = 0.9`.

    Losses, estimators, target updaters and actors are such modules. Each assignment is checked as
    the constructor's argument was. Assigning a number also fills any scalar float buffer.

    >>> module = Schedulable()
    >>> module.register_settings(gamma=0.99, at_most=1)
    >>> module.gamma = 0.5
    >>> module.gamma
    tensor(0.5000)
    """

    _checks: Mapping[str, Check | None] = {}  # None stands for a constant.
    _graph_ignore: tuple[str, ...] = ("_checks",)  # They run on assignment only.

    def register_settings(
        self, *, at_least: float = 0, at_most: float = math.inf, **numbers: float
    ) -> None:
        """Keep numbers in scalar buffers, so that they are saved and compiled code follows them."""
        for name, number in numbers.items():
            self.register_buffer(name, torch.zeros(()))
            self.register_option(name, number, partial(number_between, at_least, at_most))

    def register_counts(
        self, *, at_least: int = 1, at_most: float = math.inf, **numbers: int
    ) -> None:
        """Keep whole numbers as plain attributes. A change compiles again."""
        for name, number in numbers.items():
            self.register_option(name, number, partial(_count_between, at_least, at_most))

    def register_option(self, name: str, value: Any, check: Check | Collection[Any]) -> None:
        """Keep any value as a plain attribute. A change compiles again.

        `check` lists the allowed values, or is a function `check(name, value)` that raises for a
        bad value and returns a good one.
        """
        checker = check if callable(check) else partial(_one_of, list(check))
        self._checks = {**self._checks, name: checker}
        setattr(self, name, value)

    def register_constants(self, **values: Any) -> None:
        """Keep values that only the constructor acts on. Assigning another one raises."""
        self._checks = {**self._checks, **dict.fromkeys(values)}
        vars(self).update({k: v for k, v in values.items() if k not in self._buffers})

    def __setattr__(self, name: str, value: Any) -> None:
        is_setting = name in self._checks
        if is_setting and (check := self._checks[name]):
            value = check(name, value)
        elif is_setting:
            self._refuse_change(name, value)
            return
        held = vars(self).get("_buffers", {}).get(name)
        is_scalar = held is not None and not held.ndim and held.is_floating_point()
        if is_scalar and (is_setting or isinstance(value, Real)):
            with torch.no_grad():
                held.fill_(value)
            return
        super().__setattr__(name, value)
        if isinstance(value, nn.Module):
            for own, buffer in list(self.named_buffers(recurse=False)):
                super().__setattr__(own, buffer)  # Registers it again, now near `value`.

    def _refuse_change(self, name: str, value: Any) -> None:
        held = getattr(self, name)
        if value is not held and (isinstance(held, Tensor) or value != held):
            kind = type(self).__name__
            raise AttributeError(
                f"Assigning to {name} would have no effect on this {kind}. Build a new {kind} "
                "with the arguments that you want."
            )

    # Scalar buffers and parameters start on the device of the networks, since an optimiser's step
    # and a CUDA graph need all their tensors in one place.

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        super().register_buffer(name, tensor if tensor is None else self._near(tensor), persistent)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if param is not None and (moved := self._near(param)) is not param:
            param = nn.Parameter(moved.detach(), param.requires_grad)
        super().register_parameter(name, param)

    def _near(self, tensor: Tensor) -> Tensor:
        weight = self._any_weight()
        return tensor if weight is None or tensor.ndim else tensor.to(weight.device)

    def _any_weight(self) -> Tensor | None:
        return next((weight for child in self.children() for weight in child.parameters()), None)


def number_between(low: float, high: float, name: str, value: Any) -> Any:
    """A `Check`, given the limits. A tensor passes unread, since reading would stall a GPU."""
    is_number = hasattr(value, "__float__") and not isinstance(value, bool)
    if isinstance(value, Tensor) or (is_number and low <= value <= high):
        return value
    raise ValueError(f"{name} must be a number from {low} to {high}, but got {value!r}.")


def _count_between(low: int, high: float, name: str, value: Any) -> int:
    if (count := whole(name, value, low)) > high:
        raise ValueError(f"{name} must be from {low} to {high}, but got {value!r}.")
    return count


def _one_of(choices: list[Any], name: str, value: Any) -> Any:
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}, but got {value!r}.")
    return value
