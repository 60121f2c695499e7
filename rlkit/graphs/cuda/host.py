"""Bring what a GPU's trace reads from the host to the GPU: a CUDA graph cannot reach the host."""

from collections.abc import Sequence

import torch
from torch import Tensor, fx

_CPU = torch.device("cpu")


def relocate(
    graph: fx.Graph, examples: Sequence[Tensor], produced: Sequence[Tensor]
) -> list[Tensor]:
    """Make `graph` run on its one accelerator alone, and return the examples of its inputs then.

    It stays as it is if some of `produced`, its results and what it writes to, is on the host.
    """
    devices = {tensor.device for tensor in produced}
    if len(devices) != 1 or _CPU in devices:
        return list(examples)
    (device,) = devices
    for node in graph.nodes:
        if node.kwargs.get("device") == _CPU:
            node.update_kwarg("device", device)
    return [example.to(device) if example.device == _CPU else example for example in examples]


class Mirror:
    """A copy of a host tensor that is laid out as `like`, and keeps its address.

    It is written only when the values change, which the bounds of a spec, for one, never do.
    """

    def __init__(self, like: Tensor) -> None:
        self._copy = torch.empty_strided(
            like.shape, like.stride(), dtype=like.dtype, device=like.device
        )
        self._sent: Tensor | None = None

    def __call__(self, source: Tensor) -> Tensor:
        if self._sent is None or not source.equal(self._sent):
            self._sent = source.clone()  # Its owner may change `source` while the copy is queued.
            self._copy.copy_(self._sent, non_blocking=True)
        return self._copy
