"""The built-in samplers."""

import sys
from typing import Any

import numpy as np
import torch

from rlkit._keys import Key, KeyPath, to_path
from rlkit._numbers import whole
from rlkit.data.buffers.checks import fixed, within
from rlkit.data.buffers.memory import zeros
from rlkit.data.buffers.ring import kernels
from rlkit.data.buffers.sampler import Draw, Sampler
from rlkit.data.buffers.sum_tree import SumTree
from rlkit.data.columns import as_array


class RandomSampler(Sampler):
    """Draws rows uniformly, with replacement."""

    def draw(self, batch_size: int, rng: np.random.Generator) -> Draw:
        # Twice as fast as rng.integers at this size, with a bias of 2 ** -53 per row.
        return Draw((rng.random(batch_size) * self.ring.size).astype(np.int64))


class SamplerWithoutReplacement(Sampler):
    """Draws each slot once per epoch. Iterating over the buffer runs to the end of the epoch.

    The last batch of an epoch may be smaller; `drop_last` skips it. Slots that are filled during
    an epoch join it. Without `shuffle`, slots come in ascending order.
    """

    shuffle: bool = fixed()

    def __init__(self, *, drop_last: bool = False, shuffle: bool = True) -> None:
        self.drop_last, self.shuffle = drop_last, shuffle
        self._drawn = self._size = 0

    def setup(self) -> None:
        self._order = zeros(self.ring.capacity, np.int64, "the order of an epoch")

    def on_write(self, slots: np.ndarray) -> None:
        if self._size < self.ring.size:
            self._order[self._size : self.ring.size] = np.arange(self._size, self.ring.size)
            self._size = self.ring.size

    def draw(self, batch_size: int, rng: np.random.Generator) -> Draw:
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
        ends_epoch = self._size - stop < least
        self._drawn = 0 if ends_epoch else stop
        return Draw(self._order[start:stop].copy(), {}, ends_epoch)

    def rewind(self, slots: np.ndarray) -> None:
        self._drawn = int((self._order[: self._size] == slots[0]).argmax())

    def settings(self) -> dict[str, Any]:
        return {"shuffle": self.shuffle}

    def state_dict(self) -> dict[str, Any]:
        return {"order": torch.from_numpy(self._order[: self._size]), "drawn": self._drawn}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._size, self._drawn = self.ring.size, state["drawn"]
        self._order[: self._size] = as_array(state["order"])


class _TreeSampler(Sampler):
    """Draws in proportion to `(priority + eps) ** alpha`, or uniformly if `alpha` is None."""

    alpha: float | None = fixed()
    eps: float = fixed()

    def __init__(self, alpha: float | None, beta: float, eps: float) -> None:
        self.alpha = None if alpha is None else within("alpha", alpha, 0)
        self.eps = within("eps", eps, 0)
        self.beta = beta
        self._largest = (1 + self.eps) ** (self.alpha or 0)

    @property
    def beta(self) -> float:
        """The exponent of the importance weights. Assign to it to follow a schedule."""
        return self._beta

    @beta.setter
    def beta(self, value: float) -> None:
        self._beta = within("beta", value, 0)

    @property
    def uses_priorities(self) -> bool:
        return self.alpha is not None

    def setup(self) -> None:
        self._tree = SumTree(self.ring.capacity)

    def on_write(self, slots: np.ndarray) -> None:
        self._tree.put(slots, self._largest)

    def draw(self, batch_size: int, rng: np.random.Generator) -> Draw:
        tree = self._tree
        if not (total := tree.total):
            raise ValueError("Every row that could be drawn has priority 0. Use an eps above 0.")
        slots = tree.find(rng.random(batch_size) * total)
        if self.alpha is None:
            return Draw(slots)
        weights = (tree.lowest / tree.leaves.take(slots)) ** self._beta
        return Draw(slots, {"priority_weight": weights.astype(np.float32)})

    def update_priority(self, slots: np.ndarray, priorities: np.ndarray) -> None:
        masses = (priorities + self.eps) ** (self.alpha or 0)
        largest = masses.item(masses.argmax())  # Several times faster than max().
        if largest > sys.float_info.max / self.ring.capacity:
            raise ValueError(f"The priority {priorities.max()} is too large to sum. Clip it.")
        self._tree.reweigh(slots, masses)
        self._largest = max(self._largest, largest)

    def settings(self) -> dict[str, Any]:
        return {"alpha": self.alpha, "eps": self.eps}

    def state_dict(self) -> dict[str, Any]:
        masses = torch.from_numpy(self._tree.leaves[: self.ring.size])
        return {"masses": masses, "largest": self._largest, "beta": self._beta}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._tree = SumTree(self.ring.capacity)
        self._tree.put(np.arange(self.ring.size), as_array(state["masses"]))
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

    Every such run is equally likely. `traj_key` names the episode ids, if they are not a
    collector's. With `pad`, a slice may start at any row: if its episode ends early the last step
    is repeated, and `mask` is false for the repeats. With `alpha`, a slice has the priority of its
    first row, as in `PrioritizedSampler`.
    """

    needs_episodes = True
    slice_len: int = fixed()
    traj_key: KeyPath | None = fixed()
    pad: bool = fixed()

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
        self.slice_len, self.pad = whole("slice_len", slice_len), pad
        self.traj_key = None if traj_key is None else to_path(traj_key)
        self.reserved_keys = ("mask",) if pad else ()

    def check_batch_size(self, batch_size: int) -> None:
        if batch_size % self.slice_len:
            raise ValueError(
                f"batch_size counts frames, so it must be a multiple of slice_len="
                f"{self.slice_len}, but got {batch_size}."
            )

    def on_write(self, slots: np.ndarray) -> None:
        if self.pad:
            super().on_write(slots)
            return
        # A row can start a slice from when that slice's last step arrives until the row itself
        # is overwritten, since the steps after it are newer. Until then its mass is negative.
        ring, tree = self.ring, self._tree
        tree.leaves[slots] = -self._largest
        tree.refresh(
            kernels().open_slices(tree.leaves, ring.ahead, ring.behind, slots, self.slice_len)
        )

    def draw(self, batch_size: int, rng: np.random.Generator) -> Draw:
        if not self._tree.total and np.signbit(self._tree.leaves[: self.ring.size]).all():
            raise ValueError(
                f"None of the episodes in the buffer's {self.ring.size} rows has slice_len="
                f"{self.slice_len} steps. Write more, lower slice_len, or pass pad=True."
            )
        starts, extras, _ = super().draw(batch_size // self.slice_len, rng)
        slots, mask = self.ring.follow(starts, self.slice_len)
        extras = {name: each[:, None].repeat(self.slice_len, 1) for name, each in extras.items()}
        return Draw(slots, {**extras, "mask": mask} if self.pad else extras)

    def settings(self) -> dict[str, Any]:
        return {**super().settings(), "slice_len": self.slice_len, "pad": self.pad}


BUILT_IN = (RandomSampler, SamplerWithoutReplacement, PrioritizedSampler, SliceSampler)
