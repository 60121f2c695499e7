"""Losses, the estimators that prepare a batch for them, and target updaters."""

from rlkit.objectives.base import LossModule
from rlkit.objectives.dqn import DistributionalDQNLoss, DQNLoss, QRDQNLoss
from rlkit.objectives.estimators import GAE, TD0Estimator, TD1Estimator, TDLambdaEstimator, VTrace
from rlkit.objectives.policy_gradient import A2CLoss, ReinforceLoss
from rlkit.objectives.ppo import ClipPPOLoss, KLPENPPOLoss
from rlkit.objectives.sac import DiscreteSACLoss, REDQLoss, SACLoss
from rlkit.objectives.targets import HardUpdate, SoftUpdate
from rlkit.objectives.td3 import DDPGLoss, TD3Loss

__all__ = [
    "GAE",
    "A2CLoss",
    "ClipPPOLoss",
    "DDPGLoss",
    "DQNLoss",
    "DiscreteSACLoss",
    "DistributionalDQNLoss",
    "HardUpdate",
    "KLPENPPOLoss",
    "LossModule",
    "QRDQNLoss",
    "REDQLoss",
    "ReinforceLoss",
    "SACLoss",
    "SoftUpdate",
    "TD0Estimator",
    "TD1Estimator",
    "TD3Loss",
    "TDLambdaEstimator",
    "VTrace",
]
