"""Networks, and the policies and value functions that wrap them."""

from rlkit.modules.actions import ActionBounds
from rlkit.modules.actors import Actor, StochasticActor
from rlkit.modules.diffusion.gaussian import GaussianDiffusion
from rlkit.modules.diffusion.inverse_dynamics import AutoregressiveInverseDynamics, InverseDynamics
from rlkit.modules.diffusion.model import DecisionDiffuser
from rlkit.modules.diffusion.planner import DiffusionPlanner
from rlkit.modules.diffusion.unet import TemporalUNet
from rlkit.modules.distributions import Distribution, MaskedCategorical, Normal, TanhNormal
from rlkit.modules.exploration import (
    AdditiveGaussianModule,
    EGreedyModule,
    OrnsteinUhlenbeckProcessModule,
)
from rlkit.modules.layers import BatchRenorm, MonteCarloDropout
from rlkit.modules.mixers import QMixer
from rlkit.modules.networks import MLP, ConvNet, DuelingHead, EnsembleMLP
from rlkit.modules.noisy import NoisyLinear, make_noisy
from rlkit.modules.offline import ActionPerturbation, BestSampleActor, ConditionalVAE
from rlkit.modules.operators import ValueOperator
from rlkit.modules.q_value import QValueActor
from rlkit.modules.recurrent import GRUModule, LSTMModule
from rlkit.modules.residual import ResidualMLP
from rlkit.modules.schedulable import Schedulable

__all__ = [
    "MLP",
    "ActionBounds",
    "ActionPerturbation",
    "Actor",
    "AdditiveGaussianModule",
    "AutoregressiveInverseDynamics",
    "BatchRenorm",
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
    "MonteCarloDropout",
    "NoisyLinear",
    "Normal",
    "OrnsteinUhlenbeckProcessModule",
    "QMixer",
    "QValueActor",
    "ResidualMLP",
    "Schedulable",
    "StochasticActor",
    "TanhNormal",
    "TemporalUNet",
    "ValueOperator",
    "make_noisy",
]
