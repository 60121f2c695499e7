"""A trace as values that never change, each made by steps that read views of earlier ones."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import torch

from rlkit.graphs.cpu.ir import Lanes

Shape = tuple[int, ...]
Formula = Callable[..., Lanes]
"""From the function that is being written and the lanes of the operands, to a result."""

_clock = count()


@dataclass(eq=False)
class Value:
    """A flat array. One that no step makes is an input, or else the `COUNTER`."""

    size: int
    dtype: torch.dtype
    steps: "list[Step]" = field(default_factory=list)
    born: int = field(default_factory=_clock.__next__)
    """It is later than that of every value that the steps read."""
    copies: "dict[Any, View]" = field(default_factory=dict)
    """Rearrangements of it that can be used again."""


COUNTER = Value(2**62, torch.int64)
"""Each of its elements is its own position, so it needs no memory."""


class View(NamedTuple):
    """Elements of a value, as a tensor of some shape."""

    value: Value
    offset: int
    shape: Shape
    strides: Shape

    @property
    def dtype(self) -> torch.dtype:
        return self.value.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def placement(self) -> tuple[int, Shape, Shape]:
        """Which elements it takes, of whatever value."""
        return self.offset, self.shape, self.strides

    @property
    def repeats(self) -> bool:
        """Whether it is broadcast."""
        return any(n > 1 and not step for n, step in zip(self.shape, self.strides, strict=True))

    @property
    def is_whole(self) -> bool:
        """Whether it holds each element of its value once."""
        return self.numel == self.value.size and is_dense(self.shape, self.strides)

    def strided(self, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> "View":
        """Another view that starts `shift` elements on."""
        return View(self.value, self.offset + shift, tuple(shape), plain(shape, strides))

    def expand(self, shape: Shape) -> "View":
        if shape == self.shape:
            return self
        assert broadcast(self.shape, shape) == shape
        return View(self.value, self.offset, shape, (0,) * (len(shape) - self.ndim) + self.strides)

    def permute(self, *dims: int) -> "View":
        return self.strided([self.shape[d] for d in dims], [self.strides[d] for d in dims])

    def narrow(self, dim: int, start: int, length: int, step: int = 1) -> "View":
        shape, strides = list(self.shape), list(self.strides)
        shape[dim], strides[dim] = length, strides[dim] * step
        return self.strided(shape, strides, start * self.strides[dim])

    def unsqueeze(self, dim: int) -> "View":
        return self.fitted((*self.shape[:dim], 1, *self.shape[dim:]))

    def fitted(self, shape: Shape) -> "View":
        """With dimensions of one element added or removed."""
        assert [n for n in shape if n > 1] == [n for n in self.shape if n > 1]
        steps = (step for n, step in zip(self.shape, self.strides, strict=True) if n > 1)
        return self.strided(shape, [next(steps) if n > 1 else 0 for n in shape])

    def reshape(self, shape: Shape) -> "View":
        found = through(0, shape, row_major(shape), row_major(self.shape), self)
        return found or laid_out(self, row_major(self.shape)).strided(shape, row_major(shape))

    def to(self, dtype: torch.dtype) -> "View":
        return self if dtype == self.dtype else apply(lambda x: x.to(dtype), self, dtype=dtype)


class Lookup(NamedTuple):
    """Indices into a dimension of `size` elements that are `stride` apart."""

    indices: View
    size: int
    stride: int
    wraps: bool = False
    """Whether a negative index counts from the end."""


class Reduction(NamedTuple):
    combine: Callable[[Lanes, Lanes], Lanes]
    identity: float


@dataclass(eq=False)
class Step:
    """Work that fills a value."""

    reads: list[View]
    born: int = field(default_factory=_clock.__next__, kw_only=True)


@dataclass(eq=False)
class Write(Step):
    """`target = formula(*reads)`, element by element. All have one shape."""

    target: View
    formula: Formula
    cost: int = 1
    """Roughly, the instructions of the formula."""
    reduction: Reduction | None = None
    """It combines the results that fall on one element of the target."""
    lookups: Sequence[Lookup] = ()
    """Their indices are the last of `reads`. They displace the first read, or else the target."""
    scatters: bool = False
    alone: bool = False
    """Whether it must not fuse with its readers, as when it may fail."""


@dataclass(eq=False)
class Product(Step):
    """`[batch, rows, depth]` times `[batch, panels, depth, width]`, whose last stride is 1."""

    target: View


@dataclass(eq=False)
class Call(Step):
    """An operator that torch runs. Views stand for the tensors among its arguments."""

    op: Any
    args: Any
    kwargs: Any
    changes: list[Value]
    results: list[View | None]
    """Which of the tensors that it returns are new, in their order."""


def same(_: Any, x: Lanes) -> Lanes:
    """The formula of a copy."""
    return x


def plain(shape: Sequence[int], strides: Sequence[int]) -> Shape:
    """The strides, with 0 for those that make no difference, so that equal views compare equal."""
    return tuple([step if n > 1 else 0 for n, step in zip(shape, strides, strict=True)])


def row_major(shape: Shape, order: Iterable[int] | None = None) -> Shape:
    """Strides without gaps. `order` lists the dimensions from the outermost."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(list(order or range(len(shape)))):
        strides[dim], step = step * (shape[dim] > 1), step * shape[dim]
    return tuple(strides)


