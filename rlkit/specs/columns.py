"""The columns of a table, by which a policy that learned from one is asked and answers."""

import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from rlkit._keys import KeyPath

Label = str | int | float


@dataclass(frozen=True)
class TableColumn:
    """Where a column of a table went.

    Attributes:
        name: The column's name.
        key: The entry that holds it.
        position: Its place in that entry's last dimension. None if it is the whole entry.
        labels: For a category, what each index stands for. Empty for an amount.
    """

    name: str
    key: KeyPath
    position: int | None = None
    labels: tuple[Label, ...] = ()

    def index(self, label: Any) -> int:
        """The index of a label. In text, letter case and outer spaces do not count."""
        if label in self.labels:
            return self.labels.index(label)
        spellings = [folded(each) for each in self.labels]
        if (spelling := folded(label)) in spellings:
            return spellings.index(spelling)
        raise ValueError(
            f"The column {self.name!r} is {label!r}, but the policy knows only the labels "
            f"{list(self.labels)!r:.300}."
        )


def folded(text: Any) -> str:
    """A name or a label, less what spellings of it differ in."""
    return unicodedata.normalize("NFKC", str(text)).strip().casefold()


def by_key(columns: Iterable[TableColumn]) -> dict[KeyPath, list[TableColumn]]:
    """The columns that each entry holds."""
    entries: dict[KeyPath, list[TableColumn]] = {}
    for column in columns:
        entries.setdefault(column.key, []).append(column)
    return entries


def labels_of(columns: Sequence[TableColumn]) -> list[Any]:
    """What each index of an entry stands for: a label, or with several columns one of each."""
    labels = [column.labels for column in columns]
    return list(labels[0] if len(labels) == 1 else product(*labels))


def columns_from_json(described: Iterable[Mapping[str, Any]]) -> tuple[TableColumn, ...]:
    """The columns whose `vars` were stored as JSON."""
    return tuple(
        TableColumn(each["name"], tuple(each["key"]), each["position"], tuple(each["labels"]))
        for each in described
    )
