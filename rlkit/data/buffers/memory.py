"""Large blocks of rows in RAM, on a device or in a file, and whether there is room for them."""

import errno
import math
import mmap
import os
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

_NUMPY = {
    getattr(torch, name)
    for name in (
        "bool",
        "uint8",
        "int8",
        "int16",
        "int32",
        "int64",
        "float16",
        "float32",
        "float64",
    )
}
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


class Block:
    """Rows of one shape and dtype. On the CPU numpy moves them, several times faster than torch."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.bits = None if tensor.dtype in _NUMPY else _BITS[tensor.itemsize]
        self.array = self._numpy(tensor) if tensor.is_cpu else None

    def _numpy(self, tensor: Tensor) -> np.ndarray:
        if self.bits is not None:
            tensor = tensor.resolve_conj().view(self.bits)
        return tensor.numpy(force=True)

    def take(self, slots: np.ndarray) -> Tensor:
        """A copy of the rows in `slots`, which has at least one dimension."""
        if self.array is None:
            return self.tensor[torch.as_tensor(slots, device=self.tensor.device)]
        rows = torch.from_numpy(self.array.take(slots, 0))
        return rows if self.bits is None else rows.view(self.tensor.dtype)

    def stage(self, rows: Tensor) -> Any:
        """The part of a write that can fail: bring `rows` into the form that `put` takes."""
        if self.array is not None:
            return self._numpy(rows)
        # A device may have no room for a second copy of all its rows, as when they are loaded.
        return rows.detach() if rows.nbytes > 1 << 28 else rows.detach().to(self.tensor.device)

    def put(self, slots: slice | np.ndarray, staged: Any) -> None:
        """Overwrite the rows in `slots`."""
        if self.array is not None:
            self.array[slots] = staged
        elif isinstance(slots, slice):
            self.tensor[slots] = staged
        else:
            device = self.tensor.device
            self.tensor[torch.as_tensor(slots, device=device)] = staged.to(device)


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


def zeros(count: int, dtype: type, what: str) -> np.ndarray:
    """An array for the buffer's own bookkeeping."""
    if why := shortage({what: count * np.dtype(dtype).itemsize}, free_memory(), "of memory"):
        raise MemoryError(why)
    return np.zeros(count, dtype)


def ram_bytes(size: int) -> Tensor:
    """Uninitialised memory. Numpy asks for huge pages, which makes random reads cheaper."""
    return torch.from_numpy(np.empty(size, np.uint8))


def file_bytes(size: int, folder: Path) -> Tensor:
    """Memory backed by a file without a name, which goes with the tensor or with the process."""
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
        return torch.from_numpy(np.frombuffer(mmap.mmap(file.fileno(), size), np.uint8))
