"""Write the loops of a kernel that works element by element, with vectors along one dimension."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from rlkit.graphs.cpu.fusion import Kernel
from rlkit.graphs.cpu.ir import Function, Index, Lanes, Status, position
from rlkit.graphs.cpu.target import Target
from rlkit.graphs.cpu.values import COUNTER, View, Write, same

_COMPILE_COST = 4  # The cycles that a call must save to be worth compiling one more instruction.


class _Dim(NamedTuple):
    size: int
    strides: tuple[int, ...]  # one for each view in memory
    reduced: bool


class Nest:
    """The `function` of a kernel of writes. Its words are the addresses of `views`."""

    def __init__(self, kernel: Kernel, target: Target) -> None:
        self._kernel, self.function = kernel, (f := Function())
        self._writes: list[Write] = kernel.steps  # type: ignore[assignment]
        first = self._writes[0]
        self._reduction = None if first.scatters else first.reduction
        read = kernel.loads()
        touched = dict.fromkeys([*(each.target for each in self._writes), *read])
        self._columns = {view: column for column, view in enumerate(touched)}
        self.views = [view for view in touched if view.value is not COUNTER]
        self._arrays = {
            view: f.array(f.words.load(word), view.dtype) for word, view in enumerate(self.views)
        }
        self._dims = self._loops(first)
        lanes = target.vector_bytes // max(4, first.target.dtype.itemsize)
        if not self._transposed(min(lanes, 8)):
            self._along, self._width = (-1, 1) if first.scatters else self._best_vectors(lanes)
            # Read before the loops, so that LLVM can move what is made of them out of there too.
            fixed = (view for view in self.views if view in read and not any(view.strides))
            self._fixed = {view: self._arrays[view].load(0) for view in fixed}
            self._outer([], 1)

    def _loops(self, first: Write) -> list[_Dim]:
        """The dimensions from the outermost, with those joined that every view walks as one."""
        dims = [
            _Dim(n, tuple(view.strides[d] for view in self._columns), False)
            for d, n in enumerate(first.target.shape)
            if n > 1
        ]
        dims = [d._replace(reduced=bool(self._reduction) and not d.strides[0]) for d in dims]
        if not first.scatters:  # There, the last write to a place must stay the last.
            dims.sort(key=lambda d: (d.reduced, -abs(d.strides[0]), -sum(map(abs, d.strides))))
        joined: list[_Dim] = []
        for dim in dims:
            if joined and joined[-1].strides == tuple(dim.size * step for step in dim.strides):
                dim = dim._replace(size=dim.size * joined.pop().size)
            joined.append(dim)
        return joined

    def _best_vectors(self, lanes: int) -> tuple[int, int]:
        """The dimension and the width that take the least time, compiling included.

        A vector may span several registers, which lets a sum run several chains at once.
        """
        work = sum(self._cost(view, set()) for each in self._writes for view in each.reads)
        work += sum(each.cost for each in self._writes)
        elements = math.prod(dim.size for dim in self._dims)
        outputs = math.prod(dim.size for dim in self._dims if not dim.reduced)
        scattered = bool(self._writes[0].lookups)

        def instructions(dim: _Dim, width: int) -> int:
            registers = -(-width // lanes)
            apart = sum(step not in (0, 1) for step in dim.strides)
            apart += scattered and any(dim.strides[2:])
            return (work + len(dim.strides) - apart) * registers + apart * (2 * width - 1)

        def time(choice: tuple[int, int]) -> float:
            dim, width = self._dims[choice[0]], choice[1]
            wide, single = instructions(dim, width), instructions(dim, 1)
            turns, rest = divmod(dim.size, width)
            least = 8 if self._reduction else 0  # An addition waits for the one before.
            row = turns * max(wide + 2, least) + rest * max(single + 2, least)
            folding = outputs * 2 * math.log2(width) * dim.reduced
            code = wide + single if rest else wide
            return (row * elements / dim.size + folding) / 2 + _COMPILE_COST * code

        widths = [2**power for power in range(7) if 2**power <= 4 * lanes]
        choices = [(i, w) for i, d in enumerate(self._dims) for w in widths if w <= d.size]
        return min(reversed(choices), key=time, default=(-1, 1))

    def _cost(self, view: View, seen: set[View]) -> int:
        if view in seen or view not in self._kernel.fused:
            return 0
        seen.add(view)
        own: int = view.value.steps[0].cost  # type: ignore[attr-defined]
        return own + sum(self._cost(each, seen) for each in self._kernel.fused[view])

    def _passes(self, depth: int, width: int) -> list[tuple[int, int, int, int]]:
        """The loops over one dimension: the first index, the turns, their step, and the width."""
        size = self._dims[depth].size
        if depth != self._along:
            return [(0, size, 1, width)]
        turns, rest = divmod(size, self._width)
        vectors = 0, turns, self._width, self._width
        return [vectors, (size - rest, rest, 1, 1)] if rest else [vectors]

    def _outer(self, indices: list[Index], width: int) -> None:
        """The loops over the elements of the targets."""
        depth = len(indices)
        if depth == len(self._dims) or self._dims[depth].reduced:
            self._store(indices, width)
            return
        for start, turns, step, wide in self._passes(depth, width):
            self.function.loop(
                turns,
                lambda i, s=(step, start), w=wide: self._outer([*indices, position([i, 1], s)], w),
            )

    def _inner(self, indices: list[Index], width: int, totals: Sequence[Lanes]) -> list[Lanes]:
        """The loops of a reduction. Of `totals`, vectors add to the first, numbers to the last."""
        assert self._reduction
        depth, totals = len(indices), list(totals)
        if depth == len(self._dims):
            which = 0 if width == totals[0].width else -1
            (value,) = self._values(indices, width)
            totals[which] = self._reduction.combine(totals[which], value)
            return totals
        for start, turns, step, wide in self._passes(depth, width):

            def turn(i: Index, *totals: Lanes, s: Any = (step, start), w: int = wide) -> Any:
                return self._inner([*indices, position([i, 1], s)], w, totals)

            totals = list(self.function.loop(turns, turn, *totals))
        return totals

    def _store(self, indices: list[Index], width: int) -> None:
        first = self._writes[0]
        if self._reduction:
            combine, identity = self._reduction
            start = self.function.constant(identity, first.target.dtype)
            if self._along < len(indices):
                values = self._inner(indices, width, [start.spread(width)])
            else:
                wide, single = self._inner(indices, 1, [start.spread(self._width), start])
                values = [combine(wide.fold(combine), single)]
            indices = [*indices, *[0] * (len(self._dims) - len(indices))]
        else:
            values = self._values(indices, width)
        for each, value in zip(self._writes, values, strict=True):
            array, (place, stride) = self._arrays[each.target], self._place(each.target, indices)
            if each.scatters:
                place = place + self._displacement(each, indices, 1, {})
                value = (
                    each.reduction.combine(array.load(place), value) if each.reduction else value
                )
            array.store(place, value, width, stride if width > 1 else 1)

    def _place(self, view: View, indices: list[Index]) -> tuple[Index, int]:
        """Where the first lane of a view is, and how far apart the lanes are."""
        strides = [dim.strides[self._columns[view]] for dim in self._dims]
        return position(indices, strides), strides[self._along] if strides else 0

    def _values(self, indices: list[Index], width: int) -> list[Lanes]:
        """What each write stores. All is read before anything is written."""
        known = dict(self._fixed)
        if (first := self._writes[0]).lookups and not first.scatters:
            place, stride = self._place(first.reads[0], indices)
            place = place + self._displacement(first, indices, width, known)
            return [self._arrays[first.reads[0]].load(place, width, stride)]
        results = []
        for each in self._writes:
            reads = each.reads[:1] if each.scatters else each.reads
            operands = [self._value(view, indices, width, known) for view in reads]
            results.append(each.formula(self.function, *operands))
        return results

    def _value(self, view: View, indices: list[Index], width: int, known: dict[View, Lanes]) -> Any:
        if view in known:
            return known[view]
        f = self.function
        if view in self._kernel.fused:
            operands = [self._value(x, indices, width, known) for x in self._kernel.fused[view]]
            value = view.value.steps[0].formula(f, *operands)  # type: ignore[attr-defined]
        elif view.value is COUNTER:
            place, stride = self._place(view, indices)
            lanes = range(width if stride else 1)
            value = (
                f.join([f.constant(view.offset + i * stride, torch.int64) for i in lanes]) + place
            )
        else:
            source = self._kernel.moved.get(view, view)
            place, stride = self._place(source, indices)
            value = self._arrays[source].load(place, width, stride)
        return known.setdefault(view, value)

    def _displacement(self, step: Write, indices: list[Index], width: int, known: Any) -> Any:
        """The elements from index 0 to those that the lookups name, if they all exist."""
        found = []
        for lookup, view in zip(step.lookups, step.reads[1:], strict=True):
            index = self._value(view, indices, width, known).to(torch.int64)
            index = (index < 0).where(index + lookup.size, index) if lookup.wraps else index
            self.function.leave_if((index < 0) | (index >= lookup.size), Status.BAD_INDEX)
            found.append(index)
        return position(found, [lookup.stride for lookup in step.lookups])

    def _transposed(self, side: int) -> bool:
        """If the kernel only transposes, write it as squares that are turned in registers."""
        first, dims = self._writes[0], self._dims
        plain = first.formula is same and not (first.reduction or first.lookups)
        if not (plain and self.views == [first.target, first.reads[0]] and len(self._columns) == 2):
            return False
        across, down = (
            [d for d in dims if d.strides[i] == 1 and d.size % side == 0] for i in (0, 1)
        )
        if not across or not down or across[0] is down[0] or first.target.dtype.itemsize < 4:
            return False
        target, source = (self._arrays[view] for view in self.views)
        steps = [side if dim is across[0] or dim is down[0] else 1 for dim in dims]

        def loops(*indices: Index) -> None:
            if (depth := len(indices)) < len(dims):
                self.function.loop(dims[depth].size // steps[depth], lambda i: loops(*indices, i))
                return
            there, here = (
                position(indices, [d.strides[i] * n for d, n in zip(dims, steps, strict=True)])
                for i in (0, 1)
            )
            rows = [source.load(here + i * across[0].strides[1], side) for i in range(side)]
            for i, row in enumerate(_turned(rows)):
                target.store(there + i * down[0].strides[0], row, side)

        loops()
        return True


def _turned(rows: list[Lanes]) -> list[Lanes]:
    """The columns of a square, by swapping ever smaller blocks across the diagonal."""
    side = len(rows)
    for block in (side >> power for power in range(1, side.bit_length())):
        upper = [side + j - block if j & block else j for j in range(side)]
        for i in (i for i in range(side) if not i & block):
            a, b = rows[i], rows[i + block]
            rows[i], rows[i + block] = a.shuffle(upper, b), a.shuffle([j + block for j in upper], b)
    return rows
