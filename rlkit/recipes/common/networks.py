"""Networks that fit whatever specs an env has."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rlkit.modules import MLP, ConvNet, EnsembleMLP, ResidualMLP
from rlkit.specs import Binary, Bounded, Categorical, Composite, MultiCategorical, OneHot, Spec

_KERNEL_SIZES, _STRIDES = (8, 4, 3), (4, 2, 1)
SMALLEST_IMAGE = 36  # What those convolutions reduce to one pixel.
_IMAGE_FEATURES = 256
_CONVNET_OPTIONS = {"activation", "activate_last", "orthogonal_gain"}


def make_network(
    inputs: Sequence[Spec],
    out_features: int,
    hidden_sizes: Sequence[int],
    *,
    channels: Sequence[int] = (32, 64, 64),
    standardize_images: bool = False,
    num_members: int | None = None,
    residual: bool = False,
    **options: Any,
) -> nn.Module:
    """An `MLP` that takes one tensor for each spec in `inputs`. `options` go to the `MLP`.

    Tensors are flattened, and categorical ones are one-hot encoded. Images, which are `uint8` and
    at least 36×36 with their channels first or last, pass through a convolution for each of
    `channels`. With `num_members`, it ends in an `EnsembleMLP`, and with `residual` in a
    `ResidualMLP`.

    >>> net = make_network([Categorical(16)], 4, [32])
    >>> net(torch.tensor([0, 15])).shape
    torch.Size([2, 4])
    """
    image = partial(_Image, channels=channels, standardize=standardize_images)
    build: Any = ResidualMLP if residual else MLP
    if num_members is not None:
        if residual:
            raise ValueError("Residual networks cannot be stacked. Build one for each member.")
        build = partial(EnsembleMLP, num_members=num_members)
    if len(inputs) == 1 and is_image(inputs[0]) and build is MLP and {*options} <= _CONVNET_OPTIONS:
        return image(inputs[0], out_features, hidden_sizes, **options)
    encoders = [
        image(spec, _IMAGE_FEATURES, (), activate_last=True) if is_image(spec) else Flatten(spec)
        for spec in inputs
    ]
    mlp = build(sum(e.out_features for e in encoders), out_features, hidden_sizes, **options)
    if all(len(spec.shape) == 1 and spec.dtype == torch.float32 for spec in inputs):
        return mlp
    return _Encoded(encoders, mlp)


def is_image(spec: Spec) -> bool:
    """Whether `make_network` convolves what the spec describes."""
    sizes = sorted(spec.shape)
    return spec.dtype == torch.uint8 and len(sizes) == 3 and sizes[1] >= SMALLEST_IMAGE


def policy_width(spec: Spec | Composite, *, log_std: bool = True) -> int:
    """How many outputs the net of a `StochasticActor` has: logits, means and perhaps log-stds."""
    if isinstance(spec, Composite):
        return sum(policy_width(leaf, log_std=log_std) for leaf in spec.leaves().values())
    if isinstance(spec, Categorical):
        return spec.n * spec.shape.numel()
    if isinstance(spec, MultiCategorical):
        return int(spec.nvec.sum())
    return spec.shape.numel() * (2 if log_std and not isinstance(spec, OneHot | Binary) else 1)


def is_partly_bounded(spec: Spec) -> bool:
    """Whether some elements of an action have both bounds, and some do not."""
    closed = (spec.high - spec.low).isfinite() if isinstance(spec, Bounded) else torch.tensor(False)
    return bool(closed.any() and not closed.all())


class PartlySquashed(nn.Module):
    """Passes the first outputs of `net` through a tanh where the action `spec` is bounded.

    Actors squash an action only if all its elements are. A clip would leave the others no gradient.
    """

    closed: Tensor

    def __init__(self, net: nn.Module, spec: Bounded) -> None:
        super().__init__()
        self.net = net
        self.register_buffer("closed", (spec.high - spec.low).isfinite().flatten(), False)

    def forward(self, *inputs: Tensor) -> Tensor:
        means, rest = self.net(*inputs).tensor_split([len(self.closed)], -1)
        return torch.cat([means.tanh().where(self.closed, means), rest], -1)


class Flatten(nn.Module):
    """One agent's value of a spec as a vector of floats, with categories one-hot."""

    def __init__(self, spec: Spec, group_dims: int = 0) -> None:
        super().__init__()
        self.rank, self.classes = len(spec.shape) - group_dims, 0
        if isinstance(spec, Categorical | MultiCategorical):
            self.classes = spec.n if isinstance(spec, Categorical) else int(spec.nvec.max())
        self.out_features = spec.shape[group_dims:].numel() * max(self.classes, 1)

    def forward(self, value: Tensor) -> Tensor:
        batch = value.shape[: value.ndim - self.rank]
        if self.classes:
            value = value.unsqueeze(-1) == torch.arange(self.classes, device=value.device)
        return value.reshape(*batch, self.out_features).float()


class _Image(ConvNet):
    def __init__(
        self, spec: Spec, width: int, hidden: Sequence[int], channels: Sequence[int], **options: Any
    ) -> None:
        if not 1 <= (depth := len(channels)) <= len(_STRIDES):
            raise ValueError(f"channels lists one to three convolutions, but got {channels}.")
        last = spec.shape[-1] < spec.shape[0]
        shape = (spec.shape[-1], *spec.shape[:-1]) if last else spec.shape
        options |= {"kernel_sizes": _KERNEL_SIZES[:depth], "strides": _STRIDES[:depth]}
        super().__init__(shape, width, hidden, channels=channels, **options)
        self.channels_last = last

    def forward(self, images: Tensor) -> Tensor:
        return super().forward(images.movedim(-1, -3) if self.channels_last else images)


class _Encoded(nn.Module):
    def __init__(self, encoders: Sequence[nn.Module], mlp: nn.Module) -> None:
        super().__init__()
        self.encoders, self.mlp = nn.ModuleList(encoders), mlp

    def forward(self, *values: Tensor) -> Tensor:
        return self.mlp(*(encode(v) for encode, v in zip(self.encoders, values, strict=True)))
