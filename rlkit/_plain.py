"""Plain data: what a checkpoint can hold."""

from typing import Any

import numpy as np
from torch import Tensor


def is_plain(value: Any) -> bool:
    """Whether it is made of dicts, lists, tuples, tensors, arrays, numbers, strings and None."""
    if type(value) is dict:
        return all(is_plain(key) and is_plain(item) for key, item in value.items())
    if type(value) in (list, tuple):
        return all(map(is_plain, value))
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    if isinstance(value, dict):  # The state of a module.
        return is_plain(dict(value))
    return value is None or type(value) in (bool, int, float, str) or isinstance(value, Tensor)


def same(one: Any, other: Any) -> bool:
    """Whether two plain values are equal. Any other is equal only to itself."""
    if one is other or type(one) is not type(other) or not is_plain(one):
        return one is other
    if isinstance(one, dict):
        return same(list(one.items()), list(other.items()))
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(same, one, other))
    if isinstance(one, Tensor):
        return one.device == other.device and (one.is_meta or one.equal(other))
    return bool(np.array_equal(one, other))
