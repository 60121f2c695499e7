"""What the offline recipes share: settings, networks that standardise, and the loop."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from rlkit._workers.serve import seeded
from rlkit.collectors import InferencePolicy
from rlkit.data import load_dataset
from rlkit.envs import EnvBase, Transform, TransformedEnv
from rlkit.envs.description import DescribedEnv
from rlkit.modules import ConditionalVAE, ValueOperator
from rlkit.objectives import LossModule, SoftUpdate
from rlkit.recipes.common.networks import make_network
from rlkit.recipes.common.observations import (
    Standardize,
    Standardized,
    action_transforms,
    image_transforms,
    mask_transforms,
    observed,
    stack_transforms,
)
from rlkit.recipes.common.transitions import LoggedAction, Transitions
from rlkit.specs import Bounded, Categorical, Spec, Unbounded
from rlkit.training import Learner, Run, RunConfig

_STD_FLOOR = 1e-3  # Added to standard deviations without `rescale`, as in TD3+BC.
_SMALL: dict[str, Any] = {
    "updates": 5000, "hidden_sizes": (64, 64), "batch_size": 128, "lr": 3e-3, "anneal_lr": True,
}  # fmt: skip
_SMALL_CRITICS = _SMALL | {"tau": 0.05, "reward_scale": 0.1}


@dataclass(kw_only=True)
class OfflineConfig(RunConfig):
    """The settings of a recipe that learns from a dataset, with methods that build its parts."""

    action_kinds: ClassVar[tuple[str, ...]] = ("discrete", "continuous")
    """The actions that the algorithm can take."""
    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "Pendulum": _SMALL,
        "CartPole": _SMALL,
    }

    curve_points: int = 10
    dataset: str = ""
    """What `load_dataset` reads: a folder, a file or a Minari id. It is required."""
    updates: int = 1_000_000
    """Updates to train for."""
    batch_size: int = 256
    """Transitions in each update."""
    lr: float = 3e-4
    """Adam's learning rate."""
    anneal_lr: bool = False
    """Let the learning rates decay linearly to zero."""
    hidden_sizes: tuple[int, ...] = (256, 256)
    """The hidden layers of each network."""
    channels: tuple[int, ...] = (32, 64, 64)
    """The convolutions, one to three, that images pass through first."""
    normalize_observations: bool = True
    """Standardise observations, other than images, by the dataset's statistics."""
    clip_actions: bool = False
    """Clip stored actions to the env's bounds, instead of refusing those that lie outside."""

    @property
    def in_keys(self) -> list[Any]:
        """The keys of the observations that networks read."""
        return [key for key in observed(self._env) if key not in self._found_masks]

    @property
    def action_spec(self) -> Spec:
        """The spec of the action as networks see it. Numbers lie from -1 to 1."""
        return self._env.action_spec

    @cached_property
    def _env(self) -> TransformedEnv:
        """The env's specs behind the transforms that go with the policy. It cannot be stepped."""
        with seeded(None), self.make_env(1) as made:
            raw = DescribedEnv(made.specs, 1, "cpu")
        env = TransformedEnv(raw, *self.make_transforms(raw))
        spec, kind = env.action_spec, None
        if isinstance(spec, Categorical) and not spec.shape:
            kind = "discrete"
        elif isinstance(spec, Bounded) and spec.dtype.is_floating_point:
            kind = "continuous" if (spec.high - spec.low).isfinite().all() else None
        if kind not in self.action_kinds:
            raise ValueError(
                f"{self.algorithm} needs one {' or '.join(self.action_kinds)} action, but the "
                f"action of {self.env} is {raw.action_spec}."
                + (" Use bc, cql or iql." if kind else "")
            )
        return env

    @property
    def _found_masks(self) -> Collection[Any]:
        """The masks that are no part of the env's observation space, so a dataset may lack them."""
        foreign = self._env.base_env.specs.foreign
        return [("action_mask",)] if foreign and foreign.found_mask else []

    def make_transforms(self, env: EnvBase) -> list[Transform]:
        """What lies between the raw env, or its dataset, and the networks."""
        transforms: list[Transform] = []
        seen = observed(env)
        if self.rescale:
            unbounded = isinstance(env.action_spec, Unbounded)
            transforms += [LoggedAction()] if unbounded or action_transforms(env) else []
            transforms += mask_transforms(env) + (images := image_transforms(seen))
            seen |= {each.key: each.map_spec(seen[each.key]) for each in images}
        return transforms + stack_transforms(seen, self.frame_stack)

    def acting(self, policy: nn.Module) -> nn.Module:
        """`policy`, not a copy, behind the transforms: raw observations in, env actions out."""
        if not len(self._env.transform):
            return policy
        return InferencePolicy(policy, self._env, _live=True).to(self.device)

    def read_dataset(self, stored: TensorDictBase) -> Transitions:
        """A dataset, checked against the env. It settles the range of an unbounded action."""
        env = self._env
        return Transitions(
            stored, env, self.env, self.clip_actions, self._found_masks, self.frame_stack
        )

    def make_network(self, width: int, *more: Spec, **options: Any) -> nn.Module:
        """A network from the observations, and a tensor for each of `more`, to `width` numbers.

        `options` go to the `MLP`.
        """
        seen = {key: self._env.observation_spec[key] for key in self.in_keys}
        inputs = [*seen.values(), *more]
        net = make_network(inputs, width, self.hidden_sizes, channels=self.channels, **options)
        return Standardized(seen, net, rescale=self.rescale) if self.normalize_observations else net

    def make_optimizer(self, loss: LossModule) -> torch.optim.Adam:
        """Adam, on all that the loss trains."""
        return torch.optim.Adam(loss.parameters(), self.lr)


