"""What the offline recipes share: settings, and builders for a loop over a dataset."""

import json
import math
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from rlkit._seeding import seeded
from rlkit._tensordicts import flatten
from rlkit.collectors import InferencePolicy
from rlkit.data import dataset_info, episode_returns, load_dataset
from rlkit.data.datasets.info import fingerprint
from rlkit.envs import DescribedEnv, EnvBase, NormalizeAction, Transform, TransformedEnv
from rlkit.modules import ConditionalVAE, ValueOperator
from rlkit.objectives import LossModule, SoftUpdate
from rlkit.recipes.common.dataset_specs import specs_of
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
from rlkit.recipes.common.transitions import Transitions
from rlkit.specs import Bounded, Categorical, Spec, Unbounded
from rlkit.training import Learner, Run, RunConfig
from rlkit.training.estimation.estimate import estimate_return
from rlkit.training.estimation.steps import ACTION, observation_keys

_STD_FLOOR = 1e-3  # Added to standard deviations without `rescale`, as in TD3+BC.
_SIZES: dict[str, dict[str, Any]] = {
    "small": {"hidden_sizes": (64, 64), "batch_size": 128, "lr": 3e-3, "updates": 10_000},
    "medium": {"hidden_sizes": (128, 128), "batch_size": 128, "lr": 1e-3, "updates": 20_000},
    "wide": {"updates": 100_000},
    "large": {},
}
_VALUE_SPREAD = 10.0  # Small networks fit values slowly that are further apart than this.


