"""Twin delayed DDPG: `rlkit train td3 ENV`."""

from dataclasses import dataclass
from typing import Any

from rlkit.collectors import Collector
from rlkit.objectives import TD3Loss
from rlkit.recipes import ddpg, learn_from_replay
from rlkit.training import Run


@dataclass(kw_only=True)
class Config(ddpg.Config):
    """TD3. The defaults depend on the env."""

    algorithm = "td3"
    data_parallel = True
    may_be_zero = (*ddpg.Config.may_be_zero, "policy_noise", "noise_clip")

    policy_noise: float = 0.2
    """The noise on the target's action, relative to half the action's range."""
    noise_clip: float = 0.5
    """Its limit."""
    actor_delay: int = 2
    """Updates of the critics for each one of the actor and the targets."""


def defaults(env: Any, **changes: Any) -> Config:
    """The settings that are tuned for `env`, with `changes`."""
    return Config.tuned(env, {}, **changes)


def make_collector(config: Config) -> Collector:
    """TD3 acts as DDPG does."""
    return ddpg.make_collector(config)


def train(config: Config) -> dict[str, Any]:
    """Train, fill the run folder and return its summary."""
    with Run(config) as run:
        collector = make_collector(config)
        policy: Any = collector.policy
        loss = TD3Loss(
            policy[0],
            [config.make_critic(collector.env) for _ in range(2)],
            gamma=config.gamma,
            policy_noise=config.policy_noise,
            noise_clip=config.noise_clip,
            actor_delay=config.actor_delay,
        )
        return learn_from_replay(run, collector, loss)
