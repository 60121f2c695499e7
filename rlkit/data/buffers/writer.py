"""The writing half of a buffer. A write is all or nothing, and the caller holds the lock."""

import math
from typing import Any

import numpy as np
from tensordict import TensorDict

from rlkit.data.buffers.batches import Batch, of_data, of_item
from rlkit.data.buffers.episodes import EpisodeIndex
from rlkit.data.buffers.keys import RowKeys
from rlkit.data.buffers.late_priorities import AwaitedPriorities
from rlkit.data.buffers.layout import Layout
from rlkit.data.buffers.list_storage import RaggedLayout
from rlkit.data.buffers.n_step import NStep
from rlkit.data.buffers.repeated_write import RepeatedWrite
from rlkit.data.buffers.ring import Ring
from rlkit.data.buffers.sampler import Sampler
from rlkit.data.buffers.storages import Storage


class Writer:
    """Puts rows into the storage, advances the ring, and tells the sampler.

    The buffer sets `keys`, and `targets` and `episodes` if it has them.
    """

    keys: RowKeys

    def __init__(self, ring: Ring, storage: Storage, layout: Layout, sampler: Sampler) -> None:
        self._ring, self._storage, self._layout, self._sampler = ring, storage, layout, sampler
        self.targets: NStep | None = None
        self.episodes: EpisodeIndex | None = None
        self.reset()

    def reset(self) -> None:
        """Forget what refers to the rows so far, since they are gone."""
        self.awaited = AwaitedPriorities(self._ring) if self._sampler.uses_priorities else None
        self._repeat: RepeatedWrite | None = None
        self._last_shape: tuple[int, ...] | None = None

    def write(self, data: Any, keys: Any, one_item: bool) -> np.ndarray:
        """The slots of what `add`, if `one_item`, or else `extend` was given."""
        repeat, ring = self._repeat, self._ring
        first = ring.written % ring.capacity
        if repeat and repeat.put(data, keys, one_item, first):
            newest = np.arange(first, first + repeat.count)
            slots = newest if len(repeat.shape) == 1 else repeat.arrange(newest)
            count, num_envs, batch = repeat.count, repeat.num_envs, None
        else:
            batch = of_item(data) if one_item else of_data(data)
            count, num_envs = math.prod(batch.shape), math.prod(batch.shape[:-1])
            if not count:
                return batch.as_given(np.zeros(batch.shape, np.int64))
            newest = ring.slots(first, count)
            stored = batch if keys is None else batch.select(keys)
            self._store(batch, stored, newest)
            if type(data) is TensorDict and not self.episodes:
                self._prepare_repeats(stored, keys)
            slots, newest = batch.as_given(batch.in_shape(newest)), newest[-ring.capacity :]
        ring.written += count
        ring.size, ring.num_envs = min(ring.written, ring.capacity), num_envs
        self._sampler.on_write(newest)
        if self.awaited:
            self.awaited.wrote(slots, batch)
        return slots

    def _store(self, batch: Batch, stored: Batch, slots: np.ndarray) -> None:
        """Store that part of `batch`. All that can be refused comes before any change."""
        ring, episodes = self._ring, self.episodes
        if not stored.columns:
            raise ValueError("The data holds no tensor, so there is nothing to store.")
        if new_keys := not ring.size or type(self._layout) is RaggedLayout:
            self.keys.check_free(stored, self._sampler.reserved_keys)
            if self.targets:
                self.targets.check(stored, self.keys)
        if episodes:
            self.keys.check_steps(batch)
            links = episodes.find(batch, stored, self.keys)
        if len(slots) > ring.capacity:
            stored, slots = stored.newest(ring.capacity), slots[-ring.capacity :]
        try:
            self._storage.write(stored.in_shape(slots), self._layout.check(stored))
        except BaseException:
            if not ring.size:  # A first write that fails must fix no keys.
                self._storage.clear()
            raise
        if new_keys:
            self._layout.adopt(stored)
        if episodes:
            episodes.record(links)

    def _prepare_repeats(self, stored: Batch, keys: Any) -> None:
        """Set the shortcut up, once two writes in a row have had one shape."""
        repeat, last_shape, self._last_shape = self._repeat, self._last_shape, stored.shape
        known = repeat and (repeat.shape, repeat.keys) == (stored.shape, keys)
        if stored.shape == last_shape and not known:
            self._repeat = RepeatedWrite.of(stored, keys, self._storage) or repeat
