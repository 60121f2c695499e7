"""Networks from tensors to a tensor, and the wrappers that feed them from a TensorDict."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torch.nn import functional as F

from rlkit._keys import Key, KeyPath, show, to_key, to_path, to_paths
from rlkit._numbers import whole
from rlkit._tensordicts import entries, holds, read, unchecked, write
from rlkit.modules.layers import BatchRenorm, MonteCarloDropout
from rlkit.modules.schedulable import Schedulable

Keys = Key | Sequence[Key]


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


def key_list(keys: Sequence[Key]) -> list[Any]:
    """Keys as tensordict's `in_keys` and `out_keys` hold them."""
    return [to_key(key) for key in keys]


class Operator(Schedulable, TensorDictModuleBase):
    """Calls `net` with the entries at `in_keys` as its positional arguments.

    It reads `other_keys` too, but does not pass them to the net.
    """

    net: nn.Module
    in_keys: list[Any]

    def __init__(
        self,
        net: nn.Module,
        in_keys: Keys | None,
        out_keys: Sequence[KeyPath],
        other_keys: Sequence[KeyPath] = (),
    ) -> None:
        super().__init__()
        if not isinstance(net, nn.Module) or isinstance(net, TensorDictModuleBase):
            raise TypeError(
                f"net must be an nn.Module from tensors to a tensor, but got {type(net).__name__}. "
                "Chain TensorDict modules with TensorDictSequential."
            )
        self.net = net
        self._inputs = to_paths(in_keys or "observation")
        keys = key_list([*self._inputs, *other_keys])
        self.register_option("in_keys", keys, partial(_starting_with, self._inputs))
        self.out_keys = key_list(out_keys)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "net":
            self._needs_flat_batch = has_batch_norm(value)

    def _run(self, td: TensorDictBase) -> Tensor:
        """The net's output, in at least single precision."""
        inputs, shape = [read(td, key) for key in self._inputs], None
        # A TensorDict with no batch size is one env's step, or else leaves batching to its tensors.
        if self._needs_flat_batch and (td.ndim or inputs[0].ndim == 1 or holds(td, ("is_init",))):
            shape = td.batch_size
            inputs = [x.reshape(shape.numel(), *x.shape[len(shape) :]) for x in inputs]
        out = self.net(*inputs)
        if not isinstance(out, Tensor):
            raise TypeError(
                f"The net must return one tensor, but returned a {type(out).__name__}. "
                "Concatenate its outputs along the last dimension."
            )
        return single_precision(out if shape is None else out.reshape(shape + out.shape[1:]))

    def _check_output(self, out: Tensor, group: torch.Size, width: int, layout: str) -> None:
        if out.shape[-len(group) - 1 :] != (*group, width):
            raise ValueError(
                f"The net of this {type(self).__name__} returned shape {tuple(out.shape)}, but its "
                f"action spec needs one that ends in {(*group, width)}: {layout}."
            )


class ValueOperator(Operator):
    """Writes a net's estimate of a value, `[*batch, 1]`.

    The default output key is "state_action_value" if one of `in_keys` is named "action", and
    "state_value" otherwise.

    >>> from tensordict import TensorDict
    >>> from rlkit.modules import MLP
    >>> critic = ValueOperator(MLP(4, 1), in_keys=["observation", "action"])
    >>> td = TensorDict(observation=torch.zeros(8, 3), action=torch.zeros(8, 1), batch_size=[8])
    >>> critic(td)["state_action_value"].shape
    torch.Size([8, 1])
    """

    def __init__(
        self, net: nn.Module, in_keys: Keys | None = None, out_keys: Keys | None = None
    ) -> None:
        takes_action = any(key[-1] == "action" for key in to_paths(in_keys or []))
        outputs = to_paths(out_keys or ("state_action_value" if takes_action else "state_value"))
        if len(outputs) != 1:
            raise ValueError(f"A ValueOperator writes one key, but out_keys is {show(*outputs)}.")
        super().__init__(net, in_keys, outputs)

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        return store(td, to_path(self.out_keys[0]), self._run(td))


def has_batch_norm(net: nn.Module) -> bool:
    """Whether `net` needs exactly one batch dimension: batch norm takes the second for channels."""
    kinds = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm
    lazy = nn.LazyBatchNorm1d, nn.LazyBatchNorm2d, nn.LazyBatchNorm3d
    return any(isinstance(layer, (*kinds, *lazy)) for layer in net.modules())


def single_precision(x: Tensor) -> Tensor:
    """`x` in at least single precision, whatever autocast did."""
    return x.float() if x.dtype in (torch.bfloat16, torch.float16) else x


def _starting_with(inputs: list[KeyPath], name: str, keys: Any) -> Any:
    """A subclass may list more keys that it reads, but the net's arguments are fixed."""
    if to_paths(keys)[: len(inputs)] != inputs:
        raise AttributeError(
            f"The net takes {show(*inputs)}, whatever is assigned to {name}. Wrap it anew, with "
            f"{name}={keys!r}."
        )
    return keys


def store(td: TensorDictBase, key: KeyPath, value: Tensor) -> TensorDictBase:
    """`td.set(key, value)`, which in the usual case costs as much as a small layer, but faster."""
    shape = td.batch_size
    if len(key) > 1 or value.shape[: len(shape)] != shape or td.device not in (None, value.device):
        return td.set(key, value)
    write(td, key, value)
    return td


def scratch(
    td: TensorDictBase, *, repeats: int | None = None, named: bool = True, shared: str = ""
) -> TensorDict:
    """A copy of `td` that shares its tensors, for a module to write into.

    With `repeats`, it holds `td` that many times along a new first dimension. Only the root keeps
    its "time", without which a recurrent module takes one step. The group `shared` is not copied.
    """
    content = dict(entries(td))
    for name, value in list(content.items()):
        if type(value) is not Tensor and name != shared and isinstance(value, TensorDictBase):
            content[name] = scratch(value, repeats=repeats, named=False)
        elif repeats is not None and isinstance(value, Tensor):
            content[name] = value.expand(repeats, *value.shape)
        elif repeats is not None:
            del content[name]
    shape, names = td.batch_size, td.names if named else []
    if repeats is not None:
        shape, names = torch.Size((repeats, *shape)), [None, *names]
    if "time" not in names:
        return unchecked(content, shape, td.device)
    if torch.compiler.is_dynamo_compiling():
        return TensorDict(content, shape, device=td.device, names=names)
    return unchecked(content, shape, td.device, names)
