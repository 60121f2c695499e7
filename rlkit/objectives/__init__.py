"""Losses, and the estimators that prepare a batch for them."""

from rlkit.objectives.base import LossModule
from rlkit.objectives.estimators import GAE, TD0Estimator, TD1Estimator, TDLambdaEstimator, VTrace
from rlkit.objectives.ppo import ClipPPOLoss

__all__ = [
    "GAE",
    "ClipPPOLoss",
    "LossModule",
    "TD0Estimator",
    "TD1Estimator",
    "TDLambdaEstimator",
    "VTrace",
]
