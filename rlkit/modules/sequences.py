"""Whether each row of a batch is followed by its own next step.

Flags do not tell: where the batches of two envs or collectors were joined, no episode ends and none
begins, and the episodes' numbers may be equal. But within an episode, a step's observation is
exactly what the step before left under "next".
"""

from collections.abc import Collection
from functools import reduce
from operator import or_

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlkit._keys import KeyPath
from rlkit._tensordicts import Leaves, flatten
from rlkit._tracing import is_tracing

_NOT_OBSERVED = ("action", "reward", "cost", "done", "terminated", "truncated", "is_init", "active")
_PROBES = 16


def run_starts(
    batch: TensorDictBase,
    time: int,
    inputs: Collection[KeyPath] | None,
    computed: Collection[KeyPath],
    *,
    needed_by: str | None = None,
    ended: Tensor | None = None,
    augmented: bool = False,
) -> Tensor | None:
    """The rows `[*batch]` that do not continue the one before, or None if nothing shows any.

    Args:
        time: The dimension along which rows are compared.
        inputs: The keys to compare if no entry is called "observation". If "next" has none of them
            either, all that it shares with the root is compared. None compares episodes' numbers
            alone.
        computed: Keys that are never compared, since a network wrote them.
        needed_by: If given, rows that cannot be runs of steps raise an error with this name.
        ended: The rows `[*batch]` that nothing need follow, by default by the root's "done".
        augmented: Images may have been shifted or cropped apart from their next ones. They then
            count only if a third of them agree, since a first pixel recurs all the same.
    """
    shape, leaves = batch.batch_size, flatten(batch)
    starts, links = _flags(leaves, ("is_init",), shape), shape[time] - 1
    if links < 1 or not shape.numel():
        return starts
    pairs = [(leaves[key], leaves["next", *key]) for key in _observed(leaves, inputs, computed)]
    if (ids := leaves.get(("collector", "traj_ids"))) is not None:
        pairs.append((ids, ids))
    if not pairs:
        return starts
    differences = []
    for now, after in pairs:
        differ = now.narrow(time, 1, links) != after.narrow(time, 0, links)
        differences.append(differ.flatten(len(shape)).any(-1) if now.ndim > len(shape) else differ)
    jumps = reduce(or_, differences)
    readable = not (is_tracing() or jumps.is_meta)
    if readable and not (jumps if starts is None else jumps > starts.narrow(time, 1, links)).any():
        return starts  # As in any one collector's batch. The rest costs as much as the estimate.

    # A flat batch with no name for time may be a random sample of any size.
    may_be_sample = batch.ndim == 1 and "time" not in batch.names
    if not (may_be_sample and (ids is not None or starts is not None)):
        for place, (now, after) in enumerate(pairs):
            differ = differences[place]
            if augmented and now.ndim >= len(shape) + 3:
                differences[place] = differ & (3 * differ.sum() <= 2 * differ.numel())
            elif now is not ids:
                differences[place] = differ & _recurs(now, after, shape)
        jumps = reduce(or_, differences)
    if needed_by is not None:
        ended = _flags(leaves, ("next", "done"), shape) if ended is None else ended
        expected = torch.ones_like(jumps) if ended is None else ~ended.narrow(time, 0, links)
        if starts is not None:
            expected = expected & ~starts.narrow(time, 1, links)
        real = _flags(leaves, ("mask",), shape)
        if real is not None and ("next", "mask") not in leaves:
            expected = expected & real.narrow(time, 1, links)
        # Runs of two steps, laid end to end, break every second link. A lone break is a seam.
        broken, count = (jumps & expected).sum(), expected.sum()
        unordered = (3 * broken > 2 * count) & (broken > 1)
        if not readable:
            # Compiled code cannot branch on a value, but it does refuse an index out of range.
            jumps = jumps.unsqueeze(0).index_select(0, unordered.long().reshape(1))[0]
        elif unordered:
            raise ValueError(
                f"{needed_by} needs consecutive steps along dimension {time} of the batch "
                f"{tuple(shape)}, but {int(broken)} of {int(count)} steps there are not "
                "followed by their next step. Shuffle after the estimator, or in runs with "
                'minibatches(seq_len=); if time is another dimension, name it "time".'
            )
    jumps = torch.cat([torch.zeros_like(jumps.narrow(time, 0, 1)), jumps], time)
    return jumps if starts is None else jumps | starts


def _flags(leaves: Leaves, key: KeyPath, shape: torch.Size) -> Tensor | None:
    flags = leaves.get(key)
    if isinstance(flags, Tensor) and flags.numel() == shape.numel():
        return flags.reshape(shape).bool()
    return None


def _recurs(now: Tensor, after: Tensor, shape: torch.Size) -> Tensor:
    """Whether any of a few next observations begins like some row's observation.

    If none does, the two were made up or augmented apart, and say nothing about the order.
    """
    rows = shape.numel()
    now, after = now.reshape(rows, -1)[:, 0], after.reshape(rows, -1)[:, 0]
    stride = max(1, rows // _PROBES)
    # The second set of probes is for a stride that meets only the last steps of runs.
    probes = torch.cat([after[::stride], after[1::stride]])
    return (now == probes.unsqueeze(-1)).any()


def _observed(
    leaves: Leaves, inputs: Collection[KeyPath] | None, computed: Collection[KeyPath]
) -> list[KeyPath]:
    """The keys of observations that both the root and "next" hold."""
    if inputs is None:
        return []
    shared = [
        key
        for key, now in leaves.items()
        if key[-1] not in _NOT_OBSERVED
        and key not in computed
        and ("next", *key) in leaves
        and _comparable(now, leaves["next", *key])
    ]
    named = [key for key in shared if key[-1] == "observation"]
    return named or [key for key in shared if key in inputs] or shared


def _comparable(now: object, after: object) -> bool:
    if not (isinstance(now, Tensor) and isinstance(after, Tensor)):
        return False
    return (now.shape, now.dtype) == (after.shape, after.dtype) and now.numel() > 0
