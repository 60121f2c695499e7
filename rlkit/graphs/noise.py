"""Split a random operator into a draw that needs no data and plain maths on what was drawn.

The draws happen before the graph runs, in their order and on their generators, and enter it as
inputs. So compiled code holds no generator, and uses the very numbers that eager code would.
Rejection samplers, as of Gamma and Beta, cannot be split. torch runs those inside the graph.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rlkit._devices import widened
from rlkit._torch import identity
from rlkit.graphs.failure import Untraceable
from rlkit.graphs.schemas import by_name

Draw = Callable[..., Tensor]
"""`draw()` gives new noise, and `draw(out=noise)` writes it over some that it gave."""

_FACTORIES = {"rand", "randn", "randint", "randperm"}
_LIKE = {"rand_like", "randn_like", "randint_like"}
_FILLS = {"normal_", "uniform_", "exponential_", "bernoulli_", "random_", "cauchy_"}
_FILLS |= {"log_normal_", "geometric_"}


class DependsOnData(Exception):
    """How many numbers an operator draws depends on its input."""


def is_random(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether this call of an ATen operator draws random numbers."""
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    given = by_name(op, args, kwargs)
    return all(given.get(name, True) for name in ("dropout_p", "dropout", "train", "training"))


def split(
    op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], noise: Callable[[Draw], Tensor]
) -> Any:
    """What `op` returns, computed from `noise(draw)`, the graph input that `draw` will fill."""
    name = op.overloadpacket.__name__
    given = by_name(op, args, kwargs)
    if "out" in given:
        raise Untraceable(f"it calls {name} with out=")
    first, generator = args[0], given.get("generator")
    needs_data = any(isinstance(value, Tensor) for value in list(given.values())[1:])

    def fill(like: Tensor, method: str, *parameters: Any, **options: Any) -> Tensor:
        blank, call = _blank(like), getattr(Tensor, method)
        options["generator"] = generator
        return noise(lambda out=None: call(blank() if out is None else out, *parameters, **options))

    def uniform(shape: Any, dtype: torch.dtype) -> Tensor:
        return noise(
            partial(torch.rand, shape, dtype=dtype, device=first.device, generator=generator)
        )

    if name in _FACTORIES or (name == "normal" and "size" in given):
        options = {key: value for key, value in kwargs.items() if value is not None}
        if not options.get("pin_memory"):
            options.pop("pin_memory", None)
        return noise(partial(getattr(torch, name), *args, **options))
    if name in _FILLS and not needs_data:
        return first.copy_(fill(first, name, *args[1:], **kwargs))
    if (name in _LIKE or op is torch.ops.aten.bernoulli.p) and not needs_data:
        blank, rest = _blank(first), args[1:]
        return noise(_copying(lambda: op(blank(), *rest, **kwargs)))
    if name == "normal":
        mean, std = given["mean"], given["std"]
        if isinstance(std, Tensor):
            return fill((mean + std).contiguous(), "normal_") * std + mean
        return fill(mean.contiguous(), "normal_", 0.0, std) + mean
    if name in ("bernoulli", "bernoulli_"):
        p = given.get("p", first)
        dtype = torch.float64 if p.dtype == torch.float64 else torch.float32
        hits = uniform(first.shape, dtype) < p
        return first.copy_(hits) if name == "bernoulli_" else hits.to(first.dtype)
    if name == "multinomial":
        count, first = given["num_samples"], _if_valid(first)
        if count > 1 and given["replacement"]:
            totals = first.cumsum(-1)
            shares = widened(totals / totals[..., -1:])
            return torch.searchsorted(shares, uniform((*first.shape[:-1], count), shares.dtype))
        race = first / fill(first, "exponential_")
        return race.argmax(-1, keepdim=True) if count == 1 else race.topk(count).indices
    if name == "native_dropout":
        blank, p = _blank(first), given["p"]
        mask = noise(_copying(lambda: op(blank(), p, True)[1]))
        return first * mask * (1 / (1 - p) if p < 1 else 0.0), mask
    raise DependsOnData


def _if_valid(weights: Tensor) -> Tensor:
    """`weights`, read at an index that is out of range if eager `multinomial` would refuse them."""
    total = weights.sum(-1)
    valid = (weights >= 0).all() & (total > 0).all() & total.isfinite().all()
    return weights[None].index_select(0, (~valid).long()[None])[0]


def uniform_sources(draws: Sequence[Draw]) -> list[torch.Generator] | None:
    """The generators, if each draw is `torch.rand` on one of its own.

    On a CPU, many turns of such a draw give the numbers of one long draw.
    """
    uniform = [draw for draw in draws if isinstance(draw, partial) and draw.func is torch.rand]
    sources: list[Any] = [
        draw.keywords.get("generator") or torch.default_generator for draw in uniform
    ]
    return sources if len(set(map(identity_of, sources))) == len(draws) else None


def identity_of(generator: Any) -> int:
    """The same for all Python objects of one generator. None stands for the global one."""
    return int(identity(generator or torch.default_generator))


def _copying(make: Callable[[], Tensor]) -> Draw:
    return lambda out=None: make() if out is None else out.copy_(make())


def _blank(like: Tensor) -> Draw:
    """A maker of tensors laid out as `like`, since the layout decides which number goes where."""
    shape, strides = tuple(like.shape), like.stride()
    return partial(torch.empty_strided, shape, strides, dtype=like.dtype, device=like.device)
