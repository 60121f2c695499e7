"""A shortcut for the most frequent write: one step, laid out like the last."""

from collections.abc import Mapping
from ctypes import memmove
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from rlkit._keys import Path
from rlkit._tensordicts import entries
from rlkit.data.buffers.memory import Block


class StepWriter:
    """Checks and copies a step of `shape` in one pass, with all that is fixed worked out before.

    It never explains: whatever it declines goes the general way. It copies raw bytes because
    for a few numbers both `Tensor.copy_` and `Tensor.numpy` cost more than all the rest.
    """

    def __init__(self, blocks: Mapping[Path, Block], shape: torch.Size) -> None:
        self.shape, self._count = shape, shape.numel()
        self._tensors = {path: block.tensor for path, block in blocks.items()}  # Kept alive.
        self._capacity = min(map(len, self._tensors.values()), default=0)
        self._tree: dict[str, Any] = {}
        for path, tensor in self._tensors.items():
            if not path or not tensor.is_cpu or tensor.is_complex():
                self._capacity = 0
                return
            node = self._tree
            for name in path[:-1]:
                node = node.setdefault(name, {})
            full = torch.Size((*shape, *tensor.shape[1:]))
            node[path[-1]] = (full, tensor.dtype, tensor.data_ptr(), tensor[0].nbytes)

    def put(self, data: TensorDict, start: int) -> bool:
        """Write the rows from slot `start` on, if they fit and each leaf is as expected."""
        if not 0 <= start <= self._capacity - self._count:
            return False
        copies, pending = [], [(self._tree, data)]
        try:
            for tree, node in pending:
                values = entries(node)
                if len(values) != len(tree):
                    return False
                for name, expected in tree.items():
                    value: Any = values[name]
                    if type(value) is Tensor and type(expected) is tuple:
                        shape, dtype, target, size = expected
                        if value.shape != shape or value.dtype is not dtype or not value.is_cpu:
                            return False
                        value = value.contiguous()
                        if value.is_neg() or not (source := value.data_ptr()):
                            return False
                        copies.append((target + start * size, source, self._count * size, value))
                    elif type(value) is TensorDict and type(expected) is dict:
                        pending.append((expected, value))
                    else:
                        return False
        except (KeyError, RuntimeError):  # Another key, or a tensor without plain memory.
            return False
        for target, source, size, _ in copies:
            memmove(target, source, size)
        return True
