"""Whether code is being traced into a graph, and so must not read a tensor's value."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

_TRACING = ContextVar("rlkit_tracing", default=False)


def is_tracing() -> bool:
    """True under `torch.compile`, `torch.export` and the tracer of `rlkit.graphs`."""
    return torch.compiler.is_compiling() or _TRACING.get()


@contextmanager
def tracing() -> Iterator[None]:
    """Make `is_tracing` true in this thread."""
    token = _TRACING.set(True)
    try:
        yield
    finally:
        _TRACING.reset(token)
