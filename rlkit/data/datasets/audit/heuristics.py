"""The checks whose signs clean data can show by chance, each with its guards against that."""

import functools
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from rlkit._keys import KeyPath, show
from rlkit.data.continuity import TERMINATED, TRUNCATED
from rlkit.data.datasets.audit.chunks import Chunk, Report, chunks
from rlkit.data.datasets.ends import common_limit
from rlkit.data.datasets.streams import Stream

_ODD_MOVES = 8  # In a small world, a fault needs this many moves that no other step makes.
_TALLIES = ("step_count", "episode_reward", "episode_cost")  # They are not the task's own.
_EPISODES = 3  # Fewer episodes have one length by chance.
_STEPS = 32  # In a small world, shorter streams are the same by chance.
_EPISODE_STEPS = 8  # So are shorter episodes.
_STARTS = 2  # How many of their first starts two envs must share.
_SPREAD = 0.2  # Of the observations' range. A running normaliser moves a fixed start by less.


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
    """Two faults of auto-reset, in both of which an episode seems to start where the last ended.

    In a leak, the last step's next observation is that of the reset. A filler is a row of its own,
    without a reward, from the final observation to that of the reset. If no other step ever leads
    to a starting observation, each such match is a fault. In a small world, where steps do, the
    match must be at every end of a kind, by moves that no other step makes.
    """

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
            self.starts[path].append(np.unique(_digest(chunk[path][~later & chunk.whole])))
            if len(rows := _matching(chunk, path)):
                before, after = chunk.arrays[path], chunk.arrays["next", *path]
                this, following = (
                    np.abs(after[at].astype(np.float32) - before[at]).sum(1)
                    for at in (rows, rows + 1)
                )
                value = _digest(after[rows])
                move, steps = _mix(_digest(before[rows]), value), chunk.start + rows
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
                value = _digest(chunk["next", *path][trusted])
                move = _mix(_digest(chunk[path][trusted]), value)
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


class _Range:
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
        self.final, self.other = _Range(width), _Range(width)
        self.rises, self.falls = np.zeros((2, width), np.int64)
        self.steps, self.arrives = 0, True

    def see(self, before: np.ndarray, after: np.ndarray, terminated: np.ndarray) -> None:
        self.final.extend(after[terminated])
        self.other.extend(after[~terminated])
        # A table has no final observation, so its last row repeats the one before.
        repeats = (before[terminated] == after[terminated]).all(1)
        self.arrives &= not repeats.any()
        self.rises += np.count_nonzero(after > before, 0)
        self.falls += np.count_nonzero(after < before, 0)
        self.steps += len(after) - int(repeats.sum())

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
            "or values will not be bootstrapped there. If the task does end there, add the time "
            "to the observation."
        )
        for stream, steps in self.suspects:
            self.report.add("time-limit", TERMINATED, message, stream, steps)


@dataclass
class _Env:
    """Hashes of the pieces of episodes in a stream, and its first few starting observations."""

    stream: Stream
    pieces: list[np.ndarray] = field(default_factory=list)  # Rows of last step, length and hash.
    running: int = 0
    starts: list[tuple[int, np.ndarray]] = field(default_factory=list)


