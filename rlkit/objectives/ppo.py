"""Proximal policy optimisation (Schulman et al., 2017)."""

import torch
from torch import Tensor, nn

from rlkit.objectives._calls import Policy
from rlkit.objectives._rows import Rows
from rlkit.objectives.policy_gradient import PolicyGradientLoss

# A ratio beyond e^20 means nothing, and an infinite one would turn a zero gradient into NaN.
_MAX_LOG_RATIO = 20.0


class ClipPPOLoss(PolicyGradientLoss):
    """PPO with the clipped objective.

    Gives "loss_objective", "loss_critic" and "loss_entropy", and reports "entropy",
    "clip_fraction" and "kl_approx". `clip_value` keeps values within that distance of the stored
    ones; `True` makes it follow `clip_epsilon`. Assigning to a coefficient schedules it.

    >>> from tensordict import TensorDict
    >>> from rlkit.modules import MLP, StochasticActor, ValueOperator
    >>> from rlkit.specs import Categorical
    >>> actor = StochasticActor(MLP(4, 2), Categorical(2))
    >>> loss = ClipPPOLoss(actor, ValueOperator(MLP(4, 1)))
    >>> batch = actor(TensorDict(observation=torch.randn(8, 4), batch_size=[8]))
    >>> batch["advantage"] = batch["value_target"] = torch.ones(8, 1)
    >>> loss.clip_epsilon = 0.1
    >>> loss(batch)["loss_objective"].item()
    -1.0
    """

    clip_epsilon: Tensor
    clip_value: Tensor | bool | None

    def __init__(
        self,
        actor: nn.Module,
        critic: nn.Module | None,
        *,
        clip_epsilon: float = 0.2,
        clip_value: float | bool | None = None,
        normalize_advantage: bool = False,
        entropy_coeff: float = 0.01,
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
        self._schedulable(clip_epsilon=clip_epsilon)
        if clip_value is None or isinstance(clip_value, bool):
            self.clip_value = clip_value
        else:
            self._schedulable(clip_value=clip_value)

    def _objective(
        self, rows: Rows, policy: Policy, log_prob: Tensor, advantage: Tensor
    ) -> dict[str, Tensor]:
        log_ratio = self._log_ratio(rows, policy, log_prob).clamp_max(_MAX_LOG_RATIO)
        ratio, epsilon = log_ratio.exp(), self.clip_epsilon
        clipped = ratio.clamp(1 - epsilon, 1 + epsilon)
        gain = torch.minimum(ratio * advantage, clipped * advantage)
        return {
            "loss_objective": -rows.mean(gain),
            "clip_fraction": rows.mean((clipped != ratio).to(ratio.dtype)),
            "kl_approx": rows.mean(_sampled_kl(log_ratio.detach())),
        }

    def _value_limit(self) -> Tensor | None:
        limit = self.clip_value
        if limit is None or isinstance(limit, bool):
            return self.clip_epsilon if limit else None
        return limit


def _sampled_kl(log_ratio: Tensor) -> Tensor:
    """An unbiased, non-negative estimate of KL(old ‖ new) from the old policy's actions."""
    return log_ratio.expm1() - log_ratio
