"""Checks of arguments that several parts of the package take."""

import math
from typing import Any

import numpy as np
import torch


def within(name: str, value: float, low: float, high: float = math.inf) -> float:
    """`value` as a float, if it is finite and between `low` and `high`."""
    if not (low <= float(value) <= high and math.isfinite(value)):
        raise ValueError(f"{name} must be a finite number in [{low}, {high}], but got {value}.")
    return float(value)


def as_array(values: Any) -> np.ndarray:
    """A tensor on any device, an array, a list or a number, as an array."""
    if not isinstance(values, torch.Tensor):
        return np.asarray(values)
    return (values.float() if values.dtype is torch.bfloat16 else values).numpy(force=True)


def check_slots(index: Any, size: int, *, from_end: bool) -> np.ndarray:
    """`index` as int64 slots of a buffer of `size` rows. With `from_end`, -1 is the last."""
    slots = as_array(index)
    if slots.size:
        if slots.dtype.kind not in "iu":
            raise TypeError(
                f"An index into a buffer is an integer, but got dtype {slots.dtype}. For a mask, "
                "pass mask.nonzero()[:, 0]."
            )
        low, high = int(slots.min()), int(slots.max())
        if high >= size or low < -size * from_end:
            raise IndexError(
                f"Index {high if high >= size else low} is out of range: the buffer holds {size} "
                'rows. Use the "index" of a sample, or what extend() returned.'
            )
        if low < 0:
            return np.where(slots < 0, slots.astype(np.int64) + size, slots)
    return slots.astype(np.int64, copy=False)


def check_priorities(priority: Any, slots: np.ndarray) -> np.ndarray:
    """`priority` as float64, one for each slot."""
    values = as_array(priority).astype(np.float64)
    if not values.ndim:
        values = np.full(slots.shape, values)
    if values.shape != slots.shape:
        raise ValueError(
            f"The priorities have shape {values.shape} but the index has {slots.shape}. Give one "
            "priority for each index: reduce or squeeze any further dimension."
        )
    if values.size and not (values.min() >= 0 and values.max() < math.inf):
        bad = ~(np.isfinite(values) & (values >= 0))
        raise ValueError(
            f"The priority of index {slots[bad][0]} is {values[bad][0]}, but priorities must be "
            "finite and not negative. Pass the absolute TD error. No priority was changed."
        )
    return values
