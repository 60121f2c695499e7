"""A worker's life: make one object, call its methods on request, and close it."""

import faulthandler
import os
import pickle
import select
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch

from rlkit._seeding import seed_globals
from rlkit._workers import shared
from rlkit._workers.channel import ERROR, RESULT, SHARE, START, Channel
from rlkit._workers.pickling import dumps
from rlkit._workers.supervisor import outlive_signals

NOWHERE = -1
_AWAKE = 3e-4  # Seconds. A worker whose last request came this soon expects the next as soon.

Note = Callable[[int], None]
"""Tells the parent which item a worker is busy with, in case it dies or hangs there."""

Builder = Callable[[Note], Any]
"""Makes the object that a worker holds, which must have a method `close`."""


def serve(connection: Connection, inherited: Builder | None = None) -> None:
    """Answer the parent until it closes the connection. A copy of it has `inherited` a builder."""
    outlive_signals()
    torch.set_num_threads(1)
    torch.set_grad_enabled(True)
    seed_globals(np.random.SeedSequence())
    faulthandler.enable(2)
    worker = _Worker(Channel(connection), inherited)
    handle = connection.fileno()
    try:
        with suppress(EOFError, OSError):
            in_a_loop = False
            while True:
                idle_since = time.perf_counter()
                if in_a_loop:
                    _stay_awake(handle, idle_since + _AWAKE)
                request = worker.channel.receive()
                in_a_loop = time.perf_counter() < idle_since + _AWAKE
                worker.answer(*request)
    finally:
        if worker.target is not None:
            worker.target.close()


def _stay_awake(handle: int, until: float) -> None:
    """Wait for a request without sleeping, but give way to any other work on this core.

    A core that has gone idle is slow to wake, and a virtual one is slower.
    """
    if sys.platform == "linux":
        poll = select.poll()
        poll.register(handle, select.POLLIN)
        while not poll.poll(0) and time.perf_counter() < until:
            os.sched_yield()


class _Worker:
    def __init__(self, channel: Channel, inherited: Builder | None) -> None:
        self.channel, self.inherited = channel, inherited
        self.dumps = partial(dumps, forked=inherited is not None)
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
            return self.start(*pickle.loads(body))
        if subject == SHARE:
            method, layout = pickle.loads(body)
            return getattr(self.target, method)(shared.receive(self.channel.connection, layout))
        return getattr(self.target, subject)(*(pickle.loads(body) if body else ()))

    def start(
        self, index: int, layout: shared.ArrayLayout, dtype: torch.dtype, code: bytes
    ) -> None:
        self.position = shared.receive(self.channel.connection, layout)[index].data
        torch.set_default_dtype(dtype)
        build = self.inherited or pickle.loads(code)
        self.target = build(self.note)

    def encode(self, subject: str, result: object) -> bytes:
        try:
            return self.dumps(result)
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
            pickled = self.dumps(error)
        return self.dumps((pickled, summary, notes, trace))
