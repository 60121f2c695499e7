"""The loops that numpy cannot vectorise. Importing this module imports numba."""

import numpy as np
from numpy import ndarray

from rlkit._numba import kernel

FANOUT = 8
"""Children of a node in the sum tree: eight float64 fill one cache line."""


@kernel
def link(ahead: ndarray, depth: ndarray, start: int, lanes: int, joined: ndarray) -> None:
    """Record for new rows whether each continues the row written `lanes` before it."""
    for i in range(len(joined)):
        slot = (start + i) % len(ahead)
        ahead[slot] = depth[slot] = 0
        if joined[i]:
            previous = (slot - lanes) % len(ahead)
            ahead[previous] = lanes
            depth[slot] = min(depth[previous] + 1, 2**31 - 1)


@kernel
def follow(ahead: ndarray, starts: ndarray, length: int) -> tuple[ndarray, ndarray]:
    """The slots of `length` steps from each start, the last repeated, and which are not repeats."""
    slots = np.empty((len(starts), length), np.int64)
    real = np.ones((len(starts), length), np.bool_)
    slots[:, 0] = starts
    for step in range(1, length):
        for i in range(len(starts)):
            slot = slots[i, step - 1]
            real[i, step] = ahead[slot] > 0
            slot += ahead[slot]
            slots[i, step] = slot - len(ahead) if slot >= len(ahead) else slot
    return slots, real


@kernel
def shuffle_next(order: ndarray, start: int, size: int, uniform: ndarray) -> None:
    """Continue a Fisher-Yates shuffle of `order[:size]` from `start`, a step per random number."""
    for i in range(start, start + len(uniform)):
        j = i + int(uniform[i - start] * (size - i))
        order[i], order[j] = order[j], order[i]


@kernel
def refresh(sums: ndarray, lows: ndarray, levels: ndarray, slots: ndarray) -> None:
    """Recompute the ancestors of leaves from their children, so that no rounding adds up."""
    nodes, count = slots.copy(), len(slots)
    for level in range(len(levels) - 1):
        kept = 0
        for i in range(count):
            parent = nodes[i] // FANOUT
            if kept == 0 or nodes[kept - 1] != parent:
                nodes[kept] = parent
                kept += 1
        count = kept
        for i in range(count):
            first = np.uint64(levels[level] + nodes[i] * FANOUT)
            total, low = 0.0, np.inf
            if level == 0:
                for j in range(FANOUT):
                    mass = sums[first + np.uint64(j)]
                    total += max(mass, 0.0)
                    low = min(low, mass if mass > 0 else np.inf)
            else:
                for j in range(FANOUT):
                    total += sums[first + np.uint64(j)]
                    low = min(low, lows[first - np.uint64(levels[1]) + np.uint64(j)])
            sums[levels[level + 1] + nodes[i]] = total
            lows[levels[level + 1] + nodes[i] - levels[1]] = low


@kernel
def assign(sums: ndarray, slots: ndarray, masses: ndarray) -> None:
    """Give each leaf the largest of its new masses, and keep its sign."""
    for slot in slots:
        sums[slot] = np.copysign(0.0, sums[slot])
    for i, slot in enumerate(slots):
        sums[slot] = np.copysign(max(abs(sums[slot]), masses[i]), sums[slot])


@kernel
def descend(sums: ndarray, levels: ndarray, targets: ndarray) -> ndarray:
    """The leaves at these cumulative masses. Whatever the rounding, each has a positive mass."""
    nodes, targets = np.zeros(len(targets), np.int64), targets.copy()
    # Level by level and without branches, so that the cache misses of all queries overlap.
    for level in range(len(levels) - 2, -1, -1):
        for i in range(len(targets)):
            first = np.uint64(levels[level] + nodes[i] * FANOUT)
            child, before, total = 0, 0.0, 0.0
            for j in range(FANOUT):
                mass = max(sums[first + np.uint64(j)], 0.0)
                reached = (mass > 0) & (total <= targets[i])
                child = j if reached else child
                before = total if reached else before
                total += mass
            nodes[i] = nodes[i] * FANOUT + child
            targets[i] -= before
    return nodes


@kernel
def _same(a: ndarray, b: ndarray) -> bool:
    for start in range(0, len(a), 512):  # Blocks vectorise, which an early exit would prevent.
        x, y, differ = a[start : start + 512], b[start : start + 512], False
        for i in range(len(x)):
            differ |= x[i] != y[i]
        if differ:
            return False
    return True


@kernel
def match_frames(before: ndarray, known: ndarray, now: ndarray, after: ndarray) -> ndarray:
    """Find the frames of new rows among their own and those of the env's previous row.

    `now` and `after` are the `[rows, frames, bytes]` observations and next observations.
    `before` has the next observation of each env's last stored row, and `known` its frame ids,
    which are negative if there is none. The result is `[rows, 2 * frames]`: a known id, or `~i`
    for a new frame that first appears at position `i` of the flattened result.
    """
    lanes, count = len(before), now.shape[1]
    ids = np.empty((len(now), 2 * count), np.int64)
    for row in range(len(now)):
        for j in range(2 * count):
            frame = now[row, j] if j < count else after[row, j - count]
            ids[row, j] = ~(row * 2 * count + j)
            # The candidates are the previous row's next frames, then this row's frames before j.
            likeliest = j if j < count else j + 1
            for attempt in range(count + j):
                k = (likeliest + attempt) % (count + j)
                if k >= 2 * count:
                    other, found = after[row, k - 2 * count], ids[row, k - count]
                elif k >= count:
                    other, found = now[row, k - count], ids[row, k - count]
                elif row >= lanes:
                    other, found = after[row - lanes, k], ids[row - lanes, count + k]
                elif known[row, k] >= 0:
                    other, found = before[row, k], known[row, k]
                else:
                    continue
                if _same(frame, other):
                    ids[row, j] = found
                    break
    return ids
