"""Turn a trace into code that runs: with the engine on a CPU, and with Inductor elsewhere."""

import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from rlkit.graphs.cpu.executable import Executable
from rlkit.graphs.cpu.lowering import Unlowerable
from rlkit.graphs.tracer import Trace

Code = Callable[[Sequence[Tensor]], Sequence[Tensor]]

_INDUCTOR_OPTIONS = {
    "size_asserts": False,  # A program checks its arguments itself.
    "emulate_precision_casts": True,  # Round as eager code does under autocast.
    "fallback_random": True,  # Draw the numbers that eager code draws.
}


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
        on_cpu = all(example.is_cpu for example in trace.examples)
        idle = not any(node.op == "call_function" for node in trace.graph.nodes)
        return interpret(trace) if on_cpu or idle else _unaliased(_inductor(trace))


def _inductor(trace: Trace) -> Code:  # pragma: no cover
    examples = [
        torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device)
        for t in trace.examples
    ]
    graph = fx.Graph()  # Inductor's passes edit the graph that they are given.
    graph.output(graph.graph_copy(trace.graph, {}))
    for node in graph.nodes:
        node.meta = {}
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # Inductor's own
        from torch._inductor.compile_fx import compile_fx

        module = fx.GraphModule({}, graph)
        function: Any = compile_fx(module, examples, config_patches=dict(_INDUCTOR_OPTIONS))
    return lambda arguments: function(*arguments)


def _unaliased(code: Code) -> Code:
    """Copy the results that share memory with an argument or with each other.

    Inductor drops copies that it finds needless. Which ones is fixed, so the first call shows it.
    """
    shared: list[int] | None = None

    def run(arguments: Sequence[Tensor]) -> Sequence[Tensor]:
        nonlocal shared
        results = list(code(arguments))
        if shared is None:
            memory = [tensor.untyped_storage().data_ptr() for tensor in (*arguments, *results)]
            first = len(arguments)
            shared = [i for i in range(len(results)) if memory.index(memory[first + i]) < first + i]
        for i in shared:
            results[i] = results[i].clone()
        return results

    return run
