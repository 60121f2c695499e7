"""What DQN, DDPG, TD3, SAC and REDQ share: settings, and the loop around a replay buffer."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, ClassVar

from torch import nn

from rlkit._keys import to_path
from rlkit._tensordicts import selected
from rlkit.collectors import Collector
from rlkit.data import LazyTensorStorage, PrioritizedSampler, ReplayBuffer
from rlkit.envs import EnvBase
from rlkit.modules import ValueOperator
from rlkit.objectives import SoftUpdate
from rlkit.recipes.common.networks import PartlySquashed, is_image, is_partly_bounded, policy_width
from rlkit.recipes.common.observations import Standardized, is_quantity, observed
from rlkit.recipes.common.online import OnlineConfig
from rlkit.recipes.common.replay_scales import ReplayScales
from rlkit.specs import Bounded, Categorical, Spec, Unbounded
from rlkit.training import Run, world_size


@dataclass(kw_only=True)
class OffPolicyConfig(OnlineConfig):
    """The settings of a recipe that learns from a replay buffer of raw observations and rewards."""

    may_be_zero: ClassVar[tuple[str, ...]] = (*OnlineConfig.may_be_zero, "init_random_frames")
    action_kinds: ClassVar[tuple[str, ...]] = ("discrete", "continuous")
    """The actions that the algorithm can take."""
    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "Pendulum": {
            "frames": 20_000, "init_random_frames": 1000, "num_envs": 4, "steps": 4, "gamma": 0.98,
            "hidden_sizes": (64, 64), "batch_size": 128, "lr": 3e-3, "anneal_lr": True, "n_step": 3,
            "updates_per_frame": 0.5, "tau": 0.02,
        },
    }  # fmt: skip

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

    @property
    def support(self) -> tuple[float | None, float | None] | None:
        """The ends of C51's support in the env's units, if the settings give them."""
        return None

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

    def make_network(self, inputs: Mapping[Any, Spec], width: int, **options: Any) -> nn.Module:
        """As in `OnlineConfig`. `learn_from_replay` gives it the observations' statistics."""
        net = super().make_network(inputs, width, **options)
        seen = dict(takewhile(lambda item: to_path(item[0])[0] != "action", inputs.items()))
        wanted = any(is_quantity(to_path(key), spec) for key, spec in seen.items())
        return Standardized(seen, net) if self.normalize_observations and wanted else net

    def make_action_network(self, env: EnvBase, *, log_std: bool) -> nn.Module:
        """A network from the observations to the parameters of the action."""
        spec = env.action_spec
        net = self.make_network(observed(env), policy_width(spec, log_std=log_std))
        return PartlySquashed(net, spec) if self.rescale and is_partly_bounded(spec) else net

    def make_collector(self, env: EnvBase, policy: nn.Module, **options: Any) -> Collector:
        share = math.ceil(self.init_random_frames / world_size())
        return super().make_collector(env, policy, init_random_frames=share, **options)

    def make_critic(self, env: EnvBase, **options: Any) -> ValueOperator:
        """Q of a continuous action, or of every discrete one. `options` go to `make_network`."""
        inputs, spec = observed(env), env.action_spec
        if isinstance(spec, Categorical):
            net = self.make_network(inputs, spec.n, **options)
            return ValueOperator(net, in_keys=list(inputs), out_keys=["action_value"])
        inputs |= env.specs.action.leaves()
        return ValueOperator(self.make_network(inputs, 1, **options), in_keys=list(inputs))

    def make_buffer(self, env: EnvBase) -> ReplayBuffer:
        """A buffer that gives n-step samples, and keeps each frame of an image once."""
        needed = self.frames + self.num_envs * self.steps  # Unless the run is extended.
        return ReplayBuffer(
            LazyTensorStorage(
                self.buffer_size if self.save_buffer else min(self.buffer_size, needed)
            ),
            PrioritizedSampler() if self.prioritized else None,
            self.batch_size,
            n_step=self.n_step,
            gamma=self.gamma if self.n_step > 1 else None,
            store_once=[key for key, spec in observed(env).items() if is_image(spec)],
            device=self.device,
        )


def learn_from_replay(
    run: Run,
    collector: Collector,
    loss: Any,
    *,
    target_updater: Any = None,
    exploration: Any = None,
) -> dict[str, Any]:
    """Collect, store and update until the frames are spent, and return the run's summary.

    The run's settings are an `OffPolicyConfig`. Targets follow by its `tau`, unless there is a
    `target_updater`. `exploration` is a module to anneal.
    """
    config, env = run.config, collector.env
    if not isinstance(config, OffPolicyConfig):
        raise TypeError(f"The run needs an OffPolicyConfig, but has a {type(config).__name__}.")
    if config.init_random_frames >= config.frames:
        collector.close()
        raise ValueError(
            f"Nothing would be learned: updates start after {config.init_random_frames} frames, "
            f"but frames={config.frames}. Raise frames or lower init_random_frames."
        )
    ranks = world_size()
    idle = config.init_random_frames / ranks
    batches = math.ceil(config.frames / ranks / collector.frames_per_batch)
    if (batches * collector.frames_per_batch - idle) * config.updates_per_frame < 1:
        collector.close()
        raise ValueError(
            f"Nothing would be learned: updates_per_frame={config.updates_per_frame} gives no "
            f"update within frames={config.frames}. Raise either."
        )
    updater = target_updater or SoftUpdate(loss.to(config.device), tau=config.tau)
    learner = config.make_learner(loss, target_updater=updater)
    outcome = [*observed(env), ("reward",), ("done",), ("terminated",)]
    stored = [*observed(env), ("action",), ("is_init",), *[("next", *key) for key in outcome]]

    parts = [part for part in (collector.policy, loss) if isinstance(part, nn.Module)]
    scales = ReplayScales(
        parts, env.batch_size.numel(), config.gamma, config.normalize_rewards, config.support
    )
    others = {"scales": scales} if scales.is_needed() else {}

    with config.make_buffer(env) as buffer:
        for batch in run.batches(collector, learner, buffer=buffer, **others):
            slots = buffer.extend(selected(batch, stored))
            if others:
                scales.follow(buffer, slots, collector.frames)
            if exploration is not None:
                exploration.step(batch.numel() * ranks)
            if isinstance(buffer.sampler, PrioritizedSampler):
                buffer.sampler.beta = 1 - 0.6 * run.remaining
            config.schedule_lr(learner, run.remaining)
            due = int((collector.frames - idle) * config.updates_per_frame)
            if (updates := due - learner.updates) > 0:
                run.log(learner.replay(buffer, updates, reward_scale=scales.reward_factor))
        if not config.save_buffer:
            run.drop("buffer")
        return run.finish()
