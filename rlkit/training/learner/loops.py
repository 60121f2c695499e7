"""Several of a learner's updates in one native call, or as one CUDA graph."""

from contextlib import nullcontext
from typing import NamedTuple

import torch

from rlkit._tensordicts import Leaves, flatten, frame_of
from rlkit.data import Stack
from rlkit.graphs.cuda.loops import replay_turns
from rlkit.graphs.loops import Call, Loop, Part, most_turns, tape
from rlkit.graphs.program import Program
from rlkit.training.learner.update import FINITE, Update, raise_unless_finite


class _UpdateLoop(NamedTuple):
    """A program between tapes. `turn` calls it once, and ends the loop unless that was finite."""

    loop: Loop
    call: Call
    turn: Part


def run_updates(update: Update, stack: Stack) -> Leaves:
    """Update on each batch of `stack`, given `update.can_loop()`. Returns the latest outputs."""
    if stack.frame.groups:
        # Programs go by the order of a rebuilt batch, in which a group's entries lie together.
        first = stack.at(0)
        stack = Stack({path: stack.leaves[path] for path in flatten(first)}, frame_of(first))
    done, length = 0, stack.length
    outputs: Leaves = {}
    with update.graphs[0].pinned() if length > 1 else nullcontext():
        while done < length:
            before = update.count
            looped = _run_natively(update, stack, done, update.phases.unchanged_for(length - done))
            # A single update makes the program, if none fits yet.
            outputs |= update(stack.at(done)) if looped is None else looped
            done += max(1, update.count - before)
    return outputs


def _run_natively(update: Update, stack: Stack, start: int, most: int) -> Leaves | None:
    """Up to `most` updates from batch `start` on, or None if there is no program that can loop."""
    graph, leaves = update.graphs[0], stack.leaves
    state, programs = graph.programs(leaves, *update.static(stack.frame))
    kinds = [(leaf.shape[1:], leaf.dtype) for leaf in leaves.values()]
    program = next((p for p in programs if p.pool[p.slots :][: len(kinds)] == kinds), None)
    if not program or any(leaf.requires_grad for leaf in leaves.values()):
        return None
    if program.replay:
        rest = {key: leaf[start:] for key, leaf in leaves.items()} if start else leaves
        taken = replay_turns(program, state, rest, most, {})
        return taken and _settle(update, *taken)
    if not all(leaf.is_cpu for leaf in leaves.values()):
        return None
    if (made := program.loops.get(_UpdateLoop) or _make_loop(program)) is None:
        return None
    loop, call, turn = made
    call.own(state)
    if not call.bind(state):
        return None
    count = min(most, loop.turns)
    for key, rows in call.inputs.items():
        if key not in program.unread:
            rows[:count] = leaves[key].numpy()[start : start + count]
    call.draw(0, count)
    loop.counter.array[0] = 0
    try:
        turn.run(0, count)
    finally:  # Ctrl-C arrives once the native call has returned, and its updates must count.
        call.touch_weights()
        graph.calls += loop.turn
        update.record(loop.turn)
    last = min(loop.turn, count - 1)
    outputs = {key: torch.from_numpy(rows[last, ...].copy()) for key, rows in call.outputs.items()}
    if not outputs.pop(FINITE):
        raise_unless_finite(outputs)
    return outputs


def _settle(update: Update, count: int, outputs: Leaves) -> Leaves:
    """Count the updates of a CUDA graph, and return the outputs of the last."""
    update.graphs[0].calls += count
    update.check_later(outputs.pop(FINITE), outputs)
    update.record(count)
    return {key: rows[-1] for key, rows in outputs.items()}


def _make_loop(program: Program) -> _UpdateLoop | None:
    if not (turns := most_turns(program)):
        return None
    loop, kinds = Loop(turns), program.pool[program.slots :]
    inputs = {key: tape(kind, turns) for key, kind in zip(program.keys, kinds, strict=False)}
    call = Call(loop, program, inputs, {})
    turn = call + loop.stop_if(call.outputs[FINITE], False) + loop.next_turn
    made = program.loops[_UpdateLoop] = _UpdateLoop(loop, call, turn)
    return made
