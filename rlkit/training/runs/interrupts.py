"""Putting off Ctrl-C and SIGTERM until a run has saved."""

import os
import signal
import threading
from contextlib import suppress
from types import FrameType
from typing import Any, NoReturn

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interrupts:
    """Between `hold` and `release`, a signal is only noted. A second Ctrl-C is not put off.

    Python gives signals to the main thread alone, so on any other this does nothing.

    Attributes:
        pending: The number of the first signal that was put off, or 0.
    """

    def __init__(self) -> None:
        self.pending = 0
        self._previous: dict[int, Any] = {}
        self._process = os.getpid()

    def hold(self) -> None:
        """Take over the signals, apart from any that is ignored or handled outside Python."""
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                if signal.getsignal(number) not in (None, signal.SIG_IGN):
                    self._previous[number] = signal.signal(number, self._note)

    def release(self) -> None:
        """Give the signals back to the handlers that had them."""
        while self._previous:
            signal.signal(*self._previous.popitem())

    def deliver(self, number: int) -> NoReturn:
        """Stop the program as the signal would have, by an exception so that it cleans up."""
        received, self.pending = self.pending, 0
        self.release()
        if received and callable(handler := signal.getsignal(received)):
            handler(received, None)
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process:  # A forked child has nothing to save.
            self.release()
            signal.raise_signal(number)
        elif not self.pending:
            self.pending = number
            with suppress(OSError):  # Unlike print, this is safe in the middle of another write.
                os.write(2, b"\nrlkit: saving before stopping. Ctrl-C now stops at once.\n")
        elif number == signal.SIGINT:  # Schedulers repeat SIGTERM without meaning anything by it.
            self.pending = 0
            raise KeyboardInterrupt