class Repeats:
    """Finds identical streams and starts, as of envs with one seed, and episodes that recur."""

    def __init__(self, report: Report) -> None:
        self.report = report
        self.envs: dict[int, _Env] = {}
        self.path: KeyPath | None = None
        self.range: _Range | None = None
        self.continuous = self.starts_vary = False
        self.start: np.ndarray | None = None

    def see(self, chunk: Chunk) -> None:
        """Hash a chunk."""
        if not chunk.observed:
            return
        if self.path is None:  # The widest of the env's own observations stands for them all.
            named = [p for p in chunk.observed if "observation" in p or "pixels" in p]
            self.path = max(named or chunk.observed, key=lambda p: chunk[p].shape[1])
            self.range = _Range(chunk[self.path].shape[1])
        assert self.range is not None
        env, seen = self.envs.setdefault(id(chunk.stream), _Env(chunk.stream)), chunk[self.path]
        self.range.extend(seen)
        if not self.continuous and seen.dtype.kind == "f":
            fractions = seen[(seen != seen.round()).any(1)][:_STEPS]
            self.continuous = len(np.unique(_digest(fractions))) >= max(2, min(_STEPS, chunk.size))
        hashes = _mix(_digest(seen), chunk.age)
        for path in chunk.arrays:
            if "action" in path or path == ("next", *self.path):
                hashes = _mix(hashes, _digest(chunk[path]))
        last = chunk.end | chunk.cut
        last[-1] |= chunk.start + chunk.size == chunk.stream.steps
        sums = np.cumsum(np.append(np.uint64(env.running), hashes))[1:]
        totals = np.diff(np.append(sums[last], sums[-1]), prepend=np.uint64(0))
        columns = chunk.steps(last), chunk.age[last], totals[:-1].view(np.int64)
        env.pieces.append(np.stack(columns, 1))
        env.running = int(totals[-1])
        first = np.flatnonzero((chunk.age == 1) & chunk.whole)
        env.starts += [
            (chunk.start + i, seen[i].copy()) for i in first[: _STARTS - len(env.starts)]
        ]
        if len(first):
            self.start = seen[first[0]].copy() if self.start is None else self.start
            self.starts_vary |= bool((seen[first] != self.start).any())

    def finish(self) -> None:
        """Compare the hashes."""
        envs = list(self.envs.values())
        if len(envs) == 1:
            self._episodes(envs[0])
        streams: dict[bytes, _Env] = {}
        for env in envs:
            other = streams.setdefault(np.concatenate(env.pieces).tobytes(), env)
            if other is not env and (self.continuous or env.stream.steps >= _STEPS):
                self._add(env, np.arange(env.stream.steps), "repeats the stream", other)
        starts: dict[bytes, _Env] = {}
        for env in streams.values():
            if self.continuous and len(env.starts) == _STARTS:
                other = starts.setdefault(b"".join(v.tobytes() for _, v in env.starts), env)
                if other is not env and self._are_random(env, other):
                    steps = np.array([step for step, _ in env.starts])
                    self._add(env, steps, "draws the same random starts as the env", other)

    def _are_random(self, env: _Env, other: _Env) -> bool:
        """Whether the starts differ by more than a running normaliser makes of a fixed one."""
        assert self.range is not None
        (_, first), (step, second) = env.starts
        if step != other.starts[1][0]:
            return bool((first != second).any())
        far = np.abs(first - second) > _SPREAD * (self.range.high - self.range.low)
        return bool(far.any() and first.any())

    def _episodes(self, env: _Env) -> None:
        if not (self.continuous and self.starts_vary and self.path):
            return
        pieces = np.concatenate(env.pieces)
        last, length, hashes = pieces[pieces[:, 1] >= _EPISODE_STEPS].T
        repeats = np.ones(len(hashes), bool)
        repeats[np.unique(hashes, return_index=True)[1]] = False
        message = (
            "the episode that starts here repeats an earlier one exactly. Envs shared a seed, or "
            "data was added twice."
        )
        self.report.add("identical", self.path, message, env.stream, (last - length + 1)[repeats])

    def _add(self, env: _Env, steps: np.ndarray, fault: str, other: _Env) -> None:
        assert self.path is not None
        row = other.stream.index(np.zeros(1, np.int64))[0].tolist()
        message = (
            f"the env {fault} that begins at row {row[0] if len(row) == 1 else tuple(row)}. "
            "Give each env a seed of its own."
        )
        self.report.add("identical", self.path, message, env.stream, steps)


@functools.lru_cache(maxsize=64)
def _weights(count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(2**64, size=count, dtype=np.uint64) | np.uint64(1)


def _mix(one: Any, other: Any) -> np.ndarray:
    """A hash of two arrays of hashes, in which their order counts."""
    mixed = (one * _weights(2)[0]) ^ other.astype(np.uint64)
    return (mixed ^ (mixed >> np.uint64(29))) * _weights(2)[1]


def _digest(rows: np.ndarray) -> np.ndarray:
    """A 64-bit hash of each row."""
    content = np.ascontiguousarray(rows).view(np.uint8)
    words = content if content.shape[1] % 4 else content.view(np.uint32)
    return np.einsum("rw,w->r", words, _weights(words.shape[1]), dtype=np.uint64)
