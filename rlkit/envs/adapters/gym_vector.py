"""Gymnasium vector envs, with the same transitions in each auto-reset mode."""

from collections.abc import Mapping
from contextlib import closing, nullcontext
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from rlkit.envs.adapters.codec import REWARD, leaf_spaces, put
from rlkit.envs.adapters.first_release import is_first_release
from rlkit.envs.adapters.gym_simulator import GymSimulator, Reading
from rlkit.envs.adapters.layers import Layer, RemoteLayer
from rlkit.envs.arrays import SimulatorEnv, refuse_ended
from rlkit.envs.layout import TERMINATED, TRUNCATED
from rlkit.envs.seeds import later_seed, spawn_seeds
from rlkit.envs.serial import Members
from rlkit.envs.simulator import Mask, Simulator, allocate
from rlkit.specs.choices import MASK

_ADVICE = "Use SerialEnv, or a SyncVectorEnv, with the wrappers on the members."
_FINAL = ("final_obs", "final_observation")
# What Gymnasium's vector wrappers keep for each member, and clear for all on any reset.
_PER_MEMBER = {
    "NormalizeReward": ("accumulated_reward", "_prev_dones"),
    "RecordEpisodeStatistics": (
        "episode_start_times", "episode_returns", "episode_lengths", "prev_dones",
    ),
}  # fmt: skip


def vector_simulator(env: Any, reading: Reading) -> Simulator:
    """What steps a vector env."""
    env = _with_partial_resets(env)
    return (SyncMembers if type(env) is SyncVectorEnv else VectorSimulator)(env, reading)


class SyncMembers(Members):
    """The members of a plain `SyncVectorEnv`, each stepped and saved as an env of its own."""

    def __init__(self, env: Any, reading: Reading) -> None:
        self.env, self.ended = env, np.zeros(env.num_envs, bool)
        super().__init__(
            [partial(SimulatorEnv, GymSimulator(member, reading), "cpu") for member in env.envs]
        )

    def reset(self, mask: Mask, options: Any = None) -> None:
        super().reset(mask, options)
        self.ended &= False if mask is None else ~mask

    def step(self, mask: Mask) -> None:
        refuse_ended(self.name, self.ended if mask is None else self.ended & mask)
        super().step(mask)
        self.ended = (self.arrays[TERMINATED] | self.arrays[TRUNCATED])[:, 0]

    def attribute(self, name: str) -> Any:
        return getattr(self.env, name)

    def check_state(self, state: Any) -> None:
        if not is_first_release(state):
            super().check_state(state)

    def load_state_dict(self, state: Any) -> str | None:
        self.ended[:] = False
        if not is_first_release(state):
            return super().load_state_dict(state)
        if state["seed"] is not None:
            self.seed(later_seed(state["seed"][0], state["earlier"] + state["steps"]))
        return "release 0.1 saved a vector env as a whole"

    def close(self) -> None:
        self.env.close()


