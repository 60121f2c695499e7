"""Reading a table of metrics, as a run wrote it or as a spreadsheet saved it again."""

import csv
import re
from collections.abc import Collection, Sequence
from pathlib import Path

_DELIMITER = r"[,;\t|]"
_NUMBER = r"[-+]?(([1-9]\d{{0,2}}([{groups}]\d{{3}})+|\d+)([{mark}]\d*)?|[{mark}]\d+)(e[-+]?\d+)?"
# By its decimal mark, what a number looks like, and the signs that may group its thousands.
_GROUPS = {".": ", '’\xa0\u202f", ",": ". '’\xa0\u202f"}
_NUMBERS = {
    mark: re.compile(_NUMBER.format(mark=mark, groups=groups) + "|[-+]?inf|nan", re.IGNORECASE)
    for mark, groups in _GROUPS.items()
}


def read_metrics(
    path: Path, steps: Sequence[str], columns: Collection[str] | None = None
) -> list[dict[str, float]]:
    """The rows, without their empty cells, in the order of the step.

    The step is the first name in `steps` that the header has, and comes first in each row. Apart
    from it, only `columns` are read, or by default all.
    """
    header, lines, delimiter = _read_cells(path, steps)
    spelled = {name.lower(): name for name in (*steps, *(columns or ())) if name not in header}
    header = [spelled.get(name.lower().replace(" ", "_"), name) for name in header]
    step = next(name for name in steps if name in header)
    wanted = [name for name in header if name and (columns is None or name in columns)]
    if twice := [name for name in (step, *wanted) if header.count(name) > 1]:
        raise ValueError(f"{path} has two columns named {twice[0]!r}. Remove one.")
    places = {name: header.index(name) for name in (step, *wanted)}
    marks, rows = _decimal_marks(lines, delimiter), []
    for line, cells in lines.items():
        row = {
            name: _number(cells[place], marks, f"{path}, line {line}: {name}")
            for name, place in places.items()
            if cells[place]
        }
        if step in row:
            rows.append(row)
        elif row:
            raise ValueError(f"{path}, line {line}: {step} is empty. Fill it or remove the row.")
    return sorted(rows, key=lambda row: row[step])


def _read_cells(path: Path, steps: Sequence[str]) -> tuple[list[str], dict[int, list[str]], str]:
    """The header, which is the first line to name a step; the lines under it; and the delimiter."""
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    step = "|".join(map(re.escape, steps))
    pattern = rf'^(?:.*?({_DELIMITER}))??[ "]*(?:{step})[ "]*(?:({_DELIMITER})|$)'
    if not (found := re.search(pattern, text, re.IGNORECASE | re.MULTILINE)):
        raise ValueError(
            f"{path} has no header with a column named {' or '.join(steps)}. If a spreadsheet "
            "saved it, save it again as CSV in UTF-8."
        )
    delimiter, title_lines = found[2] or found[1] or ",", text.count("\n", 0, found.start())
    table = text[found.start() :].splitlines(keepends=True)
    reader = csv.reader(table, delimiter=delimiter, skipinitialspace=True)
    header, lines = [cell.strip() for cell in next(reader)], {}
    for row in reader:
        line, cells = title_lines + reader.line_num, [cell.strip() for cell in row]
        if any(cells[len(header) :]):
            raise ValueError(
                f"{path}, line {line} has {len(cells)} cells, but the header has {len(header)}. "
                "Name the other columns, or remove them."
            )
        if cells != header:  # A spreadsheet may leave out the empty cells that end a row.
            lines[line] = cells + [""] * (len(header) - len(cells))
    return header, lines, delimiter


def _readings(cell: str, marks: str) -> list[float]:
    """The numbers that `cell` spells, with each of the decimal marks that fits it."""
    cell, found = cell.replace("−", "-"), []
    for mark in marks:
        if _NUMBERS[mark].fullmatch(cell):
            plain = cell.translate(str.maketrans(mark, ".", _GROUPS[mark]))
            found.append(int(plain) if plain.lstrip("+-").isdigit() else float(plain))
    return found


def _decimal_marks(lines: dict[int, list[str]], delimiter: str) -> str:
    """The decimal marks that the file may use, as told by the cells that only one of them fits."""
    cells = {cell for row in lines.values() for cell in row if "." in cell or "," in cell}
    fits = {"".join(mark for mark in ".," if _readings(cell, mark)) for cell in cells}
    return "".join(fits & {".", ","}) or ("." if delimiter == "," else ".,")


def _number(cell: str, marks: str, where: str) -> float:
    readings = {repr(number): number for number in _readings(cell, marks)}
    if not readings:
        raise ValueError(f"{where} is {cell!r}, which is not a number. Correct or empty it.")
    if len(readings) > 1:
        raise ValueError(
            f"{where} is {cell!r}, which may be {' or '.join(sorted(readings))}. Save the file "
            "with decimal points and without thousands separators."
        )
    return next(iter(readings.values()))
