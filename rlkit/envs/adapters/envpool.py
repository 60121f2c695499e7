"""EnvPool's simulators, which are written in C++ and step on a pool of threads."""

import os
import secrets
import sys
import warnings
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from rlkit._extras import require
from rlkit._keys import suggest
from rlkit._numbers import whole
from rlkit.envs.adapters.codec import REWARD, Codec, observation_codec
from rlkit.envs.adapters.infos import Cost, Costs, InfoKeys, Infos, Metrics
from rlkit.envs.arrays import SimulatorEnv, refuse_ended
from rlkit.envs.layout import TERMINATED, TRUNCATED, EnvSpecs, Foreign
from rlkit.envs.names import unknown_id
from rlkit.envs.seeds import later_seed, spawn_seeds
from rlkit.envs.serial import check_saved_count
from rlkit.envs.simulator import Arrays, Mask, Simulator, check_saved_from

# Freeing a pool joins its threads, which crashes a fork. So a fork holds on to its parent's pools.
_pools: weakref.WeakSet[Any] = weakref.WeakSet()
_inherited: list[Any] = []
if sys.platform != "win32":
    os.register_at_fork(after_in_child=lambda: _inherited.extend(_pools))

# Tasks whose steps take less time than waking a second thread does.
_CHEAP = ("envpool.classic_control", "envpool.toy_text")

# A pool that reaches its own time limit hides a termination on that step. These tasks use the
# limit for nothing else, so their pool runs without one and the adapter ends their episodes.
_ONLY_STOP = (
    *_CHEAP,
    "envpool.atari",
    "envpool.box2d",
    "envpool.mujoco.dmc",
    "envpool.mujoco.gym",
    "envpool.mujoco.metaworld",
    "envpool.mujoco.robotics",
)
# These end by rules of their own, such as a `duration`, which a limit can only cut short. Telling
# the pool of one would turn their truncations into terminations. All other tasks are told the
# limit, because their rewards, observations or resets may depend on it.
_OWN_END = ("envpool.gfootball", "envpool.highway", "envpool.jumanji")
_NEVER = 2**31 - 1  # EnvPool's spelling of "no limit".


class EnvPoolEnv(SimulatorEnv):
    """A batch of `num_envs` EnvPool envs. Further keywords go to `envpool.make_gymnasium`.

    Keys, `info_keys`, `info_metrics` and `cost` are as in `GymEnv`. With `episodic_life=True`, a
    lost life ends an episode, and the reset that follows continues the game. EnvPool's seeds are
    fixed when a pool is made, so `set_seed` makes a new pool at the next reset of all envs.

    `max_episode_steps` is as in `gymnasium.make`: None is the task's default and -1 is no limit.
    It counts the steps of a whole game, not of a life. `time_limit` is the number of steps after
    which an episode is sure to have ended, or None if none is known.
    """

    def __init__(
        self,
        env_id: str,
        num_envs: int = 1,
        *,
        seed: int | None = None,
        info_keys: InfoKeys = (),
        info_metrics: Iterable[str] = (),
        cost: Cost = None,
        float_dtype: torch.dtype = torch.float32,
        device: torch.device | str = "cpu",
        **options: Any,
    ) -> None:
        simulator = PoolSimulator(
            env_id, num_envs, info_keys, info_metrics, cost, float_dtype, options
        )
        super().__init__(simulator, device)
        if seed is not None:
            self.set_seed(seed)


def _envpool(module: str = "envpool") -> Any:
    return require(module, "EnvPoolEnv", "envpool")


def envpool_ids() -> list[str]:
    """The ids that EnvPool knows."""
    return _envpool().list_all_envs()


