"""The storage for items that do not stack: ragged TensorDicts, whole episodes and other objects."""

from collections.abc import Mapping, Sequence
from itertools import repeat
from typing import Any

import numpy as np
import torch
from tensordict import LazyStackedTensorDict
from torch import Tensor

from rlkit._keys import ASIDE, KeyPath
from rlkit._tensordicts import Groups, build
from rlkit.data.buffers import memory
from rlkit.data.buffers.batches import (
    ABSENT,
    ITEM,
    Batch,
    RowLayout,
    collate,
    object_array,
    own_copy,
)
from rlkit.data.buffers.storages import Storage
from rlkit.data.columns import Columns, column_bytes, label

_GROUPS: KeyPath = (ASIDE, "batch sizes")
"""The column with each row's `Groups`, which may differ like everything else."""


class ListStorage(Storage):
    """Up to `max_size` items of any kind, such as TensorDicts whose keys or shapes differ.

    A sample is a TensorDict, stacked lazily if its rows are ragged; of other items it is a
    stacked tensor or a list. Tensors are copied, and other objects are kept by reference.
    """

    def __init__(self, max_size: int) -> None:
        super().__init__(max_size, device=None)
        self._rows: dict[int, Columns] = {}

    def write(self, slots: np.ndarray, rows: Mapping[KeyPath, Any]) -> None:
        if not self._rows:
            on_cpu = {k: c for k, c in rows.items() if isinstance(c, Tensor) and c.is_cpu}
            self.check_room(column_bytes(on_cpu, slots.ndim, self.max_size))
        items: list[Columns] = [{} for _ in range(slots.size)]
        for key, column in rows.items():
            values = own_copy(column).reshape((slots.size, *column.shape[slots.ndim :]))
            for item, value in zip(items, values, strict=True):
                if value is not ABSENT:
                    item[key] = value
        self._rows.update(zip(slots.ravel().tolist(), items, strict=True))

    def read(self, slots: np.ndarray, keys: Sequence[KeyPath]) -> dict[KeyPath, Any]:
        return collate([self._rows[slot] for slot in slots.ravel().tolist()], keys, slots.shape)

    def clear(self) -> None:
        self._rows = {}

    def check_room(self, sizes: Mapping[str, int]) -> None:
        memory.check_ram(sizes)


class RaggedLayout(RowLayout):
    """The layout of a `ListStorage`, whose `paths` are those that any row has had."""

    def check(self, batch: Batch) -> Columns:
        groups = batch.groups
        if not isinstance(groups, np.ndarray):
            groups = object_array(repeat(groups), batch.shape)
        return {**batch.columns, _GROUPS: groups}

    def adopt(self, batch: Batch) -> None:
        self.paths = tuple(dict.fromkeys([*self.paths, *batch.columns, _GROUPS]))

    def assemble(
        self,
        columns: Columns,
        extras: Columns,
        shape: tuple[int, ...],
        device: torch.device | None,
        names: Sequence[str | None] | None = None,
    ) -> Any:
        groups = columns.pop(_GROUPS)
        each = groups.ravel().tolist()
        stacked = all(isinstance(column, Tensor) for column in columns.values())
        if stacked and each.count(each[0]) == len(each):
            return _assemble_alike(columns, extras, shape, each[0], device, names)
        return _assemble_ragged(columns, extras, groups, device, names)

    def parts(self, storage: Storage, size: int, paths: Sequence[KeyPath]) -> list[dict[str, Any]]:
        columns = storage.view(size, paths)
        ragged = {p: c for p, c in columns.items() if p != _GROUPS and not isinstance(c, Tensor)}
        alike: dict[Any, list[int]] = {}
        for slot, groups in enumerate(columns[_GROUPS]):
            row = {path: c[slot] for path, c in ragged.items() if c[slot] is not ABSENT}
            for path, value in row.items():
                if not isinstance(value, Tensor):
                    raise TypeError(
                        f"Saving a ListStorage needs TensorDicts of tensors, but {label(path)} in "
                        f"slot {slot} is a {type(value).__name__}."
                    )
            types = [(path, value.shape, value.dtype, value.device) for path, value in row.items()]
            alike.setdefault((*types, *groups.items()), []).append(slot)
        parts = []
        for slots in map(np.array, alike.values()):
            part = storage.read(slots, paths) if len(alike) > 1 else columns
            groups = dict(part.pop(_GROUPS)[0])
            parts.append({"slots": slots, "columns": part, "groups": groups})
        return parts


def _assemble_alike(
    columns: Columns,
    extras: Columns,
    shape: tuple[int, ...],
    groups: Groups,
    device: torch.device | None,
    names: Sequence[str | None] | None,
) -> Any:
    if ITEM in columns:
        return columns[ITEM]
    if () in groups:  # Each item is a batch, such as an episode, all of whose steps get the extras.
        inner = groups[()]
        ones = (*shape, *(1,) * len(inner))
        extras = {path: e.view(ones).expand(*shape, *inner).clone() for path, e in extras.items()}
        groups = {path: dims[len(inner) :] for path, dims in groups.items() if path}
        shape = (*shape, *inner)
    return build(columns | extras, torch.Size(shape), groups, device, names)


def _assemble_ragged(
    columns: Columns,
    extras: Columns,
    groups: Any,
    device: torch.device | None,
    names: Sequence[str | None] | None,
) -> Any:
    """A lazy stack of the rows or, if they are not TensorDicts of one rank, a list."""
    if not isinstance(groups, np.ndarray):
        return _assemble_alike(columns, extras, (), groups, device, None)
    items = []
    for i, inner in enumerate(groups):
        row = {path: column[i] for path, column in columns.items() if column[i] is not ABSENT}
        extra = {path: column[i] for path, column in extras.items()}
        items.append(_assemble_ragged(row, extra, inner, device, names and names[1:]))
    if ITEM in columns or len({item.ndim for item in items}) != 1:
        return items
    return LazyStackedTensorDict(*items, stack_dim=0, stack_dim_name=names[0] if names else None)
