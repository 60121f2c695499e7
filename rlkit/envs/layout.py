"""Which keys an env's transitions hold, and how their flags follow from those that it reports."""

from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from rlkit._keys import ASIDE, Key, KeyPath, show, to_path
from rlkit._tensordicts import Groups, Leaves, align
from rlkit.specs import Binary, Bounded, Composite, Spec, Unbounded
from rlkit.specs.choices import Choices, choice_counts, usual_mask_key
from rlkit.specs.columns import TableColumn

DONE: KeyPath = ("done",)
TERMINATED: KeyPath = ("terminated",)
TRUNCATED: KeyPath = ("truncated",)
ROOT_FLAGS = (DONE, TERMINATED, TRUNCATED)
FLAG_NAMES = ("done", "terminated", "truncated", "active")
IS_INIT: KeyPath = ("is_init",)
COST: KeyPath = ("cost",)
METRICS: KeyPath = (ASIDE, "info")
"""The group of the entries of `info` that are logged. Each is its value, then whether it came."""


def is_cost(path: KeyPath) -> bool:
    """Whether an entry of a reward spec is a cost, which is no part of the return.

    >>> is_cost(("agents", "cost")), is_cost(("reward",))
    (True, False)
    """
    return path[-1:] == COST


@dataclass(frozen=True)
class DoneGroup:
    """A group whose members end on their own, and the names of its flags.

    `shape` defaults to the group's shape in the env's specs. Where the names are the usual
    ones, the group's key alone will do in `done_groups`.
    """

    key: Key
    _: KW_ONLY
    shape: tuple[int, ...] | None = None
    done: str = "done"
    terminated: str = "terminated"
    truncated: str = "truncated"
    active: str = "active"

    def path(self, name: str) -> KeyPath:
        """The full key of `"done"`, `"terminated"`, `"truncated"` or `"active"`."""
        return (*self._prefix, getattr(self, name))

    @cached_property  # Every step asks for these keys many times.
    def _prefix(self) -> KeyPath:
        return to_path(self.key)

    @cached_property
    def flags(self) -> tuple[KeyPath, KeyPath, KeyPath]:
        """The full keys of done, terminated and truncated."""
        return self.path("done"), self.path("terminated"), self.path("truncated")


@dataclass(frozen=True)
class Foreign:
    """How a simulator itself takes actions: its Gymnasium space, or a `Dict` of each group's.

    `found_mask` tells that the mask is not from the simulator's observation space.
    `from_info` has the name in `info` of each observation that is lifted from there.
    Where a table stands in for the simulator, the last two fields have its columns.
    """

    action_space: Any
    agents: Mapping[str, list[Any]] | None = None
    found_mask: bool = False
    from_info: Mapping[KeyPath, str] = field(default_factory=dict)
    observation_columns: tuple[TableColumn, ...] = ()
    action_columns: tuple[TableColumn, ...] = ()


@dataclass(frozen=True)
class FlatSpecs:
    """The specs of an env's tensors by their full keys, as tuples."""

    actions: dict[KeyPath, Spec]
    observed: dict[KeyPath, Spec]
    """What a reset gives: the observations, and each done group's `active`."""
    root: dict[KeyPath, Spec]
    """Those and `is_init`."""
    outcome: dict[KeyPath, Spec]
    """All that a step puts under `"next"`."""
    flags: dict[KeyPath, Spec]
    derived: set[KeyPath]
    """The flags and each `active`, which an env need not report."""
    masks: dict[KeyPath, Choices]
    """What each action mask covers."""
    groups: dict[KeyPath, tuple[int, ...]]
    """The shape of each group, at the root and under `"next"`."""

    _graph_opaque = True

    def nest(self, leaves: Mapping[KeyPath, Spec]) -> Composite:
        """A composite of these leaves, in which groups have the shapes that they have here."""
        return nest(leaves, self.groups)


