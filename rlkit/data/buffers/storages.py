"""Where a buffer keeps its rows. A storage knows slots and keys, and nothing of time."""

import errno
import math
import os
import pathlib
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from rlkit._keys import Path, show
from rlkit._numbers import whole
from rlkit._tensordicts import Groups
from rlkit.data.buffers import memory as _memory
from rlkit.data.buffers.memory import Block
from rlkit.data.buffers.step_writer import StepWriter
from rlkit.data.columns import ABSENT, Batch, Columns, Row, collate, label, objects, own

Layout = dict[Path, tuple[torch.Size, torch.dtype]]
"""The shape of one row, and the dtype, of each column."""


def layout_of(columns: Columns, rank: int) -> Layout:
    """The layout of tensors that have `rank` batch dimensions."""
    return {path: (column.shape[rank:], column.dtype) for path, column in columns.items()}


def check_layout(found: Layout, expected: Layout) -> None:
    """Refuse rows that are not like those that a buffer holds."""
    if found == expected:
        return
    if found.keys() != expected.keys():
        faults = [f"lacks {label(path)}" for path in expected if path not in found]
        faults += [f"has the new key {label(path)}" for path in found if path not in expected]
        raise KeyError(
            f"The data {' and '.join(faults)}. The first write fixed the buffer's keys as "
            f"{show(*expected)}: write the same ones each time."
        )
    path = next(path for path in found if found[path] != expected[path])
    raise ValueError(
        f"{label(path)} has rows of shape {tuple(found[path][0])} and dtype {found[path][1]}, but "
        f"the buffer holds {tuple(expected[path][0])} and {expected[path][1]}. Reshape or cast it."
    )


class Storage(ABC):
    """Slots for `max_size` rows."""

    def __init__(self, max_size: int) -> None:
        self.max_size = whole("max_size", max_size)
        self.device: torch.device | None = None
        self._in_use = False
        self._clear()

    def _check_room(self, sizes: Mapping[str, int]) -> None:
        """Raise unless `_block` can provide blocks of these sizes in bytes."""
        if why := _memory.shortage(sizes, _memory.free_memory(), "of memory"):
            raise MemoryError(why)

    def _bytes(self, size: int) -> Tensor:
        return _memory.ram_bytes(size)

    def _block(self, shape: tuple[int, ...], dtype: torch.dtype) -> Block:
        """An uninitialised block in the storage's kind of memory."""
        size = math.prod(shape) * dtype.itemsize
        with torch.inference_mode(False):
            return Block(self._bytes(size or 16).view(dtype)[: math.prod(shape)].view(shape))

    def _copy(self, tensor: Tensor) -> Tensor:
        """A copy for a state that outlives the next write."""
        return tensor.to("cpu", copy=True)

    def _sizes(self, columns: Columns, rank: int) -> dict[str, int]:
        """The bytes that `max_size` rows like these take, as far as they are tensors."""
        return {
            label(path): self.max_size * math.prod(column.shape[rank:]) * column.itemsize
            for path, column in columns.items()
            if isinstance(column, Tensor) and (self.device or column.is_cpu)
        }

    def _put_step(self, data: TensorDict, start: int) -> bool:
        """Try a shortcut for one step of each env. If it does not apply, change nothing."""
        return False

    def _holds_steps(self) -> bool:
        """Whether all rows are TensorDicts of one layout, without batch dimensions."""
        return False

    def _check(self, batch: Batch) -> None:  # noqa: B027
        """Raise if the storage cannot hold these rows."""

    @abstractmethod
    def _clear(self) -> None:
        """Forget every row, and what rows look like."""

    @abstractmethod
    def _stage(self, batch: Batch) -> Any:
        """Allocate and convert for a write, without touching a row yet."""

    @abstractmethod
    def _put(self, slots: slice | np.ndarray, staged: Any) -> None:
        """Finish a write. An array of slots has the shape of the batch."""

    @abstractmethod
    def _take(self, slots: np.ndarray, wanted: Callable[[Path], bool] | None = None) -> Columns:
        """Copy rows out, with all keys or the `wanted` ones."""

    @abstractmethod
    def _groups_at(self, slots: np.ndarray, columns: Columns) -> Any:
        """The groups of these rows, as `assemble` takes them."""

    @abstractmethod
    def _state(self, size: int) -> list[dict[str, Any]]:
        """The first `size` rows, as parts of `slots`, `columns` and `groups`."""