@dataclass(kw_only=True)
class OfflineConfig(RunConfig):
    """The settings of a recipe that learns from a dataset, with methods that build its parts."""

    action_kinds: ClassVar[tuple[str, ...]] = ("discrete", "continuous")
    """The actions that the algorithm can take."""
    # A run from before `episode_end` may need it to read its file again.
    may_change: ClassVar[tuple[str, ...]] = (
        *RunConfig.may_change,
        "episode_end",
        "estimate_updates",
    )
    size_presets: ClassVar[dict[str, dict[str, Any]]] = {}
    """The algorithm's own settings for each size of data that `presets_by_size` knows."""

    curve_points: int = 10
    dataset: str = ""
    """What `load_dataset` reads: a folder, a file or a Minari id. It is required."""
    episode_end: Literal[None, "terminated", "truncated"] = None
    """Why the episodes of a file end, if its flags do not say."""
    action_low: tuple[float, ...] = ()
    """With no env, the least action: one number, or one for each element. By default the data's."""
    action_high: tuple[float, ...] = ()
    """Likewise, the greatest."""
    action_scale: Literal[None, "env", "unit"] = field(default=None, metadata={"before": "env"})
    """Whether stored actions are in the env's units, or -1 and 1 stand for its bounds."""
    gamma: float = 0.99
    """The discount."""
    estimate_updates: int | None = None
    """With no env, the updates of each critic that judges the policy. None suits the horizon."""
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

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_positive("updates", "batch_size", "lr", "hidden_sizes", "channels")
        self.check_positive("estimate_updates")
        if not 0 <= self.gamma <= 1:
            raise ValueError(f"gamma must be from 0 to 1, but got {self.gamma}.")
        if not all(map(math.isfinite, bounds := (*self.action_low, *self.action_high))):
            raise ValueError(f"action_low and action_high must be finite, but hold {bounds}.")
        if self.env and not self.dataset and Path(self.env).exists():
            raise ValueError(f"{self.env} is a path and no env. Pass it as --dataset {self.env}.")
        if self.env and bounds:
            raise ValueError(
                f"{self.env} has its own bounds. Leave action_low and action_high out."
            )
        if self.action_scale == "unit" and not (self.env or (self.action_low and self.action_high)):
            raise ValueError("action_scale='unit' needs an env, or action_low and action_high.")

    @classmethod
    def presets_for(cls, env: str, changes: Mapping[str, Any]) -> dict[str, Any]:
        """Settings for the size of the dataset that `changes` name, and for the env it recorded."""
        rows, inputs, recorded = 0, 0, {}
        with suppress(OSError, ValueError, KeyError):  # Training says what is wrong with the data.
            data = _load(changes.get("dataset"), changes.get("episode_end"), check=False)
            columns, recorded = flatten(data), _recorded_env(data, env)
            inputs = sum(columns[key][0].numel() for key in (*observation_keys(columns), ACTION))
            rows = len(data)
        recorded.pop("wrappers", None)  # A file must not choose code to import.
        size = "small" if inputs <= 8 else "medium" if inputs <= 64 else "wide"
        return cls.presets_by_size("large" if rows > 300_000 else size) | recorded

    @classmethod
    def presets_by_size(cls, size: str) -> dict[str, Any]:
        """The settings for "small", "medium", "wide" or "large" data."""
        return {"anneal_lr": True, **_SIZES[size], **cls.size_presets.get(size, {})}

    def task_digests(self) -> dict[str, str]:
        """Those of the env, and the checksum of the dataset."""
        return super().task_digests() | {"data": self._fingerprint}

    @cached_property
    def _stored(self) -> TensorDictBase:
        """The dataset, from its first use until `load_transitions` hands it over."""
        return _load(self.dataset, self.episode_end)

    @cached_property
    def _fingerprint(self) -> str:
        return fingerprint(self._stored)

    def make_env(self, num_envs: int, **options: Any) -> EnvBase:
        """The task. With no env it has the dataset's specs, and cannot be stepped."""
        if self.env or self.stored_specs is not None:
            return super().make_env(num_envs, **options)
        self.raw_specs = specs_of(self._stored, self.action_low, self.action_high)
        return DescribedEnv(self.raw_specs, num_envs, self.device)

    @property
    def observation_specs(self) -> dict[Any, Spec]:
        """The keys and specs of the observations, as networks read them."""
        seen = observed(self._env)
        return {key: spec for key, spec in seen.items() if key not in self._found_masks}

    @property
    def in_keys(self) -> list[Any]:
        """The keys of those observations."""
        return list(self.observation_specs)

    @property
    def action_spec(self) -> Spec:
        """The spec of the action as networks see it. Numbers lie from -1 to 1."""
        return self._env.action_spec

    @property
    def turn_size(self) -> int:
        """The updates that run as one native loop: few for a short run, or for large batches."""
        row = sum(spec.shape.numel() for spec in self.observation_specs.values())
        return max(1, min(50, self.updates // 200, 2**20 // (row * self.batch_size)))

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
                f"action of {self.env or self.dataset} is {raw.action_spec}."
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
            transforms += (
                [NormalizeAction(from_data=True)] if unbounded or action_transforms(env) else []
            )
            transforms += mask_transforms(env) + (images := image_transforms(seen))
            seen |= {each.key: each.map_spec(seen[each.key]) for each in images}
        return transforms + stack_transforms(seen, self.frame_stack)

    def acting(self, policy: nn.Module) -> nn.Module:
        """`policy`, not a copy, behind the transforms: raw observations in, env actions out."""
        if not len(self._env.transform):
            return policy.to(self.device)
        return InferencePolicy(policy, self._env, frozen=False).to(self.device)

    def load_transitions(self) -> Transitions:
        """The dataset, checked against the env. It settles the range of an unbounded action."""
        stored, env = self._stored, self._env
        del self._stored  # The settings outlive the run, and the next one reads the file again.
        if not self.resume:  # A run that has begun keeps its env.
            self._check_env(_recorded_env(stored, self.env))
        options = self.clip_actions, self._found_masks, self.frame_stack, self.action_scale
        data = Transitions(stored, env, self.env, *options)
        self._fingerprint = data.fingerprint
        return data

    def _check_env(self, recorded: dict[str, Any]) -> None:
        """Refuse to score on another env than the data's, unless the settings ask for that."""
        kwargs = recorded.get("env_kwargs", {})
        if kwargs.keys() - self.env_kwargs.keys():
            raise ValueError(
                f"The dataset was recorded in {self.env} with the keywords {json.dumps(kwargs)}. "
                "Give each of them a value with --env-kwargs."
            )
        if "wrappers" in recorded and not self.wrappers:
            raise ValueError(
                f"The dataset was recorded in {self.env} behind the wrappers "
                f"{' '.join(recorded['wrappers'])}. Pass --wrappers, or leave the env out."
            )

    def estimate(self, data: Transitions, policy: nn.Module) -> dict[str, Any]:
        """With no env to play in, what `estimate_return` says of the policy. Otherwise nothing."""
        if self.env:
            return {}
        options: Any = {"updates": self.estimate_updates, "compile": self.compile}
        return estimate_return(
            policy, data.in_env_terms(), gamma=self.gamma, seed=self.eval_seed, **options
        )

    def finish(self, run: Run, data: Transitions) -> dict[str, Any]:
        """End `run`: score the policy in the env, or else on `data`, and return the summary."""
        return run.finish(partial(self.estimate, data), **data.summary())

    def make_network(self, width: int, *more: Spec, **options: Any) -> nn.Module:
        """A network from the observations, and a tensor for each of `more`, to `width` numbers.

        `options` go to the `MLP`.
        """
        seen = self.observation_specs
        inputs = [*seen.values(), *more]
        net = make_network(inputs, width, self.hidden_sizes, channels=self.channels, **options)
        return Standardized(seen, net, rescale=self.rescale) if self.normalize_observations else net

    def standardize(self, data: Transitions, *parts: nn.Module) -> None:
        """Give every network from `make_network` in `parts` the statistics of `data`."""
        modules = nn.ModuleList(parts).modules()
        scalers = [module for module in modules if isinstance(module, Standardize)]
        moments = {key: data.moments(key) for key in {scaler.key for scaler in scalers}}
        for scaler in scalers:
            mean, std = moments[scaler.key]
            scaler.fit(mean, std if self.rescale else std + _STD_FLOOR)

    def make_batches(self, data: Transitions) -> Callable[[int], TensorDictBase]:
        """A function that draws so many random batches, as `[count, batch_size]`."""
        return partial(data.stacks, size=self.batch_size, device=self.device)

    def make_optimizer(self, loss: LossModule) -> torch.optim.Adam:
        """Adam, on all that the loss trains."""
        return torch.optim.Adam(loss.parameters(), self.lr)

    def make_learner(self, loss: LossModule, **options: Any) -> Learner:
        """A learner that minimises `loss` with the optimiser from `make_optimizer`."""
        optimizer = self.make_optimizer(loss.to(self.device))
        return Learner(loss, optimizer, **{"compile": self.compile, **options})

    def schedule_lr(self, learner: Learner, remaining: float) -> None:
        """Set the learning rates for the moment when that share of the run remains."""
        if self.anneal_lr:
            learner.scale_lr(remaining)


@dataclass(kw_only=True)
class OfflineValueConfig(OfflineConfig):
    """The settings of an offline recipe that has critics."""

    tau: float = 0.005
    """The share of the way that target networks move after an update."""
    actor_lr_scale: float = 1.0
    """The actor's learning rate as a multiple of lr."""
    layer_norm: bool = False
    """Normalise the critics' hidden layers, which bounds their values far from the data."""
    reward_shift: float | Literal["auto"] = 0.0
    """Added to stored rewards before they are scaled. It changes a task that can terminate, so
    auto makes their mean 0 only if no episode terminates early."""
    reward_scale: float | Literal["auto"] | None = "auto"
    """A factor on stored rewards. With auto their root mean square is 1, or less if the episodes'
    values would spread widely. With None the best and worst episodes are 1000 apart."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_positive("actor_lr_scale")
        if self.reward_scale != "auto":
            self.check_positive("reward_scale")
        if self.reward_shift != "auto" and not math.isfinite(self.reward_shift):
            raise ValueError(f"reward_shift must be finite, but got {self.reward_shift}.")

    @classmethod
    def presets_by_size(cls, size: str) -> dict[str, Any]:
        sizes = super().presets_by_size(size)
        # Values spread by one step in 1 / tau updates, so a short run needs fast targets.
        tau = max(cls.tau, 500 / sizes.get("updates", cls.updates))
        return {"tau": tau, "layer_norm": True, "reward_shift": "auto"} | sizes

    def share_of_updates(self, warmup: float) -> int:
        """The length of a first phase that takes this share of the run."""
        if not 0 <= warmup < 1:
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

    def make_batches(self, data: Transitions) -> Callable[[int], TensorDictBase]:
        """Random batches, whose rewards are shifted and then scaled."""
        shift, scale, returns = self.reward_shift, self.reward_scale, data.returns
        mean, std = data.moments(("next", "reward"))
        if not (self.env or std > 1e-9 * mean.abs()) and (data.has_fixed_length() or not mean):
            raise ValueError(
                f"Every transition of {self.dataset} has the reward {float(mean):g}, so no action "
                "is better than another. If the last row of an episode pays, convert the log with "
                "--episode-end terminated. To imitate the log, train bc."
            )
        if shift == "auto":
            shift = -float(mean) if data.has_fixed_length() else 0.0
        spread = float(returns.max() - returns.min())
        if scale == "auto" or (scale is None and self.rescale and not spread):
            size = float(std.hypot(mean + shift))
            if scale == "auto":
                values = episode_returns(data.dataset, self.gamma)
                size = max(size, float(values.std(correction=0)) / _VALUE_SPREAD)
            scale = 1 / (size or 1.0)
        elif scale is None:
            scale = 1000 / spread if spread else 1.0
        stacks: Any = super().make_batches(data)
        return partial(stacks, reward_shift=shift, reward_scale=scale)

    def make_optimizer(self, loss: LossModule) -> torch.optim.Adam:
        actor: list[Tensor] = []
        rest: list[Tensor] = []
        for name, parameter in loss.named_parameters():
            (actor if name.startswith(("actor.", "perturbation.")) else rest).append(parameter)
        groups: list[dict[str, Any]] = [{"params": rest}]
        groups.append({"params": actor, "lr": self.lr * self.actor_lr_scale})
        return torch.optim.Adam([group for group in groups if group["params"]], self.lr)


def learn_from_dataset(run: Run, loss: LossModule, policy: nn.Module) -> dict[str, Any]:
    """The loop of the offline recipes, for a script that changes only the loss or the networks.

    It returns the run's summary. The run's settings are an `OfflineConfig`, and an
    `OfflineValueConfig` if the loss has targets. `policy` is what acts: `config.acting(policy)` is
    evaluated and saved. Networks from `config.make_network` get the dataset's statistics here.
    """
    config: Any = run.config
    has_targets = bool(loss.target_pairs())
    needed = OfflineValueConfig if has_targets else OfflineConfig
    if not isinstance(run.config, needed):
        raise TypeError(f"The run needs an {needed.__name__}, but has a {type(config).__name__}.")
    data = config.load_transitions()
    _check_action(policy, config.action_spec)
    config.standardize(data, loss, policy)
    updater = SoftUpdate(loss, tau=config.tau) if has_targets else None
    learner = config.make_learner(loss, target_updater=updater)
    batches = config.make_batches(data)

    run.note_longest(data.longest())
    acting = config.acting(policy)
    for count in run.turns(config.updates, config.turn_size, learner, acting, dataset=data):
        config.schedule_lr(learner, run.remaining)
        run.log(learner.steps(batches(count)))
    return config.finish(run, data)


def _load(dataset: Any, episode_end: Any, *, check: bool = True) -> TensorDictBase:
    if not dataset:
        raise ValueError("An offline recipe learns from a dataset. Name one with --dataset PATH.")
    return load_dataset(dataset, episode_end=episode_end, check=check)


def _recorded_env(data: TensorDictBase, env: str) -> dict[str, Any]:
    """How `env` was made for the recording, as far as the dataset says so."""
    recorded = dataset_info(data).env
    same = env and recorded.get("env", "").rpartition(":")[2] == env.rpartition(":")[2]
    names = ("env_kwargs", "max_episode_steps", "wrappers") if same else ()
    return {name: recorded[name] for name in names if recorded.get(name)}


def _check_action(policy: nn.Module, expected: Spec) -> None:
    """Refuse an actor in the env's own units, where the data's actions are from -1 to 1."""
    for part in policy.modules():
        spec = getattr(part, "spec", None)
        acts = getattr(part, "action_keys", None) == [("action",)]
        if acts and isinstance(spec, Spec) and spec != expected:
            raise ValueError(
                f"The policy's action is {spec}, but it learns from {expected}. "
                "Build it with config.action_spec."
            )
