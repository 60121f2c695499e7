"""Envs and episodes that repeat others, as when envs share a seed.

The comparisons are exact. Whether a repeat can be chance is a heuristic, by the limits below.
"""

from dataclasses import dataclass, field

import numpy as np

from rlkit._keys import KeyPath
from rlkit.data.datasets.audit.chunks import Chunk, digest, mix
from rlkit.data.datasets.audit.findings import Report
from rlkit.data.datasets.audit.time_limits import Range
from rlkit.data.datasets.streams import Stream

_STEPS = 32  # In a small world, shorter streams are the same by chance.
_EPISODE_STEPS = 8  # So are shorter episodes.
_STARTS = 2
_SPREAD = 0.2  # Of the observations' range. A running normaliser moves a fixed start by less.


@dataclass
class _Env:
    """Hashes of the pieces of episodes in a stream, and its first few starting observations."""

    stream: Stream
    pieces: list[np.ndarray] = field(default_factory=list)  # Rows of last step, length and hash.
    running: int = 0
    starts: list[tuple[int, np.ndarray]] = field(default_factory=list)


class Repeats:
    """Identical streams, identical starts, and the same episodes over again in one stream."""

    def __init__(self, report: Report) -> None:
        self.report = report
        self.envs: dict[int, _Env] = {}
        self.path: KeyPath | None = None
        self.range: Range | None = None
        self.continuous = self.starts_vary = False
        self.start: np.ndarray | None = None

    def see(self, chunk: Chunk) -> None:
        """Hash a chunk."""
        if not chunk.observed:
            return
        if self.path is None:  # The widest of the env's own observations stands for them all.
            named = [p for p in chunk.observed if "observation" in p or "pixels" in p]
            self.path = max(named or chunk.observed, key=lambda p: chunk[p].shape[1])
            self.range = Range(chunk[self.path].shape[1])
        assert self.range is not None
        env, seen = self.envs.setdefault(id(chunk.stream), _Env(chunk.stream)), chunk[self.path]
        self.range.extend(seen)
        if not self.continuous and seen.dtype.kind == "f":
            fractions = seen[(seen != seen.round()).any(1)][:_STEPS]
            self.continuous = len(np.unique(digest(fractions))) >= max(2, min(_STEPS, chunk.size))
        hashes = mix(digest(seen), chunk.age)
        for path in chunk.arrays:
            if "action" in path or path == ("next", *self.path):
                hashes = mix(hashes, digest(chunk[path]))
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
