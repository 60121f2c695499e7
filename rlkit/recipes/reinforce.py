"""The Monte Carlo policy gradient: `rlkit train reinforce ENV`."""

from dataclasses import dataclass
from typing import Any

from rlkit.collectors import Collector
from rlkit.objectives import ReinforceLoss, TD1Estimator
from rlkit.recipes import OnPolicyConfig, observed
from rlkit.training import Callback, Run


@dataclass(kw_only=True)
class Config(OnPolicyConfig):
    """REINFORCE: one update for each long rollout. The defaults depend on the env."""

    algorithm = "reinforce"
    data_parallel = True

    steps: int = 256
    lr: float = 1e-3
    baseline: bool = True
    """Learn a value to subtract, which also completes the returns that a rollout cuts short."""


_TUNED: dict[str, dict[str, Any]] = {"CartPole-v1": {"frames": 500_000, "lr": 5e-3}}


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
        critic = config.make_critic(observed(collector.env)) if config.baseline else None
        loss = ReinforceLoss(actor, critic, **config.loss_options)
        reward_to_go = run.compiled(TD1Estimator(gamma=config.gamma, value_network=critic))
        learner = config.make_learner(loss)

        for batch in run.batches(collector, learner):
            config.schedule_lr(learner, run.remaining)
            run.log(learner.step(reward_to_go(batch)))
        return run.finish()
