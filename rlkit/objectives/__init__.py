"""Losses, the estimators that prepare a batch for them, and target updaters."""

from rlkit.objectives.base import LossModule
from rlkit.objectives.bc import BCLoss, TD3BCLoss
from rlkit.objectives.bear import BEARLoss
from rlkit.objectives.cql import CQLLoss, DiscreteCQLLoss
from rlkit.objectives.diffuser import DecisionDiffuserLoss, EMAUpdate
from rlkit.objectives.dqn import DistributionalDQNLoss, DQNLoss, QRDQNLoss
from rlkit.objectives.estimators import GAE, TD0Estimator, TD1Estimator, TDLambdaEstimator, VTrace
from rlkit.objectives.iql import IQLLoss
from rlkit.objectives.lagrangian import PPOLagrangianLoss
from rlkit.objectives.multipliers import GradientMultiplier, PIDMultiplier
from rlkit.objectives.plas import PLASLoss
from rlkit.objectives.policy_gradient import A2CLoss, ReinforceLoss
from rlkit.objectives.ppo import ClipPPOLoss, KLPENPPOLoss
from rlkit.objectives.sac import DiscreteSACLoss, REDQLoss, SACLoss
from rlkit.objectives.targets import HardUpdate, SoftUpdate
from rlkit.objectives.td3 import DDPGLoss, TD3Loss

__all__ = [
    "GAE",
    "A2CLoss",
    "BCLoss",
    "BEARLoss",
    "CQLLoss",
    "ClipPPOLoss",
    "DDPGLoss",
    "DQNLoss",
    "DecisionDiffuserLoss",
    "DiscreteCQLLoss",
    "DiscreteSACLoss",
    "DistributionalDQNLoss",
    "EMAUpdate",
    "GradientMultiplier",
    "HardUpdate",
    "IQLLoss",
    "KLPENPPOLoss",
    "LossModule",
    "PIDMultiplier",
    "PLASLoss",
    "PPOLagrangianLoss",
    "QRDQNLoss",
    "REDQLoss",
    "ReinforceLoss",
    "SACLoss",
    "SoftUpdate",
    "TD0Estimator",
    "TD1Estimator",
    "TD3BCLoss",
    "TD3Loss",
    "TDLambdaEstimator",
    "VTrace",
]
