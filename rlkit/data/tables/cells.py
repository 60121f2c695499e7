"""Reading a column's cells as numbers, flags or labels, however a spreadsheet has spelled them."""

import dataclasses
import unicodedata
from collections import Counter
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import polars as pl

# By its decimal mark, the signs that may group a number's thousands, and what it looks like.
_GROUPS = {".": "[, '’\xa0\u202f]", ",": "[. '’\xa0\u202f]"}
_NUMBER = {
    mark: rf"(?i-u)^[-+]?((([1-9]\d{{0,2}}((?u:{groups})\d{{3}})+|\d+)([{mark}]\d*)?|[{mark}]\d+)"
    r"(e[-+]?\d+)?|inf|infinity|nan)$"
    for mark, groups in _GROUPS.items()
}
_LIKE_NUMBER = r"(?i)^\W*(\d|(inf|nan)$)|\d[.,]\d"  # Such as "$12", "3 kg" and "EUR 1.50".
_TRUE = ["true", "t", "yes", "y", "x", "wahr", "vrai", "verdadero"]
_FALSE = ["false", "f", "no", "n", "falsch", "faux", "falso"]


def decimal_marks(block: pl.DataFrame, *, between_commas: bool) -> str:
    """The decimal marks that a table of text uses, as told by the cells that only one fits."""
    cells = pl.concat(block.get_columns()).str.strip_chars().str.replace("−", "-")
    cells = cells.filter(cells.str.contains("[.,]"))
    point, comma = (cells.str.contains(_NUMBER[mark]) for mark in ".,")
    marks = "." * (point & ~comma).any() + "," * (comma & ~point).any()
    if between_commas and marks != "," and (point & cells.str.contains(".", literal=True)).any():
        return "."  # There, a cell such as "1,2" is more likely a list.
    return marks


def _are_numbers(text: pl.Series) -> pl.Series:
    text = text.str.strip_chars().str.replace("−", "-").fill_null("")
    return text.str.contains(_NUMBER["."]) | text.str.contains(_NUMBER[","])


def _cast(text: pl.Series) -> pl.Series:
    """Plain spellings as Int64 if they all are whole, and else as Float64. Others are null."""
    whole = text.head(8).cast(pl.Int64, strict=False)
    if whole.null_count() == text.head(8).null_count():
        whole = text.cast(pl.Int64, strict=False)
        if whole.null_count() == text.null_count():
            return whole
    return text.cast(pl.Float64, strict=False)


