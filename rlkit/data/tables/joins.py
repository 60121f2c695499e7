"""Signs that rows which follow each other in a file are not steps that follow each other."""

import re
from contextlib import suppress
from typing import NamedTuple, NoReturn

import numpy as np
import polars as pl

from rlkit.data.tables.cells import Cells
from rlkit.data.tables.log import OBSERVATION, SAMPLE, Log
from rlkit.data.tables.options import TableOptions
from rlkit.data.tables.order import GAP
from rlkit.data.tables.picking import is_clock
from rlkit.data.tables.sheets import fold
from rlkit.data.tables.times import TIME_OF_DAY, read_stamps

# The share of one-row runs from which ids count as taking turns. Two at random make it a half.
_TURNS = 0.25
_FEW_STEPS = 8  # Fewer may form a pattern by chance.
_DAY = 86400
_EPISODE = r"(episode|trajectory|traj|rollout|trial|run)(_?id)?"
_CALENDAR = r"(day|week|month|year)s?"
_CODE = r"^\p{L}+[-_ #]?\d+$"  # Such as K1 and TR-01.


def check_file_order(log: Log, options: TableOptions, rows: np.ndarray, done: np.ndarray) -> None:
    """Refuse episodes whose rows, in the order of the files, may not be consecutive steps."""
    if not (options.episode_scope or options.next_observation):
        _check_returning_ids(log, rows, ~done[:-1])
    if not (columns := log.take_unused()):
        return
    clocks = {}
    for cells in columns:
        if is_clock(cells.name) or not cells.starts_with_number():
            with suppress(ValueError):  # Whatever else it holds, it is not in use.
                clocks[cells.name] = _read_clock(cells, options)
    pairs = _Pairs(log, rows, done)
    if not options.next_observation and len(pairs.before) >= _FEW_STEPS:
        for cells in columns:
            if not (cells.name in clocks or cells.values.has_nulls()):
                pairs.check_ids(cells, list(clocks.values()))
        for clock in clocks.values():
            pairs.check_beat(clock, list(clocks.values()))
    for name in filter(is_clock, clocks):
        back = (np.diff(clocks[name].along(rows)) < 0) & ~done[:-1]
        for row in np.flatnonzero(back)[:1]:
            raise ValueError(
                f"{log.locate(rows[row + 1])}: {name} goes back within an episode. Pass "
                f"time={name!r} to sort by it, episode= to tell episodes apart, or "
                "in_order=True to keep the order of the rows."
            )


def _check_returning_ids(log: Log, rows: np.ndarray, running: np.ndarray) -> None:
    files = np.searchsorted(log.starts, rows, "right")
    moved = running & (np.diff(files) != 0)
    away = running & (np.diff(rows) != 1)
    # Ids that take turns row by row are those of episodes that ran side by side.
    runs = np.diff(np.flatnonzero(np.r_[True, away | ~running, True]))
    if (runs == 1).mean() < _TURNS:
        moved |= away
    for row in np.flatnonzero(moved)[:1]:
        raise ValueError(
            f"{log.locate(rows[row + 1])}: the {' and '.join(log.names['episode'])} of "
            f"{log.locate(rows[row])} comes back. Pass episode_scope='table' if that episode "
            "goes on, and episode_scope='run' or episode_scope='file' if this is a new one."
        )


class _Clock(NamedTuple):
    """An unused column of times. Dates are in seconds, and an empty cell is a NaN."""

    cells: Cells
    times: np.ndarray
    has_date: bool = True
    has_hour: bool = True

    def along(self, rows: np.ndarray) -> np.ndarray:
        """The times of these rows. A time of day runs on past midnight."""
        times = self.times[rows]
        return times if self.has_date else np.unwrap(times, period=_DAY)


def _read_clock(cells: Cells, options: TableOptions) -> _Clock:
    stamps = read_stamps(cells, options.date_format)
    if stamps.dtype != pl.Datetime:
        return _Clock(cells, stamps.to_numpy())
    seconds = stamps.dt.epoch("us").to_numpy() / 1e6
    undated = cells.values.drop_nulls().head(1).cast(pl.String).str.contains(TIME_OF_DAY).any()
    return _Clock(cells, seconds, not undated, bool((seconds[:SAMPLE] % _DAY > 0).any()))


