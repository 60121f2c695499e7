"""Implicit Q-learning, which never scores an action that the data lacks."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from rlkit.objectives.base import OffPolicyLoss
from rlkit.objectives.calls import output_key, state_value
from rlkit.objectives.critics import Critics
from rlkit.objectives.policy import Policy
from rlkit.objectives.rows import Rows


class IQLLoss(OffPolicyLoss):
    """IQL (Kostrikov et al., 2022), for any action that the critics take as an input.

    With `u = min target Q(s, a) - V(s)`, "loss_value" fits V to an upper `expectile` of Q,
    "loss_qvalue" fits Q to `r + γ V(s')`, and "loss_actor" is the negative log-likelihood of the
    stored action weighted by `min(exp(temperature * u), max_weight)`. It reports "td_error", and
    as "entropy" that likelihood without weights. Only the critics have targets.
    """

    default_keys: ClassVar[dict[str, Any]] = {
        **OffPolicyLoss.default_keys,
        "state_action_value": "state_action_value",
        "value": "state_value",
    }
    actor: nn.Module
    critics: Critics
    value_network: nn.Module
    target_critics: Critics
    expectile: Tensor
    temperature: Tensor
    max_weight: Tensor

    def __init__(
        self,
        actor: nn.Module,
        critics: nn.Module | Sequence[nn.Module],
        value_network: nn.Module,
        *,
        expectile: float = 0.7,
        temperature: float = 3.0,
        max_weight: float = 100.0,
        gamma: float = 0.99,
        loss_function: str = "l2",
    ) -> None:
        super().__init__(gamma=gamma, loss_function=loss_function)
        self.add_actor(actor, stochastic=True)
        self.add_networks(critics=Critics(critics), value_network=value_network)
        self.set_keys(value=output_key(value_network, "state_value"))
        self.add_targets("critics")
        self.register_settings(expectile=expectile, at_most=1)
        self.register_settings(temperature=temperature, max_weight=max_weight)

    def forward(self, batch: TensorDictBase) -> TensorDict:
        rows = Rows(self, batch)
        with torch.no_grad():
            target = self.td_target(rows, state_value(self.value_network, rows, at_next=True))
            q = self.target_critics.score(rows).amin(-1)
        loss_qvalue, td_error = self.td_loss(rows, self.critics.score(rows), target)

        advantage = rows.zero_ignored(q - state_value(self.value_network, rows))
        side = torch.where(advantage > 0, self.expectile, 1 - self.expectile)

        weight = (self.temperature * advantage.detach()).exp().minimum(self.max_weight)
        log_prob = Policy(self.actor, rows).log_prob()
        return self.outputs(
            rows,
            td_error,
            loss_qvalue=loss_qvalue,
            loss_value=rows.mean(side * advantage.square()),
            loss_actor=-rows.mean(weight * log_prob),
            entropy=-rows.mean(log_prob.detach()),
        )
