"""Updating, saving and recording a training run, in one process or several."""

from rlkit.training.checkpoints.saving import load, read_checkpoint, save
from rlkit.training.distributed.advantages import pool_advantages
from rlkit.training.distributed.data_parallel import DataParallelLearner
from rlkit.training.distributed.ranks import all_gather, rank, world_size
from rlkit.training.estimation.estimate import estimate_return
from rlkit.training.export import export_policy
from rlkit.training.learner.learner import Learner
from rlkit.training.runs.config import RunConfig
from rlkit.training.runs.loggers import CSVLogger, Logger, TensorBoardLogger, WandbLogger
from rlkit.training.runs.run import Callback, Run
from rlkit.training.runs.saved import SavedRun

__all__ = [
    "CSVLogger",
    "Callback",
    "DataParallelLearner",
    "Learner",
    "Logger",
    "Run",
    "RunConfig",
    "SavedRun",
    "TensorBoardLogger",
    "WandbLogger",
    "all_gather",
    "estimate_return",
    "export_policy",
    "load",
    "pool_advantages",
    "rank",
    "read_checkpoint",
    "save",
    "world_size",
]
