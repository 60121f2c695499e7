"""The reverse scan as a compiled CPU loop. Importing this module imports numba."""

from functools import partial

import numba
import numpy as np
from numpy import ndarray

from rlkit._numba import kernel


@numba.njit(inline="always")
def _select(condition: bool, yes: float, no: float) -> float:  # pragma: no cover
    """A choice made of bit masks. Episodes end at random, so a branch would be mispredicted."""
    mask = -np.int64(condition)
    bits = np.float64(yes).view(np.int64) & mask | np.float64(no).view(np.int64) & ~mask
    return np.int64(bits).view(np.float64)


@partial(kernel, fastmath={"contract"})
def scan(
    out: ndarray,
    gain: ndarray,
    bootstrap: ndarray,
    done: ndarray,
    terminated: ndarray,
    gamma: ndarray,
    trace: ndarray,
    keep: float,
    shape: tuple[int, int, int],
) -> None:  # pragma: no cover
    """Fill `out`. Arrays are `[outer, time, inner]`, flattened; `gamma` and `trace` may be `[1]`.

    Indices are unsigned, which spares numba a check for negative ones on every access.
    """
    outer, steps, inner = shape
    gamma_stride, trace_stride = np.uint64(gamma.size > 1), np.uint64(trace.size > 1)
    for o in range(outer):
        for i in range(inner):
            carry = 0.0
            for back in range(steps):
                at = np.uint64(((o + 1) * steps - 1 - back) * inner + i)
                discount, ahead = gamma[at * gamma_stride], bootstrap[at]
                cut = done[at] | terminated[at] | (back == 0)
                alone = _select(terminated[at], 0.0, discount * ahead * _select(cut, 1.0, keep))
                alone += gain[at]
                carry = _select(cut, alone, alone + discount * trace[at * trace_stride] * carry)
                out[at] = carry
