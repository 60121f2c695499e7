"""What the recipes put between an env and a network, so that units and layouts do not matter."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rlkit._keys import KeyPath, to_path
from rlkit.envs import (
    ActionMask,
    CatFrames,
    EnvBase,
    MapTransform,
    NormalizeAction,
    Transform,
    VecNorm,
)
from rlkit.recipes.common.networks import SMALLEST_IMAGE, Flatten, is_image, is_partly_bounded
from rlkit.specs import (
    Binary,
    Bounded,
    Categorical,
    MultiCategorical,
    OneHot,
    Spec,
    Unbounded,
    bounds,
    choice_counts,
    is_numeric,
)

_MASK = "action_mask"

_SMALLEST_PICTURE = 32  # Anything smaller, such as MiniGrid's view, is a table of numbers.
LIMIT = 10.0
"""The standard deviations at which a standardised observation is clipped."""


def observed(env: EnvBase) -> dict[Any, Spec]:
    """The keys and specs that a policy may read: the observations, less what is only reported."""
    leaves = env.observation_spec.leaves()
    return {key: spec for key, spec in leaves.items() if key not in env.specs.reported}


def is_picture(spec: Spec) -> bool:
    """Whether it is an image, grey or in colour, or a stack of them."""
    sizes = sorted(spec.shape)
    return spec.dtype == torch.uint8 and 2 <= len(sizes) <= 4 and sizes[-2] >= _SMALLEST_PICTURE


def is_quantity(key: KeyPath, spec: Spec, *, whole_numbers: bool = True) -> bool:
    """Whether an observation has a unit, as opposed to a category, a flag, a mask or an image."""
    if key[-1] == _MASK or not isinstance(spec, Bounded | Unbounded) or not spec.shape.numel():
        return False
    whole = whole_numbers and spec.dtype != torch.bool and not is_picture(spec)
    return spec.dtype.is_floating_point or whole


def running_norm(
    keys: list[Any], gamma: float, *, rescale: bool, until: int | None = None
) -> VecNorm:
    """The normaliser of an on-policy run. The usual ε would drown what has a small unit."""
    return VecNorm(keys, gamma=gamma, eps=1e-30 if rescale else 1e-8, until=until)


def action_transforms(env: EnvBase) -> list[Transform]:
    """What lets the policy act from -1 to 1, unless it does already."""
    actions = filter(is_numeric, env.specs.action.leaves().values())
    normal = all(
        NormalizeAction.normalized_spec(spec) == spec and not is_partly_bounded(spec)
        for spec in actions
    )
    return [] if normal else [NormalizeAction()]


def mask_transforms(env: EnvBase) -> list[Transform]:
    """What makes a mask of any dtype boolean, so that actors and random actions honour it."""
    discrete = any(map(choice_counts, env.specs.action.leaves().values()))
    mask = observed(env).get((_MASK,))
    needed = mask is not None and (
        mask.dtype.is_floating_point or isinstance(env.action_spec, Categorical)
    )
    return [ActionMask()] if discrete and needed else []


def image_transforms(seen: Mapping[KeyPath, Spec]) -> list[Any]:
    """What brings each picture that needs it into the form that `make_network` convolves."""
    odd = {key: AsImage(key, spec) for key, spec in seen.items() if is_picture(spec)}
    return [each for key, each in odd.items() if not is_image(seen[key]) or each.gain > 1]


def stack_transforms(
    seen: Mapping[KeyPath, Spec], frames: int, group_dims: int = 0
) -> list[Transform]:
    """What stacks the last `frames` values of each observation, apart from masks."""
    transforms: list[Transform] = []
    for key, spec in seen.items() if frames > 1 else ():
        rank = len(spec.shape) - group_dims
        if key[-1] == _MASK:
            continue
        if not rank:
            transforms.append(_Vector([key]))
        dim = stack_dim(spec) if rank > 1 else -1
        transforms.append(CatFrames(frames, dim, [key], keep_categories=True))
    return transforms


def stack_dim(spec: Spec) -> int:
    """Where frames are joined: along the channels of an image, and otherwise at the end."""
    return -3 if is_image(spec) and spec.shape[-1] >= spec.shape[0] else -1


class AsImage(MapTransform):
    """Gives a picture as `[channels, height, width]` bytes that use their range, and pads it."""

    def __init__(self, key: KeyPath, spec: Spec) -> None:
        super().__init__([key])
        self.key, self.rank = key, len(spec.shape)
        self.channels_last = self.rank > 2 and spec.shape[-1] < spec.shape[-3]
        self.gain = 255 // max(1, int(bounds(spec)[1].clamp_max(255).max()))

    def map(self, value: Tensor) -> Tensor:
        value = value.movedim(-1, -3) if self.channels_last else value
        *_, height, width = value.shape
        channels = math.prod(value.shape[-self.rank : -2])
        value = value.reshape(*value.shape[: -self.rank], channels, height, width) * self.gain
        return F.pad(
            value, [max(0, n) for side in (width, height) for n in (0, SMALLEST_IMAGE - side)]
        )

    def map_spec(self, spec: Spec) -> Spec:
        return Bounded(0, 255, self.map(spec.zero()).shape, torch.uint8)


class Observe(MapTransform):
    """Keeps some elements of a vector."""

    def __init__(self, indices: Sequence[int]) -> None:
        super().__init__()
        self.indices = tuple(indices)

    def map_spec(self, spec: Spec) -> Spec:
        if len(spec.shape) != 1 or max(self.indices) >= spec.shape[0]:
            raise ValueError(f"observe={self.indices} must list elements of a vector, from 0.")
        return super().map_spec(spec)

    def map(self, value: Tensor) -> Tensor:
        return torch.stack([value[..., index] for index in self.indices], -1)


class AsVector(MapTransform):
    """Flattens one agent's observation into floats, with categories one-hot."""

    def __init__(self, key: KeyPath, spec: Spec, group_dims: int) -> None:
        super().__init__([key])
        self.flatten = Flatten(spec, group_dims)

    def map(self, value: Tensor) -> Tensor:
        return self.flatten(value)


