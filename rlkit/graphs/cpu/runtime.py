"""The few native functions that call kernels in order, and in loops.

Like a kernel, each takes words and returns a status, so any of them can be a step of `sequence`.
"""

import ctypes
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

from rlkit.graphs.cpu.ir import Function, Index, Status
from rlkit.graphs.cpu.loading import Routine, load
from rlkit.graphs.cpu.target import host

Instruction = tuple[int, Sequence[int]]
"""The address of a function, and its words."""


class IndexOutOfRange(IndexError, RuntimeError):
    """torch raises the one for some operators, and the other for the rest."""


def raise_for(status: int) -> None:
    """Raise the error that a status stands for, if any."""
    where = "in compiled code. Pass compile=False to see the line."
    if status == Status.BAD_INDEX:
        raise IndexOutOfRange(
            "An index is out of range, an actor's scores or probabilities are not valid, or a "
            f"batch's steps are out of order, {where}"
        )
    if status == Status.ZERO_DIVISION:
        raise RuntimeError(f"An integer is divided by zero {where}")


def _words(f: Function, count: int) -> list[Any]:
    return [f.words.load(i) for i in range(count)]


def _sequence(f: Function) -> None:
    """Words: a count, then so many pairs of a function and its words."""
    f.loop(f.words.load(0), lambda i: f.run(f.words.load(2 * i + 1), f.words.load(2 * i + 2)))


def _enter(f: Function) -> None:
    """Words: the address of a header, then those of the tensors.

    The header has a function and its words; a count; and so many triples, each of which says that
    some word is to hold the address of a tensor plus an offset.
    """
    header = f.array(f.words.load(0))

    def patch(i: Index) -> None:
        word, tensor, offset = (header.load(3 * i + j) for j in (3, 4, 5))
        f.array(word).store(0, f.words.load(tensor + 1) + offset)

    f.loop(header.load(2), patch)
    f.run(header.load(0), header.load(1))


def _at_turn(f: Function) -> None:
    """Words: the turn, a function, a count, and three arrays: its words, their bases and steps."""
    turn, function, count, words, bases, steps = _words(f, 6)
    now, to, start, step = f.array(turn).load(0), f.array(words), f.array(bases), f.array(steps)
    f.loop(count, lambda i: to.store(i, start.load(i) + now * step.load(i)))
    f.run(function, words)


def _copy(f: Function) -> None:
    """Words: the target, the source and the bytes."""
    f.call("memmove", *_words(f, 3))


def _stop_if(f: Function) -> None:
    """Words: some booleans, their count, and the value of any of them at which to stop."""
    flags, count, wanted = _words(f, 3)
    array, value = f.array(flags, torch.bool), wanted.ne(0)
    f.loop(count, lambda i: f.leave_if(array.load(i).eq(value), Status.STOPPED))


def _next_turn(f: Function) -> None:
    """Words: the turn."""
    turn = f.array(f.words.load(0))
    turn.store(0, turn.load(0) + 1)


def _repeat(f: Function) -> None:
    """Words: a count, a function and its words."""
    count, function, words = _words(f, 3)
    f.loop(count, lambda _: f.run(function, words))


@cache
def _routines() -> dict[str, Routine]:
    writers = [_sequence, _enter, _at_turn, _copy, _stop_if, _next_turn, _repeat]
    functions = [Function() for _ in writers]
    for writer, function in zip(writers, functions, strict=True):
        writer(function)
    names = (writer.__name__[1:] for writer in writers)
    return dict(zip(names, load(functions, host()), strict=True))


def address(name: str) -> int:
    """Where one of the functions above is. No count that it is given may be 0."""
    return _routines()[name].address


@cache
def caller(name: str) -> Callable[[bytes], int]:
    """One of them, to call with packed words. Other threads run meanwhile."""
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)(address(name))


class Words:
    """Words that stay at one `address`."""

    def __init__(self, words: Iterable[int]) -> None:
        self.array = np.array(list(words), np.int64)
        self.address: int = self.array.ctypes.data


class Instructions(Words):
    """The words of a `sequence`, followed by those of its instructions, which begin at `starts`."""

    def __init__(self, instructions: Sequence[Instruction]) -> None:
        count = len(instructions)
        super().__init__(
            [count, *[0] * 2 * count, *(w for _, words in instructions for w in words)]
        )
        ends = np.cumsum([1 + 2 * count, *(len(words) for _, words in instructions)])
        self.starts: list[int] = (self.address + 8 * ends[:-1]).tolist()
        self.array[1 : 1 + 2 * count : 2] = [function for function, _ in instructions]
        self.array[2 : 1 + 2 * count : 2] = self.starts
