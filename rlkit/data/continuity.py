"""Whether one row continues another, and how an episode that nothing continues is ended.

Within an episode, a step starts at the observation that the step before it reached. That is the
one sign which still holds where flags are missing and the episode ids of two writers collide.
"""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rlkit._keys import KeyPath, own_path, show
from rlkit._tensordicts import Leaves, align
from rlkit.data.columns import Columns, as_array

IS_INIT: KeyPath = ("is_init",)
EPISODE: KeyPath = ("episode",)
TRAJ_IDS: KeyPath = ("collector", "traj_ids")
DONE: KeyPath = ("next", "done")
TERMINATED: KeyPath = ("next", "terminated")
TRUNCATED: KeyPath = ("next", "truncated")
FLAGS = ("done", "terminated", "truncated")

# These may stand at the root and under "next" without being carried from one step to the next.
_NOT_CARRIED = frozenset({*FLAGS, "active", "is_init", "reward", "cost", "action", "state_value"})
_CHUNK = 1 << 22  # Elements that are compared at a time, since the data may be larger than RAM.
_FEW_BREAKS = 8


@functools.lru_cache(maxsize=64)
def observation_paths(paths: tuple[KeyPath, ...]) -> tuple[KeyPath, ...]:
    """Those of `paths` that have a counterpart under "next", which the following step starts at."""
    return tuple(p for p in paths if ("next", *p) in paths and p and p[-1] not in _NOT_CARRIED)


def differ(one: np.ndarray, other: np.ndarray, where: np.ndarray | bool = True) -> np.ndarray:
    """Which rows of two `[..., rows, width]` arrays are unequal, among the rows `where`.

    A NaN differs from nothing, and neither do floats that are only a few bits apart.
    """
    result = np.zeros(one.shape[:-1], bool)
    width, step = one.shape[-1], max(1, _CHUNK * one.shape[-2] // max(1, one.size))
    if one.size <= 1 << 14 and one.tobytes() == other.tobytes():  # The usual, for a few steps.
        return result
    for start in range(0, one.shape[-2], step):
        rows = slice(start, start + step)
        unequal, part = one[..., rows, :] != other[..., rows, :], result[..., rows]
        if width < 64:  # NumPy is slow to reduce short rows, and quick to find a few elements.
            part.flat[np.flatnonzero(unequal) // max(1, width)] = True
        else:
            unequal.any(-1, out=part)
    result &= where
    if one.dtype.kind == other.dtype.kind == "f" and result.any():
        tolerance = min(1e-6, 8 * float(max(np.finfo(one.dtype).eps, np.finfo(other.dtype).eps)))
        suspects = np.argwhere(result)
        for batch in np.array_split(suspects, 1 + len(suspects) * width // _CHUNK):
            a, b = one[*batch.T], other[*batch.T]
            with np.errstate(invalid="ignore", over="ignore"):
                result[*batch.T] = (abs(a - b) > tolerance * np.fmin(abs(a), abs(b))).any(-1)
    return result


def is_out_of_order(breaks: int, running: int) -> bool:
    """Whether rows are shuffled or mixed, if `breaks` of the `running` ones lead nowhere.

    The rest may then follow each other by chance, as discrete observations often do.
    """
    return breaks >= _FEW_BREAKS and 2 * breaks > running


def unflagged_starts(leaves: Leaves, running: Tensor, *more_ids: KeyPath) -> Tensor:
    """Which of the `running` rows, of all but the last, are not continued by the following row.

    That row has `is_init`, another id, or an observation that is not the one that was reached.
    """

    def rows(path: KeyPath) -> np.ndarray:
        return as_array(leaves[path]).reshape(len(running) + 1, -1)

    where = running.numpy(force=True)
    given = flag(leaves, IS_INIT)
    starts = np.zeros_like(where) if given is None else given[1:].numpy(force=True) & where
    ids = [own_path(leaves, path) for path in (EPISODE, TRAJ_IDS, *more_ids)]
    for path in filter(leaves.__contains__, ids):
        starts |= (rows(path)[:-1] != rows(path)[1:]).any(1) & where
    for path in observation_paths(tuple(leaves)):
        now, after = leaves[path], leaves["next", *path]
        if isinstance(now, Tensor) and now.shape == after.shape and now.numel():
            starts |= differ(rows(("next", *path))[:-1], rows(path)[1:], where)
    return torch.from_numpy(starts).to(running.device)


def flag(leaves: Leaves, path: KeyPath) -> Tensor | None:
    """A flag of the root as `[steps]` booleans, if it is there."""
    values = leaves.get(path)
    if values is not None and values.numel() != len(values):
        raise ValueError(
            f"{show(path)} has shape {tuple(values.shape[1:])} in each step, but the root has one "
            "flag for each. Give the TensorDict a batch_size that covers envs and time."
        )
    return None if values is None else values.reshape(-1).to(torch.bool)


def truncate(
    rows: Columns, where: Tensor, flags: Sequence[KeyPath] = (DONE, TERMINATED, TRUNCATED)
) -> Columns:
    """Flat rows in which those `where` are truncated, with their members, unless they have ended.

    `flags` are the keys of the root's "done", "terminated" and "truncated".
    """
    rows = dict(rows)
    cut = _truncate_group(rows, where, *flags)
    for group in {path[:-1] for path in rows if len(path) > 2 and path[0] == "next"}:
        ended = _truncate_group(rows, cut, *((*group, name) for name in FLAGS))
        if isinstance(active := rows.get((*group, "active")), Tensor):
            rows[*group, "active"] = active.masked_fill(align(ended.to(active.device), active), 0)
    return rows


def _truncate_group(
    rows: Columns, where: Tensor, done: KeyPath, terminated: KeyPath, truncated: KeyPath
) -> Tensor:
    """Set one group's flags, and return in which rows any was running."""
    flags = {p: rows[p] for p in (done, terminated, truncated) if isinstance(rows.get(p), Tensor)}
    if terminated not in flags and truncated not in flags:  # A lone "done" reads as a termination.
        return torch.zeros_like(where)
    running = ~torch.stack(torch.broadcast_tensors(*flags.values())).any(0).bool()
    running &= align(where.to(running.device), running)
    for path in flags.keys() - {terminated}:
        rows[path] = rows[path].masked_fill(running, True)
    return running[..., None].flatten(1).any(1)
