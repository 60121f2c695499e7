"""From the slots that a sampler has drawn to the sample that a caller gets."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rlkit._keys import own_path
from rlkit._tensordicts import Frame
from rlkit.data.batching import Stack
from rlkit.data.buffers.batches import RowLayout
from rlkit.data.buffers.episodes import RowKeys
from rlkit.data.buffers.n_step import NStep
from rlkit.data.buffers.prefetch import Sample
from rlkit.data.buffers.samplers import Draw, Sampler
from rlkit.data.buffers.storages import Storage
from rlkit.data.columns import Columns, move, to_device

_CPU = torch.device("cpu")
_NAMES = {2: (None, "time")}  # Of a sample's batch dimensions, by their number.


class SampleReader:
    """Reads a buffer's draws. The buffer sets `keys` and calls `configure` before the first."""

    keys: RowKeys

    def __init__(self, storage: Storage, layout: RowLayout, sampler: Sampler) -> None:
        self._storage, self._layout, self._sampler = storage, layout, sampler

    def configure(
        self,
        targets: NStep | None,
        device: torch.device | None,
        transform: Callable[[Any], Any] | None,
    ) -> None:
        """Take the settings of the buffer that may change."""
        self.targets, self._device, self._transform = targets, device, transform
        self._moves_to = None if device == self._storage.device == _CPU else device

    def read(self, draw: Draw) -> Columns:
        """Copies of the drawn rows, with their n-step targets, as the sampler relabels them."""
        if self.targets:
            columns = self.targets.read(self._storage, self._layout.paths, draw.slots, self.keys)
        else:
            columns = self._storage.read(draw.slots, self._layout.paths)
        self._sampler.relabel(columns, draw, self._storage, self.keys)
        return columns

    def deliver(self, draw: Draw, columns: Columns) -> Sample:
        """The sample of what `read` gave. It touches no stored row, so it needs no lock."""
        (extras, named), shape = self._extras(draw, columns), draw.slots.shape
        if self._moves_to:
            columns = to_device(columns, self._moves_to)
        data = self._layout.assemble(columns, named, shape, self._device, _NAMES.get(len(shape)))
        if self._transform is not None and (data := self._transform(data)) is None:
            raise TypeError("The buffer's transform returned None. It must return the sample.")
        return data, extras

    def stack(self, draw: Draw) -> Stack:
        """The samples of draws that lie along a first dimension."""
        columns, shape = self.read(draw), torch.Size(draw.slots.shape[1:])
        if self._moves_to:
            columns = to_device(columns, self._moves_to)
        groups = tuple(self._layout.groups.items())
        frame = Frame(shape, groups, self._device, _NAMES.get(len(shape)))
        return Stack(columns | self._extras(draw, columns)[1], frame)

    def _extras(self, draw: Draw, columns: Columns) -> tuple[dict[str, Tensor], Columns]:
        """What the buffer adds to a sample: by name, and by its key there."""
        by_name, by_key = {}, {}
        for name, array in (("index", draw.slots), *draw.extras.items()):
            extra, key = torch.from_numpy(array), self.keys[name]
            if self._moves_to:
                extra = move(extra, self._moves_to)
            by_name[name] = by_key[own_path(columns, key)] = extra
        return by_name, by_key
