"""Reading a table of metrics, as a run wrote it or as a spreadsheet saved it again."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np


def read_metrics(
    path: Path, steps: Sequence[str], columns: Collection[str] | None = None
) -> list[dict[str, float]]:
    """The rows, without their empty cells, in the order of the step.

    The step is the first name in `steps` that the header has, and comes first in each row. Apart
    from it, only `columns` are read, or by default all.
    """
    rows = [
        {name: value for name, value in zip(block, row, strict=True) if value is not None}
        for block in _blocks(path, steps, columns)
        for row in zip(*(values.to_list() for values in block.values()), strict=True)
    ]
    return sorted(rows, key=lambda row: next(iter(row.values())))


def read_metric_columns(
    path: Path, steps: Sequence[str], columns: Collection[str] | None = None
) -> dict[str, np.ndarray]:
    """The same as float64 columns, in which an empty cell is a NaN. Without rows there are none."""
    if not (blocks := list(_blocks(path, steps, columns))):
        return {}
    found = {
        name: np.concatenate([block[name].to_numpy() for block in blocks], dtype=float)
        for name in blocks[0]
    }
    order = next(iter(found.values())).argsort(kind="stable")
    return {name: values[order] for name, values in found.items()}


def _blocks(
    path: Path, steps: Sequence[str], columns: Collection[str] | None
) -> Iterator[dict[str, Any]]:
    """Series of numbers by their names, for the rows that have a step."""
    from rlkit.data.tables.sheets import TextSheet, fold  # Polars is imported only now.

    sheet = TextSheet(path, steps, enough=1)
    # An apostrophe keeps a spreadsheet from taking a name for a formula.
    header = [name.removeprefix("'") for name in sheet.header]
    spelled = {fold(name): name for name in (*steps, *(columns or ())) if name not in header}
    header = [spelled.get(fold(name), name) for name in header]
    if not (step := next((name for name in steps if name in header), None)):
        raise ValueError(
            f"{path} has no header with a column named {' or '.join(steps)}. If a spreadsheet "
            "saved it, save it again as CSV in UTF-8."
        )
    wanted = [step, *(name for name in header if name and (columns is None or name in columns))]
    if twice := [name for name in wanted if header.count(name) > 1]:
        raise ValueError(f"{path} has two columns named {twice[0]!r}. Remove one.")
    for block in sheet.blocks():
        cells = {name: block.cells(header.index(name)) for name in wanted}
        found = {name: each.numbers("Correct or empty it.") for name, each in cells.items()}
        if found[step].has_nulls():
            loose = found[step].is_null()
            for values in found.values():
                if (stray := loose & values.is_not_null()).any():
                    cells[step].refuse(stray, "but its row has values. Fill it or remove the row.")
            found = {name: values.filter(~loose) for name, values in found.items()}
        yield found
