"""Gymnasium vector envs, with the same transitions in each auto-reset mode."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from rlkit.envs.adapters.codec import InfoKeys, put
from rlkit.envs.adapters.costs import Cost
from rlkit.envs.adapters.gym import PIXELS, REWARD, GymSimulator
from rlkit.envs.arrays import Arrays, Mask, refuse_ended
from rlkit.envs.layout import TERMINATED, TRUNCATED
from rlkit.envs.seeds import spawn_seeds

_ADVICE = "Use SerialEnv, or a SyncVectorEnv, with the wrappers on the members."


class VectorSimulator(GymSimulator):
    """A vector env whose ended members are reset by mask, before they can take a filler step.

    Under `SAME_STEP` they have reset themselves: the final observation comes from `info`, and the
    first of the new episode waits in `self.waiting` until the reset is asked for.
    """

    def __init__(
        self, env: Any, info_keys: InfoKeys, from_pixels: bool, cost: Cost, float_dtype: torch.dtype
    ) -> None:
        env = _with_partial_resets(env)
        self.batch_size = (env.num_envs,)
        mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self.same_step = getattr(env.unwrapped, "autoreset_mode", mode) == AutoresetMode.SAME_STEP
        if self.same_step and from_pixels:
            raise ValueError("Under SAME_STEP a final frame is lost: use another autoreset_mode.")
        super().__init__(env, info_keys, from_pixels, cost, float_dtype)
        self.ended = np.zeros(env.num_envs, bool)
        self.waiting = self.allocate()
        self.observed = list(self.specs._observed)
        if env is not env.unwrapped:
            self._try_wrappers()

    def _try_wrappers(self) -> None:
        """Many vector wrappers cannot reset some of their envs. Find out before a run does."""
        try:
            if not isinstance(self.env.reset()[1], Mapping):
                raise TypeError("info is not a dict")
            self.env.reset(options={"reset_mask": np.arange(self.env.num_envs) == 0})
        except Exception as error:
            raise ValueError(
                f"The wrappers of {self.name} do not fit: {error}. {_ADVICE}"
            ) from error

    def reset(self, mask: Mask) -> None:
        self.tape.reset(self.pending_seed if mask is None else None, mask)
        if mask is None:
            observation, info = self.env.reset(seed=self.pending_seed)
            self.pending_seed = None
            self.observe(observation, info, reset=True)
            self.ended[:] = False
            return
        ready = mask & self.ended & self.same_step
        self._copy(self.waiting, self.arrays, ready)
        if (mask & ~ready).any():
            self._reset_rows(mask & ~ready)
        self.ended &= ~mask

    def _reset_rows(self, mask: Any) -> None:
        observation, info = self.env.reset(options={"reset_mask": mask.copy()})
        fresh = self.allocate()
        self.observation.write(fresh, observation)
        others = ~mask & ~self.ended
        for path in self.observation.spec.leaves():
            if not np.array_equal(fresh[path][others], self.arrays[path][others]):
                raise ValueError(
                    f"{self.name} changed the envs outside reset_mask, so it cannot be stepped "
                    f"without filler transitions. {_ADVICE}"
                )
        self.infos.write(fresh, info, reset=True)
        if self.from_pixels:
            put(fresh[PIXELS], self.render(), self.name, PIXELS)
        self._copy(fresh, self.arrays, mask)

    def step(self, mask: Mask) -> None:
        refuse_ended(self.name, self.ended if mask is None else self.ended & mask)
        self.tape.step(mask)
        if self.ended.any() and not self.same_step:  # A vector env steps all its members or none.
            self._reset_rows(self.ended.copy())
        observation, reward, *cost, terminated, truncated, info = self.env.step(self.read_action())
        put(self.reward, reward, self.name, REWARD)
        put(self.terminated, terminated, self.name, TERMINATED)
        put(self.truncated, truncated, self.name, TRUNCATED)
        self.ended = self.terminated | self.truncated
        if cost or self.costs:
            self.costs.write(self.arrays, cost, _with_final(info, self.ended))
        if not (self.same_step and self.ended.any()):
            self.observe(observation, info, reset=False)
            return
        self.observe(observation, info, reset=True)
        self._copy(self.arrays, self.waiting, self.ended)
        for row in np.flatnonzero(self.ended):
            own = {path: array[row, ...] for path, array in self.arrays.items()}
            self.observation.write(own, info["final_obs"][row])
            final = info.get("final_info", {})
            self.infos.write(
                own, {n: v[row] for n, v in final.items() if not isinstance(v, Mapping)}
            )

    def _copy(self, source: Arrays, target: Arrays, rows: Any) -> None:
        for path in self.observed:
            target[path][rows] = source[path][rows]

    def seed(self, seed: int) -> None:
        takes_list = isinstance(self.env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        self.pending_seed = spawn_seeds(seed, self.env.num_envs) if takes_list else seed

    def _find(self, name: str) -> Any:
        return getattr(self.env, name)


def _with_final(info: Any, ended: Any) -> Any:
    """The `info` of the step itself, where `SAME_STEP` has put that of a reset in its place."""
    final = {n: v for n, v in info.get("final_info", {}).items() if not isinstance(v, Mapping)}
    return {**info, **{n: np.where(ended, v.T, info.get(n, v).T).T for n, v in final.items()}}


def _with_partial_resets(env: Any) -> Any:
    """`env`, or its equal as a `SyncVectorEnv` if it is one of Gymnasium's own that reset all."""
    if not type(env.unwrapped).__module__.startswith("gymnasium.envs."):
        return env
    if env.spec is None or env is not env.unwrapped:
        raise ValueError(f"{type(env.unwrapped).__name__} can only reset all its envs. {_ADVICE}")
    options = {
        k: v for k, v in env.spec.kwargs.items() if k not in ("num_envs", "vectorization_mode")
    }
    env.close()
    return gymnasium.make_vec(env.spec.id, env.num_envs, vectorization_mode="sync", **options)
