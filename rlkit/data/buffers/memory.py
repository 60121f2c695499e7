"""Large tensors in RAM or in a file, and whether there is room for them."""

import errno
import math
import mmap
import os
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from rlkit._devices import as_bytes


def raw(tensor: Tensor) -> memoryview:
    """The bytes of a tensor in row-major order: a view, if it is contiguous and on the CPU."""
    return as_bytes(tensor.cpu()).numpy().data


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


def free_on(device: torch.device) -> float:
    """The same for any device. What torch holds there but does not use counts as free."""
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused
    return math.inf if device.type == "meta" else free_memory()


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
