"""The columns that a user has picked from one or more tables, read as what their roles need."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
import polars as pl
import torch

from rlkit._keys import KeyPath
from rlkit.data.datasets.info import TableColumn
from rlkit.data.datasets.rows import Chunks, Scratch
from rlkit.data.tables.cells import Cells, index_labels
from rlkit.data.tables.options import TableOptions
from rlkit.data.tables.picking import MARKS, ROLES, Picked, is_clock, pick, pick_alike
from rlkit.data.tables.sheets import Block, open_sheet

OBSERVATION, ACTION, REWARD, COST = ("observation",), ("action",), ("reward",), ("cost",)
SAMPLE = 20_000  # The first rows, in which the unused columns are looked at.
_ROW = ("row",)
_KEYS = {
    "observation": OBSERVATION,
    "next_observation": ("next", *OBSERVATION),
    "reward": REWARD,
    "cost": COST,
}
_RESERVED = {
    *_KEYS, *MARKS, "action", "action_mask", "active", "collector", "episode", "next", "rlkit",
    "source", "state_value",
}  # fmt: skip
_MOST_CHOICES, _MOST_LABELS = 20, 100  # Beyond these, a column is a category only if so named.
_IF_LABELS = "Correct it, or name the column in categories= if it holds labels."
_IF_MISSING = (
    "Fill it in, leave the column out, or delete the row and pass time= and max_gap= to cut the "
    "episode there."
)
_FAR = 10  # Times the range of a column's other values.


def _read_ahead(blocks: Iterator[Block]) -> Iterator[Block]:
    """The blocks, each of which is parsed while the one before it is in use."""
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, blocks, None)
        while block := coming.result():
            coming = pool.submit(next, blocks, None)
            yield block


def _is_far(extreme: float, values: np.ndarray) -> bool:
    others = values[(values != extreme) & ~np.isnan(values)].astype(np.float64)
    if len(others) < 0.95 * len(values):
        return False
    return bool(0 < _FAR * np.ptp(others) < np.abs(others - extreme).min())


class Log:
    """All the rows of the tables, in the order of the files.

    Attributes:
        sheets: The tables.
        names: For each role, its columns.
        categories: Those that the user has named as such.
        arrays: Observations, next observations, the action, reward and cost. An empty cell is a
            NaN, or among indices a -1.
        observation_columns: Where those columns went. Likewise `action_columns`.
        rows: Each row's number in its table.
        starts: The first row of each table, and then the count of all.
    """

    def __init__(self, sources: Sequence[Any], options: TableOptions, scratch: Scratch) -> None:
        self._options = options
        wanted = [name for role in ROLES for name in options.names(role)]
        self.sheets = [
            open_sheet(source, f"Frame {n}" if sources[1:] else "The frame", wanted, options)
            for n, source in enumerate(sources)
        ]
        self._picked = pick(self.sheets[0], options)
        self.names = {role: list(found) for role, found in self._picked.items()}
        self._labelled: set[str] = set()
        self.categories, self._amounts = self._named_in("categories"), self._named_in("amounts")
        self._pieces: dict[tuple[str, str], list[pl.Series]] = defaultdict(list)
        self._ranges: dict[str, tuple[float, float]] = {}
        self.starts = [0]
        self.arrays = {key: rows.numpy() for key, rows in scratch.gather(self._read()).items()}
        self.rows = self.arrays.pop(_ROW)
        self.observation_columns, self.action_columns = self._observations(), self._actions()

    def locate(self, index: int) -> str:
        """The file and row, for a message."""
        sheet = self.sheets[np.searchsorted(self.starts, index, "right") - 1]
        return f"{sheet.where}, row {self.rows[index]}"

    def take(self, role: str, name: str) -> Cells:
        """A whole column that is not among `arrays`. It can be taken once."""
        pieces = [piece.to_frame("cells") for piece in self._pieces.pop((role, name))]
        return Cells(pl.concat(pieces, how="vertical_relaxed")["cells"], name, self.locate)

    def take_unused(self) -> list[Cells]:
        """The unused columns that may speak against the order of the rows, if all tables have them.

        Those that are named like a time are whole. The others are text, of the first `SAMPLE` rows.
        """
        columns = [
            self.take("unused", n) for n in self.names["unused"] if self._pieces["unused", n]
        ]
        total = len(self.rows)
        return [
            c
            for c in columns
            if len(c.values) == (total if is_clock(c.name) else min(total, SAMPLE))
        ]

    def far_values(self) -> Iterator[str]:
        """Words on each rare amount that lies far from all others, as a code for "missing" does."""
        for column in (*self.observation_columns, *self.action_columns):
            if column.position is None or column.name not in self._ranges:
                continue
            values = self.arrays[column.key][:, column.position]
            sample = values[:: 1 + len(values) // 1000]  # It rules most columns out.
            for extreme in np.array(self._ranges[column.name], np.float32):
                if _is_far(extreme, sample) and _is_far(extreme, values):
                    rows = np.flatnonzero(values == extreme)
                    more = f", and so in {len(rows) - 1:,} more" * (len(rows) > 1)
                    yield (
                        f"{self.locate(rows[0])}: {column.name} is {extreme:g}{more}, far from all "
                        "its other values. Check that it is no code for a missing one."
                    )

    def _named_in(self, kind: str) -> set[str]:
        places = self._picked[kind].values()
        return {name for role in ROLES for name, at in self._picked[role].items() if at in places}

    def _read(self) -> Chunks:
        """The amounts among observations, rewards and costs. The rest goes to `_pieces`."""
        for sheet in self.sheets:
            picked = pick_alike(sheet, self._options, self._picked)
            floats: set[int] = set()  # The first block tells which they are.
            blocks = sheet.blocks(floats)
            if (first := next(blocks, None)) is None:
                raise ValueError(f"{sheet.where} has no rows under its header.")
            if sheet is self.sheets[0]:
                self._find_kinds(first)
            floats |= self._float_places(first, picked)
            self.starts.append(self.starts[-1])
            for block in chain([first], _read_ahead(blocks)):
                self.starts[-1] += len(block.rows)
                yield sheet.where, self._read_block(block, picked)

    def _find_kinds(self, block: Block) -> None:
        """Tell categories from amounts, by the user's word or else by the first rows."""
        picked = self._picked
        for name, place in (picked["observation"] | picked["action"]).items():
            undeclared = name not in self._amounts
            if name in self.categories or (undeclared and block.cells(place).is_text()):
                self._labelled.add(name)
        pairs = zip(picked["observation"], picked["next_observation"], strict=False)
        self._labelled |= {after for now, after in pairs if now in self._labelled}

    def _is_label(self, role: str, name: str) -> bool:
        return role.endswith(("observation", "action")) and name in self._labelled

    def _float_places(self, block: Block, picked: Picked) -> set[int]:
        """The columns whose spelling no longer matters after their first rows."""
        floats: set[int] = set()
        spelled: set[int] = set()
        for role in ROLES:
            for name, place in picked[role].items():
                plain = role in (*_KEYS, "action") and not self._is_label(role, name)
                if plain and role == "action":
                    plain = block.cells(place).numbers(_IF_LABELS).dtype.is_float()
                (floats if plain else spelled).add(place)
        return floats - spelled

    def _read_block(self, block: Block, picked: Picked) -> Any:
        arrays: dict[KeyPath, np.ndarray] = {_ROW: block.rows.to_numpy(writable=True)}
        for role in ROLES:
            amounts = []
            for name, place in picked[role].items():
                cells = block.cells(place)
                if role in _KEYS and not self._is_label(role, name):
                    amounts.append(self._numbers(cells, role, name).cast(pl.Float32).alias(name))
                else:
                    self._pieces[role, name].append(self._piece(cells, role, name))
            if amounts:
                arrays[_KEYS[role]] = pl.DataFrame(amounts).to_numpy(order="c", writable=True)
        if not (self._options.time or self._options.in_order):
            self._keep_unused(block, picked["unused"])
        return {key: torch.from_numpy(values) for key, values in arrays.items()}

    def _keep_unused(self, block: Block, places: dict[str, int]) -> None:
        room = SAMPLE - (self.starts[-1] - len(block.rows))
        for name, place in places.items():
            cells = block.cells(place)
            with suppress(ValueError, pl.exceptions.PolarsError):  # It may hold anything.
                if is_clock(name):
                    self._pieces["unused", name].append(self._piece(cells, "unused", name))
                elif room > 0:
                    head = dataclasses.replace(cells, values=cells.values.head(room))
                    self._pieces["unused", name].append(head.text())

    def _piece(self, cells: Cells, role: str, name: str) -> pl.Series:
        if role in MARKS:
            return cells.flags()
        if self._is_label(role, name):
            return cells.labels()
        if role == "action":
            return self._numbers(cells, role, name)
        if role == "episode":
            return cells.values if cells.values.dtype.is_integer() else cells.text()
        if cells.values.dtype == pl.Duration:
            return cells.values.dt.total_seconds(fractional=True)
        if cells.values.dtype == pl.Datetime:
            return cells.values
        if cells.starts_with_number() and not self._options.date_format:
            try:
                return cells.numbers()
            except ValueError:
                if role == "time":  # An unused column may hold anything.
                    raise
        return cells.text()  # Dates are read as a whole, since one of them may settle all.

    def _numbers(self, cells: Cells, role: str, name: str) -> pl.Series:
        """Amounts that fit a float32. All but an observation may be empty, on last rows."""
        numbers = cells.numbers(_IF_LABELS if role in ("observation", "action") else "Correct it.")
        if role == "observation" and (numbers.has_nulls() or math.isnan(numbers.sum())):
            cells.refuse(
                ~numbers.is_finite().fill_null(False), f"but must be a number. {_IF_MISSING}"
            )
        low, high = (float(each or 0) for each in (numbers.min(), numbers.max()))  # type: ignore[arg-type]
        if max(-low, high) > (most := float(np.finfo(np.float32).max)):
            cells.refuse(numbers.fill_nan(0).abs() > most, "which is not a finite float32.")
        if role in ("observation", "action") and numbers.count() and not math.isnan(low):
            least, largest = self._ranges.get(name, (low, high))
            self._ranges[name] = min(least, low), max(largest, high)
        return numbers

    def _check_precision(self, name: str) -> None:
        """Refuse a column that float32 would turn into a few steps."""
        low, high = self._ranges.get(name, (0.0, 0.0))
        size = max(-low, high)
        step = float(np.spacing(np.float32(size)))
        exact = step <= 1 and low.is_integer() and high.is_integer()
        if 1e-12 * size < high - low < 100 * step and not exact:
            raise ValueError(
                f"{self.sheets[0].where}: {name} lies between {low!r} and {high!r}, where a "
                f"float32 moves in steps of {step:.2g}. Subtract a constant from the column."
            )

    def _index(self, name: str, *parts: Cells) -> tuple[np.ndarray, tuple[Any, ...]]:
        indices, labels = index_labels(pl.concat([part.values for part in parts]))
        if len(labels) > _MOST_LABELS and name not in self.categories:
            raise ValueError(
                f"{self.sheets[0].where}: {name} holds {len(labels):,} different texts, such as "
                f"{labels[0]!r}. Name it in categories= if each is a label, or leave it out."
            )
        return indices, labels

    def _observations(self) -> tuple[TableColumn, ...]:
        columns, position, afters = [], 0, self.names["next_observation"]
        for number, name in enumerate(self.names["observation"]):
            if not self._is_label("observation", name):
                self._check_precision(name)
                columns.append(TableColumn(name, OBSERVATION, position))
                position += 1
                continue
            now = self.take("observation", name)
            if now.values.has_nulls():
                now.refuse(now.values.is_null(), f"but must be a label. {_IF_MISSING}")
            after = [self.take("next_observation", afters[number])] if afters else []
            indices, labels = self._index(name, now, *after)
            key: KeyPath = (name,)
            while key[0] in _RESERVED or key in self.arrays:
                key = (f"observed_{key[0]}",)
            self.arrays[key] = indices[: len(self.rows)]
            if after:
                self.arrays["next", *key] = indices[len(self.rows) :]
            columns.append(TableColumn(name, key, None, labels))
        return tuple(columns)

    def _is_amount(self, part: Cells) -> bool:
        """Whether a column of the action, which holds numbers, plainly is no set of choices."""
        if part.name in self._amounts or part.values.dtype.is_float():
            return True
        return part.values.drop_nulls().n_unique() > _MOST_LABELS

    def _actions(self) -> tuple[TableColumn, ...]:
        """One vector of amounts, or one index that counts through all combinations of labels."""
        parts = [self.take("action", name) for name in self.names["action"]]
        numbers = [part for part in parts if not self._is_label("action", part.name)]
        amounts = [part for part in numbers if self._is_amount(part)]
        where = self.sheets[0].where
        if amounts and len(numbers) < len(parts):
            label = next(part.name for part in parts if self._is_label("action", part.name))
            raise ValueError(
                f"{where} has the category {label!r} and the amount {amounts[0].name!r}, but an "
                "action is all categories or all amounts. Name them all in categories= or amounts=."
            )
        if amounts:
            for part in parts:
                self._check_precision(part.name)
            floats = pl.DataFrame([part.values.cast(pl.Float32).alias(part.name) for part in parts])
            self.arrays[ACTION] = floats.to_numpy(order="c")
            return tuple(TableColumn(p.name, ACTION, place) for place, p in enumerate(parts))
        # A few whole numbers are choices: those that were logged suit an amount too.
        choices = math.prod(part.values.drop_nulls().n_unique() for part in numbers)
        if choices > _MOST_CHOICES:
            names = ", ".join(part.name for part in numbers)
            raise ValueError(
                f"{where} has only whole numbers in {names}, which may be amounts or stand for "
                f"{choices:,} choices. Name the action in amounts= or in categories=."
            )
        columns, combined = [], np.zeros(len(self.rows), np.int64)
        blank = parts[0].values.is_null()
        for part in parts:
            if (uneven := part.values.is_null() != blank).any():
                part.refuse(uneven, f"unlike {parts[0].name}. Fill in the whole action.")
            part.values = part.values.cast(pl.String)
            indices, labels = self._index(part.name, part)
            combined = combined * len(labels) + indices
            columns.append(TableColumn(part.name, ACTION, None, labels))
        self.arrays[ACTION] = np.where(blank.to_numpy(), -1, combined)
        return tuple(columns)
