"""Priorities on their way to a sampler: none may be invalid, or land on a row that is newer.

An index is a plain tensor of slots, which callers clone, move and reshape, so it cannot carry the
time at which it was drawn. The buffer remembers that instead, and knows an index by its values.
"""

from collections import deque
from typing import Any, NamedTuple

import numpy as np

from rlkit.data.buffers.batches import Batch
from rlkit.data.buffers.ring import Ring
from rlkit.data.columns import as_array

_MOST_SAMPLES = 256


def check_priorities(priority: Any, slots: np.ndarray) -> np.ndarray:
    """`priority` as float64, one for each slot."""
    values = as_array(priority).astype(np.float64)
    if not values.ndim:
        values = np.full(slots.shape, values)
    if values.shape != slots.shape:
        raise ValueError(
            f"The priorities have shape {values.shape} but the index has {slots.shape}. Give one "
            "priority for each index: reduce or squeeze any further dimension."
        )
    # Both argmin and argmax stop at a NaN, which fails either comparison.
    if (
        values.size
        and not 0 <= values.item(values.argmin()) <= values.item(values.argmax()) < np.inf
    ):
        bad = ~(np.isfinite(values) & (values >= 0))
        raise ValueError(
            f"The priority of index {slots[bad][0]} is {values[bad][0]}, but priorities must be "
            "finite and not negative. Pass the absolute TD error. No priority was changed."
        )
    return values


class _Sample(NamedTuple):
    slots: bytes
    written: int
    """The ring's count of rows when the sample was drawn."""
    answered: set[int]
    """Overwritten slots whose late priority has come already."""


class AwaitedPriorities:
    """The indices that a buffer has handed out and has not yet had priorities for."""

    def __init__(self, ring: Ring) -> None:
        self._ring = ring
        self._samples: deque[_Sample] = deque(maxlen=_MOST_SAMPLES)
        self._latest_write = b""
        self._never_stored: np.ndarray | None = None

    def sampled(self, slots: np.ndarray, written: int) -> None:
        """Note a sample that was drawn when `written` rows had been written."""
        self._samples.append(_Sample(slots.tobytes(), written, set()))

    def wrote(self, slots: np.ndarray, batch: Batch) -> None:
        """Note a write. If it exceeds the capacity, its later rows replace its own earlier ones."""
        self._latest_write, self._never_stored = slots.tobytes(), None
        if (excess := slots.size - self._ring.capacity) > 0:
            earlier = batch.in_shape(np.arange(slots.size) < excess)
            self._never_stored = batch.as_given(earlier).ravel()

    def replaced(self, slots: np.ndarray) -> np.ndarray | None:
        """Which of these flat slots hold another row than the caller means. None if none does."""
        content, capacity = slots.tobytes(), self._ring.capacity
        for place, sample in enumerate(self._samples):
            if sample.slots == content:
                del self._samples[place]
                return self._overwritten(slots, sample.written)
        if content == self._latest_write:
            return self._never_stored
        return self._replaced_in_parts(slots) if self._ring.written > capacity else None

    def _overwritten(self, slots: np.ndarray, since: int) -> np.ndarray | None:
        count = self._ring.written - since
        return (slots - since) % self._ring.capacity < count if count else None

    def _replaced_in_parts(self, slots: np.ndarray) -> np.ndarray | None:
        """For parts of samples, or several joined. Any other index means the present rows."""
        found, replaced = np.zeros((2, len(slots)), bool)
        late = []
        for sample in reversed(self._samples):
            drawn = np.isin(slots, np.frombuffer(sample.slots, np.int64))
            if (overwritten := self._overwritten(slots, sample.written)) is not None:
                overwritten &= drawn & ~np.isin(slots, list(sample.answered))
                late.append((sample, slots[overwritten].tolist()))
                replaced |= overwritten
            found |= drawn
            if found.all():
                for each, answered in late:
                    each.answered.update(answered)
                return replaced
        return None
