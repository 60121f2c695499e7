"""What users pass to `add` and `extend`, as columns."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from rlkit._keys import Key, KeyPath, show, to_path
from rlkit._tensordicts import entries, flatten, groups_of
from rlkit.data.columns import Columns, all_leaves, find_uneven_stack, time_last

ITEM: KeyPath = ()
"""The key of an item that is not a TensorDict."""

ABSENT = object()
"""Stands in a column for a row that lacks the key."""


@dataclass(slots=True)
class Batch:
    """Rows on their way into a buffer. The last dimension of `shape` is time."""

    columns: Columns
    shape: tuple[int, ...]
    groups: Any
    """The `Groups` of every row or, for a list of items, an array with those of each. An item
    that is a batch itself has its own batch size under `()`."""
    time_dim: int = -1
    """Where the caller's data had its time dimension."""

    def in_order(self, column: Any) -> Any:
        """A column as `[rows, ...]`, in the order of the ring: step by step, env by env."""
        if len(self.shape) == 1:
            return column
        row = column.shape[len(self.shape) :]
        if math.prod(self.shape[-1:]) > 1:
            column = column.reshape((math.prod(self.shape[:-1]), self.shape[-1], *row))
            column = column.swapaxes(0, 1)
        return column.reshape((math.prod(self.shape), *row))

    def newest(self, count: int) -> "Batch":
        """The last `count` rows, flat."""
        columns = {path: self.in_order(column)[-count:] for path, column in self.columns.items()}
        by_row = isinstance(self.groups, np.ndarray)
        groups = self.in_order(self.groups)[-count:] if by_row else self.groups
        return Batch(columns, (count,), groups)

    def in_shape(self, rows: np.ndarray) -> np.ndarray:
        """The inverse of `in_order`, for one number a row."""
        if len(self.shape) == 1:
            return rows
        if self.shape and self.shape[-1] > 1:
            rows = rows.reshape(self.shape[-1], -1).T
        return rows.reshape(self.shape)

    def as_given(self, rows: np.ndarray) -> np.ndarray:
        """An array of the batch's shape, with time back where the caller had it."""
        return rows if self.time_dim == -1 else np.moveaxis(rows, -1, self.time_dim)

    def select(self, keys: Key | Iterable[Key]) -> "Batch":
        """The columns with these keys, or in these groups."""
        columns = {}
        for key in [keys] if isinstance(keys, str | tuple) else keys:
            path = (key,) if isinstance(key, str) else key
            if path in self.columns:  # The usual spellings need no parsing.
                columns[path] = self.columns[path]
            else:
                path = to_path(key)
                inside = {p: c for p, c in self.columns.items() if p[: len(path)] == path}
                columns |= inside or {path: self.tensor(path, "extend(keys=...)")}
        return Batch(columns, self.shape, self.groups, self.time_dim)

    def tensor(self, path: KeyPath, purpose: str) -> Tensor:
        """A column that `purpose` cannot do without."""
        column = self.columns.get(path)
        if isinstance(column, Tensor):
            return column
        if ITEM in self.columns:
            raise TypeError(f"{purpose} needs TensorDicts, but got other objects.")
        if column is None:
            raise KeyError(f"{purpose} needs {show(path)}. The data holds {show(*self.columns)}.")
        raise ValueError(f"{purpose} needs {show(path)} as a tensor of one shape in every row.")


def label(path: KeyPath) -> str:
    """A column's name in a message."""
    return show(path) if path else "the item"


def of_item(item: Any) -> Batch:
    """The batch that `add` writes."""
    if isinstance(item, TensorDictBase) and not item.batch_size:
        return _of_tensordict(item, -1)
    return _of_items([item], ())


