"""Actions in which the env's units play no part."""

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.nn import functional as F

from rlkit._keys import Key, KeyPath, show, to_path
from rlkit._tensordicts import read, write
from rlkit.envs.layout import EnvSpecs
from rlkit.envs.transforms.base import Transform
from rlkit.specs import Bounded, Spec, Unbounded, action_bounds, is_numeric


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
        if not self._scales:
            actions = specs.flat.actions.items()
            self._scales = {path: self._scale(spec) for path, spec in actions if is_numeric(spec)}
            self.scales.extend(self._scales.values())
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
    """From the policy's value of one action to the env's, whose spec is `inner`."""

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
            self.register_buffer(name, torch.zeros(inner.shape, dtype=exact), name != "side")
        self.register_buffer("closed", torch.zeros(inner.shape, dtype=torch.bool), False)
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
            outward = self.side * (gap + (-(-gap).expm1()).log())
            action = action.where(self.closed, outward.where(self.side != 0, value))
        return action.to(self.spec.dtype)
