"""Write a function in LLVM's language with Python's operators.

Every function takes the address of some 64-bit words, which are its arguments, and returns a
`Status`. Pointers are spelled with their types, which both LLVM 15 and the newest can read.
"""

import operator
import struct
from collections.abc import Callable, Sequence
from enum import IntEnum
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch

TYPES = {
    torch.float32: "float", torch.float64: "double", torch.int64: "i64", torch.int32: "i32",
    torch.int16: "i16", torch.int8: "i8", torch.uint8: "i8", torch.bool: "i1",
}  # fmt: skip
"""The dtypes that kernels compute with. Any other they only copy, as an integer of its size."""

_UNSIGNED = (torch.uint8, torch.bool)
_WIDEST_SPAN = 4  # Up to this stride, one wide load and a shuffle beat a load for each lane.


class Status(IntEnum):
    """Why a function returned."""

    DONE = 0
    BAD_INDEX = 1
    ZERO_DIVISION = 2
    STOPPED = 3


def _type(dtype: torch.dtype, width: int = 1) -> str:
    name = TYPES.get(dtype) or f"i{8 * dtype.itemsize}"
    return name if width == 1 else f"<{width} x {name}>"


def _literal(number: Any, dtype: torch.dtype) -> str:
    if dtype.is_floating_point:
        with np.errstate(over="ignore"):
            rounded = float(np.float32(number) if dtype == torch.float32 else number)
        return "0x" + struct.pack(">d", rounded).hex()
    if dtype == torch.bool:
        return "true" if number else "false"
    half = 1 << (8 * dtype.itemsize - 1)
    return str((int(number) + half) % (2 * half) - half)


def _operator(real: str, signed: str, unsigned: str = "", logical: str = "") -> Any:
    """A method for the instruction that has these names for floats, integers and booleans."""

    def method(self: "Lanes", other: Any) -> "Lanes":
        a, b = self.f.alike(self, other)
        name = real if a.is_float else unsigned if unsigned and a.dtype in _UNSIGNED else signed
        name = logical if logical and a.dtype == torch.bool else name
        return a.f.emit(f"{name} {a}, {b.name}", torch.bool if "cmp" in name else a.dtype, a.width)

    return method


