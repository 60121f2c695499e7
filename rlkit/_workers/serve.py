"""A worker's life: make one object, call its methods on request, and close it."""

import faulthandler
import os
import random
import select
import socket
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch

from rlkit._workers import shared
from rlkit._workers.channel import Channel, Classes, loads
from rlkit._workers.supervisor import outlive_sigterm

# The subjects of messages that are not the name of a method.
START, SHARE, RESULT, ERROR = "<start>", "<share>", "<result>", "<error>"
NOWHERE = -1
_AWAKE = 3e-4  # Seconds. A worker whose last request came this soon expects the next as soon.

Note = Callable[[int], None]
"""Tells the parent which item a worker is busy with, in case it dies or hangs there."""

Builder = Callable[[Note], Any]
"""Makes the object that a worker holds, which must have a method `close`."""


def serve(connection: socket.socket, inherited: tuple[Builder, Classes] | None = None) -> None:
    """Answer the parent until it closes the connection."""
    outlive_sigterm()
    torch.set_num_threads(1)
    torch.set_grad_enabled(True)
    seed_globals(np.random.SeedSequence())
    faulthandler.enable(2)
    worker = _Worker(Channel(connection), inherited)
    try:
        with suppress(EOFError, ConnectionError):
            in_a_loop = False
            while True:
                idle_since = time.perf_counter()
                if in_a_loop:
                    _stay_awake(connection, idle_since + _AWAKE)
                request = worker.channel.receive()
                in_a_loop = time.perf_counter() < idle_since + _AWAKE
                worker.answer(*request)
    finally:
        if worker.target is not None:
            worker.target.close()


def _stay_awake(connection: socket.socket, until: float) -> None:
    """Wait for a request without sleeping, but give way to any other work on this core.

    A core that has gone idle is slow to wake, and a virtual one is slower.
    """
    if sys.platform == "linux":
        poll = select.poll()
        poll.register(connection, select.POLLIN)
        while not poll.poll(0) and time.perf_counter() < until:
            os.sched_yield()


def seed_globals(sequence: np.random.SeedSequence) -> None:
    """Seed the global generators of torch, NumPy and `random`."""
    for_torch, for_numpy, for_random = sequence.generate_state(3).tolist()
    torch.manual_seed(for_torch)
    np.random.seed(for_numpy)
    random.seed(for_random)


def seed_simulators(seed: int) -> None:
    """Seed the global generators of NumPy and `random`, which hand-written envs draw from."""
    for_numpy, for_random = np.random.SeedSequence(seed).generate_state(2).tolist()
    np.random.seed(for_numpy)
    random.seed(for_random)


@contextmanager
def seeded(seed: int | None, gpus: Sequence[Any] = ()) -> Iterator[None]:
    """Seed the global generators, unless `seed` is None, and afterwards put them back."""
    before = np.random.get_state(), random.getstate()
    try:
        with torch.random.fork_rng(gpus):
            if seed is not None:
                torch.manual_seed(seed) if gpus else torch.default_generator.manual_seed(seed)
                seed_simulators(seed)
            yield
    finally:
        np.random.set_state(before[0])
        random.setstate(before[1])


def get_globals() -> dict[str, Any]:
    """The state of the global generators, as tensors and JSON values."""
    _, key, *rest = np.random.get_state()
    version, words, gauss = random.getstate()
    return {
        "torch": torch.get_rng_state(),
        "numpy": [torch.from_numpy(np.asarray(key, np.int64)), *rest],
        "random": [version, torch.tensor(words), gauss],
    }


def set_globals(state: dict[str, Any]) -> None:
    """The inverse of `get_globals`."""
    torch.set_rng_state(state["torch"].cpu().clone())
    key, position, has_gauss, cached = state["numpy"]
    np.random.set_state(("MT19937", key.tolist(), position, has_gauss, cached))
    version, words, gauss = state["random"]
    random.setstate((version, tuple(words.tolist()), gauss))


class _Worker:
    def __init__(self, channel: Channel, inherited: tuple[Builder, Classes] | None) -> None:
        self.channel, self.inherited = channel, inherited
        self.target: Any = None
        self.position = memoryview(bytearray(8)).cast("q")

    def note(self, item: int) -> None:
        self.position[0] = item

    def answer(self, subject: str, body: bytes) -> None:
        try:
            result = self.run(subject, body)
            reply = RESULT, b"" if result is None else self.encode(subject, result)
        except SystemExit:
            raise
        except BaseException as error:
            reply = ERROR, self.encode_error(error)
        self.note(NOWHERE)
        self.channel.send(*reply)

    def run(self, subject: str, body: bytes) -> Any:
        if subject == START:
            return self.start(*self.channel.loads(body))
        if subject == SHARE:
            method, layout = self.channel.loads(body)
            return getattr(self.target, method)(shared.receive(self.channel.socket, layout))
        return getattr(self.target, subject)(*(self.channel.loads(body) if body else ()))

    def start(self, index: int, layout: shared.Layout, dtype: torch.dtype, code: bytes) -> None:
        self.position = shared.receive(self.channel.socket, layout)[index].data
        torch.set_default_dtype(dtype)
        build, classes = self.inherited or loads(code)
        self.channel.know(classes)
        self.target = build(self.note)

    def encode(self, subject: str, result: object) -> bytes:
        try:
            return self.channel.dumps(result)
        except Exception as error:
            raise TypeError(
                f"The result of {subject} cannot be sent from a worker process: {error}. "
                "Ask for plain data instead."
            ) from error

    def encode_error(self, error: BaseException) -> bytes:
        """The error if it can be pickled, and in any case its summary, notes and traceback."""
        notes = vars(error).pop("__notes__", [])
        trace = "".join(traceback.format_exception(error)).rstrip()
        summary = "".join(traceback.format_exception_only(error)).rstrip()
        pickled = b""
        with suppress(Exception):
            pickled = self.channel.dumps(error)
        return self.channel.dumps((pickled, summary, notes, trace))
