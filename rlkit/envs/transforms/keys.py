"""Transforms that drop entries, or move them to other keys."""

from collections.abc import Collection, Iterable, Mapping
from itertools import takewhile
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlkit._keys import Key, KeyPath, show, to_path, to_paths
from rlkit._tensordicts import Groups, Leaves, align, build, flatten, groups_of
from rlkit.envs.layout import DONE, FLAG_NAMES, IS_INIT, ROOT_FLAGS, DoneGroup, EnvSpecs, nest
from rlkit.envs.transforms.base import Transform
from rlkit.envs.transforms.maps import require_keys, sample_entries
from rlkit.specs import Composite, Spec


def build_like(like: TensorDictBase, leaves: Leaves, groups: Groups) -> TensorDictBase:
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
        return build_like(td, kept, groups_of(td))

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


class Rename(Transform):
    """Moves observations, actions, rewards, flags or whole groups from `in_keys` to `out_keys`.

    The policy sees, and writes, the new keys. A new group takes the shape that the groups of its
    entries share. A group's flags move together, and `active` goes with them. The root always
    keeps its flags, so those are copied.

    >>> from rlkit.envs import GymEnv, TransformedEnv
    >>> move = Rename(["observation", "action"], [("pilot", "view"), ("pilot", "push")])
    >>> TransformedEnv(GymEnv("CartPole-v1"), move).rollout(2)["pilot"].sorted_keys
    ['push', 'view']
    """

    native = True
    trusted = True

    def __init__(self, in_keys: Iterable[Key], out_keys: Iterable[Key]) -> None:
        super().__init__()
        self.in_keys, self.out_keys = to_paths(in_keys), to_paths(out_keys)
        if len({len(self.in_keys), len(self.out_keys), len(set(self.in_keys))}) != 1:
            raise ValueError(
                f"Rename needs one out key for each of the distinct keys {show(*self.in_keys)}, "
                f"but got {show(*self.out_keys)}."
            )
        self._plan: _Plan | None = None
        self._back: dict[KeyPath, KeyPath] = {}

    def transform_specs(self, specs: EnvSpecs) -> EnvSpecs:
        plan = _Plan(
            self, [*specs.flat.outcome, *specs.flat.actions], specs.flat.groups, specs.done_groups
        )
        move = plan.target
        outside = EnvSpecs(
            plan.nest(specs.observation.leaves()),
            plan.nest(specs.action.leaves()),
            plan.nest(specs.reward.leaves()),
            done_groups=plan.done_groups,
            action_masks={move(action): move(mask) for action, mask in specs.action_masks.items()},
            reported=frozenset(map(move, specs.reported)),
        )
        self._plan = plan
        self._back = {move(path): path for path in (*specs.flat.observed, *specs.flat.actions)}
        return outside

    def on_step(self, next_td: TensorDictBase) -> TensorDictBase:
        if self._plan is None:
            return self.forward(next_td)
        return build_like(next_td, self._plan.move(flatten(next_td), next_td), self._plan.groups)

    def on_reset(self, td: TensorDictBase, mask: Tensor) -> TensorDictBase:
        return self.on_step(td)

    def on_action(self, td: TensorDictBase) -> TensorDictBase:
        assert self.input_specs is not None
        leaves = {self._back[p]: value for p, value in flatten(td).items() if p in self._back}
        return build_like(td, leaves, self.input_specs.flat.groups)

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        entries, known = sample_entries(data), self.input_specs
        groups = {p[1:] if p[0] == "next" else p: shape for p, shape in groups_of(data).items()}
        if known is None:
            teams = [p[:-1] for p in entries if p[1:] and p[-1] == "done"]
            plan = _Plan(self, entries, groups, [DoneGroup(key) for key in teams])
        else:
            paths = {*entries, *known.flat.outcome, *known.flat.actions}
            plan = _Plan(self, paths, groups | known.flat.groups, known.done_groups)
        leaves = flatten(data)
        moved = plan.move({p: v for p, v in leaves.items() if p[0] != "next"}, data)
        if after := {p[1:]: v for p, v in leaves.items() if p[0] == "next"}:
            moved.update({("next", *p): v for p, v in plan.move(after, data).items()})
        groups = in_next(plan.groups)
        for path, value in moved.items():
            shape = (*data.batch_size, *groups.get(path[:-1], ()))
            if value.shape[: len(shape)] != shape:
                raise ValueError(
                    f"{show(path)} would have shape {tuple(value.shape)}, which does not start "
                    f"with the shape of its group, {shape}."
                )
        return build_like(data, moved, groups)

    def extra_repr(self) -> str:
        return f"{show(*self.in_keys)} -> {show(*self.out_keys)}"


