"""What `--her` needs of an env: its goals, and the functions that judge them."""

import weakref
from functools import partial
from typing import Any, cast

import numpy as np

from rlkit._keys import show
from rlkit._seeding import seeded
from rlkit.data import HindsightSampler, LazyTensorStorage, ReplayBuffer
from rlkit.envs import EnvBase, SerialEnv, TransformedEnv
from rlkit.envs.base import attribute_of
from rlkit.recipes.common.observations import observed
from rlkit.recipes.common.online import OnlineConfig

_GOALS = ("achieved_goal",), ("desired_goal",)
_TRIAL_STEPS = 100


def check_goals(config: OnlineConfig, env: EnvBase) -> None:
    """Refuse an env that does not observe goals as Gymnasium-Robotics' do."""
    if not {*_GOALS} <= observed(env).keys():
        raise ValueError(
            f"--her relabels goals, so it needs the observations {show(*_GOALS)}, each one array. "
            f"{config.env} has {show(*observed(env))}. Give it those, or leave --her out."
        )


def hindsight_sampler(
    config: OnlineConfig, distance: float | None, **options: Any
) -> HindsightSampler:
    """A sampler with the functions of a spare env, once they have fitted some of its steps.

    The envs that train may be in other processes. `options` go to the sampler.
    """
    with seeded(config.seed):
        env = config.make_env(1)
        try:
            functions = _goal_functions(config, env, distance)
            trial = TransformedEnv(env, *config.make_transforms(env))
            trial.set_seed(config.seed)
            steps = trial.rollout(_TRIAL_STEPS, break_when_any_done=False)
            ReplayBuffer(LazyTensorStorage(1), HindsightSampler(*functions)).extend(steps)
            sampler = HindsightSampler(*functions, **options)
        except BaseException:
            env.close()
            raise
    weakref.finalize(sampler, env.close)
    return sampler


def _goal_functions(config: OnlineConfig, env: EnvBase, distance: float | None) -> tuple[Any, Any]:
    member = cast(Any, env.simulator).envs[0] if isinstance(env, SerialEnv) else env
    reward, terminated = (_method(member, f"compute_{name}") for name in ("reward", "terminated"))
    if reward is None and distance is None:
        raise ValueError(
            f"her needs a method compute_reward(achieved_goal, desired_goal, info), which "
            f"{config.env} lacks on the {config.backend} backend. Add it or, if the reward is 0 "
            "within some distance of the goal and else -1, give that as goal_distance."
        )
    if reward is not None and distance is not None:
        raise ValueError(f"{config.env} has its own compute_reward. Leave out goal_distance.")
    return reward or partial(_sparse_reward, distance), terminated


def _method(env: EnvBase, name: str) -> Any:
    try:
        method = attribute_of(env, name)
    except AttributeError:
        return None
    # A subclass of Gymnasium-Robotics' GoalEnv can be made without defining all its methods.
    return None if getattr(method, "__isabstractmethod__", False) else method


def _sparse_reward(distance: Any, achieved: Any, desired: Any, info: Any) -> Any:
    gaps = np.atleast_1d(np.subtract(achieved, desired, dtype=np.float32))
    return (np.linalg.norm(gaps, axis=-1) <= distance) - 1.0
