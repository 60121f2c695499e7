"""IMPALA, whose workers act while the learner learns: `rlkit train impala ENV`."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

from torch import nn

from rlkit.collectors import MultiCollector
from rlkit.objectives import A2CLoss, VTrace
from rlkit.recipes import OnPolicyConfig, observed
from rlkit.training import Callback, Run, world_size


@dataclass(kw_only=True)
class Config(OnPolicyConfig):
    """IMPALA: an actor-critic on batches from older weights, which V-trace corrects for."""

    algorithm = "impala"
    data_parallel = True
    may_change = tuple(name for name in OnPolicyConfig.may_change if name != "num_workers")

    num_envs: int = 32
    """Envs in all workers together."""
    steps: int = 20
    lr: float = 6e-4
    entropy_coeff: float = 0.01
    normalize_advantage: bool = False
    num_workers: int = 2
    """Processes that step the envs. It divides num_envs."""
    queue_size: int = 1
    """Batches that the workers may be ahead of the learner."""
    start_method: Literal[None, "forkserver", "spawn", "fork"] = None
    """How the workers start. By default, as suits the system."""
    rho_thresh: float = 1.0
    """The limit of the importance ratio in each error and in the policy gradient."""
    c_thresh: float = 1.0
    """The limit of the importance ratio in the trace."""

    @property
    def workers(self) -> None:
        return None  # The collector has them.

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_envs % self.num_workers:
            raise ValueError(
                f"num_workers={self.num_workers} must divide num_envs={self.num_envs}."
            )


_TUNED: dict[str, dict[str, Any]] = {
    # Once the pole stays up the observations barely vary, and standardising them unsettles it.
    "CartPole-v1": {
        "frames": 500_000, "num_envs": 64, "steps": 32, "lr": 3e-3, "normalize_observations": False,
    },
    "Atari": {"num_envs": 32, "normalize_rewards": False},
}  # fmt: skip


def defaults(env: Any, **changes: Any) -> Config:
    """The settings that are tuned for `env`, with `changes`."""
    return Config.tuned(env, _TUNED, **changes)


def make_policy(config: Config) -> nn.Module:
    """An untrained actor with its transforms, for raw observations. It starts no worker."""
    env = config.make_training_env()
    with config.make_collector(env, config.make_actor(env, observed(env))) as collector:
        return collector.inference_policy()


def make_collector(config: Config) -> MultiCollector:
    """The workers, each with its share of the envs on the CPU, and an untrained actor."""
    with config.make_training_env() as env:
        actor = config.make_actor(env, observed(env)).to(config.device)
    share = replace(
        config, num_envs=config.num_envs // config.num_workers, num_workers=1, device="cpu"
    )
    return MultiCollector(
        config.num_workers,
        share.make_training_env,
        actor,
        frames_per_batch=config.num_envs * config.steps,
        total_frames=math.ceil(config.frames / world_size()),
        sync=False,
        queue_size=config.queue_size,
        seed=config.rank_seed,
        compile=config.compile,
        start_method=config.start_method,
    )


def train(config: Config, callback: Callback | None = None) -> dict[str, Any]:
    """Train, fill the run folder and return its summary."""
    with Run(config, callback=callback) as run, make_collector(config) as collector:
        actor: Any = collector.policy
        critic = config.make_critic(observed(collector.env))
        loss = A2CLoss(actor, critic, **config.loss_options)
        vtrace = VTrace(
            gamma=config.gamma,
            value_network=critic,
            actor_network=actor,
            rho_thresh=config.rho_thresh,
            c_thresh=config.c_thresh,
        ).to(config.device)
        learner = config.make_learner(loss)

        for batch in run.batches(collector, learner):
            config.schedule_lr(learner, run.remaining)
            lag = collector.policy_version - batch["collector", "policy_version"]
            run.log(learner.step(vtrace(batch)), policy_lag=lag.float().mean().item())
        return run.finish()
