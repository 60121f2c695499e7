"""What a run has done so far: its counters, its clock and the rows of its metrics."""

import copy
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from statistics import fmean
from typing import Any

from rlkit.training.distributed.ranks import gather_json
from rlkit.training.runs.loggers import Metrics, scalars
from rlkit.training.runs.tallies import Tallies

_KEPT = ("done", "logged", "saves", "rows", "recent", "dropped", "compiled")
_RECENT = 20  # Episodes in the return that the progress bar shows.


class History:
    """It is part of the checkpoint, so a resumed run never depends on its log files.

    Attributes:
        done: The frames of all ranks, or the updates, so far.
        logged: What `done` was at the last row.
        saves: How many checkpoints have been written.
        tallies: What this rank has seen of its episodes.
        recent: The latest returns that have been in a row.
        dropped: The names of the parts that the checkpoint leaves out.
        compiled: Whether the last process that did any training ran compiled.
    """

    def __init__(self, unit: str, compiling: Callable[[], float]) -> None:
        self.unit = unit
        self.done = self.logged = self.saves = 0
        self.rows: list[dict[str, float]] = []
        self.tallies = Tallies()
        self.recent: list[float] = []
        self.dropped: list[str] = []
        self.compiled = True
        self.outputs: Metrics = {}
        self.extra: Mapping[str, Any] = {}
        self._compiling, self._compiled_before = compiling, 0.0
        self._origin = time.perf_counter()

    @property
    def compile_seconds(self) -> float:
        """The time spent on compiling, by this process and those that it continues."""
        return self._compiled_before + self._compiling()

    @property
    def train_seconds(self) -> float:
        """The rest of their time in the loop, apart from pauses."""
        return time.perf_counter() - self._origin - self._compiling()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stop the clock."""
        began = time.perf_counter()
        yield
        self._origin += time.perf_counter() - began

    def add_row(self, **found: float) -> dict[str, float]:
        """Make a row of the episodes of all ranks, and the means of their latest scalars."""
        ranks = gather_json([self.tallies.take(), scalars(self.outputs), scalars(self.extra)])
        row = {self.unit: self.done, **found, "train_seconds": round(self.train_seconds, 3)}
        if returns := [value for each in ranks for value in each[0]["returns"]]:
            row |= {"train_return": fmean(returns), "episodes": len(returns)}
        for name in ranks[0][0]["sums"]:
            total, count = map(
                sum, zip(*(each[0]["sums"].get(name, (0, 0)) for each in ranks), strict=True)
            )
            row |= {name: total / count} if count else {}
        outputs, extra = (_means([each[index] for each in ranks]) for index in (1, 2))
        row |= {name: float(f"{value:.7g}") for name, value in outputs.items()} | extra
        row[self.unit] = self.done
        self.rows.append(row)
        self.logged, self.recent = self.done, (self.recent + returns)[-_RECENT:]
        return row

    def state_dict(self) -> dict[str, Any]:
        """All of it, as JSON values."""
        return {
            **{name: copy.copy(getattr(self, name)) for name in _KEPT},
            **self.tallies.state_dict(),
            "outputs": scalars(self.outputs),
            "extra": scalars(self.extra),
            "train_seconds": self.train_seconds,
            "compile_seconds": self.compile_seconds,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The inverse of `state_dict`. The clock runs on from where it stood."""
        for name in (*_KEPT, "outputs", "extra"):
            setattr(self, name, state[name])
        self.tallies.load_state_dict(state)
        self._compiled_before = state["compile_seconds"] - self._compiling()
        self._origin += self.train_seconds - state["train_seconds"]


def _means(ranks: list[dict[str, float]]) -> dict[str, float]:
    values = {name: [each[name] for each in ranks if name in each] for name in ranks[0]}
    return {name: sum(found) / len(found) for name, found in values.items()}
