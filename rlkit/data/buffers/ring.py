"""The order of a buffer's rows, and of the steps of their episodes."""

import functools
import importlib
from typing import Any

import numpy as np


@functools.cache
def kernels() -> Any:
    """The compiled loops. A buffer that needs none never imports numba."""
    return importlib.import_module("rlkit.data.buffers.kernels")


class Ring:
    """The order of a buffer's rows. A sampler reads it, and only the buffer changes it.

    Rows are numbered as they arrive, step by step and within a step env by env, and row `n` lives
    in slot `n % capacity`. So the filled slots are `0 .. size - 1`, and the oldest row goes first.

    Attributes:
        capacity: The number of slots.
        size: The number of filled slots.
        written: The number of rows that have ever been written.
        num_envs: The number of envs in the latest write.
        ahead: For each slot, how many rows later the episode's next step was written, or 0 if the
            buffer does not hold it. It is empty unless the buffer keeps track of episodes.
        behind: The same for the episode's previous step.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.size = self.written = 0
        self.num_envs = 1
        self.ahead = self.behind = np.zeros(0, np.int32)

    def by_age(self, ages: np.ndarray) -> np.ndarray:
        """The slots of rows by their age: 0 is the newest row, and `size - 1` the oldest."""
        return (self.written - 1 - ages) % self.capacity

    def slots(self, first: int, count: int) -> np.ndarray:
        """The slots of `count` rows, from the row with the number `first` on."""
        first %= self.capacity
        slots = np.arange(first, first + count)
        return slots if first + count <= self.capacity else slots % self.capacity

    def follow(self, starts: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
        """The `[starts.size, length]` slots of the steps from each start on, and a mask.

        Past the last step that the buffer holds of an episode, that step's slot is repeated and
        the mask is false.
        """
        if not len(self.ahead):
            raise ValueError(
                "The buffer keeps no track of episodes, so rows cannot be followed. Set "
                "needs_episodes = True in the sampler's class."
            )
        return kernels().follow(self.ahead, 1, starts.ravel(), length)
