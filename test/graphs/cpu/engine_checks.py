"""Run a function on the engine and eagerly, and draw tensors that are hard on a compiler."""

import math
import platform
import random
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from rlkit.graphs.cpu import target
from rlkit.graphs.cpu.executable import Executable
from rlkit.graphs.state import State
from rlkit.graphs.tracer import trace

HOST = target.host()
# The second has the tiles and widths of AVX-512 on any processor, which splits its vectors.
TARGETS = [HOST, HOST._replace(vector_bytes=64, registers=32)]
if platform.machine().lower() in ("x86_64", "amd64"):
    TARGETS.append(target.Target(HOST.triple, "x86-64", "", 16, 16))
    if "+avx2" in HOST.features:
        TARGETS.append(target.Target(HOST.triple, "haswell", "", 32, 16))
TARGETS = list(dict.fromkeys(TARGETS))

FLOATS = [torch.float32, torch.float32, torch.float64]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]
DTYPES = [*FLOATS, *FLOATS, *INTEGERS, torch.bool]
ODD = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-40, -1e-40, 1.0, -1.0]


def traced(function, inputs):
    """The trace of a function from tensors to a list of them."""

    def on_leaves(leaves):
        return {(str(i),): x.clone() for i, x in enumerate(function(*leaves.values()))}

    leaves = {(str(i),): x for i, x in enumerate(inputs)}
    return trace(on_leaves, leaves, State([]), lambda: State([]), None)


def on_engine(function, inputs, targets=TARGETS):
    """For each target: its executable, the results, and the inputs afterwards."""
    made = traced(function, inputs)
    for each in targets:
        with mock.patch.object(target, "host", lambda each=each: each):
            code = Executable(made.graph)
        pool = [*(x.clone() for x in inputs), *made.constants]
        yield code, list(code([pool[i] for i in made.arguments])), pool[: len(inputs)]


def agrees(function, inputs, targets=TARGETS, tolerance=2e-5, blur=False):
    """Assert that the engine does as eager code. Returns the operators that it left to torch.

    With `blur`, NaN and the infinities count as one value.
    """
    after = [x.clone() for x in inputs]
    expected = [*(x.clone() for x in function(*after)), *after]
    for code, results, changed in on_engine(function, inputs, targets):
        left = code.torch_operators
        for got, want in zip([*results, *changed], expected, strict=True):
            if not want.is_floating_point():
                torch.testing.assert_close(got, want, rtol=0, atol=0)
                continue
            if blur:
                got, want = (x.where(x.isfinite(), math.nan) for x in (got, want))
            close = tolerance if want.dtype != torch.float64 else tolerance / 10
            torch.testing.assert_close(got, want, rtol=close, atol=close, equal_nan=True)
    return left


class Draws(random.Random):
    """Shapes, numbers and tensors. A tensor is a view, with any strides, of one of `bases`."""

    def __init__(self, seed):
        super().__init__(seed)
        self.bases = []

    def size(self):
        return 0 if self.random() < 0.02 else self.choice([1, 1, 2, 3, 5, 8, 8, 16, 19, 40])

    def shape(self, least=0):
        while True:
            shape = [self.size() for _ in range(self.randint(least, 3))]
            if math.prod(shape) < 3000:
                return shape

    def broadcastable(self, shape):
        tail = shape[self.choice([0, 0, self.randint(0, len(shape))]) :]
        return [1 if self.random() < 0.2 else n for n in tail]

    def dim(self, shape):
        return self.randrange(-max(1, len(shape)), max(1, len(shape)))

    def dims(self, shape):
        chosen = self.sample(range(len(shape)), self.randint(min(1, len(shape)), len(shape)))
        return [dim - len(shape) * self.flag() for dim in chosen]

    def flag(self):
        return self.random() < 0.5

    def number(self, dtype=torch.float32):
        whole = [0, 1, 2, 3, 7] + [-1, -2] * dtype.is_signed
        return self.choice(whole + [0.5, -0.5, 2.5] * dtype.is_floating_point)

    def values(self, count, dtype, bounds):
        generator = torch.Generator().manual_seed(self.getrandbits(32))
        if bounds or not dtype.is_floating_point:
            usual = (0, 2) if dtype == torch.bool else (-9 * dtype.is_signed, 10)
            values = torch.randint(*bounds or usual, (count,), generator=generator).to(dtype)
            odd = [] if bounds or dtype == torch.bool else [torch.iinfo(dtype).max]
        else:
            values, odd = 2 * torch.randn(count, generator=generator, dtype=dtype), ODD
        for _ in range(min(count // 2, 12) if odd and self.flag() else 0):
            values[self.randrange(count)] = self.choice(odd)
        return values

    def tensor(self, shape, dtype=torch.float32, bounds=None):
        """It may have gaps, be transposed or broadcast, or share memory with an earlier one."""
        order = list(range(len(shape)))
        if self.random() < 0.3:
            self.shuffle(order)
        strides, span = [0] * len(shape), self.choice([1, 1, 1, 1, 2, 5])
        for dim in reversed(order):
            if self.random() > 0.05:
                strides[dim], span = span, span * max(1, shape[dim]) + self.choice([0, 0, 0, 3])
        offset = self.choice([0, 0, 1, 7])
        fitting = [b for b in self.bases if b.dtype == dtype and len(b) >= offset + span]
        if fitting and not bounds and self.random() < 0.15:
            base = self.choice(fitting)
        else:
            self.bases.append(base := self.values(offset + span, dtype, bounds))
        return base.as_strided(shape, strides, offset)

    def indices(self, shape, size, negative=False):
        return self.tensor(shape, torch.int64, (-size * negative, max(1, size)))

    def calling(self, calls):
        """A function of the bases that makes each `(operator, arguments, keywords)`."""
        places = {id(base): i for i, base in enumerate(self.bases)}

        def describe(x):
            return Place(places[id(x._base)], x.shape, x.stride(), x.storage_offset())

        described = tree_map_only(torch.Tensor, describe, calls)

        def function(*bases):
            given = tree_map_only(Place, lambda place: place.within(bases), described)
            results = [op(*args, **kwargs) for op, args, kwargs in given]
            return [x for x in tree_leaves(results) if x is not None]

        return function


class Place:
    def __init__(self, base, *geometry):
        self.base, self.geometry = base, geometry

    def within(self, bases):
        return bases[self.base].as_strided(*self.geometry)