def of_data(data: Any) -> Batch:
    """The batch that `extend` writes."""
    if type(data) is TensorDict or isinstance(data, TensorDictBase | Tensor):
        if not (rank := len(data.shape)):
            raise ValueError(
                "extend() takes a batch, but the data has no batch dimension. Give it a "
                "batch_size such as [envs, time], or call add() for one step."
            )
        if type(data) is not TensorDict and isinstance(data, Tensor):
            return Batch({ITEM: data}, (len(data),), {})
        return _of_tensordict(data, -1) if rank == 1 else _of_tensordict(*time_last(data))
    if isinstance(data, str | bytes | Mapping) or not isinstance(data, Iterable):
        raise TypeError(
            f"extend() takes a TensorDict, a tensor or a list of items, but got a "
            f"{type(data).__name__}. Wrap a dict as TensorDict(data, batch_size=[...])."
        )
    items = list(data)
    return _of_items(items, (len(items),))


def _of_tensordict(data: TensorDictBase, time_dim: int) -> Batch:
    """The columns of plain tensors in one walk, which is all that most writes cost."""
    shape = data.batch_size
    columns: Columns = {}
    groups = {}
    pending: list[tuple[KeyPath, TensorDictBase]] = [((), data)]
    for prefix, node in pending:
        if type(node) is not TensorDict:
            return replace(_of_mixed_tensordict(data), time_dim=time_dim)
        if prefix and len(node.batch_size) > len(shape):
            groups[prefix] = tuple(node.batch_size[len(shape) :])
        for name, value in entries(node).items():
            if type(value) is Tensor:
                columns[*prefix, name] = value
            else:
                pending.append(((*prefix, name), value))
    return Batch(columns, shape, groups, time_dim)


def _of_mixed_tensordict(data: TensorDictBase) -> Batch:
    """A TensorDict that holds lazy stacks, subclasses of tensors, or other objects."""
    if find_uneven_stack(data) is None:
        columns = flatten(data)
        if all(isinstance(column, Tensor) for column in columns.values()):
            return Batch(columns, data.batch_size, groups_of(data))
    items = [data]
    for _ in data.batch_size:
        items = [part for item in items for part in item.unbind(0)]
    return _of_items(items, data.batch_size)


def _of_items(items: Sequence[Any], shape: tuple[int, ...]) -> Batch:
    rows, groups = [], []
    for item in items:
        if isinstance(item, TensorDictBase):
            rows.append(all_leaves(item))
            nested = groups_of(item).items()
            groups.append({path: (*item.batch_size, *dims) for path, dims in nested})
            if item.batch_size:
                groups[-1][()] = tuple(item.batch_size)
        else:
            rows.append({ITEM: item})
            groups.append({})
    paths = {path: None for row in rows for path in row}
    return Batch(collate(rows, paths, shape), shape, object_array(groups, shape))


def collate(rows: Sequence[Columns], paths: Iterable[KeyPath], shape: tuple[int, ...]) -> Columns:
    """Join copies of rows into columns: tensors where they stack, and else arrays of objects."""
    columns: Columns = {}
    for path in paths:
        values = [row.get(path, ABSENT) for row in rows]
        # Torch refuses other types, shapes and devices, but would promote another dtype.
        with suppress(AttributeError, TypeError, RuntimeError):
            if isinstance(values[0], Tensor) and len({value.dtype for value in values}) == 1:
                columns[path] = torch.stack(values).view((*shape, *values[0].shape))
                continue
        kinds = set(map(type, values))
        if any(issubclass(kind, Tensor) for kind in kinds):
            columns[path] = object_array(map(own_copy, values), shape)
        elif any(value is not ABSENT for value in values):
            columns[path] = object_array(values, shape)
    return columns


def object_array(values: Iterable[Any], shape: tuple[int, ...]) -> np.ndarray:
    """An array that holds `values` as they are."""
    return np.fromiter(values, object, math.prod(shape)).reshape(shape)


def own_copy(value: Any) -> Any:
    """A copy of a tensor. Any other object is kept by reference."""
    return value.detach().clone() if isinstance(value, Tensor) else value
