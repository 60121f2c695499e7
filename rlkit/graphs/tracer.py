"""Trace a function that has state into a flat graph that has none."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from rlkit._keys import KeyPath, show
from rlkit._tensordicts import Leaves
from rlkit._torch import FakeTensorMode, identity, tree_map_only, use_mkldnn, uses_mkldnn
from rlkit._tracing import tracing
from rlkit.graphs.cuda.host import relocate
from rlkit.graphs.failure import Untraceable
from rlkit.graphs.layout import Geometry, dense_strides, is_weight, overlap
from rlkit.graphs.noise import Draw
from rlkit.graphs.recorder import NoPeeking, Recorder, no_validation
from rlkit.graphs.state import State

aten = torch.ops.aten
Code = Callable[[Sequence[Tensor]], Sequence[Tensor]]
"""What a trace is compiled to."""


@dataclass
class Trace:
    """A function as a flat graph, and how to wire it up.

    Indices point into the pool: the slots' tensors, then the input leaves, then `constants`,
    then the graph's results. The graph takes `pool[i] for i in arguments`, then the draws.
    """

    graph: fx.Graph
    examples: list[Tensor]  # a fake tensor for each of the graph's inputs
    uploads: list[int]  # those of the inputs that must first be copied from the host
    arguments: list[int]
    constants: list[Tensor]  # tensors that are in no slot, held by reference
    draws: list[Draw]
    generators: list[torch.Generator]  # all that it draws from, but the devices' own
    written: list[int]  # the arguments that change in place
    ties: list[tuple[int, int]]  # pairs that must be one tensor
    stores: list[tuple[int, int]]  # a slot, and what it is rebound to
    outputs: dict[KeyPath, int]

    @property
    def is_idle(self) -> bool:
        """Whether it only passes tensors on."""
        return not any(node.op == "call_function" for node in self.graph.nodes)

    def results(self) -> list[Geometry]:
        """The shapes and dtypes of the graph's results."""
        returned: Any = self.graph.output_node().args[0]
        return [node.meta["geometry"] for node in returned]

    def written_arguments(self) -> list[int]:
        """Where the tensors that change in place are among the graph's inputs."""
        return [self.arguments.index(place) for place in self.written]

    def fingerprint(self) -> str:
        """A digest of the whole computation."""
        inputs = [(t.shape, t.stride(), t.dtype, t.device) for t in self.examples]
        nodes = [(n.name, str(n.target), n.args, n.kwargs) for n in self.graph.nodes]
        return hashlib.sha256(repr((inputs, nodes)).encode()).hexdigest()


def trace(
    fn: Callable[[Leaves], Leaves],
    leaves: Leaves,
    state: State,
    walk: Callable[[], State],
    commit: KeyPath | None,
) -> Trace:
    """Trace `fn(leaves)`. It draws from the generators and leaves fakes in the slots: undo it."""
    recorder, slots = Recorder(), len(state.tensors)
    for key, value in leaves.items():
        if not isinstance(value, Tensor):
            raise Untraceable(f"its input {show(key)} is a {type(value).__name__}, not a tensor")
    given = [*state.tensors, *leaves.values()]
    strides = [dense_strides(tensor) for tensor in state.tensors]
    strides += [torch.empty(leaf.shape, device="meta").stride() for leaf in leaves.values()]

    with FakeTensorMode():
        seen = [
            recorder.admit(tensor, steps, real=is_weight(tensor))
            for tensor, steps in zip(given, strides, strict=True)
        ]
        for box, key, tensor in zip(state.boxes, state.keys, seen, strict=False):
            box[key] = tensor
        with recorder, NoPeeking(), no_validation(), _without_mkldnn(), tracing():
            returned = fn(dict(zip(leaves, seen[slots:], strict=True)))
        after = walk()
        if name := state.difference(after):
            raise Untraceable(f"it changes the Python value {name}")
        rebound = {i: tensor for i, tensor in enumerate(after.tensors) if tensor is not seen[i]}
        for key, value in returned.items():
            if not isinstance(value, Tensor):
                raise Untraceable(f"its output {show(key)} is not a tensor")

        written = [
            place
            for place, (fake, _) in recorder.inputs.items()
            if identity(fake.untyped_storage()) in recorder.written
        ]
        ties = _merge_aliases(recorder, written)
        written = [place for place in written if place not in dict(ties)]
        results: list[Tensor] = []

        def result(tensor: Tensor) -> int:
            """Results count down from -1 for now, since the pool before them may still grow."""
            results.append(tensor.detach().clone(memory_format=torch.contiguous_format))
            return -len(results)

        with recorder, torch.no_grad():
            if commit is not None:
                rebound = {i: t.where(returned[commit], seen[i]) for i, t in rebound.items()}
            # What merely moves from an input to an output or a slot does not enter the graph.
            places = {id(tensor): place for place, tensor in enumerate(seen)}
            stores = [
                (i, places[id(t)] if id(t) in places else result(t)) for i, t in rebound.items()
            ]
            kept = {*range(slots), *(place for _, place in stores)}
            places = {key: place for key, place in places.items() if place not in kept}
            for tensor in returned.values():
                if id(tensor) not in places:
                    places[id(tensor)] = result(tensor)
            outputs = {key: places[id(tensor)] for key, tensor in returned.items()}
        if commit is not None:
            _gate(recorder, written, recorder.node(returned[commit]))

    graph = recorder.graph
    graph.output([recorder.node(tensor) for tensor in results])
    for node in reversed(graph.nodes):
        if node.op == "call_function" and not node.users and not node.meta.get("writes"):
            graph.erase_node(node)
    arguments = [place for place, (_, node) in recorder.inputs.items() if node.users]
    inputs = [recorder.inputs[place] for place in arguments] + [d[1:] for d in recorder.draws]
    size = len(recorder.pool)
    graph, fakes = _tidy(graph, [node for _, node in inputs]), [fake for fake, _ in inputs]
    examples = relocate(graph, fakes, [*results, *(recorder.inputs[place][0] for place in written)])
    return Trace(
        graph=graph,
        examples=examples,
        uploads=[i for i, fake in enumerate(fakes) if fake is not examples[i]],
        arguments=arguments,
        constants=recorder.pool[len(given) :],
        draws=[draw for draw, _, _ in recorder.draws],
        generators=list(recorder.generators.values()),
        written=written,
        ties=ties,
        stores=[(slot, i if i >= 0 else size - i - 1) for slot, i in stores],
        outputs={key: i if i >= 0 else size - i - 1 for key, i in outputs.items()},
    )


