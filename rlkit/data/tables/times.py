"""Time stamps as numbers, from dates in the usual spellings and across a change of the clock."""

from itertools import product

import numpy as np
import polars as pl

from rlkit.data.tables.cells import Cells

SECOND = 10**9
TIME_OF_DAY = r"^\d\d?:\d\d"
_DATES = [
    *(f"%Y{sign}%m{sign}%d" for sign in "-/."),
    *(
        date.replace("%Y", year)
        for date in (
            *("%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y", "%d.%m.%Y"),
            *("%d %B %Y", "%d-%B-%Y", "%B %d, %Y", "%B %d %Y"),
        )
        for year in ("%Y", "%y")
    ),
]
_SAMPLE, _COMMA_SECONDS = 1000, r"(:\d\d),"
_HOURS = ("%H:%M:%S%.f", "%H:%M", "%I:%M:%S%.f %p", "%I:%M %p")
_CLOCKS = ["", *map("".join, product((" ", "T", ", "), _HOURS, ("", "%#z", " %#z", " UTC")))]


def _parse(text: pl.Series, spelling: str, *, exact: bool = True) -> pl.Series:
    stamps = text.str.strptime(pl.Datetime("us"), spelling, strict=False, exact=exact, cache=False)
    # A year of two digits also fits %Y, and nanoseconds reach only so far.
    return stamps.set(~stamps.dt.year().is_between(1700, 2200).fill_null(False), None)


def _read(text: pl.Series, date: str) -> pl.Series:
    """The stamps that have this date. A spreadsheet may leave out a time or its seconds."""
    stamps, zone = pl.Series([None], dtype=pl.Datetime("us")).new_from_index(0, len(text)), None
    while len(unread := (stamps.is_null() & text.is_not_null()).arg_true()):
        first = text.slice(unread[0], 1)
        spellings = (date + clock for clock in (_CLOCKS if "%M" not in date else [""]))
        if not (spelling := next((s for s in spellings if _parse(first, s).count()), None)):
            break
        more = _parse(text, spelling)
        zone = zone or getattr(more.dtype, "time_zone", None)
        stamps = stamps.zip_with(stamps.is_not_null(), more.dt.replace_time_zone(None))
    return stamps.dt.replace_time_zone(zone)


def read_stamps(cells: Cells, date_format: str | None) -> pl.Series:
    """Numbers as they are, and dates as datetimes."""
    values = cells.values
    if values.dtype.is_numeric() or values.dtype == pl.Datetime:
        return values
    text = cells.text()
    if text.head(_SAMPLE).str.contains(_COMMA_SECONDS).any():
        text = text.str.replace(_COMMA_SECONDS, "$1.")
    if text.drop_nulls().head(1).str.contains(TIME_OF_DAY).any():
        text, date_format = "2000-01-01 " + text, None
    first = text.drop_nulls().head(1)
    dates = [date_format] if date_format else _DATES
    fitting = [date for date in dates if _parse(first, date, exact=False).count()] or dates[:1]
    readings = {date: _read(text, date) for date in fitting}
    stamps = max(readings.values(), key=pl.Series.count)
    if (wrong := stamps.is_null() & text.is_not_null()).any():
        cells.refuse(
            wrong,
            "which is not a date like the column's others, or in no spelling that rlkit knows. "
            "Correct it, or pass its spelling, as in date_format='%d.%m.%Y %H:%M'.",
        )
    whole = {date: each for date, each in readings.items() if each.count() == stamps.count()}
    for other in whole.values():
        if not stamps.diff().equals(other.diff()):  # Else it makes no difference.
            ways = " or ".join(f"date_format={date!r}" for date in whole)
            cells.refuse(
                stamps != other, f"which may start with its day or its month. Pass {ways}."
            )
    return stamps


def nanoseconds(cells: Cells, groups: np.ndarray, zone: str | None) -> np.ndarray:
    """Datetimes as a count that runs on evenly, also where the local clock is put back."""
    stamps = cells.values
    times = stamps.dt.epoch("ns").to_numpy()
    if getattr(stamps.dtype, "time_zone", None):
        return times
    order = np.argsort(groups, kind="stable")
    steps = np.where(np.diff(groups[order]), SECOND, np.diff(times[order]))
    if zone is None:
        back = np.flatnonzero(steps < 0)
        if len(back) and ((steps[back] > -3600 * SECOND) & (steps[back] <= -1800 * SECOND)).all():
            raise ValueError(
                f"{cells.locate(order[back[0] + 1])}: {cells.name} goes back by nearly an hour, as "
                "when summer time ends. Name the clock's zone, as in time_zone='Europe/Berlin', or "
                "pass time_zone='UTC' if it never changes."
            )
        return times
    try:
        early, late = (
            stamps.dt.replace_time_zone(zone, ambiguous=which, non_existent="null").dt.epoch("ns")
            for which in ("earliest", "latest")
        )
    except pl.exceptions.PolarsError as error:
        raise ValueError(f"time_zone={zone!r} is not a zone such as 'Europe/Berlin'.") from error
    if early.has_nulls():
        cells.refuse(early.is_null(), f"which the clock in {zone} skipped. Check time_zone=.")
    # Within the hour that comes twice, the rows after the step back are the later ones.
    twice = (early != late).to_numpy()[order]
    turned = np.append(False, (steps <= 0) & twice[1:] & twice[:-1])
    restarts = ~twice | np.append(True, np.diff(groups[order]) != 0)
    rows = np.arange(len(order))
    second = np.empty_like(twice)
    second[order] = np.maximum.accumulate(rows * turned) > np.maximum.accumulate(rows * restarts)
    return np.where(second, late.to_numpy(), early.to_numpy())
