"""Flat transitions that pass by in chunks, and a place to gather more of them than RAM holds."""

import math
import mmap
import os
import pathlib
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from rlkit._keys import KeyPath, show
from rlkit._tensordicts import Leaves
from rlkit.data.buffers import memory
from rlkit.data.columns import ColumnTypes, as_array, types_of

Chunks = Iterator[tuple[str, Leaves]]
"""Runs of rows, each with the words for its origin."""

CHUNK_BYTES = 16 << 20
# Without it, Linux refuses a private mapping that is larger than RAM.
_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


def spans(rows: int, row_bytes: int) -> list[tuple[int, int]]:
    """Starts and stops that cut `rows` into chunks."""
    step = max(1, CHUNK_BYTES // max(1, row_bytes))
    return [(start, min(start + step, rows)) for start in range(0, rows, step)]


def row_bytes(columns: Iterable[Any]) -> int:
    """The size of one row of these tensors or arrays."""
    return sum(math.prod(column.shape[1:]) * column.dtype.itemsize for column in columns)


def memory_budget() -> float:
    """The bytes of a dataset that may be held in RAM."""
    return memory.free_memory() / 2


def view(content: Any, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """A tensor over bytes."""
    with torch.inference_mode(False):
        if not math.prod(shape):
            return torch.empty(shape, dtype=dtype, device="cpu")
        return torch.from_numpy(np.frombuffer(content, np.uint8)).view(dtype).view(shape)


def map_file(file: IO[bytes]) -> Any:
    """A file's bytes, read on demand. Writes go to a private copy and never reach the file."""
    if not os.fstat(file.fileno()).st_size:
        return b""
    if sys.platform == "win32":
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    return mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE | _NORESERVE)


def not_finite(path: KeyPath, rows: Any) -> np.ndarray:
    """The numbers of the rows, of a tensor or an array, that hold a NaN or an infinity."""
    rows = as_array(rows)
    if rows.dtype.kind not in "fc" or (good := np.isfinite(rows)).all():
        return np.zeros(0, np.int64)
    if path[-1] in ("logits", "action_value"):  # There, minus infinity rules an action out.
        good |= rows == -np.inf
    return np.flatnonzero(~good.reshape(len(rows), -1).all(1))


def check_alike(found: ColumnTypes, first: ColumnTypes, where: str) -> None:
    """Refuse rows that cannot follow the first ones."""
    if odd := found.keys() ^ first.keys():
        raise ValueError(
            f"{where} differs from the rows before it: only one of them has {show(*sorted(odd))}. "
            "Give them all the same entries."
        )
    for path, (shape, dtype) in first.items():
        if found[path] != (shape, dtype):
            raise ValueError(
                f"{where} has {show(path)} of shape {tuple(found[path][0])} and dtype "
                f"{found[path][1]} in each row, but the rows before it have {tuple(shape)} and "
                f"{dtype}. Reshape or cast it."
            )


def check_disk(sizes: Mapping[str, int], folder: pathlib.Path, way_out: str) -> None:
    """Refuse entries of these sizes in bytes if the disk has no room for them."""
    free, total = shutil.disk_usage(folder).free, sum(sizes.values())
    if total > free:
        largest = max(sizes, key=sizes.__getitem__)
        raise OSError(
            f"The dataset needs {memory.amount(total)} ({memory.amount(sizes[largest])} for "
            f"{largest}), but {folder} has {memory.amount(free)} free. {way_out}"
        )


class Scratch:
    """RAM for as long as half of what is free suffices, and then files without names."""

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        self.folder = pathlib.Path(folder or tempfile.gettempdir())
        self.left = memory_budget()

    def check(self, sizes: Mapping[str, int]) -> None:
        """Refuse entries of these sizes in bytes if they fit nowhere."""
        if sum(sizes.values()) > self.left:
            self.folder.mkdir(parents=True, exist_ok=True)
            way_out = "It does not fit in memory either. Choose a scratch_dir on a larger disk."
            check_disk(sizes, self.folder, way_out)

    def reserve(self, name: str, size: int) -> bool:
        """Whether `size` bytes may be taken in RAM. If not, they have room in `folder`."""
        self.check({name: size})
        if size > self.left:
            return False
        self.left -= size
        return True

    def gather(self, chunks: Chunks) -> Leaves:
        """Join chunks of rows."""
        types: ColumnTypes = {}
        held: dict[KeyPath, bytearray] = {}
        files: dict[KeyPath, IO[bytes]] = {}
        rows = 0
        with ExitStack() as stack:
            for where, chunk in chunks:
                types = types or types_of(chunk, 1)
                check_alike(types_of(chunk, 1), types, where)
                rows += len(next(iter(chunk.values())))
                self.left -= sum(column.nbytes for column in chunk.values())
                for path, column in chunk.items():
                    held.setdefault(path, bytearray()).extend(memory.raw(column))
                if self.left < 0:
                    self.check({show(path): len(content) for path, content in held.items()})
                    for path in chunk:
                        if path not in files:
                            file = tempfile.TemporaryFile(dir=self.folder, prefix="rlkit-")  # noqa: SIM115
                            files[path] = stack.enter_context(file)
                        files[path].write(held.pop(path))
                        files[path].flush()
            contents = held | {path: map_file(file) for path, file in files.items()}
        return {p: view(contents[p], (rows, *shape), dtype) for p, (shape, dtype) in types.items()}
