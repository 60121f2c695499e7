"""The rows of a buffer: a ring over a storage and pools of frames. A write is all or nothing."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from tensordict import TensorDict

from rlkit._keys import Path, show
from rlkit.data.buffers.checks import as_array
from rlkit.data.buffers.frames import Frames
from rlkit.data.buffers.ring import Ring
from rlkit.data.buffers.storages import Storage, check_layout, layout_of
from rlkit.data.columns import Batch, Columns


def _at_root(path: Path) -> bool:
    return path[0] != "next"


def _in_next(path: Path) -> bool:
    return path[0] == "next"


def _batch_of(part: dict[str, Any], size: int) -> Batch:
    """A part of a storage's state, as the write that would restore it."""
    count = size if part["slots"] is None else len(part["slots"])
    for path, column in part["columns"].items():
        if len(column) != count:
            raise ValueError(f"The state has {len(column)} rows of {show(path)}, not {count}.")
    return Batch(part["columns"], (count,), dict(part["groups"]))


class Contents:
    """Writes batches to slots and reads columns back. The caller holds the lock."""

    def __init__(self, storage: Storage, ring: Ring, once: list[Path]) -> None:
        self.storage, self.ring, self.once = storage, ring, once
        self._pooled = {key for path in once for key in (path, ("next", *path))}
        self.frames: list[Frames] = []

    def clear(self) -> None:
        """Release all memory."""
        self.storage._clear()
        self.frames = []
        self.ring.advance(0, 0, 1, None)

    @contextmanager
    def _first(self, columns: Columns, rank: int, frames: list[Frames]) -> Iterator[None]:
        """Allocate for the first rows, and take it back if they fail."""
        self._check_room(columns, rank, frames)
        try:
            self.frames = frames
            for each in frames:
                each.allocate()
            yield
        except BaseException:
            self.clear()
            raise

    def _check_room(self, columns: Columns, rank: int, frames: list[Frames]) -> None:
        sizes = {show(each.path): each.capacity * each.frame_bytes for each in frames}
        self.storage._check_room({**self.storage._sizes(columns, rank), **sizes})

    def write_step(self, data: TensorDict) -> np.ndarray | None:
        """Write one step of each env by a shortcut and return the slots, or else do nothing."""
        ring, shape = self.ring, data.batch_size
        if ring.linked or self.once or not ring.size or (shape and shape[-1] != 1):
            return None
        start, lanes = ring.written % ring.capacity, shape.numel()
        if not lanes or (lanes > 1 and "time" in data.names[:-1]):
            return None
        if not self.storage._put_step(data, start):
            return None
        ring.advance(ring.written, lanes, lanes, None)
        slots = np.arange(start, start + lanes)
        return slots if len(shape) == 1 else slots.reshape(shape)

    def write(self, batch: Batch, slots: np.ndarray, key: Callable[[str], Path]) -> int:
        """Write a batch to the slots that the ring has for it, and count the rows kept."""
        ring, count = self.ring, slots.size
        lanes, start = math.prod(batch.shape[:-1]), ring.written
        if count > ring.capacity:
            start, count = start + count - ring.capacity, ring.capacity
            batch, slots = batch.newest(count), ring.slots(start, count)
        plain = batch
        if self.once:
            columns = {path: c for path, c in batch.columns.items() if path not in self._pooled}
            plain = batch._replace(columns=columns)
        self.storage._check(plain)
        joins = ring.joins(batch, lanes, start == ring.written, key) if ring.linked else None
        where: slice | np.ndarray = slots
        if count == 1 or (slots.ndim == 1 and start % ring.capacity + count <= ring.capacity):
            where = slice(start % ring.capacity, start % ring.capacity + count)
        if ring.size:
            self._put(batch, plain, where, start, lanes)
        else:
            frames = [Frames.fitting(path, self.storage, batch) for path in self.once]
            with self._first(plain.columns, len(batch.shape), frames):
                self._put(batch, plain, where, start, lanes)
        ring.advance(start, count, lanes, joins)
        return count

    def _put(self, batch: Batch, plain: Batch, where: Any, start: int, lanes: int) -> None:
        staged = self.storage._stage(plain)
        for finish in [each.stage(batch, self.ring, start, lanes) for each in self.frames]:
            finish()
        self.storage._put(where, staged)

    def take(self, slots: np.ndarray, last: np.ndarray | None = None) -> Columns:
        """The columns of the rows in `slots`, with `"next"` from the rows in `last` if given."""
        if last is None:
            columns, last = self.storage._take(slots), slots
        else:
            columns = self.storage._take(slots, _at_root) | self.storage._take(last, _in_next)
        for each in self.frames:
            columns[each.path] = each.take(slots, 0)
            columns["next", *each.path] = each.take(last, 1)
        return columns

    def state(self) -> dict[str, Any]:
        """Everything, as views."""
        return {
            "ring": self.ring.state(),
            "rows": self.storage._state(self.ring.size),
            "frames": {each.path: each.state(self.ring.size) for each in self.frames},
        }

    def _parse(self, state: dict[str, Any]) -> tuple[list[Batch], list[Frames]]:
        size = min(state["ring"]["written"], self.ring.capacity)
        frames = [
            Frames(path, self.storage, saved["like"], saved["dim"], saved["ids"].shape[-1])
            for path, saved in state["frames"].items()
        ]
        return [_batch_of(part, size) for part in state["rows"]], frames

    def check(self, state: dict[str, Any]) -> None:
        """Raise if `load` would."""
        batches, frames = self._parse(state)
        for batch in batches:
            self.storage._check(batch)
        for each in self.frames if frames else ():
            found = layout_of({each.path: state["frames"][each.path]["like"]}, 1)
            check_layout(found, {each.path: (each.shape, each.dtype)})
        if batches and not self.ring.size:
            self._check_room(batches[0].columns, 1, frames)

    def load(self, state: dict[str, Any]) -> None:
        """Replace everything with a state that has passed `check`."""
        batches, frames = self._parse(state)
        if not batches:
            self.clear()
        elif not self.ring.size:
            with self._first(batches[0].columns, 1, frames):
                self._load(state, batches, frames)
        else:
            present = {(each.path, each.dim, each.count): each for each in self.frames}
            for i, each in enumerate(frames):  # A pool is reused unless it was cut another way.
                frames[i] = present.get((each.path, each.dim, each.count), each)
                if frames[i] is each:
                    each.allocate()
            self._load(state, batches, frames)
        self.ring.load(state["ring"])

    def _load(self, state: dict[str, Any], batches: list[Batch], frames: list[Frames]) -> None:
        staged = [self.storage._stage(batch) for batch in batches]
        pools = [(each, state["frames"][each.path]) for each in frames]
        for each, saved in pools:
            each.reserve(len(saved["main"]) + len(saved["aside"]))
        for each, saved in pools:
            each.load(saved)
        self.frames = frames
        for part, batch, rows in zip(state["rows"], batches, staged, strict=True):
            slots = slice(0, *batch.shape) if part["slots"] is None else as_array(part["slots"])
            self.storage._put(slots, rows)
