"""What the off-policy losses share: target networks, the TD target and weighted regression."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any, ClassVar, Self

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from rlkit._keys import Key, show, to_key
from rlkit._tensordicts import align, read
from rlkit.objectives.base import LossModule, check_memories, distance, distance_name, outputs
from rlkit.objectives.rows import ROW_KEYS, STEP_KEYS, Rows


class OffPolicyLoss(LossModule):
    """Learns from replayed transitions, and reports each one's absolute error as "td_error".

    A "priority_weight" `[*batch]` weights the value term. A ("next", "discount") `[*batch, 1]`,
    as n-step samples have, replaces `gamma`.
    """

    default_keys: ClassVar[dict[str, Key]] = {
        "action": "action",
        "priority": "td_error",
        "priority_weight": "priority_weight",
        **STEP_KEYS,
        **ROW_KEYS,
    }
    gamma: Tensor

    def __init__(self, *, gamma: float, loss_function: str = "l2") -> None:
        super().__init__()
        self._schedulable(gamma=gamma, at_most=1)
        self.loss_function = distance_name(loss_function)
        self._targeted: Sequence[str] = ()

    def target_pairs(self) -> list[tuple[nn.Module, nn.Module]]:
        return [(getattr(self, name), getattr(self, f"target_{name}")) for name in self._targeted]

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for _, target in self.target_pairs():
            target.eval()
        return self

    def _add_targets(self, *names: str) -> None:
        """Give each of these submodules a frozen copy, `target_<name>`. Shared layers stay so."""
        check_memories(getattr(self, "actor", None) or getattr(self, names[0]), self)
        copies = deepcopy([getattr(self, name) for name in names])
        for name, copy in zip(names, copies, strict=True):
            copy.zero_grad()
            self.add_module(f"target_{name}", copy.requires_grad_(False).eval())
        self._targeted = names

    def _rows(self, batch: TensorDictBase) -> Rows:
        return Rows(self, batch, ["action"])

    def _td_target(self, rows: Rows, next_value: Tensor) -> Tensor:
        """`r + γ next_value` unless terminated, for `next_value[*rows, ...]`."""
        reward, ended = rows.column("reward", ("next",)), rows.flag("terminated")
        discount = rows.discount(self.gamma)
        if next_value.ndim > reward.ndim:
            reward, ended, discount = (align(x, next_value) for x in (reward, ended, discount))
        return rows.clean(torch.where(ended, reward, torch.addcmul(reward, discount, next_value)))

    def _regress(self, rows: Rows, values: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """The loss of `values[*rows, critics]`, summed over critics, and each row's mean error."""
        error = rows.clean(values - target.unsqueeze(-1))
        loss = self._weighted_mean(rows, distance(error, self.loss_function).sum(-1))
        return loss, error.detach().abs().mean(-1)

    def _weighted_mean(self, rows: Rows, losses: Tensor) -> Tensor:
        key = self.key("priority_weight")
        weight = rows.optional("priority_weight")
        if weight is None:
            return rows.mean(losses)
        if weight.shape != rows.batch.batch_size:
            raise ValueError(
                f"{show(key)} has shape {tuple(weight.shape)}, but needs one weight per "
                f"transition, {tuple(rows.batch.batch_size)}, without a trailing singleton."
            )
        return rows.mean(losses * align(weight, losses).to(losses.dtype))

    def _outputs(self, rows: Rows, td_error: Tensor, **entries: Any) -> TensorDict:
        return outputs(**entries).set(
            to_key(self.key("priority")), rows.per_step(td_error.detach())
        )

    def _action_index(self, rows: Rows, n: int) -> Tensor:
        """The stored choice among `n` actions, as an index whether or not it is one-hot."""
        action = read(rows.batch, self.key("action"))
        if action.shape == (*rows.shape, n):
            return action.long().argmax(-1)
        if action.is_floating_point():
            raise TypeError(
                f"{type(self).__name__} needs discrete actions, but {show(self.key('action'))} is "
                f"{action.dtype} of shape {tuple(action.shape)}."
            )
        return rows.clean(rows.exact(action, self.key("action")).long())
