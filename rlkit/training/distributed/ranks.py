"""The ranks of a `torch.distributed` job. Without one, there is a single rank."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torch import distributed as dist

from rlkit._tensordicts import own_key

_POOLED = 32  # Minibatches whose statistics travel in one message.


def _joined() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    """The number of this process in its job, from 0. Outside a job it is 0."""
    return dist.get_rank() if _joined() else 0


def world_size() -> int:
    """How many processes the job has. Outside a job it is 1."""
    return dist.get_world_size() if _joined() else 1


def launched_ranks() -> int:
    """How many processes the job has, or will have once they `join`."""
    started = "RANK" in os.environ and not _joined()
    return int(os.environ.get("WORLD_SIZE", 1)) if started else world_size()


@contextmanager
def join(device: str) -> Iterator[None]:
    """Be in the job that `torchrun` started. A process group that exists already is used as is."""
    if _joined() or launched_ranks() == 1:
        yield
        return
    backend, where = "gloo", torch.device(device)
    if where.type == "cuda":
        local, count = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
        if where.index is not None or local >= count:
            raise ValueError(
                f"Each rank needs a GPU of its own, but local rank {local} got device={device!r} "
                f"on a machine with {count}. Pass --device cuda, and start a rank for each GPU."
            )
        torch.cuda.set_device(local)
        backend = "cpu:gloo,cuda:nccl"
    dist.init_process_group(backend)
    try:
        yield
    finally:
        dist.destroy_process_group()


def communicate(collective: Callable[..., object], *arguments: Any) -> None:
    """Call a collective of `torch.distributed`, and explain its failure."""
    try:
        collective(*arguments)
    except (RuntimeError, BrokenPipeError, TimeoutError) as error:
        raise RuntimeError(
            f"Rank {rank()} lost contact with another rank, which has probably died. Start the "
            f"job again, and resume from its checkpoint. The cause: {str(error).splitlines()[0]}"
        ) from error


def all_gather(value: Tensor) -> list[Tensor]:
    """Every rank's `value`, in the order of the ranks. Outside a job, that is `[value]`.

    All ranks must call it, with tensors of one shape and dtype.
    """
    if world_size() == 1:
        return [value]
    values = [torch.empty_like(value) for _ in range(world_size())]
    communicate(dist.all_gather, values, value)
    return values


def gather_json(value: Any) -> list[Any]:
    """Every rank's JSON `value`, in the order of the ranks."""
    if world_size() == 1:
        return [value]
    text = json.dumps(value).encode()
    longest = int(max(all_gather(torch.tensor([len(text)]))))
    padded = torch.frombuffer(bytearray(text.ljust(longest)), dtype=torch.uint8)
    return [json.loads(each.numpy().tobytes()) for each in all_gather(padded)]


def on_every_rank(work: Callable[[], Any]) -> Any:
    """Do `work` on every rank. All get the JSON result of rank 0, or all raise."""
    if world_size() == 1:
        return work()
    try:
        result = work()
    except Exception as error:
        gather_json({"error": str(error), "is_os_error": isinstance(error, OSError)})
        raise
    outcomes = gather_json({"result": result})
    for index, outcome in enumerate(outcomes):
        if "error" in outcome:
            kind = OSError if outcome["is_os_error"] else RuntimeError
            raise kind(f"Rank {index} failed: {outcome['error']}")
    return outcomes[0]["result"]


def on_first_rank(work: Callable[[], Any]) -> Any:
    """Do `work` on rank 0 while the others wait. All get its JSON result, or all raise."""
    return on_every_rank(work if rank() == 0 else lambda: None)


def pool_advantages(loss: Any, minibatches: Iterable[TensorDict]) -> Iterator[TensorDict]:
    """The minibatches, for a single-agent `loss` that may standardise advantages.

    With several ranks, each would do that by its own part of an update's batch. So while this
    iterates, it stands in for the loss's `normalize_advantage`, with the statistics of all parts.
    """
    remaining = iter(minibatches)
    if world_size() == 1 or not loss.normalize_advantage:
        yield from remaining
        return
    loss.normalize_advantage = False
    try:
        while chunk := list(islice(remaining, _POOLED)):
            key = own_key(chunk[0], loss.key("advantage"))
            advantages = [minibatch.get(key) for minibatch in chunk]
            for minibatch, scaled in zip(chunk, _standardise(advantages), strict=True):
                yield minibatch.set(key, scaled)
    finally:
        loss.normalize_advantage = True


def _standardise(parts: list[Tensor]) -> list[Tensor]:
    """Each part, by the mean and the deviation that it has together with the other ranks'."""
    sizes = torch.tensor([part.numel() for part in parts])
    flat = torch.cat([part.reshape(-1) for part in parts])
    values, owner = flat.cpu().double(), torch.repeat_interleave(sizes)
    powers = torch.stack([torch.ones_like(values), values, values.square()])
    sums = powers.new_zeros(3, len(parts)).index_add_(1, owner, powers)
    count, total, squares = torch.stack(all_gather(sums)).sum(0)
    std = ((squares - total.square() / count) / (count - 1)).clamp_min(0).sqrt().clamp_min(1e-8)
    scaled = ((values - (total / count)[owner]) / std[owner]).to(flat).split(sizes.tolist())
    return [new.view_as(old) for new, old in zip(scaled, parts, strict=True)]
