"""The deep deterministic policy gradient: `rlkit train ddpg ENV`."""

from dataclasses import dataclass
from typing import Any, Literal

from tensordict.nn import TensorDictSequential

from rlkit.collectors import Collector
from rlkit.modules import Actor, AdditiveGaussianModule, OrnsteinUhlenbeckProcessModule
from rlkit.objectives import DDPGLoss
from rlkit.recipes import OffPolicyConfig, learn_from_replay, observed
from rlkit.training import Run


@dataclass(kw_only=True)
class Config(OffPolicyConfig):
    """DDPG. The defaults depend on the env."""

    algorithm = "ddpg"
    data_parallel = True
    action_kinds = ("continuous",)
    may_be_zero = (*OffPolicyConfig.may_be_zero, "sigma")

    init_random_frames: int = 25_000
    noise: Literal["gaussian", "ou"] = "gaussian"
    """Explore with independent noise, or with an Ornstein-Uhlenbeck process."""
    sigma: float = 0.1
    """Its scale, relative to half the action's range."""


def defaults(env: Any, **changes: Any) -> Config:
    """The settings that are tuned for `env`, with `changes`."""
    return Config.tuned(env, {}, **changes)


def make_collector(config: Config) -> Collector:
    """The env, and an untrained deterministic actor followed by noise."""
    env = config.make_training_env()
    inputs, spec = observed(env), env.action_spec
    net = config.make_action_network(env, log_std=False)
    noise = OrnsteinUhlenbeckProcessModule if config.noise == "ou" else AdditiveGaussianModule
    policy = TensorDictSequential(
        Actor(net, spec, in_keys=list(inputs)), noise(spec, sigma_init=config.sigma)
    )
    return config.make_collector(env, policy)


def train(config: Config) -> dict[str, Any]:
    """Train, fill the run folder and return its summary."""
    with Run(config) as run:
        collector = make_collector(config)
        policy: Any = collector.policy
        loss = DDPGLoss(policy[0], config.make_critic(collector.env), gamma=config.gamma)
        return learn_from_replay(run, collector, loss)
