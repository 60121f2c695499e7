"""Turn a trace into code that runs: with the engine on a CPU, and with Inductor on a GPU."""

import os
from collections.abc import Sequence
from typing import Any

from torch import Tensor, fx

from rlkit.graphs.cpu.executable import Executable
from rlkit.graphs.cpu.lowering import Unlowerable
from rlkit.graphs.cuda.inductor import has_inductor, inductor
from rlkit.graphs.tracer import Code, Trace


def only_traces() -> bool:
    """Whether `RLKIT_BACKEND` asks for traces to be run without compiling them."""
    name = os.environ.get("RLKIT_BACKEND")
    if name and name != "trace":
        raise ValueError(f'RLKIT_BACKEND is {name!r}. Unset it, or set it to "trace".')
    return bool(name)


def interpret(trace: Trace) -> Code:
    """Run the traced operators one by one."""
    *nodes, output = trace.graph.nodes
    last_reader = {read: node for node in trace.graph.nodes for read in node.all_input_nodes}

    def run(arguments: Sequence[Tensor]) -> Any:
        values: dict[fx.Node, Any] = dict(zip(nodes, arguments, strict=False))
        for node in nodes[len(arguments) :]:
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = node.target(*args, **kwargs)
            for read in node.all_input_nodes:
                if last_reader[read] is node:
                    del values[read]
        return list(fx.map_arg(output.args[0], values.__getitem__))

    return run


def compiled(trace: Trace) -> Code:
    """The fastest code for `trace` on its device."""
    try:
        return Executable(trace.graph)
    except Unlowerable:
        on_gpu = any(example.is_cuda for example in trace.examples)
        fuses = on_gpu and not trace.is_idle and has_inductor()
        return inductor(trace) if fuses else interpret(trace)
