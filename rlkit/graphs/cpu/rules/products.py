"""Matrix products: each takes the cheapest of three forms, or is left to torch."""

import functools
import operator
from typing import Any

import torch

from rlkit.graphs.cpu import target as machine
from rlkit.graphs.cpu.ir import Lanes
from rlkit.graphs.cpu.rules.table import LeftToTorch, rule
from rlkit.graphs.cpu.values import (
    SUM,
    Product,
    View,
    apply,
    blank,
    constant,
    laid_out,
    reduce,
    row_major,
    same,
    write,
)
from rlkit.graphs.layout import Geometry

# Past so many multiplications, BLAS gains more by blocking, or from its threads, than a call costs.
_MOST_WORK, _MOST_WITH_THREADS = 1 << 25, 1 << 22
_SHALLOW = 2  # Up to this depth a product is elementwise, and fuses with what follows it.
_CACHE = 1 << 15  # The bytes of a core's first cache. Rows that span more evict each other.


def multiply(a: View, b: View) -> View:
    """`[batch, rows, depth]` times `[batch, depth, columns]`."""
    (_, rows, depth), columns = a.shape, b.shape[2]
    limit = _MOST_WORK if torch.get_num_threads() == 1 else _MOST_WITH_THREADS
    if rows * depth * columns > limit:
        raise LeftToTorch
    if depth <= _SHALLOW:
        terms = [apply(operator.mul, a.narrow(2, k, 1), b.narrow(1, k, 1)) for k in range(depth)]
        return functools.reduce(functools.partial(apply, operator.add), terms)
    flipped = b.permute(0, 2, 1), a.permute(0, 2, 1)
    # The flipped product leaves its result transposed, which its readers pay for.
    plain, other = _tiling_cost(a, b), _tiling_cost(*flipped) + rows * columns * (columns > 1)
    if not a.dtype.is_floating_point or _dot_cost(a, b) < min(plain, other):
        terms_of_dots = apply(operator.mul, a.unsqueeze(2), flipped[0].unsqueeze(1))
        return reduce(terms_of_dots, [3], SUM).fitted((a.shape[0], rows, columns))
    return _tiled(a, b) if plain <= other else _tiled(*flipped).permute(0, 2, 1)


def _lanes(x: View) -> int:
    return machine.host().vector_bytes // x.dtype.itemsize


def _dot_cost(a: View, b: View) -> float:
    """Roughly the cycles, with vectors along the depth."""
    (_, rows, depth), columns = a.shape, b.shape[2]
    vectors = sum(divmod(depth, _lanes(a))) if a.strides[2] == b.strides[1] == 1 else depth
    return rows * columns * (vectors + 4)


def _tiling_cost(a: View, b: View) -> float:
    """Roughly the cycles, with vectors along the columns."""
    (_, rows, depth), columns, width = a.shape, b.shape[2], _panel_width(b)
    panels, vectors = -(-columns // width), width // _lanes(a)
    packing = 0.0 if b.strides[2] == 1 and columns % width == 0 else 0.5 * columns
    return depth * (panels * max(4, rows * max(vectors, 1.5) / 2) + packing)


def _panel_width(b: View) -> int:
    """The columns of a tile. With its 6 rows, their sums fill most of the registers."""
    lanes, columns = _lanes(b), b.shape[2]
    width = lanes * (machine.host().registers // 8)
    while width > lanes and -columns % width >= max(width / 2, columns / 4):
        width //= 2
    return width


def _tiled(a: View, b: View) -> View:
    (batch, rows, depth), columns = a.shape, b.shape[2]
    panels = _panels(b, reused=rows > 24)
    if panels.shape[1] > 4 and a.strides[2] * depth * a.dtype.itemsize > 4 * _CACHE:
        a = laid_out(a, row_major(a.shape))
    result = blank((batch, rows, panels.shape[1] * panels.shape[3]), a.dtype)
    result.value.steps.append(Product([a, panels], result))
    return result.narrow(2, 0, columns)


def _panels(b: View, reused: bool) -> View:
    """The columns of `b` in groups, as `[batch, panels, depth, width]`, with zeros at the end."""
    (batch, depth, columns), width = b.shape, _panel_width(b)
    (whole, rest), (layer, down, across) = divmod(columns, width), b.strides
    body = b.strided((batch, whole, depth, width), (layer, across * width, down, across))
    if across == 1 and not rest and not (reused and depth * down * b.dtype.itemsize > _CACHE):
        return body
    if not layer and batch > 1:
        one = _panels(b.narrow(0, 0, 1), reused)
        return one.expand((batch, *one.shape[1:]))
    if b not in b.value.copies:
        zero = constant(0, b.dtype)
        packed = b.value.copies[b] = blank((batch, whole + bool(rest), depth, width), b.dtype)
        if whole:
            write(packed.narrow(1, 0, whole), same, body)
        if rest:
            last = write(packed.narrow(1, whole, 1), same, zero)
            write(last.narrow(3, 0, rest), same, b.narrow(2, whole * width, rest).unsqueeze(1))
    return b.value.copies[b]


def _matrices(out: Geometry, a: View, b: View) -> View:
    """The product of vectors, matrices or batches of them."""
    b = b.unsqueeze(1) if b.ndim == 1 else b
    a, b = (x.fitted((1,) * (3 - x.ndim) + x.shape) for x in (a, b))
    return multiply(a, b).fitted(out.shape)


rule("mm bmm mv dot")(_matrices)


@rule("addmm baddbmm addmv")
def _with_bias(out: Geometry, bias: View, a: View, b: View, beta: Any, alpha: Any) -> View:
    """The sum is a step of its own, which fuses with the activation that follows."""

    def combined(product: Lanes, bias: Lanes) -> Lanes:
        product = product if alpha == 1 else product * alpha
        return product + (bias if beta == 1 else bias * beta) if beta else product

    return apply(combined, _matrices(out, a, b), bias)
