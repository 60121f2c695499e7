"""Conservative Q-learning: values are pushed down wherever the data has no action."""

import math
from collections.abc import Sequence

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from rlkit.modules import MaskedCategorical
from rlkit.objectives.critics import ActionValues
from rlkit.objectives.dqn import DQNLoss
from rlkit.objectives.offline import dual_ascent
from rlkit.objectives.policy import Policy
from rlkit.objectives.rows import Rows
from rlkit.objectives.sac import SACLoss
from rlkit.objectives.wiring import bounds_of
from rlkit.specs import Composite, Spec

_LOG_ALPHA_PRIME_RANGE = (-math.log(1e6), math.log(1e6))


class CQLLoss(SACLoss):
    """CQL (Kumar et al., 2020) for continuous actions: the outputs of `SACLoss`, and "loss_cql".

    A critic's gap is `logsumexp_j (Q(s, a_j) - log q(a_j)) - Q(s, a)`, over `num_random` actions
    from each of three proposals q: the uniform one, π(s) and π(s'), for which π(s) stands in where
    the episode terminated. "loss_cql" sums `min_q_weight` times the gap over the critics, and
    "cql_gap" reports the mean of those products.

    Args:
        temperature: Of the logsumexp. Lower is nearer to a maximum.
        deterministic_backup: Leave the entropy out of the TD target.
        with_lagrange: Scale the penalty by a multiplier "alpha_prime", which the further term
            "loss_alpha_prime" raises while "cql_gap" exceeds `lagrange_thresh`.
        action_spec: Needed only if the actor is not a `StochasticActor`.
    """

    min_q_weight: Tensor
    temperature: Tensor
    lagrange_thresh: Tensor
    num_random: int
    with_lagrange: bool
    _discrete_loss = "DiscreteCQLLoss"

    def __init__(
        self,
        actor: nn.Module,
        critics: nn.Module | Sequence[nn.Module],
        *,
        min_q_weight: float = 1.0,
        num_random: int = 10,
        temperature: float = 1.0,
        deterministic_backup: bool = True,
        with_lagrange: bool = False,
        lagrange_thresh: float = 10.0,
        gamma: float = 0.99,
        alpha_init: float = 1.0,
        fixed_alpha: bool = False,
        target_entropy: float | str = "auto",
        action_spec: Spec | Composite | None = None,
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
        self.bounds = bounds_of(actor, action_spec)
        if not (self.bounds.finite and self.bounds.radius.all()):
            raise TypeError(
                "CQLLoss draws uniform actions, so it needs finite, distinct bounds, but they are "
                f"{self.bounds.low} and {self.bounds.high}."
            )
        self.deterministic_backup = deterministic_backup
        self.register_constants(with_lagrange=with_lagrange, action_spec=action_spec)
        self.register_counts(num_random=num_random)
        self.register_settings(min_q_weight=min_q_weight)
        self.register_settings(temperature=temperature, at_least=1e-6)
        self.register_settings(lagrange_thresh=lagrange_thresh, at_least=-math.inf)
        if with_lagrange:
            self.log_alpha_prime = nn.Parameter(torch.zeros(()))
        else:
            self.register_constants(lagrange_thresh=self.lagrange_thresh)

    def reset_parameters(self) -> None:
        """Put the temperature and the multiplier back to their first values."""
        super().reset_parameters()
        if hasattr(self, "log_alpha_prime"):
            nn.init.zeros_(self.log_alpha_prime)

    def forward(self, batch: TensorDictBase) -> TensorDict:
        rows, alpha = Rows(self, batch), self.alpha
        policy = self._policy(rows)
        with torch.no_grad():
            next_policy = self._policy(rows, at_next=True)
            action, log_prob = next_policy.draw()
            next_q = self.target_critics.score(rows, action, at_next=True).amin(-1)
            soft_q = next_q if self.deterministic_backup else next_q - alpha * log_prob
            target = self.td_target(rows, soft_q)
            actions, log_density = self._proposals(rows, policy, next_policy)
        q = self.critics.score(rows.repeat(len(actions)), actions)
        stored_q, proposed_q = q[0], q[1:]
        loss_qvalue, td_error = self.td_loss(rows, stored_q, target)

        weighted = (proposed_q - log_density.unsqueeze(-1)) / self.temperature
        gaps = self.temperature * weighted.logsumexp(0) - stored_q
        penalty = self._penalty(self.min_q_weight * rows.mean(gaps.mean(-1)))
        rest = self._actor_terms(rows, policy, alpha)
        return self.outputs(rows, td_error, loss_qvalue=loss_qvalue, **penalty, **rest)

    def _proposals(self, rows: Rows, now: Policy, then: Policy) -> tuple[Tensor, Tensor]:
        """The stored action followed by the proposed ones, and the log-densities of the latter."""
        own, log_own = now.draw_many(self.num_random)
        later, log_later = then.draw_many(self.num_random)
        ended = rows.flag("terminated").unsqueeze(0)
        log_later = log_own.where(ended, log_later)
        later = own.where(ended.reshape(ended.shape + (1,) * (own.ndim - ended.ndim)), later)
        low, span = self.bounds.low, self.bounds.high - self.bounds.low
        uniform = low + span * torch.rand(own.shape, dtype=own.dtype, device=own.device)
        log_volume = span.log().expand_as(own[0]).reshape(*rows.shape, -1).sum(-1)
        actions = torch.cat([rows.action(own[0]).unsqueeze(0), uniform, own, later])
        return actions, torch.cat([-log_volume.expand_as(log_own), log_own, log_later])

    def _penalty(self, gap: Tensor) -> dict[str, Tensor]:
        if not self.with_lagrange:
            return {"loss_cql": self.critics.count * gap, "cql_gap": gap}
        violation = gap - self.lagrange_thresh
        alpha_prime, term = dual_ascent(self.log_alpha_prime, violation, *_LOG_ALPHA_PRIME_RANGE)
        return {
            "loss_cql": self.critics.count * alpha_prime * violation,
            "loss_alpha_prime": term,
            "alpha_prime": alpha_prime,
            "cql_gap": gap,
        }


class DiscreteCQLLoss(DQNLoss):
    """CQL on top of double DQN. Gives "loss_qvalue", "loss_cql" and "td_error".

    "loss_cql" is `min_q_weight * (logsumexp Q(s, ·) - Q(s, a))`, exact over the legal actions.
    """

    min_q_weight: Tensor

    def __init__(
        self,
        value_network: nn.Module,
        *,
        min_q_weight: float = 1.0,
        gamma: float = 0.99,
        double_dqn: bool = True,
        loss_function: str = "l2",
    ) -> None:
        super().__init__(
            value_network, gamma=gamma, double_dqn=double_dqn, loss_function=loss_function
        )
        self.register_settings(min_q_weight=min_q_weight)

    def forward(self, batch: TensorDictBase) -> TensorDict:
        rows = Rows(self, batch)
        q = ActionValues(self.value_network, rows)
        stored_q = q.taken()
        target = self.td_target(rows, self._best_next(rows))
        loss_qvalue, td_error = self.td_loss(rows, stored_q, target)

        gap = q.legal(fill=MaskedCategorical.LOG_ZERO).logsumexp(-1) - stored_q
        loss_cql = self.min_q_weight * rows.mean(gap)
        return self.outputs(rows, td_error, loss_qvalue=loss_qvalue, loss_cql=loss_cql)
