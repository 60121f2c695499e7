"""What `add` and `extend` are given, as columns, and the layout that those must keep to."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from rlkit._keys import Key, KeyPath, show, to_path, to_paths
from rlkit._tensordicts import Groups, build, entries, flatten, groups_of
from rlkit.data.buffers.storages import LazyMemmapStorage, LazyTensorStorage, Storage
from rlkit.data.columns import (
    Columns,
    ColumnTypes,
    all_leaves,
    column_bytes,
    find_uneven_stack,
    label,
    time_last,
    types_of,
)

ITEM: KeyPath = ()
"""The key of an item that is not a TensorDict."""

ABSENT = object()
"""Stands in a column for a row that lacks the key."""


@dataclass
class Batch:
    """Rows on their way into a buffer. The last dimension of `shape` is time."""

    columns: Columns
    shape: tuple[int, ...]
    groups: Any
    """The `Groups` of every row or, for a list of items, an array with those of each. An item
    that is a batch itself has its own batch size under `()`."""
    time_dim: int = -1
    """Where the caller's data had its time dimension."""

    def __post_init__(self) -> None:
        self.envs, self.steps = math.prod(self.shape[:-1]), math.prod(self.shape[-1:])
        self.count = self.envs * self.steps

    def in_order(self, column: Any) -> Any:
        """A column as `[rows, ...]`, in the order of the ring: step by step, env by env."""
        if len(self.shape) == 1:
            return column
        row = column.shape[len(self.shape) :]
        if self.steps > 1:
            column = column.reshape((self.envs, self.steps, *row)).swapaxes(0, 1)
        return column.reshape((self.count, *row))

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
        if self.steps > 1 and self.envs > 1:
            rows = rows.reshape(self.steps, self.envs).T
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


def of_item(item: Any) -> Batch:
    """The batch that `add` writes."""
    if isinstance(item, TensorDictBase) and not item.batch_size:
        return _of_tensordict(item)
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
        if rank > 1 and "time" in data.names[:-1]:
            return _of_tensordict(*time_last(data))
        return _of_tensordict(data)
    if isinstance(data, str | bytes | Mapping) or not isinstance(data, Iterable):
        raise TypeError(
            f"extend() takes a TensorDict, a tensor or a list of items, but got a "
            f"{type(data).__name__}. Wrap a dict as TensorDict(data, batch_size=[...])."
        )
    items = list(data)
    return _of_items(items, (len(items),))


def _of_tensordict(data: TensorDictBase, time_dim: int = -1) -> Batch:
    """The columns of plain tensors in one walk, which is all that most writes cost."""
    shape = tuple(data.batch_size)  # A torch.Size is slow to slice.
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


