"""Turn a trace, whose operators alias and overwrite memory, into values that never change.

Each of torch's storages has a content, which is a view of some value. A tensor is read through
that, and a write gives the storage another content. So no later pass has to think about aliases.
"""

from dataclasses import dataclass
from functools import cache
from operator import getitem
from typing import Any, NamedTuple

import torch
from torch import fx

from rlkit._torch import schema_of
from rlkit.graphs.cpu.ir import TYPES
from rlkit.graphs.cpu.rules import RULES, LeftToTorch
from rlkit.graphs.cpu.values import (
    Call,
    Shape,
    Value,
    View,
    blank,
    copied,
    is_dense,
    laid_out,
    plain,
    row_major,
    same,
    through,
    write,
)
from rlkit.graphs.layout import Geometry
from rlkit.graphs.noise import is_random
from rlkit.graphs.schemas import by_name, written_names


class Unlowerable(Exception):
    """The trace has tensors that are not plain arrays, such as sparse or complex ones."""


@dataclass
class Lowered:
    """The whole of each input and of each result, and the last content of inputs that change."""

    inputs: list[View]
    results: list[View]
    changes: list[tuple[View, View]]
    drawn: list[Value]
    """What random operators give. They move a generator, so they run even if it is not used."""


class _Storage(NamedTuple):
    content: View
    strides: Shape  # those with which torch would have laid the content out


def lower(graph: fx.Graph) -> Lowered:
    """The values of a traced graph."""
    memory = _Memory()
    given = [node.meta["geometry"] for node in graph.nodes if node.op == "placeholder"]
    inputs = [memory.define(g, blank(g.shape, g.dtype, g.strides)) for g in given]
    for node in graph.nodes:
        if node.op == "call_function" and node.target is not getitem:
            memory.run(node.target, by_name(node.target, *_geometries(node)), node.meta["geometry"])
    (returned,), _ = _geometries(graph.output_node())
    results = [memory.read(g) for g in returned]
    last = [(view, memory.read(g)) for view, g in zip(inputs, given, strict=True) if view.numel]
    return Lowered(
        inputs,
        [copied(v, row_major(v.shape)) if v.numel else blank(v.shape, v.dtype) for v in results],
        [(view, content) for view, content in last if content != view],
        memory.drawn,
    )


def _geometries(node: fx.Node) -> Any:
    return fx.map_arg((node.args, node.kwargs), lambda each: each.meta["geometry"])


def replaced(tree: Any, kind: type, function: Any) -> Any:
    """Nested lists, with `function` applied to each item of a kind."""
    if isinstance(tree, kind):
        return function(tree)
    if isinstance(tree, list | tuple):
        return [replaced(item, kind, function) for item in tree]
    return tree


def items_of(tree: Any) -> list[Any]:
    """The items of nested lists, in order."""
    if isinstance(tree, list | tuple) and not isinstance(tree, View):
        return [item for branch in tree for item in items_of(branch)]
    return [tree]


def _tensors(tree: Any) -> list[Geometry]:
    return [item for item in items_of(tree) if isinstance(item, Geometry)]


@cache
def _rule_of(op: Any) -> Any:
    name, _, overload = op.__name__.partition(".")
    name = name.removesuffix("_") + ("" if overload == "default" else f".{overload}")
    return RULES.get(name) if op.namespace == "aten" else None


