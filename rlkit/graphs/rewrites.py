"""Quicker CPU code than Inductor's own for small networks: a float32 tanh, and matrix products.

In a small network the libraries' tanh costs as much as the matrix product before it.
"""

import inspect
import sys
from collections.abc import Callable, Sequence
from functools import cache
from importlib.resources import files
from typing import Any

import torch
from torch import Tensor

# tanh(x) = x P(x²) / Q(x²), fitted for the least relative error up to _FLAT, past which float32
# has no value but 1. Rounding leaves a relative error below 5e-7.
_P = (1.0, 0.133826852, 0.0034974555, 2.06357872e-05, 1.33842413e-08)
_Q = (1.0, 0.467160076, 0.0258843526, 0.000328851398, 7.79022912e-07)
_FLAT = 9.02


@cache
def version() -> str:
    """A text that changes whenever a rewrite does."""
    return inspect.getsource(sys.modules[__name__]) + _matmul_header()


def _matmul_header() -> str:
    return files(__package__).joinpath("matmul.h").read_text("utf-8")


def redirect_matmuls(nodes: list[Any]) -> list[Any]:
    """A pass over Inductor's schedule that leaves it alone, and puts `matmul.h` atop the C++."""
    from torch._inductor.virtualized import V

    if torch.get_num_threads() == 1 and any(node.is_extern() for node in nodes):
        V.graph.wrapper_code.header.splice(_matmul_header())
    return nodes


def table() -> dict[Any, Callable[..., Any]]:
    """Inductor's decompositions, and this one."""
    from torch._inductor.decomposition import select_decomp_table

    stock: dict[Any, Any] = dict(select_decomp_table())
    return stock | {torch.ops.aten.tanh.default: _tanh}


def _tanh(x: Tensor) -> Any:
    if x.dtype != torch.float32:
        return NotImplemented
    square = x * x
    ratio = x * _polynomial(_P, square) / _polynomial(_Q, square)
    return torch.where(x.abs() >= _FLAT, x.sign(), ratio.clamp(-1, 1))


def _polynomial(coefficients: Sequence[float], x: Tensor) -> Tensor:
    result = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        result = (result + coefficient) * x
    return result + coefficients[0]
