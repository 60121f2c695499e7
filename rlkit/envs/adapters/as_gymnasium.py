"""An rlkit env, for libraries that expect Gymnasium's interface."""

from typing import Any

from rlkit._keys import show
from rlkit.envs.base import EnvBase
from rlkit.envs.layout import COST


def as_gymnasium(env: EnvBase) -> Any:
    """`env` as a `gymnasium.Env`, or a batch as a `VectorEnv` that resets in the same step.

    Observations are a `Dict` unless `"observation"` is the only one, and likewise actions. The
    env must have a single reward. A cost goes into `info`. It renders if the simulator has a
    `render_mode`. Closing the result closes `env`.

    >>> from rlkit.envs import CartPoleEnv
    >>> gym_env = as_gymnasium(CartPoleEnv())
    >>> observation, info = gym_env.reset(seed=0)
    >>> gym_env.step(gym_env.action_space.sample())[1:]
    (1.0, False, False, {})
    """
    from rlkit.envs.adapters.gym_views import GymView, VectorView

    if not isinstance(env, EnvBase):
        raise TypeError(f"Expected an rlkit env, not a {type(env).__name__}.")
    rewards = {path: spec for path, spec in env.specs.reward.leaves().items() if path != COST}
    if (count := sum(spec.shape.numel() for spec in rewards.values())) != 1:
        raise ValueError(
            f"A Gymnasium env has one reward a step, but this env has {count}, in "
            f"{show(*rewards)}. Add a transform that sums them or drops the others."
        )
    if len(env.batch_size) > 1:
        raise ValueError(
            f"A Gymnasium vector env has one batch dimension, but this env has the batch size "
            f"{tuple(env.batch_size)}."
        )
    return VectorView(env) if env.batch_size else GymView(env)