class LazyTensorStorage(Storage):
    """One tensor of `max_size` rows for each key, allocated on `device` by the first write."""

    def __init__(self, max_size: int, *, device: torch.device | str = "cpu") -> None:
        super().__init__(max_size)
        self.device: torch.device = torch.empty(0, device=device).device

    def _clear(self) -> None:
        self._blocks: dict[Path, Block] = {}
        self._layout: Layout | None = None
        self._groups: Groups = {}
        self._step: StepWriter | None = None

    def _check_room(self, sizes: Mapping[str, int]) -> None:
        if self.device.type == "cpu":
            super()._check_room(sizes)
        elif self.device.type == "cuda":
            free = torch.cuda.mem_get_info(self.device)[0] + torch.cuda.memory_reserved(self.device)
            free -= torch.cuda.memory_allocated(self.device)
            if why := _memory.shortage(sizes, free, f"on {self.device}"):
                raise MemoryError(why)

    def _bytes(self, size: int) -> Tensor:
        if self.device.type == "cpu":
            return super()._bytes(size)
        return torch.empty(size, dtype=torch.uint8, device=self.device)

    def _stage(self, batch: Batch) -> Any:
        if self._layout is None:
            self._layout = layout_of(batch.columns, len(batch.shape))
            shared = not isinstance(batch.groups, np.ndarray)
            self._groups = batch.groups if shared else batch.groups.flat[0]
            for path, (shape, dtype) in self._layout.items():
                self._blocks[path] = self._block((self.max_size, *shape), dtype)
        return [(block, block.stage(batch.columns[path])) for path, block in self._blocks.items()]

    def _check(self, batch: Batch) -> None:
        if isinstance(batch.groups, np.ndarray):
            self._check_items(batch)
        if self._layout is not None:
            check_layout(layout_of(batch.columns, len(batch.shape)), self._layout)

    def _check_items(self, batch: Batch) -> None:
        for path, column in batch.columns.items():
            if not isinstance(column, Tensor):
                raise TypeError(
                    f"{type(self).__name__} holds tensors of one shape and dtype in every row, "
                    f"and {label(path)} is not one. Wrap dicts and arrays in a TensorDict, or use "
                    "a ListStorage for ragged data or objects."
                )
        for groups in batch.groups.flat:
            if () in groups:
                raise ValueError(
                    f"An item is one step, but this one has the batch size {list(groups[()])}. "
                    "Call extend(data) for steps in time, or extend(data.unsqueeze(-1)) for one "
                    "step of several envs."
                )

    def _holds_steps(self) -> bool:
        return () not in self._blocks and () not in self._groups

    def _put_step(self, data: TensorDict, start: int) -> bool:
        if self._step is None or self._step.shape != data.batch_size:
            self._step = StepWriter(self._blocks, data.batch_size)
        return self._step.put(data, start)

    def _put(self, slots: slice | np.ndarray, staged: Any) -> None:
        for block, rows in staged:
            block.put(slots, rows)

    def _take(self, slots: np.ndarray, wanted: Callable[[Path], bool] | None = None) -> Columns:
        blocks = self._blocks.items()
        return {path: block.take(slots) for path, block in blocks if not wanted or wanted(path)}

    def _groups_at(self, slots: np.ndarray, columns: Columns) -> Any:
        return self._groups

    def _state(self, size: int) -> list[dict[str, Any]]:
        columns = {path: block.tensor[:size] for path, block in self._blocks.items()}
        return [{"slots": None, "columns": columns, "groups": dict(self._groups)}] if size else []


