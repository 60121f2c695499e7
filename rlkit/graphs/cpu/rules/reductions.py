"""Sums, extremes and moments, and the layers that normalise by them."""

import math
import operator
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch

from rlkit.graphs.cpu import maths
from rlkit.graphs.cpu.ir import Lanes
from rlkit.graphs.cpu.rules.elementwise import EXP_COST
from rlkit.graphs.cpu.rules.table import LeftToTorch, rule
from rlkit.graphs.cpu.values import SUM, Reduction, View, apply, counting, reduce
from rlkit.graphs.layout import Geometry

_LONGEST_SUM = 1 << 12  # Adding up more in float32 loses digits that torch's pairwise sum keeps.


def dims_of(x: View, dims: int | Sequence[int] | None) -> list[int]:
    """Dimensions as torch takes them: none stands for all."""
    listed = [dims] if isinstance(dims, int) else dims
    return sorted(dim % x.ndim for dim in listed) if listed and x.ndim else list(range(x.ndim))


def _dims_among(x: View, rest: Sequence[Any]) -> list[int]:
    """The dimensions in `(dims, keepdim, dtype)`, or all for an overload that has only a dtype."""
    return dims_of(x, rest[0] if len(rest) > 1 else None)


def is_short(x: View, dim: int) -> bool:
    """Whether work for each pair of elements along `dim` costs less than a call of torch."""
    return x.numel * x.shape[dim] <= 1 << 15


def total(x: View, dims: Iterable[int]) -> View:
    """The sum, in which each of `dims` keeps one element."""
    along = list(dims)
    count = math.prod(x.shape[dim] for dim in along)
    if x.dtype != torch.float32 or count <= _LONGEST_SUM:
        return reduce(x, along, SUM)
    # In runs where the sizes allow it, since converting each number costs more than adding it.
    run = next((dim for dim in reversed(along) if 16 <= x.shape[dim] <= _LONGEST_SUM), None)
    partial_sums = x if run is None else reduce(x, [run], SUM)
    return reduce(partial_sums.to(torch.float64), along, SUM).to(x.dtype)


def mean(x: View, dims: Iterable[int]) -> View:
    sums = total(x, dims)
    count = x.numel // sums.numel
    return apply(lambda each: each / count, sums)


def _extreme(x: View, dims: Iterable[int], largest: bool) -> View:
    if x.dtype.is_floating_point or x.dtype == torch.bool:
        low, high = (0, 1) if x.dtype == torch.bool else (-math.inf, math.inf)
    else:
        low, high = torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max
    kind = Reduction(maths.maximum, low) if largest else Reduction(maths.minimum, high)
    return reduce(x, dims, kind)


@rule("sum sum.dim_IntList")
def _sum(out: Geometry, x: View, *rest: Any) -> View:
    return total(x.to(out.dtype), _dims_among(x, rest)).fitted(out.shape)


@rule("mean mean.dim")
def _mean(out: Geometry, x: View, *rest: Any) -> View:
    return mean(x.to(out.dtype), _dims_among(x, rest)).fitted(out.shape)


@rule("prod prod.dim_int")
def _prod(out: Geometry, x: View, *rest: Any) -> View:
    dims = _dims_among(x, rest)
    return reduce(x.to(out.dtype), dims, Reduction(operator.mul, 1)).fitted(out.shape)


def _amax(largest: bool, out: Geometry, x: View, dims: Any = None, _: bool = False) -> View:
    return _extreme(x, dims_of(x, dims), largest).fitted(out.shape)


def _any(largest: bool, out: Geometry, x: View, dims: Any = None, _: bool = False) -> View:
    return x.to(torch.bool) if dims == [] else _amax(largest, out, x.to(torch.bool), dims)


def _max(largest: bool, outs: list[Geometry], x: View, dim: int, _: bool) -> tuple[View, View]:
    """The extreme, and the first place where it or a NaN is."""
    x = x.fitted(x.shape or (1,))
    dim %= x.ndim
    best, size = _extreme(x, [dim], largest), x.shape[dim]
    places = counting(size).fitted((size, *[1] * (x.ndim - dim - 1))).to(torch.int32)

    def candidate(x: Lanes, best: Lanes, place: Lanes) -> Lanes:
        return (x.eq(best) | maths.isnan(x)).where(place, size)

    first = _extreme(apply(candidate, x, best, places, dtype=torch.int32), [dim], False)
    return best.fitted(outs[0].shape), first.fitted(outs[0].shape)


def _argmax(largest: bool, out: Geometry, x: View, dim: int | None, keep: bool) -> View:
    return _max(largest, [out], x.reshape((x.numel,)) if dim is None else x, dim or 0, keep)[1]


for _name, _quantifier, _largest in (("max", "any", True), ("min", "all", False)):
    rule(f"{_name} a{_name}")(partial(_amax, _largest))
    rule(f"{_name}.dim")(partial(_max, _largest))
    rule(f"arg{_name}")(partial(_argmax, _largest))
    rule(f"{_quantifier} {_quantifier}.dim {_quantifier}.dims")(partial(_any, _largest))


