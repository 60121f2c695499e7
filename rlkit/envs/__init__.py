"""Envs, batches of them, and transforms."""

from rlkit.envs.adapters.envpool import EnvPoolEnv
from rlkit.envs.adapters.gym import GymEnv
from rlkit.envs.adapters.pettingzoo import PettingZooEnv
from rlkit.envs.base import EnvBase
from rlkit.envs.checks import check_env_specs
from rlkit.envs.layout import DoneGroup, EnvSpecs
from rlkit.envs.make import make_env
from rlkit.envs.mdp import step_mdp
from rlkit.envs.seeds import spawn_seeds
from rlkit.envs.serial import SerialEnv
from rlkit.envs.tasks.classic import CartPoleEnv, PendulumEnv
from rlkit.envs.tasks.navigation import NavigationEnv
from rlkit.envs.transforms.actions import ClipAction
from rlkit.envs.transforms.base import Compose, Transform
from rlkit.envs.transforms.env import TransformedEnv
from rlkit.envs.transforms.episode import RewardSum, StepCounter
from rlkit.envs.transforms.vecnorm import VecNorm

__all__ = [
    "CartPoleEnv",
    "ClipAction",
    "Compose",
    "DoneGroup",
    "EnvBase",
    "EnvPoolEnv",
    "EnvSpecs",
    "GymEnv",
    "NavigationEnv",
    "PendulumEnv",
    "PettingZooEnv",
    "RewardSum",
    "SerialEnv",
    "StepCounter",
    "Transform",
    "TransformedEnv",
    "VecNorm",
    "check_env_specs",
    "make_env",
    "spawn_seeds",
    "step_mdp",
]
