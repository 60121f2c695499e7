"""A shortcut for what an off-policy loop does on every frame: a small write, like the last one.

The general way takes twice as long for one step, most of it in `Tensor.numpy`. This one checks the
leaves in a single walk, and moves them all with one call into scratch tensors whose bytes it has.
"""

import math
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from rlkit._keys import to_paths
from rlkit._tensordicts import entries
from rlkit.data.buffers.batches import Batch
from rlkit.data.buffers.memory import empty, raw
from rlkit.data.buffers.storages import LazyMemmapStorage, LazyTensorStorage, Storage

_CPU = torch.device("cpu")
_MOST_BYTES = 1 << 14  # Beyond this, copying twice costs more than it saves.


class RepeatedWrite:
    """Writes batches like `stored`. It never explains: what it declines goes the general way."""

    def __init__(self, stored: Batch, keys: list[Any] | None, storage: Storage) -> None:
        self.shape, self.keys = stored.shape, keys and list(keys)
        self.count, self.num_envs = math.prod(self.shape), math.prod(self.shape[:-1])
        self.arrange = Batch({}, self.shape, {}).in_shape
        self._capacity = storage.max_size
        # Shaped like the data, with each leaf's shape, dtype and place among the scratch tensors.
        self._tree: dict[str, Any] = {}
        self._scratch: list[Tensor] = []
        self._copies: list[tuple[memoryview, memoryview, int]] = []
        for path, column in storage.view(storage.max_size, list(stored.columns)).items():
            node = self._tree
            for name in path[:-1]:
                node = node.setdefault(name, {})
            node[path[-1]] = stored.columns[path].shape, column.dtype, len(self._scratch)
            rows = empty((self.count, *column.shape[1:]), column.dtype)
            self._copies.append((raw(column), raw(rows), rows.nbytes // self.count))
            with torch.inference_mode(False):  # The bytes lie in the ring's order, time first.
                by_env = rows.unflatten(0, (-1, self.num_envs)).transpose(0, 1)
                self._scratch.append(by_env.view(stored.columns[path].shape))

    @classmethod
    def of(cls, stored: Batch, keys: Any, storage: Storage) -> "RepeatedWrite | None":
        """The shortcut, if the batch is small, `keys` names leaves and rows lie in RAM or files."""
        if type(storage) not in (LazyTensorStorage, LazyMemmapStorage) or storage.device != _CPU:
            return None
        if sum(column.nbytes for column in stored.columns.values()) >= _MOST_BYTES:
            return None
        leaves = keys is None or (type(keys) is list and {*to_paths(keys)} == stored.columns.keys())
        return cls(stored, keys, storage) if leaves else None

    def put(self, data: Any, keys: Any, one_item: bool, first: int) -> bool:
        """Write the rows from the slot `first` on, if they fit and each leaf is as expected."""
        if type(data) is not TensorDict or data.batch_size != self.shape or keys != self.keys:
            return False
        if one_item == bool(self.shape) or first + self.count > self._capacity:
            return False
        if self.count > 1 and len(self.shape) > 1 and "time" in data.names[:-1]:
            return False
        sources: list[Any] = [None] * len(self._scratch)
        pending = [(self._tree, data)]
        for tree, node in pending:
            values = entries(node)
            if len(values) != len(tree) and self.keys is None:
                return False
            for name, expected in tree.items():
                value = values.get(name)
                if type(value) is Tensor and type(expected) is tuple:
                    shape, dtype, place = expected
                    if value.shape != shape or value.dtype is not dtype or value.requires_grad:
                        return False
                    sources[place] = value
                elif type(value) is TensorDict and type(expected) is dict:
                    pending.append((expected, value))
                else:
                    return False
        try:
            torch._foreach_copy_(self._scratch, sources)
        except RuntimeError:  # A tensor without plain memory.
            return False
        stop = first + self.count
        for column, rows, size in self._copies:
            column[first * size : stop * size] = rows
        return True
