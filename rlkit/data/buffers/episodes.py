"""The episodes in a buffer: the keys that mark them, and the link from each row to the next.

Within a write, a row continues its env's previous row unless a flag, `is_init`, another episode id
or a jump in the observations says otherwise. Between writes, several writers may take turns, so an
env's first row looks for its predecessor among the last rows of all recent writes.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from rlkit._keys import Key, KeyPath, own_path, show, to_path
from rlkit.data.buffers.batches import ITEM, Batch
from rlkit.data.buffers.memory import zeros
from rlkit.data.buffers.ring import Ring, kernels
from rlkit.data.buffers.storages import Storage
from rlkit.data.columns import as_array
from rlkit.data.continuity import FLAGS, TRAJ_IDS, differ, is_out_of_order, observation_paths

_UNDER_NEXT = ("reward", *FLAGS, "discount")
DEFAULT_KEYS: dict[str, Key] = {
    **{name: name for name in (*_UNDER_NEXT, "is_init", "index", "priority_weight", "mask")},
    "traj_ids": TRAJ_IDS,
}

_PATIENCE = 64  # For how many writes the last rows of a write wait to be continued.
_PURPOSE = "Finding episodes for slices or n-step targets"
_WAY_OUT = (
    'Write each env\'s steps in order, as [envs, time] or with a dimension named "time", and one '
    "step of several envs as step.unsqueeze(-1). If an observation differs from the previous "
    "step's next one on purpose, name the keys to compare with continuity_keys=, or none with ()."
)

Signs = dict[KeyPath, tuple[np.ndarray, np.ndarray]]
"""For the ids and each observation, what rows start with and what they leave to a successor."""


def _in_row(name: str, key: Key) -> KeyPath:
    path = to_path(key)
    return ("next", *path) if name in _UNDER_NEXT and path[0] != "next" else path


class RowKeys(dict[str, KeyPath]):
    """The full key in a row for each name that `set_keys` takes. Other names are root keys."""

    def __init__(self, key: Callable[[str], KeyPath], traj_key: KeyPath | None) -> None:
        super().__init__({name: _in_row(name, key(name)) for name in DEFAULT_KEYS})
        # A default key may be absent, but a mistyped one would silently join episodes.
        self._required = {
            name: f"set_keys({name}=...)"
            for name in (*FLAGS, "is_init", "traj_ids")
            if self[name] != _in_row(name, DEFAULT_KEYS[name])
        }
        if traj_key:
            self._required["traj_ids"] = "The sampler's traj_key"

    def __missing__(self, name: str) -> KeyPath:
        return (name,)

    def check_steps(self, batch: Batch) -> None:
        """Refuse rows in which episodes could not be found."""
        for name, purpose in self._required.items():
            batch.tensor(self[name], purpose)
        if isinstance(batch.groups, np.ndarray) and any(() in g for g in batch.groups.flat):
            raise ValueError("Slices and n-step targets need items that are single steps.")

    def check_free(self, batch: Batch, names: Iterable[str]) -> None:
        """Refuse rows with an entry that samples would overwrite with the one of this name."""
        for name in names:
            inner = self[name][1:] if name in _UNDER_NEXT else self[name]
            if _in_row(name, own_path(batch.columns, inner)) in batch.columns:
                rename = f", or choose another key with buffer.set_keys({name}=...)"
                raise ValueError(
                    f"The data holds {show(self[name])}, which samples would overwrite. "
                    f"Rename it{rename if name in DEFAULT_KEYS else ''}."
                )


class Links(NamedTuple):
    """What `EpisodeIndex.find` has read off a batch. The arrays are `[envs, time, ...]`."""

    joined: np.ndarray
    """Which rows continue an episode. For an env's first row: whether it may."""
    running: np.ndarray
    signs: Signs
    ids: np.ndarray | None


