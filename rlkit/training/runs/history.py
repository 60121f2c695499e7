"""What a run has done so far: its counters, its clock, its episodes and the rows of its metrics."""

import copy
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from statistics import fmean
from typing import Any

import numpy as np
from tensordict import TensorDictBase
from torch import Tensor

from rlkit._keys import KeyPath
from rlkit._tensordicts import flatten, read
from rlkit.envs import EnvSpecs
from rlkit.envs.adapters.batched import FIRST_RETURN
from rlkit.envs.adapters.infos import SUCCESS
from rlkit.envs.layout import METRICS
from rlkit.envs.predictor import MODE
from rlkit.training.distributed.ranks import gather_json
from rlkit.training.runs.loggers import Metrics, column_name, scalars

_STATE = (
    "done", "logged", "saves", "rows", "recent", "dropped", "stale", "compiled", "stopped", "best",
    "failure", "holds_actor", "settings", "built", "behaviour", "act_by",
)  # fmt: skip
_EPISODE_STATE = ("returns", "sums", "longest", "steps", "starts")
_DONE = ("next", "done")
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
        stale: Those that did not fit on the disk. It has their older state, if any.
        compiled: Whether the last process that did any training ran compiled.
        stopped: Whether the run was ended early, by its goal or its callback.
        best: When the best policy was evaluated, and its merit.
        failure: The error that this state was rescued from, until training goes on.
        holds_actor: Whether the run starts with its actor held back.
        settings: Those that the run was trained with.
        built: The settings that the learner held before it was loaded or trained.
        behaviour: A sample of what the saved policy does.
        act_by: How that policy acts, as it was last chosen: "mode" or "sampling".
        outputs: The latest of the updates since the last row. They stay tensors until the next.
        extra: The same for the recipe's own numbers.
    """

    def __init__(self) -> None:
        self.unit = "frames"
        self.parts: list[Any] = []
        self.done = self.logged = self.saves = 0
        self.rows: list[dict[str, float]] = []
        self.episodes = EpisodeStats()
        self.recent: list[float] = []
        self.dropped: list[str] = []
        self.stale: list[str] = []
        self.compiled, self.stopped, self.holds_actor = True, False, False
        self.best: dict[str, Any] | None = None
        self.failure: str | None = None
        self.settings: dict[str, Any] = {}
        self.built: dict[str, float] = {}
        self.behaviour: dict[str, Any] | None = None
        self.act_by = MODE
        self.outputs: dict[Any, Any] = {}
        self.extra: dict[str, Any] = {}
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

    def log(self, outputs: Metrics | None, extra: Mapping[str, Any]) -> None:
        """Keep these values for the next row, in place of earlier ones of the same names."""
        if outputs is not None:
            self.outputs.update(flatten(outputs))
        self.extra.update(extra)

    @property
    def has_unwritten(self) -> bool:
        """Whether anything was logged since the last row."""
        return bool(self.outputs or self.extra)

    @property
    def training_returns(self) -> list[float]:
        """Those of the latest episodes that the collector has played."""
        return (self.recent + self.episodes.returns)[-_RECENT:] if self.unit == "frames" else []

    def add_row(self, evaluation: Mapping[str, float], evaluates: bool) -> dict[str, float]:
        """Make a row of the episodes of all ranks, and the means of their latest scalars.

        Returns the new entries. They join the last row if no turn has passed since. If the run
        `evaluates` along the way, the name `eval_return` is kept for that in every row.
        """
        own = [*self.episodes.take(), scalars(self.outputs), scalars(self.extra)]
        self.outputs, self.extra = {}, {}
        returns, sums, outputs, extra = zip(*gather_json(own), strict=True)
        ended = [value for each in returns for value in each]
        row = {self.unit: self.done, **evaluation, "train_seconds": round(self.train_seconds, 3)}
        if ended:
            row |= {"train_return": fmean(ended), "episodes": len(ended)}
        for name, pairs in _by_name(sums).items():
            if count := sum(count for _, count in pairs):
                row[name] = sum(total for total, _ in pairs) / count
        # Seven digits are those of a float32.
        logged = {n: float(f"{sum(v) / len(v):.7g}") for n, v in _by_name(outputs).items()}
        logged |= {n: sum(v) / len(v) for n, v in _by_name(extra).items()}
        taken = {*row, *self.episodes.columns}
        if evaluates:
            taken.add("eval_return")
        row |= {column_name(name, taken): value for name, value in logged.items()}
        if self.rows and self.logged == self.done:
            del row["train_seconds"]
            self.rows[-1] = self.rows[-1] | row
        else:
            self.rows.append(row)
        self.logged = self.done
        if self.unit == "updates" and evaluation:
            self.recent = [evaluation["eval_return"]]
        self.recent = (self.recent + ended)[-_RECENT:]
        return row

    def state_dict(self) -> dict[str, Any]:
        """All of it, as JSON values and tensors."""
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
        for name in state.keys() & {*_STATE, "outputs", "extra"}:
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


class EpisodeStats:
    """What one rank has seen of its episodes: returns, lengths and the numbers in `info`.

    Attributes:
        returns: Those of the episodes that have ended since the last row of the logs.
        sums: By column, the sum and the count of an `info` metric since that row.
        longest: The steps of the longest episode that has ended.
        steps: How many steps each env has taken.
        starts: For each env, the step at which its episode began.
    """

    def __init__(self) -> None:
        self.returns: list[float] = []
        self.sums: dict[str, list[float]] = {}
        self.longest = self.steps = 0
        self.starts: list[int] = []
        self._return_keys: list[KeyPath] = []
        self._return_at = _DONE
        self._metric_keys: list[KeyPath] = []

    def watch(self, specs: EnvSpecs) -> None:
        """Find out where the batches of an env with these specs report returns and metrics."""
        reported = sorted(specs.reported)
        self._return_keys = [("next", *key) for key in reported if key[-1] == "episode_reward"]
        if FIRST_RETURN in reported:  # It is reset in rounds, which cut its later episodes short.
            self._return_keys, self._return_at = [("next", *FIRST_RETURN)], ("next", "truncated")
        self._metric_keys = [("next", *key) for key in reported if key[:-1] == METRICS]

    @property
    def columns(self) -> tuple[str, ...]:
        """Those that a row has whenever an episode has ended."""
        return ("train_return", "episodes") if self._return_keys else ()

    def restart(self) -> None:
        """Note that all envs start new episodes, and may be another number."""
        self.steps, self.starts = 0, []

    def add(self, batch: TensorDictBase) -> None:
        """Take in a batch. An off-policy run calls this for every frame."""
        done = read(batch, _DONE).numpy(force=True)
        if 1 in done.tobytes():  # For a few flags, `done.any()` takes many times as long.
            self._add_ends(batch, done[..., 0])
        self.steps += done.shape[-2]
        for key in self._metric_keys:
            self._add_metric(key[-1], read(batch, key), done[..., 0])

    def _add_ends(self, batch: TensorDictBase, done: np.ndarray) -> None:
        ends = done if self._return_at is _DONE else read(batch, self._return_at).numpy(force=True)
        if self._return_keys and ends.any():
            ends = ends.reshape(done.shape)
            totals = [read(batch, key).numpy(force=True)[ends] for key in self._return_keys]
            # A group's return is the mean of its agents', and an env's is the sum of its groups'.
            groups = [total.reshape(len(total), -1).mean(1) for total in totals]
            self.returns += np.sum(groups, axis=0).tolist()
        # An episode began at its env's previous end, which is in this batch or in `starts`.
        done = done.reshape(-1, done.shape[-1])
        starts = np.array(self.starts + [0] * (len(done) - len(self.starts)))
        envs, steps = np.divmod(np.flatnonzero(done), done.shape[-1])
        stops, begins = self.steps + steps + 1, starts[envs]
        begins[1:] = np.where(envs[1:] == envs[:-1], stops[:-1], begins[1:])
        self.longest = max(self.longest, int((stops - begins).max()))
        np.maximum.at(starts, envs, stops)
        self.starts = starts.tolist()

    def _add_metric(self, name: str, values: Tensor, done: np.ndarray) -> None:
        """`values` ends in a pair: the number, and whether that step's `info` had it."""
        pairs = values.numpy(force=True)
        last = pairs[done]
        if name == SUCCESS:  # Some envs mention it only when they succeed, so every end counts.
            self._add_to("train_success", last[:, 0].sum(), len(last))
            return
        self._add_to(f"info_{name}", *pairs.reshape(-1, 2).sum(0))
        if len(last):
            self._add_to(f"info_{name}_last", *last.sum(0))

    def _add_to(self, column: str, total: float, count: float) -> None:
        sums = self.sums.setdefault(column, [0.0, 0.0])
        sums[0] += float(total)
        sums[1] += float(count)

    def take(self) -> tuple[list[float], dict[str, list[float]]]:
        """The returns and the sums since the last call."""
        taken = self.returns, self.sums
        self.returns, self.sums = [], {}
        return taken

    def state_dict(self) -> dict[str, Any]:
        """All of it, as JSON values."""
        return {name: copy.deepcopy(getattr(self, name)) for name in _EPISODE_STATE}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The inverse of `state_dict`. Release 0.1 kept only the returns."""
        for name in state.keys() & _EPISODE_STATE:
            setattr(self, name, state[name])
