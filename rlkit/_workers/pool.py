"""The parent's side: send commands to workers, and wait for them without missing a death."""

import math
import os
import pickle
import select
import signal
import sys
import time
import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray

from rlkit._workers.channel import ERROR, SHARE, START, Channel
from rlkit._workers.pickling import dumps
from rlkit._workers.serve import NOWHERE, Builder, serve
from rlkit._workers.shared import ArrayLayout, SharedArrays
from rlkit._workers.supervisor import DEFAULT_START_METHOD, GRACE, START_METHODS, Supervisor

_LEAST_TIME_TO_START = 120.0
_BUFFERED = 4096  # Bytes that fit any system's buffer, so that sending them needs nobody to read.
_STALLED = BlockingIOError, TimeoutError  # How a channel's timeout shows, on POSIX and on Windows.


class Pool:
    """A process for each builder, which holds the object that the builder makes.

    An error in a method is raised here, and the pool carries on. A worker that dies, or takes
    longer than `timeout` seconds over a command, closes the pool. So does an interrupt, unless
    it comes while waiting: then `call` discards the answers that are still due.

    `labels` say in errors what each worker holds, and `item` is the word for what workers note.
    A fork server imports the modules in `preload` once for all workers.
    """

    def __init__(
        self,
        builders: Sequence[Builder],
        *,
        labels: Sequence[str] | None = None,
        item: str = "item",
        timeout: float | None = None,
        start_method: str | None = None,
        preload: Sequence[str] = (),
    ) -> None:
        start_method = DEFAULT_START_METHOD if start_method is None else start_method
        _check_options(timeout, start_method)
        n, forked = len(builders), start_method == "fork"
        pickled = [b"" if forked else _pack(builder) for builder in builders]
        self._names = [f"worker {i}" + (f" ({labels[i]})" if labels else "") for i in range(n)]
        self._item = item
        self._due: dict[int, float] = {}  # When each busy worker began its command.
        self._queued: list[list[int]] = [[] for _ in range(n)]  # The sizes of those behind it.
        self._answers: dict[int, list[tuple[str, bytes]]] = {}
        self._in_transit = False  # Whether a message is in transit, or not yet accounted for.
        self._why_closed = ""

        def inherited(index: int, connection: Connection) -> None:
            serve(connection, builders[index])

        work = inherited if forked else f"{serve.__module__}:serve"
        self._supervisor = supervisor = Supervisor(n, start_method, work, preload)
        self._finalizer = weakref.finalize(self, supervisor.stop)
        self._channels = [Channel(connection) for connection in supervisor.connections]
        self._indices = {end.fileno(): index for index, end in enumerate(supervisor.connections)}
        self._readable = _poller([*self._indices, supervisor.control.fileno()])
        self._positions: dict[int, NDArray[Any]] = {}
        try:
            self._set_timeout(timeout and max(timeout, _LEAST_TIME_TO_START))
            layout = dict.fromkeys(range(n), ((1,), np.int64))
            with closing(SharedArrays(layout)) as memory:
                self._positions = memory.arrays
                for index, builder in enumerate(pickled):
                    self._positions[index][0] = NOWHERE
                    body = dumps((index, layout, torch.get_default_dtype(), builder))
                    self._post(index, START, body, memory)
            self.receive(range(n))
            self._set_timeout(timeout)
        except BaseException:
            self._stop("they could not start", patient=len(self._due) < n)
            raise

    def __len__(self) -> int:
        return len(self._channels)

    def __reduce__(self) -> NoReturn:
        raise TypeError("Worker processes cannot be copied or pickled. Use state_dict instead.")

    @property
    def closed(self) -> bool:
        """Whether the workers have been stopped, or can no longer be talked to."""
        return self._in_transit or not self._finalizer.alive

    def call(self, method: str, *args: Any, workers: Sequence[int] | None = None) -> list[Any]:
        """Call a method in all workers, or in some. Nothing is pickled for no `args` or a None."""
        workers = range(len(self._channels)) if workers is None else workers
        self.settle()
        body = _encode(method, args) if args else b""
        for index in workers:
            self._post(index, method, body)
        return self._results(workers)

    def scatter(self, method: str, arguments: Sequence[Any]) -> list[Any]:
        """Call a method in all workers, each with an argument of its own."""
        self.settle()
        bodies = [_encode(method, (own,)) for own in arguments]
        for index, body in enumerate(bodies):
            self._post(index, method, body)
        return self.receive(range(len(bodies)))

    def share(self, method: str, layout: ArrayLayout) -> dict[Any, NDArray[Any]]:
        """Make shared arrays, and call a method in all workers with them."""
        self.settle()
        with closing(SharedArrays(layout)) as memory:
            body = dumps((method, layout))
            for index in range(len(self)):
                self._post(index, SHARE, body, memory)
            self.receive(range(len(self)))
        return memory.arrays

    def send(self, index: int, method: str, *args: Any) -> None:
        """Start a method in a worker, after those that it was sent before."""
        self.check_open()
        self._post(index, method, _encode(method, args) if args else b"")

    def send_memory(self, index: int, method: str, layout: ArrayLayout) -> dict[Any, NDArray[Any]]:
        """Make shared arrays, and `send` them to a method in one worker."""
        self.check_open()
        with closing(SharedArrays(layout)) as memory:
            self._post(index, SHARE, dumps((method, layout)), memory)
        return memory.arrays

    def ready(self) -> list[int]:
        """Wait until there are answers to `receive`, and list their workers, oldest first."""
        self.check_open()
        while self._due and not self._answers:
            self._wait()
        return list(self._answers)

    def receive(self, workers: Sequence[int]) -> list[Any]:
        """Wait for the next answer of each of these workers, and raise the first error."""
        self.check_open()
        return self._results(workers)

    def _results(self, workers: Sequence[int]) -> list[Any]:
        for index in workers:
            while index not in self._answers:
                self._wait()
        answers = []
        for index in workers:  # All are taken before any error is raised.
            first, *later = self._answers.pop(index)
            answers.append((index, *first))
            if later:
                self._answers[index] = later
        results = []
        for index, subject, body in answers:
            if subject == ERROR:
                raise self._remote_error(index, body)
            results.append(pickle.loads(body) if body else None)
        return results

    def settle(self) -> None:
        """Wait until all workers are idle, and discard the answers that nobody has received."""
        self.check_open()
        while self._due:
            self._wait()
        self._answers.clear()

    def close(self) -> None:
        """Let the workers close their objects, and end them. Calling it again does nothing."""
        idle = [index for index in range(len(self)) if index not in self._due]
        codes = self._stop("close was called")
        if failed := [f"{self._names[i]} {fate(codes[i])}" for i in idle if codes.get(i)]:
            warnings.warn(
                f"Not all workers closed cleanly in the {GRACE:g} s that they get: "
                f"{', '.join(failed)}.",
                RuntimeWarning,
                stacklevel=2,
            )

    def check_open(self) -> None:
        """Raise unless the workers can be used."""
        if self._in_transit:
            self._stop("a message to or from them was interrupted")
        if not self._finalizer.alive:
            raise RuntimeError(
                f"The workers are closed, because {self._why_closed or 'the program is ending'}."
            )
        if os.getpid() != self._supervisor.owner:
            raise RuntimeError("These workers belong to the process that this one was forked from.")

    def _set_timeout(self, timeout: float | None) -> None:
        self._timeout = timeout or math.inf
        for channel in self._channels:
            channel.set_timeout(timeout)

    def _post(
        self, index: int, subject: str, body: bytes, memory: SharedArrays | None = None
    ) -> None:
        # The 64 bytes are room for the subject and the framing.
        channel, queued, size = self._channels[index], self._queued[index], len(body) + 64
        # A worker reads nothing while it answers, so two large messages would wait for each other.
        while index in self._due and sum(queued) + size > _BUFFERED:
            self._wait()
        self._in_transit = True
        if index in self._due:
            queued.append(size)
        else:
            self._due[index] = time.monotonic()
        try:
            channel.send(subject, body)
            if memory is not None:
                memory.send(channel.connection)
        except OSError as error:
            self._fail(index, hung=isinstance(error, _STALLED))
        self._in_transit = False

    def _wait(self) -> None:
        """Sleep until a worker answers, dies or runs out of time, or for half a second."""
        oldest, began = next(iter(self._due.items()))
        left = began + self._timeout - time.monotonic()
        events = self._readable(1000 * max(0, min(left, 0.5)))  # On Windows Ctrl-C ends no wait.
        self._in_transit = True
        for handle, _ in events:
            index = self._indices.get(handle, -1)
            if index not in self._due:  # Only a death is announced unasked.
                self._fail(index)
            try:
                self._answers.setdefault(index, []).append(self._channels[index].receive())
            except (EOFError, OSError) as error:
                self._fail(index, hung=isinstance(error, _STALLED))
            del self._due[index]
            if self._queued[index]:
                del self._queued[index][0]
                self._due[index] = time.monotonic()
        if left <= 0 and self._due.get(oldest) == began:
            self._fail(oldest, hung=True)
        self._in_transit = False

    def _fail(self, index: int, hung: bool = False) -> NoReturn:
        if hung:
            what = f"{self._names[index]} gave no answer within the timeout of {self._timeout:g} s"
        elif notice := self._supervisor.next_exit():
            index, code = notice
            what = f"{self._names[index]} {fate(code)}"
        else:
            what, index = "the process that supervises the workers has ended", -1
        if index >= 0 and (position := self._positions[index][0]) != NOWHERE:
            what += f" while in {self._item} {position}"
        self._stop(what, kill=self._due)
        advice = " Pass a larger timeout, or None, if it needs longer." if hung else ""
        message = f"{what[0].upper()}{what[1:]}. All workers are now closed.{advice}"
        raise (TimeoutError if hung else RuntimeError)(message) from None

    def _stop(self, why: str, patient: bool = True, kill: Iterable[int] = ()) -> dict[int, int]:
        if not self._finalizer.detach():
            return {}
        self._why_closed, self._positions = why, {}
        for index in kill:
            self._supervisor.kill(index)
        return self._supervisor.stop(patient)

    def _remote_error(self, index: int, body: bytes) -> BaseException:
        """The worker's error, of its own type if it can be rebuilt, saying where it came from."""
        pickled, summary, notes, trace = pickle.loads(body)
        error: BaseException = RuntimeError(summary)
        with suppress(Exception):
            error = pickle.loads(pickled)
        origin = "\n".join([*notes, f"In {self._names[index]}:", trace])
        plain = type(error).__str__ is BaseException.__str__
        if plain and [type(argument) for argument in error.args] in ([], [str]):
            error.args = (f"{error}\n{origin}",)  # A log of `str(error)` would lack a note.
        else:
            error.add_note(origin)
        return error


