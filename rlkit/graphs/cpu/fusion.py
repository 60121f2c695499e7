"""Decide which values get memory and a kernel, and which are worked out where they are read.

It goes backwards from the results, so all readers of a value are known when its turn comes.
Inputs that change are written last. Until then a kernel that fails has changed nothing.
"""

import heapq
import math
from collections import defaultdict
from dataclasses import dataclass, field

from rlkit.graphs.cpu.lowering import Lowered
from rlkit.graphs.cpu.values import COUNTER, Call, Step, Value, View, Write, copied, same, through

_DEEPEST = 100  # Steps fused in a chain. The code that writes a kernel recurses along it.


@dataclass(eq=False)
class Kernel:
    """One step, or several writes of one shape, with all that is fused into them."""

    steps: list[Step]
    order: float
    fused: dict[View, list[View]] = field(default_factory=dict)
    """For each view that is worked out here, the operands of its formula."""
    moved: dict[View, View] = field(default_factory=dict)
    """The views that are read from a copy."""

    def loads(self, views: list[View] | None = None) -> list[View]:
        """The views that its steps, or some of their reads, take from memory."""
        pending = [v for step in self.steps for v in step.reads] if views is None else list(views)
        seen = dict.fromkeys(pending)
        for view in pending:
            new = [each for each in dict.fromkeys(self.fused.get(view, ())) if each not in seen]
            pending += new
            seen.update(dict.fromkeys(new))
        return [self.moved.get(view, view) for view in seen if view not in self.fused]

    def made(self) -> list[Value]:
        """The values that it writes to."""
        if isinstance(call := self.steps[0], Call):
            return [*call.changes, *(view.value for view in call.results if view)]
        return [step.target.value for step in self.steps]  # type: ignore[attr-defined]


@dataclass
class Schedule:
    """Kernels in their order. A value in `hosts` lies in the memory of the one that it names."""

    kernels: list[Kernel]
    hosts: dict[Value, Value]

    def home(self, value: Value) -> Value:
        """The value that owns the memory of this one."""
        while value in self.hosts:
            value = self.hosts[value]
        return value


def schedule(lowered: Lowered) -> Schedule:
    """The kernels that make the results and change the inputs."""
    return _Fusion(lowered).schedule


class _Fusion:
    def __init__(self, lowered: Lowered) -> None:
        self.schedule = Schedule([], {})
        self._kernels: dict[Step, Kernel] = {}
        self._uses: defaultdict[Value, dict[tuple[Kernel, View], int]] = defaultdict(dict)
        self._waiting: list[tuple[int, Value]] = []
        self._changes = {view.value: Write([new], view, same) for view, new in lowered.changes}

        # Adam's moments, a weight and its target have one shape, and so can share one loop.
        last: dict[object, Kernel] = {}
        for step in self._changes.values():
            kernel = last.setdefault(step.target.placement, Kernel([], math.inf))
            kernel.steps.append(step)
            self._use(kernel, step.reads[0], 0)
        for value in (*(view.value for view in lowered.results), *lowered.drawn):
            self._realise(value)
        while self._waiting:
            self._decide(heapq.heappop(self._waiting)[1])
        ordered = sorted(self._kernels.values(), key=lambda kernel: kernel.order)
        ordered += [part for kernel in last.values() for part in _independent_parts(kernel)]
        self.schedule.kernels += [kernel for kernel in ordered if kernel.steps]

    def _use(self, kernel: Kernel, view: View, depth: int) -> None:
        if view.value not in self._uses:
            heapq.heappush(self._waiting, (-view.value.born, view.value))
        uses = self._uses[view.value]
        uses[kernel, view] = max(depth, uses.get((kernel, view), 0))

    def _realise(self, value: Value) -> None:
        """Give a value memory, and each of its steps a kernel."""
        for step in value.steps:
            if step not in self._kernels:
                kernel = self._kernels[step] = Kernel([step], step.born)
                for i, view in enumerate(step.reads):
                    fixed = not isinstance(step, Write) or (i == 0 and _gathers(step))
                    self._use(kernel, view, _DEEPEST if fixed else 0)
                for sibling in kernel.made() if isinstance(step, Call) else ():
                    self._realise(sibling)

    def _decide(self, value: Value) -> None:
        """Fuse a value into the readers that can take it, and realise it for any others."""
        uses, step = self._uses[value], _elementwise(value)
        if step and (len(uses) == 1 or _is_free(step)):
            for (kernel, view), depth in list(uses.items()):
                if depth < _DEEPEST and (not view.repeats or _is_free(step)):
                    operands = [
                        through(*view.placement, step.target.strides, x) for x in step.reads
                    ]
                    if all(operands):
                        kernel.fused[view] = [each for each in operands if each]
                        for operand in kernel.fused[view]:
                            self._use(kernel, operand, depth + 1)
                        del uses[kernel, view]
        if uses and value is not COUNTER:
            self._realise(value)
            if not self._elide_copy(value) and value in self._changes:
                self._keep_for_late_readers(value)

    def _elide_copy(self, value: Value) -> bool:
        """If the last reader of a value only copies it, give the copy its memory instead."""
        kernel, view = max(self._uses[value], key=lambda use: use[0].order)
        if not (
            kernel.order < math.inf
            and isinstance(step := kernel.steps[0], Write)
            and step.formula is same
            and step.reads == [view]
            and view.placement == step.target.placement
            and view.is_whole
            and step.target.is_whole
            and step.target.value.steps[0] is step
        ):
            return False
        if value.steps:
            if isinstance(value.steps[0], Call):  # torch allocates its results.
                return False
            self.schedule.hosts[value] = step.target.value
        else:  # An input keeps its memory. It can lend it to what it will hold in the end.
            change = self._changes.get(value)
            end = self.schedule.home(step.target.value)
            if not change or change.reads != [change.target._replace(value=end)]:
                return False
            self.schedule.hosts[end] = value
            next(k for k, _ in self._uses[end] if change in k.steps).steps.remove(change)
        kernel.steps.clear()
        return True

    def _keep_for_late_readers(self, value: Value) -> None:
        """The last kernels may read an input only at the element that they are about to write."""
        change, copy = self._changes[value], None
        for kernel, view in self._uses[value]:
            if kernel.order == math.inf and not (change in kernel.steps and view == change.target):
                copy = copy or copied(change.target)
                kernel.moved[view] = view._replace(value=copy.value)
        if copy:
            self.schedule.kernels.append(Kernel(list(copy.value.steps), -1))


def _gathers(step: Write) -> bool:
    return bool(step.lookups) and not step.scatters


def _elementwise(value: Value) -> Write | None:
    """The step of a value that is one formula, and so can be worked out wherever it is read."""
    if len(value.steps) == 1 and isinstance(step := value.steps[0], Write):
        return None if step.reduction or step.lookups or step.alone else step
    return None


def _is_free(step: Write) -> bool:
    return step.formula is same or not step.cost


def _independent_parts(kernel: Kernel) -> list[Kernel]:
    """Split writes that do not read each other's targets. Equal parts then share their code."""
    targets = set(kernel.made()) if kernel.steps else set()
    parts: list[tuple[set[Value], list[Step]]] = []
    for step, target in zip(kernel.steps, kernel.made() if targets else (), strict=True):
        touched = {target} | targets.intersection(view.value for view in kernel.loads(step.reads))
        steps = [step]
        for other in [part for part in parts if part[0] & touched]:
            parts.remove(other)
            touched, steps = touched | other[0], other[1] + steps
        parts.append((touched, steps))
    return [Kernel(steps, kernel.order, kernel.fused, kernel.moved) for _, steps in parts]
