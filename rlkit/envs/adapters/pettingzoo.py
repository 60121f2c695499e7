"""PettingZoo envs, through their parallel API."""

import re
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, cast

import numpy as np
import torch

from rlkit._extras import require
from rlkit._tracing import is_tracing
from rlkit.envs.adapters.codec import REWARD, Codec, observation_codec, put
from rlkit.envs.adapters.infos import Metrics
from rlkit.envs.adapters.layers import layers_of
from rlkit.envs.adapters.masks import MaskReader, declares_mask, late_mask, mask_width, shows_mask
from rlkit.envs.adapters.tape import TapedSimulator
from rlkit.envs.arrays import SimulatorEnv
from rlkit.envs.contract import at_step
from rlkit.envs.layout import TERMINATED, TRUNCATED, DoneGroup, EnvSpecs, Foreign
from rlkit.envs.simulator import Arrays, Mask
from rlkit.specs import Binary, Bounded, Categorical, Composite, MultiCategorical, Unbounded
from rlkit.specs.choices import choice_counts

ACTION, MASK, STATE = ("action",), ("action_mask",), ("state",)


class PettingZooEnv(SimulatorEnv):
    """A PettingZoo parallel env, with its agents stacked in groups.

    A group holds `"observation"` (or the entries of a `Dict`), `"action"`, `"reward"`, its own
    flags and `"active"`, and `"action_mask"` if observations or infos have one, unless `masks` is
    false. `group_map` lists each group's agents. By default `"adversary_0"` and `"adversary_1"`
    form `"adversary"`. The root has `state()` as `"state"` if the env offers it, unless
    `return_state` is false. `info_metrics` is as in `GymEnv`, averaged over the agents.

    An agent that has left keeps its last observation and earns nothing. Finding the masks and
    the state costs one reset.
    """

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
        if not isinstance(env, require("pettingzoo", "PettingZooEnv", "marl").ParallelEnv):
            raise TypeError(
                f"PettingZooEnv takes a parallel env, not a {type(env).__name__}. Make it with "
                "the task's parallel_env(), or convert it with pettingzoo.utils.aec_to_parallel."
            )
        simulator = ZooSimulator(env, group_map, return_state, info_metrics, masks, float_dtype)
        super().__init__(simulator, device)
        self.group_map = simulator.group_map

    @property
    def pettingzoo_env(self) -> Any:
        """The PettingZoo env inside."""
        if is_tracing():  # A graph would keep whatever it read there.
            raise RuntimeError("the simulator is read through pettingzoo_env")
        return cast(ZooSimulator, self.simulator).env

    def extra_repr(self) -> str:
        return f"{self.simulator.name}, group_map={self.group_map}"


class ZooSimulator(TapedSimulator):
    """One parallel env. The rows of an agent that has left keep its observation and its flags."""

    batch_size = ()

    def __init__(
        self,
        env: Any,
        group_map: Mapping[str, Iterable[Hashable]] | None,
        return_state: bool,
        info_metrics: Iterable[str],
        masks: bool,
        float_dtype: torch.dtype,
    ) -> None:
        from gymnasium import spaces

        name = getattr(env, "metadata", {}).get("name", type(env.unwrapped).__name__)
        self.env, self.name = env, name
        first = env.reset()
        self.group_map = group_agents(getattr(env, "possible_agents", env.agents), group_map)
        groups = [_Group(env, *each, first, masks, float_dtype) for each in self.group_map.items()]
        self.groups, self.metrics = groups, Metrics(info_metrics, name)
        self.state = _state_codec(env, float_dtype, name) if return_state else None
        shared = self.metrics.extend(Composite() if self.state is None else self.state.spec)
        action_space = spaces.Dict([(group.key, group.action.space) for group in groups])
        specs = EnvSpecs(
            Composite({group.key: group.observed for group in groups} | dict(shared.items())),
            Composite({group.key: group.actions for group in groups}),
            Composite({group.key: group.rewards for group in groups}),
            tuple(DoneGroup(group.key) for group in groups),
            {(g.key, *path): (g.key, *MASK) for g in groups for path in g.masked},
            foreign=Foreign(action_space, self.group_map),
        )
        compared = [(group.key, *path) for group in groups for path in group.observed.leaves()]
        super().__init__(specs, layers_of(env), compared)

    def bind(self, arrays: Arrays) -> None:
        super().bind(arrays)
        for group in self.groups:
            group.bind(arrays)
        self.flags = [group.arrays[key] for group in self.groups for key in (TERMINATED, TRUNCATED)]
        self.readers = {
            agent: group.action.reader(row)
            for group in self.groups
            for agent, row in group.rows.items()
        }

    def reset(self, mask: Mask, options: Any = None) -> None:
        self.record_reset(options)
        given = {} if options is None else {"options": options}
        observations, infos = self.env.reset(seed=self.pending_seed, **given)
        self.pending_seed = None
        self._refuse_latecomers(self.readers.keys() ^ self.env.agents)
        for flags in self.flags:
            flags[...] = False
        for group in self.groups:
            for agent in group.agents:
                group.observe(agent, observations, infos)
        self._observe_root(infos)

    def step(self, mask: Mask) -> None:
        self.record_step()
        try:
            self._step()
        except Exception as error:
            error.add_note(f"It happened in {self.name}{at_step(self.steps)}.")
            raise

    def _step(self) -> None:
        env, playing = self.env, list(self.env.agents)
        results = env.step({agent: self.readers[agent]() for agent in playing})
        observations, rewards, terminations, truncations, infos = results
        self._refuse_latecomers(set(env.agents).difference(playing))
        for group in self.groups:
            group.arrays[REWARD][...] = 0
            for agent, row in group.rows.items():
                if row[TERMINATED] or row[TRUNCATED]:
                    continue
                put(row[REWARD], rewards.get(agent, 0.0), repr(agent), REWARD)
                row[TRUNCATED][...] = truncated = bool(truncations.get(agent))
                vanished = not truncated and agent not in env.agents
                row[TERMINATED][...] = terminated = bool(terminations.get(agent)) or vanished
                if agent in observations or not (terminated or truncated):
                    group.observe(agent, observations, infos, ended=terminated or truncated)
                if (terminated or truncated) and group.masked:
                    row[MASK][...] = True  # The policy still acts for it, so it needs a choice.
        self._end_with_agents()
        self._observe_root(infos)

    def _end_with_agents(self) -> None:
        """The episode ends with the last agent, and is terminated if all of them were."""
        terminated, truncated = (np.concatenate(self.flags[side::2]) for side in (0, 1))
        self.arrays[TERMINATED] = terminated.all()
        self.arrays[TRUNCATED] = (terminated | truncated).all() and not terminated.all()

    def _observe_root(self, infos: Any) -> None:
        self.metrics.write(self.arrays, *infos.values())
        if self.state is not None:
            self.state.write(self.arrays, self.env.state())

    def _refuse_latecomers(self, agents: set[Any]) -> None:
        if agents:
            raise ValueError(
                f"In {self.name}, {sorted(map(str, agents))} did not start with the episode. "
                "Agents may leave early, but all of possible_agents must be there at each reset."
            )

    def find(self, name: str) -> Any:
        return getattr(self.env if hasattr(self.env, name) else self.env.unwrapped, name)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"flags": self.flags}

    def check_state(self, state: Any) -> None:
        super().check_state(_unwrapped(state))

    def load_state_dict(self, state: Any) -> str | None:
        lost = super().load_state_dict(state := _unwrapped(state))
        # Release 0.1 saved no flags, but its episodes go on only by a replay, which sets them.
        for flags, saved in zip(self.flags, () if lost else state.get("flags", ()), strict=False):
            flags[...] = saved
        return lost