def _moments(x: View, dims: list[int], correction: float = 0) -> tuple[View, View]:
    centre = mean(x, dims)
    squares = total(apply(lambda x, centre: (x - centre) * (x - centre), x, centre), dims)
    freedom = max(0, x.numel // centre.numel - correction)
    return centre, apply(lambda each: each / freedom, squares)


@rule("var.correction")
def _var(out: Geometry, x: View, dims: Any, correction: float | None, _: bool) -> View:
    # In float64, as torch does: the squares of large float32 numbers would overflow.
    wide, correction = x.to(torch.float64), 1 if correction is None else correction
    return _moments(wide, dims_of(x, dims), correction)[1].fitted(out.shape)


rule("std.correction")(lambda *arguments: apply(maths.sqrt, _var(*arguments)))


@rule("linalg_vector_norm")
def _norm(out: Geometry, x: View, order: float, dims: Any, *_: Any) -> View:
    x, along = apply(abs, x.to(out.dtype)), dims_of(x, dims)
    if order == 2 and x.numel > math.prod(out.shape):
        return apply(maths.sqrt, total(apply(lambda x: x * x, x), along)).fitted(out.shape)
    if order in (1, 2):
        return total(x, along).fitted(out.shape)
    if order == math.inf:
        return _extreme(x, along, True).fitted(out.shape)
    raise LeftToTorch


@rule("cumsum")
def _cumsum(out: Geometry, x: View, dim: int, _: Any) -> View:
    if not x.ndim or not is_short(x, dim):
        raise LeftToTorch
    dim %= x.ndim
    places = counting(x.shape[dim]).fitted((x.shape[dim], *[1] * (x.ndim - dim - 1)))
    wide = x.to(out.dtype).to(torch.float64 if out.dtype.is_floating_point else out.dtype)
    operands = wide.unsqueeze(dim), places, places.unsqueeze(1)
    so_far = apply(lambda x, place, end: (place <= end).where(x, 0), *operands)
    return total(so_far, [dim + 1]).fitted(out.shape)


def _exponentials(x: View, shift: View) -> View:
    return apply(lambda x, shift: maths.exp(x - shift), x, shift, cost=EXP_COST)


@rule("logsumexp")
def _logsumexp(out: Geometry, x: View, dims: Any, _: bool) -> View:
    x, along = x.to(out.dtype), dims_of(x, dims)
    peak = apply(lambda x: abs(x).eq(math.inf).where(0, x), _extreme(x, along, True))
    sums = total(_exponentials(x, peak), along)
    return apply(lambda sums, peak: maths.log(sums) + peak, sums, peak, cost=EXP_COST).fitted(
        out.shape
    )


@rule("_softmax")
def _softmax(_: Geometry, x: View, dim: int, __: bool) -> View:
    weights = _exponentials(x, _extreme(x, dims_of(x, dim), True))
    return apply(operator.truediv, weights, total(weights, dims_of(x, dim)))


@rule("_log_softmax")
def _log_softmax(_: Geometry, x: View, dim: int, __: bool) -> View:
    peak = _extreme(x, dims_of(x, dim), True)
    scale = apply(maths.log, total(_exponentials(x, peak), dims_of(x, dim)), cost=EXP_COST)
    return apply(lambda x, peak, scale: x - peak - scale, x, peak, scale)


@rule("_softmax_backward_data")
def _softmax_backward(_: Geometry, grad: View, y: View, dim: int, __: Any) -> View:
    inner = total(apply(operator.mul, grad, y), dims_of(y, dim))
    return apply(lambda grad, y, inner: (grad - inner) * y, grad, y, inner)


@rule("_log_softmax_backward_data")
def _log_softmax_backward(_: Geometry, grad: View, y: View, dim: int, __: Any) -> View:
    sums = total(grad, dims_of(y, dim))
    return apply(lambda grad, y, sums: grad - maths.exp(y) * sums, grad, y, sums, cost=EXP_COST)


def _standardised(x: View, centre: View, scale: View) -> View:
    return apply(lambda x, centre, scale: (x - centre) * scale, x, centre, scale)


@rule("native_layer_norm")
def _layer_norm(
    _: Any, x: View, shape: list[int], weight: View | None, bias: View | None, eps: float
) -> tuple[View, ...]:
    centre, variance = _moments(x, list(range(x.ndim - len(shape), x.ndim)))
    scale = apply(lambda variance: 1 / maths.sqrt(variance + eps), variance)
    y = _standardised(x, centre, scale)
    y = y if weight is None else apply(operator.mul, y, weight)
    return y if bias is None else apply(operator.add, y, bias), centre, scale


@rule("native_layer_norm_backward")
def _layer_norm_backward(
    _: Any, grad: View, x: View, shape: list[int], centre: View, scale: View, weight: Any, *__: Any
) -> tuple[View, ...]:
    rows, inner = range(x.ndim - len(shape)), range(x.ndim - len(shape), x.ndim)
    y = _standardised(x, centre, scale)
    pull = grad if weight is None else apply(operator.mul, grad, weight)
    operands = pull, mean(pull, inner), y, mean(apply(operator.mul, pull, y), inner), scale
    return (
        apply(lambda pull, level, y, along, scale: (pull - level - y * along) * scale, *operands),
        total(apply(operator.mul, grad, y), rows).fitted(tuple(shape)),
        total(grad, rows).fitted(tuple(shape)),
    )
