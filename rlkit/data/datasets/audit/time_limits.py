"""Time limits that are marked terminal."""

from collections import Counter

import numpy as np

from rlkit._keys import Path
from rlkit.data.datasets.audit.findings import Report
from rlkit.data.datasets.audit.windows import Window
from rlkit.data.datasets.reading import common_limit
from rlkit.data.datasets.rows import TERMINATED, TRUNCATED
from rlkit.data.datasets.streams import Stream

_TALLIES = ("step_count", "episode_reward", "episode_cost")  # They are not the task's own.
_LONG = 50  # Two episodes this long seldom have one length by chance.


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
        clock = max(self.rises.max(), self.falls.max()) >= 0.99 * self.steps
        return bool(threshold or clock or (self.arrives and (final.low == final.high).all()))


class TimeLimits:
    """Finds terminations at the longest length, if there are more than the task explains."""

    def __init__(self, report: Report, limit: int | None) -> None:
        self.report, self.limit, self.longest = report, limit, 0
        self.terminated: Counter[int] = Counter()
        self.truncated: Counter[int] = Counter()
        self.suspects: list[tuple[Stream, np.ndarray]] = []
        self.causes: dict[Path, _Cause] = {}

    def see(self, window: Window) -> None:
        """Count the episodes that end in a window."""
        terminated, truncated = window.flag(TERMINATED), window.flag(TRUNCATED)
        longest = self.limit or max(self.longest, int(window.age.max()))
        if longest != self.longest:
            self.longest, self.suspects = longest, []
        self.terminated.update(window.age[terminated & ~truncated & window.whole].tolist())
        self.truncated.update(window.age[truncated & window.whole].tolist())
        suspects = terminated & ~truncated & window.whole & (window.age == longest)
        self.suspects.append((window.stream, window.steps(suspects)))
        for path in window.observed:
            if path[-1] not in _TALLIES:
                cause = self.causes.setdefault(path, _Cause(window[path].shape[1]))
                cause.see(window[path], window["next", *path], terminated)

    def finish(self) -> None:
        """Judge the counts."""
        length, lengths = self.longest, self.terminated
        count, cut = lengths[length], self.truncated[length]
        only_there = count == lengths.total()
        enough = 2 if length >= _LONG else 3
        if self.limit or (cut and cut + count >= enough):  # The limit is known.
            faulty = only_there or common_limit({n: lengths[n] for n in range(1, length + 1)})
        else:
            faulty = count >= enough and common_limit(lengths) == length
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
