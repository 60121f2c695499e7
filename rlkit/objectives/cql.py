"""Conservative Q-learning: values are pushed down wherever the data has no action."""

import math

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from rlkit._numbers import whole
from rlkit._tensordicts import align
from rlkit.modules import StochasticActor
from rlkit.modules.distributions import LOG_ZERO, pick
from rlkit.modules.vae import bounded_action
from rlkit.objectives.calls import Policy, next_inputs, scratch, stochastic_stages
from rlkit.objectives.critics import CriticList
from rlkit.objectives.dqn import DQNLoss
from rlkit.objectives.offline import dual_ascent
from rlkit.objectives.rows import Rows
from rlkit.objectives.sac import SACLoss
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
    _discrete = "DiscreteCQLLoss"

    def __init__(
        self,
        actor: nn.Module,
        critics: CriticList,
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
        head = stochastic_stages(actor)[-1]
        if action_spec is None and not isinstance(head, StochasticActor):
            raise TypeError(
                "CQLLoss draws actions from within their bounds, which it cannot see in this "
                "actor. Use a StochasticActor, or pass action_spec=env.action_spec."
            )
        if isinstance(head, StochasticActor) and len(head.action_keys) > 1:
            raise TypeError(f"CQLLoss handles one action, but the actor has {head.spec}.")
        spec = head.spec if action_spec is None else action_spec
        bounds = bounded_action(self, spec, self.key("action"))[1]
        self.bounds = bounds.to(next(actor.parameters(), torch.empty(0)).device)
        self.num_random = whole("num_random", num_random)
        self.deterministic_backup, self.with_lagrange = deterministic_backup, with_lagrange
        self._schedulable(min_q_weight=min_q_weight)
        self._schedulable(temperature=temperature, at_least=1e-6)
        self._schedulable(lagrange_thresh=lagrange_thresh, at_least=-math.inf)
        if with_lagrange:
            self.log_alpha_prime = nn.Parameter(torch.zeros(()))

    def forward(self, batch: TensorDictBase) -> TensorDict:
        rows, alpha = self._rows(batch), self.alpha
        policy = self._policy(rows, scratch(batch))
        with torch.no_grad():
            next_policy = self._policy(rows, next_inputs(self.actor, rows))
            action, log_prob = self._draw(rows, next_policy)
            next_q = self.target_critics.score(rows, action, at_next=True).amin(-1)
            soft_q = next_q if self.deterministic_backup else next_q - alpha * log_prob
            target = self._td_target(rows, soft_q)
            actions, log_density = self._proposals(rows, policy, next_policy)
        q = self.critics.score_each(rows, actions)
        stored_q, proposed_q = q[0], q[1:]
        loss_qvalue, td_error = self._regress(rows, stored_q, target)

        weighted = (proposed_q - log_density.unsqueeze(-1)) / self.temperature
        gaps = self.temperature * weighted.logsumexp(0) - stored_q
        penalty = self._penalty(self.min_q_weight * rows.mean(gaps.mean(-1)))
        rest = self._actor_terms(rows, policy, alpha)
        return self._outputs(rows, td_error, loss_qvalue=loss_qvalue, **penalty, **rest)

    def _proposals(self, rows: Rows, now: Policy, then: Policy) -> tuple[Tensor, Tensor]:
        """The stored action followed by the proposed ones, and the log-densities of the latter."""
        (own, log_own), (later, log_later) = (
            now.sample(self.num_random),
            then.sample(self.num_random),
        )
        ended = rows.flag("terminated").unsqueeze(0)
        later, log_later = own.where(align(ended, own), later), log_own.where(ended, log_later)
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
        self._schedulable(min_q_weight=min_q_weight)

    def forward(self, batch: TensorDictBase) -> TensorDict:
        rows = self._rows(batch)
        q = self._scores(rows, self.value_network, scratch(batch))
        stored_q = pick(q, self._action_index(rows, q.shape[-1]))
        target = self._td_target(rows, self._best_next(rows))
        loss_qvalue, td_error = self._regress(rows, stored_q.unsqueeze(-1), target)

        legal = self._legal(batch, q)
        gap = (q if legal is None else q.where(legal, LOG_ZERO)).logsumexp(-1) - stored_q
        loss_cql = self.min_q_weight * rows.mean(gap)
        return self._outputs(rows, td_error, loss_qvalue=loss_qvalue, loss_cql=loss_cql)
