"""What users write and read, as columns: one for each key, with the batch dimensions in front."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, NonTensorStack, TensorDict, TensorDictBase
from torch import Tensor

from rlkit._keys import Path, show
from rlkit._tensordicts import Groups, Leaves, build, entries, flatten, groups_of

Columns = dict[Path, Any]
"""Each column is a tensor or, where its rows do not stack, a numpy array of objects."""

Row = tuple[Columns, Groups]
"""One item: its values, and the batch dimensions of its groups (of its root under `()`)."""

ITEM: Path = ()
"""The key of an item that is not a TensorDict."""

ABSENT = object()
"""Stands in a column for a row that lacks the key."""


class Batch(NamedTuple):
    """Rows on their way into a buffer. The last dimension of `shape` is time."""

    columns: Columns
    shape: tuple[int, ...]
    groups: Any  # The same `Groups` for every row, or an array with those of each.
    time: int = -1  # Where the caller's data had its time dimension.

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
        shared = not isinstance(self.groups, np.ndarray)
        groups = self.groups if shared else self.in_order(self.groups)[-count:]
        return Batch(columns, (count,), groups)

    def tensor(self, path: Path, purpose: str) -> Tensor:
        """A column that `purpose` cannot do without."""
        column = self.columns.get(path)
        if isinstance(column, Tensor):
            return column
        if ITEM in self.columns:
            raise TypeError(f"{purpose} needs TensorDicts, but got other objects.")
        if column is None:
            raise KeyError(f"{purpose} needs {show(path)}. The data holds {show(*self.columns)}.")
        raise ValueError(f"{purpose} needs {show(path)} as a tensor of one shape in every row.")


def label(path: Path) -> str:
    """A column's name in a message."""
    return show(path) if path else "the item"


def objects(values: Iterable[Any], shape: tuple[int, ...]) -> np.ndarray:
    """An array that holds `values` as they are."""
    return np.fromiter(values, object, math.prod(shape)).reshape(shape)


def collate(rows: Sequence[Columns], paths: Iterable[Path], shape: tuple[int, ...]) -> Columns:
    """Join rows into columns, stacking those that can be stacked."""
    columns: Columns = {}
    for path in paths:
        values = [row.get(path, ABSENT) for row in rows]
        # Torch refuses other types, shapes and devices, but would promote another dtype.
        with suppress(AttributeError, TypeError, RuntimeError):
            if isinstance(values[0], Tensor) and len({value.dtype for value in values}) == 1:
                columns[path] = torch.stack(values).view((*shape, *values[0].shape))
                continue
        columns[path] = objects(map(own, values), shape)
    return columns


def own(value: Any) -> Any:
    """A copy of a tensor. Any other object is kept by reference."""
    return value.detach().clone() if isinstance(value, Tensor) else value


def _uneven(data: TensorDictBase) -> Path | None:
    """The key of a lazy stack of unlike parts, of which `flatten` would silently drop some."""
    if type(data) is TensorDict or not isinstance(data, LazyStackedTensorDict):
        for name, value in entries(data).items():
            nested = type(value) is not Tensor and isinstance(value, TensorDictBase)
            if nested and (path := _uneven(value)) is not None:
                return (name, *path)
        return None
    if isinstance(data, NonTensorStack) or any(_uneven(p) is not None for p in data.tensordicts):
        return ()
    first, *rest = (
        {path: (v.shape, v.dtype) if isinstance(v, Tensor) else None for path, v in part.items()}
        for part in map(flatten, data.tensordicts)
    )
    return None if all(first.values()) and all(part == first for part in rest) else ()


def all_leaves(data: TensorDictBase) -> Columns:
    """All the leaves of a TensorDict that is taken in one piece."""
    if (path := _uneven(data)) is not None:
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
    if data.ndim < 2 or "time" not in data.names[:-1]:
        return data, -1
    time = data.names.index("time")
    return data.permute(*(dim for dim in range(data.ndim) if dim != time), time), time


def _items(data: TensorDictBase, rank: int) -> list[TensorDictBase]:
    return [item for part in data.unbind(0) for item in _items(part, rank - 1)] if rank else [data]


def _from_items(items: Sequence[Any], shape: tuple[int, ...]) -> Batch:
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
    return Batch(collate(rows, paths, shape), shape, objects(groups, shape))


def _from_tensordict(data: TensorDictBase) -> Batch:
    shape = tuple(data.batch_size)
    if _uneven(data) is None:
        columns = flatten(data)
        if all(isinstance(column, Tensor) for column in columns.values()):
            return Batch(columns, shape, groups_of(data))
    return _from_items(_items(data, len(shape)), shape)


def one(item: Any) -> Batch:
    """The batch that `add` writes."""
    if isinstance(item, TensorDictBase) and not item.batch_size:
        return _from_tensordict(item)
    return _from_items([item], ())


def many(data: Any) -> Batch:
    """The batch that `extend` writes."""
    if type(data) is TensorDict or isinstance(data, TensorDictBase | Tensor):
        if not data.ndim:
            raise ValueError(
                "extend() takes a batch, but the data has no batch dimension. Give it a "
                "batch_size such as [envs, time], or call add() for one step."
            )
        if isinstance(data, Tensor):
            return Batch({ITEM: data}, (len(data),), {})
        data, time = time_last(data)
        batch = _from_tensordict(data)
        return batch if time == -1 else batch._replace(time=time)
    if isinstance(data, str | bytes | Mapping) or not isinstance(data, Iterable):
        raise TypeError(
            f"extend() takes a TensorDict, a tensor or a list of items, but got a "
            f"{type(data).__name__}. Wrap a dict as TensorDict(data, batch_size=[...])."
        )
    items = list(data)
    return _from_items(items, (len(items),))


def assemble(
    columns: Columns,
    extras: Columns,
    shape: tuple[int, ...],
    groups: Any,
    device: torch.device | None,
    names: Sequence[str | None] | None = None,
) -> Any:
    """What a read returns: a TensorDict, lazy if ragged, or else a tensor or a list of items."""
    if not isinstance(groups, np.ndarray):
        if ITEM in columns:
            return columns[ITEM]
        if () in groups:
            dims = groups[()]
            ones = (*shape, *(1,) * len(dims))
            extras = {
                path: e.view(ones).expand(*shape, *dims).clone() for path, e in extras.items()
            }
            groups = {path: both[len(dims) :] for path, both in groups.items() if path}
            shape = (*shape, *dims)
        return build({**columns, **extras}, torch.Size(shape), groups, device, names)
    items = []
    for i in range(shape[0]):
        row = {
            path: value for path, column in columns.items() if (value := column[i]) is not ABSENT
        }
        extra = {path: column[i] for path, column in extras.items()}
        items.append(assemble(row, extra, shape[1:], groups[i], device, names and names[1:]))
    if ITEM in columns or len({item.ndim for item in items}) != 1:
        return items
    return LazyStackedTensorDict(*items, stack_dim=0, stack_dim_name=names[0] if names else None)


def moved(value: Any, device: torch.device) -> Any:
    """Columns on `device`. Going through pinned memory lets the copy to a GPU run on its own."""
    if isinstance(value, dict):
        return {key: moved(column, device) for key, column in value.items()}
    if isinstance(value, np.ndarray):
        rows = (moved(row, device) if isinstance(row, Tensor) else row for row in value.flat)
        return objects(rows, value.shape)
    if device.type == "cuda" and value.is_cpu:
        return value.pin_memory().to(device, non_blocking=True)
    return value.to(device)