class EpisodeIndex:
    """Keeps `ring.ahead` and `ring.behind` up to date."""

    def __init__(self, ring: Ring, compared: Sequence[KeyPath] | None) -> None:
        self._ring, self._compared = ring, compared
        ring.ahead = zeros(ring.capacity, np.int32, "the index of episodes")
        ring.behind = zeros(ring.capacity, np.int32, "the index of episodes")
        # For each number of envs, the last rows of recent writes: see `kernels.find_previous`.
        self._tails: dict[int, np.ndarray] = {}
        self._unhashed: tuple[np.ndarray, np.ndarray | None] | None = None
        self._stranded = 0  # Successive writes of one step in which no row continued another.

    def find(self, batch: Batch, stored: Batch, keys: RowKeys) -> Links:
        """The links of the next write, of which `stored` is the part to keep."""
        shape = batch.envs, batch.steps, -1

        def read(path: KeyPath) -> np.ndarray:
            return as_array(batch.tensor(path, _PURPOSE)).reshape(shape)

        keys.check_steps(batch)
        flags = [read(keys[name]) for name in FLAGS if keys[name] in batch.columns]
        ids = read(keys["traj_ids"]) if keys["traj_ids"] in batch.columns else None
        if not flags and ids is None:
            _refuse_unmarked(batch, keys)
        signs = {} if ids is None else {keys["traj_ids"]: (ids, ids)}
        for path in self._observations(batch, stored):
            signs[path] = read(path), read(("next", *path))
        no = np.zeros((*shape[:2], 1), bool)
        running = _not_all(functools.reduce(np.logical_or, flags or [no]))
        joined = _not_all(read(keys["is_init"]) if keys["is_init"] in batch.columns else no)
        if batch.steps > 1:
            if len(batch.shape) == 1 and not joined.any() and running[:, :-1].all():
                raise ValueError(
                    f"All {batch.steps} rows of this flat batch start an episode, so it looks like "
                    "one step of several envs, but a flat batch is one env's steps in order. "
                    "Write step.unsqueeze(-1)."
                )
            joined[:, 1:] &= running[:, :-1]
            _cut_at_breaks(joined[:, 1:], signs, None if flags else keys["traj_ids"])
        if self._stranded >= _PATIENCE:
            self._stranded = 0
            raise ValueError(
                f"In the last {_PATIENCE} writes no row has continued an episode, although no flag "
                f"ended them: {show(*signs)} did not follow on. {_WAY_OUT}"
            )
        return Links(joined, running, signs, ids)

    def _observations(self, batch: Batch, stored: Batch) -> Sequence[KeyPath]:
        if self._compared is not None:
            for path in self._compared:
                batch.tensor(path, "continuity_keys")
                batch.tensor(("next", *path), "continuity_keys")
            return self._compared
        found = []
        for path in observation_paths(tuple(stored.columns)):
            now, after = stored.columns[path], stored.columns["next", *path]
            alike = isinstance(now, Tensor) and now.dtype is after.dtype
            if alike and now.numel() == after.numel() > 0:
                found.append(path)
        return found

    def record(self, links: Links) -> None:
        """Enter the links of a write, before the ring advances."""
        ring, loops, (envs, steps) = self._ring, kernels(), links.joined.shape
        hashes = np.zeros((2, envs), np.int64)
        for start, end in links.signs.values():
            loops.hash_into(hashes, _as_bytes(start[:, 0]), _as_bytes(end[:, -1]))
        if envs not in self._tails:
            self._tails[envs] = np.full((envs, _PATIENCE, 2), loops.EMPTY)
        tails = self._tails[envs]
        if not links.signs:  # Nothing tells writers apart, so only the latest write is continued.
            tails[:, int(envs == ring.num_envs) :] = loops.EMPTY
        if self._unhashed:
            _trust_unhashed(*self._unhashed, tails, hashes[0], links.ids)
            self._unhashed = None
        previous, stranded = loops.find_previous(
            tails, hashes, links.joined, links.running, ring.written
        )
        loops.link(ring.ahead, ring.behind, ring.written, previous, links.joined)
        self._stranded = self._stranded + 1 if stranded and steps == 1 else 0

    def end(self, slots: Sequence[int]) -> None:
        """Let no later row continue the rows in these slots."""
        waiting = [tails[..., 0] for tails in self._tails.values()]
        for rows in waiting + ([self._unhashed[0]] if self._unhashed else []):
            rows[(rows >= 0) & np.isin(rows % self._ring.capacity, slots)] = kernels().EMPTY

    def state(self) -> dict[str, Any]:
        """What the index holds beside `ring.ahead`, as views."""
        if self._unhashed:
            return {"running": self._unhashed[0] >= 0, "ids": self._unhashed[1]}
        return {"tails": list(self._tails.values())}

    def load(self, state: dict[str, Any]) -> None:
        """Take a ring's saved state, once the ring has its cursor."""
        ring, ahead = self._ring, as_array(state["ahead"])
        ring.ahead[:], ring.behind[:] = 0, 0
        ring.ahead[: len(ahead)] = ahead
        linked = np.flatnonzero(ahead)
        ring.behind[(linked + ahead[linked]) % ring.capacity] = ahead[linked]
        self._tails = {len(tails): as_array(tails).copy() for tails in state.get("tails", ())}
        self._stranded, self._unhashed = 0, None
        if "running" in state:  # Version 0.1 kept the ids of the latest rows, but no observations.
            rows = np.arange(ring.written - ring.num_envs, ring.written)
            ids = None if state["ids"] is None else as_array(state["ids"]).copy()
            self._unhashed = np.where(as_array(state["running"]), rows, kernels().EMPTY), ids


