"""Networks that fit whatever specs an env has."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rlkit.modules import MLP
from rlkit.specs import Binary, Categorical, Composite, MultiCategorical, OneHot, Spec


def make_network(
    inputs: Sequence[Spec], out_features: int, hidden_sizes: Sequence[int], **options: Any
) -> nn.Module:
    """An `MLP` that takes one tensor for each spec in `inputs`. `options` go to the `MLP`.

    Tensors are flattened, and categorical ones are one-hot encoded.

    >>> net = make_network([Categorical(16)], 4, [32])
    >>> net(torch.tensor([0, 15])).shape
    torch.Size([2, 4])
    """
    encoders = [_Flatten(spec) for spec in inputs]
    mlp = MLP(sum(e.out_features for e in encoders), out_features, hidden_sizes, **options)
    if all(len(spec.shape) == 1 and spec.dtype == torch.float32 for spec in inputs):
        return mlp
    return _Encoded(encoders, mlp)


def policy_width(spec: Spec | Composite, *, log_std: bool = True) -> int:
    """How many outputs the net of a `StochasticActor` has: logits, means and perhaps log-stds."""
    if isinstance(spec, Composite):
        return sum(policy_width(leaf, log_std=log_std) for leaf in spec.leaves().values())
    if isinstance(spec, Categorical):
        return spec.n * spec.shape.numel()
    if isinstance(spec, MultiCategorical):
        return int(spec.nvec.sum())
    return spec.shape.numel() * (2 if log_std and not isinstance(spec, OneHot | Binary) else 1)


class _Flatten(nn.Module):
    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.rank, self.classes = len(spec.shape), 0
        if isinstance(spec, Categorical | MultiCategorical):
            self.classes = spec.n if isinstance(spec, Categorical) else int(spec.nvec.max())
        self.out_features = spec.shape.numel() * max(self.classes, 1)

    def forward(self, value: Tensor) -> Tensor:
        batch = value.shape[: value.ndim - self.rank]
        if self.classes:
            value = value.unsqueeze(-1) == torch.arange(self.classes, device=value.device)
        return value.reshape(*batch, self.out_features).float()


class _Encoded(nn.Module):
    def __init__(self, encoders: Sequence[nn.Module], mlp: MLP) -> None:
        super().__init__()
        self.encoders, self.mlp = nn.ModuleList(encoders), mlp

    def forward(self, *values: Tensor) -> Tensor:
        return self.mlp(*(encode(v) for encode, v in zip(self.encoders, values, strict=True)))