class PoolSimulator(Simulator):
    """A pool that only ever sees arrays and env ids of the right shape: others crash it."""

    def __init__(
        self,
        env_id: str,
        num_envs: int,
        info_keys: InfoKeys,
        info_metrics: Iterable[str],
        cost: Cost,
        float_dtype: torch.dtype,
        options: dict[str, Any],
    ) -> None:
        num_envs = whole("num_envs", num_envs)
        _check_options(env_id, num_envs, options)
        self.name, self.options = env_id, options
        self.pool: Any = None
        self.seeds: list[int] | None = spawn_seeds(secrets.randbits(63), num_envs)
        self.used_seeds, self.calls = self.seeds, 0
        self.ended, self.truncated = np.zeros(num_envs, bool), np.zeros(num_envs, bool)

        asked = options.pop("max_episode_steps", None)
        spec = _envpool().make_spec(env_id, **options)
        if spec.config.max_num_players != 1:
            raise ValueError(f"{env_id} has several players, which EnvPoolEnv does not support.")
        family = _envpool("envpool.registration").registry.specs[env_id][0]  # The task's package.
        if num_envs <= 256 and family in _CHEAP:
            options.setdefault("num_threads", 1)
        self.time_limit, options["max_episode_steps"] = _limits(
            family, asked, spec.config.max_episode_steps
        )
        self.last_step = np.array(self.time_limit or _NEVER, np.int32)
        self.rewards_only_ends = family == "envpool.minigrid"
        with warnings.catch_warnings(action="ignore"):  # About the precision of its own bounds.
            spaces = spec.gymnasium_observation_space, spec.gymnasium_action_space
        self.observation = observation_codec(_mend_bounds(spaces[0]), float_dtype, env_id)
        self.action = Codec(_mend_bounds(spaces[1]), ("action",), float_dtype, env_id)
        self.infos, self.metrics = Infos(info_keys, env_id), Metrics(info_metrics, env_id)
        observed = self.observation.spec
        if self.infos.paths:
            observed = self.infos.extend(observed, self._make(1, [0]).reset()[1], 1, float_dtype)
        self.costs = Costs(cost, env_id)
        specs = EnvSpecs(
            self.metrics.extend(observed),
            self.action.spec,
            self.costs.rewards(float_dtype),
            foreign=Foreign(self.action.space, from_info=self.infos.names),
        )
        super().__init__(specs, num_envs, env_id)

    def _make(self, num_envs: int, seeds: list[int]) -> Any:
        options = {**self.options, "num_envs": num_envs, "batch_size": num_envs, "seed": seeds}
        with warnings.catch_warnings(action="ignore"):
            pool = _envpool().make_gymnasium(self.name, **options)
            pool.observation_space  # noqa: B018  # Built on first use, with the same warning.
        _pools.add(pool)
        return pool

    def bind(self, arrays: Arrays) -> None:
        super().bind(arrays)
        self.read_action = self.action.reader(arrays)
        self.results = [arrays[path][:, 0] for path in (REWARD, TERMINATED, TRUNCATED)]

    def reset(self, mask: Mask, options: Any = None) -> None:
        if options is not None:
            raise TypeError(f'{self.name} takes no options at a reset. Use backend="gymnasium".')
        if mask is None:
            if self.seeds is not None:
                self.pool, self.pid = self._make(len(self.seeds), self.seeds), os.getpid()
                self.used_seeds, self.seeds = self.seeds, None
            observation, info = self._live_pool().reset()
            self._observe(observation, info, None)
            self.ended[:] = False
            return
        # An env that has terminated resets on its next step, which keeps the game under
        # `episodic_life`, where `reset` would start a new one. A time limit does end the game.
        by_step = self.ended & ~self.truncated
        if (ids := _ids(mask & by_step)).size:
            observation, *_, info = self._live_pool().step(_take(self.read_action(), ids), ids)
            self._observe(observation, info, ids)
        if (ids := _ids(mask & ~by_step)).size:
            observation, info = self._live_pool().reset(ids)
            self._observe(observation, info, ids)
        self.ended &= ~mask

    def step(self, mask: Mask) -> None:
        refuse_ended(self.name, self.ended if mask is None else self.ended & mask)
        ids, action = None if mask is None else _ids(mask), self.read_action()
        observation, reward, terminated, truncated, info = self._live_pool().step(
            _take(action, ids), ids
        )
        truncated |= info["elapsed_step"] >= self.last_step  # A lost life does not restart it.
        if self.rewards_only_ends:  # Shows a goal that was reached on the last step.
            terminated |= reward != 0
        self._observe(observation, info, ids)
        if self.costs.source:
            self.costs.write(self.arrays, (), info, ids)
        rows = ... if ids is None else ids
        for array, values in zip(self.results, (reward, terminated, truncated), strict=True):
            array[rows] = values
        self.ended[rows], self.truncated[rows] = terminated | truncated, truncated

    def _observe(self, observation: Any, info: Any, ids: Any) -> None:
        self.observation.write(self.arrays, observation, ids)
        if self.infos.paths:
            self.infos.write(self.arrays, info, ids)
        if self.metrics.paths:
            self.metrics.write_batch(self.arrays, info, ids)

    def _live_pool(self) -> Any:
        if self.pid != os.getpid():
            raise RuntimeError(
                "An EnvPool pool does not survive a fork. Make the EnvPoolEnv inside the factory."
            )
        self.calls += 1
        return self.pool

    def seed(self, seed: int) -> None:
        self.seeds = spawn_seeds(seed, self.batch_size[0])

    def state_dict(self) -> dict[str, Any]:
        seeds = self.seeds or later_seed(self.used_seeds, self.calls)
        return {"kind": "envpool", "name": self.name, "seeds": list(seeds)}

    def check_state(self, state: Any) -> None:
        check_saved_from(state, "envpool", self.name)
        if state is not None:
            check_saved_count(state["seeds"], self.batch_size[0])

    def load_state_dict(self, state: Any) -> str:
        self.check_state(state)
        if state is None:
            self.seed(secrets.randbits(63))
        else:
            self.seeds = list(state["seeds"])
        return 'EnvPool cannot save its simulators, which backend="gymnasium" can'

    def attribute(self, name: str) -> Any:
        raise AttributeError(f"EnvPool's {self.name} has no attribute {name!r}.")

    def close(self) -> None:
        self.pool = None


