"""Networks, and the policies and value functions that wrap them."""

from rlkit.modules.actors import Actor, StochasticActor
from rlkit.modules.diffuser import DecisionDiffuser
from rlkit.modules.diffusion import GaussianDiffusion
from rlkit.modules.distributions import Distribution, MaskedCategorical, Normal, TanhNormal
from rlkit.modules.exploration import (
    AdditiveGaussianModule,
    EGreedyModule,
    OrnsteinUhlenbeckProcessModule,
)
from rlkit.modules.inverse_dynamics import AutoregressiveInverseDynamics, InverseDynamics
from rlkit.modules.mlp import MLP
from rlkit.modules.networks import ConvNet, DuelingHead, EnsembleMLP
from rlkit.modules.operators import ValueOperator
from rlkit.modules.planner import DiffusionPlanner
from rlkit.modules.q_value import QValueActor
from rlkit.modules.recurrent import GRUModule, LSTMModule
from rlkit.modules.refinement import ActionPerturbation, BestSampleActor
from rlkit.modules.unet import TemporalUNet
from rlkit.modules.vae import ConditionalVAE

__all__ = [
    "MLP",
    "ActionPerturbation",
    "Actor",
    "AdditiveGaussianModule",
    "AutoregressiveInverseDynamics",
    "BestSampleActor",
    "ConditionalVAE",
    "ConvNet",
    "DecisionDiffuser",
    "DiffusionPlanner",
    "Distribution",
    "DuelingHead",
    "EGreedyModule",
    "EnsembleMLP",
    "GRUModule",
    "GaussianDiffusion",
    "InverseDynamics",
    "LSTMModule",
    "MaskedCategorical",
    "Normal",
    "OrnsteinUhlenbeckProcessModule",
    "QValueActor",
    "StochasticActor",
    "TanhNormal",
    "TemporalUNet",
    "ValueOperator",
]
