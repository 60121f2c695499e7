"""The range of a spec's values, and the spec of a range."""

import math

import torch
from torch import Tensor

from rlkit.specs.base import Spec
from rlkit.specs.leaves import Binary, Bounded, Categorical, MultiCategorical, Unbounded

_HUGE = 1e18  # A bound of this size stands for none, as the limits of float32 and int64 do.


def is_numeric(spec: Spec) -> bool:
    """Whether its values are amounts, as opposed to choices or flags.

    >>> is_numeric(Bounded(0, 9, (), torch.int64)), is_numeric(Categorical(10))
    (True, False)
    """
    return isinstance(spec, Bounded | Unbounded) and spec.dtype != torch.bool


def bounds(spec: Spec) -> tuple[Tensor, Tensor]:
    """The lowest and the highest value of each element. Without bounds, they are infinite floats.

    >>> bounds(Categorical(3))
    (tensor(0), tensor(2))
    """
    zero = spec.zero()
    if isinstance(spec, Bounded):
        return spec.low, spec.high
    if isinstance(spec, Categorical | MultiCategorical):
        return zero, zero + ((spec.n if isinstance(spec, Categorical) else spec.nvec) - 1)
    if is_numeric(spec):
        return zero - math.inf, zero + math.inf
    return zero, torch.ones_like(zero)


def action_bounds(spec: Spec) -> tuple[Tensor, Tensor]:
    """The bounds of a numeric action in float64, infinite where a huge one only stands for none.

    >>> [bound.item() for bound in action_bounds(Bounded(0.0, 3e38))]
    [0.0, inf]
    """
    if not isinstance(spec, Bounded):
        return spec.zero().double() - math.inf, spec.zero().double() + math.inf
    huge = 2**31 - 1 if spec.dtype == torch.int32 else _HUGE
    low, high = spec.low.double(), spec.high.double()
    return low.where(low > -huge, -math.inf), high.where(high < huge, math.inf)


def between(low: Tensor, high: Tensor, dtype: torch.dtype) -> Spec:
    """The spec of values from `low` to `high`, where NaN stands for no bound."""
    if dtype == torch.bool:
        return Binary(low.shape)
    if low.is_floating_point():
        low, high = low.where(~low.isnan(), -math.inf), high.where(~high.isnan(), math.inf)
    finite = torch.stack([low.isfinite(), high.isfinite()])
    if finite.any() if dtype.is_floating_point else finite.all():
        return Bounded(low, high, dtype=dtype)
    return Unbounded(low.shape, dtype)
