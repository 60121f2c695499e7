"""What PPO, A2C and REINFORCE share."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from rlkit.envs import ClipAction, EnvBase, Transform
from rlkit.modules import StochasticActor, ValueOperator
from rlkit.recipes.common.networks import PartlySquashed, policy_width
from rlkit.recipes.common.observations import is_quantity, observed, running_norm
from rlkit.recipes.common.online import OnlineConfig
from rlkit.specs import Bounded, Spec, is_numeric


@dataclass(kw_only=True)
class OnPolicyConfig(OnlineConfig):
    """The settings of a policy gradient with a state-value critic."""

    num_envs: int = 8
    anneal_lr: bool = True
    adam_eps: float = 1e-5
    max_grad_norm: float | None = 0.5
    hidden_sizes: tuple[int, ...] = (64, 64)
    activation: Literal["tanh", "relu"] = "tanh"
    entropy_coeff: float = 0.0
    """The weight of the entropy bonus."""
    critic_coeff: float = 0.5
    """The weight of the value loss."""
    normalize_advantage: bool = True
    """Standardise the advantages of each update."""
    normalize_observations: bool = True
    """Standardise observations, other than images, by running statistics."""
    normalize_until: float = 1.0
    """The share of the run after which those statistics stay as they are."""
    normalize_rewards: bool = True
    """Scale rewards by the running standard deviation of the return."""
    log_std_init: float = -0.5
    """The first log standard deviation of continuous actions."""
    squash_mean: bool = False
    """Keep the mean of a bounded action within its bounds by a tanh."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_positive("normalize_until")

    @property
    def loss_options(self) -> dict[str, Any]:
        """The keywords that every on-policy loss takes."""
        names = "normalize_advantage", "entropy_coeff", "critic_coeff"
        return {name: getattr(self, name) for name in names}

    @property
    def settled_at(self) -> int | None:
        """The frames after which the running statistics stay, by `normalize_until`."""
        return math.ceil(self.normalize_until * self.frames) if self.normalize_until < 1 else None

    def make_transforms(self, env: EnvBase) -> list[Transform]:
        seen = observed(env).items() if self.normalize_observations else ()
        keys = [key for key, spec in seen if is_quantity(key, spec, whole_numbers=self.rescale)]
        if self.normalize_rewards:
            keys.append("reward")
        until = self.settled_at
        norm = [running_norm(keys, self.gamma, rescale=self.rescale, until=until)] if keys else []
        return [ClipAction(), *super().make_transforms(env), *norm]

    def make_actor(self, env: EnvBase, inputs: Mapping[Any, Spec]) -> StochasticActor:
        """An actor that starts near uniform. Continuous actions are Normal, not squashed."""
        width = policy_width(env.action_spec, log_std=False)
        net = self.make_network(inputs, width, orthogonal_gain=0.01)
        if self.squash_mean and isinstance(env.action_spec, Bounded):
            net = PartlySquashed(net, env.action_spec)
        gaussian: dict[str, Any] = {}
        if any(map(is_numeric, env.specs.action.leaves().values())):
            gaussian = {"distribution": "normal", "log_std_init": self.log_std_init}
        return StochasticActor(net, env.action_spec, in_keys=list(inputs), **gaussian)

    def make_critic(self, inputs: Mapping[Any, Spec]) -> ValueOperator:
        """A state-value function of the entries in `inputs`."""
        net = self.make_network(inputs, 1, orthogonal_gain=1.0)
        return ValueOperator(net, in_keys=list(inputs))
