"""A half of an update, bound to its arrays once so that each update costs one native call."""

from collections.abc import Hashable

import torch

from rlkit._tensordicts import Leaves
from rlkit.graphs import Graph
from rlkit.graphs.loops import Call, Loop, most_turns, tape


def bound_call(graph: Graph, stacked: Leaves, *static: Hashable) -> Call | None:
    """The graph's program for a row of these tensors, ready to run one turn at a time, or None."""
    state, programs = graph.programs(stacked, *static)
    kinds = [(leaf.shape[1:], leaf.dtype) for leaf in stacked.values()]
    program = next((p for p in programs if p.pool[p.slots :][: len(kinds)] == kinds), None)
    if not program or any(leaf.requires_grad or not leaf.is_cpu for leaf in stacked.values()):
        return None
    if bound_call not in program.loops:
        inputs = {key: tape(leaf[0], 1) for key, leaf in stacked.items()}
        made = Call(Loop(1), program, inputs, {}) if most_turns(program) else None
        program.loops[bound_call] = made
    if (call := program.loops[bound_call]) is None:
        return None
    call.own(state)
    return call if call.bind(state) else None


def outputs_of(call: Call) -> Leaves:
    """Copies of what it put out when it last ran."""
    return {key: torch.from_numpy(rows[0, ...].copy()) for key, rows in call.outputs.items()}
