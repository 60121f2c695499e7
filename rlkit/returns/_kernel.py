"""The reverse scan as a compiled CPU loop. Importing this module imports numba."""

import numba
import numpy as np
from numpy import ndarray


@numba.njit(cache=True, nogil=True, fastmath={"contract"})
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
                if done[at] | terminated[at] | (back == 0):
                    carry = gain[at] + (0.0 if terminated[at] else discount * ahead)
                else:
                    decay = discount * trace[at * trace_stride]
                    carry = gain[at] + discount * keep * ahead + decay * carry
                out[at] = carry
