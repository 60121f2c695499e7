"""Record the ATen operators that a function runs, on fake tensors, as an FX graph."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from operator import getitem
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributions import Distribution
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from rlkit._keys import Path, show
from rlkit._tensordicts import Leaves
from rlkit._tracing import tracing
from rlkit.graphs.journal import written_by
from rlkit.graphs.layout import Strides, dense_strides, is_weight, overlap
from rlkit.graphs.noise import Draw, Untraceable, is_random, split
from rlkit.graphs.state import State

aten = torch.ops.aten


@dataclass
class Trace:
    """A function as a flat graph, and how to wire it up.

    Indices point into the pool: the slots' tensors, then the input leaves, then `constants`,
    then the graph's results. The graph takes `pool[i] for i in arguments`, then the draws.
    """

    graph: fx.Graph
    examples: list[Tensor]  # a fake tensor for each of the graph's inputs
    arguments: list[int]
    constants: list[Tensor]  # tensors that are in no slot, held by reference
    draws: list[Draw]
    written: list[int]  # the arguments that change in place
    ties: list[tuple[int, int]]  # pairs that must be one tensor
    stores: list[tuple[int, int]]  # a slot, and what it is rebound to
    outputs: dict[Path, int]

    def fingerprint(self) -> str:
        """A digest of the whole computation."""
        inputs = [(t.shape, t.stride(), t.dtype, t.device) for t in self.examples]
        nodes = [(n.name, str(n.target), n.args, n.kwargs) for n in self.graph.nodes]
        return hashlib.sha256(repr((inputs, nodes)).encode()).hexdigest()


class _Recorder(TorchDispatchMode):
    """Runs each operator on fake tensors and adds it to `graph`.

    Weights stay real above this mode, so that autograd and optimisers still know them. Here each
    real tensor is exchanged for a fake one that is an input of the graph.
    """

    def __init__(self) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self.nodes: dict[int, tuple[Tensor, fx.Node]] = {}
        self.inputs: dict[int, tuple[Tensor, fx.Node]] = {}  # by their place in the pool
        self.pool: list[Tensor] = []
        self.places: dict[int, int] = {}  # by the id of a stand-in or of a real tensor
        self.draws: list[tuple[Draw, Tensor, fx.Node]] = []
        self.written: set[int] = set()  # storages

    def placeholder(self, like: Tensor, strides: Strides) -> tuple[Tensor, fx.Node]:
        fake = torch.empty_strided(like.shape, strides, dtype=like.dtype, device=like.device)
        node = self.graph.placeholder(f"input_{len(self.nodes)}")
        self.nodes[id(fake)] = fake, node
        return fake, node

    def admit(self, tensor: Tensor, strides: Strides, *, real: bool) -> Tensor:
        """Add `tensor` to the pool. Returns what the traced function is to see in its place."""
        place = len(self.pool)
        self.pool.append(tensor)
        self.inputs[place] = fake, _ = self.placeholder(tensor, strides)
        self.places[id(fake)] = place
        if real:
            self.places[id(tensor)] = place
        return tensor if real else fake

    def fake(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, FakeTensor):
            return tensor
        if id(tensor) not in self.places:
            with _unfaked():
                strides = dense_strides(tensor)
            self.admit(tensor, strides, real=True)
        return self.inputs[self.places[id(tensor)]][0]

    def node(self, tensor: Tensor) -> fx.Node:
        return self.nodes[id(self.fake(tensor))][1]

    def noise(self, draw: Draw) -> Tensor:
        with _unfaked():
            example = draw()
        with torch.utils._python_dispatch._pop_mode_temporarily():
            fake, node = self.placeholder(example, example.stride())
        self.draws.append((draw, fake, node))
        return fake.clone()

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if op.namespace in ("prim", "profiler"):
            return op(*args, **kwargs)
        if op is aten.lift_fresh.default:  # `torch.tensor(...)`, whose value may be read again
            result = op(*args)
            self.record(aten.clone.default, args, {}, result)
            return result
        if torch.is_inference_mode_enabled():  # Autograd, which expands composites, is off.
            with self:
                if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        if torch.Tag.inplace_view in op.tags and id(self.fake(args[0])) in self.places:
            raise Untraceable(f"it changes the shape or memory of its state in place ({op})")
        args, kwargs = tree_map_only(Tensor, self.fake, (args, kwargs))
        if is_random(op, args, kwargs):
            with self:
                return split(op, args, kwargs, self.noise)
        result = op(*args, **kwargs)
        self.record(op, args, kwargs, result)
        return result

    def record(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        written = [tensor.untyped_storage()._cdata for tensor in written_by(op, args, kwargs)]
        self.written.update(written)
        node = self.graph.call_function(op, *tree_map_only(Tensor, self.node, (args, kwargs)))
        node.meta["writes"] = bool(written)

        def track(value: Any, node: fx.Node) -> None:
            if isinstance(value, Tensor):
                self.nodes.setdefault(id(value), (value, node))
            elif isinstance(value, tuple | list):
                for i, item in enumerate(value):
                    track(item, self.graph.call_function(getitem, (node, i)))

        track(result, node)


class _NoPeeking(TorchFunctionMode):
    """Refuses the ways of reaching a tensor that go around the dispatcher."""

    _REFUSED: Any = {  # noqa: RUF012
        **dict.fromkeys([Tensor.numpy, Tensor.__array__], "converts a tensor to NumPy"),
        Tensor.tolist: "converts a tensor to a list",
        Tensor.data.__set__: "assigns to a tensor's .data",  # type: ignore[attr-defined]
        **dict.fromkeys(
            [Tensor.backward, torch.autograd.backward, Tensor.grad.__get__, Tensor.grad.__set__],  # type: ignore[union-attr]
            "uses .backward() or .grad, where a graph needs torch.autograd.grad",
        ),
    }

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func in self._REFUSED:
            raise Untraceable(f"it {self._REFUSED[func]}")
        listed = (
            func in (torch.tensor, torch.as_tensor) and args and isinstance(args[0], list | tuple)
        )
        if listed and any(isinstance(item, Tensor) for item in tree_leaves(args[0])):
            raise Untraceable("it builds a tensor from a list of tensors, not with torch.stack")
        return func(*args, **(kwargs or {}))


_unfaked = torch.utils._python_dispatch._disable_current_modes


@contextmanager
def _no_validation() -> Iterator[None]:
    before = Distribution._validate_args
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(before)


def trace(
    fn: Callable[[Leaves], Leaves],
    leaves: Leaves,
    state: State,
    walk: Callable[[], State],
    commit: Path | None,
) -> Trace:
    """Trace `fn(leaves)`. It draws from the generators and leaves fakes in the slots: undo it."""
    recorder, slots = _Recorder(), len(state.tensors)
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
        with recorder, _NoPeeking(), _no_validation(), tracing():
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
            if fake.untyped_storage()._cdata in recorder.written
        ]
        ties = _merge_aliases(recorder, written)
        written = [place for place in written if place not in dict(ties)]
        results: list[Tensor] = []

        def result(tensor: Tensor) -> int:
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
    return Trace(
        graph=_tidy(graph, [node for _, node in inputs]),
        examples=[fake for fake, _ in inputs],
        arguments=arguments,
        constants=recorder.pool[len(given) :],
        draws=[draw for draw, _, _ in recorder.draws],
        written=written,
        ties=ties,
        stores=[(slot, i if i >= 0 else size - i - 1) for slot, i in stores],
        outputs={key: i if i >= 0 else size - i - 1 for key, i in outputs.items()},
    )


def _merge_aliases(recorder: _Recorder, written: Sequence[int]) -> list[tuple[int, int]]:
    """Make one input of those that are one tensor, if it is written. Others may part later."""
    ties: dict[int, int] = {}
    for place in written:
        for other, (_, node) in recorder.inputs.items():
            if place in ties or other == place or other in ties:
                continue
            a, b = recorder.pool[place], recorder.pool[other]
            if a is b:
                node.replace_all_uses_with(recorder.inputs[place][1])
                ties[other] = place
            elif node.users and overlap(a, b):
                raise Untraceable("it writes to a tensor that shares memory with another it uses")
    return list(ties.items())


def _gate(recorder: _Recorder, written: Sequence[int], keep: fx.Node) -> None:
    """Give every written input its first value back, unless `keep` is true."""
    graph = recorder.graph
    for place in written:
        node = recorder.inputs[place][1]
        with graph.inserting_before():
            old = graph.call_function(aten.clone.default, (node,))
        chosen = graph.call_function(aten.where.self, (keep, node, old))
        graph.call_function(aten.copy_.default, (node, chosen)).meta["writes"] = True


def _tidy(graph: fx.Graph, inputs: Sequence[fx.Node]) -> fx.Graph:
    """A copy with `inputs` first, and with names that depend on nothing but the computation."""
    tidy = fx.Graph()
    copies = {node: tidy.placeholder(f"input_{i}") for i, node in enumerate(inputs)}
    for node in graph.nodes:
        if node.op != "placeholder":
            args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            copies[node] = tidy.create_node(node.op, node.target, args, kwargs)
    return tidy
