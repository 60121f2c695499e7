"""Networks, and the policies and value functions that wrap them."""

from rlkit.modules.actors import Actor, StochasticActor
from rlkit.modules.distributions import Distribution, MaskedCategorical, Normal, TanhNormal
from rlkit.modules.exploration import (
    AdditiveGaussianModule,
    EGreedyModule,
    OrnsteinUhlenbeckProcessModule,
)
from rlkit.modules.mlp import MLP
from rlkit.modules.networks import ConvNet, DuelingHead, EnsembleMLP
from rlkit.modules.operators import ValueOperator
from rlkit.modules.q_value import QValueActor
from rlkit.modules.recurrent import GRUModule, LSTMModule

__all__ = [
    "MLP",
    "Actor",
    "AdditiveGaussianModule",
    "ConvNet",
    "Distribution",
    "DuelingHead",
    "EGreedyModule",
    "EnsembleMLP",
    "GRUModule",
    "LSTMModule",
    "MaskedCategorical",
    "Normal",
    "OrnsteinUhlenbeckProcessModule",
    "QValueActor",
    "StochasticActor",
    "TanhNormal",
    "ValueOperator",
]
