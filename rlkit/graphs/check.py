"""Compare a new program with the function that it was traced from."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rlkit._keys import show
from rlkit._tensordicts import Leaves
from rlkit.graphs.failure import Untraceable
from rlkit.graphs.journal import LARGEST_COPY, Journal, assign, position
from rlkit.graphs.program import Program
from rlkit.graphs.state import State


@dataclass
class Outcome:
    """Copies of all that one call left behind."""

    outputs: Leaves
    pool: list[Tensor | None]  # the slots, then the inputs; None for those too large to copy
    generators: dict[str, Tensor]

    @classmethod
    def of(cls, outputs: Leaves, state: State, leaves: Leaves, journal: Journal) -> "Outcome":
        """The outcome of the call that has just returned `outputs`."""
        return cls(
            {key: t.detach().clone() for key, t in outputs.items() if isinstance(t, Tensor)},
            [
                t.detach().clone() if isinstance(t, Tensor) and t.nbytes <= LARGEST_COPY else None
                for t in (*state.read(), *leaves.values())
            ],
            {
                name: position(generator)
                for name, generator in journal.generators.items()
                if isinstance(generator, torch.Generator)
            },
        )


def check(
    program: Program,
    expected: Sequence[Outcome],
    state: State,
    leaves: Leaves,
    journal: Journal,
    tolerance: float,
) -> None:
    """Call `program` once per eager outcome, raise if they differ, and undo the calls."""
    trace = program.trace
    names = [*state.names, *(f"the input {show(key)}" for key in leaves)]
    start = [*state.tensors, *leaves.values(), *trace.constants]
    journal.keep(start[place] for place in trace.written)
    try:
        for call, eager in enumerate(expected, 1):
            pool = [*state.read(), *leaves.values()]
            written = {
                place: value
                for place in trace.written
                if place < len(pool) and (value := eager.pool[place]) is not None
            }
            moves = [
                _size(value.double() - pool[i].detach().double()) for i, value in written.items()
            ]
            outputs = program(state, leaves)
            if outputs is None:  # The first call changed which slots hold the same tensor.
                return
            got = Outcome.of(outputs, state, leaves, journal)
            if list(got.outputs) != list(eager.outputs):
                raise Untraceable(f"its output keys differ from eager code's on call {call}")
            # Adam blows the rounding error of a zero gradient up to a whole step. So what changes
            # in place is judged against the whole update, and the next call starts from eager's.
            slack = max(tolerance, 0.02) * sum(move**2 for move in moves) ** 0.5
            wrong = [
                f"the output {show(key)}"
                for key, value in eager.outputs.items()
                if not _close(got.outputs[key], value, tolerance)
            ]
            for place, (a, b) in enumerate(zip(got.pool, eager.pool, strict=True)):
                if a is None or b is None or _close(a, b, tolerance):
                    continue
                if not (place in written and _within(a, b, slack, pool[place].requires_grad)):
                    wrong.append(names[place])
            wrong += [
                f"the generator {name}"
                for name, value in eager.generators.items()
                if not torch.equal(got.generators[name], value)
            ]
            if wrong:
                raise Untraceable(f"{wrong[0]} differs from what eager code gives on call {call}")
            pool = [*state.read(), *leaves.values()]
            for place, value in written.items():
                assign(pool[place], value)
    finally:
        journal.undo()


def _size(tensor: Tensor) -> float:
    return float(tensor.nan_to_num(0.0, 0.0, 0.0).norm())


def _within(got: Tensor, expected: Tensor, slack: float, trained: bool) -> bool:
    if not got.is_floating_point() or not torch.equal(got.isfinite(), expected.isfinite()):
        return False
    return trained or _size(got.double() - expected) <= slack


def _close(got: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Equal up to rounding, which may tip a few elements over a threshold such as an argmax."""
    if got.shape != expected.shape or got.dtype != expected.dtype:
        return False
    if got.is_floating_point() and got.numel():
        tolerance = max(tolerance, 4 * torch.finfo(got.dtype).eps)
        scale = max(float(expected.nan_to_num(0.0, 0.0, 0.0).abs().max()), 0.1)
        same = torch.isclose(got, expected, rtol=0.0, atol=tolerance * scale, equal_nan=True)
    else:
        same = got == expected
    return int((~same).sum()) <= tolerance * got.numel()
