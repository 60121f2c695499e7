"""Capture compiled code as a CUDA graph, and replay it on tensors that come and go."""

from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from rlkit.graphs.backends import Code
from rlkit.graphs.failure import Untraceable
from rlkit.graphs.tracer import Trace

Capturer = Callable[[Code, Sequence[Tensor]], tuple[Callable[[], None], Sequence[Tensor]]]
"""Records `code(arguments)`, which it may run meanwhile. Returns a function that repeats the
work on the same memory, and the tensors in which that leaves the results."""


def _capture_cuda(
    code: Code, arguments: Sequence[Tensor]
) -> tuple[Callable[[], None], Sequence[Tensor]]:  # pragma: no cover
    with torch.cuda.device(arguments[0].device):
        # Autotuning and cuBLAS set themselves up on the first runs, which must precede capture.
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(2):
                code(list(arguments))
        torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            results = code(list(arguments))
    return graph.replay, results


CAPTURERS: dict[str, Capturer] = {"cuda": _capture_cuda}


def capturer_for(trace: Trace) -> Capturer | None:
    """What captures work on the device of a trace, if anything does."""
    kinds = {example.device.type for example in trace.examples}
    return next((capturer for kind, capturer in CAPTURERS.items() if kind in kinds), None)


class Replay:
    """Stands in for `code`, and runs it as a captured graph, which reads and writes fixed memory.

    Weights and other lasting state are captured where they lie. Inputs, noise and rebound state
    are copied into buffers that this object owns, and results are copied out of the graph's.
    """

    def __init__(
        self,
        code: Code,
        trace: Trace,
        transient: Collection[int],
        capturer: Capturer,
        on_failure: Callable[[Exception], None],
    ) -> None:
        self._code, self._capturer, self._on_failure = code, capturer, on_failure
        self._written = trace.written_arguments()
        self._in_place = [i for i, place in enumerate(trace.arguments) if place not in transient]
        self._moved: set[int] = set()
        self._addresses: dict[int, int] = {}
        self._replay: Callable[[], None] | None = None
        self._failed = False

    def __call__(self, arguments: Sequence[Tensor]) -> Sequence[Tensor]:
        if self._failed:
            return self._code(arguments)
        moved = {i for i, address in self._addresses.items() if arguments[i].data_ptr() != address}
        if moved or self._replay is None:
            # One move, as by `load_state_dict`, is worth a new capture. After two, copy instead.
            self._in_place = [i for i in self._in_place if i not in moved or i not in self._moved]
            self._moved |= moved
            try:
                self._replay = self._capture(arguments)
            except RuntimeError as error:
                self._failed = True
                self._on_failure(error)
                return self._code(arguments)
        if self._owned:
            torch._foreach_copy_(self._buffers, [arguments[i] for i in self._owned])
        self._replay()
        for i in self._returned:
            arguments[i].copy_(self._fixed[i])
        return [result.clone() for result in self._results]

    def _capture(self, arguments: Sequence[Tensor]) -> Callable[[], None]:
        if len({argument.device for argument in arguments}) > 1:
            raise Untraceable("it writes to tensors on the CPU too, or uses several GPUs")
        self._addresses = {i: arguments[i].data_ptr() for i in self._in_place}
        self._owned = [i for i in range(len(arguments)) if i not in self._addresses]
        self._returned = [i for i in self._written if i not in self._addresses]
        # The aliases keep the captured memory from being freed, whatever its owners do.
        self._fixed = [
            argument.detach() if i in self._addresses else argument.detach().clone()
            for i, argument in enumerate(arguments)
        ]
        self._buffers = [self._fixed[i] for i in self._owned]
        before = [(self._fixed[i], self._fixed[i].clone()) for i in self._written]
        try:
            replay, self._results = self._capturer(self._code, self._fixed)
        finally:
            for tensor, value in before:
                tensor.copy_(value)
        return replay
