"""PettingZoo envs, through their parallel API."""

import re
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlkit._extras import require
from rlkit._keys import Path
from rlkit._tensordicts import flatten
from rlkit.envs.adapters.codec import Codec, observation_codec, put
from rlkit.envs.adapters.infos import Metrics
from rlkit.envs.adapters.layers import layers_of
from rlkit.envs.adapters.masks import (
    MaskReader,
    declares_mask,
    late_mask,
    mask_width,
    shows_mask,
)
from rlkit.envs.adapters.tape import Tape
from rlkit.envs.base import EnvBase
from rlkit.envs.contract import at_step
from rlkit.envs.layout import TERMINATED, TRUNCATED, DoneGroup, EnvSpecs, Foreign
from rlkit.envs.state import is_spared
from rlkit.specs import Binary, Bounded, Categorical, Composite, MultiCategorical, Spec, Unbounded
from rlkit.specs.choices import choice_counts
from rlkit.specs.spaces import numpy_dtype

ACTION, MASK, REWARD, STATE = ("action",), ("action_mask",), ("reward",), ("state",)


class PettingZooEnv(EnvBase):
    """A PettingZoo parallel env, with its agents stacked in groups.

    A group holds `"observation"` (or the entries of a `Dict`), `"action"`, `"reward"`, its own
    flags and `"active"`, and `"action_mask"` if observations or infos have one, unless `masks` is
    false. `group_map` lists each group's agents. By default `"adversary_0"` and `"adversary_1"`
    form `"adversary"`. The root has `state()` as `"state"` if the env offers it, unless
    `return_state` is false. `info_metrics` is as in `GymEnv`, averaged over the agents.

    An agent that has left keeps its last observation and earns nothing. Finding the masks and
    the state costs one reset.
    """

    _graph_ignore: Any = (
        *EnvBase._graph_ignore,
        "pettingzoo_env",
        "_playing",
        "_state_arrays",
        "_pending_seed",
        "_tape",
        "_metrics",
    )

    def __init__(
        self,
        env: Any,
        *,
        group_map: Mapping[str, Iterable[Hashable]] | None = None,
        return_state: bool = True,
        info_metrics: Iterable[str] = (),
        masks: bool = True,
        float_dtype: torch.dtype = torch.float32,
        device: torch.device | str = "cpu",
    ) -> None:
        from gymnasium import spaces

        if not isinstance(env, require("pettingzoo", "PettingZooEnv", "marl").ParallelEnv):
            raise TypeError(
                f"PettingZooEnv takes a parallel env, not a {type(env).__name__}. Make it with "
                "the task's parallel_env(), or convert it with pettingzoo.utils.aec_to_parallel."
            )
        name = getattr(env, "metadata", {}).get("name", type(env.unwrapped).__name__)
        self.pettingzoo_env = env
        tape = Tape(name, layers_of(env), self._find)
        first = env.reset()
        grouped = _group_agents(getattr(env, "possible_agents", env.agents), group_map)
        groups = [_Group(env, *each, first, masks, float_dtype) for each in grouped.items()]
        metrics = Metrics(info_metrics, name)
        observed = Composite({group.key: group.observed for group in groups})
        state = _state_codec(env, float_dtype, name) if return_state else None
        shared = metrics.extend(Composite() if state is None else state.spec)
        specs = EnvSpecs(
            Composite(dict([*observed.items(), *shared.items()])),
            Composite({group.key: group.actions for group in groups}),
            Composite({group.key: group.rewards for group in groups}),
            tuple(DoneGroup(group.key) for group in groups),
            {(g.key, *path): (g.key, *MASK) for g in groups for path in g.masked},
            foreign=Foreign(spaces.Dict([(g.key, g.action.space) for g in groups]), grouped),
        )
        self._setup(specs, torch.Size(), torch.device(device))
        self.group_map = grouped
        self._name, self._teams, self._state = name, groups, state
        self._metrics, self._state_arrays = metrics, _allocate(shared.leaves())
        self._playing: set[Any] = set()
        self._pending_seed: int | None = None
        self._tape = tape
        tape.bind(
            [group.arrays[path] for group in groups for path in group.actions.leaves()],
            [group.arrays[path] for group in groups for path in group.observed.leaves()],
        )

    def _reset(self, mask: Tensor | None, options: Any = None) -> dict[Path, Any]:
        self._tape.reset(self._pending_seed, options)
        given = {} if options is None else {"options": options}
        observations, infos = self.pettingzoo_env.reset(seed=self._pending_seed, **given)
        self._pending_seed = None
        self._playing = {agent for agents in self.group_map.values() for agent in agents}
        self._refuse_latecomers(self._playing.symmetric_difference(self.pettingzoo_env.agents))
        for group in self._teams:
            for agent in group.agents:
                group.observe(agent, observations, infos)
        return self._gather(self.specs.observation.leaves(), infos)

    def _step(self, td: TensorDictBase) -> dict[Path, Any]:
        given = flatten(td)
        for group in self._teams:
            for path, *_ in group.action.routes:
                group.arrays[path][...] = given[group.key, *path].numpy(force=True)
        try:
            return self._act()
        except Exception as error:
            error.add_note(f"It happened in {self._name}{at_step(self._tape.steps)}.")
            raise

    def _act(self) -> dict[Path, Any]:
        """Step with the actions in the groups' arrays."""
        self._tape.step()
        env, actions = self.pettingzoo_env, {}
        for group in self._teams:
            actions.update(group.read_actions())
        results = env.step({agent: actions[agent] for agent in env.agents})
        observations, rewards, terminations, truncations, infos = results
        self._refuse_latecomers(set(env.agents) - self._playing)
        for group in self._teams:
            group.arrays[REWARD][...] = 0
            for agent in self._playing.intersection(group.agents):
                row = group.row(agent)
                put(row[REWARD], rewards.get(agent, 0.0), repr(agent), REWARD)
                row[TRUNCATED][...] = truncated = bool(truncations.get(agent))
                vanished = not truncated and agent not in env.agents
                row[TERMINATED][...] = terminated = bool(terminations.get(agent)) or vanished
                if agent in observations or not (terminated or truncated):
                    group.observe(agent, observations, infos, ended=terminated or truncated)
                if (terminated or truncated) and group.masked:
                    row[MASK][...] = True  # The policy still acts for it, so it needs a choice.
        self._playing = set(env.agents)
        return self._gather(self.specs._outcome, infos)

    def _gather(self, paths: Iterable[Path], infos: Any) -> dict[Path, Any]:
        self._metrics.write(self._state_arrays, *infos.values())
        if self._state is not None:
            self._state.write(self._state_arrays, self.pettingzoo_env.state())
        arrays = {(g.key, *path): array for g in self._teams for path, array in g.arrays.items()}
        arrays.update(self._state_arrays)
        return {path: arrays[path] for path in paths if path in arrays}

    def _refuse_latecomers(self, agents: set[Any]) -> None:
        if agents:
            raise ValueError(
                f"In {self._name}, {sorted(map(str, agents))} did not start with the episode. "
                "Agents may leave early, but all of possible_agents must be there at each reset."
            )

    def set_seed(self, seed: int) -> None:
        super().set_seed(seed)
        self._pending_seed = int(seed)

    def close(self) -> None:
        if not self._closed:
            super().close()
            self.pettingzoo_env.close()

    def _lookup(self, name: str) -> Any:
        found = getattr(self, name) if hasattr(self, name) else self._find(name)
        is_setter = name.startswith("set") and callable(found) and not hasattr(self, name)
        return self._tape.setter(name) if is_setter else found

    def _find(self, name: str) -> Any:
        env = self.pettingzoo_env
        return getattr(env if hasattr(env, name) else env.unwrapped, name)

    def _display_name(self) -> str:
        return self._name

    def _episode_step_of(self, row: tuple[int, ...]) -> int | None:
        return self._tape.steps

    def get_extra_state(self) -> dict[str, Any]:
        return {**super().get_extra_state(), "simulator": self._tape.get_state(self._pending_seed)}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        def reset(seed: int | None, options: Any, mask: object) -> None:
            self._pending_seed = seed
            self._reset(None, options)

        super().set_extra_state(state)
        saved = state.get("simulator")
        if is_spared(self):
            self._tape.check_state(saved)
            return
        lost, self._pending_seed = self._tape.set_state(saved, reset, lambda mask: self._act())
        self._lose(lost)
        for group in self._teams if self._now else ():  # Those that have left keep their rows.
            for path in group.arrays:
                if (value := self._now.get((group.key, *path))) is not None:
                    group.arrays[path][...] = value.numpy(force=True)
        self._playing = set(getattr(self.pettingzoo_env, "agents", ()))

    def extra_repr(self) -> str:
        return f"{self._name}, group_map={self.group_map}"


