"""Transforms of actions."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.nn import functional as F

from rlkit._keys import Key, KeyPath, show, to_path, to_paths
from rlkit._numbers import whole
from rlkit._tensordicts import read, write
from rlkit.envs.layout import EnvSpecs
from rlkit.envs.transforms.base import Transform, needs_env
from rlkit.envs.transforms.maps import MapTransform, require_keys
from rlkit.specs import Binary, Bounded, Composite, Spec, Unbounded, action_bounds, is_numeric
from rlkit.specs.choices import Choices, choice_counts


def _choose(
    in_keys: list[KeyPath] | None, fit: Mapping[KeyPath, Any], kind: str
) -> dict[KeyPath, Any]:
    if unfit := [path for path in in_keys or () if path not in fit]:
        raise ValueError(f"{show(*unfit)} is not among the {kind} actions: {show(*fit)}.")
    return {path: fit[path] for path in in_keys or fit}


class ClipAction(Transform):
    """Clips actions to their bounds on the way in, by default every bounded one.

    The transition keeps the unclipped action, which is the one that its log-probability is for.
    """

    trusted = True

    def __init__(self, in_keys: Iterable[Key] | None = None) -> None:
        super().__init__()
        self.in_keys = None if in_keys is None else to_paths(in_keys)
        self._specs: dict[KeyPath, Bounded] = {}

    def transform_specs(self, specs: EnvSpecs) -> EnvSpecs:
        bounded = {p: spec for p, spec in specs.flat.actions.items() if isinstance(spec, Bounded)}
        self._specs = _choose(self.in_keys, bounded, "bounded")
        return specs

    def on_action(self, td: TensorDictBase) -> TensorDictBase:
        for path, spec in self._specs.items():
            write(td, path, spec.project(read(td, path)))
        return td

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        return super().forward(data)  # Actions that an env has taken are within its bounds.


class RescaleAction(Transform):
    """Lets the policy act from `low` to `high`, by default in every finitely bounded float action.

    On stored transitions it turns the env's actions into the policy's. If it is in no env, it
    needs that env's `action_spec` to do so.

    >>> from rlkit.envs import GymEnv, TransformedEnv
    >>> TransformedEnv(GymEnv("Pendulum-v1"), RescaleAction()).action_spec
    Bounded(low=-1.0, high=1.0, shape=(1,), dtype=torch.float32)
    """

    trusted = True

    def __init__(
        self,
        low: float = -1.0,
        high: float = 1.0,
        in_keys: Iterable[Key] | None = None,
        *,
        action_spec: Spec | Composite | None = None,
    ) -> None:
        super().__init__()
        self.low, self.high = float(low), float(high)
        if not 0 < self.high - self.low < torch.inf:
            raise ValueError(f"low must be below high, both finite, but got {low} and {high}.")
        self.in_keys = None if in_keys is None else to_paths(in_keys)
        self._specs: dict[KeyPath, Bounded] = {}
        if isinstance(action_spec, Composite):
            self._adopt(action_spec.leaves())
        elif action_spec is not None:
            self._adopt(dict.fromkeys(self.in_keys or [("action",)], action_spec))

    def _adopt(self, actions: Mapping[KeyPath, Spec]) -> None:
        finite = {
            path: spec
            for path, spec in actions.items()
            if isinstance(spec, Bounded)
            and spec.dtype.is_floating_point
            and (spec.high - spec.low).isfinite().all()
        }
        self._specs = _choose(self.in_keys or (None if finite else [*actions]), finite, "finite")

    def transform_specs(self, specs: EnvSpecs) -> EnvSpecs:
        self._adopt(specs.flat.actions)
        scaled = {p: Bounded(self.low, self.high, s.shape, s.dtype) for p, s in self._specs.items()}
        return specs.replace(action=specs.flat.nest({**specs.flat.actions, **scaled}))

    def on_action(self, td: TensorDictBase) -> TensorDictBase:
        for path, spec in self._specs.items():
            share = (read(td, path).to(spec.dtype) - self.low) / (self.high - self.low)
            write(td, path, torch.lerp(spec.low.to(share), spec.high.to(share), share))
        return td

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        if not self._specs:
            raise ValueError("Outside an env, RescaleAction needs action_spec=env.action_spec.")
        data = data.copy()
        for path, spec in self._specs.items():
            action = read(data, path)
            low, width = spec.low.to(action), (spec.high - spec.low).to(action)
            share = ((action - low) / width).where(width > 0, 0.5)
            data.set(path, self.low + share * (self.high - self.low))
        return data


class ActionMask(MapTransform):
    """Declares that the observation `mask_key` says which choices of `action_key` are allowed.

    That is a discrete action, or a group of them, whose choices the mask lists in turn.
    The mask becomes boolean, and random actions honour it. A policy must read it itself.
    """

    trusted = True

    def __init__(self, action_key: Key = "action", mask_key: Key = "action_mask") -> None:
        super().__init__([mask_key])
        self.action_key, self.mask_key = to_path(action_key), to_path(mask_key)

    def map(self, value: Tensor) -> Tensor:
        return value.bool()

    def map_spec(self, spec: Spec) -> Spec:
        return Binary(spec.shape)

    def transform_specs(self, specs: EnvSpecs) -> EnvSpecs:
        key = self.action_key
        actions = {
            path: spec for path, spec in specs.flat.actions.items() if path[: len(key)] == key
        }
        require_keys(self, actions or [key], specs.flat.actions)
        require_keys(self, [self.mask_key], specs.observation.leaves())
        discrete = {path: spec for path, spec in actions.items() if choice_counts(spec)}
        if not discrete:
            raise ValueError(f"Only a discrete action can be masked, not {specs.action[key]}.")
        group, shape = specs.flat.groups.get(key[:-1], ()), specs.observation[self.mask_key].shape
        if not (choices := Choices(self.mask_key, discrete, group)).fits(shape):
            raise ValueError(
                f"{show(self.mask_key)} has shape {tuple(shape)}, but a mask of {show(key)} has an "
                f"entry for each choice: {(*group, choices.width)}."
            )
        masks = {**specs.action_masks, **dict.fromkeys(discrete, self.mask_key)}
        return super().transform_specs(specs).replace(action_masks=masks)


class FrameSkip(Transform):
    """Repeats each action for `frame_skip` steps, or until the episode ends, and sums the rewards.

    Transforms before it see every step, and those after it see one in `frame_skip`.

    >>> from rlkit.envs import GymEnv, StepCounter, TransformedEnv
    >>> env = TransformedEnv(GymEnv("CartPole-v1"), StepCounter(5), FrameSkip(2))
    >>> env.rollout(9)["next", "reward"].flatten().tolist()
    [2.0, 2.0, 1.0]
    """

    def __init__(self, frame_skip: int) -> None:
        super().__init__()
        self._frame_skip = whole("frame_skip", frame_skip)

    @property
    def frame_skip(self) -> int:
        """How many steps each action lasts."""
        return self._frame_skip

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        if self.frame_skip > 1:
            raise needs_env(self)
        return super().forward(data)

    def extra_repr(self) -> str:
        return str(self.frame_skip)


def repeats_of(transform: Transform) -> int:
    """How many steps of the env inside a transform make one step outside it."""
    return transform.frame_skip if isinstance(transform, FrameSkip) else 1


class NormalizeAction(Transform):
    """Lets the policy give every numeric action from -1 to 1, whatever its bounds and dtype.

    Actions beyond that are clipped. Whole numbers get equal shares of the range, and an element
    whose bounds are equal is constant. An element that lacks a bound stays unbounded for the
    policy: with one bound, the env gets that bound plus or minus a softplus. With `from_data`,
    `fit` gives the missing bounds instead, so that an offline policy keeps to its data.

    >>> from rlkit.envs import GymEnv, TransformedEnv
    >>> TransformedEnv(GymEnv("Pendulum-v1"), NormalizeAction()).action_spec
    Bounded(low=-1.0, high=1.0, shape=(1,), dtype=torch.float32)
    """

    trusted = True

    def __init__(self, *, from_data: bool = False) -> None:
        super().__init__()
        self.from_data, self.scales = from_data, nn.ModuleList()
        self._scales: dict[KeyPath, ActionScale] = {}

    @staticmethod
    def normalized_spec(spec: Spec) -> Spec:
        """The spec that the policy gets for a numeric action of this spec."""
        return ActionScale(spec).spec

    def fit(self, lowest: Tensor, highest: Tensor, key: Key = "action") -> None:
        """With `from_data`, take the extremes of stored actions where the env has no bound."""
        if not self.from_data or to_path(key) not in self._scales:
            raise ValueError(
                f"fit needs NormalizeAction(from_data=True), in an env with the action {show(key)}."
            )
        scale = self._scales[to_path(key)]
        low, high = action_bounds(scale.inner)
        scale.set_bounds(low.where(low.isfinite(), lowest), high.where(high.isfinite(), highest))

    def transform_specs(self, specs: EnvSpecs) -> EnvSpecs:
        numeric = {path: spec for path, spec in specs.flat.actions.items() if is_numeric(spec)}
        if numeric != (held := {path: scale.inner for path, scale in self._scales.items()}):
            if held and self.from_data:
                raise ValueError(
                    f"This NormalizeAction holds bounds for the actions {held}, but the env has "
                    f"{numeric}. Make a new one, and fit it."
                )
            self._scales = {path: self._scale(spec) for path, spec in numeric.items()}
            self.scales = nn.ModuleList(self._scales.values())
        outside = {path: scale.spec for path, scale in self._scales.items()}
        return specs.replace(action=specs.flat.nest({**specs.flat.actions, **outside}))

    def _scale(self, spec: Spec) -> "ActionScale":
        scale = ActionScale(spec)
        if self.from_data:  # Every element is bounded, so the specs stay the same after `fit`.
            scale.set_bounds(*(bound.nan_to_num(0, 0, 0) for bound in action_bounds(spec)))
        return scale

    def on_action(self, td: TensorDictBase) -> TensorDictBase:
        for path, scale in self._scales.items():
            write(td, path, scale(read(td, path)))
        return td

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        if self.input_specs is None:
            raise ValueError("NormalizeAction needs the specs of an env. Put it into one first.")
        data = data.copy()
        for path, scale in self._scales.items():
            data.set(path, scale.inverse(read(data, path)))
        return data


class ActionScale(nn.Module):
    """From the policy's value of one action to the env's, whose spec is `inner`.

    Attributes:
        closed: Which elements have both bounds.
        side: For the others, 1 with only a lower bound, -1 with only an upper one, and else 0.
        start: What -1 stands for, or the only bound.
        stop: What 1 stands for.
        low, high: What the result is clipped to.
    """

    start: Tensor
    stop: Tensor
    low: Tensor
    high: Tensor
    side: Tensor
    closed: Tensor

    def __init__(self, inner: Spec) -> None:
        super().__init__()
        self.dtype, self.whole = inner.dtype, not inner.dtype.is_floating_point
        self.inner, (low, high) = inner, action_bounds(inner)
        # Whole numbers beyond 2^24 need float64, which not every device has.
        large = self.whole and not (torch.maximum(low.abs(), high.abs()) < 2**23).all()
        exact = torch.float64 if large or self.dtype == torch.float64 else torch.float32
        for name in ("start", "stop", "low", "high", "side"):
            zeros = torch.zeros(inner.shape, dtype=exact)
            self.register_buffer(name, zeros, persistent=name != "side")
        self.register_buffer("closed", torch.zeros(inner.shape, dtype=torch.bool), persistent=False)
        self.set_bounds(low, high)

    def set_bounds(self, low: Tensor, high: Tensor) -> None:
        """Let -1 and 1 stand for these."""
        below, above = low.isfinite(), high.isfinite()
        self.closed.copy_(below & above)
        self.side.copy_(below.double() - above.double())
        self.is_closed = bool(self.closed.all())
        margin = 0.5 * self.whole  # So that the extremes get as wide a share as the others.
        self.start.copy_((low - margin).where(below, (high + margin).where(above, 0.0)))
        self.stop.copy_((high + margin).where(self.closed.cpu(), self.start.cpu()))
        reach = min(torch.iinfo(self.dtype).max, 2.0**62) if self.whole else torch.inf
        self.low.copy_(low.clamp_min(-reach))
        self.high.copy_(high.clamp_max(reach))
        unit = torch.where(self.closed.cpu(), 1.0, torch.inf)
        dtype = torch.float32 if self.whole else self.dtype
        self.spec: Spec = Bounded(-unit, unit, dtype=dtype)
        if not self.closed.any():
            self.spec = Unbounded(unit.shape, dtype)

    def forward(self, action: Tensor) -> Tensor:
        action = action.to(self.start.dtype)
        value = torch.lerp(self.start, self.stop, 0.5 * action + 0.5)
        if not self.is_closed:
            outward = self.start + self.side * F.softplus(self.side * action)
            value = value.where(self.closed, outward.where(self.side != 0, action))
        return (value.round() if self.whole else value).clamp(self.low, self.high).to(self.dtype)

    def inverse(self, value: Tensor) -> Tensor:
        """The policy's action that gives the env's `value`."""
        value, width = value.to(self.start.dtype), self.stop - self.start
        action = (2 * (value - self.start) / width - 1).where(width > 0, 0.0)
        if not self.is_closed:
            gap = (self.side * (value - self.start)).clamp_min(1e-6)
            outward = self.side * (gap + (-(-gap).expm1()).log())  # The inverse of softplus.
            action = action.where(self.closed, outward.where(self.side != 0, value))
        return action.to(self.spec.dtype)
