"""Two faults of auto-reset, in both of which an episode seems to start where the last one ended.

In a leak, the last step's next observation is that of the reset. A filler is a row of its own,
without a reward, from the final observation to that of the reset. In a small world an episode may
also end in a starting state by chance, so a match counts only if the other steps cannot explain it.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from rlkit._keys import Path, show
from rlkit.data.datasets.audit.findings import Report
from rlkit.data.datasets.audit.windows import Window, digest, mix, windows
from rlkit.data.datasets.rows import TERMINATED
from rlkit.data.datasets.streams import Stream

_RARE = 0.01  # If a larger share of steps leads to a starting state, the world is small.
_CHANCE = 1e-6


class _Matches(NamedTuple):
    """Ends whose next observation is the following row's observation."""

    steps: np.ndarray
    terminated: np.ndarray
    value: np.ndarray
    move: np.ndarray  # A hash of the observation and the next one.
    unpaid: np.ndarray  # The following row has no reward.
    jumps: np.ndarray  # The following row moves further than this one.


def _unpaid(window: Window) -> np.ndarray:
    """Which rows, with the one after the window, have rewards of zero only."""
    rewards = [v for p, v in window.arrays.items() if p[0] == "next" and p[-1] == "reward"]
    count = len(next(iter(window.arrays.values())))
    return np.logical_and.reduce([np.full(count, bool(rewards)), *(~v.any(1) for v in rewards)])


def _matching(window: Window, path: Path) -> np.ndarray:
    ends = np.flatnonzero(window.end[: window.linked])
    return ends[(window["next", *path][ends] == window.after(path)[ends]).all(1)]


class Resets:
    """Leaked reset observations and filler steps."""

    def __init__(self, report: Report) -> None:
        self.report = report
        self.starts: dict[Path, list[np.ndarray]] = defaultdict(list)
        self.matches: dict[Path, list[tuple[Stream, _Matches]]] = defaultdict(list)
        self.ends = np.zeros(2, np.int64)  # Those with a successor: truncated, and terminated.
        self.steps = self.unpaid = 0

    def see(self, window: Window) -> None:
        """Note the matches in a window."""
        ends, terminated = window.end[: window.linked], window.flag(TERMINATED)
        self.ends += np.bincount(terminated[: window.linked][ends], minlength=2)
        unpaid = _unpaid(window)
        later = window.age > 1
        self.steps += int(later.sum())
        self.unpaid += int(unpaid[: window.size][later].sum())
        for path in window.observed:
            self.starts[path].append(np.unique(digest(window[path][~later & window.whole])))
            if len(rows := _matching(window, path)):
                before, after = window.arrays[path], window.arrays["next", *path]
                this, following = (
                    np.abs(after[at].astype(np.float32) - before[at]).sum(1)
                    for at in (rows, rows + 1)
                )
                value = digest(after[rows])
                move, steps = mix(digest(before[rows]), value), window.start + rows
                found = steps, terminated[rows], value, move, unpaid[rows + 1], following > this
                self.matches[path].append((window.stream, _Matches(*found)))

    def finish(self, streams: list[Stream]) -> None:
        """If there were matches, go through the data again to see whether they are natural."""
        joined = {
            path: _Matches(*map(np.concatenate, zip(*(m for _, m in parts), strict=True)))
            for path, parts in self.matches.items()
        }
        starts = {path: np.concatenate([*self.starts[path], m.value]) for path, m in joined.items()}
        reached = {path: np.zeros(len(m.steps), bool) for path, m in joined.items()}
        natural = {path: np.zeros(len(m.steps), bool) for path, m in joined.items()}
        steps, to_start = dict.fromkeys(joined, 0), dict.fromkeys(joined, 0)
        carried: dict[Path, bool] = {}
        for window in windows(streams) if joined else ():
            for path, matches in joined.items():
                # The evidence is the steps that are not in question: neither a match, nor the
                # row after one, nor an end that has no successor to match.
                trusted, rows = np.ones(window.size + 1, bool), _matching(window, path)
                trusted[0] = not window.start or carried[path]
                trusted[rows] = trusted[rows + 1] = False
                trusted[window.linked : -1] &= ~window.end[window.linked :]
                carried[path], trusted = trusted[-1], trusted[:-1]
                value = digest(window["next", *path][trusted])
                move = mix(digest(window[path][trusted]), value)
                reached[path] |= np.isin(matches.value, value)
                natural[path] |= np.isin(matches.move, move)
                steps[path] += len(value)
                to_start[path] += int(np.isin(value, starts[path]).sum())
        for path, matches in joined.items():
            if not steps[path]:
                continue
            share = to_start[path] / steps[path]
            faulty = ~reached[path] & (share < _RARE)
            # In a small world, the fault must be at every end of a kind, with moves that no
            # other step makes.
            for kind, count in enumerate(self.ends):
                alike = matches.terminated == kind
                odd = int((alike & ~natural[path]).sum())
                if alike.sum() == count and max(share, _RARE) ** odd < _CHANCE:
                    faulty |= alike
            self._add(path, matches, faulty)

    def _add(self, path: Path, matches: _Matches, faulty: np.ndarray) -> None:
        filler = faulty & matches.unpaid
        # Where rewards of zero are common, the reset is the longer of the two moves.
        if self.unpaid > 0.1 * self.steps and 2 * matches.jumps[filler].sum() <= filler.sum():
            filler[:] = False
        leak_message = (
            f"it is the following episode's first {show(path)}, so the final observation is lost. "
            "Store the observation from before the reset."
        )
        filler_message = (
            "the row starts from the final observation of the episode before and has no reward, "
            "so it stands for a reset and not for a step. Leave it out."
        )
        start = 0
        for stream, part in self.matches[path]:
            own, start = slice(start, start + len(part.steps)), start + len(part.steps)
            leaks = part.steps[(faulty & ~filler)[own]]
            self.report.add("reset-leak", ("next", *path), leak_message, stream, leaks)
            self.report.add("filler", path, filler_message, stream, part.steps[filler[own]] + 1)