class _Group:
    """Agents with equal spaces. Each has a row in the group's arrays."""

    _graph_opaque = True

    def __init__(
        self,
        env: Any,
        key: str,
        agents: list[Any],
        reset: Any,
        masks: bool,
        float_dtype: torch.dtype,
    ) -> None:
        self.key, self.agents = key, agents
        first, who = agents[0], f"an agent of {key!r}"
        for space in (env.observation_space, env.action_space):
            for agent in agents:
                if space(agent) != space(first):
                    raise ValueError(
                        f"The agents of the group {key!r} must have equal spaces, but {first!r} "
                        f"has {space(first)} and {agent!r} has {space(agent)}. Put them in "
                        "different groups with group_map."
                    )
        seen, self.action = (
            env.observation_space(first),
            Codec(env.action_space(first), ACTION, float_dtype, who),
        )
        choices = [path for path, spec in self.action.spec.leaves().items() if choice_counts(spec)]
        # Without `masks`, only that of a lone `Discrete` action is found.
        wanted = bool(choices) and (masks or isinstance(self.action.spec[ACTION], Categorical))
        given = [part.get(agent) for part in (reset if masks else reset[1:]) for agent in agents]
        self.masked = choices if wanted and (declares_mask(seen) or shows_mask(*given)) else []
        self.expects_no_mask = masks and bool(choices) and not self.masked
        self.mask = MaskReader(self.action.space, mask_width(self.action.spec), who, None)
        skip = [MASK] if self.masked and not declares_mask(seen) else []
        self.observation = observation_codec(seen, float_dtype, who, ["active"], skip)
        observed = self.observation.spec
        if self.masked:
            observed = observed.set(MASK, Binary(self.mask.width))
            self.observation.routes = [r for r in self.observation.routes if r[0] != MASK]
        self.observed = _stack(observed, len(agents))
        self.actions = _stack(self.action.spec, len(agents))
        self.rewards = _stack(Composite(reward=Unbounded(1, float_dtype)), len(agents))
        leaves: dict[Path, Spec] = dict.fromkeys((TERMINATED, TRUNCATED), Binary((len(agents), 1)))
        for spec in (self.observed, self.actions, self.rewards):
            leaves.update(spec.leaves())
        self.arrays = _allocate(leaves)

    def row(self, agent: Any) -> dict[Path, Any]:
        """An agent's views of the arrays."""
        index = self.agents.index(agent)
        return {path: array[index, ...] for path, array in self.arrays.items()}

    def read_actions(self) -> dict[Any, Any]:
        """Each agent's action, as a value of its space."""
        return {agent: self.action.reader(self.row(agent))() for agent in self.agents}

    def observe(self, agent: Any, observations: Any, infos: Any, ended: bool = False) -> None:
        """Write what an agent sees."""
        if agent not in observations:
            raise KeyError(f"The env gave no observation for {agent!r}, which is still playing.")
        row, observation, info = self.row(agent), observations[agent], infos.get(agent)
        if self.masked:
            row[MASK][...] = self.mask.read(observation, info, ended=ended)
        elif self.expects_no_mask and shows_mask(observation, info):
            raise late_mask(repr(agent))
        if self.observation.root and shows_mask(observation):
            observation = observation["observation"]  # The space describes only this entry.
        self.observation.write(row, observation)