def _unwrapped(state: Any) -> Any:
    """In a batch, release 0.1 saved the whole env around the simulator's state."""
    wrapped = isinstance(state, dict) and "_extra_state" in state.get("env", ())
    return state["env"]["_extra_state"].get("simulator") if wrapped else state


class _Group:
    """Agents with equal spaces. Each has a row in the group's arrays."""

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
        seen = env.observation_space(first)
        self.action = Codec(env.action_space(first), ACTION, float_dtype, who)
        choices = [path for path, spec in self.action.spec.leaves().items() if choice_counts(spec)]
        # Without `masks`, only that of a lone `Discrete` action is found, as runs of 0.1 expect.
        wanted = bool(choices) and (masks or isinstance(self.action.spec[ACTION], Categorical))
        given = [part.get(agent) for part in (reset if masks else reset[1:]) for agent in agents]
        self.masked = choices if wanted and (declares_mask(seen) or shows_mask(*given)) else []
        self.expects_no_mask = masks and bool(choices) and not self.masked
        self.mask = MaskReader(self.action.space, mask_width(self.action.spec), who)
        skip = [MASK] if self.masked and not declares_mask(seen) else []
        self.observation = observation_codec(seen, float_dtype, who, ["active"], skip)
        observed = self.observation.spec
        if self.masked:
            observed = observed.set(MASK, Binary(self.mask.width))
            self.observation.routes = [r for r in self.observation.routes if r[0] != MASK]
        self.observed = stack_spec(observed, len(agents))
        self.actions = stack_spec(self.action.spec, len(agents))
        self.rewards = stack_spec(Composite(reward=Unbounded(1, float_dtype)), len(agents))

    def bind(self, arrays: Arrays) -> None:
        """Take the group's arrays, and each agent's `rows` of them."""
        self.arrays = {path[1:]: array for path, array in arrays.items() if path[0] == self.key}
        self.rows = {
            agent: {path: array[index, ...] for path, array in self.arrays.items()}
            for index, agent in enumerate(self.agents)
        }

    def observe(self, agent: Any, observations: Any, infos: Any, ended: bool = False) -> None:
        """Write what an agent sees."""
        if agent not in observations:
            raise KeyError(f"The env gave no observation for {agent!r}, which is still playing.")
        row, observation, info = self.rows[agent], observations[agent], infos.get(agent)
        if self.masked:
            row[MASK][...] = self.mask.read(observation, info, ended=ended)
        elif self.expects_no_mask and shows_mask(observation, info):
            raise late_mask(repr(agent))
        if self.observation.root and shows_mask(observation):
            observation = observation["observation"]  # The space describes only this entry.
        self.observation.write(row, observation)


def group_agents(
    agents: list[Any], group_map: Mapping[str, Iterable[Hashable]] | None
) -> dict[str, list[Any]]:
    """The agents of each group: as in `group_map`, or else by their names less a last number."""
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


def stack_spec(spec: Any, n: int) -> Any:
    """The spec of `n` such values."""
    shape = (n, *spec.shape)
    match spec:
        case Composite():
            return Composite(
                {name: stack_spec(inner, n) for name, inner in spec.items()}, shape=shape
            )
        case Bounded():
            return Bounded(spec.low, spec.high, shape, spec.dtype)
        case Categorical():
            return Categorical(spec.n, shape, start=spec.start)
        case MultiCategorical():
            return MultiCategorical(spec.nvec, shape, start=spec.start)
    return type(spec)(shape, spec.dtype)
