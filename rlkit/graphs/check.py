"""Compare a new program with the function that it was traced from."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rlkit._devices import widened
from rlkit._keys import show
from rlkit._tensordicts import Leaves
from rlkit._torch import without_autocast
from rlkit.graphs.backends import interpret
from rlkit.graphs.failure import Untraceable
from rlkit.graphs.journal import LARGEST_COPY, Journal, assign, generator_state
from rlkit.graphs.layout import with_strides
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
                name: generator_state(generator)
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
    # Weights that may differ by rounding alone: the place, the error beyond the slack, the call.
    mismatches: list[tuple[int, float, int]] = []
    try:
        for call, eager in enumerate(expected, 1):
            pool = [*state.read(), *leaves.values()]
            written = {
                place: value
                for place in trace.written
                if place < len(pool) and (value := eager.pool[place]) is not None
            }
            moves = {
                i: _size(widened(value) - widened(pool[i].detach())) for i, value in written.items()
            }
            outputs = program(state, leaves)
            if outputs is None:  # The first call changed which slots hold the same tensor.
                break
            got = Outcome.of(outputs, state, leaves, journal)
            if list(got.outputs) != list(eager.outputs):
                raise Untraceable(f"its output keys differ from eager code's on call {call}")
            # What changes in place is judged against the whole update, and the weights against
            # theirs. The next call starts from eager's values.
            share, trained = max(tolerance, 0.02), [p for p in program.trained if p in written]
            slack = share * math.hypot(*moves.values())
            step = share * math.hypot(*(moves[place] for place in trained))
            wrong = [
                f"the output {show(key)}"
                for key, value in eager.outputs.items()
                if not _close(got.outputs[key], value, tolerance)
            ]
            for place, (a, b) in enumerate(zip(got.pool, eager.pool, strict=True)):
                if a is None or b is None:
                    continue
                if place in trained and a.is_floating_point():
                    if (error := _error(a, b) - step - torch.finfo(a.dtype).eps * _size(b)) > 0:
                        mismatches.append((place, error, call))
                elif not (_close(a, b, tolerance) or (place in written and _error(a, b) <= slack)):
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
        if mismatches:
            journal.undo()
            noise = _rounding_noise(program, start)
            for place, error, call in mismatches:
                if not error <= noise[place]:
                    raise Untraceable(
                        f"{names[place]} differs from what eager code gives on call {call}"
                    )
    finally:
        journal.undo()


def _size(tensor: Tensor) -> float:
    return float(tensor.nan_to_num(0.0, 0.0, 0.0).norm())


def _error(got: Tensor, expected: Tensor) -> float:
    if not got.is_floating_point() or not torch.equal(got.isfinite(), expected.isfinite()):
        return math.inf
    return _size(widened(got) - expected)


@torch.no_grad()
def _rounding_noise(program: Program, pool: Sequence[Tensor]) -> dict[int, float]:
    """How far rounding may move each weight, by running the trace on slightly shaken arguments.

    Adam blows the rounding error of a zero gradient up to a whole step.
    """
    trace, generator = program.trace, torch.Generator().manual_seed(0)
    code, draws = interpret(trace), [draw() for draw in trace.draws]

    def weights_after(shakes: list[Tensor], size: float) -> list[Tensor]:
        given = []
        for place, shake, like in zip(trace.arguments, shakes, trace.examples, strict=False):
            value = pool[place].detach().to(like.device)
            if value.is_floating_point() and value.nbytes <= LARGEST_COPY:
                value = value * (1 + min(0.01, 64 * torch.finfo(value.dtype).eps) * size * shake)
            value = value.clone() if place in trace.written else value
            given.append(with_strides(value.to(like.dtype), like.stride()))
        with without_autocast():
            code([*given, *draws])
        return [given[trace.arguments.index(place)] for place in program.trained]

    noise = dict.fromkeys(program.trained, 0.0)
    for _ in range(3):
        shapes = (t.shape if t.numel() * 4 <= LARGEST_COPY else () for t in trace.examples)
        shakes = [torch.randn(shape, generator=generator) for shape in shapes]
        shakes = [shake.to(like.device) for shake, like in zip(shakes, trace.examples, strict=True)]
        both = weights_after(shakes, 1), weights_after(shakes, -1)
        for place, a, b in zip(program.trained, *both, strict=True):
            noise[place] = max(noise[place], 4 * _size(widened(a) - b))
    return noise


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