def _group_agents(
    agents: list[Any], group_map: Mapping[str, Iterable[Hashable]] | None
) -> dict[str, list[Any]]:
    groups: dict[str, list[Any]] = {}
    if group_map is None:
        for agent in agents:
            groups.setdefault(re.sub(r"[-_ ]?\d+$", "", str(agent)) or "agents", []).append(agent)
        return groups
    groups = {key: list(members) for key, members in group_map.items()}
    listed = [agent for members in groups.values() for agent in members]
    if len(listed) != len(agents) or set(listed) != set(agents) or not all(groups.values()):
        raise ValueError(
            f"group_map must list each of {list(agents)} once and have no empty group, "
            f"but got {dict(group_map)}."
        )
    return groups


def _state_codec(env: Any, float_dtype: torch.dtype, who: str) -> Codec | None:
    from gymnasium.spaces import Box

    if not callable(getattr(env.unwrapped, "state", None)):  # Some keep a dict under that name.
        return None
    try:
        state = env.state()
    except (NotImplementedError, AttributeError):  # The latter, if it has no metadata either.
        return None
    space = getattr(env, "state_space", None)
    space = Box(-np.inf, np.inf, np.shape(state)) if space is None else space
    return Codec(space, STATE, float_dtype, who)


def _allocate(specs: Mapping[Path, Spec]) -> dict[Path, Any]:
    return {path: np.zeros(spec.shape, numpy_dtype(spec.dtype)) for path, spec in specs.items()}


def _stack(spec: Any, n: int) -> Any:
    """The spec of `n` such values."""
    shape = (n, *spec.shape)
    match spec:
        case Composite():
            return Composite({name: _stack(inner, n) for name, inner in spec.items()}, shape=shape)
        case Bounded():
            return Bounded(spec.low, spec.high, shape, spec.dtype)
        case Categorical():
            return Categorical(spec.n, shape, start=spec.start)
        case MultiCategorical():
            return MultiCategorical(spec.nvec, shape, start=spec.start)
    return type(spec)(shape, spec.dtype)
