"""The loops that numpy cannot vectorise. Importing this module imports numba."""

import numpy as np
from numpy import ndarray

from rlkit._numba import kernel

FANOUT = 8
"""Children of a node in the sum tree: eight float64 fill one cache line."""

EMPTY, AMBIGUOUS = -1, -2
"""In place of a row's number: no row waits here; one does, but it may have been continued."""


@kernel
def _hash(value: int, content: ndarray) -> int:
    whole = len(content) // 8 * 8
    for word in content[:whole].view(np.int64):
        value = (value ^ (value >> 29) ^ word) * 0x2545F4914F6CDD1D + 1
    for byte in content[whole:]:
        value = (value ^ (value >> 29) ^ byte) * 0x2545F4914F6CDD1D + 1
    return value


@kernel
def hash_into(hashes: ndarray, starts: ndarray, ends: ndarray) -> None:
    """Fold the `[envs, bytes]` that a write starts and ends with into `[2, envs]` hashes."""
    for env in range(len(starts)):
        hashes[0, env] = _hash(hashes[0, env], starts[env])
        hashes[1, env] = _hash(hashes[1, env], ends[env])


@kernel
def find_previous(
    tails: ndarray, hashes: ndarray, joined: ndarray, running: ndarray, first: int
) -> tuple[ndarray, bool]:
    """The row that each env's first step continues, or a negative number. Then its last waits.

    `tails` is `[envs, recent writes, 2]`, newest first: the number of the write's last row, and the
    hash that a successor starts with. The second result says that episodes were running and could
    have been continued, but none was.
    """
    (envs, steps), previous = joined.shape, np.full(len(joined), EMPTY)
    expected = matched = False
    for env in range(envs):
        waiting, found = tails[env], 0
        expected |= joined[env, 0] and waiting[0, 0] != EMPTY
        for age in range(len(waiting) if joined[env, 0] else 0):
            if waiting[age, 0] != EMPTY and waiting[age, 1] == hashes[0, env]:
                # Two writers can be in one discrete state under one id. Then neither is linked,
                # now or later, since it is not known which of them went on.
                previous[env] = AMBIGUOUS if found else waiting[age, 0]
                waiting[age, 0] = AMBIGUOUS if found else EMPTY
                found, matched = found + 1, True
        for age in range(len(waiting) - 1, 0, -1):
            waiting[age, 0], waiting[age, 1] = waiting[age - 1, 0], waiting[age - 1, 1]
        waiting[0, 0] = first + (steps - 1) * envs + env if running[env, -1] else EMPTY
        waiting[0, 1] = hashes[1, env]
    return previous, expected and not matched


@kernel
def link(ahead: ndarray, behind: ndarray, first: int, previous: ndarray, joined: ndarray) -> None:
    """Link `[envs, time]` new rows, numbered from `first`, to the rows that they continue."""
    (envs, steps), capacity = joined.shape, len(ahead)
    slot = first % capacity
    for step in range(steps):
        for env in range(envs):
            if ahead[slot]:  # The row that is overwritten leaves a successor behind.
                behind[(slot + ahead[slot]) % capacity] = 0
            ahead[slot] = behind[slot] = 0
            gap = envs if step else first + env - previous[env]
            if (joined[env, step] if step else previous[env] >= 0) and gap < capacity:
                ahead[slot - gap] = behind[slot] = gap  # A negative index wraps, as the ring does.
            slot = slot + 1 if slot + 1 < capacity else 0


@kernel
def open_slices(
    leaves: ndarray, ahead: ndarray, behind: ndarray, slots: ndarray, length: int
) -> ndarray:
    """Turn positive the leaves of rows that start a run of `length` steps which ends in `slots`.

    `slots` are the newest rows. The result is those, and the older rows whose leaves have changed.
    """
    starts = np.full(len(slots), -1)
    for i, slot in enumerate(slots):
        before = i - behind[slot]
        if 0 <= before < i and starts[before] >= 0:  # The predecessor's run, one step further on.
            start = starts[before] + ahead[starts[before]]
            starts[i] = start if start < len(ahead) else start - len(ahead)
            continue
        steps = 1
        while steps < length and behind[slot]:
            slot, steps = slot - behind[slot], steps + 1
            slot += len(ahead) if slot < 0 else 0
        if steps == length:
            starts[i] = slot
    changed, count = np.empty(2 * len(slots), np.int64), 0
    for start in starts:
        if start >= 0:
            leaves[start] = abs(leaves[start])
            if start - slots[0] + (len(ahead) if start < slots[0] else 0) >= len(slots):
                changed[count], count = start, count + 1
    changed[count : count + len(slots)] = slots
    return changed[: count + len(slots)]


@kernel
def follow(gaps: ndarray, sign: int, starts: ndarray, length: int) -> tuple[ndarray, ndarray]:
    """The slots of `length` steps from each start, the last repeated, and which are not repeats.

    `gaps` and `sign` are a ring's `ahead` and 1, or its `behind` and -1.
    """
    slots = np.empty((len(starts), length), np.int64)
    real = np.ones((len(starts), length), np.bool_)
    slots[:, 0] = starts
    for step in range(1, length):
        for i in range(len(starts)):
            slot = slots[i, step - 1]
            real[i, step] = gaps[slot] > 0
            slot += sign * gaps[slot]
            slots[i, step] = slot if 0 <= slot < len(gaps) else slot - sign * len(gaps)
    return slots, real


@kernel
def number_steps(
    places: ndarray, episodes: ndarray, behind: ndarray, slots: ndarray, cursor: int
) -> int:
    """Enter new rows, oldest first. The search for a free episode goes on from the result.

    `places` has each slot's episode and its step there, from 1. `episodes` has for each how many
    of its rows are held, and its newest step.
    """
    for slot in slots:
        if places[slot, 1]:
            episodes[places[slot, 0], 0] -= 1
        if behind[slot]:
            episode = places[slot - behind[slot], 0]
        else:
            while episodes[cursor, 0]:
                cursor = (cursor + 1) % len(episodes)
            episode, episodes[cursor, 1] = cursor, 0
        episodes[episode, 0] += 1
        episodes[episode, 1] += 1
        places[slot, 0], places[slot, 1] = episode, episodes[episode, 1]
    return cursor


@kernel
def later_steps(
    places: ndarray,
    episodes: ndarray,
    ahead: ndarray,
    slots: ndarray,
    uniform: ndarray,
    share: float,
) -> ndarray:
    """Where `uniform` is below `share`, a step from the slot's own to its episode's newest."""
    found, steps = np.full(len(slots), -1), np.zeros(len(slots), np.int64)
    # Two passes, so that the cache misses of all rows overlap.
    for i, slot in enumerate(slots):
        if uniform[i] < share:
            left = episodes[places[slot, 0], 1] - places[slot, 1]
            steps[i] = min(int(uniform[i] / share * (left + 1)), left)
            # This is the step if the rows of its episode are evenly spaced.
            found[i] = (slot + steps[i] * ahead[slot]) % len(ahead)
    for i, slot in enumerate(slots):
        same = places[found[i], 0] == places[slot, 0]
        if steps[i] and not (same and places[found[i], 1] == places[slot, 1] + steps[i]):
            for _ in range(steps[i]):
                slot = (slot + ahead[slot]) % len(ahead)
            found[i] = slot
    return found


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
    envs, count = len(before), now.shape[1]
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
                elif row >= envs:
                    other, found = after[row - envs, k], ids[row - envs, count + k]
                elif known[row, k] >= 0:
                    other, found = before[row, k], known[row, k]
                else:
                    continue
                if _same(frame, other):
                    ids[row, j] = found
                    break
    return ids
