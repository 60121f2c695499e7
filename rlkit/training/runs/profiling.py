"""Where the time of a training loop goes."""

import signal
import threading
import time
from collections import defaultdict
from types import CodeType, FrameType
from typing import Any

_INTERVAL = 0.002
# The start of a function's full name, and the part of the work that it stands for. Within the
# first kind all is charged to it. Otherwise the innermost function decides.
_WHOLE = {
    "rlkit.graphs.graph.Graph._make": "compile",
    "rlkit.collectors.evaluation.": "evaluation",
    "rlkit.training.checkpoints.saving.": "checkpoints",
}
_INNERMOST = {
    "rlkit.envs.arrays.": "simulator",
    "rlkit.envs.dynamics.Dynamics._advance": "simulator",
    "rlkit.envs.dynamics.Dynamics._restart": "simulator",
    "rlkit.collectors.multi.": "waiting for workers",
    "rlkit.collectors.": "policy",
    "rlkit.data.": "buffer",
    "rlkit.training.learner.learner.": "update",
    "rlkit.objectives.": "update",
}


class Profile:
    """Charges the time since its last look to whatever the main thread is doing.

    It looks from a timer signal, whose handler runs in the caller as soon as a compiled call
    returns. A sampling thread would only see the places that release the interpreter's lock.
    """

    def __init__(self) -> None:
        if (
            not hasattr(signal, "setitimer")
            or threading.current_thread() != threading.main_thread()
        ):
            raise RuntimeError("A run is profiled only in the main thread, on Linux or macOS.")
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._parts: dict[CodeType, tuple[str | None, str | None]] = {}
        self._handler: Any = signal.signal(signal.SIGALRM, self._look)
        self._last = time.perf_counter()
        signal.setitimer(signal.ITIMER_REAL, _INTERVAL, _INTERVAL)

    def stop(self) -> dict[str, float]:
        """The seconds of each part, the longest first."""
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, self._handler or signal.SIG_DFL)
        ranked = sorted(self._seconds.items(), key=lambda item: -item[1])
        return {part: round(seconds, 3) for part, seconds in ranked}

    def _look(self, number: int, frame: FrameType | None) -> None:
        whole = innermost = None
        while frame is not None:
            if (found := self._parts.get(frame.f_code)) is None:
                name = f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}"
                found = self._parts[frame.f_code] = _part(name, _WHOLE), _part(name, _INNERMOST)
            whole, innermost, frame = found[0] or whole, innermost or found[1], frame.f_back
        before, self._last = self._last, time.perf_counter()
        self._seconds[whole or innermost or "other"] += self._last - before


def _part(name: str, table: dict[str, str]) -> str | None:
    return next((part for start, part in table.items() if name.startswith(start)), None)
