"""Transforms that flatten observations, or join them across keys or across time."""

from collections.abc import Iterable
from functools import reduce
from typing import Literal

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlkit._keys import ASIDE, Key, KeyPath, show, to_path, to_paths
from rlkit._numbers import whole
from rlkit._tensordicts import Groups, Leaves, flatten, groups_of, read, write
from rlkit.envs.layout import EnvSpecs
from rlkit.envs.transforms.base import Transform, needs_env
from rlkit.envs.transforms.keys import build_like
from rlkit.envs.transforms.maps import KeyedTransform, Keys, MonotonicMap, require_keys
from rlkit.specs import Binary, Categorical, MultiCategorical, Spec, Unbounded, bounds, is_numeric
from rlkit.specs.leaves import between


def _from_the_end(name: str, dim: int) -> int:
    if not isinstance(dim, int) or dim >= 0:
        raise ValueError(f"{name} must be negative, so that it fits any batch, but got {dim!r}.")
    return dim


class FlattenObservation(MonotonicMap):
    """Flattens the dimensions from `first_dim` to `last_dim`, which count from the end.

    `in_keys` defaults to `"pixels"` if there are any, and otherwise to `"observation"`.
    """

    trusted = True
    _usual_keys = ("pixels", "observation")

    def __init__(
        self, first_dim: int, last_dim: int = -1, in_keys: Keys = None, out_keys: Keys = None
    ) -> None:
        super().__init__(in_keys, out_keys)
        self.first_dim = _from_the_end("first_dim", first_dim)
        self.last_dim = _from_the_end("last_dim", last_dim)

    def map(self, value: Tensor) -> Tensor:
        return value.flatten(self.first_dim, self.last_dim)


class CatFrames(KeyedTransform):
    """Joins an episode's last `N` observations along `dim`, the oldest first.

    Before an episode's start it repeats the first observation, or with `padding="constant"` it
    has `padding_value`. `in_keys` defaults to `"pixels"` if there are any, and otherwise to
    `"observation"`. The joined spec is numeric, unless `keep_categories` lets a stack of choices
    stay choices.

    >>> from rlkit.envs import GymEnv, StepCounter, TransformedEnv
    >>> env = TransformedEnv(GymEnv("Pendulum-v1"), StepCounter(), CatFrames(3, -1, "step_count"))
    >>> env.rollout(3)["next", "step_count"].tolist()
    [[0, 0, 1], [0, 1, 2], [1, 2, 3]]
    """

    native = True
    trusted = True
    _usual_keys = ("pixels", "observation")

    def __init__(
        self,
        N: int,
        dim: int = -1,
        in_keys: Keys = None,
        out_keys: Keys = None,
        *,
        padding: Literal["same", "constant"] = "same",
        padding_value: float = 0,
        keep_categories: bool = False,
    ) -> None:
        super().__init__(in_keys, out_keys)
        if padding not in ("same", "constant"):
            raise ValueError(f'padding is "same" or "constant", but got {padding!r}.')
        self.N, self.dim = whole("N", N), _from_the_end("dim", dim)
        self.padding, self.padding_value = padding, padding_value
        self.keep_categories = keep_categories

    def transform_specs(self, specs: EnvSpecs) -> EnvSpecs:
        require_keys(self, self.in_keys or (), specs.observation.leaves())
        return super().transform_specs(specs)

    def _new_spec(self, index: int, spec: Spec) -> Spec:
        if -self.dim > len(spec.shape):
            raise ValueError(f"it has no dimension {self.dim}.")
        low, high = (
            extreme(self._padded(bound), torch.cat([bound] * self.N, self.dim))
            for extreme, bound in zip((torch.minimum, torch.maximum), bounds(spec), strict=True)
        )
        self.register_state(f"frames_{index}", Unbounded(low.shape, spec.dtype))
        if not self.keep_categories or is_numeric(spec):
            return between(low, high, spec.dtype)
        if isinstance(spec, Categorical):
            return Categorical(spec.n, low.shape, spec.dtype)
        if isinstance(spec, MultiCategorical):
            return MultiCategorical(high + 1, low.shape, spec.dtype)
        return Binary(low.shape, spec.dtype)

    def _padded(self, first: Tensor) -> Tensor:
        filler = first if self.padding == "same" else torch.full_like(first, self.padding_value)
        return torch.cat([*[filler] * (self.N - 1), first], self.dim)

    def on_reset(self, td: TensorDictBase, mask: Tensor) -> TensorDictBase:
        for index, (source, target) in enumerate(self._pairs):
            frames = self._padded(td.get(source))
            setattr(self, f"frames_{index}", frames)
            td.set(target, frames)
        return td

    def on_step(self, next_td: TensorDictBase) -> TensorDictBase:
        for index, (source, target) in enumerate(self._pairs):
            newest = read(next_td, source)
            size = newest.shape[self.dim]
            older = getattr(self, f"frames_{index}").narrow(self.dim, size, size * (self.N - 1))
            frames = torch.cat([older, newest], self.dim)
            setattr(self, f"frames_{index}", frames)
            write(next_td, target, frames)
        return next_td

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        raise needs_env(self)


