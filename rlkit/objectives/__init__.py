"""Losses, estimators and target updaters, and the toolkit that they are written with."""

from rlkit.objectives.a2c import A2CLoss, ReinforceLoss
from rlkit.objectives.base import (
    DISTANCES,
    LossModule,
    OffPolicyLoss,
    PolicyGradientLoss,
    distance,
    quantile_loss,
)
from rlkit.objectives.bc import BCLoss, TD3BCLoss
from rlkit.objectives.bear import BEARLoss
from rlkit.objectives.calls import act, call, head_of, network_inputs, output_key, state_value
from rlkit.objectives.cql import CQLLoss, DiscreteCQLLoss
from rlkit.objectives.critics import ActionValues, Critics
from rlkit.objectives.crossq import CrossQLoss
from rlkit.objectives.diffuser import DecisionDiffuserLoss
from rlkit.objectives.dqn import DistributionalDQNLoss, DQNLoss, QRDQNLoss
from rlkit.objectives.estimators import (
    GAE,
    QLambdaEstimator,
    TD0Estimator,
    TD1Estimator,
    TDLambdaEstimator,
    ValueEstimator,
    VTrace,
)
from rlkit.objectives.fqe import FQELoss
from rlkit.objectives.iql import IQLLoss
from rlkit.objectives.lagrangian import GradientMultiplier, PIDMultiplier, PPOLagrangianLoss
from rlkit.objectives.plas import PLASLoss
from rlkit.objectives.policy import Policy
from rlkit.objectives.ppo import ClipPPOLoss, KLPENPPOLoss
from rlkit.objectives.pqn import PQNLoss
from rlkit.objectives.qmix import QMixLoss, team_reward
from rlkit.objectives.recurrent import RecurrentLoss
from rlkit.objectives.rnd import Novelty, RNDBonus, RNDLoss
from rlkit.objectives.rows import Rows
from rlkit.objectives.sac import DiscreteSACLoss, REDQLoss, SACLoss
from rlkit.objectives.targets import EMAUpdate, HardUpdate, SoftUpdate, TargetUpdater
from rlkit.objectives.td3 import DDPGLoss, TD3Loss
from rlkit.objectives.tqc import TQCLoss
from rlkit.objectives.wiring import actor_keys, bounds_of

__all__ = [
    "DISTANCES",
    "GAE",
    "A2CLoss",
    "ActionValues",
    "BCLoss",
    "BEARLoss",
    "CQLLoss",
    "ClipPPOLoss",
    "Critics",
    "CrossQLoss",
    "DDPGLoss",
    "DQNLoss",
    "DecisionDiffuserLoss",
    "DiscreteCQLLoss",
    "DiscreteSACLoss",
    "DistributionalDQNLoss",
    "EMAUpdate",
    "FQELoss",
    "GradientMultiplier",
    "HardUpdate",
    "IQLLoss",
    "KLPENPPOLoss",
    "LossModule",
    "Novelty",
    "OffPolicyLoss",
    "PIDMultiplier",
    "PLASLoss",
    "PPOLagrangianLoss",
    "PQNLoss",
    "Policy",
    "PolicyGradientLoss",
    "QLambdaEstimator",
    "QMixLoss",
    "QRDQNLoss",
    "REDQLoss",
    "RNDBonus",
    "RNDLoss",
    "RecurrentLoss",
    "ReinforceLoss",
    "Rows",
    "SACLoss",
    "SoftUpdate",
    "TD0Estimator",
    "TD1Estimator",
    "TD3BCLoss",
    "TD3Loss",
    "TDLambdaEstimator",
    "TQCLoss",
    "TargetUpdater",
    "VTrace",
    "ValueEstimator",
    "act",
    "actor_keys",
    "bounds_of",
    "call",
    "distance",
    "head_of",
    "network_inputs",
    "output_key",
    "quantile_loss",
    "state_value",
    "team_reward",
]
