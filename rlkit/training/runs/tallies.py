"""What a run notes of its training episodes: returns, lengths and the numbers in `info`."""

import copy
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from rlkit._tensordicts import read
from rlkit.envs.adapters.infos import SUCCESS
from rlkit.envs.layout import METRICS, EnvSpecs


class Tallies:
    """What one rank has seen.

    Attributes:
        returns: Those of the episodes that have ended since the last row.
        sums: By column, the sum and the count of a metric since the last row.
        longest: The steps of the longest episode that has ended.
    """

    def __init__(self) -> None:
        self.returns: list[float] = []
        self.sums: dict[str, list[float]] = {}
        self.longest = self.steps = 0
        self.starts: list[int] = []  # For each env, the step at which its episode began.

    def note(self, batch: TensorDictBase, specs: EnvSpecs) -> None:
        """Take in a batch of an env with these specs."""
        done = read(batch, ("next", "done")).numpy(force=True)[..., 0]
        if ended := 1 in done.tobytes():
            paths = sorted(path for path in specs.reported if path[-1] == "episode_reward")
            totals = (read(batch, ("next", *path)).numpy(force=True)[done] for path in paths)
            means = [rows.reshape(len(rows), -1).mean(1) for rows in totals]
            self.returns += sum(means[1:], means[0]).tolist() if means else []
            self._note_lengths(done.reshape(-1, done.shape[-1]))
        self.steps += done.shape[-1]
        for path in specs.reported:
            if path[:-1] == METRICS:
                self._note_metric(path[-1], batch["next", *path], done, ended)

    def _note_lengths(self, done: Any) -> None:
        self.starts += [0] * (len(done) - len(self.starts))
        for env, step in np.argwhere(done).tolist():
            end = self.steps + step + 1
            self.longest, self.starts[env] = max(self.longest, end - self.starts[env]), end

    def _note_metric(self, name: str, values: Any, done: Any, ended: bool) -> None:
        columns = {f"info_{name}": values.reshape(-1, 2)}
        if ended:
            columns[f"info_{name}_last"] = values[done]
        if name == SUCCESS:  # Some envs mention it only when they succeed.
            last = values[done]
            columns = {"train_success": torch.stack([last[:, 0], torch.ones_like(last[:, 0])], -1)}
        for column, rows in columns.items():
            total, count = rows.sum(0).tolist()
            before = self.sums.get(column, [0.0, 0.0])
            self.sums[column] = [before[0] + total, before[1] + count]

    def take(self) -> dict[str, Any]:
        """The returns and the sums since the last call."""
        taken = {"returns": self.returns, "sums": self.sums}
        self.returns, self.sums = [], {}
        return taken

    def state_dict(self) -> dict[str, Any]:
        """All of it, as JSON values."""
        return copy.deepcopy(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The inverse of `state_dict`. Release 0.1 kept only the returns."""
        vars(self).update({name: state[name] for name in vars(self) if name in state})
