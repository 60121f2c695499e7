"""What a run has done so far: its counters, its clock and the rows of its metrics."""

import copy
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from statistics import fmean
from typing import Any

from rlkit.training.distributed.ranks import gather_json
from rlkit.training.runs.episodes import EpisodeStats
from rlkit.training.runs.loggers import Metrics, scalars

_STATE = ("done", "logged", "saves", "rows", "recent", "dropped", "compiled")
_RECENT = 20  # Episodes in the return that the progress bar shows.


class History:
    """It is part of the checkpoint, so a resumed run never depends on its log files.

    Attributes:
        unit: What the run counts: "frames" or "updates".
        parts: The objects of the run. Those that compile have `compile_seconds`.
        done: The frames of all ranks, or the updates, so far.
        logged: What `done` was at the last row.
        saves: How many checkpoints have been written.
        rows: Those of metrics.csv.
        episodes: What this rank has seen of its episodes.
        recent: The latest returns that have been in a row.
        dropped: The names of the parts that the checkpoint leaves out.
        compiled: Whether the last process that did any training ran compiled.
        outputs: Those of the latest update, which stay tensors until a row needs them.
        extra: The recipe's own numbers for the next row.
    """

    def __init__(self) -> None:
        self.unit = "frames"
        self.parts: list[Any] = []
        self.done = self.logged = self.saves = 0
        self.rows: list[dict[str, float]] = []
        self.episodes = EpisodeStats()
        self.recent: list[float] = []
        self.dropped: list[str] = []
        self.compiled = True
        self.outputs: Metrics = {}
        self.extra: Mapping[str, Any] = {}
        self._earlier_compile_seconds = 0.0
        self._origin = time.perf_counter()

    def begin(self, unit: str, parts: Iterable[Any]) -> None:
        """Start the clock, for a loop with these parts."""
        self.unit = unit
        self.parts += parts
        self._origin = time.perf_counter() - self._own_compile_seconds()

    def _own_compile_seconds(self) -> float:
        return sum(getattr(part, "compile_seconds", 0.0) for part in self.parts)

    @property
    def compile_seconds(self) -> float:
        """The time spent on compiling, by this process and those that it continues."""
        return self._earlier_compile_seconds + self._own_compile_seconds()

    @property
    def train_seconds(self) -> float:
        """The rest of their time in the loop, apart from pauses."""
        return time.perf_counter() - self._origin - self._own_compile_seconds()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stop the clock."""
        began = time.perf_counter()
        yield
        self._origin += time.perf_counter() - began

    def add_row(self, evaluation: Mapping[str, float]) -> dict[str, float]:
        """Make a row of the episodes of all ranks, and the means of their latest scalars."""
        own = [*self.episodes.take(), scalars(self.outputs), scalars(self.extra)]
        returns, sums, outputs, extra = zip(*gather_json(own), strict=True)
        ended = [value for each in returns for value in each]
        row = {self.unit: self.done, **evaluation, "train_seconds": round(self.train_seconds, 3)}
        if ended:
            row |= {"train_return": fmean(ended), "episodes": len(ended)}
        for name, pairs in _by_name(sums).items():
            if count := sum(count for _, count in pairs):
                row[name] = sum(total for total, _ in pairs) / count
        for name, values in _by_name(outputs).items():
            row[name] = float(f"{sum(values) / len(values):.7g}")  # The digits of a float32.
        for name, values in _by_name(extra).items():
            row[name] = sum(values) / len(values)
        self.logged = row[self.unit] = self.done
        self.rows.append(row)
        if self.unit == "updates" and evaluation:
            self.recent = [evaluation["eval_return"]]
        self.recent = (self.recent + ended)[-_RECENT:]
        return row

    def state_dict(self) -> dict[str, Any]:
        """All of it, as JSON values."""
        return {
            **{name: copy.copy(getattr(self, name)) for name in _STATE},
            **self.episodes.state_dict(),
            "outputs": scalars(self.outputs),
            "extra": scalars(self.extra),
            "train_seconds": self.train_seconds,
            "compile_seconds": self.compile_seconds,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The inverse of `state_dict`. The clock runs on from where it stood."""
        for name in (*_STATE, "outputs", "extra"):
            setattr(self, name, state[name])
        self.episodes.load_state_dict(state)
        self._earlier_compile_seconds = state["compile_seconds"] - self._own_compile_seconds()
        self._origin += self.train_seconds - state["train_seconds"]


def _by_name(ranks: Sequence[dict[str, Any]]) -> dict[str, list[Any]]:
    """For each name, its values on the ranks that have it."""
    found = defaultdict(list)
    for each in ranks:
        for name, value in each.items():
            found[name].append(value)
    return found
