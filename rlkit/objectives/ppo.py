"""Proximal policy optimisation (Schulman et al., 2017)."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from rlkit.objectives.base import PolicyGradientLoss
from rlkit.objectives.policy import Policy
from rlkit.objectives.rows import Rows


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
        self.register_settings(clip_epsilon=clip_epsilon)
        if clip_value is None or isinstance(clip_value, bool):
            self.register_option("clip_value", clip_value, _flag_or_distance)
        else:
            self.register_settings(clip_value=clip_value)

    def objective(self, rows: Rows, policy: Policy, advantage: Tensor) -> dict[str, Tensor]:
        log_ratio = policy.log_ratio()
        ratio, epsilon = log_ratio.exp(), self.clip_epsilon
        clipped = ratio.clamp(1 - epsilon, 1 + epsilon)
        gain = torch.minimum(ratio * advantage, clipped * advantage)
        return {
            "loss_objective": -rows.mean(gain),
            "clip_fraction": rows.mean((clipped != ratio).to(ratio.dtype)),
            "kl_approx": rows.mean(_sampled_kl(log_ratio.detach())),
        }

    def value_errors(self, rows: Rows, value: Tensor) -> Tensor:
        errors, limit = super().value_errors(rows, value), self.clip_value
        if limit is None or limit is False:
            return errors
        limit, old = self.clip_epsilon if limit is True else limit, self.old_value(rows)
        clipped = old + (value - old).clamp(-limit, limit)
        return torch.maximum(errors, super().value_errors(rows, clipped))


class KLPENPPOLoss(PolicyGradientLoss):
    """PPO with the penalty `beta` · KL(old ‖ new). Call `update_beta` once after each rollout.

    Gives "loss_objective", "loss_critic" and "loss_entropy", and reports "entropy" and "kl".
    The divergence is exact if the batch holds the old distribution's parameters, as it does with
    `StochasticActor(..., return_params=True)`. Otherwise it is estimated from the stored actions.
    """

    beta: Tensor
    dtarg: Tensor

    def __init__(
        self,
        actor: nn.Module,
        critic: nn.Module | None,
        *,
        beta: float = 1.0,
        dtarg: float = 0.01,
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
        self.register_settings(beta=beta, dtarg=dtarg)

    @torch.no_grad()
    def update_beta(self, batch: TensorDictBase) -> Tensor:
        """Adapt `beta` to the divergence on `batch`, and return that divergence.

        `beta` doubles above 1.5 `dtarg` and halves below `dtarg` / 1.5.
        """
        rows = Rows(self, batch)
        policy = Policy(self.actor, rows, as_acting=True)
        kl = self._kl(rows, policy, policy.log_ratio())
        factor = torch.where(kl > 1.5 * self.dtarg, 2.0, torch.where(kl < self.dtarg / 1.5, 0.5, 1))
        # A long run of halvings must not reach 0, from which no doubling returns.
        self.beta = (self.beta * factor).clamp(self.beta.clamp_max(1e-8), self.beta.clamp_min(1e8))
        return kl

    def objective(self, rows: Rows, policy: Policy, advantage: Tensor) -> dict[str, Tensor]:
        log_ratio = policy.log_ratio()
        kl = self._kl(rows, policy, log_ratio)
        return {"loss_objective": self.beta * kl - rows.mean(log_ratio.exp() * advantage), "kl": kl}

    def _kl(self, rows: Rows, policy: Policy, log_ratio: Tensor) -> Tensor:
        exact = policy.kl_from_old()
        return rows.mean(_sampled_kl(log_ratio) if exact is None else exact)


def _flag_or_distance(name: str, value: Any) -> Any:
    if value is not None and not value >= 0:
        raise ValueError(f"{name} must be None, a flag or a distance from 0 up, but got {value}.")
    return value


def _sampled_kl(log_ratio: Tensor) -> Tensor:
    """An unbiased, non-negative estimate of KL(old ‖ new) from the old policy's actions."""
    return log_ratio.expm1() - log_ratio
