"""A trace as native code, between any operators that torch runs."""

import math
import struct
import threading
from collections.abc import Callable, Sequence
from itertools import groupby
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx

from rlkit.graphs.cpu import memory, runtime
from rlkit.graphs.cpu import target as machine
from rlkit.graphs.cpu.fusion import Kernel, schedule
from rlkit.graphs.cpu.loading import load
from rlkit.graphs.cpu.lowering import items_of, lower, replaced
from rlkit.graphs.cpu.nests import Nest
from rlkit.graphs.cpu.tiles import Tiles
from rlkit.graphs.cpu.values import COUNTER, Call, Product, View, plain
from rlkit.graphs.layout import with_strides

Stage = Callable[[list[Any]], None]
"""Part of the work, on a list of the inputs, the results, and what torch has returned so far."""


class Executable:
    """Call it with tensors that are laid out as the graph's inputs are. It does not check that.

    It keeps the address of no tensor from one call to the next.

    Attributes:
        torch_operators: The names of those that it leaves to torch.
        whole: If there are none, its one stage.
        lock: To be held while it runs, since all calls share the memory of its temporaries.
        work: Roughly how many multiplications a call takes.
    """

    def __init__(self, graph: fx.Graph) -> None:
        lowered = lower(graph)
        self.lock = threading.RLock()
        self.results = [torch.empty(v.shape, dtype=v.dtype, device="cpu") for v in lowered.results]
        linker = _Linker(lowered)
        self._stages, self._keep_alive = linker.stages, linker.keep_alive
        self._spare = [None] * (len(linker.slots) - len(lowered.inputs) - len(lowered.results))
        self.torch_operators, self.work = linker.torch_operators, linker.work
        only = self._stages[0] if len(self._stages) == 1 else None
        self.whole = only if isinstance(only, Native) else None

    def __call__(self, arguments: Sequence[Tensor]) -> Sequence[Tensor]:
        results = list(map(torch.empty_like, self.results))
        tensors = [*arguments, *results, *self._spare]
        with self.lock:
            for stage in self._stages:
                stage(tensors)
        return results


class Native:
    """Kernels in a row. The runtime's `enter` takes `header`, then the tensors at `slots`."""

    def __init__(self, calls: list[tuple[int, list[tuple[int | None, int]]]]) -> None:
        """A call is a function, and for each word a tensor's number, or None, and an offset."""
        self._code = runtime.Instructions([(f, [at for _, at in words]) for f, words in calls])
        patches = [
            (start + 8 * i, slot, offset)
            for start, (_, words) in zip(self._code.starts, calls, strict=True)
            for i, (slot, offset) in enumerate(words)
            if slot is not None
        ]
        self.slots = sorted({slot for _, slot, _ in patches})
        numbers = {slot: number for number, slot in enumerate(self.slots)}
        # No loop of the runtime may be empty, so without tensors it patches a word that is unused.
        self._unused = runtime.Words([0])
        triples = [n for word, slot, at in patches for n in (word, numbers[slot], at)]
        triples = triples or [self._unused.address, -1, 0]
        head = runtime.address("sequence"), self._code.address, len(triples) // 3
        self.header = runtime.Words([*head, *triples])
        self._pack = struct.Struct(f"{len(self.slots) + 1}q").pack
        self._enter = runtime.caller("enter")

    def __call__(self, tensors: list[Any]) -> None:
        addresses = addresses_of(map(tensors.__getitem__, self.slots))
        if status := self._enter(self._pack(self.header.address, *addresses)):
            runtime.raise_for(status)


def addresses_of(tensors: Any) -> list[int]:
    """Where tensors that are not empty begin."""
    addresses = list(map(Tensor.data_ptr, tensors))
    if 0 in addresses:
        raise RuntimeError("A tensor that compiled code needs has no memory: it has been freed.")
    return addresses