@dataclasses.dataclass
class Cells:
    """A column's values, and what it takes to name one in a message."""

    values: pl.Series
    name: str
    locate: Callable[[int], str]
    marks: str = "."
    advice: str = ""

    def refuse(self, where: pl.Series, why: str) -> NoReturn:
        """Raise for the first cell that is marked in `where`."""
        index = where.arg_true()[0]
        shown = "empty" if (value := self.values[index]) in (None, "") else repr(value)
        raise ValueError(f"{self.locate(index)}: {self.name} is {shown}, {why}")

    def text(self) -> pl.Series:
        """The cells without their outer spaces. Empty ones are null."""
        values = self.values.fill_nan(None) if self.values.dtype.is_float() else self.values
        if values.dtype.is_nested() or values.dtype in (pl.Object, pl.Binary, pl.Duration):
            self.refuse(values.is_not_null(), "but a cell must hold a number, a date or text.")
        text = values.cast(pl.String).str.strip_chars()
        return text.replace("", None) if (text == "").any() else text

    def is_text(self) -> bool:
        """Whether the cells are words, and none of them is like a number."""
        if self.values.dtype.is_numeric():
            return False
        if self.values.dtype in (pl.Categorical, pl.Enum):
            return True
        text = self.text()
        return bool(text.count()) and not text.str.contains(_LIKE_NUMBER).any()

    def starts_with_number(self) -> bool:
        """Whether the first cell that is filled is a number."""
        return _are_numbers(self.values.drop_nulls().head(1).cast(pl.String)).any()

    def numbers(self, way_out: str = "Correct it.") -> pl.Series:
        """Int64 if all the cells are spelled as whole numbers, and else Float64."""
        values = self.values
        if values.dtype.is_numeric() or values.dtype == pl.Boolean:
            whole = values.dtype.is_integer() and values.dtype != pl.UInt64
            return values.cast(pl.Int64 if whole else pl.Float64)
        usual = self.marks == "." and values.dtype == pl.String
        if usual and (plain := _cast(values)).null_count() == values.null_count():
            return plain
        text = self.text().str.replace_all("−", "-")
        readings = [_reading(text, mark) for mark in self.marks]
        one, other = readings[0], readings[-1]
        floats = [each.cast(pl.Float64, strict=False) for each in (one, other)]
        if (torn := floats[0] != floats[1]).any():
            both = sorted(str(each.filter(torn)[0]) for each in (one, other))
            self.refuse(
                torn,
                f"which may be {' or '.join(both)}. Save the file with decimal points and without "
                f"thousands separators{self.advice}.",
            )
        numbers = _cast(one.zip_with(one.is_not_null(), other))
        if (wrong := numbers.is_null() & text.is_not_null()).any():
            self.refuse(wrong, f"which is not a number. {way_out}")
        return numbers

    def flags(self) -> pl.Series:
        """Booleans. An empty cell is false."""
        text = self.text().str.to_lowercase().fill_null("0")
        number = text.str.replace(",", ".").cast(pl.Float64, strict=False).fill_null(-1)
        true, false = text.is_in(_TRUE) | (number == 1), text.is_in(_FALSE) | (number == 0)
        if not (true | false).all():
            self.refuse(~(true | false), "but a flag is 1 or 0, true or false, or yes or no.")
        return true

    def labels(self) -> pl.Series:
        """Text in which numbers have one spelling. A code such as 007 keeps its own."""
        text = self.text()
        if not _are_numbers(text.unique()).any():
            return text
        numeric = _are_numbers(text) & ~text.str.contains(r"^0\d|\d{16}$").fill_null(True)
        numbers = dataclasses.replace(self, values=text.set(~numeric, None)).numbers()
        spelled = numbers.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
        return spelled.zip_with(numeric, text)


def _reading(text: pl.Series, mark: str) -> pl.Series:
    """The plain spelling of the cells that are numbers with this decimal mark."""
    plain = text.str.replace_all(_GROUPS[mark], "").str.replace(mark, ".", literal=True)
    return plain.set(~text.str.contains(_NUMBER[mark]).fill_null(False), None)


def index_labels(cells: pl.Series) -> tuple[np.ndarray, tuple[Any, ...]]:
    """The sorted labels among `cells`, and each cell's index, which is -1 where it is empty.

    Spellings that differ in case are one label, which is spelled like most of them.
    """
    spellings: dict[str, Counter[str]] = {}
    counts = dict(sorted(cells.drop_nulls().rename("label").value_counts().iter_rows()))
    keys = {text: unicodedata.normalize("NFKC", text).casefold() for text in counts}
    for text, count in counts.items():
        spellings.setdefault(keys[text], Counter())[unicodedata.normalize("NFC", text)] += count
    labels: dict[str, Any] = {key: seen.most_common(1)[0][0] for key, seen in spellings.items()}
    if labels.keys() <= {"true", "false"}:
        labels = {key: key == "true" for key in sorted(labels)}
    elif None not in (numbers := {key: _number(key) for key in labels}).values():
        labels = dict(sorted(numbers.items(), key=lambda pair: pair[1] or 0))
    else:
        labels = dict(sorted(labels.items()))
    places = {key: place for place, key in enumerate(labels)}
    indices = {text: places[key] for text, key in keys.items()}
    found = cells.replace_strict(indices, default=-1, return_dtype=pl.Int64)
    return found.to_numpy(writable=True), tuple(labels.values())


def _number(text: str) -> float | None:
    """The number of which `text` is the plain spelling."""
    for kind in (int, float):
        try:
            return kind(text) if str(kind(text)) == text and np.isfinite(float(text)) else None
        except ValueError:
            continue
    return None
