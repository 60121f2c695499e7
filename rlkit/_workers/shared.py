"""NumPy arrays in shared memory that has no name, so that it goes with its last user."""

import math
import mmap
import os
import shutil
import socket
import sys
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rlkit._workers.channel import as_socket

ArrayLayout = Mapping[Any, tuple[tuple[int, ...], Any]]
"""The shape and dtype of each array."""

TensorLayout = dict[Any, tuple[tuple[int, ...], torch.dtype]]
"""The shape and dtype of each tensor."""

_FOLDER = "/dev/shm"
_ALIGNMENT = 64


class SharedArrays:
    """Zeroed arrays that `send` hands to another process, which calls `receive`.

    The memory lasts until `close` is called and the arrays are gone, in every process.
    """

    def __init__(self, layout: ArrayLayout) -> None:
        size = _offsets(layout)[-1]
        if sys.platform == "win32":
            self._tag = os.urandom(16).hex()
            memory = mmap.mmap(-1, size, self._tag)
        else:
            self._descriptor = _reserve(size)
            memory = mmap.mmap(self._descriptor, size)
        self.arrays = _carve(memory, layout)

    def send(self, connection: Connection) -> None:
        """Let the process at the other end map the memory."""
        if sys.platform == "win32":
            connection.send(self._tag)
        else:
            # On macOS, `multiprocessing.reduction` would wait for a worker that may be busy.
            with as_socket(connection) as own:
                socket.send_fds(own, [b"m"], [self._descriptor])

    def close(self) -> None:
        """Give up the means to `send`. The arrays stay valid."""
        if sys.platform != "win32":
            os.close(self._descriptor)


def receive(connection: Connection, layout: ArrayLayout) -> dict[Any, NDArray[Any]]:
    """The arrays that the other end has sent."""
    size = _offsets(layout)[-1]
    if sys.platform == "win32":
        return _carve(mmap.mmap(-1, size, connection.recv()), layout)
    with as_socket(connection) as own:
        (descriptor,) = socket.recv_fds(own, 1, 1)[1]
    try:
        return _carve(mmap.mmap(descriptor, size), layout)
    finally:
        os.close(descriptor)


def tensor_layout(tensors: Mapping[Any, torch.Tensor]) -> TensorLayout:
    """What `slots_layout` needs to make room for these tensors."""
    return {key: (tuple(tensor.shape), tensor.dtype) for key, tensor in tensors.items()}


def slots_layout(layout: TensorLayout, slots: int) -> ArrayLayout:
    """Arrays of bytes, since NumPy lacks some dtypes, for `slots` sets of tensors."""
    return {
        None: ((), np.uint8),  # Memory of no size cannot be mapped.
        **{
            (key, shape, dtype): ((slots, max(1, math.prod(shape)) * dtype.itemsize), np.uint8)
            for key, (shape, dtype) in layout.items()
        },
    }


def as_slots(arrays: Mapping[Any, NDArray[Any]]) -> dict[int, dict[Any, torch.Tensor]]:
    """The sets of tensors in arrays of a `slots_layout`, by number. Any that is absent is empty."""
    slots: dict[int, dict[Any, torch.Tensor]] = defaultdict(dict)
    for key, shape, dtype in filter(None, arrays):
        for slot, row in enumerate(arrays[key, shape, dtype]):
            slots[slot][key] = torch.from_numpy(row).view(dtype)[: math.prod(shape)].view(shape)
    return slots


def _reserve(size: int) -> int:
    """A nameless file whose pages exist. Touching one that cannot be had would be a SIGBUS."""
    folder = _FOLDER if os.access(_FOLDER, os.W_OK) else tempfile.gettempdir()
    with tempfile.TemporaryFile(dir=folder) as file:
        usage = shutil.disk_usage(folder)
        refusal = MemoryError(
            f"The workers need {size / 2**20:,.1f} MiB of shared memory, but {folder} has "
            f"{usage.free / 2**20:,.1f} MiB free. Use fewer envs or smaller observations, or "
            "enlarge it (in Docker, with --shm-size)."
        )
        if usage.total and size > usage.free:  # A tmpfs without a limit reports a total of 0.
            raise refusal
        try:
            file.truncate(size)
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, size)
        except OSError as error:
            raise refusal from error
        return os.dup(file.fileno())


def _offsets(layout: ArrayLayout) -> list[int]:
    """Where each array starts, and then the size of the whole."""
    offsets = [0]
    for shape, dtype in layout.values():
        size = math.prod(shape) * np.dtype(dtype).itemsize
        offsets.append(offsets[-1] + (size // _ALIGNMENT + 1) * _ALIGNMENT)
    return offsets


def _carve(memory: mmap.mmap, layout: ArrayLayout) -> dict[Any, NDArray[Any]]:
    return {
        key: np.ndarray(shape, dtype, memory, offset)
        for (key, (shape, dtype)), offset in zip(layout.items(), _offsets(layout), strict=False)
    }
