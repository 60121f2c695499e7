"""The one recurrence behind every return."""

import math

import numpy as np
import torch
from torch import Tensor

from rlkit._tracing import is_rehearsing, is_tracing

Number = float | Tensor


def reverse_scan(
    gain: Tensor,
    bootstrap: Tensor,
    done: Tensor,
    terminated: Tensor,
    *,
    gamma: Number,
    trace: Number,
    keep: Number,
    dim: int,
) -> Tensor:
    """Solve, backwards along the non-negative `dim`, `x[t] = gain[t] + gamma * rest[t]`.

    `rest[t]` is 0 if terminated, `bootstrap[t]` if otherwise done or last, and else
    `keep * bootstrap[t] + trace * x[t + 1]`. What is cut off has no effect, so it may be NaN.
    `keep` is one number; `gamma` and `trace` may vary by step.
    """
    tensors = [x for x in (gain, bootstrap, gamma, trace, keep) if isinstance(x, Tensor)]
    arguments = gain, bootstrap, done, terminated, gamma, trace, keep, dim
    in_graph = is_tracing() or is_rehearsing()  # Loading numba for a few calls would cost seconds.
    if not in_graph and _suits_numba(tensors) and (out := _loop_scan(*arguments)) is not None:
        return out
    return _log_depth_scan(*arguments)


def _loop_scan(
    gain: Tensor,
    bootstrap: Tensor,
    done: Tensor,
    terminated: Tensor,
    gamma: Number,
    trace: Number,
    keep: Number,
    dim: int,
) -> Tensor | None:
    """One pass in numba. Returns None if it meets a number that is not finite."""
    from rlkit.returns.kernel import scan

    shape = (math.prod(gain.shape[:dim]), gain.shape[dim], math.prod(gain.shape[dim + 1 :]))

    def array(x: Number) -> np.ndarray:
        if isinstance(x, Tensor) and x.ndim:
            return x.numpy(force=True).ravel()
        return np.array([float(x)])

    out = gain.new_empty(gain.shape, dtype=torch.promote_types(gain.dtype, bootstrap.dtype))
    arrays = map(array, (out, gain, bootstrap, done, terminated, gamma, trace))
    return out if scan(*arrays, float(keep), shape) else None


def _suits_numba(tensors: list[Tensor]) -> bool:
    differentiating = torch.is_grad_enabled()
    return all(
        type(x) is Tensor
        and x.is_cpu
        and x.dtype in (torch.float32, torch.float64)
        and not (differentiating and x.requires_grad)
        for x in tensors
    )


def _log_depth_scan(
    gain: Tensor,
    bootstrap: Tensor,
    done: Tensor,
    terminated: Tensor,
    gamma: Number,
    trace: Number,
    keep: Number,
    dim: int,
) -> Tensor:
    """Double, each round, the number of steps that every `x[t]` has summed."""
    linked = continues(done | terminated, dim)
    bootstrap = bootstrap.masked_fill(terminated, 0.0)
    x = gain + gamma * torch.where(linked, keep * bootstrap, bootstrap)
    decay = (linked.to(x.dtype) * gamma * trace).masked_fill(~linked, 0.0)
    reach = 1
    while reach < x.shape[dim]:
        # What rolls round the end is never linked, as the last step is not.
        x = x + decay * x.roll(-reach, dim).where(linked, 0.0)
        decay = decay * decay.roll(-reach, dim).where(linked, 0.0)
        linked = linked & linked.roll(-reach, dim)
        reach *= 2
    return x


def continues(done: Tensor, dim: int) -> Tensor:
    """Where the following row along the non-negative `dim` exists and is of the same episode."""
    steps = done.shape[dim]
    step = torch.arange(steps, device=done.device).reshape(steps, *(1,) * (done.ndim - dim - 1))
    return ~done & (step < steps - 1)
