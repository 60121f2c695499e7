"""Networks from tensors to a tensor."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rlkit._numbers import whole
from rlkit.modules.layers import BatchRenorm, MonteCarloDropout


class MLP(nn.Module):
    """Linear layers with an activation between them. Several inputs are concatenated.

    `activation` builds a module, as `nn.Tanh` does. `layer_norm` normalises before each
    activation, and `activate_last` treats the output like a hidden layer, as suits an encoder.
    `orthogonal_gain` switches to orthogonal weights and zero biases, with that gain on the output
    layer and √2 on the others; PPO uses 0.01 for the actor and 1 for the critic.

    DroQ's critics have `layer_norm`, and before it a `MonteCarloDropout` at the rate `mc_dropout`.
    CrossQ's networks have `batch_renorm`: a `BatchRenorm` on the input and after each activation.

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
        mc_dropout: float = 0.0,
        batch_renorm: bool = False,
        activate_last: bool = False,
        orthogonal_gain: float | None = None,
    ) -> None:
        super().__init__()
        sizes = layer_sizes(in_features, hidden_sizes, out_features)
        self.in_features, self.out_features = sizes[0], sizes[-1]
        self.layers = nn.Sequential(BatchRenorm(sizes[0])) if batch_renorm else nn.Sequential()
        for depth, (fan_in, fan_out) in enumerate(pairwise(sizes), 1):
            hidden = depth < len(sizes) - 1
            if orthogonal_gain is None:
                self.layers.append(nn.Linear(fan_in, fan_out))
            else:
                gain = math.sqrt(2) if hidden else orthogonal_gain
                self.layers.append(OrthogonalLinear(fan_in, fan_out, gain=gain))
            if hidden or activate_last:
                if mc_dropout:
                    self.layers.append(MonteCarloDropout(mc_dropout))
                if layer_norm:
                    self.layers.append(nn.LayerNorm(fan_out))
                self.layers.append(activation())
                if batch_renorm:
                    self.layers.append(BatchRenorm(fan_out))

    def forward(self, *inputs: Tensor) -> Tensor:
        layers = self.layers
        first: Any = next(iter(layers))
        like = first.bias  # Not the weight, which a weight norm would work out anew for each read.
        like = next(first.parameters()) if like is None else like
        return layers(concatenate(inputs, self.in_features, like.dtype))


class ConvNet(nn.Module):
    """Convolutions and then an `MLP`, over `[*batch, channels, height, width]` images.

    The defaults are those of Mnih et al. (2015). `uint8` images are divided by 255, so a replay
    buffer can hold them as bytes. `standardize` then gives each image a mean of 0 and a variance
    of 1: on a flat background, a filter is otherwise on or off everywhere, and may die as a whole.
    The other options are as in `MLP`.

    >>> ConvNet((4, 84, 84), 6)(torch.zeros(2, 3, 4, 84, 84, dtype=torch.uint8)).shape
    torch.Size([2, 3, 6])
    """

    def __init__(
        self,
        in_shape: Sequence[int],
        out_features: int,
        hidden_sizes: Sequence[int] = (512,),
        *,
        channels: Sequence[int] = (32, 64, 64),
        kernel_sizes: Sequence[int] = (8, 4, 3),
        strides: Sequence[int] = (4, 2, 1),
        standardize: bool = False,
        activation: Callable[[], nn.Module] = nn.ReLU,
        activate_last: bool = False,
        orthogonal_gain: float | None = None,
    ) -> None:
        super().__init__()
        if len(in_shape) != 3 or not len(channels) == len(kernel_sizes) == len(strides):
            raise ValueError(
                "in_shape must be (channels, height, width), and channels, kernel_sizes and "
                f"strides equally long, but got {in_shape}, {channels}, {kernel_sizes}, {strides}."
            )
        self.in_shape, self.standardize = tuple(in_shape), standardize
        depth, height, width = in_shape
        self.convolutions, plain = nn.Sequential(), orthogonal_gain is None
        for out_depth, kernel, stride in zip(channels, kernel_sizes, strides, strict=True):
            if min(height, width) < whole("kernel_sizes", kernel):
                raise ValueError(
                    f"Images of shape {self.in_shape} shrink to {height}×{width}, less than a "
                    f"kernel of {kernel}. Put channels first, or use smaller kernels and strides."
                )
            sizes = depth, whole("channels", out_depth), kernel, whole("strides", stride)
            layer = nn.Conv2d(*sizes) if plain else OrthogonalConv2d(*sizes, gain=math.sqrt(2))
            self.convolutions.append(layer).append(activation())
            depth = out_depth
            height, width = (height - kernel) // stride + 1, (width - kernel) // stride + 1
        self.head = MLP(
            depth * height * width,
            out_features,
            hidden_sizes,
            activation=activation,
            activate_last=activate_last,
            orthogonal_gain=orthogonal_gain,
        )
        self.out_features = out_features

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[-3:] != self.in_shape:
            raise ValueError(
                f"The network takes images of shape {self.in_shape}, channels first, "
                f"but got {tuple(images.shape)}."
            )
        x = images.reshape(-1, *self.in_shape).to(next(self.parameters()).dtype)
        x = x / 255 if images.dtype == torch.uint8 else x
        if self.standardize:
            x = x - x.mean((1, 2, 3), keepdim=True)
            x = x * (x.square().mean((1, 2, 3), keepdim=True) + 1e-5).rsqrt()
        features = self.convolutions(x)
        return self.head(features.reshape(*images.shape[:-3], self.head.in_features))


