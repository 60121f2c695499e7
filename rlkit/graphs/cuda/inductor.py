"""Compile a trace for an accelerator with torch's Inductor."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor, fx

from rlkit._torch import HAS_TRITON, INDUCTOR, find
from rlkit.graphs.tracer import Code, Trace

_OPTIONS = {
    "size_asserts": False,  # A program checks its arguments itself.
    "emulate_precision_casts": True,  # Round as eager code does under autocast.
    "fallback_random": True,  # Draw the numbers that eager code draws.
    "deterministic": True,  # Choose no kernel by timing it, so that a resumed run rounds alike.
    "triton.autotune_pointwise": False,
}


def has_inductor() -> bool:
    """Whether Inductor can compile for a GPU here."""
    return bool(find(HAS_TRITON, bool)() and find(INDUCTOR))


def inductor(trace: Trace) -> Code:  # pragma: no cover
    """The trace as fused kernels."""
    examples = [
        torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device)
        for t in trace.examples
    ]
    graph = fx.Graph()  # Inductor's passes edit the graph that they are given.
    graph.output(graph.graph_copy(trace.graph, {}))
    for node in graph.nodes:
        node.meta = {}
    with warnings.catch_warnings(action="ignore"):  # Advice on TF32, and its own deprecations.
        module = fx.GraphModule({}, graph)
        function = find(INDUCTOR)(module, examples, config_patches=dict(_OPTIONS))
    return unaliased(lambda arguments: function(*arguments))


def unaliased(code: Code) -> Code:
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
