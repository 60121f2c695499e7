"""Record work on a GPU as a CUDA graph, and leave the GPU usable if that fails."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

from rlkit._torch import drop_blas_workspaces

Work = Callable[[], Sequence[Tensor]]
Capturer = Callable[[Work, torch.device, Sequence[torch.Generator]], Work]
"""Records some work without doing it. It may draw from the device's generator and those listed.
What it returns does that work on the same memory, and gives the same tensors every time."""


def _capture_cuda(
    work: Work, device: torch.device, generators: Sequence[torch.Generator]
) -> Work:  # pragma: no cover
    """All kernels of `work` must have run before, as they have in the check of a program."""
    with torch.cuda.device(device), _on_a_stream_apart():
        try:
            graph, results = _record(work, generators)
        except BaseException:
            # Generators that a failed capture leaves in its mode refuse to draw, until one ends.
            with suppress(RuntimeError):
                _record(lambda: [torch.zeros((), device=device)], generators)
            raise

    def replay() -> Sequence[Tensor]:
        graph.replay()
        return results

    return replay


@contextmanager
def _on_a_stream_apart() -> Iterator[None]:  # pragma: no cover
    torch.cuda.current_blas_handle()  # A thread cannot make its handle during a capture.
    usual, apart, collecting = torch.cuda.current_stream(), torch.cuda.Stream(), gc.isenabled()
    apart.wait_stream(usual)
    gc.disable()  # To free another graph would invalidate the capture.
    # cuBLAS's scratch memory belongs to a stream, and may be freed with any graph of that stream.
    # Allocated during the capture and then disowned, it is this graph's alone.
    drop_blas_workspaces()
    try:
        with torch.cuda.stream(apart):
            yield
    finally:
        drop_blas_workspaces()
        if collecting:
            gc.enable()
        usual.wait_stream(apart)


def _record(
    work: Work, generators: Sequence[torch.Generator]
) -> tuple[torch.cuda.CUDAGraph, Sequence[Tensor]]:  # pragma: no cover
    graph = torch.cuda.CUDAGraph()
    with torch.inference_mode(False):  # A generator gets tensors that every replay writes to.
        for generator in generators:
            graph.register_generator_state(generator)
        graph.capture_begin(capture_error_mode="thread_local")
    try:
        results = work()
    except BaseException:
        with suppress(RuntimeError):  # The first error names the cause.
            graph.capture_end()
        raise
    graph.capture_end()
    return graph, results


CAPTURERS: dict[str, Capturer] = {"cuda": _capture_cuda}
"""By the type of device."""
