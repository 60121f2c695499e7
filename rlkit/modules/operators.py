"""The wrappers that feed a network from a TensorDict, and write its output there."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from rlkit._keys import Key, KeyPath, show, to_key, to_path, to_paths
from rlkit._tensordicts import entries, holds, read, unchecked, write
from rlkit.modules.schedulable import Schedulable

Keys = Key | Sequence[Key]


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
