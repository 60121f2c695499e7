"""Transforms that scale, clip or convert values."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlkit._keys import KeyPath
from rlkit.envs.layout import FLAG_NAMES, EnvSpecs
from rlkit.envs.transforms.maps import Keys, MapTransform, MonotonicMap, as_float, sample_entries
from rlkit.specs import Bounded, Spec, Unbounded, bounds
from rlkit.specs.leaves import between


class _Affine(MonotonicMap):
    trusted = True
    loc: Tensor
    scale: Tensor

    def __init__(
        self, loc: Any, scale: Any, in_keys: Keys, out_keys: Keys, standard_normal: bool
    ) -> None:
        super().__init__(in_keys, out_keys)
        self.standard_normal = standard_normal
        for name, given in (("loc", loc), ("scale", scale)):
            value = torch.as_tensor(given, dtype=torch.float64).detach().clone()
            if not value.isfinite().all():
                raise ValueError(f"{name} must be finite, but got {given}.")
            self.register_buffer(name, value)
        if standard_normal and (self.scale == 0).any():
            raise ValueError(f"Cannot divide by the scale {scale}. Use scale.clamp_min(1e-6).")

    def map(self, value: Tensor) -> Tensor:
        value = as_float(value)
        loc, scale = self.loc.to(value), self.scale.to(value)
        result = (value - loc) / scale if self.standard_normal else value * scale + loc
        if result.shape != value.shape:
            raise ValueError(
                f"loc and scale have shapes {tuple(loc.shape)} and {tuple(scale.shape)}, "
                f"which do not broadcast to {tuple(value.shape)}."
            )
        return result

    def _is_linear(self) -> bool:
        return not self.loc.any()


class ObservationNorm(_Affine):
    """Gives `(x - loc) / scale`, or `x * scale + loc` if `standard_normal` is false.

    `loc` and `scale` are fixed and are saved with the transform. `VecNorm` keeps running ones.

    >>> from tensordict import TensorDict
    >>> ObservationNorm(10.0, 2.0)(TensorDict(observation=[14.0]))["observation"]
    tensor([2.])
    """

    def __init__(
        self,
        loc: Any,
        scale: Any,
        in_keys: Keys = None,
        out_keys: Keys = None,
        *,
        standard_normal: bool = True,
    ) -> None:
        super().__init__(loc, scale, in_keys, out_keys, standard_normal)


class RewardScaling(_Affine):
    """Gives `reward * scale + loc`, or `(reward - loc) / scale` if `standard_normal` is true.

    By default it scales every reward.
    """

    _usual_keys = ("reward",)

    def __init__(
        self,
        loc: Any = 0.0,
        scale: Any = 1.0,
        in_keys: Keys = None,
        out_keys: Keys = None,
        *,
        standard_normal: bool = False,
    ) -> None:
        super().__init__(loc, scale, in_keys, out_keys, standard_normal)


class RewardClipping(MonotonicMap):
    """Clips rewards to `[clamp_min, clamp_max]`, by default every one. Either may be None."""

    trusted = True
    _usual_keys = ("reward",)

    def __init__(
        self,
        clamp_min: float | None = None,
        clamp_max: float | None = None,
        in_keys: Keys = None,
        out_keys: Keys = None,
    ) -> None:
        super().__init__(in_keys, out_keys)
        self.clamp_min = -math.inf if clamp_min is None else float(clamp_min)
        self.clamp_max = math.inf if clamp_max is None else float(clamp_max)
        if (clamp_min is None and clamp_max is None) or not self.clamp_min <= self.clamp_max:
            raise ValueError(
                "RewardClipping needs clamp_min, clamp_max or both, in that order, "
                f"but got {clamp_min} and {clamp_max}."
            )

    def map(self, value: Tensor) -> Tensor:
        return value.clamp(self.clamp_min, self.clamp_max)


class DTypeCast(MapTransform):
    """Converts `in_keys`, by default every observation and reward of `dtype_in`, to `dtype_out`.

    Without `in_keys`, and from one float dtype to another, the policy's actions are of
    `dtype_out` too.
    """

    trusted = True

    def __init__(
        self,
        dtype_in: torch.dtype,
        dtype_out: torch.dtype,
        in_keys: Keys = None,
        out_keys: Keys = None,
    ) -> None:
        if not isinstance(dtype_in, torch.dtype) or not isinstance(dtype_out, torch.dtype):
            raise TypeError(f"Expected two torch dtypes, but got {dtype_in!r} and {dtype_out!r}.")
        super().__init__(in_keys, out_keys)
        self.dtype_in, self.dtype_out = dtype_in, dtype_out
        floats = dtype_in.is_floating_point and dtype_out.is_floating_point
        self._casts_actions = floats and in_keys is None and out_keys is None
        self._actions: list[KeyPath] = []

    def map(self, value: Tensor) -> Tensor:
        if value.dtype != self.dtype_in:
            raise ValueError(f"DTypeCast expects {self.dtype_in}, but got {value.dtype}.")
        return value.to(self.dtype_out)

    def map_spec(self, spec: Spec) -> Spec:
        dtype, (low, high) = self.map(spec.zero()).dtype, bounds(spec)
        if dtype != torch.bool and not dtype.is_floating_point:
            limits = torch.iinfo(dtype)
            if (low.double() < limits.min).any() or (high.double() > limits.max).any():
                return Unbounded(spec.shape, dtype)
        return between(low.to(dtype), high.to(dtype), dtype)

    def _default_keys(
        self, entries: Mapping[KeyPath, Any], rewards: Collection[KeyPath]
    ) -> list[KeyPath]:
        return [path for path, entry in entries.items() if entry.dtype == self.dtype_in]

    def _pair(self, in_keys: list[KeyPath]) -> list[tuple[KeyPath, KeyPath]]:
        return super()._pair(in_keys) if in_keys else []  # There may be nothing left to convert.

    def transform_specs(self, specs: EnvSpecs) -> EnvSpecs:
        specs, actions = super().transform_specs(specs), specs.action.leaves()
        self._actions = self._default_keys(actions, ()) if self._casts_actions else []
        for path in self._actions:
            cast = self.map_spec(actions[path])
            if isinstance(cast, Bounded):  # Round inwards, so that the env takes the extremes.
                (low, high), (inner_low, inner_high) = bounds(cast), bounds(actions[path])
                low = low.where(low >= inner_low, low.nextafter(high))
                high = high.where(high <= inner_high, high.nextafter(low))
                cast = Bounded(low, high, dtype=cast.dtype)
            actions[path] = cast
        return specs.replace(action=specs.flat.nest(actions))

    def on_action(self, td: TensorDictBase) -> TensorDictBase:
        for path in self._actions:
            td.set(path, td.get(path).to(self.dtype_in))
        return td

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        if self._pairs:
            present = [path for path in self._actions if data.get(path, None) is not None]
            return self._map_keys(super().forward(data), [(path, path) for path in present])
        # With no env to ask, whatever "next" holds beside its flags is an observation or a reward.
        entries, outcome = sample_entries(data), sample_entries(data.get("next", data))
        wanted = {
            path: value
            for path, value in entries.items()
            if path[-1] not in FLAG_NAMES
            and (self._casts_actions if path[-1] == "action" else path in outcome)
        }
        return self._map_sample(data, self._pair(self._default_keys(wanted, ())))
