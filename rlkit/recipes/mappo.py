"""Multi-agent PPO: `rlkit train mappo ENV`, with `Navigation-v0` or, say, `vmas/navigation`.

The agents of a group share an actor. Their critic also sees the state of the whole env, or all
observations if it has none. With `--no-central-critic` it sees only what the agent does.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from tensordict.nn import TensorDictSequential
from torch import Tensor, nn

from rlkit.collectors import Collector
from rlkit.envs import ClipAction, EnvBase, RewardSum, TransformedEnv
from rlkit.modules import MLP, StochasticActor, ValueOperator
from rlkit.objectives import GAE, ClipPPOLoss
from rlkit.recipes import (
    GroupLosses,
    agent_groups,
    agent_transforms,
    observed,
    policy_width,
    running_norm,
    state_keys,
)
from rlkit.specs import is_numeric
from rlkit.training import Callback, DataParallelLearner, Learner, Run, RunConfig, world_size


@dataclass(kw_only=True)
class Config(RunConfig):
    """MAPPO. The defaults depend on the env."""

    algorithm = "mappo"
    data_parallel = True

    frames: int = 300_000
    """Env steps to train for, rounded up to whole batches."""
    num_envs: int = 32
    """Envs that are stepped together."""
    steps: int = 50
    """Steps that each env takes between updates."""
    epochs: int = 8
    """Passes over each batch."""
    minibatch_size: int = 200
    """Frames in each update. A frame holds every agent."""
    lr: float = 2e-3
    """Adam's learning rate, which decays linearly to zero."""
    gamma: float = 0.9
    """The discount."""
    lmbda: float = 0.9
    """GAE's λ."""
    clip_epsilon: float = 0.2
    """How far the probability ratio may move."""
    entropy_coeff: float = 0.003
    """The weight of the entropy bonus."""
    max_grad_norm: float = 1.0
    """The limit of the gradient's norm."""
    central_critic: bool = True
    """Let critics see the env's state. Without it, each agent is judged on its own observation."""
    hidden_sizes: tuple[int, ...] = (64, 64)
    """The hidden layers of actors and critics."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_positive("frames", "num_envs", "steps", "epochs", "minibatch_size")
        self.check_positive("lr", "hidden_sizes")


_TUNED: dict[str, dict[str, Any]] = {
    "mpe2/simple_spread": {"frames": 80_000},
    "vmas/navigation": {"frames": 100_000},
}


def defaults(env: Any, **changes: Any) -> Config:
    """The settings that are tuned for `env`, with `changes`."""
    return Config.tuned(env, _TUNED, **changes)


class CentralNet(MLP):
    """A value for each agent, from its own observation and the state that all share."""

    own = 1
    """How many of the inputs are the agent's own. The others make up the state."""

    def forward(self, *inputs: Tensor) -> Tensor:
        own, agents = inputs[: self.own], inputs[0].shape[:-1]
        state = [each.reshape(*agents[:-1], 1, -1) for each in inputs[self.own :]]
        return super().forward(*own, *(each.expand(*agents, -1) for each in state))


def _make_env(config: Config) -> EnvBase:
    """The env, in which every observation of an agent is a standardised vector."""
    env = config.make_env(config.num_envs, training=True)
    own = [key for keys in agent_groups(env).values() for key in keys]
    state = [("state",)] if ("state",) in observed(env) else []
    vectors = agent_transforms(env, frame_stack=config.frame_stack, rescale=config.rescale)
    norm = running_norm([*own, *state, *env.reward_keys], config.gamma, rescale=config.rescale)
    return TransformedEnv(env, ClipAction(), RewardSum(), *vectors, norm)


def make_collector(config: Config) -> Collector:
    """The env, its transforms and an untrained actor for each group."""
    env = _make_env(config)
    env.set_seed(config.rank_seed)
    actors = []
    for group, keys in agent_groups(env).items():
        actions = env.specs.action[group]
        width = sum(env.observation_spec[key].shape[-1] for key in keys)
        outputs = policy_width(actions, log_std=False) // actions.shape.numel()
        net = MLP(width, outputs, config.hidden_sizes, activation=nn.Tanh, orthogonal_gain=0.01)
        gaussian: dict[str, Any] = {}
        if any(map(is_numeric, actions.leaves().values())):
            gaussian = {"distribution": "normal", "log_std_init": -0.5}
        actors.append(
            StochasticActor(
                net, env.specs.action, in_keys=keys, action_key=(group, "action"), **gaussian
            )
        )
    return Collector(
        env,
        TensorDictSequential(*actors).to(config.device),
        frames_per_batch=config.num_envs * config.steps,
        total_frames=math.ceil(config.frames / world_size()),
        compile=config.compile,
    )


def _critic(config: Config, env: EnvBase, group: str) -> ValueOperator:
    specs, own = observed(env), agent_groups(env)[group]
    state = state_keys(env) if config.central_critic else []
    width = sum(specs[key].shape[-1] for key in own) + sum(specs[k].shape.numel() for k in state)
    net = CentralNet(width, 1, config.hidden_sizes, activation=nn.Tanh, orthogonal_gain=1.0)
    net.own = len(own)
    return ValueOperator(net, in_keys=[*own, *state], out_keys=[(group, "state_value")])


def train(config: Config, callback: Callback | None = None) -> dict[str, Any]:
    """Train, fill the run folder and return its summary."""
    with Run(config, callback=callback) as run, make_collector(config) as collector:
        actors: Any = collector.policy
        losses, estimators = GroupLosses(), nn.Sequential()
        for group, actor in zip(agent_groups(collector.env), actors, strict=True):
            critic = _critic(config, collector.env, group)
            keys = {name: (group, name) for name in ("reward", "advantage", "value_target")}
            gae = GAE(gamma=config.gamma, lmbda=config.lmbda, value_network=critic)
            estimators.append(gae.set_keys(**keys))
            losses[group] = ClipPPOLoss(
                actor,
                critic,
                clip_epsilon=config.clip_epsilon,
                normalize_advantage=True,
                entropy_coeff=config.entropy_coeff,
            ).set_keys(**keys)
        losses.to(config.device)
        estimate = run.compiled(estimators)
        adam = torch.optim.Adam(losses.parameters(), config.lr, eps=1e-5)
        kind = DataParallelLearner if world_size() > 1 else Learner
        learner = kind(losses, adam, max_grad_norm=config.max_grad_norm, compile=config.compile)

        for batch in run.batches(collector, learner):
            learner.scale_lr(run.remaining)
            run.log(learner.epochs(estimate(batch), config.minibatch_size, config.epochs))
        return run.finish()
