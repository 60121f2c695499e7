"""The interface of samplers. A sampler sees the order of a buffer's rows, and never their data."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from rlkit._keys import KeyPath
from rlkit.data.buffers.checks import all_filled, fixed
from rlkit.data.buffers.ring import Ring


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

    The buffer holds its lock during each call. `rlkit.testing.check_sampler` tests a subclass.

    Attributes:
        ring: The order of the buffer's rows. The buffer sets it, and then calls `setup`.
        needs_episodes: Set it to have the buffer keep track of episodes, for `ring.follow`.
        traj_key: A key of episode ids that the data must then have.
        reserved_keys: Names of extras that the data may not hold. Others hide a stored key.
    """

    ring: Ring = fixed()
    needs_episodes: bool = False
    traj_key: KeyPath | None = None
    reserved_keys: tuple[str, ...] = ()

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


def checked_draw(sampler: Sampler, batch_size: int, rng: np.random.Generator) -> Draw:
    """The sampler's next draw. A slot that was never filled would read as a row of noise."""
    draw = sampler.draw(batch_size, rng)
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


def stacked(draws: list[Draw]) -> list[Draw]:
    """Draws along a new first dimension. Another shape, as at an epoch's end, starts anew."""
    stacks = []
    for _, group in itertools.groupby(draws, lambda draw: draw.slots.shape):
        slots, extras, _ = zip(*group, strict=True)
        named = {name: np.array([each[name] for each in extras]) for name in extras[0]}
        stacks.append(Draw(np.array(slots), named))
    return stacks
