"""The all-reduce of an update: through shared memory on one machine, else the process group.

For two ranks and the gradients of a small network, gloo takes 300 µs or more, which is as long as
a whole compiled update. Shared memory takes about 15 µs.
"""

import os
import select
import tempfile
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from itertools import permutations

import torch
from torch import Tensor
from torch import distributed as dist

from rlkit.training.distributed.ranks import communicate, gather_json, rank, timeout, world_size

_SHARED_MEMORY = "/dev/shm"
_MOST_RANKS = 16  # Each rank adds up all the parts itself, which does not scale.
_SPIN_SECONDS = 0.002  # Waking a process takes longer than most waits, so a wait spins first.
_MOST_LAYOUTS = 8  # Each keeps its memory and its pipes.


class AllReduce:
    """Replaces a flat tensor by its sum over the ranks, which is the same on all, bit for bit."""

    def __init__(self) -> None:
        self._sums: dict[object, Callable[[Tensor], object]] = {}

    def __call__(self, message: Tensor) -> None:
        if (layout := (message.shape, message.dtype, message.is_cpu)) not in self._sums:
            if len(self._sums) == _MOST_LAYOUTS:
                self._sums.clear()
            self._sums[layout] = _shared_sum(message) or dist.all_reduce
        communicate(self._sums[layout], message)

    def gather(self, value: Tensor) -> list[Tensor]:
        """As `all_gather`, for a small tensor: each rank fills its own row of a sum."""
        rows = value.new_zeros(world_size(), *value.shape)
        rows[rank()] = value
        self(rows.view(-1))
        return list(rows.unbind())


def _shared_sum(like: Tensor) -> "_SharedSum | None":
    """A sum of such tensors, if every rank can reach the shared memory of rank 0.

    Finding its random name is the proof. Containers may share a host name and have no such memory.
    """
    if not (like.is_cpu and 1 < world_size() <= _MOST_RANKS):
        return None
    with ExitStack() as stack:  # The folder goes at once: what is open lives on without a name.
        folder = None
        if rank() == 0:
            with suppress(OSError):  # Only Linux has this memory, and a container may have little.
                made = stack.enter_context(tempfile.TemporaryDirectory(dir=_SHARED_MEMORY))
                with open(f"{made}/slots", "xb") as file:
                    os.posix_fallocate(file.fileno(), 0, 2 * world_size() * like.nbytes)
                for sender, receiver in permutations(range(world_size()), 2):
                    os.mkfifo(f"{made}/{sender}-{receiver}")
                folder = made
        folder = gather_json(folder)[0]
        reachable = folder is not None and os.access(f"{folder}/slots", os.W_OK)
        return _SharedSum(folder, like) if all(gather_json(reachable)) else None


class _SharedSum:
    """Each rank writes its part to its slot, and sends a byte down a pipe to each other rank.

    The pipes order the writes before the reads, and break when a rank dies. Two sets of slots take
    turns, which is enough since a rank cannot be two sums ahead of one that still reads.
    """

    def __init__(self, folder: str, like: Tensor) -> None:
        self._rank, self._turn = rank(), 0
        size = 2 * world_size() * like.numel()
        memory = torch.from_file(f"{folder}/slots", shared=True, size=size, dtype=like.dtype)
        self._slots = [parts.unbind() for parts in memory.view(2, world_size(), -1)]
        others = [other for other in range(world_size()) if other != self._rank]
        # A pipe opens for writing only once it has a reader, so all ranks open that end first.
        self._incoming = self._open([f"{folder}/{n}-{self._rank}" for n in others], os.O_RDONLY)
        self._outgoing = self._open([f"{folder}/{self._rank}-{n}" for n in others], os.O_WRONLY)

    def _open(self, paths: list[str], mode: int) -> list[int]:
        """Open the pipes, and wait until every rank has opened its own."""
        pipes = [os.open(path, mode | os.O_NONBLOCK) for path in paths]
        for pipe in pipes:
            weakref.finalize(self, os.close, pipe)
        gather_json(None)
        return pipes

    def __call__(self, message: Tensor) -> None:
        self._turn = 1 - self._turn
        parts = self._slots[self._turn]
        parts[self._rank].copy_(message)
        for pipe in self._outgoing:
            os.write(pipe, b"\0")
        for pipe in self._incoming:
            _receive(pipe)
        torch.add(parts[0], parts[1], out=message)
        for part in parts[2:]:
            message.add_(part)


def _receive(pipe: int) -> None:
    ready, sleep_at = select.poll(), time.perf_counter() + _SPIN_SECONDS
    ready.register(pipe, select.POLLIN)
    while not ready.poll(0) and time.perf_counter() < sleep_at:
        os.sched_yield()
    if not (ready.poll(0) or ready.poll(1000 * timeout())):
        raise TimeoutError("its pipe timed out.")
    if not os.read(pipe, 1):
        raise BrokenPipeError("its pipe is closed.")
