"""Start a process by a fork or as a new interpreter, without running the program again."""

import gc
import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


class Fork:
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
                run_and_exit(function)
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


def launch(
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
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]  # noqa: SLF001, RUF100
    command = [sys.executable, *(flag for flag in flags if flag != "-i"), "-c", code]
    return subprocess.Popen(
        command, stdin=subprocess.DEVNULL, env={**_ONE_THREAD, **os.environ}, **options
    )


def adopt(handle: int) -> Connection:
    """The connection behind one of the `handles` of `launch`, which goes to no further process."""
    if sys.platform == "win32":
        os.set_handle_inheritable(handle, False)
    else:
        os.set_inheritable(handle, False)
    return Connection(handle)


def run_and_exit(function: Callable[[], None]) -> None:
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
