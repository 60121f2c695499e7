"""Which keys an env's transitions hold, and what each of them is."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

from rlkit._keys import ASIDE, Key, Path, show, to_path
from rlkit.envs.masks import Choices
from rlkit.specs import Binary, Bounded, Composite, Spec
from rlkit.specs.choices import choice_counts, usual_mask_key

DONE: Path = ("done",)
TERMINATED: Path = ("terminated",)
TRUNCATED: Path = ("truncated",)
IS_INIT: Path = ("is_init",)
COST: Path = ("cost",)
METRICS: Path = (ASIDE, "info")
"""The group of the entries of `info` that are logged. Each is its value, then whether it came."""


def is_cost(path: Path) -> bool:
    """Whether an entry of a reward spec is a cost, which is no part of the return."""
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

    def path(self, name: str) -> Path:
        """The full key of `"done"`, `"terminated"`, `"truncated"` or `"active"`."""
        return (*to_path(self.key), getattr(self, name))

    @property
    def flags(self) -> tuple[Path, Path, Path]:
        """The full keys of done, terminated and truncated."""
        return self.path("done"), self.path("terminated"), self.path("truncated")


@dataclass(frozen=True)
class Foreign:
    """How a simulator itself takes actions: its Gymnasium space, or a `Dict` of each group's.

    `found_mask` tells that the mask is not from the simulator's observation space.
    """

    action_space: Any
    agents: Mapping[str, list[Any]] | None = None
    found_mask: bool = False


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
    action_masks: Mapping[Path, Path] = field(default_factory=dict)
    reported: frozenset[Path] = frozenset()
    foreign: Foreign | None = field(default=None, repr=False, compare=False)

    # Flat views for the stepping code, derived once.
    _groups: dict[Path, tuple[int, ...]] = field(init=False, repr=False, compare=False)
    _actions: dict[Path, Spec] = field(init=False, repr=False, compare=False)
    _masks: dict[Path, Path] = field(init=False, repr=False, compare=False)
    _choices: dict[Path, Choices] = field(init=False, repr=False, compare=False)
    _flags: dict[Path, Spec] = field(init=False, repr=False, compare=False)
    _observed: dict[Path, Spec] = field(init=False, repr=False, compare=False)
    _outcome: dict[Path, Spec] = field(init=False, repr=False, compare=False)

    _graph_opaque = True

    def __post_init__(self) -> None:
        groups = self._merge_groups()
        done_groups = tuple(
            replace(group, key=to_path(group.key), shape=groups[to_path(group.key)])
            for group in self.done_groups
        )
        flags: dict[Path, Spec] = dict.fromkeys((DONE, TERMINATED, TRUNCATED), Binary(1))
        active: dict[Path, Spec] = {}
        for group in done_groups:
            active[group.path("active")] = flag = Binary((*groups[to_path(group.key)], 1))
            flags.update(dict.fromkeys(group.flags, flag))
        observations, actions = self.observation.leaves(), self.action.leaves()
        rewards = self.reward.leaves()
        _check_keys(groups, observations, actions, rewards, {**flags, **active})
        for action, mask in self.action_masks.items():
            if action not in actions or mask not in observations:
                raise KeyError(f"{show(mask)} masks {show(action)}, so the specs must keep both.")
        choices = _masks(actions, observations, groups, self.action_masks)
        vars(self).update(
            done_groups=done_groups,
            reported=frozenset(p for p in observations if p in self.reported or ASIDE in p),
            _groups={**groups, **{("next", *path): shape for path, shape in groups.items()}},
            _actions=actions,
            _choices=choices,
            _masks={action: mask for mask, each in choices.items() for action in each.actions},
            _flags=flags,
            _observed={**observations, **active},
            _outcome={**observations, **active, **rewards, **flags},
        )

    def _merge_groups(self) -> dict[Path, tuple[int, ...]]:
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
        groups: dict[Path, tuple[int, ...]] = {}
        for path, shape in sorted(found, key=lambda item: len(item[0])):
            groups[path] = max(groups.get(path, ()), groups.get(path[:-1], ()), shape, key=len)
        return groups

    @property
    def done(self) -> Composite:
        """The flags of the root and of every done group."""
        return self._nest(self._flags)

    def _nest(self, leaves: Mapping[Path, Spec]) -> Composite:
        """A composite of these leaves, in which groups have the shapes that they have here."""
        nested = Composite()
        for path, spec in leaves.items():
            for depth in range(1, len(path)):
                if path[:depth] not in nested:
                    shape = self._groups.get(path[:depth], nested[path[: depth - 1]].shape)
                    nested = nested.set(path[:depth], Composite(shape=shape))
            nested = nested.set(path, spec)
        return nested

    def replace(self, **changes: Any) -> "EnvSpecs":
        """A copy with some fields changed, as in `specs.replace(observation=...)`."""
        return replace(self, **changes)


def _masks(
    actions: Mapping[Path, Spec],
    observations: Mapping[Path, Spec],
    groups: Mapping[Path, tuple[int, ...]],
    declared: Mapping[Path, Path],
) -> dict[Path, Choices]:
    """The declared masks, and those that actors honour unasked, so that random actions do too."""
    covered: dict[Path, dict[Path, Spec]] = {}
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
    groups: Mapping[Path, tuple[int, ...]],
    observations: Mapping[Path, Spec],
    actions: Mapping[Path, Spec],
    rewards: Mapping[Path, Spec],
    flags: Mapping[Path, Spec],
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
