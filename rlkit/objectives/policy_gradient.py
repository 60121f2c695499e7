"""On-policy losses: a critic term and an entropy bonus around one objective."""

from typing import ClassVar

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from rlkit._keys import Key, aside, show
from rlkit._tensordicts import flatten, holds, read
from rlkit.objectives.base import (
    LossModule,
    check_memories,
    checked,
    distance,
    distance_name,
    outputs,
)
from rlkit.objectives.calls import Policy, action_keys, evaluate, scratch, value_key
from rlkit.objectives.rows import ROW_KEYS, STEP_KEYS, Rows


class PolicyGradientLoss(LossModule):
    """Reads the "advantage" and "value_target" that an estimator such as `GAE` wrote."""

    default_keys: ClassVar[dict[str, Key]] = {
        "advantage": "advantage",
        "value_target": "value_target",
        "value": "state_value",
        "action": "action",
        "sample_log_prob": "action_log_prob",
        **STEP_KEYS,  # Not read, but accepted so that one set of keys serves the estimator too.
        **ROW_KEYS,
    }
    entropy_coeff: Tensor
    critic_coeff: Tensor
    _critic_term = "loss_critic"

    def __init__(
        self,
        actor: nn.Module,
        critic: nn.Module | None,
        *,
        normalize_advantage: bool = False,
        entropy_coeff: float = 0.01,
        critic_coeff: float = 1.0,
        loss_critic_type: str = "l2",
    ) -> None:
        super().__init__()
        self.actor = checked("actor", actor)
        self.critic = None if critic is None else checked("critic", critic)
        check_memories(actor, self)
        self.normalize_advantage = normalize_advantage
        self.loss_critic_type = distance_name(loss_critic_type)
        self._schedulable(entropy_coeff=entropy_coeff, critic_coeff=critic_coeff)
        self.set_keys(value=value_key(critic, "state_value"), **action_keys(actor))

    def forward(self, batch: TensorDictBase) -> TensorDict:
        rows = Rows(self, batch, ["action"])
        policy = Policy(self.actor, scratch(batch), len(rows.shape))
        log_prob = rows.exact(policy.log_prob(batch, self.key("action")), self.key("action"))
        terms = self._objective(rows, policy, log_prob, self._advantage(rows))
        entropy = rows.mean(policy.entropy())
        if self.critic is not None:
            terms[self._critic_term] = self.critic_coeff * self._critic_loss(self.critic, rows)
        return outputs(**terms, loss_entropy=-self.entropy_coeff * entropy, entropy=entropy)

    def _objective(
        self, rows: Rows, policy: Policy, log_prob: Tensor, advantage: Tensor
    ) -> dict[str, Tensor]:
        raise NotImplementedError

    def _advantage(self, rows: Rows) -> Tensor:
        if not holds(rows.batch, rows.key("advantage")):
            raise KeyError(
                f"{show(self.key('advantage'))} is missing: pass the batch through an estimator "
                f"such as GAE first. The data holds {show(*flatten(rows.batch))}."
            )
        advantage = rows.column("advantage")
        return rows.standardize(advantage) if self.normalize_advantage else advantage

    def _log_ratio(self, rows: Rows, policy: Policy, log_prob: Tensor) -> Tensor:
        key = rows.key("sample_log_prob")
        old = policy.per_row(read(rows.batch, key).detach())
        # A ratio beyond e^20 means nothing, and an infinite one would turn a zero gradient to NaN.
        return rows.clean(log_prob - rows.exact(old, key)).clamp_max(20.0)

    def _critic_loss(self, critic: nn.Module, rows: Rows) -> Tensor:
        key = self.key("value")
        value = rows.fit(evaluate(critic, scratch(rows.batch), key), key)
        target = rows.column("value_target")
        error = distance(value - target, self.loss_critic_type)
        limit = self._value_limit()
        if limit is not None:
            # An estimator without a network reads values at the root and under "next" alike.
            old = rows.column_at(aside(key) if holds(rows.batch, aside(key)) else key)
            clipped = old + (value - old).clamp(-limit, limit)
            error = torch.maximum(error, distance(clipped - target, self.loss_critic_type))
        return rows.mean(error)

    def _value_limit(self) -> Tensor | None:
        """How far a value may move from the stored one and still be rewarded for it."""
        return None


class A2CLoss(PolicyGradientLoss):
    """Advantage actor-critic: `-log π(a) · advantage`, for one update per rollout.

    Gives "loss_objective", "loss_critic" and "loss_entropy", and reports "entropy". After
    `VTrace` it is IMPALA's loss.
    """

    def _objective(
        self, rows: Rows, policy: Policy, log_prob: Tensor, advantage: Tensor
    ) -> dict[str, Tensor]:
        return {"loss_objective": -rows.mean(log_prob * advantage)}


class ReinforceLoss(PolicyGradientLoss):
    """REINFORCE (Williams, 1992), on the reward-to-go of a `TD1Estimator`.

    Gives "loss_actor", "loss_entropy" and, if a critic learns the baseline, "loss_value".
    """

    _critic_term = "loss_value"

    def __init__(
        self,
        actor: nn.Module,
        critic: nn.Module | None = None,
        *,
        normalize_advantage: bool = False,
        entropy_coeff: float = 0.0,
        critic_coeff: float = 1.0,
        loss_critic_type: str = "l2",
    ) -> None:
        super().__init__(
            actor,
            critic,
            normalize_advantage=normalize_advantage,
            entropy_coeff=entropy_coeff,
            critic_coeff=critic_coeff,
            loss_critic_type=loss_critic_type,
        )

    def _objective(
        self, rows: Rows, policy: Policy, log_prob: Tensor, advantage: Tensor
    ) -> dict[str, Tensor]:
        return {"loss_actor": -rows.mean(log_prob * advantage)}
