"""QMIX, VDN and independent Q-learning for one team: `rlkit train qmix mpe2/simple_spread_v4`.

The agents of a group share a Q-network, which also sees each one's number. All groups learn from
one reward. Only the mixer sees the env's state, so each agent acts on its own observation.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from tensordict.nn import TensorDictSequential
from torch import Tensor, nn

from rlkit.collectors import Collector
from rlkit.envs import EnvBase, RewardSum, Transform, TransformedEnv
from rlkit.modules import EGreedyModule, QMixer, QValueActor
from rlkit.objectives import DQNLoss, QMixLoss, SoftUpdate, team_reward
from rlkit.recipes import (
    GroupLosses,
    OffPolicyConfig,
    Standardized,
    agent_groups,
    agent_transforms,
    observed,
    state_keys,
)
from rlkit.specs import Categorical, Unbounded
from rlkit.training import Callback, Run, world_size

_FOR_ONE_AGENT = (
    "observe", "clip_rewards", "episodic_life", "channels", "standardize_images", "prior_data",
    "her",
)  # fmt: skip


@dataclass(kw_only=True)
class Config(OffPolicyConfig):
    """QMIX."""

    algorithm = "qmix"
    data_parallel = True
    action_kinds = ("discrete",)
    presets: ClassVar[dict[str, dict[str, Any]]] = {}

    frames: int = 100_000
    num_envs: int = 16
    steps: int = 8
    gamma: float = 0.9
    lr: float = 2e-3
    anneal_lr: bool = True
    max_grad_norm: float | None = 10.0
    hidden_sizes: tuple[int, ...] = (64, 64)
    init_random_frames: int = 1000
    updates_per_frame: float = 0.0625
    batch_size: int = 128
    tau: float = 0.02
    layer_norm: bool = True
    mixer: Literal["qmix", "vdn", "independent"] = "qmix"
    """The team's value: a monotonic function of the agents' values, their sum, or none at all."""
    double_dqn: bool = True
    """Let the online networks choose the next actions, which the target networks score."""
    eps_end: float = 0.05
    """Each agent's last probability of a random action. The first is 1."""
    eps_fraction: float = 0.2
    """The share of the run over which it falls."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_positive("eps_fraction")
        if self.env.startswith("vmas/"):  # Its scenarios offer both kinds of action.
            self.env_kwargs = {"continuous_actions": False} | self.env_kwargs
        for name in _FOR_ONE_AGENT:
            if getattr(self, name) != getattr(OffPolicyConfig, name):
                raise ValueError(f"{name} is for recipes of one agent, and qmix trains a team.")

    def make_training_env(self) -> EnvBase:
        raw = self.make_env(self.num_envs, training=True)
        env = TransformedEnv(raw, *self.make_transforms(raw))
        for key, spec in env.specs.action.leaves().items():
            if key[1:] != ("action",) or not isinstance(spec, Categorical) or len(spec.shape) != 1:
                env.close()
                raise ValueError(
                    f"qmix needs one discrete action for each agent, but {key} of {self.env} is "
                    f"{spec}. Use mappo."
                )
        env.set_seed(self.rank_seed)
        return env

    def make_transforms(self, env: EnvBase) -> list[Transform]:
        return [RewardSum(), *agent_transforms(env, frame_stack=self.frame_stack)]

    def stored_keys(self, env: EnvBase) -> list[Any]:
        teams = [group for group in env.specs.done_groups if group.key]
        flags = [("next", *group.path(name)) for group in teams for name in ("done", "terminated")]
        shared = [key for key in super().stored_keys(env) if key != "action"]
        return [*shared, *env.action_keys, *flags, *(group.path("active") for group in teams)]


def defaults(env: Any, **changes: Any) -> Config:
    """The settings for `env`, with `changes`."""
    return Config.tuned(env, {}, **changes)


class Numbered(nn.Module):
    """Gives `net` each agent's number as a last input, so that shared weights can act apart."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, *inputs: Tensor) -> Tensor:
        agents = inputs[0].shape[:-1]
        return self.net(*inputs, torch.arange(agents[-1], device=inputs[0].device).expand(agents))


def _vectors(env: EnvBase, keys: list[Any]) -> dict[Any, Any]:
    """The specs of these observations for one agent, so that a group shares its statistics."""
    specs = observed(env)
    return {key: Unbounded(specs[key].shape[-1]) for key in keys}


def make_collector(config: Config) -> Collector:
    """The env, and for each group an untrained Q-network followed by ε-greedy exploration."""
    env = config.make_training_env()
    frames = max(1, round(config.eps_fraction * config.frames))
    specs: Any = env.specs.action
    chains = []
    for group, keys in agent_groups(env).items():
        key = group, "action"
        inputs = _vectors(env, keys) | {"number": Categorical(specs[key].shape[0])}
        net = Numbered(config.make_network(inputs, specs[key].n))
        actor = QValueActor(net, specs, in_keys=keys, action_key=key)
        explore = EGreedyModule(
            specs, eps_end=config.eps_end, annealing_num_steps=frames, action_key=key
        )
        chains.append(TensorDictSequential(actor, explore))
    return config.make_collector(env, TensorDictSequential(*chains))


def _loss(config: Config, env: EnvBase, actors: list[nn.Module]) -> nn.Module:
    groups, specs = agent_groups(env), observed(env)
    options: dict[str, Any] = {"gamma": config.gamma, "double_dqn": config.double_dqn}
    if config.mixer == "independent":
        losses = [DQNLoss(actor, **options) for actor in actors]
        return GroupLosses(dict(zip(groups, losses, strict=True)))
    if config.mixer == "vdn":
        return QMixLoss(actors, **options)
    keys = state_keys(env)
    agents = sum(spec.shape[0] for spec in env.specs.action.leaves().values())
    features = sum(specs[key].shape.numel() for key in keys)
    mixer: nn.Module = QMixer(features, agents, layer_norm=config.layer_norm)
    if config.normalize_observations:
        mixer = Standardized(_vectors(env, keys), mixer)
    return QMixLoss(actors, mixer, state_keys=keys, **options)


def train(config: Config, callback: Callback | None = None) -> dict[str, Any]:
    """Train, fill the run folder and return its summary."""
    with Run(config, callback=callback) as run, make_collector(config) as collector:
        config.check_learns()
        env = collector.env
        chains: Any = collector.policy
        buffer, keys = config.make_buffer(env), config.stored_keys(env)
        loss = _loss(config, env, [actor for actor, _ in chains])
        learner = config.make_learner(loss, target_updater=SoftUpdate(loss, tau=config.tau))
        scales = config.make_scales(collector, loss)

        for batch in run.batches(collector, learner, buffer=buffer, scales=scales):
            buffer.extend(team_reward(batch, env.reward_keys), keys)
            scales.follow(buffer, collector.frames)
            for _, explore in chains:
                explore.step(batch.numel() * world_size())
            config.schedule_lr(learner, run.remaining)
            config.schedule_beta(buffer, run.remaining)
            if (updates := config.updates_due(collector.frames) - learner.updates) > 0:
                run.log(learner.replay(buffer, updates, reward_scale=scales.reward_factor))
        if not config.save_buffer:
            run.drop("buffer")
        return run.finish()
