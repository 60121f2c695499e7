"""The keys, shapes and dtypes of a buffer's rows, which the first write fixes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlkit._keys import KeyPath, show
from rlkit._tensordicts import Groups, build
from rlkit.data.buffers.batches import ITEM, Batch, label
from rlkit.data.buffers.storages import Storage, column_bytes
from rlkit.data.columns import Columns, ColumnTypes, types_of


class Layout:
    """Turns batches into the columns that a storage takes, and its columns into samples."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        """Forget what rows look like."""
        self.paths: tuple[KeyPath, ...] = ()
        self.groups: Groups = {}
        self.row_bytes = 0
        self._types: ColumnTypes = {}
        # The latest write's batch shape, with the shape and dtype that each column had.
        self._shape: tuple[int, ...] | None = None
        self._expected: list[tuple[KeyPath, torch.Size, torch.dtype]] = []

    def check(self, batch: Batch) -> Columns:
        """The columns to store for `batch`, which is refused if it is unlike the stored rows."""
        columns = batch.columns
        # Most writes repeat the last one's shapes, and comparing those slices no torch.Size.
        if batch.shape == self._shape and len(columns) == len(self._expected):
            for path, shape, dtype in self._expected:
                column = columns.get(path)
                if type(column) is not Tensor or column.dtype is not dtype or column.shape != shape:
                    break
            else:
                return columns
        if isinstance(batch.groups, np.ndarray):
            _check_items(batch)
        if self.paths:
            check_types(types_of(columns, len(batch.shape)), self._types)
            self._shape = batch.shape
            self._expected = [(path, each.shape, each.dtype) for path, each in columns.items()]
        return columns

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