@dataclass(kw_only=True)
class OfflineValueConfig(OfflineConfig):
    """The settings of an offline recipe that has critics."""

    may_be_zero: ClassVar[tuple[str, ...]] = (*OfflineConfig.may_be_zero, "gamma")
    signed: ClassVar[tuple[str, ...]] = ("reward_shift",)
    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "Pendulum": _SMALL_CRITICS | {"updates": 6000, "gamma": 0.98, "layer_norm": True},
        "CartPole": _SMALL_CRITICS | {"updates": 20_000},
    }

    gamma: float = 0.99
    """The discount."""
    tau: float = 0.005
    """The share of the way that target networks move after an update."""
    actor_lr_scale: float = 1.0
    """The actor's learning rate as a multiple of lr."""
    layer_norm: bool = False
    """Normalise the critics' hidden layers, which bounds their values far from the data."""
    reward_shift: float = 0.0
    """Added to stored rewards before they are scaled. It changes a task that can terminate."""
    reward_scale: float | Literal["auto"] | None = "auto"
    """A factor on stored rewards. With auto their root mean square is 1, and with None the best
    and worst episodes are 1000 apart."""

    def share_of_updates(self, warmup: float) -> int:
        """The length of a first phase that takes this share of the run."""
        if warmup >= 1:
            raise ValueError(f"warmup is a share of the updates, below 1, but got {warmup}.")
        return int(warmup * self.updates)

    def make_critic(self) -> ValueOperator:
        """An estimate of Q that takes the action as an input."""
        net = self.make_network(1, self.action_spec, layer_norm=self.layer_norm)
        return ValueOperator(net, [*self.in_keys, "action"])

    def make_vae(self) -> ConditionalVAE:
        """A model of the stored actions, with two latents for each of their elements."""
        size = self.action_spec.shape.numel()
        encoder = self.make_network(4 * size, Unbounded((size,)))
        decoder = self.make_network(size, Unbounded((2 * size,)))
        return ConditionalVAE(encoder, decoder, self.action_spec, in_keys=self.in_keys)

    def make_optimizer(self, loss: LossModule) -> torch.optim.Adam:
        actor: list[Tensor] = []
        rest: list[Tensor] = []
        for name, parameter in loss.named_parameters():
            (actor if name.startswith(("actor.", "perturbation.")) else rest).append(parameter)
        groups: list[dict[str, Any]] = [{"params": rest}]
        groups.append({"params": actor, "lr": self.lr * self.actor_lr_scale})
        return torch.optim.Adam([group for group in groups if group["params"]], self.lr)


def learn_from_dataset(run: Run, loss: LossModule, policy: nn.Module) -> dict[str, Any]:
    """Minimise `loss` on the run's dataset, and return the run's summary.

    The run's settings are an `OfflineConfig`, and an `OfflineValueConfig` if the loss has targets.
    `policy` is what acts: `config.acting(policy)` is evaluated and saved. Networks from
    `config.make_network` get the dataset's statistics here.
    """
    config = run.config
    needed = OfflineValueConfig if loss.target_pairs() else OfflineConfig
    if not isinstance(config, needed):
        raise TypeError(f"The run needs an {needed.__name__}, but has a {type(config).__name__}.")
    if not config.dataset:
        raise ValueError(f"{config.algorithm} learns from a dataset. Name one with --dataset PATH.")
    data = config.read_dataset(load_dataset(config.dataset))
    parts, returns = nn.ModuleList([loss, policy]), data.returns()
    for actor in (
        part for part in policy.modules() if getattr(part, "action_keys", None) == [("action",)]
    ):
        if isinstance(actor.spec, Spec) and actor.spec != config.action_spec:
            raise ValueError(
                f"The policy's action is {actor.spec}, but it learns from {config.action_spec}. "
                "Build it with config.action_spec."
            )
    scalers = [module for module in parts.modules() if isinstance(module, Standardize)]
    moments = {key: data.moments(key) for key in {scaler.key for scaler in scalers}}
    for scaler in scalers:
        mean, std = moments[scaler.key]
        scaler.fit(mean, std if config.rescale else std + _STD_FLOOR)

    parts.to(config.device)
    updater, shift, scale = None, 0.0, 1.0
    if isinstance(config, OfflineValueConfig):
        shift, spread = config.reward_shift, float(returns.max() - returns.min())
        if config.reward_scale == "auto" or (
            config.reward_scale is None and config.rescale and not spread
        ):
            mean, std = data.moments(("next", "reward"))
            scale = 1 / (float(std.hypot(mean + shift)) or 1.0)
        else:
            scale = config.reward_scale or (1000 / spread if spread else 1.0)
        updater = SoftUpdate(loss, tau=config.tau) if loss.target_pairs() else None
    adam = config.make_optimizer(loss)
    rates = [group["lr"] for group in adam.param_groups]
    learner = Learner(loss, adam, target_updater=updater, compile=config.compile)

    batches = data.batches(config.batch_size, config.device, shift, scale)
    run.note_longest(data.longest())
    for _ in run.updates(config.updates, learner, config.acting(policy)):
        if config.anneal_lr:
            for group, rate in zip(adam.param_groups, rates, strict=True):
                group["lr"] = rate * run.remaining
        run.log(learner.step(next(batches)))
    return run.finish(dataset_frames=len(data), dataset_return=returns.mean().item())
