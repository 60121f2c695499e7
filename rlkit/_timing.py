"""Timed sections, which say where the time of a training loop goes."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

_profiles: dict[int, "Profile"] = {}  # by the thread that each one times


class Profile:
    """Charges the time of the thread that made it to the innermost section that is running."""

    def __init__(self) -> None:
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._section, self._whole = "other", False
        self._since, self._thread = time.perf_counter(), threading.get_ident()
        _profiles[self._thread] = self

    def call(self, section: str, whole: bool, function: Callable[[], Any]) -> Any:
        """Charge `function()` to `section`."""
        if self._whole:
            return function()
        outer = self._section
        self._switch(section, whole)
        try:
            return function()
        finally:
            self._switch(outer, False)

    def stop(self) -> dict[str, float]:
        """The seconds of each section, the longest first."""
        if _profiles.pop(self._thread, None):
            self._switch("other", False)
        ranked = sorted(self._seconds.items(), key=lambda item: -item[1])
        return {section: round(seconds, 3) for section, seconds in ranked}

    def _switch(self, section: str, whole: bool) -> None:
        before, self._since = self._since, time.perf_counter()
        self._seconds[self._section] += self._since - before
        self._section, self._whole = section, whole


def timed(section: str, *, whole: bool = False) -> Callable[[Function], Function]:
    """Make a function a section. With `whole`, the sections within it count as this one."""

    def decorate(function: Function) -> Function:
        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if _profiles and (profile := _profiles.get(threading.get_ident())):
                return profile.call(section, whole, lambda: function(*args, **kwargs))
            return function(*args, **kwargs)

        return cast(Function, call)

    return decorate
