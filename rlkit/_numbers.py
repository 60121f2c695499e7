"""Counts that users pass in."""

from typing import Any


def whole(name: str, value: Any, least: int = 1) -> int:
    """`value` as an int. NumPy integers and floats such as `1e6` will do."""
    is_number = hasattr(value, "__float__") and not isinstance(value, bool)
    if is_number and float(value).is_integer() and value >= least:
        return int(value)
    raise ValueError(f"{name} must be a whole number, at least {least}, but got {value!r}.")
