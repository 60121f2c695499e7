"""A text file, a Parquet file or a data frame, as a header and blocks of rows."""

import csv
import functools
import gzip
import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from itertools import count, islice
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import polars as pl

from rlkit.data.tables.cells import Cells, decimal_marks
from rlkit.data.tables.options import TableOptions

FIRST_BLOCK, BLOCK = 1 << 18, 1 << 24  # Characters. The first block shows how cells are spelled.
_FRAME_BLOCK = 1 << 18  # Rows.
_TITLE_ROWS = 100


@functools.lru_cache(maxsize=4096)
def fold(name: str) -> str:
    """A name without what people type in several ways: its case, accents' form and spaces."""
    return re.sub(r"[\s_]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


def matches(name: str, header: Sequence[str]) -> list[int]:
    """The columns with this name. If there are none, those that it fits as a pattern."""
    if name in header:
        return [place for place, cell in enumerate(header) if cell == name]
    folded, name = [fold(cell) for cell in header], fold(name)
    if name in folded:
        return [place for place, cell in enumerate(folded) if cell == name]
    return [place for place, cell in enumerate(folded) if cell and fnmatchcase(cell, name)]


class Block(NamedTuple):
    """Some rows of a table: their numbers, and the column at a place in the header."""

    rows: pl.Series
    cells: Callable[[int], Cells]


class Sheet(ABC):
    """A table that can be read block by block."""

    where: str
    header: list[str]
    header_row = 0
    unit = "row"
    advice = ""
    """What settles the decimal mark, beside saving the file again."""

    def __init__(self) -> None:
        self.skipped: list[int] = []
        """The rows under the header that are empty or repeat it."""

    @abstractmethod
    def blocks(self, numbers: Collection[int] = ()) -> Iterator[Block]:
        """The rows. The columns `numbers` may come as floats, where that is quicker."""

    def _block(self, frame: pl.DataFrame, first: int, marks: str) -> Iterator[Block]:
        """The rows of `frame` that hold something, if there are any."""
        rows = pl.Series(np.arange(first, first + len(frame)))
        if (skip := self._empty_rows(frame)) is not None:
            self.skipped += rows.filter(skip).to_list()
            frame, rows = frame.filter(~skip), rows.filter(~skip)

        def locate(index: int) -> str:
            return f"{self.where}, {self.unit} {rows[index]}"

        def cells(place: int) -> Cells:
            return Cells(frame.to_series(place), self.header[place], locate, marks, self.advice)

        if len(rows):
            yield Block(rows, cells)

    def _empty_rows(self, frame: pl.DataFrame) -> pl.Series | None:
        skip = None
        for cells, name in zip(frame, self.header, strict=False):
            if cells.dtype != pl.String:
                blank = cells.is_null()
            elif cells.cast(pl.Float64, strict=False).has_nulls():
                blank = cells.str.strip_chars(" \t\xa0\ufeff").is_in(["", name]).fill_null(True)
            else:
                return None
            skip = blank if skip is None else skip & blank
            if not skip.any():  # Mostly, the first column rules all rows out.
                return None
        return skip


class TextSheet(Sheet):
    """A CSV or TSV file. Its rows count from 1, as in a spreadsheet.

    Its header is the row that has the most of `names`, or the first that has `enough` of them.
    Without `options`, it is a table of metrics, for which a user can pass none.
    """

    def __init__(
        self, path: Path, names: Sequence[str], enough: int, options: TableOptions | None = None
    ) -> None:
        super().__init__()
        self.where, self._path, self._options = str(path), path, options
        self._found: str = (options and options.decimal) or ""  # The decimal marks, once known.
        if options is None:
            self.unit = "line"
        else:
            self.advice = ", or pass decimal='.' or decimal=','"
        best, self.header = (0, 0), []
        self._delimiter, self._header_lines = ",", 0
        for delimiter in ",;\t|":
            with self._open() as file:
                lines = (line.removeprefix("\ufeff") for line in file)
                reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
                for row, cells in enumerate(islice(reader, _TITLE_ROWS), 1):
                    cells = [cell.strip() for cell in cells]
                    filled = sum(map(bool, cells))
                    score = sum(bool(matches(name, cells)) for name in names), filled
                    if score > best:
                        best, self.header, self._delimiter = score, cells, delimiter
                        self.header_row, self._header_lines = row, reader.line_num
                    if score[0] >= enough and filled > 1:
                        return

    @contextmanager
    def _open(self) -> Iterator[IO[str]]:
        opener: Any = gzip.open if self._path.suffix.lower() == ".gz" else open
        encoding = self._options.encoding if self._options else "utf-8"
        errors = "strict" if self._options else "replace"
        try:
            with opener(self._path, "rt", encoding=encoding, errors=errors) as file:
                yield file
        except (UnicodeError, LookupError) as error:
            raise ValueError(
                f"{self.where} is not text in {encoding}: {error}. Save it as CSV in UTF-8, or "
                "name its encoding, as in encoding='cp1252' or encoding='utf-16'."
            ) from None
        except (csv.Error, EOFError, gzip.BadGzipFile) as error:
            raise ValueError(f"{self.where} is no table, or is damaged: {error}.") from None

    def blocks(self, numbers: Collection[int] = ()) -> Iterator[Block]:
        width, first, size = len(self.header), self.header_row + 1, FIRST_BLOCK
        with self._open() as file:
            for _ in range(self._header_lines):
                file.readline()
            while text := _whole_rows(file, size):
                frame, marks = self._parse(text, first, numbers)
                spare = frame.to_series(width)
                if spare.count() and len(long := (spare.str.strip_chars() != "").arg_true()):
                    raise ValueError(
                        f"{self.where}, {self.unit} {first + long[0]} has {width + 1} cells, but "
                        f"the header has {width}. Name the other columns, or remove them."
                    )
                yield from self._block(frame, first, marks)
                first, size = first + len(frame), BLOCK

    def _parse(self, text: str, first: int, numbers: Collection[int]) -> tuple[pl.DataFrame, str]:
        """Rows with one column more than the header, and the decimal marks that they may use."""
        delimiter, quoted = self._delimiter, '"' in text
        if quoted and f'{delimiter} "' in text:  # Polars sees a quote only at a cell's start.
            text = text.replace(f'{delimiter} "', f'{delimiter}"')
        content = text.encode()

        def read(floats: Collection[int]) -> pl.DataFrame:
            places = range(len(self.header) + 1)
            return pl.read_csv(
                content,
                has_header=False,
                separator=delimiter,
                schema={str(p): pl.Float64 if p in floats else pl.String for p in places},
                decimal_comma=bool(floats) and marks == ",",
                truncate_ragged_lines=True,
                missing_columns="insert",
                extra_columns="ignore",
            )

        # Between commas, a number can have a comma only within quotes.
        marks = self._found or ("." if delimiter == "," and not quoted else ".,")
        if numbers and (marks == "." or (marks == "," and "." not in text)):
            try:
                return read(numbers), marks
            except pl.exceptions.PolarsError:
                pass  # Some cell is spelled in another way, or is no number: `Cells` tells which.
        try:
            frame = read(())
        except pl.exceptions.PolarsError as error:
            odd = (n for n, line in enumerate(text.split("\n"), first) if line.count('"') % 2)
            raise ValueError(
                f"{self.where}, {self.unit} {next(odd, first)} cannot be split into cells. Close "
                'its quote, and write a quote within a cell as in "5"" pipe".'
            ) from error
        if marks == ".," and not self._found:
            self._found = decimal_marks(frame, between_commas=delimiter == ",")
        return frame, self._found or marks


def _whole_rows(file: IO[str], size: int) -> str:
    """About `size` characters, up to the end of a line that lies outside quotes."""
    parts = [file.read(size), file.readline()]
    quotes = sum(part.count('"') for part in parts if '"' in part)
    while quotes % 2 and (line := file.readline()):
        parts.append(line)
        quotes += line.count('"')
    return "".join(parts)


class FrameSheet(Sheet):
    """A Parquet file or a data frame. Its rows count from 0, and a list is a column an element."""

    def __init__(self, source: Any, where: str) -> None:
        super().__init__()
        self.where = where
        with self._reading():
            frame = _lazy(source)
            columns: list[tuple[str, pl.Expr]] = []
            for place, (name, dtype) in enumerate(frame.collect_schema().items()):
                cell = pl.nth(place)
                if isinstance(dtype, pl.List | pl.Array):
                    items = cell.cast(pl.List(dtype.inner)).list
                    for item in range(frame.select(items.len().max()).collect().item() or 0):
                        columns.append((f"{name}.{item}", items.get(item, null_on_oob=True)))
                else:
                    columns.append((name.strip(), cell))
        self.header = [name for name, _ in columns]
        self._frame = frame.select(cell.alias(str(p)) for p, (_, cell) in enumerate(columns))

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except pl.exceptions.PolarsError as error:
            why = str(error).partition("\n")[0]
            raise ValueError(f"{self.where} is no table, or is damaged: {why}.") from error

    def blocks(self, numbers: Collection[int] = ()) -> Iterator[Block]:
        for first in count(0, _FRAME_BLOCK):
            with self._reading():
                frame = self._frame.slice(first, _FRAME_BLOCK).collect()
            if frame.is_empty():
                return
            yield from self._block(frame, first, ".")


def _lazy(source: Any) -> pl.LazyFrame:
    if isinstance(source, Path):
        return pl.scan_parquet(source.resolve(), glob=False)
    if isinstance(source, pl.LazyFrame):
        return source.collect().lazy()  # Else its query would run again for each block.
    if hasattr(source, "reset_index"):  # Polars' own way from pandas needs pyarrow.
        source = source.reset_index() if {*source.index.names} - {None, *source} else source
        return pl.LazyFrame([_from_pandas(str(name), column) for name, column in source.items()])
    columns = isinstance(source, Mapping) and not all(map(np.isscalar, source.values()))
    if columns or hasattr(source, "__arrow_c_stream__"):
        return pl.DataFrame(source, strict=False).lazy()
    raise TypeError(
        f"load_table takes a path, a data frame, a dict of columns or a list of those, but got a "
        f"{type(source).__name__}. Make a data frame of it."
    )


def _from_pandas(name: str, column: Any) -> pl.Series:
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":
        return pl.Series(name, column.to_numpy(), nan_to_null=True)
    if isinstance(column.dtype, np.dtype) and column.dtype.kind == "M":
        return pl.Series(name, column.to_numpy("datetime64[ns]"))
    objects = column.astype(object).where(column.notna(), None)
    cells = pl.Series(name, objects.tolist(), strict=False)
    return cells.cast(pl.String).cast(pl.Categorical) if column.dtype == "category" else cells


def open_sheet(source: Any, where: str, names: Sequence[str], options: TableOptions) -> Sheet:
    """The table in a file or a data frame. A text file's header is where `names` stand."""
    if not isinstance(source, Path):
        return FrameSheet(source, where)
    if not source.is_file():
        raise FileNotFoundError(f"There is no file {source}. Name a CSV, TSV or Parquet file.")
    with source.open("rb") as file:
        start = file.read(4)
    if start == b"PAR1" or source.suffix.lower() == ".parquet":
        return FrameSheet(source, str(source))
    if start in (b"PK\3\4", b"\xd0\xcf\x11\xe0", b"\x89HDF") or start[:1] == b"\x80":
        raise ValueError(
            f"{source} is not a CSV, TSV or Parquet file. Save a workbook's sheet as CSV. For "
            "arrays in .npz or HDF5, name no columns. Pickles are never loaded."
        )
    return TextSheet(source, names, max(1, len(names)), options)
