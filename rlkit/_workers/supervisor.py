"""The process that starts the workers, reports their exit codes and outlives none of them.

It runs no user code, so it can end workers that are stuck, even after its parent was killed.
It leads a session of its own: the terminal's Ctrl-C reaches only the parent, and the processes
that workers start end with them. No process runs the user's program again.
"""

import gc
import importlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from rlkit._workers.channel import as_socket, pipe

START_METHODS = ("spawn",) if sys.platform == "win32" else ("forkserver", "spawn", "fork")
DEFAULT_START_METHOD = "forkserver" if sys.platform == "linux" else "spawn"
GRACE = 3.0
"""The seconds that workers get to close what they hold."""
ENDING_SIGNALS = [
    getattr(signal, f"SIG{name}")
    for name in ("TERM", "HUP", "QUIT", "USR1", "USR2", "XCPU", "PWR", "BREAK")
    if hasattr(signal, f"SIG{name}")
]
"""Those, beside Ctrl-C, with which terminals and schedulers ask a process to end."""
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")

Work = Callable[[int, Connection], None] | str
"""What a worker runs: a function of its index and its connection, which it gets by a fork, or the
`"module:name"` of a function of its connection."""


class Supervisor:
    """The parent's handle on a supervisor of `n` workers, with a connection to each of them.

    Over `control`, the parent sends the index of a worker to kill, or None to end them all, and
    gets the index and the exit code of each that ends.
    """

    def __init__(self, n: int, start_method: str, work: Work, preload: Sequence[str]) -> None:
        self.owner = os.getpid()
        ours, theirs = zip(*(pipe() for _ in range(n + 1)), strict=True)
        self.control, *self.connections = ours
        self.process: subprocess.Popen[bytes] | _Fork
        try:
            if start_method == "fork":
                run = partial(_supervise, self.owner, theirs, work)
                self.process = _Fork(run, unused=ours, new_session=True)
            else:
                handles = [end.fileno() for end in theirs]
                arguments = (self.owner, handles, start_method, work, list(preload))
                self.process = _launch(_run_supervisor, arguments, handles, new_session=True)
        except BaseException:
            _close(ours)
            raise
        finally:
            _close(theirs)

    def next_exit(self) -> tuple[int, int] | None:
        """The next worker to end and its exit code, or None if that cannot be learnt."""
        with suppress(EOFError, OSError):
            if self.control.poll(GRACE + 1):
                return self.control.recv()
        return None

    def kill(self, index: int) -> None:
        """End a worker at once."""
        with suppress(OSError):
            self.control.send(index)

    def stop(self, patient: bool = True) -> dict[int, int]:
        """End all processes, and return the exit codes that were not yet read."""
        if os.getpid() != self.owner:  # A forked copy of the parent must leave them alone.
            return {}
        try:
            _close(self.connections, shut_down=True)
            with suppress(OSError):
                self.control.send(None)
            return dict(iter(self.next_exit, None)) if patient else {}
        finally:
            self.control.close()
            if sys.platform != "win32":
                with suppress(OSError):
                    os.killpg(self.process.pid, signal.SIGKILL)
                self.process.kill()
            self.process.wait()


def _run_supervisor(
    parent: int, handles: list[int], start_method: str, work: str, preload: list[str]
) -> None:
    ends = [_adopt(handle) for handle in handles]
    if start_method == "spawn":
        _run_and_exit(partial(_supervise, parent, ends, work))
    _preload(parent, [work.partition(":")[0], *preload])
    _run_and_exit(partial(_supervise, parent, ends, lambda _, end: resolve_name(work)(end)))


def _run_worker(work: str, handle: int) -> None:
    _run_and_exit(partial(resolve_name(work), _adopt(handle)))


def _preload(parent: int, modules: list[str]) -> None:
    """Import what all workers need. That takes seconds, in which the parent may die."""

    def watch() -> None:
        while not loaded.wait(0.1):
            if os.getppid() != parent:
                os._exit(1)

    loaded, watcher = threading.Event(), threading.Thread(target=watch, daemon=True)
    watcher.start()
    # Otherwise a module that asks whether there is a GPU makes CUDA unusable after the fork.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    gc.disable()  # Collections take a good part of the time of these imports, and find nothing.
    for module in modules:
        importlib.import_module(module)
    gc.freeze()
    gc.enable()
    loaded.set()
    watcher.join()


def outlive_signals() -> None:
    """Slurm and systemd send them to every process of a job, whose parent needs us to save.

    This is a handler, since the processes that an env starts would inherit `SIG_IGN`.
    """
    for number in ENDING_SIGNALS:
        signal.signal(number, lambda *_: None)
        if sys.platform != "win32":
            os.register_at_fork(after_in_child=partial(signal.signal, number, signal.SIG_DFL))


