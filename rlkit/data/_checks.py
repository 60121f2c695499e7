"""Checks of arguments that several parts of the package take."""

from numbers import Integral


def positive(name: str, value: int) -> int:
    """`value` as an int, if it is a whole number above zero."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an int, but got {value!r}.")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, but got {value}.")
    return int(value)
