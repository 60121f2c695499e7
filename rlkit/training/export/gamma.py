"""Gamma, Beta and Dirichlet samples from normal and uniform ones, which every format can draw."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_TRIES = 8  # Each is accepted with a chance above 95%.


class PlainGamma(TorchFunctionMode):
    """Takes the place of the operators behind those distributions of torch."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name == "_standard_gamma":
            return _log_gamma(args[0]).exp()
        if name == "_sample_dirichlet":
            return _log_gamma(args[0]).softmax(-1).clamp(1e-37, 1 - 2**-24)  # As torch's own.
        return func(*args, **(kwargs or {}))


def _log_gamma(shape: Tensor) -> Tensor:
    """The logarithm of a sample, by Marsaglia and Tsang (2000) with a fixed number of tries."""
    normal = torch.randn((*shape.shape, _TRIES), dtype=shape.dtype)
    log_unit = torch.rand((*shape.shape, _TRIES + 1), dtype=shape.dtype).clamp_min(1e-30).log()
    # Gamma(a) is Gamma(a + 1) times U^(1/a), so the method's need of a shape above 1 is met.
    d = (shape + 2 / 3).unsqueeze(-1)
    log_v = 3 * (1 + normal / (9 * d).sqrt()).clamp_min(1e-10).log()
    accepted = log_unit[..., 1:] < normal.square() / 2 + d * (1 - log_v.exp() + log_v)
    first = accepted.float().argmax(-1, keepdim=True)
    return (d.log() + log_v.gather(-1, first)).squeeze(-1) + log_unit[..., 0] / shape
