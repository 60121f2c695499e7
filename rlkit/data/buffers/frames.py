"""An observation and its successor, stored once.

Both are cut into frames, and a row keeps only the ids of its frames in a pool. A frame is shared
only after its bytes have compared equal, so nothing is assumed about episodes or stacking: data
that repeats nothing merely takes more room.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlkit._keys import KeyPath, show
from rlkit.data.buffers.batches import Batch, check_types
from rlkit.data.buffers.memory import raw
from rlkit.data.buffers.ring import Ring, kernels
from rlkit.data.buffers.storages import Block, Storage
from rlkit.data.columns import as_array, column_bytes, types_of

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


class FramePool:
    """The columns `path` and `("next", *path)` of a buffer, as `count` frames along `dim`.

    The pool has a frame for each slot, which is what a running episode needs. Frames beyond that,
    such as the extra observation of each episode, go into a second block that grows.
    """

    def __init__(self, path: KeyPath, capacity: int, like: Tensor, dim: int, count: int) -> None:
        self.path, self.capacity, self.dim, self.count = path, capacity, dim, count
        self.shape, self.dtype = like.shape[1:], like.dtype
        self.form = self.shape, self.dtype, dim, count
        self.like = torch.empty((0, *self.shape), dtype=self.dtype)
        self.frame_bytes = math.prod(self.shape) * like.itemsize // count

    @classmethod
    def fitting(cls, path: KeyPath, capacity: int, batch: Batch) -> "FramePool":
        """An unallocated pool whose frames suit this batch."""
        now, after = (batch.tensor(key, "store_once") for key in (path, ("next", *path)))
        if (now.shape, now.dtype) != (after.shape, after.dtype) or not now.numel():
            raise ValueError(
                f"store_once needs {show(path)} and {show(('next', *path))} to be alike and not "
                f"empty, but they are {now.dtype} {tuple(now.shape)} and {after.dtype} "
                f"{tuple(after.shape)}."
            )
        now, after = (batch.in_order(column)[-64:] for column in (now, after))
        return cls(path, capacity, now, *_find_stack(now, after))

    @classmethod
    def viewing(cls, path: KeyPath, capacity: int, state: dict[str, Any]) -> "FramePool":
        """A pool for reading only, over what `state` gave."""
        ids = as_array(state["ids"])
        pool = cls(path, capacity, state["like"], state["dim"], ids.shape[-1])
        pool.main, pool.overflow, pool.ids = Block(state["main"]), Block(state["aside"]), ids
        pool.used = len(state["main"]) + len(state["aside"])
        return pool

    def allocate(self, storage: Storage) -> None:
        """Take the memory for an empty pool."""
        self._storage = storage
        self.main = Block(storage.allocate((self.capacity, self.frame_bytes), torch.uint8))
        self.overflow = Block(storage.allocate((0, self.frame_bytes), torch.uint8))
        wide = 2 * self.count * (self.capacity + 1) >= 2**30
        self.ids = np.empty((self.capacity, 2, self.count), np.int64 if wide else np.int32)
        self.users = np.zeros(self.capacity, self.ids.dtype)
        self.free: list[int] = []
        self.used = 0

    def reserve(self, total: int) -> None:
        """Make room for `total` frames."""
        if total > len(self.users):
            old, rows = self.overflow.tensor, (total - self.capacity) * 5 // 4 + 8
            self._storage.check_room({f"more frames of {show(self.path)}": rows * self.frame_bytes})
            overflow = Block(self._storage.allocate((rows, self.frame_bytes), torch.uint8))
            overflow.tensor[: len(old)] = old
            self.overflow, self.users = overflow, np.pad(self.users, (0, rows - len(old)))

    def _fetch(self, ids: np.ndarray) -> Tensor:
        flat = ids.ravel()
        frames = self.main.take(np.minimum(flat, self.capacity - 1))
        if len(where := np.flatnonzero(flat >= self.capacity)):
            block = Block(frames)
            block.put(where, block.stage(self.overflow.take(flat[where] - self.capacity)))
        return frames

    def read(self, slots: np.ndarray, key: KeyPath) -> Tensor:
        """Rebuild the observations of these rows, or the next ones if `key` says so."""
        frames = self._fetch(self.ids[slots, int(key != self.path)]).view(self.dtype)
        if self.dim:
            frames = frames.view(slots.size, self.count, math.prod(self.shape[: self.dim]), -1)
            frames = frames.transpose(1, 2)
        return frames.reshape((*slots.shape, *self.shape)).contiguous()

    def _cut(self, rows: Tensor) -> np.ndarray:
        rows = rows.detach().reshape(len(rows), math.prod(self.shape[: self.dim]), self.count, -1)
        return np.asarray(raw(rows.transpose(1, 2))).reshape(len(rows), self.count, -1)

    def stage(self, batch: Batch, ring: Ring, slots: np.ndarray) -> Callable[[], None]:
        """Do all that can fail of a write to `slots`, and return the rest of it."""
        pair = {key: batch.tensor(key, "store_once") for key in (self.path, ("next", *self.path))}
        check_types(types_of(pair, len(batch.shape)), dict.fromkeys(pair, (self.shape, self.dtype)))
        now, after = (self._cut(batch.in_order(column)) for column in pair.values())
        envs, slots = batch.envs, batch.in_order(slots)
        known = np.full((envs, self.count), -1, np.int64)
        if envs <= ring.size:
            known[:] = self.ids[ring.slots(ring.written - envs, envs), 1]
        before = self._fetch(known.clip(0)).view(envs, self.count, -1).numpy(force=True)
        ids = kernels().match_frames(before, known, now, after).ravel()
        first = np.flatnonzero(ids == ~np.arange(len(ids)))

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
            beyond = places >= self.capacity
            self.main.put(places[~beyond], staged[~beyond] if beyond.any() else staged)
            self.overflow.put(places[beyond] - self.capacity, staged[beyond])
            new = ids < 0
            ids[new] = places[np.searchsorted(first, ~ids[new])]
            np.add.at(self.users, ids[new], self.users.dtype.type(1))
            self.ids[slots] = ids.reshape(len(slots), 2, self.count)

        return finish

    def state(self, size: int) -> dict[str, Any]:
        """The pool and the ids of the first `size` rows, as views."""
        return {
            "like": self.like,
            "dim": self.dim,
            "ids": self.ids[:size],
            "main": self.main.tensor[: self.used],
            "aside": self.overflow.tensor[: max(0, self.used - self.capacity)],
        }

    def load(self, saved: "FramePool") -> None:
        """Copy a pool that views a state, once the room is reserved."""
        main, overflow, ids = saved.main.tensor, saved.overflow.tensor, saved.ids
        self.main.tensor[: len(main)], self.overflow.tensor[: len(overflow)] = main, overflow
        self.ids[: len(ids)] = ids
        self.used = saved.used
        self.users[:] = np.bincount(ids.ravel(), minlength=len(self.users))
        self.free = np.flatnonzero(self.users[: self.used] == 0).tolist()


class FrameStorage(Storage):
    """Keeps the keys of `store_once` in pools, and hands all others on to the user's storage."""

    def __init__(self, storage: Storage, paths: list[KeyPath], ring: Ring) -> None:
        super().__init__(storage.max_size, device=storage.device)
        self.inner, self._ring, self._paths = storage, ring, paths
        self.keys = {key: path for path in paths for key in (path, ("next", *path))}
        self._pools: dict[KeyPath, FramePool] = {}

    def write(self, slots: np.ndarray, rows: Mapping[KeyPath, Tensor]) -> None:
        batch = Batch(dict(rows), slots.shape, {})
        others = {key: column for key, column in rows.items() if key not in self.keys}
        if not self._pools:
            pools = [FramePool.fitting(path, self.max_size, batch) for path in self._paths]
            sizes = column_bytes(others, slots.ndim, self.max_size)
            self.inner.check_room(sizes | pool_bytes(pools))
            self._pools = {pool.path: pool for pool in pools}
            for pool in pools:
                pool.allocate(self.inner)
        finishes = [pool.stage(batch, self._ring, slots) for pool in self._pools.values()]
        if others:
            self.inner.write(slots, others)
        for finish in finishes:
            finish()

    def read(self, slots: np.ndarray, keys: Sequence[KeyPath]) -> dict[KeyPath, Tensor]:
        columns = self.inner.read(slots, [key for key in keys if key not in self.keys])
        for key in keys:
            if key in self.keys:
                columns[key] = self._pools[self.keys[key]].read(slots, key)
        return columns

    def clear(self) -> None:
        self.inner.clear()
        self._pools = {}

    def state(self) -> dict[KeyPath, Any]:
        """The pools, as views."""
        return {path: pool.state(self._ring.size) for path, pool in self._pools.items()}

    def load(self, saved: list[FramePool]) -> None:
        """Copy the pools of a state. All the memory is taken before any pool changes."""
        pools = {}
        for each in saved:
            pool = self._pools.get(each.path)
            if pool is None or pool.form != each.form:
                pool = FramePool(each.path, each.capacity, each.like, each.dim, each.count)
                pool.allocate(self.inner)
            pool.reserve(each.used)
            pools[each.path] = pool
        for each in saved:
            pools[each.path].load(each)
        self._pools = pools


def without_frames(storage: Storage, keys: Iterable[KeyPath]) -> tuple[Storage, list[KeyPath]]:
    """The user's storage, and those of `keys` that it holds itself."""
    if isinstance(storage, FrameStorage):
        return storage.inner, [key for key in keys if key not in storage.keys]
    return storage, list(keys)


def pool_bytes(pools: list[FramePool]) -> dict[str, int]:
    """The bytes that these pools take at first."""
    return {show(pool.path): pool.capacity * pool.frame_bytes for pool in pools}