class LazyMemmapStorage(LazyTensorStorage):
    """Like `LazyTensorStorage`, but in files, so that it can be larger than RAM.

    The files lie in `scratch_dir` (by default the system's temporary folder) and have no names:
    nothing else can open them, and they go when the buffer is closed or the process ends.
    """

    def __init__(self, max_size: int, *, scratch_dir: str | os.PathLike[str] | None = None) -> None:
        super().__init__(max_size)
        self.scratch_dir = pathlib.Path(scratch_dir or tempfile.gettempdir()).absolute()
        self.scratch_dir.mkdir(parents=True, exist_ok=True)

    def _check_room(self, sizes: Mapping[str, int]) -> None:
        free = shutil.disk_usage(self.scratch_dir).free
        if why := _memory.shortage(sizes, free, f"in {self.scratch_dir}"):
            raise OSError(errno.ENOSPC, why)

    def _bytes(self, size: int) -> Tensor:
        return _memory.file_bytes(size, self.scratch_dir)

    def _copy(self, tensor: Tensor) -> Tensor:
        if tensor.nbytes < 1 << 20:
            return super()._copy(tensor)
        return self._block(tuple(tensor.shape), tensor.dtype).tensor.copy_(tensor)


class ListStorage(Storage):
    """Up to `max_size` items of any kind, such as TensorDicts whose keys or shapes differ.

    A sample is a TensorDict, stacked lazily if its rows are ragged; of other items it is a
    stacked tensor or a list. Tensors are copied, and other objects are kept by reference.
    """

    def _clear(self) -> None:
        self._rows: dict[int, Row] = {}

    def _stage(self, batch: Batch) -> Any:
        count, rank = math.prod(batch.shape), len(batch.shape)
        rows: list[Columns] = [{} for _ in range(count)]
        for path, column in batch.columns.items():
            values = own(column).reshape((count, *column.shape[rank:]))
            for row, value in zip(rows, values, strict=True):
                if value is not ABSENT:
                    row[path] = value
        groups = (
            batch.groups.flat if isinstance(batch.groups, np.ndarray) else [batch.groups] * count
        )
        return list(zip(rows, groups, strict=True))

    def _put(self, slots: slice | np.ndarray, staged: Any) -> None:
        each = (
            range(slots.start, slots.stop) if isinstance(slots, slice) else slots.ravel().tolist()
        )
        self._rows.update(zip(each, staged, strict=True))

    def _take(self, slots: np.ndarray, wanted: Callable[[Path], bool] | None = None) -> Columns:
        rows = [self._rows[slot][0] for slot in slots.ravel().tolist()]
        paths: Columns = {}
        for row in rows:
            paths.update(row)
        return collate(rows, filter(wanted, paths) if wanted else paths, slots.shape)

    def _groups_at(self, slots: np.ndarray, columns: Columns) -> Any:
        groups = [self._rows[slot][1] for slot in slots.ravel().tolist()]
        stacked = all(isinstance(column, Tensor) for column in columns.values())
        if stacked and groups and groups.count(groups[0]) == len(groups):
            return groups[0]
        return objects(groups, slots.shape)

    def _state(self, size: int) -> list[dict[str, Any]]:
        alike: dict[Any, list[int]] = {}
        for slot in range(size):
            row, groups = self._rows[slot]
            for path, value in row.items():
                if not isinstance(value, Tensor):
                    raise TypeError(
                        f"Saving a ListStorage needs TensorDicts of tensors, but {label(path)} in "
                        f"slot {slot} is a {type(value).__name__}."
                    )
            kind = (
                *((path, v.shape, v.dtype, v.device) for path, v in row.items()),
                *groups.items(),
            )
            alike.setdefault(kind, []).append(slot)
        return [
            {"slots": slots, "columns": self._take(slots), "groups": dict(self._rows[slots[0]][1])}
            for slots in map(np.array, alike.values())
        ]
