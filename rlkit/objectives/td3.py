"""Deterministic policy gradients: DDPG and TD3."""

from typing import ClassVar

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from rlkit._keys import Key
from rlkit._numbers import whole
from rlkit.modules import Actor, QValueActor
from rlkit.modules.actions import Bounds, is_continuous, single_action
from rlkit.objectives.base import checked
from rlkit.objectives.calls import (
    deterministic_action,
    flat_stages,
    next_inputs,
    scratch,
    value_key,
)
from rlkit.objectives.critics import CriticList, Critics
from rlkit.objectives.off_policy import OffPolicyLoss
from rlkit.objectives.rows import Rows
from rlkit.specs import Composite, Spec


class DeterministicLoss(OffPolicyLoss):
    """A deterministic actor and its critics, all with targets."""

    default_keys: ClassVar[dict[str, Key]] = {
        **OffPolicyLoss.default_keys,
        "state_action_value": "state_action_value",
    }
    target_actor: nn.Module
    target_critics: Critics

    def __init__(
        self, actor: nn.Module, critics: CriticList, *, gamma: float, loss_function: str
    ) -> None:
        super().__init__(gamma=gamma, loss_function=loss_function)
        self.actor, self.critics = checked("actor", actor), Critics(critics)
        head = list(flat_stages(actor))[-1]
        if isinstance(head, QValueActor) or hasattr(head, "get_dist"):
            raise TypeError(
                f"{type(self).__name__} needs a deterministic actor of continuous actions, such as "
                f"Actor, but got a {type(head).__name__}."
            )
        self._add_targets("actor", "critics")
        self._actor_writes = value_key(head, "action")
        self.set_keys(action=self._actor_writes)

    def _act(self, actor: nn.Module, inputs: TensorDictBase) -> Tensor:
        return deterministic_action(actor, inputs, self._actor_writes)

    def _next_action(self, rows: Rows) -> Tensor:
        return self._act(self.target_actor, next_inputs(self.target_actor, rows))

    def _actor_loss(self, rows: Rows) -> Tensor:
        return -rows.mean(self._judge(rows, self._act(self.actor, scratch(rows.batch))))

    def _judge(self, rows: Rows, action: Tensor) -> Tensor:
        """The first critic's value of the actor's action, which trains the actor alone."""
        return self.critics.score(rows, action, frozen=True, first=True).squeeze(-1)


class DDPGLoss(DeterministicLoss):
    """DDPG (Lillicrap et al., 2016), with a target actor and a target critic.

    Gives "loss_actor" and "loss_value", and reports "td_error" and the means "pred_value" and
    "target_value".
    """

    def __init__(
        self, actor: nn.Module, critic: nn.Module, *, gamma: float = 0.99, loss_function: str = "l2"
    ) -> None:
        super().__init__(actor, critic, gamma=gamma, loss_function=loss_function)
        if self.critics.count != 1:
            raise ValueError(f"DDPG has one critic, not {self.critics.count}. TD3Loss takes more.")

    def forward(self, batch: TensorDictBase) -> TensorDict:
        rows = self._rows(batch)
        with torch.no_grad():
            next_q = self.target_critics.score(rows, self._next_action(rows), at_next=True)
            target = self._td_target(rows, next_q.squeeze(-1))
        q = self.critics.score(rows)
        loss_value, td_error = self._regress(rows, q, target)
        return self._outputs(
            rows,
            td_error,
            loss_actor=self._actor_loss(rows),
            loss_value=loss_value,
            pred_value=rows.mean(q.detach().squeeze(-1)),
            target_value=rows.mean(target),
        )


class TD3Loss(DeterministicLoss):
    """TD3 (Fujimoto et al., 2018). Gives "loss_qvalue", "td_error" and, when due, "loss_actor".

    The first of every `actor_delay` updates has the phase "all". The others have the phase
    "critic": they omit "loss_actor", and target updaters do nothing. `policy_noise` and
    `noise_clip` are relative to half the action's range. `action_spec` is needed only if the
    actor is not an `Actor`.
    """

    policy_noise: Tensor
    noise_clip: Tensor

    def __init__(
        self,
        actor: nn.Module,
        critics: CriticList,
        *,
        gamma: float = 0.99,
        policy_noise: float = 0.2,
        noise_clip: float = 0.5,
        actor_delay: int = 2,
        action_spec: Spec | Composite | None = None,
        loss_function: str = "l2",
    ) -> None:
        super().__init__(actor, critics, gamma=gamma, loss_function=loss_function)
        self._schedulable(policy_noise=policy_noise, noise_clip=noise_clip)
        self.actor_delay = whole("actor_delay", actor_delay)
        head = list(flat_stages(actor))[-1]
        spec = head.spec if action_spec is None and isinstance(head, Actor) else action_spec
        leaf = None if spec is None else single_action(self, spec, self._actor_writes)[1]
        if leaf is None or not is_continuous(leaf):
            raise TypeError(
                f"{type(self).__name__} keeps its noisy actions within the bounds of a continuous "
                f"action, but the spec is {leaf}. Use an Actor, or pass "
                "action_spec=env.action_spec."
            )
        self.bounds = Bounds(leaf).to(next(actor.parameters(), torch.empty(0)).device)

    def forward(self, batch: TensorDictBase) -> TensorDict:
        rows = self._rows(batch)
        with torch.no_grad():
            action, limit = self._next_action(rows), self.noise_clip
            noise = torch.randn(action.shape, dtype=action.dtype, device=action.device)
            action = self.bounds.shift(action, (self.policy_noise * noise).clamp(-limit, limit))
            next_q = self.target_critics.score(rows, action, at_next=True).amin(-1)
            target = self._td_target(rows, next_q)
        loss_qvalue, td_error = self._regress(rows, self.critics.score(rows), target)
        actor_terms = self._actor_terms(rows) if self.phase == "all" else {}
        return self._outputs(rows, td_error, loss_qvalue=loss_qvalue, **actor_terms)

    def _actor_terms(self, rows: Rows) -> dict[str, Tensor]:
        return {"loss_actor": self._actor_loss(rows)}

    @property
    def moves_targets(self) -> bool:
        return self.phase == "all"

    def _phase_at(self, updates: int) -> str:
        return "critic" if updates % self.actor_delay else "all"