def outermost_first(strides: Shape) -> list[int]:
    return sorted(range(len(strides)), key=lambda dim: -abs(strides[dim]))


def is_dense(shape: Shape, strides: Shape) -> bool:
    """Whether the elements lie side by side, in some order of the dimensions."""
    return plain(shape, strides) == row_major(shape, outermost_first(strides))


def broadcast(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return tuple(map(max, columns))


def through(offset: int, shape: Shape, strides: Shape, dense: Shape, content: View) -> View | None:
    """A view of memory that would hold `content` with the strides `dense`, as a view of `content`.

    It is None if no strides say that, as when transposed elements are flattened.
    """
    if not offset and shape == content.shape and strides == dense:
        return content
    runs: list[list[int]] = []  # From the innermost: a size, its step in memory, and in `content`.
    for dim in reversed(outermost_first(dense)):
        if runs and content.strides[dim] == runs[-1][0] * runs[-1][2]:
            runs[-1][0] *= content.shape[dim]
        elif content.shape[dim] > 1:
            runs.append([content.shape[dim], dense[dim], content.strides[dim]])
    shift, found = 0, [0] * len(shape)
    for size, step, own in runs:
        low = high = offset // step % size
        shift += low * own
        for dim, (n, stride) in enumerate(zip(shape, strides, strict=True)):
            if n > 1 and (step <= abs(stride) < step * size):
                if stride % step:
                    return None
                found[dim], reach = stride // step * own, stride // step * (n - 1)
                low, high = low + min(reach, 0), high + max(reach, 0)
        if low < 0 or high >= size:
            return None
    return content.strided(shape, found, shift)


def blank(shape: Shape, dtype: torch.dtype, strides: Shape | None = None) -> View:
    """The whole of a new value. Make all that its steps will read first."""
    strides = row_major(shape) if strides is None else plain(shape, strides)
    return View(Value(math.prod(shape), dtype), 0, shape, strides)


def write(target: View, formula: Formula, *reads: View, **options: Any) -> View:
    """Add a step to the value of `target`."""
    expanded = [view.expand(target.shape) for view in reads]
    target.value.steps.append(Write(expanded, target, formula, **options))
    return target


def laid_out(view: View, strides: Shape) -> View:
    """`view` if it has these dense strides, or else a copy that does."""
    if view.strides == plain(view.shape, strides):
        return view
    if (view, strides) not in view.value.copies:
        view.value.copies[view, strides] = copied(view, strides)
    return view.value.copies[view, strides]


def copied(view: View, strides: Shape | None = None) -> View:
    """A new value that starts as `view`. If nothing reads that later, it takes over its memory."""
    strides = view.strides if strides is None and view.is_whole else strides
    return write(blank(view.shape, view.dtype, strides), same, view)


def constant(number: Any, dtype: torch.dtype) -> View:
    return write(blank((), dtype), lambda f: f.constant(number, dtype), cost=0)


def counting(length: int) -> View:
    """0, 1, 2 and so on."""
    counter = View(COUNTER, 0, (length,), row_major((length,)))
    return write(blank((length,), torch.int64), lambda _, i: i, counter, cost=0)


def apply(function: Formula, *operands: View, dtype: Any = None, **options: Any) -> View:
    """`function` of the lanes of broadcast operands. By default it has the first one's dtype."""
    shape = broadcast(*(view.shape for view in operands))
    full = (view.strides for view in operands if view.shape == shape and not view.repeats)
    order = outermost_first(next(full, ()))
    target = blank(shape, dtype or operands[0].dtype, row_major(shape, order))
    return write(target, lambda _, *lanes: function(*lanes), *operands, **options)


def reduce(view: View, dims: Iterable[int], reduction: Reduction) -> View:
    """`view` combined along some dimensions, each of which keeps one element."""
    along = set(dims)
    shape = tuple(1 if dim in along else n for dim, n in enumerate(view.shape))
    if shape == view.shape:
        return view
    result = blank(shape, view.dtype)
    write(result.expand(view.shape), same, view, reduction=reduction)
    return result


SUM = Reduction(Lanes.__add__, 0)