class Lanes:
    """A vector of `width` numbers. One of width 1 stands for the same number in every lane."""

    __slots__ = ("dtype", "f", "name", "width")

    def __init__(self, f: "Function", name: str, dtype: torch.dtype, width: int = 1) -> None:
        self.f, self.name, self.dtype, self.width = f, name, dtype, width

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def type(self) -> str:
        return _type(self.dtype, self.width)

    @property
    def is_float(self) -> bool:
        return self.dtype.is_floating_point

    __add__ = __radd__ = _operator("fadd", "add", logical="or")
    __mul__ = __rmul__ = _operator("fmul", "mul", logical="and")
    __sub__ = _operator("fsub", "sub")
    __truediv__ = _operator("fdiv", "sdiv", "udiv")  # Integers round towards zero.
    __mod__ = _operator("frem", "srem", "urem")  # It has the sign of the dividend.
    __and__, __or__, __xor__ = _operator("", "and"), _operator("", "or"), _operator("", "xor")
    __lshift__, __rshift__ = _operator("", "shl"), _operator("", "ashr", "lshr")
    __lt__ = _operator("fcmp olt", "icmp slt", "icmp ult")
    __le__ = _operator("fcmp ole", "icmp sle", "icmp ule")
    __gt__ = _operator("fcmp ogt", "icmp sgt", "icmp ugt")
    __ge__ = _operator("fcmp oge", "icmp sge", "icmp uge")
    eq, ne = _operator("fcmp oeq", "icmp eq"), _operator("fcmp une", "icmp ne")

    def __rsub__(self, other: Any) -> "Lanes":
        return self.f.constant(other, self.dtype) - self

    def __rtruediv__(self, other: Any) -> "Lanes":
        return self.f.constant(other, self.dtype) / self

    def __neg__(self) -> "Lanes":
        return self.f.emit(f"fneg {self}", self.dtype, self.width) if self.is_float else 0 - self

    def __invert__(self) -> "Lanes":
        return self ^ -1

    def __abs__(self) -> "Lanes":
        return self.intrinsic("fabs") if self.is_float else (self < 0).where(-self, self)

    def where(self, yes: Any, no: Any) -> "Lanes":
        """`yes` in the lanes that are true, and `no` in the others."""
        yes, no = self.f.alike(yes, no, width=self.width)
        return self.f.emit(f"select {self.spread(yes.width)}, {yes}, {no}", yes.dtype, yes.width)

    def to(self, dtype: torch.dtype) -> "Lanes":
        """The numbers as another dtype, converted as torch does it."""
        if dtype == self.dtype:
            return self
        if dtype == torch.bool:
            return self.ne(0)
        wider, unsigned = dtype.itemsize > self.dtype.itemsize, self.dtype in _UNSIGNED
        if self.is_float and dtype.is_floating_point:
            return self._cast("fpext" if wider else "fptrunc", dtype)
        if self.is_float:
            # What does not fit is undefined. Frozen, it is at least the same for every reader.
            whole = self._cast("fptosi", torch.int32 if dtype == torch.int32 else torch.int64)
            return self.f.emit(f"freeze {whole}", whole.dtype, self.width).to(dtype)
        if dtype.is_floating_point:
            return self._cast("uitofp" if unsigned else "sitofp", dtype)
        if wider or self.dtype == torch.bool:
            return self._cast("zext" if unsigned else "sext", dtype)
        return self._cast("bitcast" if dtype.itemsize == self.dtype.itemsize else "trunc", dtype)

    def bits_as(self, dtype: torch.dtype) -> "Lanes":
        """The same bits as another dtype."""
        return self._cast("bitcast", dtype)

    def _cast(self, how: str, dtype: torch.dtype) -> "Lanes":
        return self.f.emit(f"{how} {self} to {_type(dtype, self.width)}", dtype, self.width)

    def spread(self, width: int) -> "Lanes":
        """As a vector of that width."""
        if width == self.width:
            return self
        if self.name[0] != "%":
            return Lanes(self.f, f"<{', '.join([str(self)] * width)}>", self.dtype, width)
        text = f"insertelement {_type(self.dtype, width)} undef, {self}, i32 0"
        return self.f.emit(text, self.dtype, width).shuffle([0] * width)

    def shuffle(self, lanes: Sequence[int], other: "Lanes | None" = None) -> "Lanes":
        """These lanes, of this vector followed by `other`."""
        if len(lanes) == 1:
            text = f"extractelement {self}, i32 {lanes[0]}"
            return self if self.width == 1 else self.f.emit(text, self.dtype)
        mask = f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        return self.f.emit(f"shufflevector {self}, {other or self}, {mask}", self.dtype, len(lanes))

    def fold(self, combine: Callable[["Lanes", "Lanes"], "Lanes"]) -> "Lanes":
        """All lanes combined into one. The width is a power of two."""
        if (half := self.width // 2) == 0:
            return self
        return combine(self.shuffle(range(half)), self.shuffle(range(half, 2 * half))).fold(combine)

    def intrinsic(self, name: str, *others: Any) -> "Lanes":
        """One of LLVM's own functions of floats."""
        first, *rest = self.f.alike(self, *others)
        vector = f"v{first.width}" if first.width > 1 else ""
        return self.f.call(f"llvm.{name}.{vector}f{8 * self.dtype.itemsize}", first, *rest)

    def fma(self, factor: Any, addend: Any) -> "Lanes":
        """`self * factor + addend`, in one instruction where there is one."""
        return self.intrinsic("fmuladd", factor, addend)

    def libm(self, name: str, *others: Any) -> "Lanes":
        """A function of C's maths library, called for each lane."""
        given = self.f.alike(self, *others)
        if self.dtype == torch.float32:
            name += "f"
        lanes = range(given[0].width)
        return self.f.join([self.f.call(name, *(x.shuffle([i]) for x in given)) for i in lanes])


Index = Lanes | int


class Array(NamedTuple):
    """Memory that holds numbers of one dtype. A boolean is a byte there."""

    f: "Function"
    name: str
    dtype: torch.dtype

    def load(self, index: Index, width: int = 1, stride: int = 1) -> Lanes:
        """`width` numbers from `index` on, or those at a vector of indices."""
        loaded = self._load(index, width, stride)
        return loaded.ne(0) if self.dtype == torch.bool else loaded

    def _load(self, index: Any, width: int, stride: int) -> Lanes:
        if isinstance(index, Lanes) and index.width > 1:
            each = [index.shuffle([i]) + i * stride for i in range(index.width)]
            return self.f.join([self._load(one, 1, 1) for one in each])
        if width == 1 or stride in (0, 1):
            kind, width = _stored(self.dtype), width if stride else 1
            return self.f.emit(f"load {_type(kind, width)}, {self._at(index, width)}", kind, width)
        if 0 < stride <= _WIDEST_SPAN:
            span = (width - 1) * stride + 1
            return self._load(index, span, 1).shuffle(range(0, span, stride))
        return self.f.join([self._load(index + i * stride, 1, 1) for i in range(width)])

    def store(self, index: Index, value: Lanes, width: int = 1, stride: int = 1) -> None:
        """The inverse of `load`."""
        value = value.to(_stored(self.dtype))
        if stride == 1:
            self.f.lines.append(f"store {value.spread(width)}, {self._at(index, width)}")
            return
        for i in range(width):
            self.store(index + i * stride, value.shuffle([i]))

    def _at(self, index: Index, width: int) -> str:
        f, item, wanted = self.f, _type(_stored(self.dtype)), _type(_stored(self.dtype), width)
        position = index if isinstance(index, Lanes) else f"i64 {index}"
        pointer = f.name(f"getelementptr {item}, {item}* {self.name}, {position}")
        if width > 1:
            pointer = f.name(f"bitcast {item}* {pointer} to {wanted}*")
        return f"{wanted}* {pointer}, align 1"


def _stored(dtype: torch.dtype) -> torch.dtype:
    return torch.uint8 if dtype == torch.bool else dtype


class Function:
    """The instructions of one function, in the order in which they are asked for."""

    def __init__(self) -> None:
        self.lines = ["start:"]
        self.declarations: set[str] = set()
        self.words = Array(self, "%words", torch.int64)
        self._block, self._numbers = "start", count()

    def body(self) -> str:
        """The text. Functions that do the same have the same."""
        return "\n".join([*self.lines, "ret i64 0"])

    def name(self, instruction: str) -> str:
        """Add an instruction, and return the name of its result."""
        name = f"%v{next(self._numbers)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def emit(self, instruction: str, dtype: torch.dtype, width: int = 1) -> Lanes:
        """Add an instruction whose result is numbers."""
        return Lanes(self, self.name(instruction), dtype, width)

    def constant(self, number: Any, dtype: torch.dtype) -> Lanes:
        return Lanes(self, _literal(number, dtype), dtype)

    def alike(self, *values: Any, width: int = 1) -> list[Lanes]:
        """Lanes and Python numbers, as lanes of one width."""
        dtype = next(value.dtype for value in values if isinstance(value, Lanes))
        lanes = [v if isinstance(v, Lanes) else self.constant(v, dtype) for v in values]
        width = max(width, *(each.width for each in lanes))
        return [each.spread(width) for each in lanes]

    def join(self, numbers: Sequence[Lanes]) -> Lanes:
        """A vector of single numbers."""
        if len(numbers) == 1:
            return numbers[0]
        vector = Lanes(self, "undef", numbers[0].dtype, len(numbers))
        for i, number in enumerate(numbers):
            text = f"insertelement {vector}, {number}, i32 {i}"
            vector = self.emit(text, vector.dtype, vector.width)
        return vector

    def array(self, address: Lanes, dtype: torch.dtype = torch.int64) -> Array:
        """The memory at an address."""
        return Array(self, self.name(f"inttoptr {address} to {_type(_stored(dtype))}*"), dtype)

    def call(self, name: str, *arguments: Lanes) -> Lanes:
        """Call a named function that returns the type of its first argument."""
        first, types = arguments[0], ", ".join(each.type for each in arguments)
        self.declarations.add(f"declare {first.type} @{name}({types}) nounwind")
        text = f"call {first.type} @{name}({', '.join(map(str, arguments))})"
        return self.emit(text, first.dtype, first.width)

    def run(self, address: Lanes, words: Lanes) -> None:
        """Call another function like this one, and pass on its status unless it is done."""
        function = self.name(f"inttoptr {address} to i64 (i64*)*")
        status = self.emit(f"call i64 {function}(i64* {self.array(words).name})", torch.int64)
        self.leave_if(status.ne(0), status)

    def leave_if(self, condition: Lanes, status: Lanes | Status) -> None:
        """Return `status` if any lane of `condition` is true."""
        leave, stay = self._label(), self._label()
        result = status if isinstance(status, Lanes) else f"i64 {status.value}"
        self.lines.append(f"br {condition.fold(operator.or_)}, label %{leave}, label %{stay}")
        self.lines += [f"{leave}:", f"ret {result}"]
        self._begin(stay)

    def loop(self, turns: Index, body: Callable[..., Any], *carried: Lanes) -> Sequence[Lanes]:
        """`carried = body(i, *carried)` for `i` in `range(turns)`. Returns the last of them.

        If `turns` is not a constant, it is at least 1.
        """
        if isinstance(turns, int) and turns < 2:
            return (body(0, *carried) or ()) if turns else carried
        before, top, end = self._block, self._label(), self._label()
        self.lines.append(f"br label %{top}")
        self._begin(top)
        first, head = [self.constant(0, torch.int64), *carried], len(self.lines)
        # The phi instructions are filled in below, once the body has named their second inputs.
        i, *current = (self.emit("", each.dtype, each.width) for each in first)
        results = body(i, *current) or ()
        last = [i + 1, *(new.spread(old.width) for new, old in zip(results, carried, strict=True))]
        for line, (a, b) in enumerate(zip(first, last, strict=True), head):
            self.lines[line] += f"phi {a.type} [{a.name}, %{before}], [{b.name}, %{self._block}]"
        self.lines.append(f"br {last[0].ne(turns)}, label %{top}, label %{end}")
        self._begin(end)
        return last[1:]

    def _label(self) -> str:
        return f"b{next(self._numbers)}"

    def _begin(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self._block = label


def position(indices: Sequence[Index], strides: Sequence[int]) -> Index:
    """The sum of each index times its stride."""
    pairs = [(i, stride) for i, stride in zip(indices, strides, strict=True) if stride]
    known = sum(i * stride for i, stride in pairs if isinstance(i, int))
    terms = [i if stride == 1 else i * stride for i, stride in pairs if isinstance(i, Lanes)]
    if not terms:
        return known
    total: Lanes = sum(terms[1:], terms[0])
    return total + known if known else total
