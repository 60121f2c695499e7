"""Compile loops with numba. Importing this module imports it."""

from collections.abc import Callable
from typing import Any

from numba import njit


def kernel(function: Callable[..., Any], **options: Any) -> Any:
    """`function` as machine code, which is kept on disk if some cache folder can be written."""
    try:
        return njit(function, cache=True, nogil=True, **options)
    except RuntimeError:
        return njit(function, nogil=True, **options)
