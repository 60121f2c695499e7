"""Whether each row of a batch is followed by its own next step.

Flags do not tell: where the batches of two envs or collectors were joined, no episode ends and none
begins, and the episodes' numbers may be equal. But within an episode, a step's observation is
exactly what the step before left under "next".
"""

from collections.abc import Collection

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlkit._keys import KeyPath
from rlkit._tensordicts import Leaves, flatten
from rlkit._tracing import is_tracing

_NOT_OBSERVED = ("action", "reward", "cost", "done", "terminated", "truncated", "is_init", "active")
_PROBES = 16


class StepOrder:
    """Compares each row of `batch` with the next one along `time_dim`.

    Args:
        inputs: The keys to compare if no entry is called "observation". If "next" has none of them
            either, all that it shares with the root is compared. None compares episodes' numbers
            alone.
        computed: Keys that are never compared, since a network wrote them.

    Attributes:
        starts: `[*batch]`, true where "is_init" is. None if the batch lacks it.
        jumps: `[*batch]`, true for a row that does not continue the one before. None if nothing
            in the batch could show that.
    """

    def __init__(
        self,
        batch: TensorDictBase,
        time_dim: int,
        inputs: Collection[KeyPath] | None,
        computed: Collection[KeyPath],
    ) -> None:
        self._shape, self._time = batch.batch_size, time_dim
        self._leaves = leaves = flatten(batch)
        self.starts = self._flags(("is_init",))
        self.jumps: Tensor | None = None
        if self._shape[time_dim] < 2 or not self._shape.numel():
            return
        ids = leaves.get(("collector", "traj_ids"))
        jumps = None if ids is None else self._differ(ids, ids)
        # A flat batch with no name for time may be a random sample of any size.
        may_be_sample = batch.ndim == 1 and "time" not in batch.names
        may_be_sample = may_be_sample and (ids is not None or self.starts is not None)
        for key in [] if inputs is None else _observed(leaves, inputs, computed):
            now, after = leaves[key], leaves["next", *key]
            differ = self._differ(now, after)
            if not may_be_sample:
                differ = differ & self._recurs(now, after)
            jumps = differ if jumps is None else jumps | differ
        if jumps is not None:
            self.jumps = torch.cat(
                [torch.zeros_like(jumps.narrow(time_dim, 0, 1)), jumps], time_dim
            )

    def checked_jumps(self, who: str, ended: Tensor | None = None) -> Tensor | None:
        """`jumps`, unless there are so many that the rows cannot be runs of steps.

        `ended[*batch]` marks the rows that nothing need follow, by default by the root's "done".
        """
        if self.jumps is None:
            return None
        ended = self._flags(("next", "done")) if ended is None else ended
        expected = torch.ones_like(self._later(self.jumps))
        if ended is not None:
            expected = expected & ~self._earlier(ended)
        if self.starts is not None:
            expected = expected & ~self._later(self.starts)
        if ("next", "mask") not in self._leaves and (real := self._flags(("mask",))) is not None:
            expected = expected & self._later(real)
        # Runs of two steps, laid end to end, break every second link. A lone break is a seam.
        broken, links = (self._later(self.jumps) & expected).sum(), expected.sum()
        unordered = (3 * broken > 2 * links) & (broken > 1)
        if is_tracing() or unordered.is_meta:
            # Compiled code cannot branch on a value, but it does refuse an index out of range.
            return self.jumps.unsqueeze(0).index_select(0, unordered.long().reshape(1))[0]
        if unordered:
            raise ValueError(
                f"{who} needs consecutive steps along dimension {self._time} of the batch "
                f"{tuple(self._shape)}, but {int(broken)} of {int(links)} steps there are not "
                "followed by their next step. Shuffle after the estimator, or in runs with "
                'minibatches(seq_len=); if time is another dimension, name it "time".'
            )
        return self.jumps

    def _flags(self, key: KeyPath) -> Tensor | None:
        flags = self._leaves.get(key)
        fits = isinstance(flags, Tensor) and flags.numel() == self._shape.numel()
        return flags.reshape(self._shape).bool() if flags is not None and fits else None

    def _earlier(self, x: Tensor) -> Tensor:
        return x.narrow(self._time, 0, self._shape[self._time] - 1)

    def _later(self, x: Tensor) -> Tensor:
        return x.narrow(self._time, 1, self._shape[self._time] - 1)

    def _differ(self, now: Tensor, after: Tensor) -> Tensor:
        differ, rank = self._later(now) != self._earlier(after), len(self._shape)
        return differ.flatten(rank).any(-1) if differ.ndim > rank else differ

    def _recurs(self, now: Tensor, after: Tensor) -> Tensor:
        """Whether any of a few next observations begins like some row's observation.

        If none does, the two were made up or augmented apart, and say nothing about the order.
        """
        rows = self._shape.numel()
        now, after = now.reshape(rows, -1)[:, 0], after.reshape(rows, -1)[:, 0]
        stride = max(1, rows // _PROBES)
        # The second set of probes is for a stride that meets only the last steps of runs.
        probes = torch.cat([after[::stride], after[1::stride]])
        return (now == probes.unsqueeze(-1)).any()


def _observed(
    leaves: Leaves, inputs: Collection[KeyPath], computed: Collection[KeyPath]
) -> list[KeyPath]:
    """The keys of observations that both the root and "next" hold."""
    shared = [
        key
        for key, now in leaves.items()
        if key[-1] not in _NOT_OBSERVED
        and key not in computed
        and _comparable(now, leaves.get(("next", *key)))
    ]
    named = [key for key in shared if key[-1] == "observation"]
    return named or [key for key in shared if key in inputs] or shared


def _comparable(now: object, after: object) -> bool:
    if not (isinstance(now, Tensor) and isinstance(after, Tensor)):
        return False
    return (now.shape, now.dtype) == (after.shape, after.dtype) and now.numel() > 0
