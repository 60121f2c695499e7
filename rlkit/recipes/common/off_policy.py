"""What the off-policy recipes share: settings, and builders for a replay loop."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any, ClassVar, Literal

import torch
from torch import nn

from rlkit._keys import ASIDE, Key, to_path
from rlkit._tensordicts import flatten
from rlkit.collectors import Collector
from rlkit.data import (
    LazyTensorStorage,
    MixedReplayBuffer,
    PrioritizedSampler,
    RandomSampler,
    ReplayBuffer,
    Sampler,
    SliceSampler,
)
from rlkit.data.buffers import memory
from rlkit.envs import EnvBase
from rlkit.modules import ValueOperator
from rlkit.objectives import SoftUpdate
from rlkit.objectives.targets import target_groups
from rlkit.recipes.common.hindsight import check_goals, hindsight_sampler
from rlkit.recipes.common.networks import PartlySquashed, is_image, is_partly_bounded, policy_width
from rlkit.recipes.common.observations import Standardized, is_quantity, observed
from rlkit.recipes.common.online import OnlineConfig
from rlkit.recipes.common.prior_data import prior_options
from rlkit.recipes.common.replay_scales import ReplayScales
from rlkit.specs import Bounded, Categorical, Spec, Unbounded
from rlkit.training import Run, world_size


@dataclass(kw_only=True)
class OffPolicyConfig(OnlineConfig):
    """The settings of a recipe that learns from a replay buffer of raw observations and rewards."""

    action_kinds: ClassVar[tuple[str, ...]] = ("discrete", "continuous")
    """The actions that the algorithm can take."""
    presets: ClassVar[dict[str, dict[str, Any]]] = {"Pendulum-v1": {"frames": 20_000}}

    init_random_frames: int = 10_000
    """Frames of random actions, gathered before the first update."""
    updates_per_frame: float = 1.0
    """Updates for each frame after those."""
    batch_size: int = 256
    """Transitions in each update."""
    buffer_size: int = 1_000_000
    """How many transitions are kept."""
    n_step: int = 1
    """Rewards in a target before it bootstraps."""
    prioritized: bool = False
    """Replay transitions by their TD error, with β rising from 0.4 to 1."""
    tau: float = 0.005
    """The share of the way that target networks move after an update."""
    save_buffer: bool = True
    """Keep the replay buffer in the checkpoint of the finished run, so that it can be extended."""
    normalize_observations: bool = True
    """Standardise observations, other than images, inside the networks."""
    normalize_rewards: bool = True
    """Learn from rewards that are divided by their root mean square so far."""
    network: Literal["mlp", "droq", "simba"] = "mlp"
    """Plain layers, critics with dropout and layer norm, or a residual block for each size."""
    critic_sizes: tuple[int, ...] = ()
    """The hidden layers of each critic, if they differ from hidden_sizes."""
    layer_norm: bool = False
    """Normalise the hidden layers of Q-networks. It is always on with droq or prior data."""
    droq_dropout: float = 0.01
    """The rate of droq's dropout."""
    weight_decay: float = 0.0
    """AdamW's decay of the networks' weights."""
    prior_data: str | None = None
    """A dataset of this task, which gives half of every batch."""
    episode_end: Literal[None, "terminated", "truncated"] = None
    """Why the episodes of that dataset end, if its flags do not say."""
    clip_actions: bool = False
    """Clip its actions to the env's bounds, instead of refusing those that lie outside."""
    action_scale: Literal[None, "env", "unit"] = None
    """Whether its actions are in the env's units, or -1 and 1 stand for the bounds."""
    her: bool = False
    """Replay steps in hindsight, with goals that their episodes went on to achieve."""
    her_share: float = 0.8
    """The share of each batch that gets such a goal."""
    goal_distance: float | None = None
    """For an env without compute_reward: how near a goal its reward is 0, and not -1."""

    @property
    def support(self) -> tuple[float | None, float | None] | None:
        """The ends of C51's support in the env's units, if the settings give them."""
        return None

    @property
    def priority(self) -> dict[str, Any]:
        """The keywords that give a sampler priorities, if the run has them."""
        return {"alpha": 0.6} if self.prioritized else {}

    @property
    def _normalizes_values(self) -> bool:
        # Without layer norm, values diverge at states that only the prior data visits.
        return self.layer_norm or self.network == "droq" or self.prior_data is not None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_positive("updates_per_frame", "batch_size", "buffer_size", "n_step")
        self.check_positive("critic_sizes", "droq_dropout")
        self.check_positive("init_random_frames", "weight_decay", or_zero=True)
        self._check_networks()
        self._check_prior_data()
        self._check_hindsight()

    @classmethod
    def defaults_at(cls, frames: int) -> dict[str, Any]:
        """With few updates, small networks learn as much, and their targets must follow faster."""
        updates = frames * cls.updates_per_frame
        is_brief, is_long = updates <= 30_000, updates >= 500_000
        width = 256 if is_long else 64 if is_brief else 128
        return {
            "init_random_frames": min(max(frames // 20, 500), 10_000),
            "steps": 8,
            "hidden_sizes": (width, width),
            "batch_size": 256 if is_long else 128,
            "lr": cls.lr_at(updates, 3e-3),
            "anneal_lr": is_brief,
            "tau": 0.02 if is_brief else 0.005,
        }

    @classmethod
    def presets_for(cls, env: str, changes: Mapping[str, Any]) -> dict[str, Any]:
        presets = super().presets_for(env, changes)
        if changes.get("her"):  # Relabelled steps are rewarded at once, and their goals are near.
            presets |= {"n_step": 1, "init_random_frames": 1000, "gamma": 0.95}
            presets["lr"] = max(presets.get("lr", cls.lr), 1e-3)
        return presets

    def _check_hindsight(self) -> None:
        self.check_needs("her", "her_share", "goal_distance")
        self.check_positive("her_share", "goal_distance", or_zero=True)
        for name in ("n_step", "frame_stack") if self.her else ():
            if getattr(self, name) > 1:
                raise ValueError(
                    f"her gives single steps another goal, but {name}={getattr(self, name)} joins "
                    f"steps that had the old one. Set {name} to 1."
                )

    def _check_networks(self) -> None:
        if "continuous" not in self.action_kinds and (self.network == "droq" or self.critic_sizes):
            raise ValueError(
                f"network droq and critic_sizes are for critics, but the one network of "
                f"{self.algorithm} also acts. Use layer_norm and hidden_sizes, or sac."
            )
        if self.droq_dropout != OffPolicyConfig.droq_dropout and self.network != "droq":
            raise ValueError(
                f"droq_dropout={self.droq_dropout} would have no effect on network {self.network}. "
                "Set network to droq."
            )

    def _check_prior_data(self) -> None:
        if self.prior_data is None:
            if self.episode_end or self.clip_actions or self.action_scale:
                raise ValueError(
                    "episode_end, clip_actions and action_scale describe prior_data. Name that too."
                )
            return
        if self.batch_size % 2:
            raise ValueError(
                f"Half of each batch is prior data, so batch_size must be even, not "
                f"{self.batch_size}."
            )
        if self.episodic_life:
            raise ValueError(
                "With episodic_life a lost life is a termination, which it is not in prior_data, "
                "so the halves of a batch would disagree. Turn episodic_life off."
            )

    def check_learns(self) -> None:
        """Raise if the run would end before its first update."""
        if self.init_random_frames >= self.frames:
            raise ValueError(
                f"Nothing would be learned: updates start after {self.init_random_frames} frames, "
                f"but frames={self.frames}. Raise frames or lower init_random_frames."
            )
        batch = self.num_envs * self.steps
        if self.updates_due(math.ceil(self.frames / world_size() / batch) * batch) < 1:
            raise ValueError(
                f"Nothing would be learned: updates_per_frame={self.updates_per_frame} gives no "
                f"update within frames={self.frames}. Raise either."
            )

    def check_longer(self) -> None:
        if not self.save_buffer:
            raise ValueError(
                "This run was started with save_buffer off, so its replay buffer ends with it "
                "and frames cannot be raised. Start a longer run in another folder."
            )

    def make_training_env(self) -> EnvBase:
        env: Any = super().make_training_env()
        spec, kind = env.action_spec, None
        if isinstance(spec, Categorical) and not spec.shape:
            kind = "discrete"
        elif isinstance(spec, Bounded | Unbounded) and spec.dtype.is_floating_point:
            kind = "continuous"
        if kind not in self.action_kinds:
            env.close()
            others = {"discrete": "dqn, sac or ppo", "continuous": "sac, td3 or ppo"}
            raise ValueError(
                f"{self.algorithm} needs one {' or '.join(self.action_kinds)} action, but the "
                f"action of {self.env} is {env.base_env.action_spec}. "
                f"Use {others.get(kind or '', 'ppo or mappo')}."
            )
        return env

    def network_inputs(self, env: EnvBase) -> dict[Any, Spec]:
        """The keys and specs that the actor and the critics read, apart from the action."""
        return observed(env)

    def make_network(self, inputs: Mapping[Any, Spec], width: int, **options: Any) -> nn.Module:
        """As in `OnlineConfig`. `make_scales` gives it the observations' statistics."""
        normalize = options.pop("layer_norm", self._normalizes_values)
        if self.network == "simba":  # Its blocks have their own layer norms.
            options["residual"] = True
        elif normalize:
            options["layer_norm"] = True
        net = super().make_network(inputs, width, **options)
        unobserved = "action", ASIDE
        seen = dict(takewhile(lambda item: to_path(item[0])[0] not in unobserved, inputs.items()))
        wanted = any(is_quantity(to_path(key), spec) for key, spec in seen.items())
        return Standardized(seen, net) if self.normalize_observations and wanted else net

    def make_action_network(self, env: EnvBase, *, log_std: bool, **options: Any) -> nn.Module:
        """From the observations to the action's parameters. `options` go to `make_network`."""
        spec = env.action_spec
        if self._normalizes_values:
            options = {"layer_norm": False, **options}
        width = policy_width(spec, log_std=log_std)
        net = self.make_network(self.network_inputs(env), width, **options)
        return PartlySquashed(net, spec) if self.rescale and is_partly_bounded(spec) else net

    def make_collector(self, env: EnvBase, policy: nn.Module, **options: Any) -> Collector:
        share = math.ceil(self.init_random_frames / world_size())
        return super().make_collector(env, policy, init_random_frames=share, **options)

    def make_critic(self, env: EnvBase, *, atoms: int = 1, **options: Any) -> ValueOperator:
        """Q of a continuous action, or of every discrete one, as `atoms` numbers each.

        `options` go to `make_network`.
        """
        inputs, spec = self.network_inputs(env), env.action_spec
        if self.critic_sizes:
            options = {"hidden_sizes": self.critic_sizes, **options}
        if self.network == "droq":
            options = {"mc_dropout": self.droq_dropout, **options}
        if isinstance(spec, Categorical):
            net = self.make_network(inputs, spec.n * atoms, **options)
            return ValueOperator(net, in_keys=list(inputs), out_keys=["action_value"])
        inputs |= env.specs.action.leaves()
        return ValueOperator(self.make_network(inputs, atoms, **options), in_keys=list(inputs))

    def make_optimizer(self, loss: nn.Module) -> torch.optim.Optimizer:
        """Adam, or with `weight_decay` AdamW. Decay would pull a temperature towards 1."""
        if not self.weight_decay:
            return super().make_optimizer(loss)
        groups: list[dict[str, Any]] = [
            {"params": [p for p in loss.parameters() if p.ndim]},
            {"params": [p for p in loss.parameters() if not p.ndim], "weight_decay": 0.0},
        ]
        groups = [group for group in groups if group["params"]]
        return torch.optim.AdamW(groups, self.lr, eps=self.adam_eps, weight_decay=self.weight_decay)

    def make_sampler(self, env: EnvBase) -> Sampler:
        """What chooses the rows of each batch and, with `her`, their goals."""
        if not self.her:
            return PrioritizedSampler() if self.prioritized else RandomSampler()
        check_goals(self, env)
        return hindsight_sampler(self, self.goal_distance, share=self.her_share, **self.priority)

    def make_buffer(self, env: EnvBase) -> ReplayBuffer:
        """A buffer that gives n-step samples, and keeps each frame of an image once.

        It lies on the run's device if it fits there. Any `prior_data` is half of each sample.
        """
        kind: Any = ReplayBuffer
        batch_size = self.batch_size
        if self.prior_data is not None:
            kind = partial(MixedReplayBuffer, **prior_options(self, env))
            batch_size //= 2
        needed = self.frames + self.num_envs * self.steps  # Unless the run is extended.
        sampler = self.make_sampler(env)
        n_step = 1 if isinstance(sampler, SliceSampler) else self.n_step  # A memory sums its own.
        size = self.buffer_size if self.save_buffer else min(self.buffer_size, needed)
        images = [key for key, spec in observed(env).items() if is_image(spec)]
        # An image is kept once, and the other half of the device is left to the networks.
        kept = {*map(to_path, self.stored_keys(env))} - {("next", *key) for key in images}
        step = flatten(env.fake_tensordict())
        row = sum(step[key].nbytes for key in kept & step.keys()) // env.batch_size.numel()
        fits = 2 * size * row <= memory.free_on(torch.device(self.device))
        return kind(
            LazyTensorStorage(size, device=self.device if fits else "cpu"),
            sampler,
            batch_size,
            n_step=n_step,
            gamma=self.gamma if n_step > 1 else None,
            store_once=images,
            device=self.device,
        )

    def stored_keys(self, env: EnvBase) -> list[Key]:
        """What the buffer keeps of each transition: all that the losses read."""
        outcome = [*observed(env), ("reward",), ("done",), ("terminated",)]
        return [*observed(env), "action", "is_init", *(("next", *key) for key in outcome)]

    def make_scales(self, collector: Collector, loss: nn.Module) -> ReplayScales:
        """What gives the networks the statistics of the data so far, and rewards their factor."""
        parts = [part for part in (collector.policy, loss) if isinstance(part, nn.Module)]
        envs = collector.env.batch_size.numel()
        until = self.settled_at and math.ceil(self.settled_at / world_size())
        return ReplayScales(parts, envs, self.gamma, self.normalize_rewards, self.support, until)

    def schedule_beta(self, buffer: ReplayBuffer, remaining: float) -> None:
        """Set a prioritized buffer's β for the moment when that share of the run remains."""
        sampler: Any = buffer.sampler
        if sampler.uses_priorities and hasattr(sampler, "beta"):
            sampler.beta = 1 - 0.6 * remaining

    def updates_due(self, frames: int) -> int:
        """How many updates should have been made once this rank has collected so many frames."""
        return int((frames - self.init_random_frames / world_size()) * self.updates_per_frame)


@dataclass(kw_only=True)
class SoftActorConfig(OffPolicyConfig):
    """The settings of an off-policy recipe whose actor is rewarded for its entropy."""

    alpha_init: float = 0.2
    """The first temperature. A fixed one may be 0."""
    fixed_alpha: bool = False
    """Keep the temperature as it is, and ignore the entropy target."""
    target_entropy: float | None = None
    """By default -1 for each continuous dimension, or a falling share of a choice's largest."""

    @property
    def loss_options(self) -> dict[str, Any]:
        """The keywords that every soft loss takes."""
        return {
            "gamma": self.gamma,
            "alpha_init": self.alpha_init,
            "fixed_alpha": self.fixed_alpha,
            "target_entropy": "auto" if self.target_entropy is None else self.target_entropy,
        }


def learn_from_replay(
    run: Run,
    collector: Collector,
    loss: Any,
    *,
    target_updater: Any = None,
    exploration: Any = None,
) -> dict[str, Any]:
    """The loop of the off-policy recipes, for a script that changes only the loss or the networks.

    It returns the run's summary. The run's settings are an `OffPolicyConfig`. Any targets follow by
    its `tau`, unless there is a `target_updater`. `exploration` is a module to anneal.
    """
    config = run.config
    if not isinstance(config, OffPolicyConfig):
        raise TypeError(f"The run needs an OffPolicyConfig, but has a {type(config).__name__}.")
    config.check_learns()
    buffer = config.make_buffer(collector.env)
    keys = config.stored_keys(collector.env)
    if target_updater is None and target_groups(loss):
        target_updater = SoftUpdate(loss, tau=config.tau)
    learner = config.make_learner(loss, target_updater=target_updater)
    scales = config.make_scales(collector, loss)

    for batch in run.batches(collector, learner, buffer=buffer, scales=scales):
        buffer.extend(batch, keys)
        scales.follow(buffer, collector.frames)
        if exploration is not None:
            exploration.step(batch.numel() * world_size())
        config.schedule_lr(learner, run.remaining)
        config.schedule_beta(buffer, run.remaining)
        if (updates := config.updates_due(collector.frames) - learner.updates) > 0:
            run.log(learner.replay(buffer, updates, reward_scale=scales.reward_factor))
    if not config.save_buffer:
        run.drop("buffer")
    return run.finish()
