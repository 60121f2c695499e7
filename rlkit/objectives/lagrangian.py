"""PPO under a limit on the cost of an episode (Ray et al., 2019)."""

from typing import Any, ClassVar

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from rlkit.objectives.base import distance
from rlkit.objectives.calls import state_value
from rlkit.objectives.estimators import GAE
from rlkit.objectives.multipliers import GradientMultiplier, PIDMultiplier
from rlkit.objectives.networks import output_key
from rlkit.objectives.ppo import ClipPPOLoss
from rlkit.objectives.rows import Rows


class PPOLagrangianLoss(ClipPPOLoss):
    """Clipped PPO on `(advantage - λ · cost_advantage) / (1 + λ)`.

    Call `update_multiplier` once per rollout, before the updates. It moves λ by the mean cost of
    the last `window` episodes. `cost_estimator` gives the GAE that writes the cost's advantage.
    `normalize_advantage` standardises the reward's advantage and only centres the cost's, so
    that a policy that is never at risk is not pushed about by noise.

    Gives "loss_cost_critic" and reports "multiplier", beside what `ClipPPOLoss` does. Further
    keywords go to that loss.
    """

    default_keys: ClassVar[dict[str, Any]] = {
        **ClipPPOLoss.default_keys,
        **{name: name for name in ("cost", "episode_cost", "cost_advantage", "cost_value_target")},
        "cost_value": "cost_value",
    }
    cost_critic: nn.Module
    window: int
    cost_limit: Tensor
    recent_costs: Tensor
    episodes: Tensor

    def __init__(
        self,
        actor: nn.Module,
        critic: nn.Module,
        cost_critic: nn.Module,
        *,
        cost_limit: float,
        multiplier: GradientMultiplier | PIDMultiplier | None = None,
        window: int = 100,
        normalize_advantage: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(actor, critic, normalize_advantage=normalize_advantage, **options)
        self.add_networks(cost_critic=cost_critic)
        key = output_key(cost_critic, "cost_value")
        if key == self.key("value"):
            raise ValueError(
                f"The critic and the cost critic both write {key}. Give the cost critic a "
                'network of its own and out_keys=["cost_value"].'
            )
        self.set_keys(cost_value=key)
        self.multiplier = GradientMultiplier() if multiplier is None else multiplier
        if not isinstance(self.multiplier, GradientMultiplier | PIDMultiplier):
            raise TypeError(
                f"The multiplier is a GradientMultiplier or a PIDMultiplier, not {multiplier!r}."
            )
        self.register_settings(cost_limit=cost_limit)
        self.register_counts(window=window)
        self.register_constants(window=self.window)
        self.register_buffer("recent_costs", torch.zeros(self.window))
        self.register_buffer("episodes", torch.tensor(0))

    def cost_estimator(self, *, gamma: float = 0.99, lmbda: float = 0.95) -> GAE:
        """The GAE of the cost, with this loss's keys as they are now."""
        shared = {name: self.key(name) for name in GAE.default_keys}
        own = {name: self.key(f"cost_{name}") for name in ("advantage", "value_target", "value")}
        estimator = GAE(gamma=gamma, lmbda=lmbda, value_network=self.cost_critic)
        return estimator.set_keys(**shared | own | {"reward": self.key("cost")})

    @torch.no_grad()
    def update_multiplier(self, batch: TensorDictBase) -> Tensor:
        """Move λ, unless no episode ends in `batch`. Returns the mean cost of recent episodes.

        It reads the undiscounted sum that `RewardSum` writes, averaged over a group's members.
        """
        rows, advice = Rows(self, batch), "the env must report a cost, and RewardSum must add it up"
        sums = rows.get(rows.locate(("next", *self.key("episode_cost"))), advice)
        done, window = rows.get(("next", "done")).squeeze(-1), self.window
        sums = sums.reshape(*done.shape, -1).mean(-1)
        # Time goes first, so that the episodes that end last stay longest.
        time = batch.names.index("time") if "time" in batch.names else -1
        costs = sums.movedim(time, 0)[done.movedim(time, 0)].to(self.recent_costs)
        recent = torch.cat([self.recent_costs, costs])[-window:]
        episodes = self.episodes + len(costs)
        mean = recent.sum() / episodes.clamp(1, window)
        if len(costs):
            self.multiplier.update(mean - self.cost_limit)
            self.recent_costs.copy_(recent)
            self.episodes.copy_(episodes)
        return mean

    def forward(self, batch: TensorDictBase) -> TensorDict:
        result, rows = super().forward(batch), Rows(self, batch)
        error = state_value(self.cost_critic, rows, "cost_value") - rows.read("cost_value_target")
        loss = self.critic_coeff * rows.mean(distance(error, self.loss_critic_type))
        return result.set("loss_cost_critic", loss).set("multiplier", self.multiplier.value.clone())

    def advantage(self, rows: Rows) -> Tensor:
        advice = "pass the batch through loss.cost_estimator() first"
        cost, weight = rows.read("cost_advantage", advice=advice), self.multiplier.value
        if self.normalize_advantage:
            cost = rows.zero_ignored(cost - rows.mean(cost))
        return (super().advantage(rows) - weight * cost) / (1 + weight)
