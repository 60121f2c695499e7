"""Fitted Q evaluation, which learns the values of a policy that it does not change."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from rlkit.objectives.base import OffPolicyLoss
from rlkit.objectives.calls import act
from rlkit.objectives.critics import Critics
from rlkit.objectives.rows import Rows
from rlkit.objectives.wiring import actor_keys


class FQELoss(OffPolicyLoss):
    """Fitted Q evaluation (Le et al., 2019). Gives "loss_qvalue", and reports "td_error".

    It fits the critics to `r + γ Q'(s', π(s'))`, where Q' is the mean of their targets, kept
    between `min_value` and `max_value`. The actor may be any module that writes an action, of any
    kind that the critics take as an input. It gets no gradient, and needs no weights.
    """

    default_keys: ClassVar[dict[str, Any]] = {
        **OffPolicyLoss.default_keys,
        "state_action_value": "state_action_value",
    }
    critics: Critics
    target_critics: Critics
    min_value: float | None
    max_value: float | None

    def __init__(
        self,
        actor: nn.Module,
        critics: nn.Module | Sequence[nn.Module],
        *,
        gamma: float = 0.99,
        min_value: float | None = None,
        max_value: float | None = None,
        loss_function: str = "l2",
    ) -> None:
        super().__init__(gamma=gamma, loss_function=loss_function)
        if min_value is not None and max_value is not None and not min_value <= max_value:
            raise ValueError(f"min_value={min_value} must not exceed max_value={max_value}.")
        self.actor = actor  # Not by `add_actor`, since it may be frozen.
        self.set_keys(action=actor_keys(actor, None, "FQELoss").get("action", "action"))
        self.add_networks(critics=Critics(critics))
        self.add_targets("critics")
        self.register_constants(min_value=min_value, max_value=max_value)

    def forward(self, batch: TensorDictBase) -> TensorDict:
        rows = Rows(self, batch)
        with torch.no_grad():
            action = act(self.actor, rows, at_next=True)
            next_q = self.target_critics.score(rows, action, at_next=True).mean(-1)
            target = self.td_target(rows, self._clamped(next_q))
        loss_qvalue, td_error = self.td_loss(rows, self.critics.score(rows), target)
        return self.outputs(rows, td_error, loss_qvalue=loss_qvalue)

    def _clamped(self, value: Tensor) -> Tensor:
        unlimited = self.min_value is None and self.max_value is None
        return value if unlimited else value.clamp(self.min_value, self.max_value)
