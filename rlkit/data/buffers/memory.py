"""Large blocks of rows in RAM, on a device or in a file, and whether there is room for them."""

import errno
import math
import mmap
import os
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
_IN_NUMPY = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.float32, torch.float64),
}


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

    def take(self, slots: np.ndarray) -> Tensor:
        """A copy of the rows in `slots`, which has at least one dimension."""
        if self._array is None:
            return self.tensor[torch.as_tensor(slots, device=self.tensor.device)]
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

    def put(self, index: np.ndarray | slice, staged: Any) -> None:
        """Overwrite the rows at `index`, which is an array of slots or a slice."""
        if self._array is not None:
            self._array[index] = staged
        elif isinstance(index, np.ndarray):
            device = self.tensor.device
            self.tensor[torch.as_tensor(index, device=device)] = staged.to(device)
        else:
            self.tensor[index] = staged


def raw(tensor: Tensor) -> memoryview:
    """The bytes of a tensor in row-major order: a view, if it is contiguous and on the CPU."""
    flat = tensor.detach().resolve_conj().cpu().contiguous().view(-1)
    # A lone element may have any stride, which a view of another dtype refuses.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data


def free_memory() -> float:
    """The bytes of RAM that this process can still take, as far as the system tells."""
    free = math.inf
    with suppress(AttributeError, OSError, ValueError):
        free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, IndexError):
        free = 1024 * int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0])
    with suppress(OSError, ValueError):  # A container's limit, less what cannot be reclaimed.
        group = Path("/sys/fs/cgroup")
        used = int((group / "memory.stat").read_text().split()[1])
        free = min(free, int((group / "memory.max").read_text()) - used)
    return free


def amount(size: float) -> str:
    """A number of bytes, for a message."""
    return f"{size / 1e9:,.1f} GB" if size >= 1e8 else f"{size / 1e6:.3g} MB"


def shortage(sizes: Mapping[str, int], free: float, where: str) -> str | None:
    """Why blocks of these sizes in bytes do not fit, or None if they do."""
    if sum(sizes.values()) <= free:
        return None
    largest = max(sizes, key=sizes.__getitem__)
    return (
        f"The buffer needs {amount(sum(sizes.values()))} {where} ({amount(sizes[largest])} for "
        f"{largest}), but {amount(free)} is free. Lower the capacity, keep observations once "
        "with store_once=, or use a LazyMemmapStorage whose scratch_dir is on a large disk."
    )


def check_ram(sizes: Mapping[str, int]) -> None:
    """Refuse blocks of these sizes in bytes if they do not fit in the free memory."""
    if why := shortage(sizes, free_memory(), "of memory"):
        raise MemoryError(why)


def zeros(count: int, dtype: type, what: str) -> np.ndarray:
    """An array for the buffer's own bookkeeping."""
    check_ram({what: count * np.dtype(dtype).itemsize})
    return np.zeros(count, dtype)


def empty(shape: Sequence[int], dtype: torch.dtype, folder: Path | None = None) -> Tensor:
    """An uninitialised tensor in RAM or, with `folder`, in a file without a name there."""
    size = max(16, math.prod(shape) * dtype.itemsize)  # No file can be mapped if it is empty.
    # NumPy asks for huge pages, which makes random reads cheaper.
    content = np.empty(size, np.uint8) if folder is None else _file_bytes(size, folder)
    with torch.inference_mode(False):
        return torch.from_numpy(content).view(dtype)[: math.prod(shape)].view(tuple(shape))


def _file_bytes(size: int, folder: Path) -> np.ndarray:
    """Memory backed by a file without a name, which goes with the array or with the process."""
    with tempfile.TemporaryFile(dir=folder, prefix="rlkit-") as file:
        # Writing to a hole in a mapped file kills the process if the disk is full by then.
        try:
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, size)
            else:
                for start in range(0, size, 1 << 20):
                    file.write(bytes(min(1 << 20, size - start)))
                file.flush()
        except OSError as error:
            raise OSError(
                error.errno or errno.ENOSPC,
                f"Could not reserve {amount(size)} in {folder}: {error.strerror}. Lower the "
                "capacity, or choose a scratch_dir on a larger disk.",
            ) from error
        return np.frombuffer(mmap.mmap(file.fileno(), size), np.uint8)
