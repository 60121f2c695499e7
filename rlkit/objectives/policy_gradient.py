"""The base of on-policy losses: a critic's term and an entropy bonus around one objective."""

from typing import ClassVar

from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from rlkit._keys import Key, aside
from rlkit._tensordicts import holds
from rlkit.objectives.base import DISTANCES, LossModule, distance
from rlkit.objectives.calls import state_value
from rlkit.objectives.networks import output_key
from rlkit.objectives.policy import Policy
from rlkit.objectives.rows import ROW_KEYS, STEP_KEYS, Rows


class PolicyGradientLoss(LossModule):
    """Reads the "advantage" and "value_target" that an estimator such as `GAE` wrote.

    A subclass writes `objective`. This class adds "loss_critic" and "loss_entropy", and reports
    "entropy". The actor's dropout and batch norm behave as they did when it acted, so the first
    ratio is 1. `rlkit.testing.check_loss` checks a subclass.

    Args:
        actor: A stochastic actor.
        critic: A module that writes the value of a state, or None.
        normalize_advantage: Standardise the advantages of each batch.
        entropy_coeff: The weight of the entropy bonus.
        critic_coeff: The weight of the critic's term.
        loss_critic_type: How that term measures an error: "l2", "l1" or "smooth_l1" (Huber).
    """

    default_keys: ClassVar[dict[str, Key]] = {
        "advantage": "advantage",
        "value_target": "value_target",
        "value": "state_value",
        "action": "action",
        "sample_log_prob": "action_log_prob",
        **STEP_KEYS,  # Not read, but accepted so that one set of keys serves the estimator too.
        **ROW_KEYS,
    }
    actor: nn.Module
    critic: nn.Module | None
    entropy_coeff: Tensor
    critic_coeff: Tensor
    loss_critic_type: str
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
        self.add_actor(actor, stochastic=True)
        self.critic = None
        if critic is not None:
            self.add_networks(critic=critic)
        self.set_keys(value=output_key(critic, "state_value"))
        self.normalize_advantage = normalize_advantage
        self.register_settings(entropy_coeff=entropy_coeff, critic_coeff=critic_coeff)
        self.register_option("loss_critic_type", loss_critic_type, DISTANCES)

    def forward(self, batch: TensorDictBase) -> TensorDict:
        rows = Rows(self, batch)
        policy = Policy(self.actor, rows, as_acting=True)
        terms = self.objective(rows, policy, self.advantage(rows))
        entropy = rows.mean(policy.entropy())
        if self.critic is not None:
            errors = self.value_errors(rows, state_value(self.critic, rows))
            terms[self._critic_term] = self.critic_coeff * rows.mean(errors)
        loss_entropy = -self.entropy_coeff * entropy
        return self.outputs(rows, **terms, loss_entropy=loss_entropy, entropy=entropy)

    def objective(self, rows: Rows, policy: Policy, advantage: Tensor) -> dict[str, Tensor]:
        """The actor's term, whose name starts with "loss", and any figures to report."""
        raise NotImplementedError

    def advantage(self, rows: Rows) -> Tensor:
        """The advantage `[*rows]` that `objective` gets."""
        advice = "pass the batch through an estimator such as GAE first"
        advantage = rows.read("advantage", advice=advice)
        return rows.standardize(advantage) if self.normalize_advantage else advantage

    def value_errors(self, rows: Rows, value: Tensor) -> Tensor:
        """How far each row's `value` is from its "value_target"."""
        return distance(value - rows.read("value_target"), self.loss_critic_type)

    def old_value(self, rows: Rows) -> Tensor:
        """The value `[*rows]` that the estimator stored."""
        # Not `rows.read`: an estimator without a network has values under "next" too, which would
        # make them look like an observation.
        key = self.key("value")
        key = aside(key) if holds(rows.batch, aside(key)) else key
        return rows.zero_ignored(rows.squeeze(rows.get(key).detach(), key))
