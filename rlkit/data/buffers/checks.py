"""Checks of the arguments and settings of buffers, samplers and storages."""

import math
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from rlkit._keys import Key, KeyPath, show, to_paths
from rlkit.data.columns import as_array

_claimed: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def claim(*parts: Any) -> None:
    """Take storages or samplers into use. With two owners, each would overwrite the other."""
    for part in parts:
        if id(part) in _claimed:
            kind = type(part).__name__
            raise ValueError(f"This {kind} belongs to another buffer. Make a new one.")
    _claimed.update({id(part): part for part in parts})


class _Fixed:
    """Without a `__get__`, Python reads the instance's own entry at the speed of any attribute."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, instance: Any, value: Any) -> None:
        if self._name in vars(instance):
            kind = type(instance).__name__
            raise AttributeError(
                f"The {self._name} of a {kind} cannot change once it is built. Make a new {kind}."
            )
        vars(instance)[self._name] = value


def fixed() -> Any:
    """Declare an attribute that is assigned once, and refuses a second value."""
    return _Fixed()


def within(name: str, value: float, low: float, high: float = math.inf) -> float:
    """`value` as a float, if it is finite and between `low` and `high`."""
    if not (low <= float(value) <= high and math.isfinite(value)):
        raise ValueError(f"{name} must be a finite number in [{low}, {high}], but got {value}.")
    return float(value)


def to_torch_device(device: torch.device | str) -> torch.device:
    """The device as tensors report it, so that "cuda" equals "cuda:0"."""
    return torch.empty(0, device=device).device


def all_filled(slots: np.ndarray, size: int) -> bool:
    """Whether int64 slots, of which there are some, lie in `0 .. size - 1`."""
    # Unsigned, a negative slot is huge. And argmax is several times faster than max.
    unsigned = slots.view(np.uint64)
    return unsigned.item(unsigned.argmax()) < size


def check_slots(index: Any, size: int, *, from_end: bool) -> np.ndarray:
    """`index` as int64 slots of a buffer of `size` rows. With `from_end`, -1 is the last."""
    slots = as_array(index)
    if slots.size and slots.dtype.kind not in "iu":
        raise TypeError(
            f"An index into a buffer is an integer, but got dtype {slots.dtype}. For a mask, "
            "pass mask.nonzero()[:, 0]."
        )
    slots = slots.astype(np.int64, copy=False)
    if not slots.size or all_filled(slots, size):
        return slots
    low, high = int(slots.min()), int(slots.max())
    if high >= size or low < (-size if from_end else 0):
        raise IndexError(
            f"Index {high if high >= size else low} is out of range: the buffer holds {size} "
            'rows. Use the "index" of a sample, or what extend() returned.'
        )
    return np.where(slots < 0, slots + size, slots)


def seeded(seed: int | None) -> np.random.Generator:
    """A generator of a part's own. Without a seed, one is drawn from torch's global generator."""
    if seed is not None and not isinstance(seed, int | np.integer):
        raise TypeError(f"seed must be an int, but got {type(seed).__name__}.")
    drawn = int(torch.randint(2**62, ())) if seed is None else int(seed) % 2**64
    return np.random.default_rng(drawn)


def root_paths(name: str, keys: Key | Iterable[Key]) -> list[KeyPath]:
    """The option `name` as sorted paths, if none of them lies under "next"."""
    paths = sorted({path for path in to_paths(keys) if path})
    if any(path[0] == "next" for path in paths):
        raise ValueError(f'{name} takes keys without "next", but got {show(*paths)}.')
    return paths
