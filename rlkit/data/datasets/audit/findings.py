"""What an audit reports."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from rlkit._keys import Key, KeyPath, show, to_key
from rlkit.data.datasets.streams import Stream

Kind = Literal[
    "continuity", "reset-leak", "filler", "flags", "time-limit", "identical", "non-finite", "action"
]
_KEPT_ROWS = 1000
_SHOWN_ROWS = 5


@dataclass(frozen=True)
class Finding:
    """One fault of one key. `str(finding)` is a line for people."""

    kind: Kind
    key: Key
    rows: list[Any]
    """Up to 1,000 indices: ints for a flat batch and a buffer's slots, and tuples otherwise."""
    count: int
    """How many rows have the fault."""
    message: str

    def __str__(self) -> str:
        rows = ", ".join(map(str, self.rows[:_SHOWN_ROWS]))
        more = f" and {self.count - _SHOWN_ROWS:,} more" if self.count > _SHOWN_ROWS else ""
        where = f"row{'s' * (self.count > 1)} {rows}{more}"
        return f"{self.kind}: {show(self.key)} at {where}: {self.message}"


class Report:
    """Gathers the rows of each fault."""

    def __init__(self) -> None:
        self._found: dict[tuple[Kind, KeyPath, str], Finding] = {}

    def add(
        self, kind: Kind, path: KeyPath, message: str, stream: Stream, steps: np.ndarray
    ) -> None:
        """Note a fault at these steps of a stream, if there are any."""
        if len(steps):
            old = self._found.get((kind, path, message)) or Finding(kind, to_key(path), [], 0, "")
            places = stream.index(steps[: _KEPT_ROWS - len(old.rows)]).tolist()
            rows = old.rows + [each[0] if len(each) == 1 else tuple(each) for each in places]
            count = old.count + len(steps)
            self._found[kind, path, message] = replace(old, rows=rows, count=count, message=message)

    def findings(self) -> list[Finding]:
        """The faults so far."""
        return [replace(each, rows=sorted(each.rows)) for each in self._found.values()]
