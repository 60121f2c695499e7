"""Randomised ensembled double Q-learning: `rlkit train redq ENV`."""

from dataclasses import dataclass
from typing import Any

from rlkit.collectors import Collector
from rlkit.objectives import REDQLoss
from rlkit.recipes import learn_from_replay, sac
from rlkit.training import Run


@dataclass(kw_only=True)
class Config(sac.Config):
    """REDQ: SAC with many critics and many updates. The defaults depend on the env."""

    algorithm = "redq"
    data_parallel = True
    action_kinds = ("continuous",)

    frames: int = 300_000
    init_random_frames: int = 5000
    updates_per_frame: float = 20.0
    num_critics: int = 10
    """The size of the ensemble."""
    sub_sample_len: int = 2
    """How many of them, drawn for each update, give the target."""
    actor_delay: int = 20
    """Updates of the critics for each one of the actor."""


_TUNED = {
    "Pendulum": {"frames": 5000, "batch_size": 64, "updates_per_frame": 5.0, "actor_delay": 5},
}


def defaults(env: Any, **changes: Any) -> Config:
    """The settings that are tuned for `env`, with `changes`."""
    return Config.tuned(env, _TUNED, **changes)


def make_collector(config: Config) -> Collector:
    """REDQ acts as SAC does."""
    return sac.make_collector(config)


def train(config: Config) -> dict[str, Any]:
    """Train, fill the run folder and return its summary."""
    with Run(config) as run:
        collector = make_collector(config)
        actor: Any = collector.policy
        loss = REDQLoss(
            actor,
            config.make_critic(collector.env, num_members=config.num_critics),
            sub_sample_len=config.sub_sample_len,
            actor_delay=config.actor_delay,
            **config.loss_options,
        )
        return learn_from_replay(run, collector, loss)
