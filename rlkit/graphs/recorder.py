"""Record the ATen operators that a function runs, on fake tensors, as an FX graph."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from operator import getitem
from typing import Any

import torch
from torch import Tensor, fx
from torch.distributions import Distribution
from torch.overrides import TorchFunctionMode

from rlkit._torch import (
    DispatchMode,
    FakeTensor,
    identity,
    tree_leaves,
    tree_map_only,
    validates,
    without_last_mode,
    without_modes,
)
from rlkit.graphs.failure import Untraceable
from rlkit.graphs.layout import Geometry, Strides, dense_strides
from rlkit.graphs.noise import DependsOnData, Draw, identity_of, is_random, split
from rlkit.graphs.schemas import by_name, written_by

aten = torch.ops.aten


class Recorder(DispatchMode):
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
        self.generators: dict[int, torch.Generator] = {}  # by their identity
        self.written: set[int] = set()  # storages
        self._drawn_inside: set[int] = set()  # the generators that the graph itself draws from

    def placeholder(self, like: Tensor, strides: Strides) -> tuple[Tensor, fx.Node]:
        fake = torch.empty_strided(like.shape, strides, dtype=like.dtype, device=like.device)
        node = self.graph.placeholder(f"input_{len(self.nodes)}")
        self.nodes[id(fake)], node.meta["geometry"] = (fake, node), Geometry.of(fake)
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
            with without_modes():
                strides = dense_strides(tensor)
            self.admit(tensor, strides, real=True)
        return self.inputs[self.places[id(tensor)]][0]

    def node(self, tensor: Tensor) -> fx.Node:
        return self.nodes[id(self.fake(tensor))][1]

    def noise(self, draw: Draw) -> Tensor:
        with without_modes():
            example = draw()
        with without_last_mode():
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
            with without_modes():
                number = None if args[0].ndim else args[0].item()
            if number is None:
                self.record(aten.clone.default, args, {}, result)
            else:
                options = {"dtype": result.dtype, "device": result.device}
                self.record(aten.full.default, ([], number), options, result)
            return result
        if torch.is_inference_mode_enabled():  # Autograd, which expands composites, is off.
            with self:
                if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        if torch.Tag.inplace_view in op.tags and id(self.fake(args[0])) in self.places:
            raise Untraceable(f"it changes the shape or memory of its state in place ({op})")
        args, kwargs = tree_map_only(Tensor, self.fake, (args, kwargs))
        if is_random(op, args, kwargs):
            return self._random(op, args, kwargs)
        result = op(*args, **kwargs)
        self.record(op, args, kwargs, result)
        return result

    def _random(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Draw before the graph runs where that is possible, and otherwise inside it."""
        source = identity_of(generator := by_name(op, args, kwargs).get("generator"))
        if generator is not None:
            self.generators[source] = generator
        # Once one draw is inside, those that follow it must be too, or their order would change.
        if source not in self._drawn_inside:
            with suppress(DependsOnData), self:
                return split(op, args, kwargs, self.noise)
        self._drawn_inside.add(source)
        # Fake kernels take no generator.
        result = op(
            *args, **{name: None if name == "generator" else x for name, x in kwargs.items()}
        )
        self.record(op, args, kwargs, result).meta["writes"] = True  # to the generator
        return result

    def record(
        self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
    ) -> fx.Node:
        written = [identity(tensor.untyped_storage()) for tensor in written_by(op, args, kwargs)]
        self.written.update(written)
        node = self.graph.call_function(op, *tree_map_only(Tensor, self.node, (args, kwargs)))
        node.meta["writes"] = bool(written)

        def track(value: Any, node: fx.Node) -> Any:
            geometry: Any = None
            if isinstance(value, Tensor):
                geometry = Geometry.of(value)
                if id(value) not in self.nodes or torch.Tag.inplace_view in op.tags:
                    self.nodes[id(value)] = value, node
            elif isinstance(value, tuple | list):
                call = self.graph.call_function
                geometry = [track(item, call(getitem, (node, i))) for i, item in enumerate(value)]
            node.meta["geometry"] = geometry
            return geometry

        track(result, node)
        return node


class NoPeeking(TorchFunctionMode):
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


@contextmanager
def no_validation() -> Iterator[None]:
    """Stop `torch.distributions` from checking its arguments, which reads their values."""
    before = validates(Distribution)
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(before)
