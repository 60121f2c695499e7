"""Whether code is being traced into a graph, and so must not read a tensor's value."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

import torch

_TRACING = ContextVar("rlkit_tracing", default=False)
_REHEARSING = ContextVar("rlkit_rehearsing", default=False)


def is_tracing() -> bool:
    """True under `torch.compile`, `torch.export` and the tracer of `rlkit.graphs`."""
    return torch.compiler.is_compiling() or _TRACING.get()


def is_rehearsing() -> bool:
    """True while a graph is being made, in the eager calls that it is checked against too."""
    return _REHEARSING.get()


def tracing() -> AbstractContextManager[None]:
    """Make `is_tracing` true in this thread."""
    return _raised(_TRACING)


def rehearsing() -> AbstractContextManager[None]:
    """Make `is_rehearsing` true in this thread."""
    return _raised(_REHEARSING)


@contextmanager
def _raised(flag: ContextVar[bool]) -> Iterator[None]:
    token = flag.set(True)
    try:
        yield
    finally:
        flag.reset(token)
