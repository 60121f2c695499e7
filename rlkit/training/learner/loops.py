"""Several of a learner's updates in one native call."""

from collections.abc import Callable, Hashable
from typing import Any

import torch

from rlkit._keys import Path
from rlkit._tensordicts import Leaves
from rlkit.graphs import Graph
from rlkit.graphs.loops import Call, Loop, most_turns, tape
from rlkit.graphs.program import Program


class UpdateLoops:
    """A loop for each program of a graph. It ends after an update whose `commit` is false."""

    def __init__(self, commit: Path) -> None:
        self._commit = commit

    def run(
        self,
        graph: Graph,
        static: tuple[Hashable, ...],
        stack: Leaves,
        start: int,
        most: int,
        applied: Callable[[int], None],
    ) -> Leaves | None:
        """Update on up to `most` rows of `stack`, and return the outputs of the last update.

        `applied` is told how many there were, even on Ctrl-C. None means that nothing was done.
        """
        state, programs = graph._compiled_for(stack, *static)
        kinds = [(leaf.shape[1:], leaf.dtype) for leaf in stack.values()]
        program = next((p for p in programs if p.pool[p.slots :][: len(kinds)] == kinds), None)
        if not program or any(leaf.requires_grad or not leaf.is_cpu for leaf in stack.values()):
            return None
        if not (made := program.loops.get(self) or self._make(program)):
            return None
        loop, call, whole = made
        call.own(state)
        if not call.bind(state):
            return None
        count = min(most, loop.turns)
        for path, rows in call.inputs.items():
            if path not in program.unread:
                rows[:count] = stack[path].numpy()[start : start + count]
        call.draw(0, count)
        loop.counter.array[0] = 0
        try:
            whole.run(0, count)
        finally:
            call.touch_weights()
            graph._calls += loop.turn
            applied(loop.turn)
        last = min(loop.turn, count - 1)
        return {key: torch.from_numpy(rows[last, ...].copy()) for key, rows in call.outputs.items()}

    def _make(self, program: Program) -> Any:
        if not (turns := most_turns(program)):
            return None
        loop, kinds = Loop(turns), program.pool[program.slots :]
        inputs = {key: tape(kind, turns) for key, kind in zip(program.keys, kinds, strict=False)}
        call = Call(loop, program, inputs, {})
        whole = call + loop.stop_if(call.outputs[self._commit], False) + loop.next_turn
        program.loops[self] = loop, call, whole
        return loop, call, whole
