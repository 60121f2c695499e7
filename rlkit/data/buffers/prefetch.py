"""Samples that are read ahead on a thread."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase
from torch import Tensor

from rlkit._tensordicts import entries
from rlkit.data.buffers.samplers import Draw

Sample = tuple[Any, dict[str, Tensor]]
"""The data, and what the buffer adds to it by name."""


class Prefetcher:
    """A queue of samples in the making.

    Rows are chosen on the caller's thread and writes wait for `settle`, so what a seeded buffer
    returns never depends on timing.
    """

    def __init__(self, depth: int) -> None:
        self._depth = depth
        self._pool = ThreadPoolExecutor(1, thread_name_prefix="rlkit-prefetch")
        self._queue: deque[tuple[Future[Sample], bool]] = deque()

    def next(
        self, draw: Callable[[], Draw], read: Callable[[Draw], Sample]
    ) -> tuple[Future[Sample], bool]:
        """The oldest sample and whether it ends an epoch, with more ordered behind it."""
        # Nothing is read beyond an epoch, or the next would miss the rows written in between.
        while len(self._queue) <= self._depth and not (self._queue and self._queue[-1][1]):
            try:
                drawn = draw()
            except ValueError:
                if self._queue:
                    break
                raise
            self._queue.append((self._pool.submit(read, drawn), drawn.last))
        self._queue[0][0].exception()  # Waits, so that `settle` need not know of it any more.
        return self._queue.popleft()

    def settle(self) -> None:
        """Wait until the thread has stopped reading."""
        if self._queue:
            self._queue[-1][0].exception()

    def close(self) -> None:
        """Drop the queue and end the thread."""
        self._pool.shutdown(cancel_futures=True)
        self._queue.clear()

    def state(self) -> list[Any]:
        """The queued samples themselves, since their rows may have been overwritten."""
        done = [(*future.result(), last) for future, last in self._queue if not future.exception()]
        return [[_pack(data), extras, last] for data, extras, last in done]

    def load(self, state: list[Any], device: torch.device | None) -> None:
        """The inverse of `state`."""
        self._queue.clear()
        for data, extras, last in state:
            future: Future[Sample] = Future()
            extras = {name: _unpack(extra, device) for name, extra in extras.items()}
            future.set_result((_unpack(data, device), extras))
            self._queue.append((future, last))


def _pack(data: Any) -> Any:
    if isinstance(data, LazyStackedTensorDict):
        return {"stack": _pack(data.tensordicts), "dim": data.stack_dim}
    if isinstance(data, TensorDictBase):
        content = {name: _pack(value) for name, value in entries(data).items()}
        return {"entries": content, "shape": list(data.shape), "names": list(data.names)}
    if isinstance(data, list):
        return [_pack(item) for item in data]
    if type(data) is tuple:
        return {"tuple": _pack(list(data))}
    if type(data) is dict:
        return {"dict": {name: _pack(value) for name, value in data.items()}}
    if not isinstance(data, Tensor):
        raise TypeError(
            f"Saving needs TensorDicts or tensors, but a prefetched sample holds a "
            f"{type(data).__name__}. Convert samples outside the buffer's transform."
        )
    return data


def _unpack(packed: Any, device: torch.device | None) -> Any:
    if isinstance(packed, Tensor):
        return packed.to(device or packed.device, copy=True)
    if isinstance(packed, list):
        return [_unpack(item, device) for item in packed]
    if "tuple" in packed:
        return tuple(_unpack(packed["tuple"], device))
    if "dict" in packed:
        return {name: _unpack(value, device) for name, value in packed["dict"].items()}
    if "stack" in packed:
        return LazyStackedTensorDict(*_unpack(packed["stack"], device), stack_dim=packed["dim"])
    content = {name: _unpack(value, device) for name, value in packed["entries"].items()}
    names = packed["names"] if any(packed["names"]) else None
    return TensorDict(content, packed["shape"], device=device, names=names)
