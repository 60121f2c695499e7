"""Whether one row continues another.

Within an episode, a step starts at the observation that the step before it reached. That is the
one sign which still holds where flags are missing and the episode ids of two writers collide.
"""

import functools

import numpy as np

from rlkit._keys import KeyPath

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