class DuelingHead(nn.Module):
    """`Q = V + A - mean(A)` (Wang et al., 2016), from an `MLP` for each of V and A.

    With `num_atoms` it gives that many logits or quantiles for each action in turn.

    >>> nn.Sequential(MLP(4, 32, activate_last=True), DuelingHead(32, 2))(torch.zeros(8, 4)).shape
    torch.Size([8, 2])
    """

    def __init__(
        self,
        in_features: int,
        num_actions: int,
        hidden_sizes: Sequence[int] = (),
        *,
        num_atoms: int = 1,
        activation: Callable[[], nn.Module] = nn.ReLU,
    ) -> None:
        super().__init__()
        self.in_features, self.num_atoms = in_features, num_atoms
        self.out_features = num_actions * num_atoms
        self.value = MLP(in_features, num_atoms, hidden_sizes, activation=activation)
        self.advantage = MLP(in_features, self.out_features, hidden_sizes, activation=activation)

    def forward(self, *inputs: Tensor) -> Tensor:
        advantage = self.advantage(*inputs).unflatten(-1, (-1, self.num_atoms))
        centred = advantage - advantage.mean(-2, keepdim=True)
        return (self.value(*inputs).unsqueeze(-2) + centred).flatten(-2)


class EnsembleMLP(nn.Module):
    """Independently initialised MLPs with stacked weights: one batched product per layer.

    All members see the same inputs, and the output is `[*batch, num_members, out_features]`.
    Losses count a critic that is built on it as `num_members` critics. The options are `MLP`'s.

    >>> EnsembleMLP(4, 1, [64, 64], num_members=10)(torch.zeros(8, 3), torch.zeros(8, 1)).shape
    torch.Size([8, 10, 1])
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        hidden_sizes: Sequence[int] = (64, 64),
        *,
        num_members: int,
        activation: Callable[[], nn.Module] = nn.ReLU,
        layer_norm: bool = False,
        mc_dropout: float = 0.0,
    ) -> None:
        super().__init__()
        num_members = whole("num_members", num_members)
        sizes = layer_sizes(in_features, hidden_sizes, out_features)
        self.in_features, self.out_features, self.num_members = sizes[0], sizes[-1], num_members
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for fan_in, fan_out in pairwise(sizes):
            self.weights.append(torch.empty(num_members, fan_in, fan_out))
            self.biases.append(torch.empty(num_members, 1, fan_out))
        self.reset_parameters()
        self.activation = activation()
        self.norms = nn.ModuleList()
        for width in sizes[1:-1]:
            self.norms.append(stages := nn.Sequential())
            if mc_dropout:
                stages.append(MonteCarloDropout(mc_dropout))
            if layer_norm:
                stages.append(_MemberNorm(num_members, width))

    def reset_parameters(self) -> None:
        """Draw every member's weights anew, as `nn.Linear` does."""
        for weight, bias in zip(self.weights, self.biases, strict=True):
            limit = weight.shape[1] ** -0.5
            nn.init.uniform_(weight, -limit, limit)
            nn.init.uniform_(bias, -limit, limit)

    def forward(self, *inputs: Tensor) -> Tensor:
        joined = concatenate(inputs, self.in_features, self.weights[0].dtype)
        x = joined.reshape(1, -1, self.in_features).expand(self.num_members, -1, -1)
        for depth, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            x = self.activation(self.norms[depth - 1](x)) if depth else x
            x = torch.baddbmm(bias, x, weight)
        return x.transpose(0, 1).reshape(*joined.shape[:-1], self.num_members, self.out_features)


class _MemberNorm(nn.Module):
    """A layer norm of `[members, rows, width]`, with a gain and a bias for each member."""

    def __init__(self, members: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(members, 1, width))
        self.bias = nn.Parameter(torch.zeros(members, 1, width))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:]) * self.weight + self.bias


class _Orthogonal(nn.Module):
    """Gives a layer orthogonal weights and zero biases, also when it is reset."""

    weight: Any
    bias: Any

    def __init__(self, *sizes: int, gain: float) -> None:
        if not 0 <= gain < math.inf:
            raise ValueError(f"orthogonal_gain must be finite and at least 0, but got {gain}.")
        self.gain = gain
        super().__init__(*sizes)

    def reset_parameters(self) -> None:
        # torch's own draws are thrown away, but every seeded result depends on their being made.
        super().reset_parameters()  # type: ignore[misc]
        nn.init.orthogonal_(self.weight, self.gain)
        nn.init.zeros_(self.bias)


class OrthogonalLinear(_Orthogonal, nn.Linear):
    """A linear layer that starts orthogonal."""


class OrthogonalConv2d(_Orthogonal, nn.Conv2d):
    """A convolution that starts orthogonal."""


def layer_sizes(in_features: int, hidden_sizes: Sequence[int], out_features: int) -> list[int]:
    """The widths of all layers, checked."""
    if isinstance(hidden_sizes, int):
        raise TypeError(f"hidden_sizes lists a width per layer: pass [{hidden_sizes}].")
    sizes = [int(size) for size in (in_features, *hidden_sizes, out_features)]
    if min(sizes) < 1:
        raise ValueError(
            "Every layer needs at least one unit, but in_features, hidden_sizes and out_features "
            f"are {sizes}."
        )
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
