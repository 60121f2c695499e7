"""What actors and exploration modules read from an action spec."""

import math

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from rlkit._keys import Key, KeyPath, show, to_path
from rlkit._tensordicts import read
from rlkit.specs import Bounded, Categorical, Composite, OneHot, Spec, Unbounded
from rlkit.specs.choices import usual_mask_key


def action_leaves(
    spec: Spec | Composite, action_key: Key | None
) -> tuple[dict[KeyPath, Spec], torch.Size]:
    """The actions by key, and the shape of the group that holds them.

    `action_key` names the action of a leaf spec, or picks an action or a group from a composite.
    """
    if isinstance(spec, Spec):
        return {to_path(action_key or "action"): spec}, torch.Size()
    if not isinstance(spec, Composite):
        raise TypeError(f"spec must be an action spec, such as env.action_spec, but got {spec!r}.")
    prefix = () if action_key is None else to_path(action_key)
    leaves = {key: leaf for key, leaf in spec.leaves().items() if key[: len(prefix)] == prefix}
    if not leaves:
        raise KeyError(f"No action matches {action_key!r}. The spec holds {show(*spec.leaves())}.")
    shapes = {spec[key[:-1]].shape for key in leaves}
    if len(shapes) > 1 or (any(shapes) and not spec[common_group(list(leaves))].shape):
        raise ValueError(
            f"The actions {show(*leaves)} belong to different groups. Build one module per group, "
            "each with action_key=, and chain them in a TensorDictSequential."
        )
    return leaves, shapes.pop()


def single_action(
    owner: object, spec: Spec | Composite, action_key: Key | None
) -> tuple[KeyPath, Spec, torch.Size]:
    """As `action_leaves`, for a module that handles one action."""
    leaves, group = action_leaves(spec, action_key)
    if len(leaves) > 1:
        raise ValueError(
            f"{type(owner).__name__} handles one action, but the spec holds {show(*leaves)}. "
            "Pick one with action_key=."
        )
    return *leaves.popitem(), group


def single_choice(
    owner: object, spec: Spec | Composite, action_key: Key | None
) -> tuple[KeyPath, Categorical | OneHot, torch.Size]:
    """As `single_action`, for a module that needs one choice among `n` per agent."""
    key, leaf, group = single_action(owner, spec, action_key)
    rank = len(group) + isinstance(leaf, OneHot)
    if not isinstance(leaf, Categorical | OneHot) or len(leaf.shape) != rank:
        raise TypeError(
            f"{type(owner).__name__} needs a single Categorical or OneHot choice, but {show(key)} "
            f"is {leaf}. StochasticActor takes any action spec."
        )
    return key, leaf, group


def common_group(keys: list[KeyPath]) -> KeyPath:
    """The deepest group that holds all of `keys`."""
    group = keys[0][:-1]
    while any(key[: len(group)] != group for key in keys):
        group = group[:-1]
    return group


def suffixed(key: KeyPath, suffix: str) -> KeyPath:
    """A key beside `key`, named after it."""
    return (*key[:-1], key[-1] + suffix)


def is_continuous(spec: Spec) -> bool:
    """Whether `spec` describes real numbers."""
    return isinstance(spec, Bounded | Unbounded) and spec.dtype.is_floating_point


class MaskKey:
    """Where an action's mask is: at `key`, which must be there, or else optionally beside it."""

    def __init__(self, action_key: KeyPath, key: Key | None) -> None:
        self.key = usual_mask_key(action_key) if key is None else to_path(key)
        self.in_keys = [] if key is None else [self.key]

    def read(self, td: TensorDictBase, shape: tuple[int, ...]) -> Tensor | None:
        """The mask, checked and boolean, or None. Gymnasium's masks are `int8`."""
        mask = read(td, self.key) if self.in_keys else td.get(self.key, None)
        if mask is None:
            return None
        rows = len(shape) - 1  # The choices of several elements may have a row each.
        fits = mask.shape[:rows] == shape[:-1] and math.prod(mask.shape[rows:]) == shape[-1]
        # Floats may as well be a bias to add, in which zero means legal.
        if not fits or mask.is_floating_point():
            advice = " If 1 means legal, add ActionMask to the env, and do not normalise the mask."
            raise ValueError(
                f"{show(self.key)} must be boolean or integer with one entry per choice, shape "
                f"{tuple(shape)}, but is {mask.dtype} of shape {tuple(mask.shape)}."
                + (advice if mask.is_floating_point() else "")
            )
        return (mask if mask.ndim == len(shape) else mask.reshape(shape)).bool()


class ActionBounds(nn.Module):
    """The bounds of a continuous action, as buffers that follow their owner's device and dtype.

    Attributes:
        low: The lowest value of each element.
        high: The highest.
        radius: Half the range, or 1 where that is infinite.
        finite: Whether all bounds are.
    """

    low: Tensor
    high: Tensor
    radius: Tensor

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        if not isinstance(spec, Bounded):
            spec = Bounded(-math.inf, math.inf, spec.shape, spec.dtype)
        radius = (spec.high - spec.low) / 2
        self.finite = bool(radius.isfinite().all())
        self.register_buffer("low", spec.low, persistent=False)
        self.register_buffer("high", spec.high, persistent=False)
        self.register_buffer("radius", radius.where(radius.isfinite(), 1.0), persistent=False)

    def shift(self, action: Tensor, noise: Tensor) -> Tensor:
        """`action` plus `noise` in units of `radius`, clipped."""
        return (action + self.radius * noise).clamp(self.low, self.high)


def bounded_action(
    owner: object, spec: Spec | Composite, action_key: Key | None
) -> tuple[KeyPath, ActionBounds, torch.Size]:
    """As `single_action`, for a module that needs a range of finite, positive width."""
    key, leaf, group = single_action(owner, spec, action_key)
    bounds = ActionBounds(leaf) if is_continuous(leaf) else None
    if bounds is None or not (bounds.finite and bounds.radius.all()):
        raise TypeError(
            f"{type(owner).__name__} needs a continuous action between finite, distinct bounds, "
            f"but {show(key)} is {leaf}."
        )
    return key, bounds, group