def _check_options(env_id: str, num_envs: int, options: Mapping[str, Any]) -> None:
    if env_id not in envpool_ids():
        raise unknown_id(env_id, "EnvPool", envpool_ids())
    if options.get("batch_size", num_envs) != num_envs:
        raise ValueError("EnvPoolEnv steps all its envs together, so it takes no batch_size.")
    if options.get("num_threads", 0) < 0:
        raise ValueError(f"num_threads cannot be negative, but got {options['num_threads']}.")
    known = _envpool().make_spec(env_id).config._fields
    if odd := [name for name in options if name not in known]:
        raise TypeError(f"EnvPool's {env_id} has no option {odd[0]!r}.{suggest(odd[0], known)}")
    if "xml_file" in options:
        raise ValueError(
            f"EnvPool's {env_id} loads only the models that come with it, not "
            f'xml_file={options["xml_file"]!r}. Use backend="gymnasium".'
        )


def _limits(family: str, asked: Any, default: int) -> tuple[int | None, int]:
    """The time limit that the adapter enforces, and the one that the pool is given."""
    if asked is None:
        limit = default
    else:
        limit = _NEVER if asked == -1 else min(whole("max_episode_steps", asked), _NEVER)
    enforced = limit if 0 < limit < _NEVER else None  # BabyAI's 0 leaves it to each mission.
    if family in _ONLY_STOP:
        return enforced, _NEVER
    if family in _OWN_END:
        return None if asked is None else enforced, default
    return enforced, limit


def _mend_bounds(space: Any) -> Any:
    """EnvPool spells "no bounds" as the range of C++'s float limits, whose `min` is positive."""
    from gymnasium import spaces

    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _mend_bounds(part)) for key, part in space.items()])
    if isinstance(space, spaces.Box) and space.low.dtype.kind == "f":
        limits = np.finfo(space.low.dtype)
        if np.isin(space.low, [limits.tiny, limits.min]).all() and (space.high == limits.max).all():
            return spaces.Box(-np.inf, np.inf, space.shape, space.low.dtype.type)
    return space


def _ids(mask: Any) -> Any:
    return mask.nonzero()[0].astype(np.int32)


def _take(action: Any, ids: Any) -> Any:
    if ids is None:
        return action
    return (
        {k: _take(v, ids) for k, v in action.items()} if isinstance(action, dict) else action[ids]
    )