class RowLayout:
    """Turns batches into the columns that a storage takes, and its columns into samples."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        """Forget what rows look like."""
        self.paths: tuple[KeyPath, ...] = ()
        self.groups: Groups = {}
        self.row_bytes = 0
        self._types: ColumnTypes = {}

    def check(self, batch: Batch) -> Columns:
        """The columns to store for `batch`, which is refused if it is unlike the stored rows."""
        if isinstance(batch.groups, np.ndarray):
            _check_items(batch)
        if self.paths:
            check_types(types_of(batch.columns, len(batch.shape)), self._types)
        return batch.columns

    def adopt(self, batch: Batch) -> None:
        """Take the keys of a batch that has been stored."""
        self._types = types_of(batch.columns, len(batch.shape))
        self.paths = tuple(batch.columns)
        self.row_bytes = sum(column_bytes(batch.columns, len(batch.shape), 1).values())
        by_row = isinstance(batch.groups, np.ndarray)
        self.groups = batch.groups.flat[0] if by_row else batch.groups

    def assemble(
        self,
        columns: Columns,
        extras: Columns,
        shape: tuple[int, ...],
        device: torch.device | None,
        names: Sequence[str | None] | None = None,
    ) -> Any:
        """What a read returns: a TensorDict with the `extras`, or a tensor if tensors were put."""
        if ITEM in columns:
            return columns[ITEM]
        return build(columns | extras, torch.Size(shape), self.groups, device, names)

    def parts(self, storage: Storage, size: int, paths: Sequence[KeyPath]) -> list[dict[str, Any]]:
        """The stored rows for a state, in parts of like rows. No `slots` stands for all."""
        return [{"slots": None, "columns": storage.view(size, paths), "groups": dict(self.groups)}]


def check_types(found: ColumnTypes, expected: ColumnTypes) -> None:
    """Refuse rows that are not like those that a buffer holds."""
    if found == expected:
        return
    if found.keys() != expected.keys():
        faults = [f"lacks {label(path)}" for path in expected if path not in found]
        faults += [f"has the new key {label(path)}" for path in found if path not in expected]
        raise KeyError(
            f"The data {' and '.join(faults)}. The first write fixed the buffer's keys as "
            f"{show(*expected)}: write the same ones each time."
        )
    path = next(path for path in found if found[path] != expected[path])
    raise ValueError(
        f"{label(path)} has rows of shape {tuple(found[path][0])} and dtype {found[path][1]}, but "
        f"the buffer holds {tuple(expected[path][0])} and {expected[path][1]}. Reshape or cast it."
    )


def _check_items(batch: Batch) -> None:
    for path, column in batch.columns.items():
        if not isinstance(column, Tensor):
            raise TypeError(
                f"The storage holds tensors of one shape and dtype in every row, and {label(path)} "
                "is not one. Wrap dicts and arrays in a TensorDict, or use a ListStorage for "
                "ragged data or objects."
            )
    for groups in batch.groups.flat:
        if () in groups:
            raise ValueError(
                f"An item is one step, but this one has the batch size {list(groups[()])}. "
                "Call extend(data) for steps in time, or extend(data.unsqueeze(-1)) for one "
                "step of several envs."
            )


class RepeatedWrite:
    """A shortcut for what a training loop does on every turn: a write like the one before.

    It checks and copies the leaves in one walk, which halves the time of a small write. It never
    explains: what it declines goes the general way.
    """

    def __init__(self, storage: Storage) -> None:
        self._storage, self._latest, self._repeats = storage, (), 0
        # Shaped like the data, with each leaf's shape, dtype and place in the storage.
        self._tree: dict[str, Any] = {}

    def observe(self, stored: Batch, keys: Any, first: int) -> None:
        """Note a write that went the general way. The second of a kind sets the shortcut up."""
        storage, count = self._storage, stored.count
        kind: Any = stored.shape, list(keys) if type(keys) is list else keys, first % count
        self._latest, self._repeats = kind, self._repeats + 1 if kind == self._latest else 0
        if self._repeats != 1 or type(storage) not in (LazyTensorStorage, LazyMemmapStorage):
            return
        if keys is not None and not (type(keys) is list and {*to_paths(keys)} == {*stored.columns}):
            return
        self._batch, self._keys, self._tree = Batch({}, stored.shape, {}), kind[1], {}
        self._firsts = firsts = range(first % count, storage.max_size - count + 1, count)
        for path, column in storage.view(storage.max_size, list(stored.columns)).items():
            try:
                rows = column.numpy()[firsts.start :][: len(firsts) * count]
            except TypeError:  # The rows are on a GPU, or NumPy lacks their dtype.
                self._tree = {}
                return
            # A view as `[writes, *shape]`, or `[writes]` for a lone number. In a ring, time leads.
            shape, node = stored.columns[path].shape, self._tree
            rows = rows.reshape(len(firsts), stored.steps, stored.envs, *rows.shape[1:])
            lone = shape.numel() == 1
            target = rows.swapaxes(1, 2).reshape(len(firsts), *(() if lone else shape))
            for name in path[:-1]:
                node = node.setdefault(name, {})
            node[path[-1]] = tuple(shape), column.dtype, target, lone

    def put(self, data: Any, keys: Any, one_item: bool, first: int) -> Batch | None:
        """Write from the slot `first` on, if all is as expected. The result has only the shape."""
        if not self._tree or type(data) is not TensorDict or keys != self._keys:
            return None
        shape, count = self._batch.shape, self._batch.count
        if data.batch_size != shape or one_item == bool(shape) or first not in self._firsts:
            return None
        if count > 1 and len(shape) > 1 and "time" in data.names[:-1]:
            return None
        content: Any
        found: tuple[int, ...]
        staged, pending = [], [(self._tree, data)]
        for tree, node in pending:
            values = entries(node)
            if keys is None and len(values) != len(tree):
                return None
            for name, expected in tree.items():
                value = values.get(name)
                if type(value) is Tensor and type(expected) is tuple:
                    size, dtype, target, lone = expected
                    try:  # For a reward or a flag, `item` takes a third of the time of `numpy`.
                        if lone and not value.is_sparse:
                            content, found = value.item(), value.shape
                        else:
                            found = (content := value.numpy()).shape  # Quicker than torch's.
                    except (TypeError, RuntimeError):  # It needs a gradient, or is not in RAM.
                        return None
                    if found != size or value.dtype is not dtype:
                        return None
                    staged.append((target, content))
                elif type(value) is TensorDict and type(expected) is dict:
                    pending.append((expected, value))
                else:
                    return None
        place = first // count
        for target, content in staged:
            target[place] = content
        return self._batch
