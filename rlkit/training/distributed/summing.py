"""The all-reduce of an update: through shared memory where it can be, and else the process group.

A round trip through gloo takes about as long as the whole update of a small network.
"""

import mmap
import os
import select
import shutil
import tempfile
import time
import weakref
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor
from torch import distributed as dist

from rlkit.training.distributed.ranks import communicate, gather_json, rank, world_size

_MEMORY = "/dev/shm"
_MOST_RANKS = 16  # Each rank adds up all the parts itself.
_SPIN, _PATIENCE = 0.002, 1800  # Seconds before a wait sleeps, and before it gives up.


class AllReduce:
    """Replaces a flat tensor by its sum over the ranks, which is the same on all, bit for bit."""

    def __init__(self) -> None:
        self._kind: object = None
        self._local: _SharedSum | None = None

    def __call__(self, message: Tensor) -> None:
        if (kind := (message.shape, message.dtype)) != self._kind:
            self._kind, self._local = kind, None
            if message.is_cpu and 1 < world_size() <= _MOST_RANKS:
                local = _SharedSum()
                self._local = local if local.connect(message) else None
        communicate(self._local or dist.all_reduce, message)


class _SharedSum:
    """Each rank writes its part, and sends a byte down a pipe to each other rank.

    The pipes order the writes before the reads, and break when a rank dies. Two sets of slots take
    turns: a rank cannot be two sums ahead of one that still reads.
    """

    def __init__(self) -> None:
        self._rank, self._turn = rank(), 0
        self._incoming: list[int] = []
        self._outgoing: list[int] = []
        weakref.finalize(self, _close, self._incoming, self._outgoing)

    def connect(self, like: Tensor) -> bool:
        """Whether all ranks are on this machine, and have the memory and the pipes."""
        ranks, own, folder = world_size(), self._rank, ""
        others = [other for other in range(ranks) if other != own]

        def create() -> None:
            with open(f"{folder}/slots", "xb") as file:  # If memory is short, this says so now.
                os.posix_fallocate(file.fileno(), 0, 2 * ranks * like.nbytes)
            for name in (f"{a}-{b}" for a in range(ranks) for b in range(ranks) if a != b):
                os.mkfifo(f"{folder}/{name}")

        def listen() -> None:
            with open(f"{folder}/slots", "r+b") as file:
                memory = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=like.dtype)
            self._slots = [list(parts) for parts in memory.view(2, ranks, -1)]
            for other in others:
                self._incoming.append(
                    os.open(f"{folder}/{other}-{own}", os.O_RDONLY | os.O_NONBLOCK)
                )

        def speak() -> None:
            for other in others:
                self._outgoing.append(
                    os.open(f"{folder}/{own}-{other}", os.O_WRONLY | os.O_NONBLOCK)
                )

        if own == 0 and hasattr(os, "posix_fallocate"):
            with suppress(OSError):
                folder = tempfile.mkdtemp(prefix="rlkit-", dir=_MEMORY)
        try:
            folder = gather_json(folder)[0]
            steps = create if own == 0 else lambda: None, listen, speak
            return bool(folder) and all(all(gather_json(_works(step))) for step in steps)
        finally:
            if own == 0 and folder:  # What is open lives on without a name.
                shutil.rmtree(folder, ignore_errors=True)

    def __call__(self, message: Tensor) -> None:
        self._turn = 1 - self._turn
        parts = self._slots[self._turn]
        parts[self._rank].copy_(message)
        try:
            for pipe in self._outgoing:
                os.write(pipe, b"\0")
        except BrokenPipeError:
            raise RuntimeError("its pipe is closed.") from None
        for pipe in self._incoming:
            _receive(pipe)
        torch.add(parts[0], parts[1], out=message)
        for part in parts[2:]:
            message.add_(part)


def _works(step: Callable[[], None]) -> bool:
    try:
        step()
    except OSError:
        return False
    return True


def _receive(pipe: int) -> None:
    ready, sleep_at = select.poll(), time.perf_counter() + _SPIN
    ready.register(pipe, select.POLLIN)
    while not ready.poll(0) and time.perf_counter() < sleep_at:
        os.sched_yield()
    if not ready.poll(1000 * _PATIENCE):
        raise RuntimeError(f"it has been silent for {_PATIENCE} s.")
    if not os.read(pipe, 1):
        raise RuntimeError("its pipe is closed.")


def _close(*groups: list[int]) -> None:
    for pipes in groups:
        while pipes:
            os.close(pipes.pop())
