"""Multi-step targets, worked out when rows are read."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlkit._devices import send
from rlkit._keys import KeyPath, own_path, show
from rlkit.data.buffers.batches import Batch
from rlkit.data.buffers.checks import within
from rlkit.data.buffers.episodes import RowKeys
from rlkit.data.buffers.ring import Ring
from rlkit.data.buffers.storages import Storage
from rlkit.data.columns import Columns, as_array
from rlkit.data.continuity import FLAGS


class _Roles(NamedTuple):
    """The stored keys, by the step of a window that they are read from."""

    first: list[KeyPath]
    last: list[KeyPath]
    rewards: list[KeyPath]
    member_flags: list[KeyPath]
    every: list[KeyPath]


@functools.lru_cache(maxsize=64)
def _roles(paths: tuple[KeyPath, ...], reward: KeyPath) -> _Roles:
    after = [path for path in paths if path[0] == "next"]
    # What the root holds too is an observation, whatever it is called.
    outcomes = [path for path in after if path == reward or path[1:] not in paths]
    rewards = [path for path in outcomes if path == reward or path[-1] in ("reward", "cost")]
    flags = [path for path in after if len(path) > 2 and path[-1] in FLAGS]
    first = [path for path in paths if path[0] != "next"]
    active = [path for path in first if len(path) > 1 and path[-1] == "active"]
    last = [path for path in after if path not in rewards]
    return _Roles(first, last, rewards, flags, rewards + flags + active)


class NStep:
    """Replaces `"next"` with what follows up to `steps` steps of the same episode."""

    def __init__(self, ring: Ring, steps: int, gamma: float) -> None:
        self._ring, self._steps = ring, steps
        self._powers = within("gamma", gamma, 0, 1) ** np.arange(self._steps + 1)

    def check(self, batch: Batch, keys: RowKeys) -> None:
        """Refuse rows whose rewards could not be summed, or that have a discount already."""
        rewards = _roles(tuple(filter(None, batch.columns)), keys["reward"]).rewards
        if keys["reward"] != ("next", "reward"):
            batch.tensor(keys["reward"], "set_keys(reward=...)")
        for path in rewards or [keys["reward"]]:
            batch.tensor(path, "n_step")
        keys.check_free(batch, ["discount"])

    def read(
        self, storage: Storage, paths: tuple[KeyPath, ...], slots: np.ndarray, keys: RowKeys
    ) -> Columns:
        """Rows with summed rewards, the last step's `"next"` and the discount that it is due."""
        roles = _roles(paths, keys["reward"])
        window, taken = self._ring.follow(slots, self._steps)
        along = storage.read(window, roles.every)
        # All members of a group share a row's discount, so the window closes when one of them
        # ends. Its target then has its true final observation, and the others' are just shorter.
        for path in roles.member_flags:
            if isinstance(flags := along.get(path), Tensor):
                active = along.get((*path[1:-1], "active"))
                ends = as_array(flags if active is None else flags.logical_and(active))
                ended = np.logical_or.accumulate(ends.reshape(*taken.shape, -1).any(-1), 1)
                taken[:, 1:] &= ~ended[:, :-1]
        steps = taken.sum(1)
        last = window[np.arange(len(window)), steps - 1].reshape(slots.shape)
        columns = storage.read(slots, roles.first) | storage.read(last, roles.last)
        weights = self._powers[:-1] * taken
        for path in roles.rewards:
            if path in along:  # In a ListStorage, only other rows may have had it.
                if not isinstance(along[path], Tensor):
                    raise ValueError(f"n_step needs {show(path)} to have one shape in every row.")
                columns[path] = _weighted_sum(along[path], weights, slots.shape)
        discount = self._powers[steps].astype(np.float32).reshape(*slots.shape, 1)
        columns["next", *own_path(columns, keys["discount"][1:])] = torch.from_numpy(discount)
        return columns


def _weighted_sum(rewards: Tensor, weights: np.ndarray, shape: tuple[int, ...]) -> Tensor:
    """Sum `[rows, steps, ...]` over the steps. One of weight 0 is left out even if not finite."""
    dtype = rewards.dtype if rewards.is_floating_point() else torch.float32
    shape, weights = (*shape, *rewards.shape[2:]), weights[..., None]
    if rewards.is_cpu:  # NumPy is several times faster at these sizes.
        values = np.where(weights > 0, as_array(rewards).reshape(*weights.shape[:2], -1), 0)
        return torch.from_numpy(np.einsum("rsv,rsv->rv", values, weights).reshape(shape)).to(dtype)
    scale = send(torch.from_numpy(weights), rewards.device)
    terms = rewards.reshape(*weights.shape[:2], -1).where(scale > 0, 0) * scale
    return terms.sum(1).view(shape).to(dtype)
