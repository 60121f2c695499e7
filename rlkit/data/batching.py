"""Batches from data that needs no buffer: shuffled passes over it, or random rows."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from rlkit._devices import send
from rlkit._numbers import whole
from rlkit._tensordicts import Frame, Leaves, build, frame_of, groups_of, rebuild
from rlkit.data.buffers.storages import Block
from rlkit.data.columns import tensors, time_last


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
    stacks = minibatch_stacks(batch, size, epochs, False, shuffle, drop_last, seq_len, generator)
    return (minibatch for stack in stacks for minibatch in stack.unstacked())


class Stack(NamedTuple):
    """Batches of one shape, whose tensors lie one after another along a first dimension.

    It is what a learner's native loop runs over, and costs less to make than a TensorDict.

    Attributes:
        leaves: The tensors by their keys, which are tuples.
        frame: The batch size, groups, device and dimension names of each batch.
    """

    leaves: Leaves
    frame: Frame

    @property
    def length(self) -> int:
        """The number of batches."""
        return next(iter(self.leaves.values())).shape[0]

    def at(self, place: int) -> TensorDict:
        """One batch, as a view."""
        return rebuild({path: leaf[place] for path, leaf in self.leaves.items()}, self.frame)

    def unstacked(self) -> Iterator[TensorDict]:
        """All the batches, as views."""
        # One split for each leaf costs less than indexing it for each batch.
        for parts in zip(*(leaf.unbind() for leaf in self.leaves.values()), strict=True):
            yield rebuild(dict(zip(self.leaves, parts, strict=True)), self.frame)


def stack_bytes(device: torch.device | None) -> int:
    """How large a stack may be: on a CPU, what stays in the caches."""
    return 1 << 22 if device is None or device.type == "cpu" else 1 << 28


def minibatch_stacks(
    batch: TensorDictBase,
    size: int,
    epochs: int,
    ahead: bool,
    shuffle: bool = True,
    drop_last: bool = False,
    seq_len: int | None = None,
    generator: torch.Generator | None = None,
) -> Iterator[Stack]:
    """The `minibatches` of an epoch at a time, or if `ahead` of as many as fit into a stack."""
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
    for path, leaf in tensors(batch, "minibatches").items():
        leaves[path] = leaf.reshape(count, *tail, *leaf.shape[batch.ndim :])
    frame = frame_of(batch)._replace(names=names)
    full = count // per_minibatch * per_minibatch
    size_of_epoch = max(1, sum(leaf.nbytes for leaf in leaves.values()))
    devices = {leaf.device for leaf in leaves.values()}
    device = devices.pop() if len(devices) == 1 else torch.device("cpu")
    whole_epochs = ahead and (drop_last or full == count)
    together = max(1, stack_bytes(device) // size_of_epoch) if whole_epochs else 1

    def stack(order: Tensor) -> Stack:
        taken = {path: _take(leaf, order) for path, leaf in leaves.items()}
        return Stack(taken, frame._replace(batch_size=torch.Size((order.shape[1], *tail))))

    def drawn() -> Tensor:
        if not shuffle:
            return torch.arange(count, device=device)
        where = device if generator is None else generator.device
        return send(torch.randperm(count, generator=generator, device=where), device)

    def passes() -> Iterator[Stack]:
        for first in range(0, epochs, together):
            orders = torch.stack([drawn() for _ in range(min(together, epochs - first))])
            if full:
                yield stack(orders[:, :full].reshape(-1, per_minibatch))
            if full < count and not drop_last:
                yield stack(orders[:, full:])

    return passes()


def _take(leaf: Tensor, order: Tensor) -> Tensor:
    try:
        return torch.from_numpy(leaf.numpy().take(order.numpy(), 0))
    except (TypeError, RuntimeError):  # It is on a GPU, needs a gradient or has an odd dtype.
        return leaf[order].contiguous()


def random_batches(
    data: TensorDictBase, size: int, *, generator: torch.Generator | None = None
) -> Iterator[TensorDict]:
    """Yield `data[torch.randint(len(data), (size,))]` without end, but faster.

    Only the drawn rows are read, so `data` may be a mapped dataset that is larger than RAM.

    >>> data = TensorDict(reward=torch.zeros(1000, 1), batch_size=[1000])
    >>> next(random_batches(data, 256)).batch_size
    torch.Size([256])
    """
    if not isinstance(data, TensorDictBase):
        raise TypeError(f"random_batches needs a TensorDict, but got {type(data).__name__}.")
    if data.ndim != 1 or not len(data):
        raise ValueError(
            f"random_batches needs a flat batch with rows, but its size is {tuple(data.shape)}. "
            "Flatten a rollout with data.reshape(-1)."
        )
    # NumPy would copy a column that is not contiguous for each draw.
    blocks = {p: Block(leaf.contiguous()) for p, leaf in tensors(data, "random_batches").items()}
    rows, shape = len(data), torch.Size([whole("size", size)])
    groups, device = groups_of(data), data.device
    where = "cpu" if generator is None else generator.device

    def batches() -> Iterator[TensorDict]:
        while True:
            drawn = torch.randint(rows, shape, generator=generator, device=where).numpy(force=True)
            leaves = {path: block.take(drawn) for path, block in blocks.items()}
            yield build(leaves, shape, groups, device)

    return batches()
