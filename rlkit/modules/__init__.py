"""Networks, and the policies and value functions that wrap them."""

from rlkit.modules.actors import Actor, StochasticActor
from rlkit.modules.distributions import Distribution, MaskedCategorical, Normal, TanhNormal
from rlkit.modules.mlp import MLP
from rlkit.modules.operators import ValueOperator

__all__ = [
    "MLP",
    "Actor",
    "Distribution",
    "MaskedCategorical",
    "Normal",
    "StochasticActor",
    "TanhNormal",
    "ValueOperator",
]