class _Vector(MapTransform):
    """Gives a scalar the dimension along which it can be stacked. A category stays one."""

    def map(self, value: Tensor) -> Tensor:
        return value.unsqueeze(-1)

    def map_spec(self, spec: Spec) -> Spec:
        shape = (*spec.shape, 1)
        if isinstance(spec, Categorical):
            return Categorical(spec.n, shape, spec.dtype)
        if isinstance(spec, MultiCategorical):
            return MultiCategorical(self.map(spec.nvec), shape, spec.dtype)
        if isinstance(spec, Binary | OneHot):
            return Binary(shape, spec.dtype)
        return super().map_spec(spec)


class Standardize(nn.Module):
    """Standardises the observation `key` by statistics that it is given. Until then it does not."""

    mean: Tensor
    std: Tensor

    def __init__(self, key: KeyPath, spec: Spec, *, clip: bool) -> None:
        super().__init__()
        self.key, dtype = key, spec.dtype if spec.dtype.is_floating_point else torch.float32
        self.register_buffer("mean", torch.zeros(spec.shape, dtype=dtype))
        self.register_buffer("std", torch.ones(spec.shape, dtype=dtype))
        self.limit: Tensor | None
        self.register_buffer("limit", torch.tensor(math.inf, dtype=dtype) if clip else None)

    def fit(self, mean: Tensor, std: Tensor) -> None:
        """Take these statistics. An element that has never varied gives zero."""
        self.mean.copy_(mean)
        self.std.copy_(std.where(std > 1e-9 * mean.abs(), math.inf))
        if self.limit is not None:
            self.limit.fill_(LIMIT)

    def forward(self, value: Tensor) -> Tensor:
        value = (value - self.mean) / self.std
        return value if self.limit is None else value.clamp(-self.limit, self.limit)


class Standardized(nn.Module):
    """Standardises the quantities among the observations, which are the first inputs of `net`."""

    def __init__(self, seen: Mapping[Any, Spec], net: nn.Module, *, rescale: bool = True) -> None:
        super().__init__()
        self.net, self.scalers = net, nn.ModuleList()
        for key, spec in seen.items():
            wanted = is_quantity(to_path(key), spec) if rescale else spec.dtype.is_floating_point
            scaler = Standardize(to_path(key), spec, clip=rescale) if wanted else nn.Identity()
            self.scalers.append(scaler)

    def forward(self, *inputs: Tensor) -> Tensor:
        seen = [scale(value) for scale, value in zip(self.scalers, inputs, strict=False)]
        return self.net(*seen, *inputs[len(seen) :])
