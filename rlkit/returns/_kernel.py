"""The reverse scan as a compiled CPU loop. Importing this module imports numba."""

import numba
from numpy import ndarray


@numba.njit(cache=True, nogil=True)
def scan(
    out: ndarray,
    gain: ndarray,
    bootstrap: ndarray,
    done: ndarray,
    terminated: ndarray,
    gamma: ndarray,
    trace: ndarray,
    keep: float,
) -> None:  # pragma: no cover
    """Fill `out`. Arrays are `[outer, time, inner]`; `gamma` and `trace` may be `[1, 1, 1]`."""
    outer, steps, inner = out.shape
    one_gamma, one_trace = gamma.size == 1, trace.size == 1
    for o in range(outer):
        for i in range(inner):
            carry = 0.0
            for t in range(steps - 1, -1, -1):
                discount = gamma[0, 0, 0] if one_gamma else gamma[o, t, i]
                if terminated[o, t, i]:
                    carry = gain[o, t, i]
                elif done[o, t, i] or t == steps - 1:
                    carry = gain[o, t, i] + discount * bootstrap[o, t, i]
                else:
                    decay = discount * (trace[0, 0, 0] if one_trace else trace[o, t, i])
                    carry = gain[o, t, i] + discount * keep * bootstrap[o, t, i] + decay * carry
                out[o, t, i] = carry
