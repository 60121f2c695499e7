"""PettingZoo envs, through their parallel API."""

import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlkit._extras import require
from rlkit._keys import Path
from rlkit._tensordicts import flatten
from rlkit.envs.adapters.codec import Codec, observation_codec, put
from rlkit.envs.adapters.tape import Tape
from rlkit.envs.base import EnvBase
from rlkit.envs.layout import TERMINATED, TRUNCATED, DoneGroup, EnvSpecs
from rlkit.envs.state import is_spared
from rlkit.specs import Binary, Bounded, Categorical, Composite, MultiCategorical, Spec, Unbounded
from rlkit.specs.spaces import numpy_dtype

ACTION, MASK, REWARD, STATE = ("action",), ("action_mask",), ("reward",), ("state",)


class PettingZooEnv(EnvBase):
    """A PettingZoo parallel env, with its agents stacked in groups.

    A group holds `"observation"` (or the entries of a `Dict`), `"action"`, `"reward"`, its own
    flags and `"active"`, and `"action_mask"` if observations or infos have one. `group_map` lists
    each group's agents. By default `"adversary_0"` and `"adversary_1"` form `"adversary"`. The
    root has `state()` as `"state"` if the env offers it, unless `return_state` is false.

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
    )

    def __init__(
        self,
        env: Any,
        *,
        group_map: Mapping[str, Iterable[Hashable]] | None = None,
        return_state: bool = True,
        float_dtype: torch.dtype = torch.float32,
        device: torch.device | str = "cpu",
    ) -> None:
        if not isinstance(env, require("pettingzoo", "PettingZooEnv", "marl").ParallelEnv):
            raise TypeError(
                f"PettingZooEnv takes a parallel env, not a {type(env).__name__}. Make it with "
                "the task's parallel_env(), or convert it with pettingzoo.utils.aec_to_parallel."
            )
        name = getattr(env, "metadata", {}).get("name", type(env.unwrapped).__name__)
        self.pettingzoo_env = env
        tape = Tape(name, self, ("pettingzoo_env", "_playing"))  # It must see the env unused.
        infos = env.reset()[1]
        grouped = _group_agents(getattr(env, "possible_agents", env.agents), group_map)
        groups = [_Group(env, key, agents, infos, float_dtype) for key, agents in grouped.items()]
        observed = Composite({group.key: group.observed for group in groups})
        state = _state_codec(env, float_dtype, name) if return_state else None
        specs = EnvSpecs(
            Composite(observed, **({} if state is None else dict(state.spec.items()))),
            Composite({group.key: group.actions for group in groups}),
            Composite({group.key: group.rewards for group in groups}),
            tuple(DoneGroup(group.key) for group in groups),
            {(g.key, *ACTION): (g.key, *MASK) for g in groups if g.masked},
        )
        self._setup(specs, torch.Size(), torch.device(device))
        self.group_map = grouped
        self._name, self._teams, self._state = name, groups, state
        self._state_arrays = {} if state is None else _allocate(state.spec.leaves())
        self._pending_seed: int | None = None
        self._tape = tape
        tape.bind(
            [group.arrays[path] for group in groups for path in group.actions.leaves()],
            [group.arrays[path] for group in groups for path in group.observed.leaves()],
        )

    def _reset(self, mask: Tensor | None) -> dict[Path, Any]:
        self._tape.reset(self._pending_seed)
        observations, infos = self.pettingzoo_env.reset(seed=self._pending_seed)
        self._pending_seed = None
        self._playing = {agent for agents in self.group_map.values() for agent in agents}
        self._refuse_latecomers(self._playing.symmetric_difference(self.pettingzoo_env.agents))
        for group in self._teams:
            for agent in group.agents:
                group.observe(agent, observations, infos)
        return self._gather(self.specs.observation.leaves())

    def _step(self, td: TensorDictBase) -> dict[Path, Any]:
        given = flatten(td)
        for group in self._teams:
            for path, *_ in group.action.routes:
                group.arrays[path][...] = given[group.key, *path].numpy(force=True)
        return self._act()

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
                row[REWARD][...] = rewards.get(agent, 0.0)
                row[TRUNCATED][...] = truncated = truncations.get(agent, False)
                vanished = not truncated and agent not in env.agents
                row[TERMINATED][...] = terminated = terminations.get(agent, False) or vanished
                if agent in observations or not (terminated or truncated):
                    group.observe(agent, observations, infos, ended=terminated or truncated)
        self._playing = set(env.agents)
        return self._gather(self.specs._outcome)

    def _gather(self, paths: Iterable[Path]) -> dict[Path, Any]:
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
        if name.startswith("set"):
            self._tape.expect_edits()
        owner = next((one for one in (self, self.pettingzoo_env) if hasattr(one, name)), None)
        return getattr(self.pettingzoo_env.unwrapped if owner is None else owner, name)

    def _watched(self, function: Callable[..., Any], *args: Any) -> tuple[Any, set[str]]:
        return function(*args), set()  # As with any adapter, there is no state to register.

    def get_extra_state(self) -> dict[str, Any]:
        return {**super().get_extra_state(), "simulator": self._tape.get_state(self._pending_seed)}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        def reset(seed: int | None, mask: object) -> None:
            self._pending_seed = seed
            self._reset(None)

        super().set_extra_state(state)
        saved = state.get("simulator")
        if is_spared(self):
            self._tape.check_state(saved)
            return
        lost, self._pending_seed = self._tape.set_state(saved, reset, lambda mask: self._act())
        self._lose(lost)

    def extra_repr(self) -> str:
        return f"{self._name}, group_map={self.group_map}"


class _Group:
    """Agents with equal spaces. Each has a row in the group's arrays."""

    _graph_opaque = True

    def __init__(
        self, env: Any, key: str, agents: list[Any], infos: Any, float_dtype: torch.dtype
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
        self.observation = observation_codec(env.observation_space(first), float_dtype, who)
        self.action = Codec(env.action_space(first), ACTION, float_dtype, who)
        observed, choice = self.observation.spec, self.action.spec[ACTION]
        self.mask_in_info = MASK not in observed and MASK[0] in infos.get(first, {})
        self.masked = isinstance(choice, Categorical) and (self.mask_in_info or MASK in observed)
        if self.masked:
            observed = observed.set(MASK, Binary(choice.n))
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
        row = self.row(agent)
        self.observation.write(row, observations[agent])
        if self.masked and ended:  # The policy still acts for it, so it needs a choice.
            row[MASK][...] = True
        elif self.masked and self.mask_in_info:
            if MASK[0] not in infos.get(agent, {}):
                raise KeyError(f'The info of {agent!r} has no "action_mask" on this step.')
            put(row[MASK], infos[agent][MASK[0]], repr(agent), MASK)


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
