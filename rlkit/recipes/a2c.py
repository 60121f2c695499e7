"""Advantage actor-critic: `rlkit train a2c ENV`."""

from dataclasses import dataclass
from typing import Any

from rlkit.collectors import Collector
from rlkit.objectives import GAE, A2CLoss
from rlkit.recipes import OnPolicyConfig, observed
from rlkit.training import Callback, Run


@dataclass(kw_only=True)
class Config(OnPolicyConfig):
    """A2C: one update for each short rollout. The defaults depend on the env."""

    algorithm = "a2c"
    data_parallel = True

    num_envs: int = 16
    steps: int = 5
    lr: float = 7e-4
    normalize_advantage: bool = False
    lmbda: float = 0.95
    """GAE's λ."""


_TUNED: dict[str, dict[str, Any]] = {
    "CartPole-v1": {"frames": 500_000, "num_envs": 32, "steps": 16, "lr": 3e-3},
    "Atari": {"num_envs": 16, "lmbda": 1.0, "entropy_coeff": 0.01, "normalize_rewards": False},
}


def defaults(env: Any, **changes: Any) -> Config:
    """The settings that are tuned for `env`, with `changes`."""
    return Config.tuned(env, _TUNED, **changes)


def make_collector(config: Config) -> Collector:
    """The env, its transforms and an untrained actor."""
    env = config.make_training_env()
    return config.make_collector(env, config.make_actor(env, observed(env)))


def train(config: Config, callback: Callback | None = None) -> dict[str, Any]:
    """Train, fill the run folder and return its summary."""
    with Run(config, callback=callback) as run, make_collector(config) as collector:
        actor: Any = collector.policy
        critic = config.make_critic(observed(collector.env))
        loss = A2CLoss(actor, critic, **config.loss_options)
        gae = run.compiled(GAE(gamma=config.gamma, lmbda=config.lmbda, value_network=critic))
        learner = config.make_learner(loss)

        for batch in run.batches(collector, learner):
            config.schedule_lr(learner, run.remaining)
            run.log(learner.step(gae(batch)))
        return run.finish()
