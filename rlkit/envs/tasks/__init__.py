"""Tasks written in tensors, which are batched, run on any device and can be traced."""

from collections.abc import Callable

from rlkit.envs.base import EnvBase
from rlkit.envs.tasks.circle import PointCircleEnv
from rlkit.envs.tasks.classic import CartPoleEnv, PendulumEnv
from rlkit.envs.tasks.navigation import NavigationEnv
from rlkit.envs.tasks.ring import RingEnv
from rlkit.envs.tasks.two_step import TwoStepEnv

TASKS: dict[str, Callable[..., EnvBase]] = {
    "CartPole-v1": CartPoleEnv,
    "Pendulum-v1": PendulumEnv,
    "Navigation-v0": NavigationEnv,
    "Ring-v0": RingEnv,
    "PointCircle-v0": PointCircleEnv,
    "TwoStep-v0": TwoStepEnv,
}
