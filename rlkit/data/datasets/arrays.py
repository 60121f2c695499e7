"""From arrays as people name and keep them to chunks of transitions."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from rlkit._keys import KeyPath, show, suggest
from rlkit.data.continuity import DONE, FLAGS, IS_INIT, TERMINATED, TRUNCATED
from rlkit.data.datasets.ends import (
    LoadOptions,
    Signs,
    compare_steps,
    settle_ends,
    settle_goal_flags,
)
from rlkit.data.datasets.info import CUT_REWARD
from rlkit.data.datasets.rows import Chunks, row_bytes, spans

# For each role, tiers of names. A later tier counts only if no name of an earlier one is there.
_SPELLINGS = {
    "observation": ["observations observation obs", "states state"],
    "next_observation": [
        "next_observations next_observation next_obs next/observation observations_next obs_next "
        "new_obs obs2",
        "next_states next_state",
    ],
    "action": ["actions action acts act"],
    "reward": ["next/reward", "rewards reward rews rew"],
    "cost": ["next/cost", "costs cost"],
    "terminated": [
        "next/terminated",
        "terminals terminal terminations termination terminated terminateds",
    ],
    "truncated": [
        "next/truncated",
        "timeouts timeout truncations truncation truncated truncateds",
    ],
    "done": ["next/done", "dones done episode_terminals"],
    "is_init": ["is_init episode_starts"],
    "episode": ["episode episode_ids episode_id traj_ids", "collector/traj_ids"],
    "source": ["source"],
}
_REQUIRED = ("observation", "action", "reward")
# These may stand for terminations, though not plainly enough to be read as such.
_LIKE_TERMINALS = re.compile(r"(.*[_/])?(term|done).*|masks?|discounts?", re.IGNORECASE)
_MARKS = (*FLAGS, "is_init")
_RESERVED = {*_SPELLINGS, "next"} - {"observation", "episode", "source", "cost"}
_ONE_NUMBER = (*_MARKS, "reward", "cost", "episode", "source")


def _under(name: str, names: Iterable[str]) -> list[str]:
    """The entry `name`, or the entries of the group `name`."""
    return [each for each in names if each == name or each.startswith(f"{name}/")]


def _find_roles(names: list[str], keys: Mapping[str, str], where: str) -> dict[str, list[str]]:
    """For each role that is filled, the entries or groups that are spelled like it.

    `names` are paths joined by "/". `keys` overrules the spellings, and may add roles.
    """
    parts = [name.split("/") for name in names]
    present = list(dict.fromkeys("/".join(each[:depth]) for each in parts for depth in (1, 2)))
    tops = ", ".join(dict.fromkeys(each[0] for each in parts)) or "nothing"
    for role, name in keys.items():
        if not _under(name, names):
            raise KeyError(
                f"{where} has no {name!r}, which keys names for {role!r}."
                f"{suggest(name, present)} It holds {tops}."
            )
    roles = {}
    free = [name for name in present if name not in keys.values()]
    for role, tiers in _SPELLINGS.items():
        hits = ([name for name in free if name.lower() in tier.split()] for tier in tiers)
        if found := next(filter(None, hits), None):
            roles[role] = found
    roles |= {role: [name] for role, name in keys.items()}
    # Beside observations, states are a simulator's, and so are next states.
    spelled = [roles.get(role, [""])[0].lower() for role in ("observation", "next_observation")]
    if "state" in spelled[1] and "state" not in spelled[0] and "next_observation" not in keys:
        del roles["next_observation"]
    for role in _REQUIRED:
        if role not in roles:
            raise KeyError(
                f"{where} has no {role}s. It holds {tops}. Name the entry, as in "
                f"keys={{{role!r}: 'NAME'}}. A group for each episode goes to from_episodes."
            )
    return roles


class Entries(NamedTuple):
    """Arrays that are opened by name, and the words for their origin."""

    names: list[str]
    fetch: Callable[[str], Any]
    where: str
    one_episode: bool = False


@dataclass
class Column:
    """An entry of the source. `array` has a shape and a dtype, and is read by slices."""

    role: str
    name: str
    path: KeyPath
    array: Any


class StepArrays:
    """Arrays with one row for each step: several episodes back to back, or one.

    Every kind of source is brought into this form. With `typed`, a space has fixed the shapes and
    dtypes of observations and actions.
    """

    def __init__(self, entries: Entries, options: LoadOptions, *, typed: bool = False) -> None:
        names, fetch, where, self.one_episode = entries
        self.options, self.where, self.typed = options, where, typed
        self.columns: list[Column] = []
        for role, spelled in _find_roles(names, options.keys, where).items():
            if role in ("episode", "source") and role not in options.keys:
                spelled = [n for n in spelled if n in names and not self._is_note(role, fetch(n))]
                if not spelled:
                    continue
            first, *others = (self._open(role, name, entries) for name in spelled)
            for name, other in zip(spelled[1:], others, strict=True):
                if len(first) != len(other) or not all(map(_equal, first, other)):
                    raise ValueError(
                        f"{where} has both {spelled[0]!r} and {name!r}, and they differ. Choose "
                        f"one, as in keys={{{role!r}: {name!r}}}."
                    )
            self.columns += first
        observed = {column.path for column in self._of("observation")}
        for column in self._of("source", "cost"):
            if (column.role,) in observed:
                raise ValueError(
                    f"{where} has the observation {column.role!r} beside {column.name!r}, and a "
                    "transition has one key for both. Rename one."
                )
        self.steps = self._count_steps()
        if not self.one_episode:
            options.scratch.check(self.sizes())
        self.pairs = self._pair_observations()
        self.rounded = np.zeros(self.steps, bool)  # Rows that lead to the next up to rounding.
        signs = self._signs(names)
        self.after_end = settle_goal_flags(signs, options)
        self.terminated, self.done = settle_ends(signs, options)
        self.ends = np.flatnonzero(self.done)
        self._check_observations()

    def _is_note(self, role: str, array: Any) -> bool:
        """Whether an entry with the name of an id only describes the whole source."""
        if array.dtype.kind in "biuf":
            return not (self.one_episode or array.shape)
        return self.one_episode or role == "source" or not array.shape

    def _open(self, role: str, group: str, entries: Entries) -> list[Column]:
        columns = []
        for name in _under(group, entries.names):
            array, inner = entries.fetch(name), tuple(name[len(group) :].split("/")[1:])
            if array.dtype.kind not in "biuf" or array.shape is None:
                raise ValueError(
                    f"{self.where} has {name!r} of dtype {array.dtype}, but it must hold numbers "
                    "of one shape in every step."
                )
            if role in _ONE_NUMBER and (inner or math.prod(array.shape[1:]) != 1):
                raise ValueError(
                    f"{self.where} has {name!r} of shape {array.shape}, but a step has one "
                    f"{role}: the shape must be (N,) or (N, 1)."
                    + ("" if self.one_episode else " For other layouts, use from_episodes.")
                )
            path = (role, *inner)
            if role.endswith("observation") and role in _SPELLINGS:
                if inner and inner[0] in _RESERVED:
                    raise ValueError(
                        f"{self.where} has the observation {name!r}, but a transition uses the "
                        f"key {inner[0]!r} for something else. Rename it."
                    )
                path = inner or ("observation",)
                if role == "next_observation":
                    path = ("next", *path)
            elif role in ("reward", "cost"):
                path = ("next", role)
            if role == "next" or any(other.path[:1] == path for other in self.columns):
                raise ValueError(f"keys names {role!r}, which a transition uses already.")
            columns.append(Column(role, name, path, array))
        return columns

    def _of(self, *roles: str) -> list[Column]:
        return [column for column in self.columns if column.role in roles]

    def _count_steps(self) -> int:
        action = self._of("action")[0]
        steps = action.array.shape[0] if action.array.shape else 0
        if not steps:
            raise ValueError(f"{self.where} has no steps: {action.name!r} has no rows.")
        for column in self.columns:
            shape, role = column.array.shape, column.role
            one_value = self.one_episode and not shape
            if one_value and role in _MARKS:  # One flag tells of the episode's end.
                column.array = np.append(np.zeros(steps - 1), column.array[()])
            elif one_value and (role in ("episode", "source") or role not in _SPELLINGS):
                column.array = np.broadcast_to(column.array, steps)
            elif not shape or (shape[0] != steps and role != "observation"):
                raise ValueError(
                    f"{self.where} has {steps:,} rows of {action.name!r}, but "
                    f"{shape[0] if shape else 0:,} of {column.name!r}. They need one row for each "
                    "step." + ("" if self.one_episode else " For other layouts, use from_episodes.")
                )
        return steps

    def sizes(self) -> dict[str, int]:
        """About how many bytes each entry will take, at least."""
        twice = not self._of("next_observation")
        return {
            repr(column.name): math.prod(column.array.shape)
            * min(4, column.array.dtype.itemsize)
            * (1 + (twice and column.role == "observation"))
            for column in self.columns
        }

    def _locate(self, row: int, *, with_finals: bool = False) -> str:
        if self.one_episode:
            return f"row {row}"
        ends = self.ends + np.arange(1, len(self.ends) + 1) * with_finals
        return f"row {row} (episode {np.searchsorted(ends, row)})"

    def _flag(self, column: Column) -> np.ndarray:
        values = np.asarray(column.array[:]).reshape(-1)
        if len(bad := np.flatnonzero((values != 0) & (values != 1))):
            raise ValueError(
                f"{self.where} has {values[bad[0]]} in {column.name!r} at row {bad[0]}, but a flag "
                "is 0 or 1."
            )
        return values.astype(bool)

    def _signs(self, names: list[str]) -> Signs:
        marks = [self._flag(column)[1:] for column in self._of("is_init")]
        for column in self._of("episode", "source"):
            ids = np.asarray(column.array[:]).reshape(-1)
            marks.append(ids[:-1] != ids[1:])
        used = {column.name for column in self.columns}
        spare_rows = self._of("observation")[0].array.shape[0] > self.steps
        return Signs(
            where=self.where,
            steps=self.steps,
            flags={column.role: self._flag(column) for column in self._of(*FLAGS)},
            names={column.role: column.name for column in self.columns},
            marked=np.logical_or.reduce(marks) if marks else None,
            find_jumps=self._find_jumps if self.pairs else None,
            has_final_observations=bool(self.pairs) or spare_rows,
            one_episode=self.one_episode,
            unread=[name for name in names if _LIKE_TERMINALS.fullmatch(name) and name not in used],
        )

    def _pair_observations(self) -> list[tuple[Column, Column]]:
        """Each observation with its next observation, if there are such."""
        now = {column.path: column for column in self._of("observation")}
        after = {column.path[1:]: column for column in self._of("next_observation")}
        if after and now.keys() != after.keys():
            raise ValueError(
                f"{self.where} has {show(*sorted(now.keys() ^ after.keys()))} in only one of its "
                "observations and next observations."
            )
        for path, column in after.items():
            shapes = now[path].array.shape, column.array.shape
            if shapes[0][0] != shapes[1][0] or (shapes[0][1:] or (1,)) != (shapes[1][1:] or (1,)):
                raise ValueError(
                    f"{self.where} has {now[path].name!r} of shape {shapes[0]}, but "
                    f"{column.name!r} of shape {shapes[1]}. They need one row for each step."
                )
        return [(now[path], column) for path, column in after.items()]

    def _find_jumps(self) -> np.ndarray:
        """The rows whose next observation is not the following row's observation."""
        jumps = np.zeros(self.steps - 1, bool)
        for now, after in self.pairs:
            floats = [c.array.dtype for c in (now, after) if c.array.dtype.kind == "f"]
            precision = max(float(np.finfo(dtype).eps) for dtype in (np.float32, *floats))
            for start, stop in spans(self.steps - 1, row_bytes([now.array])):
                seen = self._convert(now, start, stop + 1).reshape(stop + 1 - start, -1)
                reached = self._convert(after, start, stop).reshape(stop - start, -1)
                jumped, rounded = compare_steps(seen, reached, precision)
                jumps[start:stop] |= jumped
                self.rounded[start:stop] |= rounded
        return jumps

    def _check_observations(self) -> None:
        first = self._of("observation")[0]
        self.with_finals = first.array.shape[0] == self.steps + len(self.ends)
        for column in self._of("observation"):
            if column.array.shape[0] != self.steps + len(self.ends) * self.with_finals:
                raise ValueError(
                    f"{self.where} has {column.array.shape[0]:,} rows of {column.name!r}, but "
                    f"{self.steps:,} of {self._of('action')[0].name!r}. Observations need one "
                    "row for each step, and may have one more for each episode: "
                    f"{self.steps + len(self.ends):,} in all."
                )

    def _convert(self, column: Column, start: int, stop: int) -> np.ndarray:
        """Rows in the shape and dtype that an env would give them."""
        rows = np.asarray(column.array[start:stop])
        if self.typed and column.role in ("observation", "action"):
            return rows
        if column.role == "source":
            return rows.reshape(-1).astype(np.int64)
        if rows.dtype.kind == "f" or column.role in ("reward", "cost"):
            with np.errstate(over="ignore"):
                rows = rows.astype(np.float32, copy=False)
            return rows.reshape(-1, 1) if rows.ndim == 1 or column.role in _ONE_NUMBER else rows
        if rows.dtype.kind == "b":
            return rows
        if rows.shape[1:] in ((), (1,)):
            return rows.reshape(-1).astype(np.int64, copy=False)
        pixels = rows.dtype == np.uint8 and column.role != "action"
        return rows if pixels else rows.astype(np.int64, copy=False)

    def _read(self, column: Column, start: int, stop: int) -> np.ndarray:
        rows = self._convert(column, start, stop)
        if self.options.check and rows.dtype.kind == "f" and not np.isfinite(rows).all():
            index = np.argwhere(~np.isfinite(rows))[0]
            row = start + int(index[0])
            value = np.asarray(column.array[row : row + 1]).reshape(rows.shape[1:])[*index[1:]]
            finals = self.with_finals and column.role == "observation"
            raise ValueError(
                f"{self.where} has {value} in {column.name!r} at "
                f"{self._locate(row, with_finals=finals)}, which is not a finite float32. "
                "Pass check=False to load it anyway, and audit it to list all such rows."
            )
        return rows

    def chunks(self) -> Chunks:
        """The transitions, without the numbers of their episodes."""
        stored = [c for c in self.columns if c.role not in (*_MARKS, "episode")]
        self.options.leave_out(self.where, "late", np.flatnonzero(self.after_end).tolist())
        if not (self.with_finals or self.pairs):
            lost, alone = self.done & ~self.terminated & ~self.after_end, np.roll(self.done, 1)
            for why, rows in {"cut": lost & ~alone, "alone": lost & alone}.items():
                self.options.leave_out(self.where, why, np.flatnonzero(rows).tolist())
        for start, stop in spans(self.steps, row_bytes(c.array for c in stored)):
            rows = np.arange(start, stop)
            done, terminated = self.done[start:stop], self.terminated[start:stop]
            # Without next observations, those of a row are `seen[index]` and `seen[index + step]`.
            first, index = start, rows - start
            step: Any = 1
            keep: Any = (
                ~self.after_end[start:stop] if self.after_end[start:stop].any() else slice(None)
            )
            cut_rewards = np.zeros(len(rows), np.float32)
            if self.with_finals:
                index = rows + np.searchsorted(self.ends, rows)
                first, index = index[0], index - index[0]
            elif not self.pairs:
                # The observation after an episode's last step is lost. A terminal step needs none
                # and keeps its own. Any other is left out, and the step before it is truncated.
                step, keep = ~done, np.flatnonzero(~done | terminated)
                following = np.minimum(rows + 1, self.steps - 1)
                cut = ~done & self.done[following] & ~self.terminated[following]
                paid = self._read(self._of("reward")[0], start, following[-1] + 1)
                cut_rewards[cut], done = paid[following[cut] - start, 0], done | cut
            arrays = {CUT_REWARD: cut_rewards}
            for column in stored:
                if column.role == "observation" and not self.pairs:
                    seen = self._read(column, first, first + index[-1] + 2)
                    arrays[column.path] = seen[index]
                    arrays["next", *column.path] = seen[index + step]
                else:
                    arrays[column.path] = self._read(column, start, stop)
            # Whatever reads a dataset takes an unequal observation for a break in the episode.
            if len(rounded := np.flatnonzero(self.rounded[start:stop] & ~done)):
                for now, after in self.pairs:
                    arrays[after.path] = arrays[after.path].copy()
                    arrays[after.path][rounded] = self._convert(now, start + 1, stop + 1)[rounded]
            arrays[IS_INIT] = self.done[rows - 1, None]  # The last row is always an end.
            arrays[TERMINATED] = terminated[:, None]
            arrays[TRUNCATED] = (done & ~terminated)[:, None]
            arrays[DONE] = done[:, None]
            kept = {
                path: np.require(array[keep], None, ["C", "W"]) for path, array in arrays.items()
            }
            if len(kept[DONE]):
                yield self.where, {path: torch.from_numpy(array) for path, array in kept.items()}


def _equal(one: Column, other: Column) -> bool:
    first, second = one.array, other.array
    if one.path != other.path or first.shape[:1] != second.shape[:1]:
        return False
    parts = spans(first.shape[0], row_bytes([first])) if first.shape else None
    return all(
        np.array_equal(np.ravel(first[part]), np.ravel(second[part]), equal_nan=True)
        for part in ([()] if parts is None else [slice(*span) for span in parts])
    )
