"""The ranks of a `torch.distributed` job. Without one, there is a single rank."""

import json
import os
import re
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from rlkit.training.distributed.network import routed_interface

_TIMEOUT, _DEFAULT_SECONDS = "RLKIT_RANK_TIMEOUT", 600
_BEAT_SECONDS = 1.0
_SHORT = 1024  # JSON up to this length travels together with its length, in one exchange.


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


def timeout() -> float:
    """The seconds for which a rank waits for another that is silent."""
    text = os.environ.get(_TIMEOUT) or _DEFAULT_SECONDS
    with suppress(ValueError):
        if 2 * _BEAT_SECONDS <= (seconds := float(text)) <= 1e6:
            return seconds
    raise ValueError(f"{_TIMEOUT} must be from 2 to 1000000 seconds, but is {text!r}.")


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
    _connect(backend)
    try:
        yield
    finally:
        dist.destroy_process_group()


def _connect(backend: str) -> None:
    limit = timedelta(seconds=timeout())
    outcome: Future[None] = Future()

    def connect() -> None:
        try:
            store, own, size = next(dist.rendezvous("env://", timeout=limit))
            # The store outlives a restart and a run, and has the addresses of the earlier groups.
            fresh = dist.PrefixStore(f"rlkit/{store.add('rlkit/groups', 0)}", store)
            dist.init_process_group(backend, store=fresh, rank=own, world_size=size, timeout=limit)
            if own == 0:
                store.add("rlkit/groups", 1)
            dist.all_reduce(torch.zeros(1))  # No rank gets to its next group before that count.
            outcome.set_result(None)
        except Exception as error:
            outcome.set_exception(error)

    try:
        with routed_interface():
            # If the link is cut meanwhile, torch's store and gloo overrun their timeout by minutes.
            threading.Thread(target=connect, daemon=True).start()
            outcome.result(timeout() + _BEAT_SECONDS)
    except (RuntimeError, TimeoutError) as error:
        raise RuntimeError(
            f"Rank {os.environ['RANK']} could not join the other ranks: {_gist(error)}. Each must "
            f"start within {timeout():g} s ({_TIMEOUT}), and reach the others on any port, by the "
            "interface that leads to --master-addr or by GLOO_SOCKET_IFNAME."
        ) from error


def _gist(error: Exception) -> str:
    """Its first sentence, without the place in gloo's source."""
    text = re.sub(r"\[\S+\.(cc|h):\d+\] ", "", str(error) or "There was no answer")
    return re.split(r"\.?\n|\. |\.$", text)[0]


def communicate(collective: Callable[..., object], *arguments: Any) -> None:
    """Call a collective of `torch.distributed`, and explain its failure."""
    try:
        collective(*arguments)
    except (RuntimeError, BrokenPipeError, TimeoutError) as error:
        why = "which has ended. If it failed, its own output says why"
        if "timed out" in str(error).lower() or "timeout" in str(error).lower():
            why = (
                "which has been silent for too long: its machine or the link is down, or it is "
                f"stuck. If it is only slow, raise {_TIMEOUT} from {timeout():g} s"
            )
        raise RuntimeError(
            f"Rank {rank()} lost contact with another rank, {why}. Start the job again, and resume "
            f"from its checkpoint. The cause: {_gist(error)}."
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
    heads = _gather_bytes(b"%16d" % len(text) + text[:_SHORT], 16 + _SHORT)
    if (longest := max(int(head[:16]) for head in heads)) <= _SHORT:
        return [json.loads(head[16:]) for head in heads]
    return list(map(json.loads, _gather_bytes(text, longest)))


def _gather_bytes(text: bytes, size: int) -> list[bytes]:
    padded = torch.frombuffer(bytearray(text.ljust(size)), dtype=torch.uint8)
    return [each.numpy().tobytes() for each in all_gather(padded)]


def on_every_rank(work: Callable[[], Any]) -> Any:
    """Do `work` on every rank. All get the JSON result of rank 0, or all raise.

    The work may outlast the timeout, and must not communicate.
    """
    if world_size() == 1:
        return work()
    failure = None
    with _saying_busy():
        try:
            own = {"result": work()}
        except Exception as error:
            failure, own = error, {"error": str(error), "is_os_error": isinstance(error, OSError)}
    while None in (outcomes := gather_json(own)):
        pass
    if failure:
        raise failure
    for index, outcome in enumerate(outcomes):
        if "error" in outcome:
            kind = OSError if outcome["is_os_error"] else RuntimeError
            raise kind(f"Rank {index} failed: {outcome['error']}")
    return outcomes[0]["result"]


@contextmanager
def _saying_busy() -> Iterator[None]:
    """Meanwhile, answer the ranks that wait with None, so that busy is told apart from silent."""
    finished = threading.Event()

    def beat() -> None:
        while not finished.wait(_BEAT_SECONDS):
            gather_json(None)

    with ThreadPoolExecutor(1) as thread:
        beating = thread.submit(beat)
        try:
            yield
        finally:
            finished.set()
    beating.result()


def on_first_rank(work: Callable[[], Any]) -> Any:
    """Do `work` on rank 0 while the others wait. All get its JSON result, or all raise."""
    return on_every_rank(work if rank() == 0 else lambda: None)
