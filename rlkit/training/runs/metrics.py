"""Reading a table of metrics, as a run wrote it or as a spreadsheet saved it again."""

import csv
import re
from collections.abc import Collection, Sequence
from pathlib import Path

_Lines = list[tuple[int, list[str]]]
_GROUPED = r"[-+]?[1-9]\d{{0,2}}({group}\d{{3}})+({point}\d*)?"
_SPACES = re.compile(r"(?<=\d)[\s'’](?=\d{3}(?!\d))")


def read_metrics(
    path: Path, steps: Sequence[str], columns: Collection[str] | None = None
) -> list[dict[str, float]]:
    """The rows, without their empty cells, in the order of the step.

    The step is the first name in `steps` that the header has, and comes first in each row. Apart
    from it, only `columns` are read, or by default all.
    """
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    header, lines, delimiter = _table(path, text, steps)
    spelling = {_plain(name): name for name in (*steps, *(columns or ())) if name not in header}
    header = [spelling.get(_plain(name), name) for name in header]
    step = next(name for name in steps if name in header)
    wanted = [name for name in header if name and (columns is None or name in columns)]
    names = list(dict.fromkeys([step, *wanted]))
    if twice := [name for name in names if header.count(name) > 1]:
        raise ValueError(f"{path} has two columns named {twice[0]!r}. Remove one.")
    points = _decimal_points(header, lines, delimiter)
    rows = []
    for line, cells in lines:
        if any(cells[len(header) :]):
            raise ValueError(f"{path}, line {line}: there are more cells than the header names.")
        found = dict(zip(header, cells, strict=False))
        row = {
            name: _number(found[name], points[name], f"{path}, line {line}: {name}")
            for name in names
            if found.get(name)
        }
        if row and step not in row:
            raise ValueError(f"{path}, line {line}: {step} is empty. Fill it or remove the row.")
        rows += [row] if row else []
    return sorted(rows, key=lambda row: row[step])


def _table(path: Path, text: str, steps: Sequence[str]) -> tuple[list[str], _Lines, str]:
    """The header, the numbered lines under it that hold something, and the delimiter."""
    source = text.splitlines()
    for start, line in enumerate(source):
        for delimiter in ",;\t|":
            header = _cells(line, delimiter)
            if {*map(_plain, steps)} & {*map(_plain, header)}:
                below = enumerate(source[start + 1 :], start + 2)
                lines = [(number, _cells(each, delimiter)) for number, each in below]
                lines = [
                    (number, cells) for number, cells in lines if any(cells) and cells != header
                ]
                return header, lines, delimiter
    raise ValueError(
        f"{path} has no header with a column named {' or '.join(steps)}. If a spreadsheet saved "
        "it, save it again as CSV in UTF-8."
    )


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:  # Not text at all.
        return []
    return [cell.strip() for cell in cells]


def _read(cell: str, point: str) -> float | None:
    """The number, if `cell` is one where `point` marks decimals and the other sign thousands."""
    group = "," if point == "." else "."
    cell = _SPACES.sub("", cell).replace("−", "-")
    if group in cell:
        pattern = _GROUPED.format(group=re.escape(group), point=re.escape(point))
        if not re.fullmatch(pattern, cell):
            return None
        cell = cell.replace(group, "")
    try:
        return int(cell) if re.fullmatch(r"[-+]?\d+", cell) else float(cell.replace(point, "."))
    except ValueError:
        return None


def _decimal_points(header: list[str], lines: _Lines, delimiter: str) -> dict[str, str]:
    """The signs that may mark decimals in each column.

    Cells that can be read in only one way settle it: those of the column, or else of the file.
    """
    settled: dict[str, set[str]] = {name: set() for name in header}
    for _, cells in lines:
        for name, cell in zip(header, cells, strict=False):
            if len(fits := {point for point in ".," if _read(cell, point) is not None}) == 1:
                settled[name] |= fits
    usual = set().union(*settled.values()) or ({"."} if delimiter == "," else {".", ","})
    return {name: "".join(points or usual) for name, points in settled.items()}


def _plain(name: str) -> str:
    return name.lower().replace(" ", "_")


def _number(cell: str, points: str, where: str) -> float:
    readings = {repr(n): n for point in points if (n := _read(cell, point)) is not None}
    if not readings:
        raise ValueError(f"{where} is {cell!r}, which is not a number. Correct or empty the cell.")
    if len(readings) > 1:
        raise ValueError(
            f"{where} is {cell!r}, which may be {' or '.join(sorted(readings))}. Save the file "
            "with decimal points and without thousands separators."
        )
    return next(iter(readings.values()))