class _Memory:
    """What each storage holds, as the operators run."""

    def __init__(self) -> None:
        self._storages: dict[int, _Storage] = {}
        self._known: dict[Any, Any] = {}  # What a rule gave for the same arguments before.
        self.drawn: list[Value] = []

    def define(self, g: Geometry, content: View) -> View:
        """Have `g` be all that its storage holds."""
        if not g.is_plain or (g.numel and (g.offset or not is_dense(g.shape, g.strides))):
            raise Unlowerable
        self._storages[g.storage] = _Storage(content, plain(g.shape, g.strides))
        return content

    def read(self, g: Geometry) -> View:
        if not g.numel:
            return blank(g.shape, g.dtype)
        content, dense = self._storage_of(g)
        found = through(g.offset, g.shape, plain(g.shape, g.strides), dense, content)
        return found or self._as_in_torch(g).strided(g.shape, g.strides)

    def _storage_of(self, g: Geometry) -> _Storage:
        found = self._storages.get(g.storage)
        last = g.offset + sum((n - 1) * step for n, step in zip(g.shape, g.strides, strict=True))
        if not (g.is_plain and found and found.content.dtype == g.dtype):
            raise Unlowerable
        if last >= found.content.numel:  # It has been resized.
            raise Unlowerable
        return found

    def _as_in_torch(self, g: Geometry) -> View:
        """A view that has the very strides of `g`."""
        if not g.numel:
            content = self._storages.get(g.storage, [blank(g.shape, g.dtype)])[0]
            return content if content.shape == g.shape else blank(g.shape, g.dtype)
        content = laid_out(*self._storage_of(g))
        return View(content.value, content.offset + g.offset, g.shape, g.strides)

    def _renew(self, g: Geometry) -> View:
        """Give the storage of `g` a new value with the same content, for a step to write to."""
        content, dense = self._storage_of(g)
        self._storages[g.storage] = _Storage(new := copied(content, dense), dense)
        return new

    def _write(self, g: Geometry, content: View) -> None:
        if g.numel == self._storage_of(g).content.numel and is_dense(g.shape, g.strides):
            self.define(g, content)
            return
        # Worked out apart, so that the old value is not read once the new one may have its memory.
        content = write(blank(g.shape, g.dtype), same, content, alone=True)
        write(self._renew(g).strided(g.shape, g.strides, g.offset), same, content)

    def run(self, op: Any, arguments: dict[str, Any], result: Any) -> None:
        """Note what one operator does."""
        written = _tensors([arguments[name] for name in written_names(op, arguments)])
        new = [g for g in _tensors(result) if g.storage not in self._storages]
        if torch.Tag.inplace_view in op.tags:
            if op.overloadpacket.__name__.startswith(("resize", "set")):
                raise Unlowerable
        elif any(g.numel for g in (*written, *new)):
            try:
                self._by_rule(op, arguments, result, bool(written))
            except LeftToTorch:
                self._in_torch(op, arguments, result, written)

    def _by_rule(self, op: Any, arguments: dict[str, Any], result: Any, in_place: bool) -> None:
        given = list(arguments.values())
        if op is torch.ops.aten.cat.default:
            given[0] = [g for g in given[0] if g.numel]
        tensors = _tensors([given, result])
        if not (_rule_of(op) and all(g.numel and g.dtype in TYPES for g in tensors)):
            raise LeftToTorch
        views = replaced(given, Geometry, self.read)
        key = (
            _rule_of(op),
            *(item if isinstance(item, View) else repr(item) for item in items_of(views)),
            *(len(item) for item in views if isinstance(item, list)),
            *((g.shape, g.dtype) for g in _tensors(result)),
        )
        if key not in self._known:
            made = zip(items_of(result), items_of(_rule_of(op)(result, *views)), strict=True)
            self._known[key] = [view.to(g.dtype).expand(g.shape) for g, view in made if g]
        for g, content in zip(_tensors(result), self._known[key], strict=True):
            (self._write if in_place else self.define)(g, content)

    def _in_torch(
        self, op: Any, arguments: dict[str, Any], result: Any, written: list[Any]
    ) -> None:
        apart = {g.storage: g for g in written if g.numel}
        reads = [
            self._as_in_torch(g)
            for g in _tensors(list(arguments.values()))
            if g.storage not in apart
        ]
        changes = [self._renew(g).value for g in apart.values()]
        views = {name: replaced(x, Geometry, self._as_in_torch) for name, x in arguments.items()}
        results = [
            self.define(g, blank(g.shape, g.dtype, g.strides))
            if isinstance(g, Geometry) and g.storage not in self._storages
            else None
            for g in items_of(result)
        ]
        schema = schema_of(op).arguments
        args = [views[each.name] for each in schema if not each.kwarg_only]
        kwargs = {each.name: views[each.name] for each in schema if each.kwarg_only}
        call = Call(reads, op, args, kwargs, changes, results)
        for value in (*changes, *(view.value for view in results if view)):
            value.steps.append(call)
            if is_random(op, (), arguments):
                self.drawn.append(value)
