"""Operators that make, copy and rearrange tensors. Views need no rule: they make nothing."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch

from rlkit.graphs.cpu.rules.elementwise import typed
from rlkit.graphs.cpu.rules.table import LeftToTorch, rule
from rlkit.graphs.cpu.values import View, apply, blank, constant, copied, counting, same, write
from rlkit.graphs.layout import Geometry

rule("clone _to_copy")(lambda _, x, *options: x)
rule("copy")(lambda _, __, source, non_blocking: source)
rule("zero zeros zeros_like new_zeros")(lambda out, *_: constant(0, out.dtype))
rule("empty.memory_format empty_strided empty_like")(lambda out, *_: constant(0, out.dtype))
rule("new_empty new_empty_strided")(lambda out, *_: constant(0, out.dtype))
rule("ones ones_like new_ones")(lambda out, *_: constant(1, out.dtype))
rule("scalar_tensor")(lambda out, number, *_: constant(number, out.dtype))
rule("full full_like fill.Scalar fill.Tensor")(lambda out, _, fill, *__: typed(fill, out.dtype))
rule("new_full")(lambda out, _, size, fill, *__: constant(fill, out.dtype))


@rule("arange.start_step")
def _arange(out: Geometry, start: Any, _: Any, step: Any, *__: Any) -> View:
    places = counting(out.shape[0]).to(torch.float64 if out.dtype.is_floating_point else out.dtype)
    return apply(lambda place: place * step + start, places, cost=0)


rule("arange")(lambda out, end, *_: _arange(out, 0, end, 1))
rule("arange.start")(lambda out, start, end, *_: _arange(out, start, end, 1))


@rule("linspace")
def _linspace(out: Geometry, start: Any, end: Any, steps: int, *_: Any) -> View:
    if not out.dtype.is_floating_point:
        raise LeftToTorch
    return _arange(out, start, end, (end - start) / max(1, steps - 1))


@rule("cat")
def _cat(out: Geometry, parts: Sequence[View], dim: int) -> View:
    if len(parts) == 1:
        return parts[0]
    parts = [part.to(out.dtype) for part in parts]
    joined, start = blank(out.shape, out.dtype), 0
    for part in parts:
        write(joined.narrow(dim, start, part.shape[dim]), same, part)
        start += part.shape[dim]
    return joined


@rule("stack")
def _stack(out: Geometry, parts: Sequence[View], dim: int) -> View:
    return _cat(out, [part.unsqueeze(dim % len(out.shape)) for part in parts], dim)


@rule("flip")
def _flip(_: Geometry, x: View, dims: Sequence[int]) -> View:
    for dim in dims if x.ndim else ():
        x = x.narrow(dim, x.shape[dim] - 1, x.shape[dim], -1)
    return x


@rule("roll")
def _roll(out: Geometry, x: View, shifts: Sequence[int], dims: Sequence[int]) -> View:
    if not dims:
        raise LeftToTorch
    for shift, dim in zip(shifts, dims, strict=True):
        if tail := shift % x.shape[dim]:
            head = x.shape[dim] - tail
            x = _cat(out, [x.narrow(dim, head, tail), x.narrow(dim, 0, head)], dim)
    return x


@rule("repeat")
def _repeat(out: Geometry, x: View, counts: Sequence[int]) -> View:
    sizes = (1,) * (len(counts) - x.ndim) + x.shape
    apart = x.fitted(tuple(chain.from_iterable((1, n) for n in sizes)))
    tiled = apart.expand(tuple(chain.from_iterable(zip(counts, sizes, strict=True))))
    return tiled.reshape(out.shape)


def filled(out: Geometry, number: Any = 0) -> View:
    """A new value that holds one number, for more steps to write to."""
    return copied(constant(number, out.dtype).expand(out.shape))


@rule("slice_backward")
def _slice_backward(
    out: Geometry, grad: View, _: Any, dim: int, start: int, end: int, step: int
) -> View:
    result, places = filled(out), range(out.shape[dim])[start:end:step]
    write(result.narrow(dim, places.start, len(places), step), same, grad)
    return result


@rule("select_backward")
def _select_backward(out: Geometry, grad: View, _: Any, dim: int, index: int) -> View:
    result = filled(out)
    write(result.narrow(dim, index % out.shape[dim], 1).fitted(grad.shape), same, grad)
    return result


@rule("constant_pad_nd")
def _pad(out: Geometry, x: View, widths: Sequence[int], fill: Any) -> View:
    inner = result = filled(out, fill)
    for dim, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True), 1):
        length = x.shape[-dim] + min(before, 0) + min(after, 0)
        if length <= 0:
            return result
        x = x.narrow(-dim, max(-before, 0), length)
        inner = inner.narrow(-dim, max(before, 0), length)
    write(inner, same, x)
    return result
