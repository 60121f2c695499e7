"""Envs, batches of them, and transforms."""

from rlkit._moments import RunningMoments
from rlkit.envs.adapters.envpool import EnvPoolEnv
from rlkit.envs.adapters.gym import GymEnv, as_gymnasium
from rlkit.envs.adapters.infos import VelocityCost
from rlkit.envs.adapters.pettingzoo import PettingZooEnv
from rlkit.envs.adapters.tensor_vector import TensorVectorEnv
from rlkit.envs.adapters.vmas import VmasEnv
from rlkit.envs.arrays import SimulatorEnv
from rlkit.envs.base import EnvBase
from rlkit.envs.checks import check_env_specs
from rlkit.envs.description import DescribedEnv
from rlkit.envs.layout import DoneGroup, EnvSpecs, is_cost
from rlkit.envs.make import make_env
from rlkit.envs.mdp import step_mdp
from rlkit.envs.names import env_name
from rlkit.envs.parallel import ParallelEnv
from rlkit.envs.predictor import Predictor
from rlkit.envs.seeds import spawn_seeds
from rlkit.envs.serial import SerialEnv
from rlkit.envs.simulator import Simulator
from rlkit.envs.tasks.circle import PointCircleEnv
from rlkit.envs.tasks.classic import CartPoleEnv, PendulumEnv
from rlkit.envs.tasks.navigation import NavigationEnv
from rlkit.envs.tasks.ring import RingEnv
from rlkit.envs.tasks.two_step import TwoStepEnv
from rlkit.envs.transforms.actions import (
    ActionMask,
    ClipAction,
    FrameSkip,
    NormalizeAction,
    RescaleAction,
)
from rlkit.envs.transforms.base import Compose, Transform
from rlkit.envs.transforms.env import TransformedEnv
from rlkit.envs.transforms.episode import RewardSum, StepCounter
from rlkit.envs.transforms.images import GrayScale, Resize, ToTensorImage
from rlkit.envs.transforms.keys import Exclude, Rename, Select
from rlkit.envs.transforms.maps import MapTransform
from rlkit.envs.transforms.previous_action import PreviousAction
from rlkit.envs.transforms.shapes import CatFrames, CatTensors, FlattenObservation
from rlkit.envs.transforms.values import DTypeCast, ObservationNorm, RewardClipping, RewardScaling
from rlkit.envs.transforms.vecnorm import VecNorm

__all__ = [
    "ActionMask",
    "CartPoleEnv",
    "CatFrames",
    "CatTensors",
    "ClipAction",
    "Compose",
    "DTypeCast",
    "DescribedEnv",
    "DoneGroup",
    "EnvBase",
    "EnvPoolEnv",
    "EnvSpecs",
    "Exclude",
    "FlattenObservation",
    "FrameSkip",
    "GrayScale",
    "GymEnv",
    "MapTransform",
    "NavigationEnv",
    "NormalizeAction",
    "ObservationNorm",
    "ParallelEnv",
    "PendulumEnv",
    "PettingZooEnv",
    "PointCircleEnv",
    "Predictor",
    "PreviousAction",
    "Rename",
    "RescaleAction",
    "Resize",
    "RewardClipping",
    "RewardScaling",
    "RewardSum",
    "RingEnv",
    "RunningMoments",
    "Select",
    "SerialEnv",
    "Simulator",
    "SimulatorEnv",
    "StepCounter",
    "TensorVectorEnv",
    "ToTensorImage",
    "Transform",
    "TransformedEnv",
    "TwoStepEnv",
    "VecNorm",
    "VelocityCost",
    "VmasEnv",
    "as_gymnasium",
    "check_env_specs",
    "env_name",
    "is_cost",
    "make_env",
    "spawn_seeds",
    "step_mdp",
]