class _Pairs:
    """The pairs of rows, among the first `SAMPLE`, that are about to become transitions."""

    def __init__(self, log: Log, rows: np.ndarray, done: np.ndarray) -> None:
        self._log, sampled = log, rows < SAMPLE
        self._rows, self._episodes = rows[sampled], (done.cumsum() - done)[sampled]
        self._running = np.diff(self._episodes) == 0
        self.before, self.after = self._rows[:-1][self._running], self._rows[1:][self._running]

    def _refuse(self, cells: Cells, where: np.ndarray, why: str) -> NoReturn:
        before, after = (int(rows[where.argmax()]) for rows in (self.before, self.after))
        raise ValueError(
            f"{self._log.locate(after)}: the unused column {cells.name} goes from "
            f"{cells.values[before]} to {cells.values[after]} within an episode, {why}, or "
            "in_order=True if each row is the step after the one before it."
        )

    def check_ids(self, cells: Cells, clocks: list[_Clock]) -> None:
        """Refuse a column that tells apart episodes which ran side by side, or back to back."""
        ids = cells.values.head(SAMPLE).rank("dense").to_numpy().astype(np.int64) - 1
        changes, name = ids[self.before] != ids[self.after], fold(cells.name)
        episode = [*self._log.names["episode"], cells.name]
        way_out = f"Pass episode={episode!r} to tell the episodes apart"
        named = re.fullmatch(_EPISODE, name)
        if changes.mean() > 0.5:
            # An hour or a weekday also comes in turns, but is no code and shares no time stamp.
            coded = named or name.split("_")[-1] == "id" or cells.values.str.contains(_CODE).all()
            stamps = (clock.times for clock in clocks if clock.has_hour)
            tied = any((t[self.before] == t[self.after]).mean() > 1 / 3 for t in stamps)
            if (coded or tied) and self._takes_turns(ids):
                self._refuse(cells, changes, f"and its values take turns. {way_out}")
        elif changes.any() and not re.fullmatch(_CALENDAR, name):
            runs = len(self._rows) - (~changes).sum()
            if self._count(ids) < runs:
                return  # A value comes back, as a mode does.
            if named:
                self._refuse(cells, changes, f"like an episode's id. {way_out}")
            for column in self._log.observation_columns:
                if column.key == OBSERVATION:
                    seen = self._log.arrays[OBSERVATION][:, column.position]
                    moves = seen[self.after] - seen[self.before]
                    if np.where(changes, moves < 0, moves > 0).all():
                        why = f"and {column.name} starts again whenever it changes. {way_out}"
                        self._refuse(cells, changes, why)

    def _takes_turns(self, ids: np.ndarray) -> bool:
        """Whether the ids come back, and each is nearly always followed by the same other one."""
        before, after = ids[self.before], ids[self.after]
        pairs, counts = np.unique(before * SAMPLE + after, return_counts=True)
        most = np.zeros(SAMPLE, np.int64)
        np.maximum.at(most, pairs // SAMPLE, counts)
        return most.sum() > 0.75 * len(before) and 2 * self._count(ids) <= len(self._rows)

    def _count(self, ids: np.ndarray) -> int:
        """How many different ids each episode has, in sum."""
        return len(np.unique(self._episodes * SAMPLE + ids[self._rows]))

    def check_beat(self, clock: _Clock, clocks: list[_Clock]) -> None:
        """Refuse a step back or a gap, if the times are evenly spaced once they are sorted."""
        times = clock.along(self._rows)
        moves = np.diff(times)[self._running]
        ordered = times[np.lexsort((times, self._episodes))]
        # Times of day cannot be sorted, since those of several days would mix.
        beats = np.diff(ordered)[self._running] if clock.has_date else np.abs(moves)
        usual = np.median(beats)
        if not (np.abs(beats - usual) < 0.1 * usual).mean() > 2 / 3:
            return  # Such as the times of events, or a due date.
        if (wrong := (moves < 0) | (moves > GAP * usual)).any():
            dates = [each.cells.name for each in clocks if not (each.has_hour or clock.has_date)]
            time = [*dates[:1], clock.cells.name]
            why = f"unlike its usual step. Pass time={time!r} to sort the rows and find the gaps"
            self._refuse(clock.cells, wrong, why)
