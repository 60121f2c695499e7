"""What a native loop needs before it runs: the addresses of the state, and its noise."""

from collections.abc import Collection
from functools import partial
from operator import getitem
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.graph import increment_version

from rlkit.graphs.cpu.executable import addresses_of
from rlkit.graphs.cpu.values import plain, row_major
from rlkit.graphs.layout import Layout, describe
from rlkit.graphs.noise import uniform_sources
from rlkit.graphs.program import Program
from rlkit.graphs.state import State
from rlkit.graphs.tracer import Trace

_CPU = torch.device("cpu")


class Binding:
    """Writes the addresses of a program's lasting tensors into the words of a loop.

    Args:
        words: The words.
        places: For each word to fill in, the place of its tensor in the program's pool.
        copied: The places that the loop copies as plain bytes, which knows no strides.
    """

    def __init__(
        self,
        program: Program,
        words: NDArray[np.int64],
        places: dict[int, int],
        copied: Collection[int],
    ) -> None:
        self._program, self._words = program, words
        self._places = sorted(set(places.values()))
        self._filled = np.array(list(places), np.intp)
        self._picks = np.array([self._places.index(p) for p in places.values()], np.intp)
        trace = program.trace
        strides = {p: t.stride() for p, t in zip(trace.arguments, trace.examples, strict=False)}
        self._expected: list[Any] = []
        for p in self._places:
            shape, dtype = program.pool[p]
            steps = plain(shape, strides[p]) if p in strides else row_major(shape)
            usable = p not in copied or steps == row_major(shape)
            self._expected.append(usable and (shape, dtype, _CPU, program.needs_grad[p], steps))
        self._weights = [i for i, p in enumerate(self._places) if p in program.trained]
        self._state: State | None = None
        self._exact: Any = lambda *_: False  # A quick test that tensors are as those that fitted.
        self._addresses: list[int] = []

    def bind(self, state: State) -> bool:
        """Take the addresses of the state's tensors. False, if they are not as they must be."""
        if state is not self._state:
            self._locate(state)
        try:
            tensors = list(map(getitem, self._boxes, self._keys))
            if not self._program.of_idle_slots.fits(list(map(getitem, *self._idle))):
                return False
        except LookupError:
            return False
        if not self._exact(*tensors):
            if not self._fit(tensors):
                return False
            self._exact = Layout(tensors, strided=True).exact
        if (addresses := addresses_of(tensors)) != self._addresses:
            self._words[self._filled] = np.array(addresses, np.int64)[self._picks]
            self._addresses = addresses
        self._tensors = tensors  # They stay alive while it runs.
        return True

    def touch_weights(self) -> None:
        """After a run, so that autograd refuses a backward pass through their old values."""
        increment_version([self._tensors[i] for i in self._weights])

    def _locate(self, state: State) -> None:
        """Note where `state` keeps each tensor, as `boxes[i][keys[i]]`."""
        constants, idle = self._program.trace.constants, self._program.idle_slots
        first = len(self._program.pool) - len(constants)
        self._boxes = [state.boxes[p] if p < first else constants for p in self._places]
        self._keys = [state.keys[p] if p < first else p - first for p in self._places]
        self._idle = [state.boxes[i] for i in idle], [state.keys[i] for i in idle]
        self._state = state

    def _fit(self, tensors: list[Any]) -> bool:
        identities, written = list(map(id, tensors)), self._program.trace.written
        changed = (t for p, t in zip(self._places, tensors, strict=True) if p in written)
        return all(identities.count(id(t)) == 1 for t in changed) and self._expected == [
            (*describe(t), plain(t.shape, t.stride())) if isinstance(t, Tensor) else None
            for t in tensors
        ]


class NoiseTapes:
    """A tape for each draw of a trace."""

    def __init__(self, trace: Trace, turns: int) -> None:
        self._noise = [_rows_like(each, turns) for each in trace.examples[len(trace.arguments) :]]
        self.tapes = [
            noise.as_strided((turns, noise.stride(0)), (noise.stride(0), 1)).numpy()
            for noise in self._noise
        ]
        self._sources = uniform_sources(trace.draws)
        by_turn = zip(*(noise.unbind() for noise in self._noise), strict=True)
        self._draws = [
            partial(draw, out=row)
            for rows in by_turn
            for draw, row in zip(trace.draws, rows, strict=True)
        ]

    def draw(self, turn: int, count: int = 1) -> None:
        """Draw the noise of some turns, in the order in which eager code would."""
        if count > 1 and self._sources:
            for rows, source in zip(self._noise, self._sources, strict=True):
                rows[turn : turn + count].uniform_(generator=source)
            return
        each = len(self._noise)
        for draw in self._draws[turn * each : (turn + count) * each]:
            draw()


def _rows_like(example: Tensor, turns: int) -> Tensor:
    """A row for each turn, with the strides of `example`."""
    shape, strides = (turns, *example.shape), (example.numel(), *example.stride())
    with torch.inference_mode(False):  # It is written in any mode.
        return torch.empty_strided(shape, strides, dtype=example.dtype, device="cpu")
