"""The reverse scan as a compiled CPU loop. Importing this module imports numba."""

from functools import partial

import numpy as np
from numpy import ndarray

from rlkit._numba import kernel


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
) -> bool:  # pragma: no cover
    """Fill `out`. Arrays are `[outer, time, inner]`, flattened; `gamma` and `trace` may be `[1]`.

    What an episode's end cuts off is multiplied by zero. So a NaN or an infinity would spread to
    other episodes, and the scan gives up on one, returning false.

    Indices are unsigned, which spares numba a check for negative ones on every access.
    """
    outer, steps, inner = shape
    gamma_stride, trace_stride = np.uint64(gamma.size > 1), np.uint64(trace.size > 1)
    # By how a step ends. Episodes end at random, so a branch on that would be mispredicted.
    of_bootstrap, of_carry = np.array([keep, 1.0, 0.0, 0.0]), np.array([1.0, 0.0, 0.0, 0.0])
    for o in range(outer):
        for i in range(inner):
            carry = 0.0
            for back in range(steps):
                at = np.uint64(((o + 1) * steps - 1 - back) * inner + i)
                end = np.uint64(done[at] | (back == 0)) + np.uint64(2 * terminated[at])
                discount = gamma[at * gamma_stride]
                alone = gain[at] + discount * of_bootstrap[end] * bootstrap[at]
                carry = alone + discount * trace[at * trace_stride] * of_carry[end] * carry
                out[at] = carry
            if not np.isfinite(carry):
                return False
    return True
