"""The plain policy gradient: advantage actor-critic and REINFORCE."""

from torch import Tensor, nn

from rlkit.objectives.base import PolicyGradientLoss
from rlkit.objectives.policy import Policy
from rlkit.objectives.rows import Rows


class A2CLoss(PolicyGradientLoss):
    """Advantage actor-critic: `-log π(a) · advantage`, for one update per rollout.

    Gives "loss_objective", "loss_critic" and "loss_entropy", and reports "entropy". After
    `VTrace` it is IMPALA's loss.
    """

    def objective(self, rows: Rows, policy: Policy, advantage: Tensor) -> dict[str, Tensor]:
        return {"loss_objective": -rows.mean(policy.log_prob() * advantage)}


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

    def objective(self, rows: Rows, policy: Policy, advantage: Tensor) -> dict[str, Tensor]:
        return {"loss_actor": -rows.mean(policy.log_prob() * advantage)}
