"""Two faults of auto-reset, in both of which an episode seems to start where the last one ended.

In a leak, the last step's next observation is that of the reset. A filler is a row of its own,
without a reward, from the final observation to that of the reset. If no other step ever leads to a
starting observation, each such match is a fault. In a small world, where steps do, this is a
heuristic: the match must be at every end of a kind, by moves that no other step makes.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from rlkit._keys import KeyPath, show
from rlkit.data.continuity import TERMINATED
from rlkit.data.datasets.audit.chunks import Chunk, chunks, digest, mix
from rlkit.data.datasets.audit.findings import Report
from rlkit.data.datasets.streams import Stream

_ODD_MOVES = 8  # How many moves that no other step makes convict a small world.


class _Matches(NamedTuple):
    """Ends whose next observation is the following row's observation."""

    steps: np.ndarray
    terminated: np.ndarray
    value: np.ndarray
    move: np.ndarray  # A hash of the observation and the next one.
    unpaid: np.ndarray  # The following row has no reward.
    jumps: np.ndarray  # The following row moves further than this one.


def _unpaid(chunk: Chunk) -> np.ndarray:
    """Which rows, with the one after the chunk, have rewards of zero only."""
    rewards = [v for p, v in chunk.arrays.items() if p[0] == "next" and p[-1] == "reward"]
    count = len(next(iter(chunk.arrays.values())))
    return np.logical_and.reduce([np.full(count, bool(rewards)), *(~v.any(1) for v in rewards)])


def _matching(chunk: Chunk, path: KeyPath) -> np.ndarray:
    ends = np.flatnonzero(chunk.end[: chunk.linked])
    return ends[(chunk["next", *path][ends] == chunk.after(path)[ends]).all(1)]


class Resets:
    """Leaked reset observations and filler steps."""

    def __init__(self, report: Report) -> None:
        self.report = report
        self.starts: dict[KeyPath, list[np.ndarray]] = defaultdict(list)
        self.matches: dict[KeyPath, list[tuple[Stream, _Matches]]] = defaultdict(list)
        self.ends = np.zeros(2, np.int64)  # Those with a successor: truncated, and terminated.
        self.pays_always = True

    def see(self, chunk: Chunk) -> None:
        """Note the matches in a chunk."""
        ends, terminated = chunk.end[: chunk.linked], chunk.flag(TERMINATED)
        self.ends += np.bincount(terminated[: chunk.linked][ends], minlength=2)
        unpaid = _unpaid(chunk)
        later = chunk.age > 1
        self.pays_always &= not unpaid[: chunk.size][later].any()
        for path in chunk.observed:
            self.starts[path].append(np.unique(digest(chunk[path][~later & chunk.whole])))
            if len(rows := _matching(chunk, path)):
                before, after = chunk.arrays[path], chunk.arrays["next", *path]
                this, following = (
                    np.abs(after[at].astype(np.float32) - before[at]).sum(1)
                    for at in (rows, rows + 1)
                )
                value = digest(after[rows])
                move, steps = mix(digest(before[rows]), value), chunk.start + rows
                found = steps, terminated[rows], value, move, unpaid[rows + 1], following > this
                self.matches[path].append((chunk.stream, _Matches(*found)))

    def finish(self, streams: list[Stream]) -> None:
        """If there were matches, go through the data again to see whether they are natural."""
        joined = {
            path: _Matches(*map(np.concatenate, zip(*(m for _, m in parts), strict=True)))
            for path, parts in self.matches.items()
        }
        starts = {path: np.concatenate([*self.starts[path], m.value]) for path, m in joined.items()}
        natural = {path: np.zeros(len(m.steps), bool) for path, m in joined.items()}
        steps, to_start = dict.fromkeys(joined, 0), dict.fromkeys(joined, 0)
        carried: dict[KeyPath, bool] = {}
        for chunk in chunks(streams) if joined else ():
            for path, matches in joined.items():
                # The evidence is the steps that are not in question: neither a match, nor the
                # row after one, nor an end that has no successor to match.
                trusted, rows = np.ones(chunk.size + 1, bool), _matching(chunk, path)
                trusted[0] = not chunk.start or carried[path]
                trusted[rows] = trusted[rows + 1] = False
                trusted[chunk.linked : -1] &= ~chunk.end[chunk.linked :]
                carried[path], trusted = trusted[-1], trusted[:-1]
                value = digest(chunk["next", *path][trusted])
                move = mix(digest(chunk[path][trusted]), value)
                natural[path] |= np.isin(matches.move, move)
                steps[path] += len(value)
                to_start[path] += int(np.isin(value, starts[path]).sum())
        for path, matches in joined.items():
            if not steps[path]:
                continue
            faulty = np.full(len(matches.steps), not to_start[path])
            for kind, count in enumerate(self.ends):
                alike = matches.terminated == kind
                if alike.sum() == count and (alike & ~natural[path]).sum() >= _ODD_MOVES:
                    faulty |= alike
            self._add(path, matches, faulty)

    def _add(self, path: KeyPath, matches: _Matches, faulty: np.ndarray) -> None:
        filler = faulty & matches.unpaid
        # Where true steps too can go without a reward, the reset is the longer of the two moves.
        if not self.pays_always and 2 * matches.jumps[filler].sum() <= filler.sum():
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
