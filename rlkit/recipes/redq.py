"""Randomised ensembled double Q-learning: `rlkit train redq ENV`."""

from dataclasses import dataclass
from typing import Any

from rlkit.collectors import Collector
from rlkit.modules import StochasticActor
from rlkit.objectives import REDQLoss, SoftUpdate
from rlkit.recipes import SoftActorConfig, observed
from rlkit.training import Callback, Run


@dataclass(kw_only=True)
class Config(SoftActorConfig):
    """REDQ: SAC with many critics and many updates. The defaults depend on the env."""

    algorithm = "redq"
    data_parallel = True
    action_kinds = ("continuous",)

    frames: int = 300_000
    updates_per_frame: float = 20.0
    num_critics: int = 10
    """The size of the ensemble."""
    sub_sample_len: int = 2
    """How many of them, drawn for each update, give the target."""
    actor_delay: int = 20
    """Updates of the critics for each one of the actor."""


_TUNED: dict[str, dict[str, Any]] = {
    "Pendulum-v1": {
        "frames": 5000, "updates_per_frame": 5.0, "actor_delay": 5, "hidden_sizes": (64, 64),
        "batch_size": 64, "lr": 3e-3, "anneal_lr": True, "tau": 0.02,
    },
}  # fmt: skip


def defaults(env: Any, **changes: Any) -> Config:
    """The settings that are tuned for `env`, with `changes`."""
    return Config.tuned(env, _TUNED, **changes)


def make_collector(config: Config) -> Collector:
    """The env and an untrained stochastic actor."""
    env = config.make_training_env()
    net = config.make_action_network(env, log_std=True)
    actor = StochasticActor(net, env.action_spec, in_keys=list(observed(env)))
    return config.make_collector(env, actor)


def train(config: Config, callback: Callback | None = None) -> dict[str, Any]:
    """Train, fill the run folder and return its summary."""
    with Run(config, callback=callback) as run, make_collector(config) as collector:
        config.check_learns()
        env = collector.env
        actor: Any = collector.policy
        critics: Any
        if config.network == "simba":  # Only plain layers can be stacked.
            critics = [config.make_critic(env) for _ in range(config.num_critics)]
        else:
            critics = config.make_critic(env, num_members=config.num_critics)
        buffer, keys = config.make_buffer(env), config.stored_keys(env)
        loss = REDQLoss(
            actor,
            critics,
            sub_sample_len=config.sub_sample_len,
            actor_delay=config.actor_delay,
            **config.loss_options,
        )
        learner = config.make_learner(loss, target_updater=SoftUpdate(loss, tau=config.tau))
        scales = config.make_scales(collector, loss)

        for batch in run.batches(collector, learner, buffer=buffer, scales=scales):
            buffer.extend(batch, keys)
            scales.follow(buffer, collector.frames)
            config.schedule_lr(learner, run.remaining)
            config.schedule_beta(buffer, run.remaining)
            if (updates := config.updates_due(collector.frames) - learner.updates) > 0:
                run.log(learner.replay(buffer, updates, reward_scale=scales.reward_factor))
        if not config.save_buffer:
            run.drop("buffer")
        return run.finish()
