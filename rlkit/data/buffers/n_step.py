"""Multi-step targets, worked out when rows are read."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from rlkit._keys import Path, own_path, show
from rlkit._numbers import whole
from rlkit.data.buffers.checks import as_array, within
from rlkit.data.buffers.contents import Contents
from rlkit.data.columns import Batch, Columns
from rlkit.data.datasets.rows import FLAGS


class NStep:
    """Replaces `"next"` with what follows up to `steps` steps of the same episode."""

    def __init__(self, steps: int, gamma: float) -> None:
        self.steps, self.gamma = whole("n_step", steps), within("gamma", gamma, 0, 1)
        self._powers = self.gamma ** np.arange(self.steps + 1)

    def check(self, batch: Batch, key: Callable[[str], Path]) -> None:
        """Refuse rows whose rewards could not be summed."""
        rewards = [path for path in batch.columns if self._is_reward(path, key("reward"))]
        for path in rewards or [key("reward")]:
            batch.tensor(path, "n_step")

    @staticmethod
    def _is_reward(path: Path, named: Path) -> bool:
        return path == named or (path[-1:] in [("reward",), ("cost",)] and path[0] == "next")

    def take(self, contents: Contents, slots: np.ndarray, key: Callable[[str], Path]) -> Columns:
        """Rows with summed rewards, the last step's `"next"` and the discount that it is due."""
        window, taken = contents.ring.follow(slots, self.steps)
        named, stored = key("reward"), set()

        def wanted(path: Path) -> bool:
            stored.add(path)
            if path[0] == "next":
                return self._is_reward(path, named) or (len(path) > 2 and path[-1] in FLAGS)
            return len(path) > 1 and path[-1] == "active"

        along = contents.storage._take(window, wanted)
        # What the root holds too is an observation, whatever it is called.
        along = {
            p: v for p, v in along.items() if p == named or p[1:] not in stored or p[0] != "next"
        }
        # All members of a group share a row's discount, so the window closes when one of them
        # ends. Its target then has its true final observation, and the others' are just shorter.
        for path, flags in along.items():
            active = along.get((*path[1:-1], "active"))
            if path[-1] in FLAGS and isinstance(flags, Tensor):
                ends = as_array(flags if active is None else flags.logical_and(active))
                ended = np.logical_or.accumulate(ends.reshape(*taken.shape, -1).any(-1), 1)
                taken[:, 1:] &= ~ended[:, :-1]
        steps = taken.sum(1)
        last = window[np.arange(len(window)), steps - 1]
        columns = contents.take(slots, last.reshape(slots.shape))
        weights = self._powers[:-1] * taken
        for path, rewards in along.items():
            if self._is_reward(path, named):
                if not isinstance(rewards, Tensor):
                    raise ValueError(f"n_step needs {show(path)} to have one shape in every row.")
                columns[path] = _weighted_sum(rewards, weights).view(columns[path].shape)
        discount = self._powers[steps].astype(np.float32).reshape(*slots.shape, 1)
        columns["next", *own_path(columns, key("discount")[1:])] = torch.from_numpy(discount)
        return columns


def _weighted_sum(rewards: Tensor, weights: np.ndarray) -> Tensor:
    """Sum `[rows, steps, ...]` over the steps. One of weight 0 is left out even if not finite."""
    dtype = rewards.dtype if rewards.is_floating_point() else torch.float32
    weights = weights[..., None]
    if rewards.is_cpu:
        values = np.where(weights > 0, as_array(rewards).reshape(*weights.shape[:2], -1), 0)
        return torch.from_numpy(np.einsum("rsv,rsv->rv", values, weights)).to(dtype)
    scale = torch.as_tensor(weights, dtype=dtype, device=rewards.device)
    return (rewards.reshape(*weights.shape[:2], -1).where(scale > 0, 0) * scale).sum(1)