def _trust_unhashed(
    rows: np.ndarray, saved_ids: Any, tails: np.ndarray, hashes: np.ndarray, ids: Any
) -> None:
    """Let the last rows of a state from version 0.1 match whatever has their ids."""
    if len(rows) == len(tails):
        if ids is not None and saved_ids is not None:
            rows = np.where((ids[:, 0] == saved_ids).all(1), rows, kernels().EMPTY)
        tails[:, 0] = np.stack([rows, hashes], 1)


def _not_all(flags: np.ndarray) -> np.ndarray:
    """Where `[envs, time, members]` flags do not hold for every member."""
    return np.logical_not(flags[..., 0] if flags.shape[-1] == 1 else flags.all(-1))


def _as_bytes(rows: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(rows).view(np.uint8)


def _cut_at_breaks(joined: np.ndarray, signs: Signs, flag: KeyPath | None) -> None:
    """Clear `joined` where a sign does not follow on. Ids under `flag` stand in for the flags."""
    running, lost, broken = int(np.count_nonzero(joined)), 0, []
    for path, (start, end) in signs.items():
        breaks = start.shape == end.shape and differ(end[:, :-1], start[:, 1:], joined)
        if count := int(np.count_nonzero(breaks)):
            joined &= ~breaks
            if path == flag:
                running -= count
            else:
                lost += count
                broken.append(path)
    if is_out_of_order(lost, running):
        raise ValueError(
            f"The rows are not in the order of time: after {lost:,} of {running:,} steps that end "
            f"no episode, {show(*broken)} does not follow on. {_WAY_OUT}"
        )


def _refuse_unmarked(batch: Batch, keys: RowKeys) -> None:
    if ITEM in batch.columns:
        raise TypeError(f"{_PURPOSE} needs TensorDicts, but got other objects.")
    raise KeyError(
        f"{_PURPOSE} needs {show(keys['done'])} or {show(keys['traj_ids'])}. The data holds "
        f"{show(*batch.columns)}. Name the flags with buffer.set_keys(done=...), or an episode id "
        "with SliceSampler(traj_key=...)."
    )


def last_steps(
    storage: Storage, paths: list[KeyPath], ring: Ring, keys: RowKeys, traj_ids: Any
) -> list[int]:
    """The slots of the newest step of the episodes with these ids or, without ids, of each env."""
    path = keys["traj_ids"]
    if traj_ids is not None and path in paths:
        slots = ring.by_age(np.arange(ring.size))
        if isinstance(column := storage.read(slots, [path]).get(path), Tensor):
            ids = as_array(column).reshape(ring.size, -1)[:, 0]
            rows = np.flatnonzero(np.isin(ids, as_array(traj_ids)))
            return slots[rows[np.unique(ids[rows], return_index=True)[1]]].tolist()
    return ring.by_age(np.arange(min(ring.num_envs, ring.size))).tolist()
