"""Running an exported file against the policy that it was made from."""

from collections.abc import Callable

import torch
from torch import Tensor

from rlkit.training.export.flat import FlatPolicy, Named
from rlkit.training.export.formats import exporting

_DRAWS = 512
_STANDARD_ERRORS = 6


def verify(
    run: Callable[[Named], Named], flat: FlatPolicy, whole: FlatPolicy, *, same_noise: bool
) -> None:
    """Compare the file with the unpruned policy over a few steps, in two batch sizes."""
    wrong: dict[str, list[bool]] = {port.name: [] for port in flat.outputs}
    comparable = True
    for batch in (1, 8):
        expected: Named = {}
        for step in range(4):
            given = whole.example(batch)
            for port in whole.inputs if step else ():
                if port.role == "state":
                    given[port.name] = expected[f"next_{port.name}"]
            given["is_init"] = (
                torch.arange(batch).unsqueeze(-1) % 4 == 3 if step else given["is_init"]
            )
            before = torch.get_rng_state()
            expected = whole(**given)
            comparable = same_noise or before.equal(torch.get_rng_state())
            torch.set_rng_state(before)
            with exporting("The exported file", "Nothing was written."):
                found = run({port.name: given[port.name].clone() for port in flat.inputs})
            for name, rows in wrong.items():
                if found[name].shape != expected[name].shape:
                    rows += [True] * batch
                elif comparable:
                    rows += _differ(found[name], expected[name])
    for name, rows in wrong.items():
        if sum(rows) > 1:  # Rounding may tip one choice between nearly equal actions.
            raise RuntimeError(
                f"The exported {name!r} differs from the policy's in {sum(rows)} of {len(rows)} "
                "trials, so nothing was written. Does the policy keep state in attributes? It "
                'must write its state under "next" and read it from the root.'
            )
    if not comparable:
        _verify_draws(run, flat, whole)


def _verify_draws(run: Callable[[Named], Named], flat: FlatPolicy, whole: FlatPolicy) -> None:
    """Where the file has a generator of its own, compare the moments of many draws for one row."""
    given = {name: row.repeat_interleave(_DRAWS, 0) for name, row in whole.example(1).items()}
    found, expected = run({port.name: given[port.name] for port in flat.inputs}), whole(**given)
    for port in flat.outputs:
        both = torch.stack([found[port.name], expected[port.name]]).double()
        for values in (both, (both - both.mean((0, 1))).abs()):
            error = (values.var(1).sum(0) / _DRAWS).sqrt()
            slack = _STANDARD_ERRORS * error + _slack(found[port.name]) + 1e-3 * both[1, 0].abs()
            if ((values[0].mean(0) - values[1].mean(0)).abs() > slack).any():
                raise RuntimeError(
                    f"The exported {port.name!r} has another distribution than the policy's, so "
                    "nothing was written. A .pt2 file draws with torch's own operators."
                )


def _slack(expected: Tensor) -> float:
    return 1.0 if expected.dtype is torch.uint8 and expected.ndim > 2 else 1e-3  # Pixels round.


def _differ(found: Tensor, expected: Tensor) -> list[bool]:
    """For each row, whether it is off by more than rounding."""
    close = found.double().isclose(expected.double(), 1e-3, _slack(expected), equal_nan=True)
    return (~close.reshape(len(close), -1).all(1)).tolist()
