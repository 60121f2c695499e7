"""What the checks of an audit read, which is chunks of one env's steps, and what they report."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from rlkit._keys import Key, KeyPath, own_path, show, to_key
from rlkit.data.columns import as_array
from rlkit.data.continuity import (
    DONE,
    EPISODE,
    IS_INIT,
    TERMINATED,
    TRAJ_IDS,
    TRUNCATED,
    flag,
    observation_paths,
)
from rlkit.data.datasets.streams import Stream

Kind = Literal[
    "continuity", "reset-leak", "filler", "flags", "time-limit", "identical", "non-finite", "action"
]
_KEPT_ROWS = 1000
_SHOWN_ROWS = 5


@dataclass
class Chunk:
    """Steps `start` to `start + size`. The first `linked` of them have a successor in `arrays`."""

    stream: Stream
    start: int
    size: int
    linked: int
    arrays: dict[KeyPath, np.ndarray]
    end: np.ndarray
    """Whether a flag of the root ends the episode."""
    cut: np.ndarray
    """Whether the successor belongs to another episode although no flag says so."""
    age: np.ndarray
    """The steps of the episode up to and with this one, as far as they are in the data."""
    whole: np.ndarray
    """Whether the episode's start is in the data."""

    def __getitem__(self, path: KeyPath) -> np.ndarray:
        """The chunk's own rows, each flattened."""
        return self.arrays[path][: self.size]

    def after(self, path: KeyPath) -> np.ndarray:
        """The successors of the first `linked` rows."""
        return self.arrays[path][1 : self.linked + 1]

    def flag(self, path: KeyPath) -> np.ndarray:
        """A flag of the root, which is false if it is absent."""
        return self[path][:, 0] != 0 if path in self.arrays else np.zeros(self.size, bool)

    def steps(self, mask: np.ndarray) -> np.ndarray:
        """The numbers in the stream of the rows in `mask`."""
        return self.start + np.flatnonzero(mask)

    @functools.cached_property
    def observed(self) -> list[KeyPath]:
        """The keys that have a counterpart under `"next"`."""
        arrays, paths = self.arrays, observation_paths(tuple(self.arrays))
        return [p for p in paths if arrays[p].size and arrays[p].shape == arrays["next", *p].shape]


def chunks(streams: list[Stream]) -> Iterator[Chunk]:
    """All the steps, env by env."""
    for stream in streams:
        age, whole = 0, False
        for start, stop in stream.spans():
            leaves = stream.read(start, min(stop + 1, stream.steps))
            count = len(next(iter(leaves.values())))
            arrays = {p: as_array(v.reshape(count, v[0].numel())) for p, v in leaves.items()}
            size, linked = stop - start, count - 1
            end, cut, init = np.zeros((3, count), bool)
            for path in (DONE, TERMINATED, TRUNCATED):
                end |= as_array(flag(leaves, path)) if path in leaves else False
            init |= as_array(flag(leaves, IS_INIT)) if IS_INIT in leaves else False
            cut[:-1] = init[1:]
            for path in (own_path(arrays, EPISODE), TRAJ_IDS):
                if path in arrays:
                    cut[:-1] |= (arrays[path][:-1] != arrays[path][1:]).any(1)
            cut &= ~end
            if not start:
                whole = bool(init[0]) or not (IS_INIT in leaves or stream.in_buffer)
            # For each row, the row that began its episode, or 0 if that lies before the chunk.
            rows = np.arange(count)
            began = np.maximum.accumulate(rows * np.append(False, (end | cut)[:-1]))
            ages = rows - began + 1 + age * (began == 0)
            wholes = np.where(
                began == 0, whole, (init if IS_INIT in leaves else end[rows - 1])[began]
            )
            own = (values[:size] for values in (end, cut, ages, wholes))
            yield Chunk(stream, start, size, linked, arrays, *own)
            age, whole = ages[-1] - 1, wholes[-1]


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