def _supervise(parent: int, ends: Sequence[Connection], work: Work) -> None:
    """Start a process to `work` on each connection, and watch them until told to stop."""
    control, *connections = ends
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():  # A forked process has the handlers of the program.
        if callable(signal.getsignal(number)) or number == getattr(signal, "SIGCHLD", None):
            signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    outlive_signals()
    running: dict[int, subprocess.Popen[bytes] | _Fork] = {}

    def report() -> None:
        for index, process in list(running.items()):
            if (code := process.poll()) is not None:
                del running[index]
                with suppress(OSError):
                    control.send((index, code))

    def obey() -> bool:
        """Carry out the parent's order, if it sends one soon, and say whether to go on."""
        if control.poll(0.1):
            index = None
            with suppress(EOFError, OSError):
                index = control.recv()
            if index is None:
                return False
            if index in running:
                running[index].kill()
        # The parent's death does not close the connection while a fork of it lives.
        return sys.platform == "win32" or os.getppid() == parent

    try:
        for index, end in enumerate(connections):
            if isinstance(work, str):
                running[index] = _launch(_run_worker, (work, end.fileno()), [end.fileno()])
            else:
                others = [other for other in ends if other is not end]
                running[index] = _Fork(partial(work, index, end), unused=others)
            end.close()
        while obey():
            report()
        deadline = time.monotonic() + GRACE
        while running and time.monotonic() < deadline:
            time.sleep(0.002)
            report()
    finally:
        for process in running.values():
            process.kill()
            process.wait()
        report()
    if sys.platform != "win32":
        os.killpg(os.getpid(), signal.SIGKILL)


def _close(connections: Sequence[Connection], shut_down: bool = False) -> None:
    for connection in connections:
        if shut_down:  # The other end hears of it even if a fork holds a copy of this one.
            with suppress(OSError), as_socket(connection) as own:
                own.shutdown(socket.SHUT_RDWR)
        connection.close()


class _Fork:
    """A forked process that runs `function`, with as much of `Popen`'s interface as is used."""

    def __init__(
        self,
        function: Callable[[], None],
        unused: Sequence[Connection],
        new_session: bool = False,
    ) -> None:
        _flush()
        self.returncode: int | None = None
        self.pid = os.fork()
        if self.pid == 0:
            try:
                gc.freeze()  # The parent's garbage may hold threads that do not exist here.
                if new_session:
                    os.setsid()
                for connection in unused:
                    connection.close()
                _run_and_exit(function)
            finally:
                os._exit(1)

    def poll(self, block: bool = False) -> int | None:
        if self.returncode is None:
            try:
                pid, status = os.waitpid(self.pid, 0 if block else os.WNOHANG)
            except ChildProcessError:  # The program ignores SIGCHLD, or reaps children itself.
                pid, status = self.pid, 0
            self.returncode = os.waitstatus_to_exitcode(status) if pid else None
        return self.returncode

    def wait(self) -> int | None:
        return self.poll(block=True)

    def kill(self) -> None:
        if self.poll() is None:
            os.kill(self.pid, signal.SIGKILL)


def _launch(
    function: Callable[..., None],
    arguments: tuple[Any, ...],
    handles: list[int],
    new_session: bool = False,
) -> "subprocess.Popen[bytes]":
    """Call a module's function in a new interpreter, which inherits `handles`."""
    path = [*map(str, sys.path), str(Path(__file__).parents[2])]
    code = (
        f"import sys; sys.path[:] = {path!a}; sys.argv[:] = {sys.argv!a}; "
        f"from {function.__module__} import {function.__name__} as run; run(*{arguments!a})"
    )
    options: dict[str, Any] = {"pass_fds": handles, "start_new_session": new_session}
    if sys.platform == "win32":
        for handle in handles:
            os.set_handle_inheritable(handle, True)
        options = {
            "startupinfo": subprocess.STARTUPINFO(lpAttributeList={"handle_list": handles}),
            "creationflags": subprocess.CREATE_NEW_PROCESS_GROUP,
        }
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]  # noqa: SLF001
    command = [sys.executable, *(flag for flag in flags if flag != "-i"), "-c", code]
    return subprocess.Popen(
        command, stdin=subprocess.DEVNULL, env={**_ONE_THREAD, **os.environ}, **options
    )


def _adopt(handle: int) -> Connection:
    """The connection behind one of the `handles` of `_launch`, which goes to no further process."""
    if sys.platform == "win32":
        os.set_handle_inheritable(handle, False)
    else:
        os.set_inheritable(handle, False)
    return Connection(handle)


def _run_and_exit(function: Callable[[], None]) -> None:
    """Exit without the interpreter's clean-up, which after a fork would be the parent's."""
    code = 1
    try:
        function()
        code = 0
    except SystemExit as request:
        if isinstance(request.code, int | None):
            code = request.code or 0
        else:
            print(request.code, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    finally:
        _flush()
        os._exit(code)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
