"""Soft actor-critic, for continuous or discrete actions: `rlkit train sac ENV`."""

import math
from dataclasses import dataclass, field
from typing import Any

from rlkit.collectors import Collector
from rlkit.modules import StochasticActor
from rlkit.objectives import DiscreteSACLoss, SACLoss, SoftUpdate
from rlkit.recipes import RecurrentConfig, SoftActorConfig
from rlkit.specs import Categorical
from rlkit.training import Callback, Run

_FIRST_ENTROPY = 0.5  # The share of the largest entropy at which a discrete target starts.


@dataclass(kw_only=True)
class Config(RecurrentConfig, SoftActorConfig):
    """SAC. The defaults depend on the env."""

    algorithm = "sac"
    data_parallel = True

    final_entropy: float = field(default=0.05, metadata={"before": 0.5})
    """With discrete actions, the share of the largest entropy that the default target falls to."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.final_entropy <= 1:
            raise ValueError(f"final_entropy is a share from 0 to 1, not {self.final_entropy}.")

    def schedule_entropy(self, loss: Any, remaining: float) -> None:
        """Move a discrete loss's default target to `final_entropy`, in the first half of the run.

        A policy that must stay half random would learn to loiter where its choices do not matter.
        """
        if isinstance(loss, DiscreteSACLoss) and self.target_entropy is None:
            early = max(0.0, 2 * remaining - 1)
            loss.target_entropy_weight.fill_(
                early * _FIRST_ENTROPY + (1 - early) * self.final_entropy
            )


_TUNED: dict[str, dict[str, Any]] = {
    "CartPole-v1": {"frames": 20_000},
    "Atari": {
        "init_random_frames": 20_000, "batch_size": 64, "updates_per_frame": 0.25,
        "alpha_init": 1.0, "save_buffer": False, "normalize_rewards": False,
    },
}  # fmt: skip


def defaults(env: Any, **changes: Any) -> Config:
    """The settings that are tuned for `env`, with `changes`."""
    return Config.tuned(env, _TUNED, **changes)


def make_collector(config: Config) -> Collector:
    """The env and an untrained stochastic actor."""
    env = config.make_training_env()
    inputs, spec = config.network_inputs(env), env.action_spec
    wanted = None if config.fixed_alpha else config.target_entropy
    if isinstance(spec, Categorical) and wanted is not None and not 0 <= wanted <= math.log(spec.n):
        env.close()
        raise ValueError(
            f"The entropy of {spec.n} choices lies from 0 to {math.log(spec.n):.3f}, so "
            f"target_entropy={wanted} can never be met. Leave it out for the default."
        )
    net = config.make_action_network(env, log_std=True)
    return config.make_collector(env, StochasticActor(net, spec, in_keys=list(inputs)))


def train(config: Config, callback: Callback | None = None) -> dict[str, Any]:
    """Train, fill the run folder and return its summary."""
    with Run(config, callback=callback) as run, make_collector(config) as collector:
        config.check_learns()
        env = collector.env
        actor = config.without_memory(collector.policy)
        critics = [config.make_critic(env) for _ in range(2)]
        buffer, keys = config.make_buffer(env), config.stored_keys(env)
        soft: Any
        if isinstance(env.action_spec, Categorical):
            soft = DiscreteSACLoss(
                actor, critics, target_entropy_weight=_FIRST_ENTROPY, **config.loss_options
            )
        else:
            soft = SACLoss(actor, critics, **config.loss_options)
        loss = config.with_memory(soft, collector.policy)
        learner = config.make_learner(loss, target_updater=SoftUpdate(loss, tau=config.tau))
        scales = config.make_scales(collector, loss)

        for batch in run.batches(collector, learner, buffer=buffer, scales=scales):
            buffer.extend(batch, keys)
            scales.follow(buffer, collector.frames)
            config.schedule_lr(learner, run.remaining)
            config.schedule_beta(buffer, run.remaining)
            config.schedule_entropy(soft, run.remaining)
            if (updates := config.updates_due(collector.frames) - learner.updates) > 0:
                run.log(learner.replay(buffer, updates, reward_scale=scales.reward_factor))
        if not config.save_buffer:
            run.drop("buffer")
        return run.finish()
