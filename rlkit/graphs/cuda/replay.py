"""Replay a captured graph, which reads and writes fixed memory, on tensors that come and go."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rlkit._torch import copy_each
from rlkit.graphs.cuda.capture import CAPTURERS, Work
from rlkit.graphs.failure import Untraceable
from rlkit.graphs.tracer import Code, Trace


class Capturing(NamedTuple):
    """Where the work of a trace is captured, what it draws from, and whom to tell of a failure."""

    device: torch.device
    generators: list[torch.Generator]
    on_failure: Callable[[Exception], None]

    @classmethod
    def of(cls, trace: Trace, on_failure: Callable[[Exception], None]) -> "Capturing | None":
        """None for a trace that has no work on a device that captures."""
        devices = {example.device for example in trace.examples}
        if trace.is_idle or not any(device.type in CAPTURERS for device in devices):
            return None
        if len(devices) > 1:
            raise Untraceable("it writes to tensors on the CPU too, or uses several GPUs")
        (device,) = devices
        return cls(
            device, [g for g in trace.generators if g.device.type == device.type], on_failure
        )


class Replay:
    """Stands in for `code`, and runs it as a captured graph.

    The arguments at `lasting`, such as weights, are captured where they lie. The others are copied
    into buffers that this object owns, and back if they are among those at `written`. Results are
    copied out of the graph's memory.
    """

    def __init__(
        self, code: Code, lasting: Collection[int], written: Collection[int], capturing: Capturing
    ) -> None:
        self._code, self._written, self.capturing = code, written, capturing
        self._in_place = sorted(lasting)
        self._addresses: list[int] = []
        self._moved: set[int] = set()
        self._replay: Work | None = None
        self._results: list[list[int]] = []  # Their numbers, by dtype.
        self._failed = False

    def __call__(self, arguments: Sequence[Tensor]) -> Sequence[Tensor]:
        if not self._failed and (self._replay is None or self._find(arguments) != self._addresses):
            try:
                self._capture(arguments)
            except RuntimeError as error:
                self._failed = True
                self.capturing.on_failure(error)
        if self._replay is None:
            return self._code(arguments)
        _copy(self._fixed, arguments, self._owned)
        results = self._replay()
        _copy(arguments, self._fixed, self._returned)
        copies = list(map(torch.empty_like, results))
        self._results = self._results or _by_dtype(results, range(len(results)))
        _copy(copies, results, self._results)
        return copies

    def _find(self, arguments: Sequence[Tensor]) -> list[int]:
        return list(map(Tensor.data_ptr, map(arguments.__getitem__, self._in_place)))

    def _capture(self, arguments: Sequence[Tensor]) -> None:
        self._replay = None
        places = zip(self._in_place, self._find(arguments), self._addresses, strict=False)
        moved = {i for i, now, before in places if now != before}
        # One move, as by `load_state_dict`, is worth a new capture. After two, copy instead.
        in_place = {*self._in_place} - (moved & self._moved)
        self._in_place, self._moved = sorted(in_place), self._moved | moved
        self._addresses = self._find(arguments)
        owned = [i for i in range(len(arguments)) if i not in in_place]
        self._owned = _by_dtype(arguments, owned)
        self._returned = _by_dtype(arguments, [i for i in owned if i in self._written])
        self._results = []
        # The aliases keep the captured memory from being freed, whatever its owners do.
        self._fixed = fixed = [
            argument.detach() if i in in_place else argument.detach().clone()
            for i, argument in enumerate(arguments)
        ]
        code, (device, generators, _) = self._code, self.capturing
        self._replay = CAPTURERS[device.type](lambda: code(fixed), device, generators)


def _by_dtype(tensors: Sequence[Tensor], chosen: Collection[int]) -> list[list[int]]:
    groups = defaultdict(list)
    for i in chosen:
        groups[tensors[i].dtype].append(i)
    return list(groups.values())


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor], groups: list[list[int]]) -> None:
    """Tensors of one dtype take one launch together. Mixed ones would take one each."""
    for group in groups:
        copy_each([targets[i] for i in group], [sources[i] for i in group])
