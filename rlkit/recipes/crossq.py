"""SAC with batch renormalisation and no target networks: `rlkit train crossq ENV`."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from rlkit.collectors import Collector
from rlkit.modules import StochasticActor
from rlkit.objectives import CrossQLoss
from rlkit.recipes import SoftActorConfig, observed
from rlkit.training import Callback, Run


@dataclass(kw_only=True)
class Config(SoftActorConfig):
    """CrossQ. The defaults depend on the env."""

    algorithm = "crossq"
    data_parallel = True
    action_kinds = ("continuous",)

    lr: float = 1e-3
    adam_beta1: float = 0.5
    """The decay of Adam's momentum. Targets move with every update, so it is short."""
    actor_delay: int = 3
    """Updates of the critics for each one of the actor."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tau != SoftActorConfig.tau:
            raise ValueError(
                f"tau={self.tau} would have no effect, as crossq has no target networks. "
                "Leave it out."
            )
        if self.batch_size < 2:
            raise ValueError("crossq normalises over each batch, so batch_size must be above 1.")
        if not 0 <= self.adam_beta1 < 1:
            raise ValueError(f"adam_beta1 must be from 0 to below 1, but got {self.adam_beta1}.")

    @classmethod
    def defaults_at(cls, frames: int) -> dict[str, Any]:
        found = super().defaults_at(frames)
        del found["tau"]
        return found | {"lr": max(found["lr"], cls.lr)}

    def make_optimizer(self, loss: nn.Module) -> torch.optim.Optimizer:
        adam = super().make_optimizer(loss)
        for group in adam.param_groups:
            group["betas"] = (self.adam_beta1, group["betas"][1])
        return adam


def defaults(env: Any, **changes: Any) -> Config:
    """The settings that are tuned for `env`, with `changes`."""
    return Config.tuned(env, {}, **changes)


def make_collector(config: Config) -> Collector:
    """The env and an untrained stochastic actor."""
    env = config.make_training_env()
    net = config.make_action_network(env, log_std=True, batch_renorm=True)
    actor = StochasticActor(net, env.action_spec, in_keys=list(observed(env)))
    return config.make_collector(env, actor)


def train(config: Config, callback: Callback | None = None) -> dict[str, Any]:
    """Train, fill the run folder and return its summary."""
    with Run(config, callback=callback) as run, make_collector(config) as collector:
        config.check_learns()
        env = collector.env
        actor: Any = collector.policy
        critics = [config.make_critic(env, batch_renorm=True) for _ in range(2)]
        buffer, keys = config.make_buffer(env), config.stored_keys(env)
        loss = CrossQLoss(actor, critics, actor_delay=config.actor_delay, **config.loss_options)
        learner = config.make_learner(loss)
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
