"""Immutable descriptions of the tensors of one env, without its batch dimensions."""

from rlkit.specs.base import Spec
from rlkit.specs.composite import Composite
from rlkit.specs.leaves import Binary, Bounded, Categorical, MultiCategorical, OneHot, Unbounded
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
    "from_gymnasium",
    "to_gymnasium",
]
