"""Putting off the signals that ask a process to end, until a run has saved."""

import os
import signal
import threading
from contextlib import suppress
from types import FrameType
from typing import Any, NoReturn

from rlkit._workers.supervisor import ENDING_SIGNALS

_ALARM = getattr(signal, "SIGALRM", None)
_ALWAYS_END = (signal.SIGINT, signal.SIGTERM)
_NOTICE = b"\nrlkit: saving before stopping. Ctrl-C now stops at once.\n"


class Interrupts:
    """Between `hold` and `release`, a signal is only noted. A second Ctrl-C is not put off.

    Python gives signals to the main thread alone, so on any other this does nothing.

    Attributes:
        pending: The number of the first signal that was put off, or 0.
        ending: That of the first which must end the program, or 0. The program's own handler
            decides that for every signal but Ctrl-C and SIGTERM.
    """

    def __init__(self) -> None:
        self.pending = self.ending = 0
        self._received: list[int] = []
        self._previous: dict[int, Any] = {}
        self._process = os.getpid()

    def hold(self) -> None:
        """Take over the signals, apart from any that is ignored or handled outside Python."""
        if threading.current_thread() is not threading.main_thread():
            return
        numbers = [signal.SIGINT, *ENDING_SIGNALS]
        if _ALARM and signal.getsignal(_ALARM) is signal.SIG_DFL:  # A timer's handler cannot wait.
            numbers.append(_ALARM)
        for number in numbers:
            if signal.getsignal(number) not in (None, signal.SIG_IGN, self._note):
                self._previous[number] = signal.signal(number, self._note)

    def release(self) -> None:
        """Give the signals back to the handlers that had them, unless another has taken over."""
        for number, handler in self._previous.items():
            if signal.getsignal(number) == self._note:
                signal.signal(number, handler)

    def pass_on(self) -> None:
        """Call the program's handlers of the signals that were put off."""
        received = self._forget()
        # The handlers of Ctrl-C and SIGTERM may raise, and one that requeues a job must still run.
        for number in sorted(received, key=_ALWAYS_END.__contains__):
            if callable(handler := self._previous[number]):
                handler(number, None)

    def deliver(self, number: int) -> NoReturn:
        """Stop the program as the signal would have, by an exception so that it cleans up."""
        self.release()
        self.pass_on()
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    def _forget(self) -> list[int]:
        received, self._received = self._received, []
        self.pending = self.ending = 0
        return received

    def _note(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process:  # A forked child has nothing to save.
            self.release()
            signal.raise_signal(number)
            return
        if self.ending and number == signal.SIGINT:  # Schedulers repeat others and mean nothing.
            self._forget()
            raise KeyboardInterrupt
        if number not in self._received:
            self._received.append(number)
        self.pending = self.pending or number
        if not self.ending and (number in _ALWAYS_END or not callable(self._previous[number])):
            self.ending = number
            _write_or_mute(1, b"")
            _write_or_mute(2, _NOTICE)


def _write_or_mute(descriptor: int, text: bytes) -> None:
    """After a terminal has closed, every print would raise, and end the turn before the save."""
    try:
        os.write(descriptor, text)  # Unlike print, this is safe in the middle of another write.
    except OSError:
        with suppress(OSError), open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), descriptor)
