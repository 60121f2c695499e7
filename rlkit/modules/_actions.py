"""What actors and exploration modules read from an action spec."""

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from rlkit._keys import Key, Path, show, to_path
from rlkit._tensordicts import read
from rlkit.specs import Bounded, Composite, Spec, Unbounded


def action_leaves(
    spec: Spec | Composite, action_key: Key | None
) -> tuple[dict[Path, Spec], torch.Size]:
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
) -> tuple[Path, Spec, torch.Size]:
    """As `action_leaves`, for a module that handles one action."""
    leaves, group = action_leaves(spec, action_key)
    if len(leaves) > 1:
        raise ValueError(
            f"{type(owner).__name__} handles one action, but the spec holds {show(*leaves)}. "
            "Pick one with action_key=."
        )
    return *leaves.popitem(), group


def common_group(keys: list[Path]) -> Path:
    """The deepest group that holds all of `keys`."""
    group = keys[0][:-1]
    while any(key[: len(group)] != group for key in keys):
        group = group[:-1]
    return group


def suffixed(key: Path, suffix: str) -> Path:
    """A key beside `key`, named after it."""
    return (*key[:-1], key[-1] + suffix)


def is_continuous(spec: Spec) -> bool:
    """Whether `spec` describes real numbers."""
    return isinstance(spec, Bounded | Unbounded) and spec.dtype.is_floating_point


def read_mask(td: TensorDictBase, key: Path, required: bool, shape: torch.Size) -> Tensor | None:
    """The action mask, checked, or None if it is optional and absent."""
    mask = read(td, key) if required else td.get(key, None)
    if mask is not None and (mask.shape != shape or mask.dtype != torch.bool):
        raise ValueError(
            f"{show(key)} must be boolean with one entry per choice, shape {tuple(shape)}, "
            f"but is {mask.dtype} of shape {tuple(mask.shape)}."
        )
    return mask


class Bounds(nn.Module):
    """The bounds of an action, as buffers that follow their owner's device and dtype."""

    low: Tensor
    high: Tensor

    def __init__(self, low: Tensor, high: Tensor) -> None:
        super().__init__()
        self.register_buffer("low", low, persistent=False)
        self.register_buffer("high", high, persistent=False)

    @classmethod
    def of(cls, spec: Spec) -> "Bounds | None":
        """The bounds of `spec`, or None unless all are finite."""
        if isinstance(spec, Bounded) and (spec.high - spec.low).isfinite().all():
            return cls(spec.low, spec.high)
        return None
