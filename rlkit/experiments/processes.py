"""Running jobs on this machine, in processes that cannot outlive this one.

Where it can be, a process is a fork of this one, so it has the imports and nothing that another run
has done. One that has made a short run without any of the user's code makes the next too, and keeps
its compiled kernels: rlkit's own code leaves nothing else behind.
"""

import importlib
import io
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Generator, Sequence
from contextlib import suppress
from functools import cache
from multiprocessing.connection import Connection, wait
from queue import SimpleQueue
from typing import NoReturn

import torch
from tqdm import tqdm

from rlkit._extras import installed
from rlkit._workers.pickling import dumps
from rlkit._workers.pool import fate
from rlkit._workers.supervisor import Supervisor
from rlkit.experiments.jobs import Job
from rlkit.training.runs.curves import plot_curve
from rlkit.training.runs.interrupts import Interrupts

Reports = Generator[tuple[list[Job], dict[Job, str]], None, None]
"""Every so often, the jobs that are under way, and what to say of each that has just ended, should
it have left neither a result nor an error."""

_SHORT = 60.0  # Seconds. A longer run may leave much memory behind, and gains little from reuse.


def has_room(job: Job, running: Sequence[Job], limit: int | None) -> bool:
    """Whether a job can start: by the `limit` on their number, or else by the free cores."""
    if limit is not None:
        return len(running) < limit
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return not running or sum(each.cores for each in (*running, job)) <= cores


def run_here(jobs: Sequence[Job], limit: int | None) -> Reports:
    """Run the jobs in their order. On a signal those under way save, and then it is delivered."""
    waiting, interrupts, processes = list(jobs), Interrupts(), _Processes()
    running = processes.running
    interrupts.hold()
    try:
        while running or (waiting and not interrupts.ending):
            while waiting and not interrupts.ending and has_room(waiting[0], [*running], limit):
                processes.start(waiting.pop(0))
            if interrupts.ending:
                processes.ask_to_stop()
            elif interrupts.pending:  # The program has a handler, which decides what it means.
                interrupts.pass_on()
            fates = processes.collect()
            stopped = [j for j in fates if interrupts.ending and not (j.finished or j.failure())]
            yield [*running, *stopped], {j: how for j, how in fates.items() if j not in stopped}
    finally:
        processes.kill()
        interrupts.release()
    if interrupts.ending:
        interrupts.deliver(interrupts.ending)


class _Processes:
    """To a process go a job, or nothing for a stop. From it comes nothing when it is free again."""

    def __init__(self) -> None:
        self.running: dict[Job, Supervisor] = {}
        self._free: dict[Job, Supervisor] = {}
        self._asked = False

    def start(self, job: Job) -> None:
        last = next((each for each in self._free if each.threads == job.threads), None)
        if last and not job.has_own_code:
            self.running[job] = self._free.pop(last)
            self._send(job, dumps(job))
        elif _can_fork(job):
            _warm_up(envpool=job.given.get("backend", "auto") in ("auto", "envpool"))
            self.running[job] = Supervisor(1, "fork", lambda _, end: serve(end, job), ())
        else:
            self.running[job] = Supervisor(1, "spawn", f"{__name__}:serve", ())
            self._send(job, dumps(job))

    def ask_to_stop(self) -> None:
        for job in () if self._asked else self.running:
            self._send(job, b"")
        self._asked = True

    def _send(self, job: Job, message: bytes) -> None:
        with suppress(OSError):  # `collect` reports a death.
            self.running[job].connections[0].send_bytes(message)

    def collect(self) -> dict[Job, str]:
        """Wait a moment for jobs to end, and say how their processes did."""
        while self._free:
            self._free.popitem()[1].stop()
        ends = {
            end: j for j, each in self.running.items() for end in (each.control, *each.connections)
        }
        fates = {}
        for job in {ends[end] for end in wait(list(ends), 0.5)} if ends else ():
            process, how = self.running.pop(job), "ended"
            with suppress(EOFError, OSError):
                if process.connections[0].poll():
                    process.connections[0].recv_bytes()
                    self._free[job] = process
            if job not in self._free and (code := process.stop().get(0)):
                how = fate(code) + ", as happens when memory runs out" * (code == -9)
            fates[job] = f"Its process {how}, and left no result."
        return fates

    def kill(self) -> None:
        for process in self.running.values():
            process.stop(patient=False)
        for process in self._free.values():
            process.stop()


def _can_fork(job: Job) -> bool:
    """CUDA, and the threads of OpenMP and of Polars, fail in a fork of a process that used them."""
    used = torch.cuda.is_initialized() or "polars" in sys.modules
    return sys.platform == "linux" and job.threads == 1 and not used


@cache
def _warm_up(envpool: bool) -> None:
    """Load once what each run would load only when it needs it, for seconds in all."""
    from numba import njit

    njit(lambda: None)()
    for module in "gymnasium", *(["envpool"] if envpool and installed("envpool") else []):
        importlib.import_module(module)
    plot_curve([{"frames": 1}], 0, "", io.BytesIO())


def serve(connection: Connection, inherited: Job | None = None) -> None:
    """The life of a process. A fork has `inherited` its first job."""
    messages: SimpleQueue[bytes] = SimpleQueue()

    def listen() -> NoReturn:
        with suppress(EOFError, OSError):
            while True:
                if message := connection.recv_bytes():
                    messages.put(message)
                else:
                    signal.raise_signal(signal.SIGTERM)
        os._exit(1)  # If the sweep has died, the same command must find the run's lock free.

    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    threading.Thread(target=listen, daemon=True).start()
    tqdm.set_lock(threading.RLock())  # The sweep's is shared, and a crash would leave it held.
    torch.set_num_threads(1)
    torch.set_grad_enabled(True)
    job = inherited or pickle.loads(messages.get())
    while True:
        began = time.monotonic()
        job()
        if job.has_own_code or not job.finished or time.monotonic() > began + _SHORT:
            return
        connection.send_bytes(b"")
        job = pickle.loads(messages.get())