class VectorSimulator(GymSimulator):
    """A vector env whose ended members are reset by mask, before they can take a filler step.

    If they have reset themselves, the final observation comes from `info`, and the first of the
    new episode waits in `self.waiting` until the reset is asked for.
    """

    def __init__(self, env: Any, reading: Reading) -> None:
        self.batch_size = (env.num_envs,)
        mode = getattr(env.unwrapped, "autoreset_mode", env.metadata.get("autoreset_mode"))
        self.mode = None if mode is None else AutoresetMode(mode)
        self.same_step = self.mode == AutoresetMode.SAME_STEP
        if self.same_step and reading.from_pixels:
            raise ValueError("Under SAME_STEP a final frame is lost: use another autoreset_mode.")
        if self.same_step and hasattr(env.unwrapped, "env_fns"):
            _refuse_reused_arrays(env.unwrapped)
        if reading.cost:
            _keep_fractions(env.unwrapped)
        try:
            super().__init__(env, reading)
            if env is not env.unwrapped:  # Many cannot reset some envs. Find out before a run does.
                self._reset_env(None)
                self._reset_env(None, {"reset_mask": np.arange(env.num_envs) == 0})
        except Exception as error:
            if env is env.unwrapped:
                raise
            raise ValueError(
                f"The wrappers of {self.name} do not fit: {error} {_ADVICE}"
            ) from error
        self.ended = np.zeros(env.num_envs, bool)
        self.waiting = allocate(self)
        self.observed = list(self.specs.flat.observed)

    def _layers(self) -> list[Layer]:
        return [RemoteLayer(self.env)]

    def _has_action_masks(self) -> bool:
        base = self.env.unwrapped
        return hasattr(base, "action_masks") or (
            hasattr(base, "env_fns") and all(base.call("has_wrapper_attr", "action_masks"))
        )

    def _read_mask(self, observation: Any, info: Any, ended: Any) -> Any:
        if self.asks_for_mask:
            base = self.env.unwrapped
            method = getattr(base, "action_masks", None) or partial(base.call, "action_masks")
            info = {MASK: list(method())}
        masks = np.empty((*self.batch_size, self.mask.width), bool)
        for row, over in enumerate(np.broadcast_to(ended, self.batch_size)):
            given = [_mask_of_member(source, row) for source in (observation, info)]
            masks[row] = self.mask.read(*given, ended=over)
        return masks

    def _write_metrics(self, info: Any) -> None:
        self.metrics.write_batch(self.arrays, info)

    def reset(self, mask: Mask, options: Any = None) -> None:
        self.record_reset(options, mask)
        if mask is None:
            options = None if options is None else dict(options)
            observation, info = self._reset_env(self.pending_seed, options)
            self.pending_seed = None
            self.observe(observation, info, False)
            self.ended[:] = False
            return
        ready = mask & self.ended & (self.same_step and options is None)
        self._copy(self.waiting, self.arrays, ready)
        if (mask & ~ready).any():
            self._reset_rows(mask & ~ready, options)
        self.ended &= ~mask

    def _reset_rows(self, mask: Any, options: Any = None) -> None:
        kept = [(owner, name, getattr(owner, name).copy()) for owner, name in _per_member(self.env)]
        options = {**(options or {}), "reset_mask": mask.copy()}
        observation, info = self._reset_env(None, options)
        for owner, name, before in kept:
            getattr(owner, name)[~mask] = before[~mask]
        before = {path: self.arrays[path].copy() for path in self.observed}
        self.observe(observation, info, ~mask if self.found_mask else False)
        others = ~mask & ~self.ended
        for path in self.observation.spec.leaves():
            if not np.array_equal(before[path][others], self.arrays[path][others]):
                raise ValueError(
                    f"{self.name} changed the envs outside reset_mask, so it cannot be stepped "
                    f"without filler transitions. {_ADVICE}"
                )
        self._copy(before, self.arrays, ~mask)

    def step(self, mask: Mask) -> None:
        refuse_ended(self.name, self.ended if mask is None else self.ended & mask)
        self.record_step(mask)
        if self.ended.any() and not self.same_step:  # A vector env steps all its members or none.
            self._reset_rows(self.ended.copy())
        result, sixth = self.costs.split(self.env.step(self.read_action()))
        observation, reward, terminated, truncated, info = result
        put(self.reward, reward, self.name, REWARD)
        put(self.terminated, terminated, self.name, TERMINATED)
        put(self.truncated, truncated, self.name, TRUNCATED)
        self.ended = self.terminated | self.truncated
        of_step = _with_final(info, self.ended)
        self.costs.write(self.arrays, sixth, of_step)
        final = self._final(info) if self.ended.any() else None
        self.observe(observation, info, self.ended if final is None else False)
        if final is None:
            return
        self._copy(self.arrays, self.waiting, self.ended)
        for row in np.flatnonzero(self.ended).tolist():
            own = {path: array[row, ...] for path, array in self.arrays.items()}
            self.observation.write(own, _of_member(final, row))
            if self.found_mask:  # A method would already show the next episode's.
                last = _mask_of_member(info.get("final_info"), row)
                own[MASK,][...] = self.mask.read(_of_member(final, row), last, ended=True)
        self.infos.write(self.arrays, of_step)
        self._write_metrics(of_step)

    def _final(self, info: Any) -> Any:
        """The last observations of the members that have reset themselves, if they do."""
        final = next((info[key] for key in _FINAL if key in info), None)
        if final is None and self.mode in (None, AutoresetMode.SAME_STEP):
            raise ValueError(
                f"An episode of {self.name} has ended, and its last observation may be lost. If "
                'the env resets within step, put that observation in info["final_obs"]. If it does '
                'not, set metadata["autoreset_mode"] to a gymnasium.vector.AutoresetMode.'
            )
        if final is not None and self.from_pixels:
            raise ValueError(f"{self.name} resets within step, so its final frame is lost.")
        self.same_step = final is not None
        return final

    def _copy(self, source: Mapping[Any, Any], target: Mapping[Any, Any], rows: Any) -> None:
        for path in self.observed:
            target[path][rows] = source[path][rows]

    def seed(self, seed: int) -> None:
        takes_list = isinstance(self.env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        self.pending_seed = spawn_seeds(seed, self.env.num_envs) if takes_list else seed

    def find(self, name: str) -> Any:
        return getattr(self.env, name)


def _of_member(batch: Any, row: int) -> Any:
    """One member's part of a batched value."""
    if isinstance(batch, Mapping):
        return {key: _of_member(value, row) for key, value in batch.items()}
    return tuple(_of_member(part, row) for part in batch) if type(batch) is tuple else batch[row]


def _mask_of_member(source: Any, row: int) -> dict[str, Any]:
    """Of a batch's observation or `info`, one member's mask, if it gave one."""
    if not (isinstance(source, Mapping) and MASK in source):
        return {}
    gave = f"_{MASK}" not in source or source[f"_{MASK}"][row]
    return {MASK: _of_member(source[MASK], row)} if gave else {}


def _per_member(env: Any) -> list[tuple[Any, str]]:
    found = []
    while env is not env.unwrapped:
        if type(env).__module__.startswith("gymnasium.wrappers."):
            found += [
                (env, name)
                for name in _PER_MEMBER.get(type(env).__name__, ())
                if hasattr(env, name)
            ]
        env = env.env
    return found


def _with_final(info: Any, ended: Any) -> Any:
    """The `info` of the step itself, where `SAME_STEP` has put that of a reset in its place."""
    if not isinstance(final := info.get("final_info"), Mapping):
        return info
    merged = dict(info)
    for name in final.keys() | info.keys():
        last, own = final.get(name), info.get(name)
        if name not in _FINAL and not isinstance(own if last is None else last, Mapping):
            last, own = (
                (np.zeros_like(own) if last is None else last),
                (np.zeros_like(last) if own is None else own),
            )
            # Transposed, `ended` broadcasts over the dimensions of an entry.
            merged[name] = np.where(ended, last.T, own.T).T
    return merged


def _keep_fractions(env: Any) -> None:
    """Gymnasium gives an entry of `info` the type that the first member's has, such as an int 0."""
    gather = env._add_info  # noqa: SLF001

    def add_info(batch: Any, own: Any, row: int) -> Any:
        for name, value in own.items():
            if name in batch and np.ndim(value) == 0 and np.asarray(value).dtype.kind == "f":
                batch[name] = batch[name].astype(np.result_type(batch[name], np.float64))
        return gather(batch, own, row)

    env._add_info = add_info  # noqa: SLF001


def _refuse_reused_arrays(base: Any) -> None:
    """Under `SAME_STEP`, Gymnasium hands on the final observation only after the reset."""
    # A SyncVectorEnv may have got its factories from a generator, which is used up.
    is_sync = isinstance(base, SyncVectorEnv)
    with nullcontext(base.envs[0]) if is_sync else closing(base.env_fns[0]()) as member:
        first, second = member.reset()[0], member.reset()[0]
        for indices in leaf_spaces(member.observation_space):
            one, other = first, second
            for index in indices:
                one, other = one[index], other[index]
            if isinstance(one, np.ndarray) and np.shares_memory(one, other):
                raise ValueError(
                    f"{type(member.unwrapped).__name__} reuses the array of its observation, so "
                    "under SAME_STEP a reset overwrites the final one. Return a copy, or use "
                    "another autoreset_mode."
                )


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
