"""Which rows a buffer draws: the interface of samplers, and those that need only row order."""

import itertools
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlkit._keys import Key, KeyPath, to_path
from rlkit._numbers import whole
from rlkit.data.buffers.checks import all_filled, fixed, within
from rlkit.data.buffers.memory import zeros
from rlkit.data.buffers.ring import Ring, kernels
from rlkit.data.buffers.storages import Storage
from rlkit.data.buffers.sum_tree import SumTree
from rlkit.data.columns import as_array


class Draw(NamedTuple):
    """The rows that a sampler has chosen for one sample.

    Attributes:
        slots: A new int64 array of filled slots: `[rows]`, or `[sequences, time]`.
        extras: Arrays of that shape to add to the sample, by name. Losses honour
            `"priority_weight"` and `"mask"`.
        ends_epoch: Whether iterating over the buffer stops after this sample.
    """

    slots: np.ndarray
    extras: Mapping[str, np.ndarray] = MappingProxyType({})
    ends_epoch: bool = False


class Sampler(ABC):
    """The interface of samplers. A subclass defines `draw`, and the other methods if it has state.

    One that reads or changes the data itself defines `check_rows` or `relabel`. The buffer holds
    its lock during each call, except that a prefetching thread calls `relabel` while no write is
    under way. `rlkit.testing.check_sampler` tests a subclass.

    Attributes:
        ring: The order of the buffer's rows. The buffer sets it, and then calls `setup`.
        needs_episodes: Set it to have the buffer keep track of episodes, for `ring.follow`.
        traj_key: A key of episode ids that the data must then have.
        reserved_keys: Names of extras that the data may not hold. Others hide a stored key.
        why_single_steps: Set it to a reason to have the buffer refuse an `n_step` above 1.
    """

    ring: Ring = fixed()
    needs_episodes: bool = False
    traj_key: KeyPath | None = None
    reserved_keys: tuple[str, ...] = ()
    why_single_steps: str = ""

    @property
    def uses_priorities(self) -> bool:
        """Whether draws depend on `update_priority`, which a learner then calls after each."""
        return type(self).update_priority is not Sampler.update_priority

    @abstractmethod
    def draw(self, batch_size: int, rng: np.random.Generator) -> Draw:
        """Choose `batch_size` rows of a ring that is not empty, with no randomness but `rng`.

        If there is nothing to draw yet, it raises a `ValueError` and changes nothing.
        """

    def setup(self) -> None:  # noqa: B027
        """Allocate what depends on `ring.capacity`."""

    def check_batch_size(self, batch_size: int) -> None:  # noqa: B027
        """Raise a `ValueError` if this many rows can never be drawn."""

    def check_rows(  # noqa: B027
        self, slots: np.ndarray, rows: Mapping[KeyPath, Tensor], keys: Mapping[str, KeyPath]
    ) -> None:
        """Look at what `Storage.write` is about to get, and raise to refuse it.

        The write may still fail, so let what you learn here count only from `on_write` on. `keys`
        has the full key for each name that `ReplayBuffer.set_keys` takes, such as "reward".
        """

    def relabel(  # noqa: B027
        self, rows: dict[KeyPath, Tensor], draw: Draw, storage: Storage, keys: Mapping[str, KeyPath]
    ) -> None:
        """Change the `rows` that were read for `draw`, in place. They are copies.

        Their first dimensions are `draw.slots.shape`, with one more in front than `draw` gave if
        several samples are read together. `storage.read` gives any other rows, and `keys` is as
        in `check_rows`. N-step targets have been summed already.
        """

    def on_write(self, slots: np.ndarray) -> None:  # noqa: B027
        """Take note of new rows, whose slots come in the order of writing."""

    def update_priority(self, slots: np.ndarray, priorities: np.ndarray) -> None:  # noqa: B027
        """Take finite, non-negative float64 priorities for flat slots, which may repeat."""

    def rewind(self, slots: np.ndarray) -> None:  # noqa: B027
        """Return to the epoch a prefetched draw that is not delivered, and all draws since."""

    def settings(self) -> dict[str, Any]:
        """Plain values that must equal those of the sampler whose state this one loads."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """All that later draws depend on, as tensors, arrays and numbers. The buffer copies it."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Take a copy of what `state_dict` gave, after the ring has been restored."""


class RandomSampler(Sampler):
    """Draws rows uniformly, with replacement."""

    _draws_row_by_row = True  # One large draw equals several small ones. It is not inherited.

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


class TreeSampler(Sampler):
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


class PrioritizedSampler(TreeSampler):
    """Prioritized experience replay (Schaul et al., 2016), with replacement.

    A row is drawn with probability `P` in proportion to `(priority + eps) ** alpha`. Samples
    carry `priority_weight`, which is `(P / min P) ** -beta` and so at most 1. A new row gets
    the largest priority seen so far, which starts at 1.
    """

    def __init__(self, *, alpha: float = 0.6, beta: float = 0.4, eps: float = 1e-8) -> None:
        super().__init__(alpha, beta, eps)


