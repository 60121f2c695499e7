"""Immutable descriptions of the tensors of one env, without its batch dimensions."""

from rlkit.specs.choices import choice_counts
from rlkit.specs.composite import Composite
from rlkit.specs.leaves import (
    Binary,
    Bounded,
    Categorical,
    MultiCategorical,
    OneHot,
    Spec,
    Unbounded,
    action_bounds,
    bounds,
    is_numeric,
)
from rlkit.specs.spaces import from_gymnasium, to_gymnasium

__all__ = [
    "Binary",
    "Bounded",
    "Categorical",
    "Composite",
    "MultiCategorical",
    "OneHot",
    "Spec",
    "Unbounded",
    "action_bounds",
    "bounds",
    "choice_counts",
    "from_gymnasium",
    "is_numeric",
    "to_gymnasium",
]
