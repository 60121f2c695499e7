"""The settings that the single-agent online recipes share, and the parts that they describe."""

import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Literal, Self

import torch
from torch import nn

from rlkit._extras import installed, require
from rlkit.collectors import Collector
from rlkit.envs import EnvBase, RewardClipping, RewardSum, Transform, TransformedEnv, env_name
from rlkit.recipes.common.networks import make_network
from rlkit.recipes.common.observations import (
    Observe,
    action_transforms,
    image_transforms,
    mask_transforms,
    observed,
    stack_transforms,
)
from rlkit.specs import Spec
from rlkit.training import DataParallelLearner, Learner, RunConfig, world_size
from rlkit.training.runs.values import conform

_ATARI: dict[str, Any] = {
    "frames": 10_000_000, "num_envs": 8, "hidden_sizes": (512,), "activation": "relu",
    "clip_rewards": True, "episodic_life": True,
}  # fmt: skip


@dataclass(kw_only=True)
class OnlineConfig(RunConfig):
    """The settings of a recipe that learns by acting, with methods that build its parts."""

    frames: int = 1_000_000
    """Env steps to train for, rounded up to whole batches."""
    num_envs: int = 1
    """Envs that are stepped together."""
    steps: int = 1
    """Steps that each env takes between rounds of updates."""
    gamma: float = 0.99
    """The discount."""
    lr: float = 3e-4
    """Adam's learning rate."""
    anneal_lr: bool = False
    """Let the learning rate decay linearly to zero."""
    adam_eps: float = 1e-8
    """Adam's ε."""
    max_grad_norm: float | None = None
    """The limit of the gradient's norm."""
    hidden_sizes: tuple[int, ...] = (256, 256)
    """The hidden layers of each network."""
    activation: Literal["tanh", "relu"] = "relu"
    """Their activation."""
    channels: tuple[int, ...] = (32, 64, 64)
    """The convolutions, one to three, that images pass through first."""
    standardize_images: bool = False
    """Give each image a mean of 0 and a variance of 1 before them."""
    observe: tuple[int, ...] = ()
    """Show the policy only these elements of the observation. By default it sees all."""
    clip_rewards: bool = False
    """Learn from rewards clipped to [-1, 1]. Reported returns are not clipped."""
    episodic_life: bool = False
    """In Atari games, end a training episode with each life. Evaluation plays whole games."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_positive("frames", "num_envs", "steps", "lr", "adam_eps")
        self.check_positive("hidden_sizes", "channels")
        self.check_positive("observe", or_zero=True)
        if not self.hidden_sizes:
            raise ValueError("hidden_sizes is empty. List the width of at least one layer.")

    def check_needs(self, flag: str, *names: str) -> None:
        """Raise if one of these settings has been changed, although `flag` is off."""
        for name in () if getattr(self, flag) else names:
            if getattr(self, name) != getattr(type(self), name):
                raise ValueError(
                    f"{name}={getattr(self, name)} would have no effect without {flag}. Set that "
                    f"too, or leave {name} out."
                )

    @classmethod
    def tuned(cls, env: Any, table: Mapping[str, Mapping[str, Any]], /, **changes: Any) -> Self:
        """The settings that `table` has under the env's name, or under "Atari", with `changes`."""
        if _is_atari(env_name(env)):
            name = env.rpartition("-v")[0]
            table = {name: {**_ATARI, **table.get("Atari", {}), **table.get(name, {})}}
        return super().tuned(env, table, **changes)

    @classmethod
    def presets_for(cls, env: str, changes: Mapping[str, Any]) -> dict[str, Any]:
        named = super().presets_for(env, changes)
        if _is_atari(env):  # Its settings are for any length.
            return named
        frames = conform("frames", {**named, **changes}.get("frames", cls.frames), int)
        heirs = takewhile(lambda kind: "defaults_at" not in vars(kind), cls.__mro__)
        declared = {name for kind in heirs for name in inspect.get_annotations(kind)}
        found = cls.defaults_at(max(frames, 1))
        return {name: value for name, value in found.items() if name not in declared} | named

    @classmethod
    def defaults_at(cls, frames: int) -> dict[str, Any]:
        """The defaults for a run of this length. They yield to those that a subclass declares."""
        return {}

    @staticmethod
    def lr_at(frames: float, highest: float) -> float:
        """A rate that falls with the root of a run's length, to the customary 3e-4 at 1M frames."""
        return min(highest, max(3e-4, float(f"{math.sqrt(0.1 / frames):.0e}")))

    def make_env(self, num_envs: int, *, training: bool = False, **options: Any) -> EnvBase:
        if training and self.episodic_life:
            if not _is_atari(self.env):
                raise ValueError(
                    f"episodic_life needs one of EnvPool's Atari games, such as Pong-v5, but the "
                    f"env is {self.env}. Turn it off."
                )
            options["episodic_life"] = True
        return super().make_env(num_envs, training=training, **options)

    def make_training_env(self) -> EnvBase:
        """The seeded env, with its transforms."""
        raw = self.make_env(self.num_envs, training=True)
        if ("reward",) not in raw.specs.reward.leaves():
            raw.close()
            raise ValueError(
                f"{self.algorithm} trains one agent, but {self.env} rewards groups of them. "
                "Use mappo."
            )
        env = TransformedEnv(raw, *self.make_transforms(raw))
        env.set_seed(self.rank_seed)
        return env

    def make_transforms(self, env: EnvBase) -> list[Transform]:
        """The transforms for a raw env. `RewardSum` comes first, to report true returns."""
        transforms, seen = [RewardSum(), *mask_transforms(env)], observed(env)
        if self.observe:
            transforms.append(Observe(self.observe))
        if self.clip_rewards:
            transforms.append(RewardClipping(-1, 1))
        if self.rescale:
            transforms += action_transforms(env) + (images := image_transforms(seen))
            seen |= {each.key: each.map_spec(seen[each.key]) for each in images}
        return transforms + stack_transforms(seen, self.frame_stack)

    def make_network(self, inputs: Mapping[Any, Spec], width: int, **options: Any) -> nn.Module:
        """A network from the entries in `inputs` to `width` numbers."""
        activation = nn.Tanh if self.activation == "tanh" else nn.ReLU
        options = {"hidden_sizes": self.hidden_sizes, "activation": activation, **options}
        options |= {"channels": self.channels, "standardize_images": self.standardize_images}
        return make_network(list(inputs.values()), width, **options)

    def make_collector(self, env: EnvBase, policy: nn.Module, **options: Any) -> Collector:
        """A collector that gathers `steps` steps of every env at a time."""
        return Collector(
            env,
            policy.to(self.device),
            frames_per_batch=self.num_envs * self.steps,
            total_frames=math.ceil(self.frames / world_size()),
            compile=self.compile,
            **options,
        )

    def make_optimizer(self, loss: nn.Module) -> torch.optim.Optimizer:
        """Adam, on all that the loss trains."""
        return torch.optim.Adam(loss.parameters(), self.lr, eps=self.adam_eps)

    def make_learner(self, loss: nn.Module, **options: Any) -> Learner:
        """A learner that minimises `loss` with that optimiser, together with any other ranks."""
        adam = self.make_optimizer(loss.to(self.device))
        options = {"max_grad_norm": self.max_grad_norm, "compile": self.compile, **options}
        return (DataParallelLearner if world_size() > 1 else Learner)(loss, adam, **options)

    @property
    def settled_at(self) -> int | None:
        """The frames after which the statistics of a Q-network's observations must stay.

        Where the rate falls to zero, the weights cannot follow a later change, and even a slight
        one turns a choice between nearly equal values.
        """
        return math.ceil(0.8 * self.frames) if self.anneal_lr else None

    def schedule_lr(self, learner: Learner, remaining: float) -> None:
        """Set the learning rates for the moment when that share of the run remains."""
        if self.anneal_lr:
            learner.scale_lr(remaining)


def _is_atari(env: str) -> bool:
    import gymnasium

    if not env.endswith("-v5") or env in gymnasium.registry or not installed("envpool"):
        return False
    envpool: Any = require("envpool", "Atari", "envpool")
    return env in envpool.list_all_envs() and "Atari" in type(envpool.make_spec(env)).__name__
