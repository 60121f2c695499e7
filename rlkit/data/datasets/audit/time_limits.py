"""Time limits that are marked terminal. Unless the limit is known, this is a heuristic."""

from collections import Counter

import numpy as np

from rlkit._keys import KeyPath
from rlkit.data.continuity import TERMINATED, TRUNCATED
from rlkit.data.datasets.audit.chunks import Chunk
from rlkit.data.datasets.audit.findings import Report
from rlkit.data.datasets.ends import common_limit
from rlkit.data.datasets.streams import Stream

_TALLIES = ("step_count", "episode_reward", "episode_cost")  # They are not the task's own.
_EPISODES = 3  # Fewer episodes have one length by chance.


class Range:
    """The least and greatest value of each element."""

    def __init__(self, width: int) -> None:
        self.low, self.high = np.full(width, np.inf), np.full(width, -np.inf)

    def extend(self, rows: np.ndarray) -> None:
        """Take more rows in."""
        if len(rows):
            self.low = np.fmin(self.low, np.fmin.reduce(rows))
            self.high = np.fmax(self.high, np.fmax.reduce(rows))


class _Cause:
    """Whether an observation shows why episodes terminate. Then they do so by the task's rules."""

    def __init__(self, width: int) -> None:
        self.final, self.other = Range(width), Range(width)
        self.rises, self.falls = np.zeros((2, width), np.int64)
        self.steps, self.arrives = 0, True

    def see(self, before: np.ndarray, after: np.ndarray, terminated: np.ndarray) -> None:
        self.final.extend(after[terminated])
        self.other.extend(after[~terminated])
        self.arrives &= bool((before[terminated] != after[terminated]).any(1).all())
        self.rises += np.count_nonzero(after > before, 0)
        self.falls += np.count_nonzero(after < before, 0)
        self.steps += len(after)

    def shown(self) -> bool:
        final, other = self.final, self.other
        threshold = ((final.low > other.high) | (final.high < other.low)).any()
        clock = max(self.rises.max(), self.falls.max()) == self.steps
        return bool(threshold or clock or (self.arrives and (final.low == final.high).all()))


class TimeLimits:
    """Finds terminations at the longest length, if there are more than the task explains."""

    def __init__(self, report: Report, limit: int | None) -> None:
        self.report, self.limit, self.longest = report, limit, 0
        self.terminated: Counter[int] = Counter()
        self.truncated: Counter[int] = Counter()
        self.suspects: list[tuple[Stream, np.ndarray]] = []
        self.causes: dict[KeyPath, _Cause] = {}

    def see(self, chunk: Chunk) -> None:
        """Count the episodes that end in a chunk."""
        terminated, truncated = chunk.flag(TERMINATED), chunk.flag(TRUNCATED)
        longest = self.limit or max(self.longest, int(chunk.age.max()))
        if longest != self.longest:
            self.longest, self.suspects = longest, []
        self.terminated.update(chunk.age[terminated & ~truncated & chunk.whole].tolist())
        self.truncated.update(chunk.age[truncated & chunk.whole].tolist())
        suspects = terminated & ~truncated & chunk.whole & (chunk.age == longest)
        self.suspects.append((chunk.stream, chunk.steps(suspects)))
        for path in chunk.observed:
            if path[-1] not in _TALLIES:
                cause = self.causes.setdefault(path, _Cause(chunk[path].shape[1]))
                cause.see(chunk[path], chunk["next", *path], terminated)

    def finish(self) -> None:
        """Judge the counts."""
        length, lengths = self.longest, self.terminated
        count, cut = lengths[length], self.truncated[length]
        only_there = count == lengths.total()
        if self.limit or (cut and cut + count >= _EPISODES):  # The limit is known.
            faulty = only_there or common_limit({n: lengths[n] for n in range(1, length + 1)})
        else:
            faulty = count >= _EPISODES and common_limit(lengths) == length
        if not count or not faulty:
            return
        if not (self.limit or (cut > 1 and only_there)) and any(
            cause.shown() for cause in self.causes.values()
        ):
            return
        message = (
            f"the episode ends after exactly {length} steps, which is "
            f"{'the' if self.limit or cut else 'by all signs a'} time limit. Mark it truncated, "
            "or values will not be bootstrapped there."
        )
        for stream, steps in self.suspects:
            self.report.add("time-limit", TERMINATED, message, stream, steps)
