"""Fully connected networks."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn


class MLP(nn.Module):
    """Linear layers with an activation between them. Several inputs are concatenated.

    `activation` builds a module, as `nn.Tanh` does. `layer_norm` normalises before each
    activation, and `activate_last` treats the output like a hidden layer, as suits an encoder.
    `orthogonal_gain` switches to orthogonal weights and zero biases, with that gain on the output
    layer and √2 on the others; PPO uses 0.01 for the actor and 1 for the critic.

    >>> MLP(4, 1, [64, 64])(torch.zeros(8, 3), torch.zeros(8, 1)).shape
    torch.Size([8, 1])
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        hidden_sizes: Sequence[int] = (64, 64),
        *,
        activation: Callable[[], nn.Module] = nn.ReLU,
        layer_norm: bool = False,
        activate_last: bool = False,
        orthogonal_gain: float | None = None,
    ) -> None:
        super().__init__()
        sizes = layer_sizes(in_features, hidden_sizes, out_features)
        self.in_features, self.out_features = sizes[0], sizes[-1]
        self.layers = nn.Sequential()
        for depth, (fan_in, fan_out) in enumerate(pairwise(sizes), 1):
            hidden = depth < len(sizes) - 1
            linear = nn.Linear(fan_in, fan_out)
            if orthogonal_gain is not None:
                nn.init.orthogonal_(linear.weight, math.sqrt(2) if hidden else orthogonal_gain)
                nn.init.zeros_(linear.bias)
            self.layers.append(linear)
            if hidden or activate_last:
                if layer_norm:
                    self.layers.append(nn.LayerNorm(fan_out))
                self.layers.append(activation())

    def forward(self, *inputs: Tensor) -> Tensor:
        layers = self.layers
        first: Any = next(iter(layers))
        return layers(concatenate(inputs, self.in_features, first.weight.dtype))


def layer_sizes(in_features: int, hidden_sizes: Sequence[int], out_features: int) -> list[int]:
    """The widths of all layers, checked."""
    if isinstance(hidden_sizes, int):
        raise TypeError(f"hidden_sizes lists a width per layer: pass [{hidden_sizes}].")
    sizes = [int(size) for size in (in_features, *hidden_sizes, out_features)]
    if min(sizes) < 1:
        raise ValueError(f"Every layer needs at least one unit, but the widths are {sizes}.")
    return sizes


def concatenate(inputs: Sequence[Tensor], width: int, dtype: torch.dtype) -> Tensor:
    """Join a network's inputs along their last dimension, in the dtype of its weights."""
    joined = inputs[0]
    if len(inputs) > 1 and all(x.shape[:-1] == joined.shape[:-1] for x in inputs):
        joined = torch.cat(tuple(inputs), -1)
    elif len(inputs) > 1:
        raise ValueError(
            f"The inputs have shapes {[tuple(x.shape) for x in inputs]}, which cannot be "
            "concatenated. They must agree in all but their last dimension."
        )
    if joined.shape[-1:] != (width,):
        raise ValueError(
            f"The network takes {width} features, but its inputs have shapes "
            f"{[tuple(x.shape) for x in inputs]}. Their last dimensions must add up to {width}."
        )
    return joined if joined.dtype == dtype else joined.to(dtype)
