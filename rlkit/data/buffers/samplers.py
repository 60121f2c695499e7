"""Which rows a buffer draws. A sampler sees the ring and never the data."""

import sys
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from rlkit._keys import Key, to_path
from rlkit._numbers import whole
from rlkit.data.buffers.checks import as_array, within
from rlkit.data.buffers.memory import zeros
from rlkit.data.buffers.ring import Ring, kernels
from rlkit.data.buffers.sum_tree import SumTree


class Draw(NamedTuple):
    """The slots of one sample, what is added to it by name, and whether it ends an epoch."""

    slots: np.ndarray
    extras: dict[str, np.ndarray]
    last: bool = False


class Sampler(ABC):
    """The part that all samplers share. The hooks do nothing for one without state."""

    _ring: Ring

    def _attach(self, ring: Ring) -> None:
        self._ring = ring

    def _check_batch_size(self, batch_size: int) -> int:
        return whole("batch_size", batch_size)

    @abstractmethod
    def _draw(self, batch_size: int, rng: np.random.Generator) -> Draw:
        """Choose rows of a ring that has some, or raise without changing anything."""

    def _rewind(self, slots: np.ndarray) -> None:  # noqa: B027
        """Return to the epoch the draw of these slots, which was never delivered, and all since."""

    def _written(self, count: int) -> None:  # noqa: B027
        """Take note of the `count` newest rows."""

    def _reprioritize(self, slots: np.ndarray, priorities: np.ndarray) -> None:  # noqa: B027
        """Take new raw priorities."""

    def _settings(self) -> dict[str, Any]:
        """What a sampler must have in common with the one whose state it loads."""
        return {"sampler": type(self).__name__}

    def _state(self) -> dict[str, Any]:
        return {}

    def _load(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Take a state, after the ring has."""


class RandomSampler(Sampler):
    """Draws rows uniformly, with replacement."""

    def _draw(self, batch_size: int, rng: np.random.Generator) -> Draw:
        # Twice as fast as rng.integers at this size, with a bias of 2 ** -53 per row.
        return Draw((rng.random(batch_size) * self._ring.size).astype(np.int64), {})


class SamplerWithoutReplacement(Sampler):
    """Draws each slot once per epoch. Iterating over the buffer runs to the end of the epoch.

    The last batch of an epoch may be smaller; `drop_last` skips it. Slots that are filled during
    an epoch join it. Without `shuffle`, slots come in ascending order.
    """

    def __init__(self, *, drop_last: bool = False, shuffle: bool = True) -> None:
        self.drop_last, self.shuffle = drop_last, shuffle
        self._drawn = self._size = 0

    def _attach(self, ring: Ring) -> None:
        self._order = zeros(ring.capacity, np.int64, "the order of an epoch")
        super()._attach(ring)

    def _written(self, count: int) -> None:
        if self._size < self._ring.size:
            self._order[self._size : self._ring.size] = np.arange(self._size, self._ring.size)
            self._size = self._ring.size

    def _draw(self, batch_size: int, rng: np.random.Generator) -> Draw:
        least = batch_size if self.drop_last else 1
        if self._size < least:
            raise ValueError(
                f"With drop_last, {self._size} rows give no batch of {batch_size}. Write more "
                "rows first, or lower batch_size."
            )
        start = self._drawn if self._size - self._drawn >= least else 0
        stop = min(start + batch_size, self._size)
        if self.shuffle:  # Shuffling only as far as needed spares a pause at each new epoch.
            kernels().shuffle_next(self._order, start, self._size, rng.random(stop - start))
        last = self._size - stop < least
        self._drawn = 0 if last else stop
        return Draw(self._order[start:stop].copy(), {}, last)

    def _rewind(self, slots: np.ndarray) -> None:
        self._drawn = int((self._order[: self._size] == slots[0]).argmax())

    def _settings(self) -> dict[str, Any]:
        return {**super()._settings(), "shuffle": self.shuffle}

    def _state(self) -> dict[str, Any]:
        return {"order": self._order[: self._size], "drawn": self._drawn}

    def _load(self, state: dict[str, Any]) -> None:
        self._size, self._drawn = self._ring.size, state["drawn"]
        self._order[: self._size] = as_array(state["order"])


class _TreeSampler(Sampler):
    """Draws in proportion to `(priority + eps) ** alpha`, or uniformly if `alpha` is None."""

    def __init__(self, alpha: float | None, beta: float, eps: float) -> None:
        self._alpha = None if alpha is None else within("alpha", alpha, 0)
        self._eps = within("eps", eps, 0)
        self.beta = beta
        self._largest = (1 + self._eps) ** (self._alpha or 0)

    @property
    def alpha(self) -> float | None:
        """The exponent of the priorities."""
        return self._alpha

    @property
    def beta(self) -> float:
        """The exponent of the importance weights. Assign to it to follow a schedule."""
        return self._beta

    @beta.setter
    def beta(self, value: float) -> None:
        self._beta = within("beta", value, 0)

    def _attach(self, ring: Ring) -> None:
        self._tree = SumTree(ring.capacity)
        super()._attach(ring)

    def _newest(self, count: int) -> np.ndarray:
        return self._ring.slots(self._ring.written - count, count)

    def _written(self, count: int) -> None:
        self._tree.put(self._newest(count), self._largest)

    def _draw(self, batch_size: int, rng: np.random.Generator) -> Draw:
        tree = self._tree
        if not tree.total:
            raise ValueError("Every row that could be drawn has priority 0. Use an eps above 0.")
        slots = tree.find(rng.random(batch_size) * tree.total)
        if self._alpha is None:
            return Draw(slots, {})
        weights = (tree.lowest / tree.leaves.take(slots)) ** self._beta
        return Draw(slots, {"priority_weight": weights.astype(np.float32)})

    def _reprioritize(self, slots: np.ndarray, priorities: np.ndarray) -> None:
        if self._alpha is None:
            return
        masses = (priorities + self._eps) ** self._alpha
        largest = float(masses.max())
        if largest > sys.float_info.max / self._ring.capacity:
            raise ValueError(f"The priority {priorities.max()} is too large to sum. Clip it.")
        self._tree.reweigh(slots, masses)
        self._largest = max(self._largest, largest)

    def _settings(self) -> dict[str, Any]:
        return {**super()._settings(), "alpha": self._alpha, "eps": self._eps}

    def _state(self) -> dict[str, Any]:
        leaves = self._tree.leaves[: self._ring.size]
        return {"masses": leaves, "largest": self._largest, "beta": self._beta}

    def _load(self, state: dict[str, Any]) -> None:
        self._tree = SumTree(self._ring.capacity)
        self._tree.put(np.arange(self._ring.size), as_array(state["masses"]))
        self._largest, self.beta = state["largest"], state["beta"]


class PrioritizedSampler(_TreeSampler):
    """Prioritized experience replay (Schaul et al., 2016), with replacement.

    A row is drawn with probability `P` in proportion to `(priority + eps) ** alpha`. Samples
    carry `priority_weight`, which is `(P / min P) ** -beta` and so at most 1. A new row gets
    the largest priority seen so far, which starts at 1.
    """

    def __init__(self, *, alpha: float = 0.6, beta: float = 0.4, eps: float = 1e-8) -> None:
        super().__init__(alpha, beta, eps)


class SliceSampler(_TreeSampler):
    """Draws runs of `slice_len` steps of one episode, as `[batch_size // slice_len, time]`.

    Every such run is equally likely. Episodes end at the done flags, at the write cursor and
    where the id under `traj_key` changes. With `pad`, a slice may start at any row: if its
    episode ends early the last step is repeated, and `mask` is false for the repeats. With
    `alpha`, a slice has the priority of its first row, as in `PrioritizedSampler`.
    """

    def __init__(
        self,
        *,
        slice_len: int,
        traj_key: Key | None = None,
        pad: bool = False,
        alpha: float | None = None,
        beta: float = 0.4,
        eps: float = 1e-8,
    ) -> None:
        super().__init__(alpha, beta, eps)
        self._slice_len, self._pad = whole("slice_len", slice_len), pad
        self._traj_key = None if traj_key is None else to_path(traj_key)

    @property
    def slice_len(self) -> int:
        """The number of steps in a slice."""
        return self._slice_len

    def _check_batch_size(self, batch_size: int) -> int:
        if whole("batch_size", batch_size) % self._slice_len:
            raise ValueError(
                f"batch_size counts frames, so it must be a multiple of slice_len="
                f"{self._slice_len}, but got {batch_size}."
            )
        return int(batch_size)

    def _written(self, count: int) -> None:
        if self._pad:
            super()._written(count)
            return
        # A row can start a slice from when that slice's last step arrives until the row itself
        # is overwritten, since the steps after it are newer.
        ring, slots = self._ring, self._newest(count)
        self._tree.put(slots, -self._largest)
        complete = np.flatnonzero(ring.depth[slots] >= self._slice_len - 1)
        starts = complete + (ring.written - count - (self._slice_len - 1) * ring.lanes)
        starts = starts[starts >= ring.written - ring.size] % ring.capacity
        self._tree.put(starts, np.abs(self._tree.leaves[starts]))

    def _draw(self, batch_size: int, rng: np.random.Generator) -> Draw:
        if not self._tree.total and np.signbit(self._tree.leaves[: self._ring.size]).all():
            raise ValueError(
                f"None of the episodes in the buffer's {self._ring.size} rows has slice_len="
                f"{self._slice_len} steps. Write more, lower slice_len, or pass pad=True."
            )
        starts, extras, _ = super()._draw(batch_size // self._slice_len, rng)
        slots, mask = self._ring.follow(starts, self._slice_len)
        extras = {name: each[:, None].repeat(self._slice_len, 1) for name, each in extras.items()}
        return Draw(slots, {**extras, "mask": mask} if self._pad else extras)

    def _settings(self) -> dict[str, Any]:
        return {**super()._settings(), "slice_len": self._slice_len, "pad": self._pad}