@dataclass(frozen=True)
class EnvSpecs:
    """All the specs of one env. A transform receives these and returns a `replace`d copy.

    `action_masks` maps the key of an action to the observation that says which of its choices
    are allowed. An `"action_mask"` beside the actions need not be listed. `reported` are the
    observations that recipes keep from the policy, such as the sum of an episode's rewards, and all
    in a group `"rlkit"`.
    """

    observation: Composite
    action: Composite
    reward: Composite
    done_groups: tuple[DoneGroup, ...] = ()
    action_masks: Mapping[KeyPath, KeyPath] = field(default_factory=dict)
    reported: frozenset[KeyPath] = frozenset()
    foreign: Foreign | None = field(default=None, repr=False, compare=False)
    flat: FlatSpecs = field(init=False, repr=False, compare=False)
    """The same by full keys, in dicts such as `actions`, `observed` and `outcome`."""

    _graph_opaque = True

    def __post_init__(self) -> None:
        groups = self._merge_groups()
        done_groups = tuple(
            replace(group, key=to_path(group.key), shape=groups[to_path(group.key)])
            for group in self.done_groups
        )
        flags: dict[KeyPath, Spec] = dict.fromkeys(ROOT_FLAGS, Binary(1))
        active: dict[KeyPath, Spec] = {}
        for group in done_groups:
            active[group.path("active")] = flag = Binary((*groups[to_path(group.key)], 1))
            flags.update(dict.fromkeys(group.flags, flag))
        observations, actions = self.observation.leaves(), self.action.leaves()
        rewards = self.reward.leaves()
        _check_keys(groups, observations, actions, rewards, {**flags, **active})
        for action, mask in self.action_masks.items():
            if action not in actions or mask not in observations:
                raise KeyError(f"{show(mask)} masks {show(action)}, so the specs must keep both.")
        flat = FlatSpecs(
            actions=actions,
            observed={**observations, **active},
            root={**observations, **active, IS_INIT: flags[DONE]},
            outcome={**observations, **active, **rewards, **flags},
            flags=flags,
            derived={*flags, *active},
            masks=_masks(actions, observations, groups, self.action_masks),
            groups={**groups, **{("next", *path): shape for path, shape in groups.items()}},
        )
        reported = frozenset(p for p in observations if p in self.reported or ASIDE in p)
        vars(self).update(done_groups=done_groups, reported=reported, flat=flat)

    @classmethod
    def of(
        cls,
        observation: Spec | Composite,
        action: Spec | Composite,
        reward: Spec | Composite | None = None,
        done_groups: Iterable[Key | DoneGroup] = (),
    ) -> "EnvSpecs":
        """The specs from the arguments that `EnvBase` takes. A lone spec gets the usual key."""
        groups = [done_groups] if isinstance(done_groups, str) else done_groups
        return cls(
            _keyed("observation", observation),
            _keyed("action", action),
            _keyed("reward", Unbounded(1) if reward is None else reward),
            tuple(group if isinstance(group, DoneGroup) else DoneGroup(group) for group in groups),
        )

    def _merge_groups(self) -> dict[KeyPath, tuple[int, ...]]:
        found = []
        for kind in ("observation", "action", "reward"):
            spec = getattr(self, kind)
            if spec.shape:
                raise ValueError(
                    f"The {kind} spec has shape {tuple(spec.shape)}, but specs describe one env. "
                    "Pass the batch as batch_size, or nest agents in a group of their own."
                )
            found += spec.groups().items()
        for group in self.done_groups:
            if not to_path(group.key):
                raise ValueError("The root always has flags: done_groups lists nested groups.")
            found.append((to_path(group.key), tuple(group.shape or ())))
        groups: dict[KeyPath, tuple[int, ...]] = {}
        for path, shape in sorted(found, key=lambda item: len(item[0])):
            groups[path] = max(groups.get(path, ()), groups.get(path[:-1], ()), shape, key=len)
        return groups

    @property
    def done(self) -> Composite:
        """The flags of the root and of every done group."""
        return self.flat.nest(self.flat.flags)

    def replace(self, **changes: Any) -> "EnvSpecs":
        """A copy with some fields changed, as in `specs.replace(observation=...)`."""
        return replace(self, **changes)


def nest(leaves: Mapping[KeyPath, Spec], groups: Groups) -> Composite:
    """A composite of these leaves. A group that is not in `groups` has its parent's shape."""
    nested = Composite()
    for path, spec in leaves.items():
        for depth in range(1, len(path)):
            if path[:depth] not in nested:
                shape = groups.get(path[:depth], nested[path[: depth - 1]].shape)
                nested = nested.set(path[:depth], Composite(shape=shape))
        nested = nested.set(path, spec)
    return nested


def _keyed(name: str, spec: Spec | Composite) -> Composite:
    if isinstance(spec, Composite):
        return spec
    return Composite(spec if isinstance(spec, Mapping) else {name: spec})


def _masks(
    actions: Mapping[KeyPath, Spec],
    observations: Mapping[KeyPath, Spec],
    groups: Groups,
    declared: Mapping[KeyPath, KeyPath],
) -> dict[KeyPath, Choices]:
    """The declared masks, and those that actors honour unasked, so that random actions do too."""
    covered: dict[KeyPath, dict[KeyPath, Spec]] = {}
    for path, action in actions.items():
        key = declared.get(path, usual_mask_key(path))
        if key in observations and choice_counts(action):
            covered.setdefault(key, {})[path] = action
    found = {}
    for key, own in covered.items():
        choices, mask = Choices(key, own, groups.get(next(iter(own))[:-1], ())), observations[key]
        # Floats that may be negative could as well be a bias to add, in which zero means legal.
        plain = not mask.dtype.is_floating_point or (
            isinstance(mask, Bounded) and bool((mask.low >= 0).all())
        )
        if key in declared.values() or (plain and choices.fits(mask.shape)):
            found[key] = choices
    return found


