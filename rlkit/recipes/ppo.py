"""Proximal policy optimisation: `rlkit train ppo ENV`."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn

from rlkit.collectors import Collector
from rlkit.data import minibatches
from rlkit.envs import ClipAction, EnvBase, RewardSum, TransformedEnv, VecNorm
from rlkit.modules import StochasticActor, ValueOperator
from rlkit.objectives import GAE, ClipPPOLoss
from rlkit.recipes import make_network, policy_width
from rlkit.training import Learner, Run, RunConfig


@dataclass(kw_only=True)
class Config(RunConfig):
    """PPO. The defaults depend on the env."""

    algorithm = "ppo"
    may_be_zero = ("seed", "gamma", "lmbda", "entropy_coeff")
    signed = ("log_std_init",)

    frames: int = 1_000_000
    num_envs: int = 8
    steps: int = 256
    """Steps that each env takes between updates."""
    epochs: int = 10
    """Passes over each batch."""
    minibatch_size: int = 64
    """Frames in each update."""
    lr: float = 3e-4
    """Adam's learning rate, which decays linearly to zero."""
    gamma: float = 0.99
    """The discount."""
    lmbda: float = 0.95
    """GAE's λ."""
    clip_epsilon: float = 0.2
    """How far the probability ratio may move."""
    anneal_clip: bool = False
    """Let the clip range decay with the learning rate."""
    entropy_coeff: float = 0.0
    """The weight of the entropy bonus."""
    critic_coeff: float = 0.5
    """The weight of the value loss."""
    max_grad_norm: float = 0.5
    """The limit of the gradient's norm."""
    normalize_advantage: bool = True
    """Standardise advantages in each minibatch."""
    recompute_advantage: bool = False
    """Estimate advantages again before each epoch."""
    normalize_observations: bool = True
    """Standardise observations by running statistics."""
    normalize_rewards: bool = True
    """Scale rewards by the running standard deviation of the return."""
    hidden_sizes: tuple[int, ...] = (64, 64)
    """The hidden layers of the actor, and of the critic."""
    activation: Literal["tanh", "relu"] = "tanh"
    """Their activation."""
    log_std_init: float = -0.5
    """The first log standard deviation of continuous actions."""


_RAW: dict[str, Any] = {"normalize_observations": False, "normalize_rewards": False}
_LOCOMOTION: dict[str, Any] = {
    "minibatch_size": 128, "lr": 6e-4, "log_std_init": -1.0, "recompute_advantage": True,
}  # fmt: skip
_TUNED: dict[str, dict[str, Any]] = {
    "CartPole": {
        **_RAW, "frames": 100_000, "steps": 32, "epochs": 20, "minibatch_size": 256, "lr": 1e-3,
        "gamma": 0.98, "lmbda": 0.8, "anneal_clip": True,
    },
    "Acrobot": {"frames": 500_000, "num_envs": 16, "epochs": 4, "lmbda": 0.94},
    "Pendulum": {"frames": 200_000, "gamma": 0.9, "lr": 1e-3, "log_std_init": 0.0},
    **dict.fromkeys(["Ant", "Hopper", "Humanoid", "Walker2d"], _LOCOMOTION),
    # Nothing falls over here, so a short horizon is enough, and it lowers the variance.
    "HalfCheetah": {**_LOCOMOTION, "gamma": 0.98, "lmbda": 0.9},
}  # fmt: skip


def defaults(env: str, **changes: Any) -> Config:
    """The settings that are tuned for `env`, with `changes`."""
    return Config(env=env, **{**_TUNED.get(env.rpartition("-v")[0], {}), **changes})


def _network(config: Config, env: EnvBase, keys: list[Any], width: int, gain: float) -> nn.Module:
    inputs = [env.observation_spec[key] for key in keys]
    activation = nn.Tanh if config.activation == "tanh" else nn.ReLU
    return make_network(
        inputs, width, config.hidden_sizes, activation=activation, orthogonal_gain=gain
    )


def make_collector(config: Config) -> Collector:
    """The env, its transforms and an untrained actor."""
    env = config.make_env(config.num_envs, training=True)
    observations = env.observation_spec.leaves()
    keys = list(observations)
    floats = [key for key in keys if observations[key].dtype.is_floating_point]
    normalized = [*floats * config.normalize_observations, *["reward"] * config.normalize_rewards]
    norm = [VecNorm(normalized, gamma=config.gamma)] if normalized else []
    env = TransformedEnv(env, ClipAction(), RewardSum(), *norm)
    env.set_seed(config.seed)

    net = _network(config, env, keys, policy_width(env.action_spec, log_std=False), gain=0.01)
    gaussian: dict[str, Any] = {}
    if any(spec.dtype.is_floating_point for spec in env.specs.action.leaves().values()):
        gaussian = {"distribution": "normal", "log_std_init": config.log_std_init}
    actor = StochasticActor(net, env.action_spec, in_keys=keys, **gaussian)
    return Collector(
        env,
        actor.to(config.device),
        frames_per_batch=config.num_envs * config.steps,
        total_frames=config.frames,
        compile=config.compile,
    )


def train(config: Config) -> dict[str, Any]:
    """Train, fill the run folder and return its summary."""
    with Run(config) as run:
        collector = make_collector(config)
        actor: Any = collector.policy
        net = _network(config, collector.env, actor.in_keys, 1, gain=1.0)
        critic = ValueOperator(net, in_keys=actor.in_keys)
        loss = ClipPPOLoss(
            actor,
            critic,
            clip_epsilon=config.clip_epsilon,
            normalize_advantage=config.normalize_advantage,
            entropy_coeff=config.entropy_coeff,
            critic_coeff=config.critic_coeff,
        ).to(config.device)
        gae = GAE(gamma=config.gamma, lmbda=config.lmbda, value_network=critic).to(config.device)
        adam = torch.optim.Adam(loss.parameters(), config.lr, eps=1e-5)
        learner = Learner(loss, adam, max_grad_norm=config.max_grad_norm, compile=config.compile)
        rounds = config.epochs if config.recompute_advantage else 1

        for batch in run.batches(collector, learner):
            adam.param_groups[0]["lr"] = config.lr * run.remaining
            if config.anneal_clip:
                loss.clip_epsilon.fill_(config.clip_epsilon * run.remaining)
            for _ in range(rounds):
                epochs = config.epochs // rounds
                for minibatch in minibatches(gae(batch), config.minibatch_size, epochs):
                    run.log(learner.step(minibatch))
        return run.finish()
