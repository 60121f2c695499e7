"""Many turns of a captured program as one CUDA graph."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rlkit._keys import KeyPath
from rlkit._tensordicts import Leaves
from rlkit.graphs.cuda.replay import Replay
from rlkit.graphs.layout import with_strides
from rlkit.graphs.program import Program
from rlkit.graphs.state import State
from rlkit.graphs.tracer import Code, Trace

_MOST_TURNS = 128
_MOST_LENGTHS = 6  # Each length is a graph with its own memory.

Carried = Mapping[KeyPath, KeyPath]
"""For some inputs, the output that takes their place in the next turn."""


def replay_turns(
    program: Program, state: State, leaves: Leaves, most: int, carried: Carried, dim: int = 0
) -> tuple[int, Leaves] | None:
    """Call `program` up to `most` times in a row, or return None if it cannot loop on these.

    Inputs have a row for each turn, and outputs are stacked along `dim`. Those in `carried` are
    instead the first turn's, and the last one's. Returns the number of turns, and the outputs.
    """
    if program.replay is None:
        return None
    if _Loop not in program.loops:
        program.loops[_Loop] = _Loop(program, carried, dim) if _loops(program, carried) else None
    first = {key: leaf if key in carried else leaf[0] for key, leaf in leaves.items()}
    if not ((loop := program.loops[_Loop]) and (gathered := program.gather(state, first))):
        return None
    pool, given, arguments = gathered
    if arguments is not given and any(arguments[i] is not given[i] for i in program.lasting):
        return None
    turns = loop.length(most)
    for place, (key, leaf) in enumerate(leaves.items(), program.slots):
        pool[place] = leaf if key in carried or len(leaf) == turns else leaf[:turns]
    for i, mirror in program.mirrors:
        pool[program.trace.arguments[i]] = mirror(arguments[i])
    results = program.run(loop.replays[turns], [pool[place] for place in loop.places], pool)
    outputs = dict(zip(program.trace.outputs, results, strict=False))
    for (slot, _), value in zip(program.trace.stores, results[len(outputs) :], strict=True):
        state.boxes[slot][state.keys[slot]] = value
    return turns, outputs


def _loops(program: Program, carried: Carried) -> bool:
    """Whether each turn leaves what the next one expects, and none needs the host."""
    trace, inputs = program.trace, dict(enumerate(program.keys, program.slots))
    from_host = any(i not in program.lasting for i in trace.uploads)
    if trace.ties or from_host or inputs.keys() & trace.written:
        return False
    if not trace.outputs.keys() >= {*carried.values()}:
        return False
    kinds: list[Any] = [(tuple(shape), dtype) for shape, dtype in program.pool]
    kinds += [(g.shape, g.dtype) for g in trace.results()]
    fed = [(place, trace.outputs[carried[key]]) for place, key in inputs.items() if key in carried]
    return all(kinds[target] == kinds[source] for target, source in (*trace.stores, *fed))


class _Loop:
    """The graphs of one program, by their number of turns. They take the pool's `places`."""

    def __init__(self, program: Program, carried: Carried, dim: int) -> None:
        assert program.replay is not None
        trace, self._size = program.trace, len(program.pool)
        self._trace, self._code, self._capturing = trace, program.code, program.replay.capturing
        self._inputs = dict(enumerate(program.keys, program.slots))
        self._carried, self._dim = carried, dim
        passed_on = {*trace.outputs.values(), *(place for _, place in trace.stores)}
        self.places = sorted({*trace.arguments, *(p for p in passed_on if p < self._size)})
        self._lasting = [i for i, place in enumerate(self.places) if place not in program.transient]
        self.replays: dict[int, Replay] = {}

    def length(self, most: int) -> int:
        """The turns of the graph to use, which is made if there is room for one more."""
        most = min(most, _MOST_TURNS)
        if most not in self.replays and len(self.replays) >= _MOST_LENGTHS:
            most = max((turns for turns in self.replays if turns < most), default=1)
        if most not in self.replays:
            shared = self.places, self._size, self._inputs, self._carried, self._dim
            code = _unrolled(self._trace, self._code, most, *shared)
            self.replays[most] = Replay(code, self._lasting, (), self._capturing)
        return most


def _unrolled(
    trace: Trace,
    code: Code,
    turns: int,
    places: list[int],
    size: int,
    inputs: dict[int, KeyPath],
    carried: Carried,
    dim: int,
) -> Code:
    """From the tensors at `places` to the outputs, and then what the slots are rebound to."""
    strides = [example.stride() for example in trace.examples]
    fed = [(place, trace.outputs[carried[key]]) for place, key in inputs.items() if key in carried]
    stacked = [place for place, key in inputs.items() if key not in carried and place in places]

    def run(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        given = dict(zip(places, tensors, strict=True))
        pool, rows = dict(given), []
        for turn in range(turns):
            pool |= {place: given[place][turn] for place in stacked}
            arguments = map(with_strides, map(pool.__getitem__, trace.arguments), strides)
            pool |= enumerate(code([*arguments, *[draw() for draw in trace.draws]]), size)
            rows.append([pool[place] for place in trace.outputs.values()])
            # A slot gets a tensor of its own, since the next turn may write to it.
            stored = {s: pool[p].clone() if p < size else pool[p] for s, p in trace.stores}
            pool |= stored | {target: pool[source] for target, source in fed}
        outputs = [
            column[-1] if key in carried.values() else torch.stack(column, dim)
            for key, column in zip(trace.outputs, zip(*rows, strict=True), strict=True)
        ]
        return [*outputs, *(pool[slot] for slot, _ in trace.stores)]

    return run
