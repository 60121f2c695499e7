"""Updating, saving and recording a training run."""

from rlkit.training.checkpoint import load, save
from rlkit.training.config import RunConfig
from rlkit.training.learner import Learner
from rlkit.training.run import Run

__all__ = ["Learner", "Run", "RunConfig", "load", "save"]
