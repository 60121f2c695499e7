"""Shuffled passes over one batch, for on-policy updates."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from rlkit._keys import show
from rlkit._numbers import whole
from rlkit._tensordicts import build, groups_of
from rlkit.data._columns import all_leaves, time_last


def minibatches(
    batch: TensorDictBase,
    size: int,
    epochs: int = 1,
    *,
    shuffle: bool = True,
    drop_last: bool = False,
    seq_len: int | None = None,
    generator: torch.Generator | None = None,
) -> Iterator[TensorDict]:
    """Yield minibatches of `size` frames that cover each row of `batch` once per epoch.

    The root's batch dimensions are flattened, and nested groups keep their own. With `seq_len`,
    time (the dimension named "time", or else the last) is cut into runs of that many steps, and a
    minibatch is `[size // seq_len, seq_len]`. The last one of an epoch may be smaller, unless
    `drop_last`. Minibatches are contiguous and share no memory with `batch`.

    >>> batch = TensorDict(reward=torch.zeros(2, 6, 1), batch_size=[2, 6])
    >>> [len(minibatch) for minibatch in minibatches(batch, size=5)]
    [5, 5, 2]
    >>> [tuple(minibatch.shape) for minibatch in minibatches(batch, size=6, seq_len=3)]
    [(2, 3), (2, 3)]
    """
    if not isinstance(batch, TensorDictBase):
        raise TypeError(f"minibatches needs a TensorDict, but got {type(batch).__name__}.")
    frames = batch.batch_size.numel()
    if not batch.ndim or not frames:
        raise ValueError(
            f"minibatches needs rows, but the batch size is {tuple(batch.shape)}. "
            "Give the TensorDict a batch_size such as [envs, time]."
        )
    size, epochs = whole("size", size), whole("epochs", epochs)
    if drop_last and size > frames:
        raise ValueError(
            f"With drop_last, a batch of {frames} frames has no minibatch of {size}. Lower size."
        )
    steps = 1
    if seq_len is not None:
        steps, batch = whole("seq_len", seq_len), time_last(batch)[0]
    if size % steps or batch.shape[-1] % steps:
        raise ValueError(
            f"seq_len={steps} must divide both size={size}, which counts frames, and the "
            f"{batch.shape[-1]} time steps of the batch."
        )
    count, per_minibatch = frames // steps, size // steps
    tail, names = ((), None) if seq_len is None else ((steps,), (None, "time"))
    leaves = {}
    for path, leaf in all_leaves(batch).items():
        if not isinstance(leaf, Tensor):
            raise TypeError(
                f"{show(path)} is a {type(leaf).__name__}, but minibatches holds tensors only. "
                "Leave it out with batch.exclude(...)."
            )
        leaves[path] = leaf.reshape(count, *tail, *leaf.shape[batch.ndim :])
    groups, device = groups_of(batch), batch.device
    sizes = [per_minibatch] * (count // per_minibatch)
    if count % per_minibatch and not drop_last:
        sizes.append(count % per_minibatch)
    shapes = [torch.Size((rows, *tail)) for rows in sizes]

    def passes() -> Iterator[TensorDict]:
        for _ in range(epochs):
            if shuffle:
                where = None if generator is None else generator.device
                drawn = torch.randperm(count, generator=generator, device=where)
            else:
                drawn = torch.arange(count)
            order = drawn[: sum(sizes)].numpy(force=True)
            # One gather and one split per leaf and epoch leave no tensor work for each minibatch.
            columns = [gather(order) for gather in gathers]
            for shape, *parts in zip(shapes, *columns, strict=True):
                yield build(dict(zip(leaves, parts, strict=True)), shape, groups, device, names)

    gathers = [_gather(leaf, sizes) for leaf in leaves.values()]
    return passes()


def _gather(leaf: Tensor, sizes: list[int]) -> Callable[[Any], Sequence[Tensor]]:
    """A function from an order of rows to those rows of `leaf`, in parts of `sizes`."""
    try:
        array = leaf.numpy()
    except (TypeError, RuntimeError):  # It is on a GPU, needs a gradient or has an odd dtype.
        return lambda order: leaf[torch.from_numpy(order)].contiguous().split(sizes)
    cuts = [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]

    def gather(order: Any) -> list[Tensor]:
        rows = array.take(order, 0)
        return [torch.from_numpy(rows[cut]) for cut in cuts]

    return gather
