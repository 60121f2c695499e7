"""Run CPU programs turn after turn, on arrays whose addresses are bound once.

A tape is a NumPy array whose first axis is the turn. A program reads its inputs from tapes and
writes its outputs to tapes, so a turn needs no tensor to be made, and many turns only one call.
"""

import struct
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rlkit._keys import KeyPath
from rlkit.graphs.binding import Binding, NoiseTapes
from rlkit.graphs.cpu import runtime
from rlkit.graphs.cpu.executable import Executable
from rlkit.graphs.cpu.ir import TYPES, Status
from rlkit.graphs.program import Program
from rlkit.graphs.state import State

Tapes = dict[KeyPath, NDArray[Any]]

_MOST_TURNS, _MOST_BYTES = 128, 1 << 24
_MOST_WORK = 1 << 31  # Multiplications in one native call: about as long as Ctrl-C may wait.


def most_turns(*programs: Program) -> int:
    """How long a loop over these programs may be, or 0 if they cannot run in one."""
    size = work = 1
    for program in programs:
        code, trace, pool = program.code, program.trace, program.pool
        if not (isinstance(code, Executable) and code.whole) or trace.ties or program.replay:
            return 0
        inputs = range(program.slots, program.slots + len(program.keys))
        moving: list[Any] = [*(pool[place] for place in inputs), *code.results]
        moving += trace.examples[len(trace.arguments) :]
        if any(place in inputs for place in trace.written) or {t.dtype for t in moving} - {*TYPES}:
            return 0
        size, work = size + sum(map(_bytes, moving)), work + code.work
    return max(1, min(_MOST_TURNS, _MOST_BYTES // size, _MOST_WORK // work))


def tape(like: Any, turns: int) -> NDArray[Any]:
    """A row for each turn, of the shape and dtype of `like`."""
    return torch.zeros(turns, *like.shape, dtype=like.dtype, device="cpu").numpy()


def every_turn(array: NDArray[Any], turns: int) -> NDArray[Any]:
    """A tape whose rows are all this one array."""
    return np.broadcast_to(array, (turns, *array.shape))


def _bytes(like: Any) -> int:
    return int(like.shape.numel() * like.dtype.itemsize)


class _Slot(NamedTuple):
    """A word that holds the address of the tensor at a place of the pool."""

    place: int


Word = NDArray[Any] | _Slot | int
"""A tape stands for the address of its row of the turn."""
_Copy = tuple[Word, Word, int]  # the target, the source and the bytes


class Loop:
    """Makes the parts of a loop of up to `turns` turns."""

    def __init__(self, turns: int) -> None:
        self.turns, self.counter = turns, runtime.Words([0])
        self.next_turn = self._part("next_turn", self.counter.address)

    @property
    def turn(self) -> int:
        """The turn at which the last run ended."""
        return int(self.counter.array[0])

    def copy(self, target: NDArray[Any], source: NDArray[Any]) -> "Part":
        """`target[turn] = source[turn]`."""
        assert (target.shape[1:], target.dtype) == (source.shape[1:], source.dtype)
        return self._part("copy", target, source, source[:1].nbytes)

    def stop_if(self, flags: NDArray[np.bool_], value: bool = True) -> "Part":
        """End the run if any of `flags[turn]`, of which there is at least one, has that value."""
        return self._part("stop_if", flags, flags[:1].size, value)

    def _part(self, name: str, *words: Word) -> "Part":
        return Part(self, [_Step(self, [(name, words)])])


class _Step:
    """Functions of the runtime, whose words are `bases + turn * steps`."""

    def __init__(self, loop: Loop, calls: Sequence[tuple[str, Sequence[Word]]]) -> None:
        code = runtime.Instructions([(runtime.address(f), [0] * len(words)) for f, words in calls])
        bases, steps = runtime.Words(code.array), runtime.Words(0 * code.array)
        self.bases = bases.array
        self._keep_alive = calls, code, bases, steps  # Native code has only their addresses.
        self.slots: dict[int, int] = {}  # the place for each word that `Call.bind` fills in
        for start, (_, words) in zip(code.starts, calls, strict=True):
            for i, word in enumerate(words, (start - code.address) // 8):
                if isinstance(word, np.ndarray):
                    assert len(word) >= loop.turns
                    assert word[0, ...].flags.c_contiguous
                    bases.array[i], steps.array[i] = word.ctypes.data, word.strides[0]
                elif isinstance(word, _Slot):
                    self.slots[i] = word.place
                else:
                    bases.array[i] = word
        arrays = len(code.array), code.address, bases.address, steps.address
        given = loop.counter.address, runtime.address("sequence"), *arrays
        self.instruction: runtime.Instruction = runtime.address("at_turn"), given


class Part:
    """Steps that run in one native call. Parts add up."""

    def __init__(self, loop: Loop, steps: list[_Step], codes: Sequence[Executable] = ()) -> None:
        self._loop, self._steps, self._codes = loop, steps, list(codes)
        self._locks: list[Any] = [code.lock for code in codes] or [nullcontext()]
        assert len(self._locks) <= 2  # `run` takes the first and the last. They are reentrant.
        self._code = runtime.Instructions([step.instruction for step in steps])
        self._function = runtime.address("sequence"), self._code.address
        self._pack, self._repeat = struct.Struct("3q").pack, runtime.caller("repeat")

    def __add__(self, other: "Part") -> "Part":
        return Part(self._loop, self._steps + other._steps, self._codes + other._codes)

    def run(self, turn: int, count: int = 1) -> bool:
        """Run `count` times from `turn` on. Returns false if a `stop_if` ended that."""
        assert 0 <= turn < turn + count <= self._loop.turns
        self._loop.counter.array[0] = turn
        with self._locks[0], self._locks[-1]:
            status = self._repeat(self._pack(count, *self._function))
        if status:
            runtime.raise_for(status)
        return status != Status.STOPPED


class Call(Part):
    """A program between tapes. It makes those of the `outputs` that it is not given.

    Before each run, `bind` it to the state and `draw` its noise. Compiled code cannot put a new
    tensor into a slot, so it overwrites the one that is there: `own` those first, and again
    whenever other code may have seen them.
    """

    def __init__(self, loop: Loop, program: Program, inputs: Tapes, outputs: Tapes) -> None:
        code: Any = program.code
        trace, pool, turns = program.trace, [*program.pool, *code.results], loop.turns
        self.program, self.inputs = program, {key: inputs[key] for key in program.keys}
        self.outputs = {key: tape(pool[place], turns) for key, place in trace.outputs.items()}
        self.outputs |= outputs
        self._noise = NoiseTapes(trace, turns)

        tapes, copies = self._route(pool, turns)
        read = range(program.slots, program.slots + len(program.keys))
        tensors: list[Word] = [tapes[p] if p in read else _Slot(p) for p in trace.arguments]
        tensors += self._noise.tapes
        tensors += [tapes[place] for place in range(len(program.pool), len(pool))]
        enter = [code.whole.header.address, *(tensors[i] for i in code.whole.slots)]
        calls = [("enter", enter), *(("copy", words) for words in copies if words[2])]
        super().__init__(loop, [step := _Step(loop, calls)], [code])

        copied = {word.place for words in copies for word in words if isinstance(word, _Slot)}
        self._binding = Binding(program, step.bases, step.slots, copied)

    def _route(self, pool: list[Any], turns: int) -> tuple[dict[int, Any], list[_Copy]]:
        """The tape of each input and result by its place, and the copies that follow a turn.

        A result is written straight into the first output that it is. Further outputs, and slots
        that are rebound to it, get a copy.
        """
        program = self.program
        tapes: dict[int, Any] = dict(enumerate(self.inputs.values(), program.slots))
        copies: list[_Copy] = []
        for key, place in program.trace.outputs.items():
            if tapes.setdefault(place, self.outputs[key]) is not self.outputs[key]:
                assert _fits(self.outputs[key], pool[place])
                copies.append((self.outputs[key], tapes[place], _bytes(pool[place])))
        for slot, place in program.trace.stores:
            if place not in tapes:
                tapes[place] = every_turn(tape(pool[place], 1)[0, ...], turns)
                if place < program.slots:  # It is saved first, since another store may replace it.
                    copies.insert(0, (tapes[place], _Slot(place), _bytes(pool[place])))
            copies.append((_Slot(slot), tapes[place], _bytes(pool[place])))
        assert all(_fits(rows, pool[place]) for place, rows in tapes.items())
        return tapes, copies

    def bind(self, state: State) -> bool:
        """Take the addresses of the state's tensors. False, if they are not as they must be."""
        return self._binding.bind(state)

    def draw(self, turn: int, count: int = 1) -> None:
        """Draw the noise of some turns, in the order in which eager code would."""
        self._noise.draw(turn, count)

    def touch_weights(self) -> None:
        """After a run, so that autograd refuses a backward pass through their old values."""
        self._binding.touch_weights()

    def own(self, state: State) -> None:
        """Give each slot that the program rebinds a tensor that nothing else holds."""
        for slot, _ in self.program.trace.stores:
            box, key = state.boxes[slot], state.keys[slot]
            if isinstance(tensor := box[key], Tensor):
                box[key] = (
                    (tensor.detach() if tensor.requires_grad else tensor).clone().contiguous()
                )


def _fits(rows: NDArray[Any], like: Any) -> bool:
    return bool(rows.shape[1:] == like.shape and rows.itemsize == like.dtype.itemsize)
