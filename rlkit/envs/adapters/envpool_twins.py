"""The Gymnasium tasks for which `make_env` may take EnvPool unasked."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from rlkit.envs.adapters.infos import VelocityCost


class Twin(NamedTuple):
    """A Gymnasium task for which EnvPool's simulator of the same name may stand in.

    A matching name proves nothing: EnvPool's Humanoid-v4 observes no contact forces, and its
    Pendulum swings by other equations. The tests compare the two on everything in `TWINS`.
    """

    entry_point: str
    time_limit: int | None
    infos: tuple[str, ...] = ()  # The entries of `info` that are the same.


def _classic(module: str, name: str, time_limit: int) -> Twin:
    return Twin(f"gymnasium.envs.classic_control.{module}:{name}Env", time_limit)


def _mujoco(module: str, name: str, *infos: str) -> Twin:
    return Twin(f"gymnasium.envs.mujoco.{module}:{name}Env", 1000, infos)


# Positions are left out: at a reset EnvPool reports zero, and Gymnasium's v5 the true one.
TWINS = {
    "Acrobot-v1": _classic("acrobot", "Acrobot", 500),
    "CartPole-v0": _classic("cartpole", "CartPole", 200),
    "CartPole-v1": _classic("cartpole", "CartPole", 500),
    "MountainCar-v0": _classic("mountain_car", "MountainCar", 200),
    "MountainCarContinuous-v0": _classic("continuous_mountain_car", "Continuous_MountainCar", 999),
    "CliffWalking-v1": Twin("gymnasium.envs.toy_text.cliffwalking:CliffWalkingEnv", None),
    "HalfCheetah-v4": _mujoco("half_cheetah_v4", "HalfCheetah", "x_velocity", "reward_ctrl"),
    "HalfCheetah-v5": _mujoco("half_cheetah_v5", "HalfCheetah", "x_velocity", "reward_ctrl"),
    "Hopper-v4": _mujoco("hopper_v4", "Hopper", "x_velocity"),
    "Hopper-v5": _mujoco("hopper_v5", "Hopper", "x_velocity"),
    "InvertedDoublePendulum-v4": _mujoco("inverted_double_pendulum_v4", "InvertedDoublePendulum"),
    "InvertedDoublePendulum-v5": _mujoco("inverted_double_pendulum_v5", "InvertedDoublePendulum"),
    "InvertedPendulum-v4": _mujoco("inverted_pendulum_v4", "InvertedPendulum"),
    "InvertedPendulum-v5": _mujoco("inverted_pendulum_v5", "InvertedPendulum"),
    "Reacher-v4": Twin("gymnasium.envs.mujoco.reacher_v4:ReacherEnv", 50),
    "Reacher-v5": Twin("gymnasium.envs.mujoco.reacher_v5:ReacherEnv", 50),
    "Swimmer-v4": _mujoco("swimmer_v4", "Swimmer", "x_velocity", "y_velocity", "reward_ctrl"),
    "Swimmer-v5": _mujoco("swimmer_v5", "Swimmer", "x_velocity", "y_velocity", "reward_ctrl"),
    "Walker2d-v4": _mujoco("walker2d_v4", "Walker2d", "x_velocity"),
    "Walker2d-v5": _mujoco("walker2d_v5", "Walker2d", "x_velocity"),
}


def pool_stands_in(env_id: str, options: Mapping[str, Any]) -> bool:
    """Whether `EnvPoolEnv` gives the task that `GymEnv` would. EnvPool need not be installed.

    >>> pool_stands_in("CartPole-v1", {"max_episode_steps": 100})
    True
    >>> pool_stands_in("CartPole-v1", {"sutton_barto_reward": True})
    False
    """
    import gymnasium

    twin, spec = TWINS.get(env_id), gymnasium.registry.get(env_id)
    if twin is None or spec is None:
        return False
    untouched = (
        spec.entry_point == twin.entry_point
        and spec.max_episode_steps == twin.time_limit
        and not spec.kwargs
        and not spec.additional_wrappers
    )
    return untouched and all(_is_equal(twin, name, value) for name, value in options.items())


def _is_equal(twin: Twin, option: str, value: Any) -> bool:
    """Whether an option does the same on both backends."""
    match option, value:
        case ("max_episode_steps", None) | ("cost", None | False) | ("from_pixels", False):
            return True
        case "num_threads", _:  # It changes only the speed.
            return True
        case "max_episode_steps", int():
            return not isinstance(value, bool) and (value > 0 or value == -1)
        case "float_dtype", _:
            return value is torch.float32  # EnvPool's rewards have no more digits than that.
        case "cost" | "info_keys", str():
            return value in twin.infos
        case "cost", _:  # Any other function may read any entry of `info`.
            return type(value) is VelocityCost and "x_velocity" in twin.infos
        case "info_keys", list() | tuple() | Mapping():  # Looking would use up an iterator.
            return all(name in twin.infos for name in value)
    return False
