"""Find out whether a function touches an object, by putting a wire in its place.

A walk cannot look into an iterator, and should not look into every logger and optimiser that a
module happens to hold. Only what the function touches has to be guarded.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor".split()  # noqa: SIM905
_SPECIAL = [
    *"call getitem setitem delitem contains iter next reversed len bool hash repr str".split(),  # noqa: SIM905
    *"enter exit int float index neg abs eq ne lt le gt ge setattr".split(),  # noqa: SIM905
    *(side + name for name in _OPERATORS for side in ("", "r", "i")),
]


class Place(NamedTuple):
    """`box[key]`, which has that name in messages."""

    name: str
    box: Any
    key: Any


class _Tripped(BaseException):
    """No `except Exception` in the function stops it."""


def first_touched(places: Sequence[Place], function: Callable[[], object]) -> Place | None:
    """Call `function` until it touches what one of `places` holds. Its errors do not matter."""
    thread, touched = threading.get_ident(), []
    values = [place.box[place.key] for place in places]

    def wire(place: Place, value: object) -> object:
        def reach(_: object, name: str) -> Any:
            if threading.get_ident() != thread:
                return getattr(value, name)
            touched.append(place)
            raise _Tripped

        def special(name: str) -> Callable[..., Any]:
            return lambda self, *args, **kwargs: reach(self, name)(*args, **kwargs)

        methods = {name: special(name) for name in map("__{}__".format, _SPECIAL)}
        return type("Wire", (), {**methods, "__getattribute__": reach})()

    try:
        for place, value in zip(places, values, strict=True):
            place.box[place.key] = wire(place, value)
        with suppress(_Tripped, Exception):
            function()
    finally:
        for place, value in zip(places, values, strict=True):
            place.box[place.key] = value
    return touched[0] if touched else None