def _poller(handles: list[int]) -> Callable[[float], list[tuple[int, int]]]:
    """A function that waits for so many milliseconds until some of the handles can be read.

    `multiprocessing.connection.wait` and `selectors` would add Python calls to every step.
    """
    if sys.platform == "win32":
        return lambda millis: [(h, 0) for h in select.select(handles, [], [], millis / 1000)[0]]
    poll = select.poll()
    for handle in handles:
        poll.register(handle, select.POLLIN)
    return poll.poll


def _check_options(timeout: float | None, start_method: str) -> None:
    if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
        raise ValueError(f"timeout is a positive number of seconds, or None, but got {timeout!r}.")
    if start_method not in START_METHODS:
        raise ValueError(
            f"start_method is one of {', '.join(START_METHODS)} on this system, "
            f"but got {start_method!r}."
        )


def _encode(method: str, args: tuple[Any, ...]) -> bytes:
    try:
        return dumps(args)
    except Exception as error:
        raise TypeError(
            f"The arguments of {method} cannot be sent to a worker process: {error}."
        ) from error


def _pack(builder: Builder) -> bytes:
    try:
        return dumps(builder)
    except Exception as error:
        raise TypeError(
            f"The factory cannot be sent to a worker process: {error}. Make such objects inside "
            "the factory instead of referring to them from it."
        ) from error


def fate(code: int) -> str:
    """How a process with this exit code ended, in words."""
    with suppress(ValueError):
        if code < 0:
            return f"was killed by {signal.Signals(-code).name} (exit code {code})"
    return f"ended with exit code {code}"
