"""Truncated quantile critics: `rlkit train tqc ENV`."""

from dataclasses import dataclass
from typing import Any

from rlkit.collectors import Collector
from rlkit.modules import StochasticActor
from rlkit.objectives import SoftUpdate, TQCLoss
from rlkit.recipes import SoftActorConfig, observed
from rlkit.training import Callback, Run


@dataclass(kw_only=True)
class Config(SoftActorConfig):
    """TQC: SAC whose critics learn quantiles. The defaults depend on the env."""

    algorithm = "tqc"
    data_parallel = True
    action_kinds = ("continuous",)

    num_critics: int = 2
    """The critics whose quantiles are pooled."""
    num_quantiles: int = 25
    """The quantiles of each."""
    drop_quantiles: int = 2
    """The largest ones that the target leaves out, for each critic. More is more cautious."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_positive("num_critics", "num_quantiles")


def defaults(env: Any, **changes: Any) -> Config:
    """The settings that are tuned for `env`, with `changes`."""
    return Config.tuned(env, {}, **changes)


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
        atoms = config.num_quantiles
        critics = [config.make_critic(env, atoms=atoms) for _ in range(config.num_critics)]
        buffer, keys = config.make_buffer(env), config.stored_keys(env)
        loss = TQCLoss(
            actor,
            critics,
            num_quantiles=atoms,
            drop_quantiles=config.drop_quantiles,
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
