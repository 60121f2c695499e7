"""CrossQ: SAC with batch normalisation in place of target networks."""

from collections.abc import Sequence

import torch
from tensordict import TensorDict, TensorDictBase
from torch import nn

from rlkit.objectives.rows import Rows
from rlkit.objectives.sac import SACLoss


class CrossQLoss(SACLoss):
    """CrossQ (Bhatt et al., 2024), for networks such as `MLP(batch_renorm=True)`.

    It has no targets. Each critic scores (s, a) and (s′, a′) as one batch in training mode, so both
    are normalised by the same statistics. The actor's term reads the critics' running statistics,
    and is the only one that updates the actor's. Phases and outputs are `REDQLoss`'s. Train it with
    Adam's `betas=(0.5, 0.999)`.

    >>> from rlkit.modules import MLP, StochasticActor, ValueOperator
    >>> from rlkit.specs import Bounded
    >>> actor = StochasticActor(MLP(3, 4, batch_renorm=True), Bounded(-1.0, 1.0, (2,)))
    >>> nets = [MLP(5, 1, batch_renorm=True) for _ in range(2)]
    >>> CrossQLoss(actor, [ValueOperator(net, ["observation", "action"]) for net in nets]).phase
    'all'
    """

    actor_delay: int
    _has_targets = False

    def __init__(
        self,
        actor: nn.Module,
        critics: nn.Module | Sequence[nn.Module],
        *,
        actor_delay: int = 3,
        gamma: float = 0.99,
        alpha_init: float = 1.0,
        fixed_alpha: bool = False,
        target_entropy: float | str = "auto",
        loss_function: str = "l2",
    ) -> None:
        super().__init__(
            actor,
            critics,
            gamma=gamma,
            alpha_init=alpha_init,
            fixed_alpha=fixed_alpha,
            target_entropy=target_entropy,
            loss_function=loss_function,
        )
        self.register_counts(actor_delay=actor_delay)

    def forward(self, batch: TensorDictBase) -> TensorDict:
        rows, alpha = Rows(self, batch), self.alpha
        with torch.no_grad():
            action, log_prob = self._policy(rows, at_next=True).draw()
        q, next_q = self.critics.score_with_next(rows, action)
        target = self.td_target(rows, next_q.amin(-1) - alpha * log_prob)
        loss_qvalue, td_error = self.td_loss(rows, q, target)
        if self.phase == "critic":
            return self.outputs(rows, td_error, loss_qvalue=loss_qvalue, alpha=alpha)

        actor_terms = self._actor_terms(rows, self._policy(rows), alpha)
        return self.outputs(rows, td_error, loss_qvalue=loss_qvalue, **actor_terms)

    def phase_at(self, updates: int) -> str:
        return "critic" if updates % self.actor_delay else "all"
