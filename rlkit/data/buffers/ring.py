"""The ring under every buffer: which slot a row goes to, and which row follows it in time.

Rows are numbered as they arrive, step by step and within a step env by env, and row `n` lives in
slot `n % capacity`. So the filled slots are always `0 .. size - 1`, the oldest row goes first, and
an env's next step lies `lanes` slots further on, where `lanes` is the number of envs.
"""

import functools
import importlib
import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rlkit._keys import Path, show
from rlkit.data.buffers.checks import as_array
from rlkit.data.buffers.memory import zeros
from rlkit.data.columns import ITEM, Batch


@functools.cache
def kernels() -> Any:
    """The compiled loops. A buffer that needs none never imports numba."""
    return importlib.import_module("rlkit.data.buffers.kernels")


class Joins(NamedTuple):
    """Which new rows continue an episode, and what the next write must know of each env."""

    joined: np.ndarray
    running: np.ndarray
    ids: np.ndarray | None


class Ring:
    """The write cursor and, if `linked`, an index of episodes that is kept up on write."""

    def __init__(self, capacity: int, *, linked: bool) -> None:
        self.capacity, self.linked = capacity, linked
        self.written = self.size = 0
        self.lanes = 1
        # Slots to the episode's next step, or 0 at its end and at the cursor; steps before a row.
        self.ahead = zeros(capacity * linked, np.int32, "the index of episodes")
        self.depth = zeros(capacity * linked, np.int32, "the index of episodes")
        self.running = np.zeros(1, bool)
        self.ids: np.ndarray | None = None

    def slots(self, start: int, count: int) -> np.ndarray:
        """The slots of `count` rows from row number `start`."""
        start %= self.capacity
        slots = np.arange(start, start + count)
        return slots if start + count <= self.capacity else slots % self.capacity

    def slots_for(self, shape: tuple[int, ...]) -> np.ndarray:
        """Where the rows of the next batch go, in the shape of that batch."""
        slots = self.slots(self.written, math.prod(shape))
        if len(shape) > 1 and shape[-1] > 1:
            slots = slots.reshape(shape[-1], -1).T
        return slots.reshape(shape)

    def joins(self, batch: Batch, lanes: int, follows: bool, key: Callable[[str], Path]) -> Joins:
        """Read episode ends off a batch. Unless it `follows` the last one, all envs start anew."""
        count, purpose = math.prod(batch.shape), "Finding episodes for slices or n-step targets"

        def read(path: Path) -> np.ndarray:
            return batch.in_order(as_array(batch.tensor(path, purpose))).reshape(count, -1)

        flags = [key(name) for name in ("done", "terminated", "truncated")]
        ends = [read(path) for path in flags if path in batch.columns]
        ids = read(key("traj_ids")) if key("traj_ids") in batch.columns else None
        if ITEM in batch.columns:
            raise TypeError(f"{purpose} needs TensorDicts, but got other objects.")
        if not ends and ids is None:
            raise KeyError(
                f"{purpose} needs {show(flags[0])} or {show(key('traj_ids'))}. The data holds "
                f"{show(*batch.columns)}. Name the flags with buffer.set_keys(done=...), or an "
                "episode id with SliceSampler(traj_key=...)."
            )
        follows = follows and lanes == self.lanes and lanes < self.capacity
        # Entry i tells of the row before new row i in its env; the last entries, of the cursor.
        running = np.ones(lanes + count, bool)
        running[:lanes] = self.running if follows else False
        if ends:  # The flags of a group end an episode once they hold for every member.
            running[lanes:] = ~functools.reduce(np.logical_or, ends).all(1)
        joined = running[:count] & (lanes < self.capacity)
        if key("is_init") in batch.columns:
            first = read(key("is_init")).all(1)
            if len(batch.shape) == 1 and count > 1 and first.all() and running[1:count].all():
                warnings.warn(
                    f"All {count} rows of this flat batch start an episode, so it looks like one "
                    "step of several envs, but a flat batch is read as one env's steps in order. "
                    "Slices and n-step targets would mix the envs: write step.unsqueeze(-1).",
                    stacklevel=5,
                )
            joined &= ~first
        if ids is not None:
            last = self.ids
            if not follows or last is None or last.shape[1:] != ids.shape[1:]:
                last, joined[:lanes] = np.zeros((lanes, ids.shape[1]), ids.dtype), False
            ids = np.concatenate([last, ids])
            joined &= (ids[:count] == ids[lanes:]).all(1)
        return Joins(joined, running[count:].copy(), None if ids is None else ids[count:].copy())

    def advance(self, start: int, count: int, lanes: int, joins: Joins | None) -> None:
        """Record that `count` rows were written from row number `start`."""
        if joins is not None:
            kernels().link(self.ahead, self.depth, start, lanes, joins.joined)
            self.running, self.ids = joins.running, joins.ids
        self.written, self.lanes = start + count, lanes
        self.size = min(self.written, self.capacity)

    def follow(self, starts: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
        """`[starts, length]` slots of successive steps, and a mask that is false past an end."""
        return kernels().follow(self.ahead, starts.ravel(), length)

    def state(self) -> dict[str, Any]:
        """The ring's state, as views."""
        arrays = {"ahead": self.ahead[: self.size], "depth": self.depth[: self.size]}
        cursor = {"written": self.written, "lanes": self.lanes}
        return {**arrays, **cursor, "running": self.running, "ids": self.ids}

    def load(self, state: dict[str, Any]) -> None:
        """The inverse of `state`."""
        self.advance(state["written"], 0, state["lanes"], None)
        self.ahead[: self.size] = as_array(state["ahead"])
        self.depth[: self.size] = as_array(state["depth"])
        self.running = as_array(state["running"]).copy()
        self.ids = None if state["ids"] is None else as_array(state["ids"]).copy()
