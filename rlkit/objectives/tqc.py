"""Truncated quantile critics."""

from collections.abc import Sequence

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from rlkit.objectives.base import quantile_loss
from rlkit.objectives.rows import Rows
from rlkit.objectives.sac import SACLoss


class TQCLoss(SACLoss):
    """TQC (Kuznetsov et al., 2020): SAC whose critics each give `num_quantiles` quantiles.

    The target pools the quantiles of all critics and drops the largest, `drop_quantiles` for each
    critic, in place of SAC's minimum. The actor maximises the mean of all, with none dropped.
    "loss_qvalue" is the quantile Huber loss, averaged over critics and over both sets of quantiles,
    and "td_error" is each row's share of it. The other outputs are `SACLoss`'s.

    >>> from rlkit.modules import MLP, StochasticActor, ValueOperator
    >>> from rlkit.specs import Bounded
    >>> actor = StochasticActor(MLP(3, 4), Bounded(-1.0, 1.0, (2,)))
    >>> critics = [ValueOperator(MLP(5, 25), in_keys=["observation", "action"]) for _ in range(2)]
    >>> TQCLoss(actor, critics).drop_quantiles
    2
    """

    num_quantiles: int
    drop_quantiles: int

    def __init__(
        self,
        actor: nn.Module,
        critics: nn.Module | Sequence[nn.Module],
        *,
        num_quantiles: int = 25,
        drop_quantiles: int = 2,
        gamma: float = 0.99,
        alpha_init: float = 1.0,
        fixed_alpha: bool = False,
        target_entropy: float | str = "auto",
    ) -> None:
        super().__init__(
            actor,
            critics,
            gamma=gamma,
            alpha_init=alpha_init,
            fixed_alpha=fixed_alpha,
            target_entropy=target_entropy,
        )
        self.register_counts(num_quantiles=num_quantiles)
        self.register_counts(drop_quantiles=drop_quantiles, at_least=0, at_most=num_quantiles - 1)
        self.register_constants(num_quantiles=self.num_quantiles, loss_function="smooth_l1")

    def forward(self, batch: TensorDictBase) -> TensorDict:
        rows, alpha, atoms = Rows(self, batch), self.alpha, self.num_quantiles
        with torch.no_grad():
            action, log_prob = self._policy(rows, at_next=True).draw()
            pool = self.target_critics.score(rows, action, at_next=True, atoms=atoms).flatten(-2)
            kept = pool.sort().values[..., : self.critics.count * (atoms - self.drop_quantiles)]
            target = self.td_target(rows, kept - alpha * log_prob.unsqueeze(-1))
        quantiles = self.critics.score(rows, atoms=atoms)
        losses = quantile_loss(quantiles, target.unsqueeze(-2)).mean((-2, -1))
        actor_terms = self._actor_terms(rows, self._policy(rows), alpha)
        return self.outputs(rows, losses, loss_qvalue=rows.weighted_mean(losses), **actor_terms)

    def _actor_q(self, rows: Rows, action: Tensor) -> Tensor:
        quantiles = self.critics.score(rows, action, frozen=True, atoms=self.num_quantiles)
        return quantiles.mean((-2, -1))
