"""Where a buffer keeps its rows. A storage knows slots and keys, and nothing of time."""

import errno
import os
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlkit._devices import send
from rlkit._keys import KeyPath
from rlkit._numbers import whole
from rlkit.data.buffers import memory
from rlkit.data.buffers.checks import fixed, to_torch_device
from rlkit.data.columns import column_bytes, types_of

_CPU = torch.device("cpu")
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
_IN_NUMPY = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.float32, torch.float64),
}


class Storage(ABC):
    """The interface of storages: `max_size` numbered slots, each of which holds one row.

    A subclass defines `write`, `read` and `clear`. Rows travel as a dict from keys, which are
    tuples such as `("next", "reward")`, to tensors of shape `[*slots.shape, ...]`. The buffer
    holds its lock during each call, reads only slots that it has written, and makes sure that
    every write has the keys, row shapes and dtypes of the first. `rlkit.testing.check_storage`
    tests a subclass.

    Args:
        max_size: The number of slots.
        device: Where `read` returns its tensors. None stands for wherever they were written.
    """

    max_size: int = fixed()
    device: torch.device | None = fixed()

    def __init__(self, max_size: int, *, device: torch.device | str | None = "cpu") -> None:
        self.max_size = whole("max_size", max_size)
        self.device = None if device is None else to_torch_device(device)

    @abstractmethod
    def write(self, slots: np.ndarray, rows: Mapping[KeyPath, Tensor]) -> None:
        """Keep a copy of `rows` in `slots`, an int64 array of any shape without duplicates.

        If it raises, it should not have changed a slot.
        """

    @abstractmethod
    def read(self, slots: np.ndarray, keys: Sequence[KeyPath]) -> dict[KeyPath, Tensor]:
        """A copy of these keys of the rows in `slots`, which has at least one dimension."""

    @abstractmethod
    def clear(self) -> None:
        """Forget all rows and free their memory. The next write may have other keys."""

    def view(self, size: int, keys: Sequence[KeyPath]) -> dict[KeyPath, Tensor]:
        """The first `size` rows, for saving. Override it if you can give them without a copy."""
        return self.read(np.arange(size), keys)

    def check_room(self, sizes: Mapping[str, int]) -> None:  # noqa: B027
        """Raise if there is no room for columns of these sizes in bytes, before they are made."""

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """An uninitialised tensor in the storage's kind of memory, as `store_once` needs."""
        if self.device is None or self.device.type == "cpu":
            return memory.empty(shape, dtype)
        with torch.inference_mode(False):
            return torch.empty(shape, dtype=dtype, device=self.device)


class Block:
    """Rows of one shape and dtype. On the CPU NumPy moves them, several times faster than torch."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        # A dtype that NumPy lacks is moved as integers of its size.
        self._bits = None if tensor.dtype in _IN_NUMPY else _BITS[tensor.itemsize]
        self._array: np.ndarray | None = None
        if tensor.is_cpu:
            bits = tensor if self._bits is None else tensor.resolve_conj().view(self._bits)
            self._array = bits.numpy(force=True)

    def take(self, slots: Any) -> Tensor:
        """A copy of the rows in `slots`, which has at least one dimension."""
        if self._array is None:
            index = torch.as_tensor(_placed(slots, self.tensor.device))
            rows = self.tensor.index_select(0, index.view(-1))
            return rows.view(*index.shape, *rows.shape[1:])
        rows = torch.from_numpy(self._array.take(slots, 0))
        return rows if self._bits is None else rows.view(self.tensor.dtype)

    def stage(self, rows: Tensor) -> Any:
        """The part of a write that can fail: bring `rows` into the form that `put` takes."""
        if self._array is None:
            # A device may have no room for a second copy of all its rows, as when they are loaded.
            return rows.detach() if rows.nbytes > 1 << 28 else rows.detach().to(self.tensor.device)
        if self._bits is not None:
            rows = rows.resolve_conj().view(self._bits)
        return rows.numpy(force=True)

    def put(self, index: Any, staged: Any) -> None:
        """Overwrite the rows at `index`, which is an array of slots or a basic index."""
        if self._array is not None:
            self._array[index] = staged
        elif isinstance(index, np.ndarray | Tensor):
            device = self.tensor.device
            self.tensor[_placed(index, device)] = staged.to(device)
        else:
            self.tensor[index] = staged


class LazyTensorStorage(Storage):
    """One tensor of `max_size` rows for each key, allocated on `device` by the first write."""

    def __init__(self, max_size: int, *, device: torch.device | str = "cpu") -> None:
        super().__init__(max_size, device=device)
        self._blocks: dict[KeyPath, Block] = {}

    def clear(self) -> None:
        self._blocks = {}

    def write(self, slots: np.ndarray, rows: Mapping[KeyPath, Tensor]) -> None:
        if not self._blocks:
            self.check_room(column_bytes(rows, slots.ndim, self.max_size))
            self._blocks = {
                key: Block(self.allocate((self.max_size, *shape), dtype))
                for key, (shape, dtype) in types_of(rows, slots.ndim).items()
            }
        staged = [(block, block.stage(rows[key])) for key, block in self._blocks.items()]
        index = _placed(_as_index(slots), self.device)
        for block, values in staged:
            block.put(index, values)

    def read(self, slots: np.ndarray, keys: Sequence[KeyPath]) -> dict[KeyPath, Tensor]:
        index = _placed(slots, self.device)
        return {key: self._blocks[key].take(index) for key in keys}

    def view(self, size: int, keys: Sequence[KeyPath]) -> dict[KeyPath, Tensor]:
        return {key: self._blocks[key].tensor[:size] for key in keys}

    def check_room(self, sizes: Mapping[str, int]) -> None:
        if self.device is None or self.device.type == "cpu":
            memory.check_ram(sizes)
        elif why := memory.shortage(sizes, memory.free_on(self.device), f"on {self.device}"):
            raise MemoryError(why)


class LazyMemmapStorage(LazyTensorStorage):
    """Like `LazyTensorStorage`, but in files, so that it can be larger than RAM.

    The files lie in `scratch_dir` (by default the system's temporary folder) and have no names:
    nothing else can open them, and they go when the buffer is closed or the process ends.
    """

    scratch_dir: Path = fixed()

    def __init__(self, max_size: int, *, scratch_dir: str | os.PathLike[str] | None = None) -> None:
        super().__init__(max_size)
        self.scratch_dir = Path(scratch_dir or tempfile.gettempdir()).absolute()
        self.scratch_dir.mkdir(parents=True, exist_ok=True)

    def check_room(self, sizes: Mapping[str, int]) -> None:
        free = shutil.disk_usage(self.scratch_dir).free
        if why := memory.shortage(sizes, free, f"in {self.scratch_dir}"):
            raise OSError(errno.ENOSPC, why)

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return memory.empty(shape, dtype, self.scratch_dir)


def _placed(index: Any, device: torch.device | None) -> Any:
    """An index for blocks on `device`. Slots go to an accelerator once, for all its blocks."""
    if device is None or device == _CPU or not isinstance(index, np.ndarray):
        return index
    return send(torch.from_numpy(np.array(index, order="C")), device)


def _as_index(slots: np.ndarray) -> Any:
    """A slice if the slots are one rising run, since that is copied several times faster."""
    first, count = slots.item(0), slots.size
    if count > 1 and slots.tobytes() != np.arange(first, first + count).tobytes():
        return slots
    run = slice(first, first + count)
    if count == 1 or slots.shape[-1] == count:  # An assignment drops leading dimensions of 1.
        return run
    return (run, None) if slots.shape == (count, 1) else slots
