"""Standardising the advantages of a minibatch together with the other ranks' parts of it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from rlkit._tensordicts import own_key
from rlkit.objectives import PolicyGradientLoss, Rows
from rlkit.training.distributed.ranks import all_gather, world_size

_POOLED = 32  # Minibatches whose statistics travel in one message.


def pool_advantages(loss: Any, minibatches: Iterable[TensorDict]) -> Iterator[TensorDict]:
    """The minibatches, for a `loss` that may standardise advantages.

    With several ranks, each would do that by its own part of an update's batch. So while this
    iterates, it stands in for the loss's `normalize_advantage`, with the statistics of all parts.
    It does not if the loss has an `advantage` of its own, or leaves rows out.
    """
    remaining = iter(minibatches)
    first = list(islice(remaining, 1))
    remaining = chain(first, remaining)
    if not (first and can_pool(loss, first[0])):
        yield from remaining
        return
    with without_normalizing(loss):
        while chunk := list(islice(remaining, _POOLED)):
            key = own_key(chunk[0], loss.key("advantage"))
            stacks = standardise([each.get(key)[None] for each in chunk], all_gather)
            for minibatch, stack in zip(chunk, stacks, strict=True):
                yield minibatch.set(key, stack[0])


def can_pool(loss: Any, batch: TensorDictBase) -> bool:
    """Whether all that the loss's `normalize_advantage` does is to standardise every row."""
    is_plain = getattr(type(loss), "advantage", None) in (None, PolicyGradientLoss.advantage)
    wanted = world_size() > 1 and loss.normalize_advantage and is_plain
    return wanted and Rows(loss, batch).valid is None


@contextmanager
def without_normalizing(loss: Any) -> Iterator[None]:
    """Turn off the loss's `normalize_advantage` meanwhile."""
    loss.normalize_advantage = False
    try:
        yield
    finally:
        loss.normalize_advantage = True


def standardise(stacks: list[Tensor], gather: Callable[[Tensor], list[Tensor]]) -> list[Tensor]:
    """Each minibatch of each `[minibatches, ...]` stack, by its moments over all ranks."""
    rows = [stack.reshape(len(stack), -1).cpu().double() for stack in stacks]
    own = torch.cat([torch.stack([torch.ones_like(x), x, x.square()]).sum(-1) for x in rows], 1)
    count, total, squares = torch.stack(gather(own)).sum(0).unsqueeze(-1)
    std = ((squares - total.square() / count) / (count - 1)).clamp_min(0).sqrt().clamp_min(1e-8)
    lengths = list(map(len, stacks))
    parts = zip(rows, (total / count).split(lengths), std.split(lengths), stacks, strict=True)
    return [((x - mean) / std).to(stack).view(stack.shape) for x, mean, std, stack in parts]
