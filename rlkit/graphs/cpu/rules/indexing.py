"""Reading and writing at indices that are data. Each is checked before it is used."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from rlkit.graphs.cpu.ir import Lanes
from rlkit.graphs.cpu.maths import isnan
from rlkit.graphs.cpu.rules.elementwise import typed
from rlkit.graphs.cpu.rules.reductions import is_short
from rlkit.graphs.cpu.rules.shapes import filled
from rlkit.graphs.cpu.rules.table import LeftToTorch, rule
from rlkit.graphs.cpu.values import (
    SUM,
    Lookup,
    View,
    apply,
    blank,
    broadcast,
    copied,
    counting,
    reduce,
    same,
    write,
)
from rlkit.graphs.layout import Geometry

_LONGEST_SORT = 128  # Up to here, comparing all pairs in vectors beats torch's sort of each row.

Places = tuple[View, list[Lookup]]
"""The elements at index 0, in the shape of all that is picked, and what displaces them."""


def _along(x: View, dim: int, indices: View) -> Places:
    """As `gather` picks them."""
    x, indices = x.fitted(x.shape or (1,)), indices.fitted(indices.shape or (1,))
    strides = [0 if d == dim % x.ndim else stride for d, stride in enumerate(x.strides)]
    return x.strided(indices.shape, strides), [Lookup(indices, x.shape[dim], x.strides[dim])]


def _picked(x: View, indices: Sequence[View | None], wraps: bool = True) -> Places:
    """As `x[indices]` picks them, where None stands for a whole dimension."""
    given = {dim: each for dim, each in enumerate(indices) if each is not None}
    if any(each.dtype not in (torch.int32, torch.int64) for each in given.values()):
        raise LeftToTorch
    common = broadcast(*(each.shape for each in given.values()))
    # Indexed dimensions that are neighbours keep their place. Otherwise they come first.
    split = min(given) if max(given) - min(given) < len(given) else 0
    others = [dim for dim in range(x.ndim) if dim not in given]
    sizes, strides = [x.shape[dim] for dim in others], [x.strides[dim] for dim in others]
    sizes[split:split], strides[split:split] = common, [0] * len(common)
    tail = (1,) * (len(others) - split)
    lookups = [
        Lookup(each.fitted(each.shape + tail), x.shape[dim], x.strides[dim], wraps)
        for dim, each in given.items()
    ]
    return x.strided(sizes, strides), lookups


def _selected(x: View, dim: int, indices: View) -> Places:
    """As `index_select` picks them."""
    x = x.fitted(x.shape or (1,))
    return _picked(x, [*[None] * (dim % x.ndim), indices.fitted((indices.numel,))], wraps=False)


def _gather(out: Geometry, source: View, lookups: list[Lookup]) -> View:
    reads = source, *(each.indices for each in lookups)
    result = blank(source.shape, source.dtype)
    return write(result, same, *reads, lookups=lookups, alone=True).fitted(out.shape)


def _scatter(target: View, lookups: list[Lookup], source: View, add: bool) -> None:
    source = source.fitted(source.shape[max(0, source.ndim - target.ndim) :])
    reads = source, *(each.indices for each in lookups)
    write(target, same, *reads, lookups=lookups, scatters=True, reduction=SUM if add else None)


rule("gather")(lambda out, x, dim, indices, _: _gather(out, *_along(x, dim, indices)))
rule("index.Tensor")(lambda out, x, indices: _gather(out, *_picked(x, indices)))
rule("index_select")(lambda out, x, dim, indices: _gather(out, *_selected(x, dim, indices)))
rule("embedding")(lambda out, x, indices, *_: _gather(out, *_picked(x, [indices], wraps=False)))


@rule("scatter.src scatter.value")
def _scatter_along(
    _: Geometry, x: View, dim: int, indices: View, to: Any, add: bool = False
) -> View:
    source, result = typed(to, x.dtype), copied(x)
    target, lookups = _along(result, dim, indices)
    _scatter(
        target, lookups, source.strided(target.shape, source.strides or [0] * target.ndim), add
    )
    return result


rule("scatter_add")(partial(_scatter_along, add=True))


@rule("index_put _index_put_impl")
def _index_put(_: Geometry, x: View, indices: list[Any], source: View, add: bool, *__: Any) -> View:
    source, mask = source.to(x.dtype), indices[0]
    if len(indices) == 1 and mask.dtype == torch.bool and source.numel == 1:  # x[mask] = number
        operands = x, mask.fitted(mask.shape + (1,) * (x.ndim - mask.ndim)), source.fitted(())
        return apply(lambda x, mask, new: mask.where(x + new if add else new, x), *operands)
    result = copied(x)
    _scatter(*_picked(result, indices), source, add)
    return result


@rule("index_add")
def _index_add(_: Geometry, x: View, dim: int, indices: View, source: View, alpha: Any) -> View:
    source = apply(lambda each: each * alpha, source)
    result = copied(x)
    _scatter(*_selected(result, dim, indices), source, True)
    return result


@rule("embedding_dense_backward")
def _embedding_backward(
    out: Geometry, grad: View, indices: View, _: int, padding: int, by_frequency: bool
) -> View:
    if by_frequency:
        raise LeftToTorch
    rows = indices.unsqueeze(indices.ndim)
    grad = apply(lambda grad, row: row.eq(padding).where(0, grad), grad, rows)
    result = filled(out)
    _scatter(*_picked(result, [indices], wraps=False), grad, True)
    return result


@rule("sort.stable")
def _sort(_: Any, x: View, stable: Any, dim: int, descending: bool) -> tuple[View, View]:
    """Each element goes to its rank, which is the count of those that come before it."""
    if not x.ndim or not (x.shape[dim] <= _LONGEST_SORT or is_short(x, dim)):
        raise LeftToTorch
    dim %= x.ndim
    places = counting(x.shape[dim]).fitted((x.shape[dim], *[1] * (x.ndim - dim - 1)))

    def precedes(a: Lanes, b: Lanes, i: Lanes, j: Lanes) -> Lanes:
        low, high = (b, a) if descending else (a, b)
        below, above = ((p < q) | (isnan(q) & ~isnan(p)) for p, q in ((low, high), (high, low)))
        return (below | (~above & (i < j))).to(torch.int32)

    pairs = x.unsqueeze(dim), x.unsqueeze(dim + 1), places, places.unsqueeze(1)
    ranks = reduce(apply(precedes, *pairs, dtype=torch.int32, cost=8), [dim + 1], SUM)
    results = blank(x.shape, x.dtype), blank(x.shape, torch.int64)
    for result, source in zip(results, (x, places.expand(x.shape)), strict=True):
        _scatter(*_along(result, dim, ranks.fitted(x.shape)), source, False)
    return results


rule("sort")(lambda out, x, dim, descending: _sort(out, x, True, dim, descending))