def _check_keys(
    groups: Groups,
    observations: Mapping[KeyPath, Spec],
    actions: Mapping[KeyPath, Spec],
    rewards: Mapping[KeyPath, Spec],
    flags: Mapping[KeyPath, Spec],
) -> None:
    roles = dict.fromkeys(groups, "a group") | dict.fromkeys([IS_INIT, ("next",)], "reserved")
    kinds = {
        "a flag": flags,
        "a reward": rewards,
        "an action": actions,
        "an observation": observations,
    }
    for role, leaves in kinds.items():
        for path, spec in leaves.items():
            if path in roles:
                raise ValueError(f"{show(path)} cannot be {role}: it is already {roles[path]}.")
            roles[path] = role
            shape = groups.get(path[:-1], ())
            if tuple(spec.shape[: len(shape)]) != shape:
                raise ValueError(
                    f"{show(path)} has shape {tuple(spec.shape)}, which does not start with the "
                    f"shape that its group has in another spec, {shape}."
                )
    for path, spec in rewards.items():
        if spec.shape[-1:] != (1,) or not spec.dtype.is_floating_point:
            raise ValueError(
                f"The reward {show(path)} is {spec}, but rewards are floats that end in a "
                "singleton dimension. Give each kind of reward a key of its own."
            )


def settle_flags(
    outcome: Leaves, before: Leaves, specs: EnvSpecs, batch: torch.Size, device: torch.device
) -> None:
    """Complete the flags of a step in place. `before` holds the members' flags until now."""
    both = TERMINATED in outcome and TRUNCATED in outcome
    if both and DONE not in outcome and not specs.done_groups:
        outcome[DONE] = outcome[TERMINATED] | outcome[TRUNCATED]
        return

    def reported(keys: tuple[KeyPath, KeyPath, KeyPath]) -> tuple[Tensor, Tensor]:
        done, terminated, truncated = map(outcome.get, keys)
        if truncated is None:
            truncated = specs.flat.flags[keys[0]].zero(batch, device=device)
        if done is not None:  # An end that is not a truncation is a termination.
            ended = done & ~truncated
            terminated = ended if terminated is None else terminated | ended
        return torch.zeros_like(truncated) if terminated is None else terminated, truncated

    members = []
    for group in specs.done_groups:
        terminated, truncated = reported(group.flags)
        if group.flags[0] in before:
            was_done, was_terminated, was_truncated = (before[key] for key in group.flags)
            terminated = was_terminated.where(was_done, terminated)
            truncated = was_truncated.where(was_done, truncated)
        members.append((terminated, truncated))

    if members and not any(key in outcome for key in ROOT_FLAGS):

        def everyone(flags: list[Tensor]) -> Tensor:
            return torch.cat([flag.flatten(len(batch)) for flag in flags], -1).all(-1, keepdim=True)

        root_terminated = everyone([terminated for terminated, _ in members])
        root_truncated = everyone([one | other for one, other in members]) & ~root_terminated
    else:
        root_terminated, root_truncated = reported(ROOT_FLAGS)
    outcome[DONE] = root_terminated | root_truncated
    outcome[TERMINATED], outcome[TRUNCATED] = root_terminated, root_truncated

    for group, (terminated, truncated) in zip(specs.done_groups, members, strict=True):
        running = ~(terminated | truncated)
        terminated = terminated | (running & align(root_terminated, running))
        truncated = truncated | (running & align(root_truncated, running))
        done = terminated | truncated
        outcome.update(zip(group.flags, (done, terminated, truncated), strict=True))
        outcome[group.path("active")] = ~done


def settle_arrays(arrays: Mapping[KeyPath, Any], specs: EnvSpecs) -> None:
    """Complete the groups' flags of a simulator, in place. Members end when the root does."""
    for group in specs.done_groups:
        # Transposed, the flags of the root broadcast over a group.
        done, terminated, truncated = (arrays[path].T for path in group.flags)
        running = ~(terminated | truncated)
        terminated |= running & arrays[TERMINATED].T
        truncated |= running & arrays[TRUNCATED].T
        done[...] = terminated | truncated
        arrays[group.path("active")][...] = ~done.T


def end_with_members(outcome: Leaves, specs: EnvSpecs, before: Leaves, inside: EnvSpecs) -> None:
    """End the episodes in which it was a transform that left no member running.

    `before` is the step as it was `inside` the transforms.
    """
    rank = outcome[DONE].ndim - 1

    def everyone(leaves: Leaves, of: EnvSpecs, flag: str) -> Tensor:
        flags = [leaves[group.path(flag)].flatten(rank) for group in of.done_groups]
        return torch.cat(flags or [leaves[flag,]], -1).all(-1, keepdim=True)

    ended = everyone(outcome, specs, "done") & ~everyone(before, inside, "done") & ~outcome[DONE]
    terminated = everyone(outcome, specs, "terminated")
    outcome[TERMINATED] = outcome[TERMINATED] | (ended & terminated)
    outcome[TRUNCATED] = outcome[TRUNCATED] | (ended & ~terminated)
    outcome[DONE] = outcome[DONE] | ended


def starting_flags(specs: EnvSpecs, batch: torch.Size, device: torch.device) -> Leaves:
    """The members' flags at the start of an episode."""
    flags: Leaves = {}
    for group in specs.done_groups:
        flags.update({key: specs.flat.flags[key].zero(batch, device=device) for key in group.flags})
        flags[group.path("active")] = ~flags[group.flags[0]]
    return flags