class _Linker:
    """Gives each value a place, and makes stages of the kernels."""

    def __init__(self, lowered: Any) -> None:
        plan, target = schedule(lowered), machine.host()
        self._home, kernels = plan.home, plan.kernels
        self.slots = {view.value: i for i, view in enumerate((*lowered.inputs, *lowered.results))}
        given = len(self.slots)
        calls = [step for kernel in kernels if isinstance(step := kernel.steps[0], Call)]
        self._returned = {view.value: view for call in calls for view in call.results if view}
        self.slots |= {value: i for i, value in enumerate(self._returned, given)}
        self.torch_operators = [call.op.__name__ for call in calls]

        touched = [[*k.made(), *(view.value for view in k.loads())] for k in kernels]
        spans = memory.lifetimes([map(self._home, values) for values in touched])
        own = {v: span for v, span in spans.items() if v not in self.slots and v is not COUNTER}
        self._starts, size = memory.plan(own)
        self._arena = torch.zeros(size, dtype=torch.uint8, device="cpu")

        written = {k: _write(k, target) for k in kernels if not isinstance(k.steps[0], Call)}
        routines = load([each.function for each in written.values()], target)
        routine_of = dict(zip(written, routines, strict=True))
        self.keep_alive = self._arena, routines  # The stages have only their addresses.
        self.work = sum(_work(kernel) for kernel in written)
        self._strided = {view.value for each in written.values() for view in each.views}
        self._strided |= {v.value for call in calls for v in call.reads if not self._is_returned(v)}

        self.stages: list[Stage] = []
        for native, group in groupby(enumerate(kernels), lambda each: each[1] in written):
            numbered = list(group)
            if native:
                words = [(routine_of[k].address, written[k].views) for _, k in numbered]
                self.stages.append(Native([(f, list(map(self._word, v))) for f, v in words]))
                continue
            for i, kernel in numbered:
                spent = [self.slots[v] for v in self._returned if spans[v][1] < i]
                self.stages.append(self._in_torch(kernel.steps[0], spent))

    def _word(self, view: View) -> tuple[int | None, int]:
        """Where a view begins. No mistake of the passes before may reach outside a value."""
        reach = [(n - 1) * step for n, step in zip(view.shape, view.strides, strict=True)]
        assert view.offset + sum(min(each, 0) for each in reach) >= 0
        assert view.offset + sum(max(each, 0) for each in reach) < view.value.size
        home, offset = self._home(view.value), view.offset * view.dtype.itemsize
        if home in self.slots:
            return self.slots[home], offset
        return None, self._arena.data_ptr() + self._starts[home] + offset

    def _is_returned(self, view: View) -> bool:
        """Whether a view is just what an operator returned, whatever shape it gave that."""
        whole = self._returned.get(view.value)
        return whole == view._replace(strides=plain(view.shape, view.strides))

    def _getter(self, view: View) -> Callable[[list[Any]], Tensor]:
        """A function from the list of tensors to a view."""
        shape, strides, offset = view.shape, view.strides, view.offset
        slot = self.slots.get(home := self._home(view.value))
        if self._is_returned(view):
            return lambda tensors: tensors[slot]  # type: ignore[index]
        if slot is not None and view.numel:
            return lambda tensors: (t := tensors[slot]).as_strided(
                shape, strides, t.storage_offset() + offset
            )
        if view.numel:
            start = self._starts[home] // view.dtype.itemsize + offset
            fixed = self._arena.view(view.dtype).as_strided(shape, strides, start)
        else:
            fixed = torch.empty(shape, dtype=view.dtype, device="cpu")
        return lambda _: fixed

    def _in_torch(self, call: Any, spent: list[int]) -> Stage:
        """The stage of an operator that torch runs. It first frees the `spent` slots."""
        op, names = call.op, list(call.kwargs)
        arguments = replaced([call.args, list(call.kwargs.values())], View, self._getter)
        results = [
            (
                i,
                self.slots[view.value],
                (view.shape, view.strides) if view.value in self._strided else None,
                view.dtype,
            )
            for i, view in enumerate(call.results)
            if view
        ]

        def stage(tensors: list[Any]) -> None:
            for slot in spent:
                tensors[slot] = None
            args, values = replaced(arguments, FunctionType, lambda get: get(tensors))
            returned = items_of(op(*args, **dict(zip(names, values, strict=True))))
            for i, slot, layout, dtype in results:
                tensor = returned[i]
                if layout and _kind(tensor) != (layout[0], dtype, "cpu"):
                    raise RuntimeError(f"{op} returned another shape or dtype than it declares.")
                tensors[slot] = with_strides(tensor, layout[1]) if layout else tensor

        return stage


def _kind(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device.type


def _write(kernel: Kernel, target: machine.Target) -> Nest | Tiles:
    step = kernel.steps[0]
    return Tiles(step, target) if isinstance(step, Product) else Nest(kernel, target)


def _work(kernel: Kernel) -> int:
    step: Any = kernel.steps[0]
    each = step.reads[0].shape[2] if isinstance(step, Product) else 16
    return math.prod(step.target.shape) * each
