"""Implicit Q-learning, which never scores an action that the data lacks."""

from typing import ClassVar

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from rlkit._keys import Key
from rlkit.objectives.base import checked
from rlkit.objectives.calls import Policy, action_keys, evaluate, next_inputs, scratch, value_key
from rlkit.objectives.critics import CriticList, Critics
from rlkit.objectives.off_policy import OffPolicyLoss
from rlkit.objectives.rows import Rows


class IQLLoss(OffPolicyLoss):
    """IQL (Kostrikov et al., 2022), for any action that the critics take as an input.

    With `u = min target Q(s, a) - V(s)`, "loss_value" fits V to an upper `expectile` of Q,
    "loss_qvalue" fits Q to `r + γ V(s')`, and "loss_actor" is the negative log-likelihood of the
    stored action weighted by `min(exp(temperature * u), max_weight)`. It reports "td_error", and
    as "entropy" that likelihood without weights. Only the critics have targets.
    """

    default_keys: ClassVar[dict[str, Key]] = {
        **OffPolicyLoss.default_keys,
        "state_action_value": "state_action_value",
        "value": "state_value",
    }
    target_critics: Critics
    expectile: Tensor
    temperature: Tensor
    max_weight: Tensor

    def __init__(
        self,
        actor: nn.Module,
        critics: CriticList,
        value_network: nn.Module,
        *,
        expectile: float = 0.7,
        temperature: float = 3.0,
        max_weight: float = 100.0,
        gamma: float = 0.99,
        loss_function: str = "l2",
    ) -> None:
        super().__init__(gamma=gamma, loss_function=loss_function)
        self.actor, self.critics = checked("actor", actor), Critics(critics)
        self.value_network = checked("value_network", value_network)
        self.set_keys(action=action_keys(actor).get("action", "action"))
        self.set_keys(value=value_key(value_network, "state_value"))
        self._add_targets("critics")
        self._schedulable(expectile=expectile, at_most=1)
        self._schedulable(temperature=temperature, max_weight=max_weight)

    def forward(self, batch: TensorDictBase) -> TensorDict:
        rows, key = self._rows(batch), self.key("action")
        with torch.no_grad():
            next_value = self._value(rows, next_inputs(self.value_network, rows))
            target = self._td_target(rows, next_value)
            q = self.target_critics.score(rows).amin(-1)
        loss_qvalue, td_error = self._regress(rows, self.critics.score(rows), target)

        advantage = rows.clean(q - self._value(rows, scratch(batch)))
        side = torch.where(advantage > 0, self.expectile, 1 - self.expectile)

        weight = (self.temperature * advantage.detach()).exp().minimum(self.max_weight)
        log_prob = Policy(self.actor, scratch(batch), len(rows.shape)).log_prob(batch, key)
        log_prob = rows.exact(log_prob, key)
        return self._outputs(
            rows,
            td_error,
            loss_qvalue=loss_qvalue,
            loss_value=rows.mean(side * advantage.square()),
            loss_actor=-rows.mean(weight * log_prob),
            entropy=-rows.mean(log_prob.detach()),
        )

    def _value(self, rows: Rows, inputs: TensorDictBase) -> Tensor:
        key = self.key("value")
        return rows.fit(evaluate(self.value_network, inputs, key), key)
