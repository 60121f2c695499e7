"""Transitions as columns: one tensor for each key, with the batch dimensions in front."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, NonTensorStack, TensorDictBase
from torch import Tensor

from rlkit._devices import send
from rlkit._keys import KeyPath, show
from rlkit._tensordicts import Leaves, entries, flatten

Columns = dict[KeyPath, Any]
"""Each column is a tensor or, where its rows do not stack, a NumPy array of objects."""

ColumnTypes = dict[KeyPath, tuple[torch.Size, torch.dtype]]
"""The shape of one row, and the dtype, of each column."""

_NARROW_FLOATS = {torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2}


def types_of(columns: Mapping[KeyPath, Any], batch_dims: int) -> ColumnTypes:
    """The row shapes and dtypes of tensors that have `batch_dims` batch dimensions."""
    return {path: (column.shape[batch_dims:], column.dtype) for path, column in columns.items()}


def as_array(values: Any) -> np.ndarray:
    """A tensor on any device, an array, a list or a number, as an array."""
    if not isinstance(values, Tensor):
        return np.asarray(values)
    # NumPy has no bfloat16 or float8.
    return (values.float() if values.dtype in _NARROW_FLOATS else values).numpy(force=True)


def find_uneven_stack(data: TensorDictBase) -> KeyPath | None:
    """The key of a lazy stack of unlike parts, of which `flatten` would silently drop some."""
    if not isinstance(data, LazyStackedTensorDict):
        for name, value in entries(data).items():
            nested = type(value) is not Tensor and isinstance(value, TensorDictBase)
            if nested and (path := find_uneven_stack(value)) is not None:
                return (name, *path)
        return None
    parts = data.tensordicts
    if isinstance(data, NonTensorStack) or any(find_uneven_stack(p) is not None for p in parts):
        return ()
    first, *rest = (
        {path: (v.shape, v.dtype) if isinstance(v, Tensor) else None for path, v in part.items()}
        for part in map(flatten, parts)
    )
    return None if all(first.values()) and all(part == first for part in rest) else ()


def all_leaves(data: TensorDictBase) -> Columns:
    """All the leaves of a TensorDict that is taken in one piece."""
    if (path := find_uneven_stack(data)) is not None:
        raise TypeError(
            f"{show(path) if path else 'The data'} is a lazy stack of objects, or of parts whose "
            "keys, shapes or dtypes differ. Pad the parts, or put each kind under a key of its own."
        )
    return flatten(data)


def tensors(data: TensorDictBase, who: str) -> Leaves:
    """As `all_leaves`, for `who`, which takes nothing but tensors."""
    leaves = all_leaves(data)
    for path, leaf in leaves.items():
        if not isinstance(leaf, Tensor):
            raise TypeError(
                f"{show(path)} is a {type(leaf).__name__}, but {who} takes tensors only. "
                "Leave it out with data.exclude(...)."
            )
    return leaves


def time_last(data: TensorDictBase) -> tuple[TensorDictBase, int]:
    """`data` with the dimension named "time" last, and where that dimension was."""
    if len(data.batch_size) < 2 or "time" not in (names := data.names)[:-1]:
        return data, -1
    time = names.index("time")
    return data.permute(*(dim for dim in range(data.ndim) if dim != time), time), time


def move(value: Any, device: torch.device) -> Any:
    """A tensor, or the tensors in an array of objects, on `device`."""
    if isinstance(value, Tensor):
        # From pinned memory, even a large copy runs on its own.
        return send(value.pin_memory() if device.type == "cuda" and value.is_cpu else value, device)
    rows = (move(row, device) if isinstance(row, Tensor) else row for row in value.flat)
    return np.fromiter(rows, object, value.size).reshape(value.shape)


def to_device(columns: Columns, device: torch.device) -> Columns:
    """Columns on `device`."""
    return {key: move(column, device) for key, column in columns.items()}


def label(path: KeyPath) -> str:
    """A column's name in a message."""
    return show(path) if path else "the item"


def column_bytes(columns: Mapping[KeyPath, Any], batch_dims: int, rows: int) -> dict[str, int]:
    """The bytes that `rows` rows like these take, for each column that is a tensor."""
    return {
        label(path): rows * math.prod(column.shape[batch_dims:]) * column.itemsize
        for path, column in columns.items()
        if isinstance(column, Tensor)
    }
