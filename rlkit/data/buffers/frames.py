"""An observation and its successor, stored once.

Both are cut into frames, and a row keeps only the ids of its frames in a pool. A frame is shared
only after its bytes have compared equal, so nothing is assumed about episodes or stacking: data
that repeats nothing merely takes more room.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlkit._keys import Path, show
from rlkit.data.buffers.checks import as_array
from rlkit.data.buffers.memory import Block
from rlkit.data.buffers.ring import Ring, kernels
from rlkit.data.buffers.storages import Storage, check_layout, layout_of
from rlkit.data.columns import Batch

_MOST_FRAMES = 32
_SMALLEST_FRAME = 16  # Bytes. The ids of smaller frames would outweigh the saving.


def _find_stack(now: Tensor, after: Tensor) -> tuple[int, int]:
    """The dimension along which observations seem to be a sliding stack, and its frame count."""
    shape, size = now.shape[1:], now[0].nbytes
    for dim in sorted(range(len(shape)), key=lambda dim: shape[dim]):
        for count in range(min(_MOST_FRAMES, size // _SMALLEST_FRAME), 1, -1):
            if shape[dim] % count == 0:
                step = shape[dim] // count
                kept = shape[dim] - step
                same = now.narrow(dim + 1, step, kept) == after.narrow(dim + 1, 0, kept)
                if same.flatten(1).all(1).sum() * 2 > len(now):
                    return dim, count
    # A first batch may show no stack by chance, and cutting an image into planes costs little.
    planes = len(shape) > 2 and 0 < shape[0] <= min(_MOST_FRAMES, size // 1024)
    return 0, shape[0] if planes else 1


class Frames:
    """The columns `path` and `("next", *path)` of a buffer.

    The pool has a frame for each slot, which is what a running episode needs. Frames beyond that,
    such as the extra observation of each episode, go aside into a second block that grows.
    """

    def __init__(self, path: Path, storage: Storage, like: Tensor, dim: int, count: int) -> None:
        self.path, self.storage, self.dim, self.count = path, storage, dim, count
        self.shape, self.dtype = like.shape[1:], like.dtype
        self.capacity = storage.max_size
        self.frame_bytes = math.prod(self.shape) * like.itemsize // count

    @classmethod
    def fitting(cls, path: Path, storage: Storage, batch: Batch) -> "Frames":
        """An unallocated store whose frames suit this batch."""
        now, after = (batch.tensor(key, "store_once") for key in (path, ("next", *path)))
        if (now.shape, now.dtype) != (after.shape, after.dtype) or not now.numel():
            raise ValueError(
                f"store_once needs {show(path)} and {show(('next', *path))} to be alike and not "
                f"empty, but they are {now.dtype} {tuple(now.shape)} and {after.dtype} "
                f"{tuple(after.shape)}."
            )
        now, after = (batch.in_order(column)[-64:] for column in (now, after))
        return cls(path, storage, now, *_find_stack(now, after))

    def allocate(self) -> None:
        """Take the memory for an empty pool."""
        self.main = self.storage._block((self.capacity, self.frame_bytes), torch.uint8)
        self.aside = self.storage._block((0, self.frame_bytes), torch.uint8)
        wide = 2 * self.count * (self.capacity + 1) >= 2**30
        self.ids = np.empty((self.capacity, 2, self.count), np.int64 if wide else np.int32)
        self.users = np.zeros(self.capacity, self.ids.dtype)
        self.free: list[int] = []
        self.used = 0

    def reserve(self, total: int) -> None:
        """Make room for `total` frames."""
        if total > len(self.users):
            old, rows = self.aside.tensor, (total - self.capacity) * 5 // 4 + 8
            self.storage._check_room({f"more frames of {show(self.path)}": rows * self.frame_bytes})
            aside = self.storage._block((rows, self.frame_bytes), torch.uint8)
            aside.tensor[: len(old)] = old
            self.aside, self.users = aside, np.pad(self.users, (0, rows - len(old)))

    def _fetch(self, ids: np.ndarray) -> Tensor:
        flat = ids.ravel()
        frames = self.main.take(np.minimum(flat, self.capacity - 1))
        if len(where := np.flatnonzero(flat >= self.capacity)):
            block = Block(frames)
            block.put(where, block.stage(self.aside.take(flat[where] - self.capacity)))
        return frames

    def take(self, slots: np.ndarray, half: int) -> Tensor:
        """Rebuild the observations (half 0) or next observations (half 1) of these rows."""
        frames = self._fetch(self.ids[slots, half]).view(self.dtype)
        if self.dim:
            frames = frames.view(slots.size, self.count, math.prod(self.shape[: self.dim]), -1)
            frames = frames.transpose(1, 2)
        return frames.reshape((*slots.shape, *self.shape)).contiguous()

    def _cut(self, rows: Tensor) -> np.ndarray:
        rows = rows.detach().reshape(len(rows), math.prod(self.shape[: self.dim]), self.count, -1)
        flat = rows.transpose(1, 2).resolve_conj().contiguous().view(-1)
        flat = flat.as_strided(flat.shape, (1,))  # A lone element may have any stride.
        return flat.view(torch.uint8).view(len(rows), self.count, -1).numpy(force=True)

    def stage(self, batch: Batch, ring: Ring, start: int, lanes: int) -> Callable[[], None]:
        """Do all of a write that can fail, and return the rest of it."""
        pair = {key: batch.tensor(key, "store_once") for key in (self.path, ("next", *self.path))}
        check_layout(
            layout_of(pair, len(batch.shape)), dict.fromkeys(pair, (self.shape, self.dtype))
        )
        now, after = (self._cut(batch.in_order(column)) for column in pair.values())
        known = np.full((lanes, self.count), -1, np.int64)
        if start == ring.written and lanes <= ring.size:
            known[:] = self.ids[ring.slots(start - lanes, lanes), 1]
        before = self._fetch(known.clip(0)).view(lanes, self.count, -1).numpy(force=True)
        ids = kernels().match_frames(before, known, now, after).ravel()
        first = np.flatnonzero(ids == ~np.arange(len(ids)))

        slots = ring.slots(start, len(now))
        dropped, uses = np.unique(self.ids[slots[slots < ring.size]], return_counts=True)
        freed = np.setdiff1d(dropped[self.users[dropped] == uses], known, assume_unique=True)
        self.reserve(self.used + len(first) - len(self.free) - len(freed))
        row, half, frame = np.unravel_index(first, (len(now), 2, self.count))
        frames = after[row, frame]
        frames[half == 0] = now[row[half == 0], frame[half == 0]]
        staged = self.main.stage(torch.from_numpy(frames))

        def finish() -> None:
            self.users[dropped] -= uses
            np.add.at(self.users, ids[ids >= 0], self.users.dtype.type(1))
            self.free += dropped[self.users[dropped] == 0].tolist()
            recycled = min(len(first), len(self.free))
            fresh = range(self.used, self.used + len(first) - recycled)
            places = np.array([*self.free[len(self.free) - recycled :], *fresh], np.int64)
            del self.free[len(self.free) - recycled :]
            self.used = fresh.stop
            aside = places >= self.capacity
            self.main.put(places[~aside], staged[~aside] if aside.any() else staged)
            self.aside.put(places[aside] - self.capacity, staged[aside])
            new = ids < 0
            ids[new] = places[np.searchsorted(first, ~ids[new])]
            np.add.at(self.users, ids[new], self.users.dtype.type(1))
            self.ids[slots] = ids.reshape(len(slots), 2, self.count)

        return finish

    def state(self, size: int) -> dict[str, Any]:
        """The pool and the ids of the first `size` rows, as views."""
        return {
            "like": torch.empty((0, *self.shape), dtype=self.dtype),
            "dim": self.dim,
            "ids": self.ids[:size],
            "main": self.main.tensor[: self.used],
            "aside": self.aside.tensor[: max(0, self.used - self.capacity)],
        }

    def load(self, state: dict[str, Any]) -> None:
        """The inverse of `state`, once the room is reserved."""
        main, aside, ids = state["main"], state["aside"], as_array(state["ids"])
        self.main.tensor[: len(main)], self.aside.tensor[: len(aside)] = main, aside
        self.ids[: len(ids)] = ids
        self.used = len(main) + len(aside)
        self.users[:] = np.bincount(ids.ravel(), minlength=len(self.users))
        self.free = np.flatnonzero(self.users[: self.used] == 0).tolist()
