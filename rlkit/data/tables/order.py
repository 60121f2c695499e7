"""Bringing the rows of each episode id together, in the order of time."""

import math
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import polars as pl

from rlkit.data.tables.cells import Cells
from rlkit.data.tables.log import Log
from rlkit.data.tables.options import TableOptions
from rlkit.data.tables.times import SECOND, nanoseconds, read_stamps

_ROUNDED = r"^\d[.,]\d{1,5}E\+[1-9]\d$"
_TOTAL = r"(?i)^(grand )?(totals?|sum|average|mean):?$"
GAP = 1.9  # Of a usual step. One missing row makes it 2.


@dataclass
class Order:
    """The rows of a log in their new order. The masks are for all of them but the last."""

    rows: np.ndarray
    marked: np.ndarray
    """Whether another id follows."""
    gaps: np.ndarray
    """Whether a gap in time follows."""


def sort_rows(log: Log, options: TableOptions, flags: dict[str, np.ndarray]) -> Order:
    """Sort by id, and within an id by time or else as in the files."""
    groups = _groups(log, options)
    if not options.time:
        rows = np.argsort(groups, kind="stable")
        marked = np.diff(groups[rows]) != 0
        return Order(rows, marked, np.zeros_like(marked))
    cells = _stamps([log.take("time", name) for name in log.names["time"]], options)
    dated = cells.values.dtype == pl.Datetime
    times = nanoseconds(cells, groups, options.time_zone) if dated else cells.values.to_numpy()
    if_clock = " If the clock was changed, pass time_zone=." if dated else ""
    ahead = np.diff(groups)
    in_order = ((ahead > 0) | ((ahead == 0) & (np.diff(times) >= 0))).all()
    rows = np.arange(len(times)) if in_order else np.lexsort((times, groups))
    marked, steps = np.diff(groups[rows]) != 0, np.diff(times[rows]) / (SECOND if dated else 1)
    for row in np.flatnonzero((steps == 0) & ~marked)[:1]:
        one, other = rows[row : row + 2].tolist()
        raise ValueError(
            f"{log.locate(other)}: {cells.name} is {cells.values[other]}, a duplicate of the time "
            f"stamp in {log.locate(one)}. Remove one row. If they belong to two episodes, tell "
            "those apart with episode= or episode_scope=." + if_clock
        )
    limit = 1.001 * (options.max_gap or math.inf)  # Rounding in the stamps makes no gap.
    running = ~marked
    for role, values in flags.items():
        running &= ~values[rows[1:] if role == "is_init" else rows[:-1]]
    if options.max_gap is None and running.any():
        usual = np.quantile(steps[running], 0.75, method="lower")
        for row in np.flatnonzero((steps > GAP * usual) & running)[:1]:
            raise ValueError(
                f"{log.locate(rows[row + 1])}: {cells.name} moves on by {steps[row]:.9g}"
                f"{' seconds' * dated}, but usually by at most {usual:g}. If another episode "
                "begins there, add a column that tells them apart to episode=. If rows are "
                f"missing, pass max_gap={1.5 * usual:g} to cut the episode at such a gap, or "
                "max_gap=inf to go on." + if_clock
            )
    return Order(rows, marked, (steps > limit) & ~marked)


def _stamps(parts: list[Cells], options: TableOptions) -> Cells:
    """One column of numbers or datetimes, from a column or from a date's and a time's."""
    for part in parts:
        values = part.values
        missing = values.is_null()
        if values.dtype.is_float():
            missing |= ~values.is_finite()
        if missing.any():
            part.refuse(missing, "but must be a time. Fill it in.")
    cells = parts[0]
    for part in parts[1:]:
        cells = Cells(cells.text() + " " + part.text(), f"{cells.name} {part.name}", part.locate)
    return Cells(read_stamps(cells, options.date_format), cells.name, cells.locate)


def _groups(log: Log, options: TableOptions) -> np.ndarray:
    """For each row, a number that stands for its id and sorts like it."""
    scope, files = options.episode_scope, np.diff(log.starts)
    names = log.names["episode"]
    ids = [_checked(log.take("episode", name), name in log.categories) for name in names]
    if scope in ("file", "run") or not (scope or ids or options.time):
        ids.insert(0, pl.Series(np.arange(len(files)).repeat(files)))
    if not ids:
        return np.zeros(len(log.rows), np.int64)
    frame = pl.DataFrame({str(number): each for number, each in enumerate(ids)})
    runs = (frame.to_struct() if ids[1:] else ids[0]).rle_id().to_numpy().astype(np.int64)
    if scope == "run":
        return runs
    heads = frame[np.flatnonzero(np.diff(runs, prepend=-1))]
    unique = heads.unique(maintain_order=True)
    keys = [_sort_key(column, options) for column in unique]
    if all(key is not None for key in keys):
        unique = unique.sort([*keys, *unique.columns])
    found = heads.join(unique.with_row_index("rank"), on=frame.columns, maintain_order="left")
    return found["rank"].to_numpy().astype(np.int64)[runs]


def _checked(cells: Cells, verbatim: bool) -> pl.Series:
    """Ids, which stay text: 007 is not 7."""
    ids = cells.values
    if ids.has_nulls():
        cells.refuse(ids.is_null(), "but each row needs its episode's id. Fill it in.")
    if ids.dtype != pl.String or verbatim:
        return ids
    unique = ids.unique(maintain_order=True)
    composed = unique.str.normalize("NFC")
    respelled = composed.is_first_distinct() & ~composed.str.to_lowercase().is_first_distinct()
    faults = {
        "which a spreadsheet has rounded. Save the ids as text": unique.str.contains(_ROUNDED),
        "as in a row of totals. Remove the row": unique.str.contains(_TOTAL),
        "another id in another letter case. Spell them alike": respelled,
    }
    for why, faulty in faults.items():
        if faulty.any():
            way_out = f"{why}, or name the column in categories= to take its ids as they are."
            cells.refuse(ids == unique.filter(faulty)[0], way_out)
    return ids if composed.equals(unique) else ids.str.normalize("NFC")


def _sort_key(ids: pl.Series, options: TableOptions) -> pl.Series | None:
    """What to sort ids by. Text keeps the file's order, unless that may be shuffled."""
    cells = Cells(ids, "", str)
    with suppress(ValueError):
        return cells.numbers()
    if not options.time:
        return None
    with suppress(ValueError):
        return read_stamps(cells, options.date_format)
    return ids.str.len_chars()
