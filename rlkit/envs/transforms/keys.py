"""Transforms that drop entries."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor

from rlkit._keys import Key, KeyPath, show, to_path
from rlkit._tensordicts import Groups, Leaves, build, flatten, groups_of
from rlkit.envs.layout import IS_INIT, EnvSpecs
from rlkit.envs.transforms.base import Transform
from rlkit.envs.transforms.maps import require_keys, sample_entries

FLAG_NAMES = ("done", "terminated", "truncated", "active")


def rebuild(like: TensorDictBase, leaves: Leaves, groups: Groups) -> TensorDictBase:
    """A TensorDict of `leaves` with the batch, device and names of `like`, and no empty group."""
    names = like.names
    return build(leaves, like.batch_size, groups, like.device, names if any(names) else None)


def _under(path: KeyPath, keys: Iterable[KeyPath]) -> bool:
    return any(path[: len(key)] == key for key in keys)


def with_groups(paths: Iterable[KeyPath]) -> list[KeyPath]:
    """The paths, each after the groups that hold it."""
    return list({path[:depth]: 0 for path in paths for depth in range(1, len(path) + 1)})


def in_next(keys: Mapping[KeyPath, Any]) -> dict[KeyPath, Any]:
    """The entries, both at the root and under `"next"`."""
    return {**keys, **{("next", *path): value for path, value in keys.items()}}


class _Drop(Transform):
    native = True
    trusted = True

    def __init__(self, *keys: Key) -> None:
        super().__init__()
        self.keys = [to_path(key) for key in keys]
        self._dropped: list[KeyPath] = []

    def _drop(self, td: TensorDictBase, dropped: Collection[KeyPath]) -> TensorDictBase:
        kept = {path: value for path, value in flatten(td).items() if path not in dropped}
        return rebuild(td, kept, groups_of(td))

    def _without(self, specs: EnvSpecs, dropped: list[KeyPath]) -> EnvSpecs:
        outside = specs.replace(
            observation=specs.observation.exclude(*dropped), reward=specs.reward.exclude(*dropped)
        )
        self._dropped = dropped
        return outside

    def on_step(self, next_td: TensorDictBase) -> TensorDictBase:
        return self._drop(next_td, self._dropped)

    def on_reset(self, td: TensorDictBase, mask: Tensor) -> TensorDictBase:
        return self._drop(td, self._dropped)

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        dropped = self._dropped
        if self.input_specs is None:
            require_keys(self, self.keys, with_groups(sample_entries(data)))
            dropped = self._in_sample(data)
        return self._drop(data, in_next(dict.fromkeys(dropped)))

    def _in_sample(self, data: TensorDictBase) -> list[KeyPath]:
        """What to drop if there is no env to say what each entry is."""
        raise NotImplementedError

    def extra_repr(self) -> str:
        return show(*self.keys)


def _observed(data: TensorDictBase) -> list[KeyPath]:
    """The observations of a sample: what both its root and its `"next"` hold, except flags."""
    root, after = flatten(data), flatten(data.get("next", data))
    return [p for p in after if p in root and p[-1] not in (*FLAG_NAMES, "action", *IS_INIT)]


class Select(_Drop):
    """Keeps only these observations, or groups of them. Rewards, flags and action masks stay."""

    def transform_specs(self, specs: EnvSpecs) -> EnvSpecs:
        require_keys(self, self.keys, with_groups([*specs.flat.outcome, *specs.flat.actions]))
        kept = [*self.keys, *specs.flat.masks]
        return self._without(specs, [p for p in specs.observation.leaves() if not _under(p, kept)])

    def _in_sample(self, data: TensorDictBase) -> list[KeyPath]:
        return [p for p in _observed(data) if not _under(p, self.keys) and p[-1] != "action_mask"]


class Exclude(_Drop):
    """Drops these observations or rewards. The key of a group stands for its observations."""

    def transform_specs(self, specs: EnvSpecs) -> EnvSpecs:
        observations, rewards = specs.observation.leaves(), specs.reward.leaves()
        require_keys(self, self.keys, [*with_groups(observations), *rewards])
        dropped = [path for path in observations if _under(path, self.keys)]
        return self._without(specs, dropped + [path for path in rewards if path in self.keys])

    def _in_sample(self, data: TensorDictBase) -> list[KeyPath]:
        return self.keys + [path for path in _observed(data) if _under(path, self.keys)]
