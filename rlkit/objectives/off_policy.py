"""The base of losses that learn values from replayed transitions."""

from typing import ClassVar

import torch
from torch import Tensor

from rlkit._keys import Key
from rlkit._tensordicts import align
from rlkit.objectives.base import DISTANCES, LossModule, distance
from rlkit.objectives.rows import ROW_KEYS, STEP_KEYS, Rows


class OffPolicyLoss(LossModule):
    """Learns from replayed transitions, and reports each one's absolute error as "td_error".

    A subclass registers its networks with `add_actor`, `add_networks` and `add_targets`. Its
    `forward` makes `Rows(self, batch)`, calls `td_target` and `td_loss`, and returns
    `self.outputs(rows, td_error, loss=...)`. It then handles time limits, n-step discounts,
    priority weights, padding and groups of agents. `rlkit.testing.check_loss` checks it.

    Args:
        gamma: The discount. A ("next", "discount") `[*batch, 1]`, as n-step samples have, replaces
            it.
        loss_function: How `td_loss` measures an error: "l2", "l1" or "smooth_l1" (Huber).
    """

    default_keys: ClassVar[dict[str, Key]] = {
        "action": "action",
        "priority": "td_error",
        "priority_weight": "priority_weight",
        **STEP_KEYS,
        **ROW_KEYS,
    }
    gamma: Tensor
    loss_function: str

    def __init__(self, *, gamma: float = 0.99, loss_function: str = "l2") -> None:
        super().__init__()
        self.register_settings(gamma=gamma, at_most=1)
        self.register_option("loss_function", loss_function, DISTANCES)

    def td_target(self, rows: Rows, next_value: Tensor) -> Tensor:
        """`r + γ next_value`, or `r` alone after a termination, for `next_value[*rows, ...]`."""
        reward, ended = rows.read("reward", at_next=True), rows.flag("terminated")
        discount = rows.discount(self.gamma)
        if next_value.shape[: reward.ndim] != reward.shape:
            raise ValueError(
                f"next_value has shape {tuple(next_value.shape)}, but needs one that starts with "
                f"the rows' {tuple(rows.shape)}."
            )
        if next_value.ndim > reward.ndim:
            reward, ended, discount = (align(x, next_value) for x in (reward, ended, discount))
        target = torch.where(ended, reward, torch.addcmul(reward, discount, next_value))
        return rows.zero_ignored(target)

    def td_loss(self, rows: Rows, values: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """The term that moves `values` to `target[*rows]`, and each row's absolute error.

        `values` is `[*rows]` or `[*rows, critics]`. The term is summed over critics and weighted by
        "priority_weight", and the error is averaged over critics.
        """
        values = values.unsqueeze(-1) if values.shape == rows.shape else values
        if target.shape != rows.shape or values.shape[:-1] != rows.shape:
            raise ValueError(
                f"The values have shape {tuple(values.shape)} and the target "
                f"{tuple(target.shape)}, but the rows are {tuple(rows.shape)}. Only the values "
                "may add a dimension, of critics. Drop a trailing singleton with squeeze(-1)."
            )
        error = rows.zero_ignored(values - target.unsqueeze(-1))
        loss = rows.weighted_mean(distance(error, self.loss_function).sum(-1))
        return loss, error.detach().abs().mean(-1)