class _Plan:
    """Where a `Rename` puts each of `paths`, and the groups and flags that result."""

    _graph_opaque = True

    def __init__(
        self, rename: Rename, paths: Collection[KeyPath], groups: Groups, teams: Iterable[DoneGroup]
    ) -> None:
        require_keys(rename, rename.in_keys, with_groups(paths))
        self.moves = dict(zip(rename.in_keys, rename.out_keys, strict=True))
        copied = {flag: self.moves.pop(flag) for flag in ROOT_FLAGS if flag in self.moves}
        flags = [self._move_flags({n: team.path(n) for n in FLAG_NAMES}) for team in teams]

        sources: dict[KeyPath, KeyPath] = {}
        for path in paths:
            target = self.target(path)
            if sources.setdefault(target, path) != path:
                raise ValueError(f"Rename puts {show(sources[target], path)} at {show(target)}.")
        self.groups = _group_shapes(sources, groups)
        if clashes := [path for path in self.groups if path in sources]:
            raise ValueError(f"Rename makes {show(*clashes)} both a tensor and a group.")

        self.copy = None
        if copied:
            self.copy = self._team({flag[0]: target for flag, target in copied.items()})
            if taken := [p for p in map(self.copy.path, FLAG_NAMES) if p in sources]:
                raise ValueError(f"Rename would copy the root's flags over {show(*taken)}.")
        self.done_groups = (*map(self._team, flags), *([self.copy] if self.copy else []))

    def _move_flags(self, flags: dict[str, KeyPath]) -> dict[str, KeyPath]:
        """The new keys of a group's flags. Those that were not named follow the others."""
        named = [self.moves[path] for path in flags.values() if path in self.moves]
        for path in flags.values() if named else ():
            self.moves.setdefault(path, (*named[0][:-1], path[-1]))
        return {name: self.target(path) for name, path in flags.items()}

    def _team(self, flags: dict[str, KeyPath]) -> DoneGroup:
        key, *others = {path[:-1] for path in flags.values()}
        if others or not key:
            raise ValueError(
                f"Rename gives flags the keys {show(*flags.values())}, but flags that move must "
                "stay together in one nested group."
            )
        names = {name: path[-1] for name, path in flags.items()}
        return DoneGroup(key, shape=self.groups.get(key, self.groups.get(key[:-1], ())), **names)

    def target(self, path: KeyPath) -> KeyPath:
        """The new key of `path`. A move of the entry itself wins over one of its group."""
        for depth in range(len(path), 0, -1):
            if path[:depth] in self.moves:
                return self.moves[path[:depth]] + path[depth:]
        return path

    def nest(self, leaves: Mapping[KeyPath, Spec]) -> Composite:
        """The composite of these specs, at their new keys."""
        return nest({self.target(path): spec for path, spec in leaves.items()}, self.groups)

    def move(self, leaves: Leaves, like: TensorDictBase) -> Leaves:
        """A root or a step, at the new keys."""
        moved = {self.target(path): value for path, value in leaves.items()}
        if self.copy is not None:
            shape = (*like.batch_size, *(self.copy.shape or ()), 1)
            device = next((v.device for v in leaves.values() if isinstance(v, Tensor)), like.device)
            never = torch.zeros(shape, dtype=torch.bool, device=device)
            for flag, path in zip(ROOT_FLAGS, self.copy.flags, strict=True):
                if flag in leaves:
                    moved[path] = align(leaves[flag], never) | never
            moved[self.copy.path("active")] = ~(
                moved[self.copy.flags[0]] if DONE in leaves else never
            )
        return moved


def _group_shapes(
    sources: Mapping[KeyPath, KeyPath], before: Groups
) -> dict[KeyPath, tuple[int, ...]]:
    """The shape of each group, given where every entry came from."""
    origins: dict[KeyPath, set[KeyPath]] = {}
    for target, source in sources.items():
        for depth in range(1, len(target)):
            stays = source[:depth] == target[:depth] and depth < len(source)
            origin = source[:depth] if stays else source[: depth - len(target)]
            origins.setdefault(target[:depth], set()).add(origin)
    groups: dict[KeyPath, tuple[int, ...]] = {}
    for key, found in origins.items():
        shapes = [before.get(origin, ()) for origin in ([key] if key in found else found)]
        shared = takewhile(lambda sizes: len(set(sizes)) == 1, zip(*shapes, strict=False))
        groups[key] = max(tuple(sizes[0] for sizes in shared), groups.get(key[:-1], ()), key=len)
    return groups
