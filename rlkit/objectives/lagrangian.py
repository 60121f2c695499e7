"""PPO under a limit on the cost of an episode (Ray et al., 2019), and its multipliers."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from rlkit.modules import Schedulable
from rlkit.objectives.base import distance
from rlkit.objectives.calls import output_key, state_value
from rlkit.objectives.estimators import GAE
from rlkit.objectives.ppo import ClipPPOLoss
from rlkit.objectives.rows import Rows


class Multiplier(Schedulable):
    """Holds `value`, which `update(excess)` moves and which never falls below zero."""

    value: Tensor

    def __init__(self, init: float) -> None:
        super().__init__()
        if not init >= 0:
            raise ValueError(f"init must be at least 0, but got {init}.")
        self.register_settings(value=init)
        self.register_constants(init=init)

    @torch.no_grad()
    def update(self, excess: Tensor | float) -> None:
        """Take one step. `excess` is the mean cost of an episode, less the limit."""
        excess = torch.as_tensor(excess).to(self.value)
        if excess.ndim or not excess.isfinite():
            raise ValueError(f"The excess cost must be one finite number, but got {excess}.")
        self.value = self._next(excess).clamp_min(0)

    def _next(self, excess: Tensor) -> Tensor:
        raise NotImplementedError


class GradientMultiplier(Multiplier):
    """Gradient ascent with Adam, so that a step is about `lr`, whatever the scale of the cost.

    >>> multiplier = GradientMultiplier(lr=0.5, init=1.0)
    >>> multiplier.update(300.0)
    >>> round(multiplier.value.item(), 4)
    1.5
    """

    betas: tuple[float, float]
    lr: Tensor
    steps: Tensor
    mean: Tensor
    mean_square: Tensor

    def __init__(
        self, *, lr: float = 0.035, init: float = 0.001, betas: tuple[float, float] = (0.9, 0.999)
    ) -> None:
        super().__init__(init)
        self.register_option("betas", betas, _two_shares)
        self.register_settings(lr=lr)
        for name in ("steps", "mean", "mean_square"):
            self.register_buffer(name, torch.zeros(()))

    def _next(self, excess: Tensor) -> Tensor:
        (first, second), steps = self.betas, self.steps.add_(1)
        mean = self.mean.lerp_(excess, 1 - first) / (1 - first**steps)
        square = self.mean_square.lerp_(excess.square(), 1 - second) / (1 - second**steps)
        return self.value + self.lr * mean / (square.sqrt() + 1e-8)


class PIDMultiplier(Multiplier):
    """A controller that sets the multiplier (Stooke et al., 2020), and overshoots less.

    The value is `kp` times the smoothed excess, plus the sum of `ki` times each excess, which stops
    at zero, plus `kd` times the rise of the smoothed excess over the last `delay` updates.
    `smoothing` is the weight of the past in that average.

    >>> multiplier = PIDMultiplier(kp=0.5, ki=0.25, kd=0.0, smoothing=0.0, init=0.0)
    >>> multiplier.update(2.0)
    >>> multiplier.value.item()
    1.5
    """

    delay: int
    kp: Tensor
    ki: Tensor
    kd: Tensor
    smoothing: Tensor
    integral: Tensor
    smoothed: Tensor

    def __init__(
        self,
        *,
        kp: float = 0.1,
        ki: float = 0.01,
        kd: float = 0.01,
        smoothing: float = 0.95,
        delay: int = 10,
        init: float = 0.001,
    ) -> None:
        super().__init__(init)
        self.register_settings(kp=kp, ki=ki, kd=kd, integral=init)
        self.register_settings(smoothing=smoothing, at_most=1)
        self.register_counts(delay=delay)
        self.register_constants(delay=self.delay)
        self.register_buffer("smoothed", torch.zeros(self.delay))  # The newest is last.

    def _next(self, excess: Tensor) -> Tensor:
        self.integral = (self.integral + self.ki * excess).clamp_min(0)
        now = excess.lerp(self.smoothed[-1], self.smoothing)
        rise = (now - self.smoothed[0]).clamp_min(0)
        self.smoothed.copy_(torch.cat([self.smoothed[1:], now[None]]))
        return self.kp * now + self.integral + self.kd * rise


def _two_shares(name: str, value: Any) -> Any:
    if len(value) != 2 or not all(0 <= share < 1 for share in value):
        raise ValueError(f"{name} must be two numbers from 0 to below 1, but got {value}.")
    return value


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
        "cost": "cost",
        "episode_cost": "episode_cost",
        "cost_advantage": "cost_advantage",
        "cost_value_target": "cost_value_target",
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
    def update_multiplier(
        self, batch: TensorDictBase, gather: Callable[[Tensor], Sequence[Tensor]] | None = None
    ) -> Tensor:
        """Move λ, unless no episode ends in `batch`. Returns the mean cost of recent episodes.

        It reads the undiscounted sum that `RewardSum` writes, averaged over a group's members.
        With `rlkit.training.all_gather` as `gather`, the episodes are those of all ranks.
        """
        rows, advice = Rows(self, batch), "the env must report a cost, and RewardSum must add it up"
        sums = rows.get(rows.locate(("next", *self.key("episode_cost"))), advice)
        done, window = rows.get(("next", "done")).squeeze(-1), self.window
        sums = sums.reshape(*done.shape, -1).mean(-1)
        # Time goes first, so that the episodes that end last stay longest.
        time = rows.time_dim
        sums, done = sums.movedim(time, 0), done.movedim(time, 0)
        if gather:
            sums, done = (torch.stack(list(gather(each.contiguous())), 1) for each in (sums, done))
        costs = sums[done].to(self.recent_costs)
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
