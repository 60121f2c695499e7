"""What a run notes of its training episodes: returns, lengths and the numbers in `info`."""

import copy
from typing import Any

import numpy as np
from tensordict import TensorDictBase
from torch import Tensor

from rlkit._keys import KeyPath
from rlkit._tensordicts import read
from rlkit.envs import EnvSpecs
from rlkit.envs.adapters.infos import SUCCESS
from rlkit.envs.layout import METRICS

_DONE = ("next", "done")
_STATE = ("returns", "sums", "longest", "steps", "starts")


class EpisodeStats:
    """What one rank has seen.

    Attributes:
        returns: Those of the episodes that have ended since the last row of the logs.
        sums: By column, the sum and the count of an `info` metric since that row.
        longest: The steps of the longest episode that has ended.
        steps: How many steps each env has taken.
        starts: For each env, the step at which its episode began.
    """

    def __init__(self) -> None:
        self.returns: list[float] = []
        self.sums: dict[str, list[float]] = {}
        self.longest = self.steps = 0
        self.starts: list[int] = []
        self._return_keys: list[KeyPath] = []
        self._metric_keys: list[KeyPath] = []

    def watch(self, specs: EnvSpecs) -> None:
        """Find out where the batches of an env with these specs report returns and metrics."""
        reported = sorted(specs.reported)
        self._return_keys = [("next", *key) for key in reported if key[-1] == "episode_reward"]
        self._metric_keys = [("next", *key) for key in reported if key[:-1] == METRICS]

    def add(self, batch: TensorDictBase) -> None:
        """Take in a batch. An off-policy run calls this for every frame."""
        done = read(batch, _DONE).numpy(force=True)
        if 1 in done.tobytes():  # For a few flags, `done.any()` takes many times as long.
            self._add_ends(batch, done[..., 0])
        self.steps += done.shape[-2]
        for key in self._metric_keys:
            self._add_metric(key[-1], read(batch, key), done[..., 0])

    def _add_ends(self, batch: TensorDictBase, done: np.ndarray) -> None:
        if self._return_keys:
            totals = [read(batch, key).numpy(force=True)[done] for key in self._return_keys]
            # A group's return is the mean of its agents', and an env's is the sum of its groups'.
            groups = [total.reshape(len(total), -1).mean(1) for total in totals]
            self.returns += np.sum(groups, axis=0).tolist()
        done = done.reshape(-1, done.shape[-1])
        self.starts += [0] * (len(done) - len(self.starts))
        for env, step in np.argwhere(done).tolist():
            end = self.steps + step + 1
            self.longest = max(self.longest, end - self.starts[env])
            self.starts[env] = end

    def _add_metric(self, name: str, values: Tensor, done: np.ndarray) -> None:
        """`values` ends in a pair: the number, and whether that step's `info` had it."""
        pairs = values.numpy(force=True)
        last = pairs[done]
        if name == SUCCESS:  # Some envs mention it only when they succeed, so every end counts.
            self._add_to("train_success", last[:, 0].sum(), len(last))
            return
        self._add_to(f"info_{name}", *pairs.reshape(-1, 2).sum(0))
        if len(last):
            self._add_to(f"info_{name}_last", *last.sum(0))

    def _add_to(self, column: str, total: float, count: float) -> None:
        sums = self.sums.setdefault(column, [0.0, 0.0])
        sums[0] += float(total)
        sums[1] += float(count)

    def take(self) -> tuple[list[float], dict[str, list[float]]]:
        """The returns and the sums since the last call."""
        taken = self.returns, self.sums
        self.returns, self.sums = [], {}
        return taken

    def state_dict(self) -> dict[str, Any]:
        """All of it, as JSON values."""
        return {name: copy.deepcopy(getattr(self, name)) for name in _STATE}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The inverse of `state_dict`. Release 0.1 kept only the returns."""
        for name in state.keys() & _STATE:
            setattr(self, name, state[name])