class CatTensors(Transform):
    """Joins observations along `dim` into `out_key`, and removes them unless `del_keys` is false.

    They are joined in the order of `in_keys`, and scalars count as vectors of one element. The
    default is every observation in the group of `out_key`, sorted by key, except action masks
    and the entries in a group `"rlkit"`, such as the `info_metrics`.

    >>> from tensordict import TensorDict
    >>> CatTensors(["speed", "place"])(TensorDict(place=[1.0, 2.0], speed=3.0)).to_dict()
    {'observation_vector': tensor([3., 1., 2.])}
    """

    native = True
    trusted = True

    def __init__(
        self,
        in_keys: Iterable[Key] | None = None,
        out_key: Key = "observation_vector",
        dim: int = -1,
        *,
        del_keys: bool = True,
    ) -> None:
        super().__init__()
        self.in_keys = None if in_keys is None else to_paths(in_keys)
        self.out_key, self.del_keys = to_path(out_key), del_keys
        self.dim = _from_the_end("dim", dim)
        self._keys = self.in_keys or []

    def transform_specs(self, specs: EnvSpecs) -> EnvSpecs:
        observations, group = specs.observation.leaves(), self.out_key[:-1]
        keys = self.in_keys or sorted(
            path
            for path in observations
            if path[: len(group)] == group
            and specs.flat.groups.get(path[:-1], ()) == specs.flat.groups.get(group, ())
            and path not in specs.flat.masks
            and ASIDE not in path
        )
        require_keys(self, keys or [(*group, "observation")], observations)
        if self.out_key in specs.flat.outcome and self.out_key not in keys:
            raise ValueError(f"CatTensors would overwrite {show(self.out_key)}. Give another key.")
        parts = {path: bounds(observations[path]) for path in keys}
        low, high = (
            self._cat(keys, {p: pair[side] for p, pair in parts.items()}, 0, specs.flat.groups)
            for side in (0, 1)
        )
        dtype = reduce(torch.promote_types, (observations[path].dtype for path in keys))
        kept = {p: spec for p, spec in observations.items() if not (self.del_keys and p in keys)}
        self._keys = keys
        joined = between(low, high, dtype)
        return specs.replace(observation=specs.flat.nest({**kept, self.out_key: joined}))

    def _cat(self, keys: list[KeyPath], leaves: Leaves, rank: int, groups: Groups) -> Tensor:
        parts = [
            leaves[path].unsqueeze(-1)
            if leaves[path].ndim == rank + len(groups.get(path[:-1], ()))
            else leaves[path]
            for path in keys
        ]
        try:
            return torch.cat(parts, self.dim)
        except (IndexError, RuntimeError):
            shapes = ", ".join(f"{show(p)} of shape {tuple(leaves[p].shape)}" for p in keys)
            raise ValueError(
                f"CatTensors cannot join {shapes} along dimension {self.dim}. "
                "FlattenObservation makes vectors of them."
            ) from None

    def on_step(self, next_td: TensorDictBase) -> TensorDictBase:
        leaves = flatten(next_td)
        require_keys(self, self._keys, leaves)
        groups = groups_of(next_td) if self.input_specs is None else self.input_specs.flat.groups
        joined = self._cat(self._keys, leaves, next_td.ndim, groups)
        kept = {p: value for p, value in leaves.items() if not (self.del_keys and p in self._keys)}
        return build_like(next_td, {**kept, self.out_key: joined}, groups)

    def on_reset(self, td: TensorDictBase, mask: Tensor) -> TensorDictBase:
        return self.on_step(td)

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        if not self._keys:
            raise ValueError("Outside an env, CatTensors needs in_keys.")
        return super().forward(data)

    def extra_repr(self) -> str:
        return f"{show(*self._keys)} -> {show(self.out_key)}"
