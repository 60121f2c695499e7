"""Updating, saving and recording a training run, in one process or several."""

from rlkit.training.checkpoint import load, save
from rlkit.training.config import RunConfig
from rlkit.training.data_parallel import DataParallelLearner
from rlkit.training.distributed import pool_advantages, world_size
from rlkit.training.export import export_policy
from rlkit.training.learner import Learner
from rlkit.training.loggers import CSVLogger, Logger, TensorBoardLogger, WandbLogger
from rlkit.training.run import Run

__all__ = [
    "CSVLogger",
    "DataParallelLearner",
    "Learner",
    "Logger",
    "Run",
    "RunConfig",
    "TensorBoardLogger",
    "WandbLogger",
    "export_policy",
    "load",
    "pool_advantages",
    "save",
    "world_size",
]
