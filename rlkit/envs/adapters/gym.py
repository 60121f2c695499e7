"""Gymnasium envs."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from rlkit._extras import installed, missing
from rlkit._keys import suggest
from rlkit._tracing import is_tracing
from rlkit.envs.adapters.codec import Codec, InfoKeys, Infos, observation_codec, put
from rlkit.envs.adapters.costs import Cost, Costs, returns_six
from rlkit.envs.adapters.tape import Tape
from rlkit.envs.arrays import ArrayEnv, Arrays, Mask, Simulator
from rlkit.envs.layout import TERMINATED, TRUNCATED, EnvSpecs
from rlkit.specs import Bounded

if TYPE_CHECKING:
    import gymnasium

REWARD, PIXELS = ("reward",), ("pixels",)


class GymEnv(ArrayEnv):
    """A Gymnasium env, given by its id or as an instance. A vector env becomes a batch.

    Observations that are a `Dict` keep their keys, and others go under `"observation"`.
    `info_keys` lifts entries of `info` into the observations, and renames them if it is a mapping.
    `from_pixels` adds the rendered `[height, width, 3]` frame as `"pixels"`. Finding the shapes
    of either costs one reset and one step. Further keywords go to `gymnasium.make`.

    A step of six values, as in Safety-Gymnasium, gives a `"cost"` beside the reward. So does
    `cost=`, which is a key of `info` or a function of `info`, such as `VelocityCost`.

    >>> env = GymEnv("Pendulum-v1", g=9.81)
    >>> env.rollout(3)["next", "observation"].shape
    torch.Size([3, 3])
    """

    _simulator: "GymSimulator"

    def __init__(
        self,
        env: "str | gymnasium.Env[Any, Any] | gymnasium.vector.VectorEnv[Any, Any, Any]",
        *,
        info_keys: InfoKeys = (),
        from_pixels: bool = False,
        cost: Cost = None,
        float_dtype: torch.dtype = torch.float32,
        device: torch.device | str = "cpu",
        **options: Any,
    ) -> None:
        import gymnasium

        from rlkit.envs.adapters.gym_cost import pass_cost_on
        from rlkit.envs.adapters.gym_vector import VectorSimulator

        if isinstance(env, str):
            env = _make(env, **({"render_mode": "rgb_array"} if from_pixels else {}) | options)
            cost = pass_cost_on(env, cost)
        elif options:
            raise TypeError(f"{list(options)} would go to gymnasium.make, but the env is made.")
        if not isinstance(env, gymnasium.Env | gymnasium.vector.VectorEnv):
            raise TypeError(f"GymEnv takes an id or a Gymnasium env, not a {type(env).__name__}.")
        if any(kind.__module__.startswith("envpool") for kind in type(env).__mro__):
            raise TypeError("This is an EnvPool pool: use EnvPoolEnv(id, num_envs), not GymEnv.")
        kind = VectorSimulator if isinstance(env, gymnasium.vector.VectorEnv) else GymSimulator
        super().__init__(kind(env, info_keys, from_pixels, cost, float_dtype), device)

    @property
    def gym_env(self) -> Any:
        """The Gymnasium env inside."""
        if is_tracing():  # A graph would keep whatever it read there.
            raise RuntimeError("the simulator is read through gym_env")
        return self._simulator.env


def _make(env_id: str, **options: Any) -> Any:
    import gymnasium

    if ".py:" in env_id:
        raise ValueError(
            f"{env_id} names a file. Name its module, without .py, and put its folder on "
            "PYTHONPATH."
        )
    try:
        return gymnasium.make(env_id, **options)
    except (gymnasium.error.UnregisteredEnv, gymnasium.error.DeprecatedEnv) as error:
        raise unknown_id(env_id, "Gymnasium", list(gymnasium.registry)) from error
    except (gymnasium.error.DependencyNotInstalled, ModuleNotFoundError) as error:
        spec = gymnasium.registry.get(env_id)
        if spec and "mujoco" in str(spec.entry_point):
            raise missing(env_id, "gymnasium[mujoco]", "mujoco") from error
        raise ImportError(f"{env_id} needs a package that is not installed: {error}") from error
    except gymnasium.error.Error as error:
        raise ValueError(f"Gymnasium cannot make {env_id!r}: {error}") from error


def unknown_id(env_id: str, where: str, known: list[str]) -> ValueError:
    """The error for an env id that nobody has."""
    message = f"There is no env {env_id!r} in {where}.{suggest(env_id, known)}"
    if not installed("envpool"):
        message += " Atari and dm_control tasks come with EnvPool: `pip install envpool`."
    return ValueError(message)


class GymSimulator(Simulator):
    """One Gymnasium env."""

    batch_size: tuple[int, ...] = ()

    def __init__(
        self, env: Any, info_keys: InfoKeys, from_pixels: bool, cost: Cost, float_dtype: torch.dtype
    ) -> None:
        self.env, self.from_pixels = env, from_pixels
        self.name = getattr(env.spec, "id", None) or type(env.unwrapped).__name__
        self.pending_seed: Any = None
        with suppress(Exception):  # Made on first use, which must not come after the anchor.
            env.unwrapped.np_random  # noqa: B018
        self.tape = Tape(self.name, self, ("env", "ended", "waiting"), math.prod(self.batch_size))
        prefix = "single_" if self.batch_size else ""
        observation_space = getattr(env, f"{prefix}observation_space")
        self.observation = observation_codec(observation_space, float_dtype, self.name)
        self.action = Codec(
            getattr(env, f"{prefix}action_space"), ("action",), float_dtype, self.name
        )
        self.infos = Infos(info_keys, self.name)
        self.costs = Costs(True if cost is None and returns_six(env) else cost, self.name)
        observed = self.observation.spec
        if self.infos.paths or from_pixels:
            info = env.step(self.trial_action(*env.reset()))[-1]
            info = {**info, **info.get("final_info", {})}
            observed = self.infos.extend(observed, info, len(self.batch_size), float_dtype)
        if from_pixels:
            if env.render_mode != "rgb_array":
                raise ValueError(
                    f'from_pixels needs {self.name} made with render_mode="rgb_array".'
                )
            observed = observed.set(PIXELS, Bounded(0, 255, self.render().shape[-3:], torch.uint8))
        self.specs = EnvSpecs(observed, self.action.spec, self.costs.rewards(float_dtype))

    def trial_action(self, observation: Any, info: Any) -> Any:
        """An action for the step that shows what `info` holds. It is legal, if there is a mask."""
        space = getattr(self.env, "single_action_space" if self.batch_size else "action_space")
        for source in observation, info:
            if isinstance(source, Mapping) and "action_mask" in source and hasattr(space, "start"):
                mask = np.asarray(source["action_mask"])
                if mask.shape == (*self.batch_size, getattr(space, "n", None)):
                    return space.start + mask.argmax(-1)
        return self.env.action_space.sample()

    def bind(self, arrays: Arrays) -> None:
        super().bind(arrays)
        self.read_action = self.action.reader(arrays)
        self.tape.bind(
            [arrays[path] for path in self.specs._actions],
            [arrays[path] for path in self.observation.spec.leaves()],
        )
        self.reward, self.terminated, self.truncated = (
            arrays[path][..., 0] for path in (REWARD, TERMINATED, TRUNCATED)
        )

    def reset(self, mask: Mask) -> None:
        self.tape.reset(self.pending_seed)
        observation, info = self.env.reset(seed=self.pending_seed)
        self.pending_seed = None
        self.observe(observation, info, reset=True)

    def step(self, mask: Mask) -> None:
        self.tape.step()
        observation, reward, *cost, terminated, truncated, info = self.env.step(self.read_action())
        if cost or self.costs.source:
            self.costs.write(self.arrays, cost, info)
        if not isinstance(reward, float | int):
            if np.size(reward) != 1:
                put(self.reward, reward, self.name, REWARD)
            reward = np.asarray(reward).item()
        self.reward[()], self.terminated[()], self.truncated[()] = reward, terminated, truncated
        self.observe(observation, info, reset=False)

    def observe(self, observation: Any, info: Any, *, reset: bool) -> None:
        """Write everything that is observed."""
        self.observation.write(self.arrays, observation)
        if self.infos.paths:
            self.infos.write(self.arrays, info, reset=reset)
        if self.from_pixels:
            put(self.arrays[PIXELS], self.render(), self.name, PIXELS)

    def render(self) -> Any:
        """The current frame, or frames."""
        import gymnasium

        try:
            return np.asarray(self.env.render())
        except gymnasium.error.DependencyNotInstalled as error:
            raise missing(
                f"Rendering {self.name}", "gymnasium[classic-control]", "video"
            ) from error

    def seed(self, seed: int) -> None:
        self.pending_seed = seed

    def lookup(self, name: str) -> Any:
        if name.startswith("set"):
            self.tape.expect_edits()
        return self._find(name)

    def _find(self, name: str) -> Any:
        return self.env.get_wrapper_attr(name)

    def get_state(self) -> dict[str, Any]:
        return self.tape.get_state(self.pending_seed)

    def check_state(self, state: Any) -> None:
        self.tape.check_state(state)

    def set_state(self, state: Any) -> str | None:
        def reset(seed: Any, mask: Mask) -> None:
            self.pending_seed = seed
            self.reset(mask)

        from_pixels, self.from_pixels = self.from_pixels, False  # The last frame was saved.
        try:
            lost, self.pending_seed = self.tape.set_state(state, reset, self.step)
        finally:
            self.from_pixels = from_pixels
        return lost

    def close(self) -> None:
        self.env.close()
