"""Samples that are read ahead on a thread."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase
from torch import Tensor

from rlkit._tensordicts import entries
from rlkit.data.buffers.samplers import Draw, Sampler
from rlkit.data.columns import as_array

Sample = tuple[Any, dict[str, Tensor]]
"""The data, and what the buffer adds to it by name."""


class Order(NamedTuple):
    """A sample in the making."""

    sample: Future[Sample]
    draw: Draw
    written: int
    """How many rows had been written when it was drawn."""


class Prefetcher:
    """A queue of samples in the making.

    Rows are chosen on the caller's thread and writes `wait`, so what a seeded buffer returns
    never depends on timing.
    """

    def __init__(self, depth: int) -> None:
        self._depth = depth
        self._pool = ThreadPoolExecutor(1, thread_name_prefix="rlkit-prefetch")
        self._queue: deque[Order] = deque()

    def next(self, draw: Callable[[], Draw], read: Callable[[Draw], Sample], written: int) -> Order:
        """The oldest sample, once it is ready, with more ordered behind it."""
        queue = self._queue
        # Nothing is read beyond an epoch, or the next would miss the rows written in between.
        while len(queue) <= self._depth and not (queue and queue[-1].draw.ends_epoch):
            try:
                drawn = draw()
            except ValueError:
                if queue:
                    break
                raise
            queue.append(Order(self._pool.submit(read, drawn), drawn, written))
        queue[0].sample.exception()  # Waits, so that `wait` need not know of it any more.
        return queue.popleft()

    def wait(self) -> None:
        """Wait until the thread has stopped reading."""
        if self._queue:
            self._queue[-1].sample.exception()

    def discard(self, sampler: Sampler) -> None:
        """Drop the queue, whose rows are then due again in the sampler's epoch."""
        self.wait()
        if self._queue:
            sampler.rewind(self._queue[0].draw.slots)
        self._queue.clear()

    def close(self) -> None:
        """Drop the queue and end the thread."""
        self._pool.shutdown(cancel_futures=True)
        self._queue.clear()

    def state(self) -> list[Any]:
        """The queued samples themselves, since their rows may have been overwritten."""
        ready = [(*o.sample.result(), o) for o in self._queue if not o.sample.exception()]
        return [[_pack(data), extras, o.draw.ends_epoch, o.written] for data, extras, o in ready]

    def load(self, state: list[Any], device: torch.device | None, written: int) -> None:
        """The inverse of `state`. Samples that were saved without their time get `written`."""
        self._queue.clear()
        for data, extras, ends_epoch, *when in state:
            draw = Draw(as_array(extras["index"]).copy(), {}, ends_epoch)
            extras = {name: _unpack(extra, device) for name, extra in extras.items()}
            sample: Future[Sample] = Future()
            sample.set_result((_unpack(data, device), extras))
            self._queue.append(Order(sample, draw, when[0] if when else written))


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
