"""Gymnasium envs in rlkit, and rlkit envs in Gymnasium.

The files `gym_*.py` do the work. They import Gymnasium, so they are loaded on first use.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, cast

import torch

from rlkit._keys import show
from rlkit._tracing import is_tracing
from rlkit.envs.adapters.infos import Cost, InfoKeys
from rlkit.envs.arrays import SimulatorEnv
from rlkit.envs.base import EnvBase
from rlkit.envs.layout import COST
from rlkit.envs.names import make_registered

if TYPE_CHECKING:
    import gymnasium


class GymEnv(SimulatorEnv):
    """A Gymnasium env, given by its id or as an instance. A vector env becomes a batch.

    Observations that are a `Dict` keep their keys, and others go under `"observation"`.
    `info_keys` lifts entries of `info` into the observations, and renames them if it is a mapping.
    `from_pixels` adds the rendered `[height, width, 3]` frame as `"pixels"`. Finding the shapes
    of either costs one reset and one step. `info_metrics` names numbers in `info` that runs log
    and `evaluate` reports. Further keywords go to `gymnasium.make`.

    A mask in the observation, in `info` or from a method `action_masks()` becomes
    `"action_mask"`, unless `masks` is false. Looking for one may cost a reset.

    `cost=True` takes a `"cost"` from a step of six values, as in Safety-Gymnasium, or from
    `info["cost"]`. `cost=` may also be another key, or a function of `info` such as `VelocityCost`.

    >>> env = GymEnv("Pendulum-v1", g=9.81)
    >>> env.rollout(3)["next", "observation"].shape
    torch.Size([3, 3])
    """

    def __init__(
        self,
        env: "str | gymnasium.Env[Any, Any] | gymnasium.vector.VectorEnv[Any, Any, Any]",
        *,
        info_keys: InfoKeys = (),
        info_metrics: Iterable[str] = (),
        from_pixels: bool = False,
        cost: Cost = None,
        masks: bool = True,
        float_dtype: torch.dtype = torch.float32,
        device: torch.device | str = "cpu",
        **options: Any,
    ) -> None:
        import gymnasium

        from rlkit.envs.adapters.gym_simulator import GymSimulator, Reading, pass_cost_on
        from rlkit.envs.adapters.gym_vector import vector_simulator

        if isinstance(env, str):
            env = make_registered(
                env, **({"render_mode": "rgb_array"} if from_pixels else {}) | options
            )
            env = pass_cost_on(env) if cost in (True, "cost") else env
        elif options:
            raise TypeError(f"{list(options)} would go to gymnasium.make, but the env is made.")
        if not isinstance(env, gymnasium.Env | gymnasium.vector.VectorEnv):
            raise TypeError(f"GymEnv takes an id or a Gymnasium env, not a {type(env).__name__}.")
        if any(kind.__module__.startswith("envpool") for kind in type(env).__mro__):
            raise TypeError("This is an EnvPool pool: use EnvPoolEnv(id, num_envs), not GymEnv.")
        reading = Reading(info_keys, info_metrics, from_pixels, cost, masks, float_dtype)
        make = vector_simulator if isinstance(env, gymnasium.vector.VectorEnv) else GymSimulator
        super().__init__(make(env, reading), device)

    @property
    def gym_env(self) -> Any:
        """The Gymnasium env inside."""
        if is_tracing():  # A graph would keep whatever it read there.
            raise RuntimeError("the simulator is read through gym_env")
        return cast(Any, self.simulator).env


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
