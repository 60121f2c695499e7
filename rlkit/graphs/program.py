"""Call a trace's code: gather its arguments, draw its noise and hand out its results."""

from collections.abc import Callable, Sequence
from operator import getitem, itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from rlkit._tensordicts import Leaves
from rlkit._torch import is_autocasting, set_grad_enabled, without_autocast
from rlkit.graphs.cuda.host import Mirror
from rlkit.graphs.cuda.replay import Capturing, Replay
from rlkit.graphs.layout import Layout, describe, is_weight, with_strides
from rlkit.graphs.state import State
from rlkit.graphs.tracer import Code, Trace


class Kind(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype


def _picker(indices: Sequence[int]) -> Callable[[list[Any]], Sequence[Any]]:
    if len(indices) > 1:
        return itemgetter(*indices)
    return itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))


class Program:
    """One variant of a graph: for some shapes of the inputs, in states of one signature.

    Attributes:
        pool: The shape and dtype of each of the `slots`, the inputs at `keys`, and the constants.
        needs_grad: Which of those are leaves that require a gradient.
        unread: The keys of the inputs whose values make no difference.
        trained: The places of the weights that it writes.
        lasting: The arguments that are the same tensors from call to call.
        mirrors: The arguments and draws that come from the host, and their copies on the device.
        replay: The code as a CUDA graph, if it has been captured.
    """

    def __init__(self, trace: Trace, code: Code, state: State, leaves: Leaves) -> None:
        self.trace, self.code = trace, code
        slots = len(state.tensors)
        pool = [*state.tensors, *leaves.values(), *trace.constants]
        self.loops: dict[object, Any] = {}  # What callers have built on it, and is freed with it.
        self.slots, self.keys = slots, tuple(leaves)
        self.pool = [Kind(tensor.shape, tensor.dtype) for tensor in pool]
        self.needs_grad = [describe(tensor)[-1] for tensor in pool]
        self.trained = [place for place in trace.written if is_weight(pool[place])]
        examples = [
            with_strides(pool[place], fake.stride())
            for place, fake in zip(trace.arguments, trace.examples, strict=False)
        ]
        self._split = sum(place < slots for place in trace.arguments)
        self._exact = Layout(examples, strided=True).exact
        self._of_state = Layout(examples[: self._split], strided=True)
        self._of_rest = Layout(examples[self._split :], strided=True)
        # The function may have read the shape of a tensor whose values it does not need.
        idle = sorted({*range(slots + len(leaves))} - {*trace.arguments})
        self.idle_slots = [i for i in idle if i < slots]
        passed_on = {*trace.outputs.values(), *(place for _, place in trace.stores)}
        self.unread = {self.keys[i - slots] for i in idle if i >= slots and i not in passed_on}
        self._idle = _picker(idle)
        self._of_idle = Layout(self._idle(pool))
        self.of_idle_slots = Layout([pool[i] for i in self.idle_slots])
        self._arguments = _picker(trace.arguments)
        self._written = trace.written_arguments()
        self._weights = _picker(self.trained)
        self._outputs = _picker(list(trace.outputs.values()))
        # The places in the pool that hold another tensor on each call.
        self.transient = {*range(slots, slots + len(leaves)), *(slot for slot, _ in trace.stores)}
        self.lasting = [i for i, place in enumerate(trace.arguments) if place not in self.transient]
        self.mirrors = [(i, Mirror(trace.examples[i])) for i in trace.uploads]
        self.replay: Replay | None = None
        self._draws = trace.draws  # Those that precede the code.
        self._autocast = is_autocasting()

    def capture(self, capturing: Capturing | None) -> None:
        """From now on run as a CUDA graph, which also draws any noise that is not the host's."""
        trace, code = self.trace, self.code
        on_device = capturing and all(i < len(trace.arguments) for i in trace.uploads)
        inside, self._draws = (trace.draws, []) if on_device else ([], trace.draws)

        def drawing(inputs: Sequence[Tensor]) -> Sequence[Tensor]:
            return code([*inputs, *[draw() for draw in inside]])

        self.replay = capturing and Replay(drawing, self.lasting, self._written, capturing)

    def __call__(self, state: State, leaves: Leaves) -> Leaves | None:
        """The function's outputs, or None, with nothing done, if the tensors do not fit."""
        gathered = self.gather(state, leaves)
        return gathered and self._apply(state, *gathered)

    def gather(self, state: State, leaves: Leaves) -> tuple[list[Any], Any, Any] | None:
        """If the tensors fit: the pool, and its arguments as given and as the code needs them."""
        trace = self.trace
        try:
            pool = [*map(getitem, state.boxes, state.keys), *leaves.values(), *trace.constants]
        except LookupError:
            return None
        given = arguments = self._arguments(pool)
        if not self._exact(*given):
            if (conformed := self._conform(given)) is None:
                return None
            arguments = conformed
        if not self._of_idle.fits(self._idle(pool)):
            return None
        for a, b in trace.ties:
            if pool[a] is not pool[b]:
                return None
        return pool, given, arguments

    def run(self, code: Code, inputs: Sequence[Tensor], pool: list[Any]) -> Sequence[Tensor]:
        """`code(inputs)`, where that is this program's code or a loop over it."""
        grad = torch.is_grad_enabled()
        set_grad_enabled(False)
        try:
            if self._autocast:  # The casts are in the trace already.
                with without_autocast():
                    return code(inputs)
            return code(inputs)
        finally:
            set_grad_enabled(grad)
            if weights := self._weights(pool):  # So that autograd refuses their old values.
                increment_version(weights)

    def _apply(self, state: State, pool: list[Any], given: Any, arguments: Any) -> Leaves:
        trace = self.trace
        pool += self.run(self._run, arguments, pool)
        if arguments is not given:
            for i in self._written:
                if arguments[i] is not given[i]:
                    given[i].detach().copy_(arguments[i])
        for slot, place in trace.stores:
            state.boxes[slot][state.keys[slot]] = pool[place]
        return dict(zip(trace.outputs, self._outputs(pool)))  # noqa: B905

    def _run(self, arguments: Sequence[Tensor]) -> Sequence[Tensor]:
        inputs = [*arguments, *[draw() for draw in self._draws]]
        for i, mirror in self.mirrors:
            inputs[i] = mirror(inputs[i])
        return (self.replay or self.code)(inputs)

    def _conform(self, given: Sequence[Tensor]) -> list[Tensor] | None:
        """The slow way: some arguments have other strides, or are one tensor."""
        of_state = self._of_state.conform(given[: self._split])
        of_rest = self._of_rest.conform(given[self._split :])
        if of_state is None or of_rest is None:
            return None
        if self._written and len(set(map(id, given))) < len(given):
            identities = list(map(id, given))
            if any(identities.count(identities[i]) > 1 for i in self._written):
                return None
        return [*of_state, *of_rest]
