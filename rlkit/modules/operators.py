"""Networks that read their inputs from a TensorDict."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from rlkit._keys import Key, Path, show, to_key, to_paths
from rlkit._tensordicts import read

Keys = Key | Sequence[Key]


def key_list(keys: Sequence[Key]) -> list[Any]:
    """Keys as tensordict's `in_keys` and `out_keys` hold them."""
    return [to_key(key) for key in keys]


class Operator(TensorDictModuleBase):
    """Calls `net` with the entries at `in_keys` as its positional arguments."""

    def __init__(self, net: nn.Module, in_keys: Keys | None, out_keys: Sequence[Path]) -> None:
        super().__init__()
        if not isinstance(net, nn.Module) or isinstance(net, TensorDictModuleBase):
            raise TypeError(
                f"net must be an nn.Module from tensors to a tensor, but got {type(net).__name__}. "
                "Chain TensorDict modules with TensorDictSequential."
            )
        self.net = net
        self._inputs = [to_key(key) for key in to_paths(in_keys or "observation")]
        self.in_keys, self.out_keys = key_list(self._inputs), key_list(out_keys)

    def _run(self, td: TensorDictBase) -> Tensor:
        """The net's output, in at least single precision whatever autocast did."""
        out = self.net(*[read(td, key) for key in self._inputs])
        if not isinstance(out, Tensor):
            raise TypeError(
                f"The net must return one tensor, but returned a {type(out).__name__}. "
                "Concatenate its outputs along the last dimension."
            )
        return out.float() if out.dtype in (torch.bfloat16, torch.float16) else out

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
        return td.set(self.out_keys[0], self._run(td))
