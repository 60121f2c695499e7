"""Checks that actions and env outputs fit their specs, and the errors when they do not."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlkit._devices import held
from rlkit._keys import KeyPath, show
from rlkit._tensordicts import Leaves
from rlkit.specs import Bounded, Categorical, MultiCategorical, Spec


def wrong_shape(who: str, path: KeyPath, got: tuple[int, ...], want: tuple[int, ...]) -> ValueError:
    """The error for a tensor of the wrong shape."""
    message = f"{show(path)} from {who} has shape {tuple(got)} but its spec asks for {tuple(want)}."
    if (*got, 1) == tuple(want):
        message += " It must end in a singleton dimension: use unsqueeze(-1)."
    return ValueError(message)


def conform(
    who: str,
    given: Mapping[KeyPath, Any],
    specs: Mapping[KeyPath, Spec],
    optional: Collection[KeyPath],
    batch: torch.Size,
    device: torch.device,
) -> Leaves:
    """What `who` returned, as tensors that have the keys, shapes and dtypes of `specs`."""
    leaves = {}
    for path, spec in specs.items():
        value = given.get(path)
        if type(value) is Tensor:
            pass
        elif value is None:
            if path in optional:
                continue
            raise KeyError(
                f"{who} gave no {show(path)}, which its specs list: only {show(*given)}."
            )
        elif isinstance(value, bool | int | float):
            value = torch.full(batch + spec.shape, value, dtype=spec.dtype, device=device)
        elif not isinstance(value, Tensor):
            value = torch.tensor(np.array(value), device=device)
            if torch.can_cast(value.dtype, spec.dtype):
                value = value.to(spec.dtype)
        if value.shape != batch + spec.shape:
            raise wrong_shape(who, path, value.shape, batch + spec.shape)
        if value.dtype is not spec.dtype and value.dtype is not held(spec.dtype, value.device):
            raise ValueError(
                f"{show(path)} from {who} has dtype {value.dtype} but its spec asks for "
                f"{spec.dtype}. Convert it, or give the spec that dtype."
            )
        leaves[path] = value
    if len(leaves) != len(given):
        unknown = [path for path in given if path not in specs and path not in optional]
        if unknown:
            raise KeyError(
                f"{who} gave {show(*unknown)}, which its specs do not list. "
                f"They list {show(*specs)}."
            )
    return leaves


def take_action(row: Leaves, path: KeyPath, spec: Spec, batch: torch.Size) -> Tensor:
    """The action at `path`, if it has the right shape and a dtype that converts without loss."""
    action = row.get(path)
    if action is None:
        raise KeyError(
            f"The action {show(path)} is missing: the policy must write it. "
            f"The data holds {show(*row)}."
        )
    if action.shape != (*batch, *spec.shape):
        raise ValueError(
            f"The action {show(path)} has shape {tuple(action.shape)} but the env asks for "
            f"{(*batch, *spec.shape)}: its batch {tuple(batch)}, then the shape of {spec}."
        )
    if action.dtype.is_floating_point and not spec.dtype.is_floating_point:
        raise ValueError(
            f"The action {show(path)} has dtype {action.dtype}, but {spec} takes whole numbers."
        )
    return action


def check_takes_options(who: str, reset: Callable[..., Any]) -> None:
    """Refuse options for a reset that has no place for them."""
    if "options" not in inspect.signature(reset).parameters:
        raise TypeError(
            f"{who} takes no options at a reset. For that, it must define "
            f"{reset.__name__}(self, mask, options=None)."
        )


def with_slack(spec: Spec) -> Spec:
    """`spec`, widened by what rounding may add to an action that was scaled to its bounds."""
    if not (isinstance(spec, Bounded) and spec.dtype.is_floating_point):
        return spec
    low, high = spec.low, spec.high
    slack = 1e-6 * torch.maximum(*(bound.nan_to_num(0, 0, 0).abs() for bound in (low, high)))
    return Bounded(low - slack, high + slack, dtype=spec.dtype)


def out_of_range(path: KeyPath, spec: Spec, action: Tensor | None = None) -> ValueError:
    """The error for an action outside its spec."""
    message = f"The action {show(path)} is outside {spec}"
    if action is not None:
        value = action[~with_slack(spec).in_range(action).expand_as(action)].flatten()[0]
        message += f": it holds {value.item():g}"
        if not value.isfinite():
            return ValueError(f"{message}. The policy's weights or inputs are not finite.")
    hint = (
        " That is after any transforms, such as RescaleAction. Squash it in the policy, or add "
        "the ClipAction transform."
    )
    return ValueError(f"{message}.{hint if isinstance(spec, Bounded) else ''}")


def is_checked(spec: Spec) -> bool:
    """Whether an env's output of this spec is checked on every step: a float, or an index."""
    return spec.dtype.is_floating_point or isinstance(spec, Categorical | MultiCategorical)


def usable(spec: Spec, value: Tensor) -> Tensor:
    """Which elements pass that check. Simulators overstep the bounds of floats harmlessly."""
    return value.isfinite() if spec.dtype.is_floating_point else spec.in_range(value)


def at_step(age: int | None) -> str:
    """When something happened, for a message."""
    return "" if age is None else f" at step {age} of an episode" if age else " at a reset"


def unusable(who: str, path: KeyPath, spec: Spec, value: Tensor | None, where: str) -> ValueError:
    """The error for an observation or reward that fails it."""
    floating = spec.dtype.is_floating_point
    message = f"{show(path)} from {who} is {'not finite' if floating else f'outside {spec}'}"
    if value is not None:
        start = torch.as_tensor(getattr(spec, "start", 0))  # Show the simulator's own number.
        message += f": it holds {(value + start.to(value))[~usable(spec, value)][0].item()}{where}"
    if not floating:
        return ValueError(f"{message}. Widen the space, or correct the value.")
    return ValueError(
        f"{message}. The simulation has probably diverged: end the episode before it does. The "
        "value reached no running statistics."
    )