class SliceSampler(TreeSampler):
    """Draws runs of `slice_len` steps of one episode, as `[batch_size // slice_len, time]`.

    Every such run is equally likely. `traj_key` names the episode ids, if they are not a
    collector's. With `pad`, a slice may start at any row: if its episode ends early the last step
    is repeated, and `mask` is false for the repeats. With `alpha`, a slice has the priority of its
    first row, as in `PrioritizedSampler`.

    With `burn_in`, so many earlier steps come before each slice, for a memory to warm up on. They
    do not count towards `batch_size`, their `mask` is false, and their `index` is that of the
    slice's first row. Where the episode has fewer, its earliest is repeated.
    """

    needs_episodes = True
    slice_len: int = fixed()
    traj_key: KeyPath | None = fixed()
    pad: bool = fixed()
    burn_in: int = fixed()

    def __init__(
        self,
        *,
        slice_len: int,
        traj_key: Key | None = None,
        pad: bool = False,
        burn_in: int = 0,
        alpha: float | None = None,
        beta: float = 0.4,
        eps: float = 1e-8,
    ) -> None:
        super().__init__(alpha, beta, eps)
        self.slice_len, self.pad = whole("slice_len", slice_len), pad
        self.traj_key = None if traj_key is None else to_path(traj_key)
        self.burn_in = whole("burn_in", burn_in, 0)
        self.reserved_keys = ("mask",) if pad or burn_in else ()
        if burn_in:
            self.why_single_steps = "a memory must see every step, so give n_step to RecurrentLoss"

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
        length = self.burn_in + self.slice_len
        extras = {name: each[:, None].repeat(length, 1) for name, each in extras.items()}
        if self.burn_in:
            earlier = kernels().follow(self.ring.behind, -1, starts, self.burn_in + 1)[0][:, :0:-1]
            # No loss has an error for these steps, so their own priorities must stay as they are.
            extras["index"] = np.hstack([starts[:, None].repeat(self.burn_in, 1), slots])
            slots = np.hstack([earlier, slots])
            mask = np.hstack([np.zeros(earlier.shape, bool), mask])
        return Draw(slots, {**extras, "mask": mask} if self.reserved_keys else extras)

    def settings(self) -> dict[str, Any]:
        return {**super().settings(), "slice_len": self.slice_len, "pad": self.pad}


_BUILT_IN = {RandomSampler, SamplerWithoutReplacement, PrioritizedSampler, SliceSampler}


def checked_draw(sampler: Sampler, batch_size: int, rng: np.random.Generator) -> Draw:
    """The sampler's next draw. A slot that was never filled would read as a row of noise."""
    draw = sampler.draw(batch_size, rng)
    if type(sampler) in _BUILT_IN:  # The checks would take a twentieth of a sample's time.
        return draw
    slots = draw.slots if type(draw) is Draw else None
    if type(slots) is not np.ndarray or slots.dtype != np.int64 or not 0 < slots.ndim < 3:
        raise TypeError(
            f"{type(sampler).__name__}.draw must return Draw(slots) with an int64 NumPy array of "
            f"one or two dimensions, but it returned {draw!r}."
        )
    if not (slots.size and all_filled(slots, sampler.ring.size)):
        raise IndexError(
            f"{type(sampler).__name__}.draw must choose among the filled slots, 0 to "
            f"{sampler.ring.size - 1}, but it chose {slots}. ring.by_age turns ages into slots."
        )
    for key, extra in draw.extras.items():
        if type(extra) is not np.ndarray or extra.shape != slots.shape:
            raise TypeError(
                f"{type(sampler).__name__}.draw must give {key!r} as a NumPy array of the slots' "
                f"shape {slots.shape}, but it gave {extra!r}."
            )
        if extra.dtype == np.float64:  # NumPy's default would turn a whole loss into float64.
            draw = draw._replace(extras={**draw.extras, key: extra.astype(np.float32)})
    return draw


def stacked_draws(sampler: Sampler, count: int, size: int, rng: np.random.Generator) -> list[Draw]:
    """Draws along a new first dimension. Another shape, as at an epoch's end, starts anew."""
    if vars(type(sampler)).get("_draws_row_by_row"):  # The same rows, in one call.
        slots, extras, _ = sampler.draw(count * size, rng)
        named = {name: each.reshape(count, size) for name, each in extras.items()}
        return [Draw(slots.reshape(count, size), named)]
    draws, stacks = [checked_draw(sampler, size, rng) for _ in range(count)], []
    for _, group in itertools.groupby(draws, lambda draw: draw.slots.shape):
        drawn, added, _ = zip(*group, strict=True)
        named = {name: np.array([each[name] for each in added]) for name in added[0]}
        stacks.append(Draw(np.array(drawn), named))
    return stacks