@contextmanager
def _without_mkldnn() -> Iterator[None]:
    """Its LSTM keeps what the backward pass needs only in grad mode, in which no trace runs."""
    enabled = uses_mkldnn()
    use_mkldnn(False)
    try:
        yield
    finally:
        use_mkldnn(enabled)


def _merge_aliases(recorder: Recorder, written: Sequence[int]) -> list[tuple[int, int]]:
    """Make one input of those that are one tensor, if it is written. Others may part later."""
    ties: dict[int, int] = {}
    for place in written:
        for other, (_, node) in recorder.inputs.items():
            if place in ties or other == place or other in ties or not node.users:
                continue
            a, b = recorder.pool[place], recorder.pool[other]
            if a is b:
                node.replace_all_uses_with(kept := recorder.inputs[place][1])
                _rename_storage(recorder.graph, node.meta["geometry"], kept.meta["geometry"])
                ties[other] = place
            elif overlap(a, b):
                raise Untraceable("it writes to a tensor that shares memory with another it uses")
    return list(ties.items())


def _rename_storage(graph: fx.Graph, old: Geometry, new: Geometry) -> None:
    def renamed(each: Geometry) -> Geometry:
        return replace(each, storage=new.storage) if each.storage == old.storage else each

    for node in graph.nodes:
        node.meta["geometry"] = tree_map_only(Geometry, renamed, node.meta.get("geometry"))


def _gate(recorder: Recorder, written: Sequence[int], keep: fx.Node) -> None:
    """Give every written input its first value back, unless `keep` is true."""
    graph = recorder.graph
    for place in written:
        node = recorder.inputs[place][1]
        with graph.inserting_before():
            old = graph.call_function(aten.clone.default, (node,))
        chosen = graph.call_function(aten.where.self, (keep, node, old))
        given = graph.call_function(aten.copy_.default, (node, chosen))
        given.meta |= {"writes": True, "geometry": (geometry := node.meta["geometry"])}
        for new in (old, chosen):
            new.meta["geometry"] = replace(geometry, storage=-id(new))  # No real one is negative.


def _tidy(graph: fx.Graph, inputs: Sequence[fx.Node]) -> fx.Graph:
    """A copy with `inputs` first, and with names that depend on nothing but the computation."""
    tidy = fx.Graph()
    copies = {node: tidy.placeholder(f"input_{i}") for i, node in enumerate(inputs)}
    for node in graph.nodes:
        if node.op != "placeholder":
            args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            copies[node] = tidy.create_node(node.op, node.target, args, kwargs)
        if node in copies:
            copies[node].meta["geometry"] = node.meta.get("geometry")
    return tidy
