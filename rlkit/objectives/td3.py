"""Deterministic policy gradients: DDPG and TD3."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from rlkit.objectives.base import OffPolicyLoss
from rlkit.objectives.calls import act
from rlkit.objectives.critics import Critics
from rlkit.objectives.rows import Rows
from rlkit.objectives.wiring import bounds_of
from rlkit.specs import Composite, Spec


class DeterministicLoss(OffPolicyLoss):
    """A deterministic actor and its critics, all with targets."""

    default_keys: ClassVar[dict[str, Any]] = {
        **OffPolicyLoss.default_keys,
        "state_action_value": "state_action_value",
    }
    actor: nn.Module
    critics: Critics
    target_actor: nn.Module
    target_critics: Critics

    def __init__(
        self,
        actor: nn.Module,
        critics: nn.Module | Sequence[nn.Module],
        *,
        gamma: float,
        loss_function: str,
    ) -> None:
        super().__init__(gamma=gamma, loss_function=loss_function)
        self.add_actor(actor, stochastic=False)
        self.add_networks(critics=Critics(critics))
        self.add_targets("actor", "critics")

    def _first_q(self, rows: Rows, action: Tensor) -> Tensor:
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
        rows = Rows(self, batch)
        with torch.no_grad():
            action = act(self.target_actor, rows, at_next=True)
            next_q = self.target_critics.score(rows, action, at_next=True)
            target = self.td_target(rows, next_q.squeeze(-1))
        q = self.critics.score(rows)
        loss_value, td_error = self.td_loss(rows, q, target)
        return self.outputs(
            rows,
            td_error,
            loss_actor=-rows.mean(self._first_q(rows, act(self.actor, rows))),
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
    actor_delay: int

    def __init__(
        self,
        actor: nn.Module,
        critics: nn.Module | Sequence[nn.Module],
        *,
        gamma: float = 0.99,
        policy_noise: float = 0.2,
        noise_clip: float = 0.5,
        actor_delay: int = 2,
        action_spec: Spec | Composite | None = None,
        loss_function: str = "l2",
    ) -> None:
        super().__init__(actor, critics, gamma=gamma, loss_function=loss_function)
        self.bounds = bounds_of(actor, action_spec)
        self.register_settings(policy_noise=policy_noise, noise_clip=noise_clip)
        self.register_counts(actor_delay=actor_delay)
        self.register_constants(action_spec=action_spec)

    def forward(self, batch: TensorDictBase) -> TensorDict:
        rows = Rows(self, batch)
        with torch.no_grad():
            action, limit = act(self.target_actor, rows, at_next=True), self.noise_clip
            noise = torch.randn(action.shape, dtype=action.dtype, device=action.device)
            action = self.bounds.shift(action, (self.policy_noise * noise).clamp(-limit, limit))
            next_q = self.target_critics.score(rows, action, at_next=True).amin(-1)
            target = self.td_target(rows, next_q)
        loss_qvalue, td_error = self.td_loss(rows, self.critics.score(rows), target)
        actor_terms = self._actor_terms(rows, act(self.actor, rows)) if self.phase == "all" else {}
        return self.outputs(rows, td_error, loss_qvalue=loss_qvalue, **actor_terms)

    def _actor_terms(self, rows: Rows, action: Tensor) -> dict[str, Tensor]:
        return {"loss_actor": -rows.mean(self._first_q(rows, action))}

    def phase_at(self, updates: int) -> str:
        return "critic" if updates % self.actor_delay else "all"

    @property
    def moves_targets(self) -> bool:
        return self.phase == "all"
