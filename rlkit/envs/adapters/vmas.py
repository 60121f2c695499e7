"""VMAS, the vectorised multi-agent simulator."""

import random
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlkit._extras import require
from rlkit._keys import suggest
from rlkit._numbers import whole
from rlkit._seeding import seeded
from rlkit._tensordicts import Leaves, flatten
from rlkit.envs.adapters.batched import Driver
from rlkit.envs.adapters.codec import OBSERVED, TAKEN
from rlkit.envs.adapters.pettingzoo import group_agents, stack_spec
from rlkit.envs.adapters.tensor_vector import TensorVectorEnv
from rlkit.envs.layout import TERMINATED, TRUNCATED, EnvSpecs, Foreign
from rlkit.specs import Composite, Unbounded, from_gymnasium


class VmasEnv(TensorVectorEnv):
    """`num_envs` worlds of a VMAS scenario, which is a name or a `BaseScenario`.

    Agents are stacked in groups, as in `PettingZooEnv`, and all end together. Those whose names
    differ only in a number form a group if their spaces are equal. `max_episode_steps=None` lifts
    the time limit. `options` go to the scenario, apart from `multidiscrete_actions`.

    >>> env = VmasEnv("navigation", 8, n_agents=3)
    >>> env.rollout(5)["agent", "observation"].shape
    torch.Size([8, 5, 3, 18])
    """

    def __init__(
        self,
        scenario: Any,
        num_envs: int = 1,
        *,
        continuous_actions: bool = True,
        max_episode_steps: int | None = 100,
        group_map: Mapping[str, Iterable[Hashable]] | None = None,
        device: torch.device | str = "cpu",
        **options: Any,
    ) -> None:
        if taken := [name for name in _OURS if name in options]:
            raise ValueError(f"VmasEnv takes no {taken[0]}. {_OURS[taken[0]]}")
        limit = None if max_episode_steps in (None, -1) else max_episode_steps
        options |= {"max_steps": limit if limit is None else whole("max_episode_steps", limit)}
        options |= {"continuous_actions": continuous_actions, "device": device}
        driver = VmasDriver(scenario, whole("num_envs", num_envs), group_map, options)
        self._drive(driver)
        driver.seed(self.rng.initial_seed() % 2**32)
        self.group_map = driver.group_map

    def render(self, index: int = 0) -> np.ndarray:
        """One world as `[height, width, 3]` bytes. Unlike VMAS's viewer, it needs no display."""
        return _draw(self.simulator.world, index)


_OURS = {
    "max_steps": "Its time limit is max_episode_steps.",
    "seed": "Call set_seed, or pass --seed.",
    **dict.fromkeys(
        ("wrapper", "dict_spaces", "terminated_truncated", "grad_enabled"), "It sets that itself."
    ),
}


def import_vmas(what: str) -> Any:
    """The package, without the notice of the retired Gym that it imports."""
    with redirect_stderr(StringIO()):
        return require("vmas", what, "vmas")


def check_scenario(name: str) -> None:
    """Refuse a name that is not one of VMAS's scenarios."""
    vmas = import_vmas(f"vmas/{name}")
    known = sorted([*vmas.scenarios, *vmas.mpe_scenarios, *vmas.debug_scenarios])
    if name not in known:
        raise ValueError(
            f"VMAS has no scenario {name!r}.{suggest(name, known)} It has {', '.join(known)}."
        )


class VmasDriver(Driver):
    """Stacks the agents of VMAS's env, and gives that env a random stream of its own.

    Attributes:
        members: The places of each group's agents in VMAS's lists.
        stream: The states of the generators of torch, NumPy and `random`.
    """

    def __init__(self, scenario: Any, num_envs: int, group_map: Any, options: Any) -> None:
        from gymnasium import spaces

        vmas = import_vmas("VmasEnv")
        if isinstance(scenario, str):
            check_scenario(scenario)
        self.name = f"vmas/{scenario}" if isinstance(scenario, str) else type(scenario).__name__
        self.common = vmas.simulator.environment.Environment.vmas_random_state
        self.seed(0)  # Whatever a scenario draws while it is built is the same in every env.
        with seeded(None), self._drawing():  # VMAS does not put the generators back if it fails.
            env = vmas.make_env(scenario, num_envs, terminated_truncated=True, **options)
        self.simulator, self.num_envs, self.time_limit = env, num_envs, env.max_steps
        self.device = torch.empty(0, device=env.device).device

        names = [agent.name for agent in env.agents]
        actions = dict(zip(names, map(_space, env.action_space), strict=True))
        seen = dict(zip(names, map(_space, env.observation_space), strict=True))
        self.group_map = _groups({name: (seen[name], actions[name]) for name in names}, group_map)
        self.members = {key: list(map(names.index, each)) for key, each in self.group_map.items()}

        def grouped(spec_of: Any) -> Composite:
            groups = self.group_map.items()
            return Composite({g: stack_spec(Composite(spec_of(a[0])), len(a)) for g, a in groups})

        action_space = spaces.Dict([(key, actions[a[0]]) for key, a in self.group_map.items()])
        self.specs = EnvSpecs(
            grouped(lambda name: _keyed(from_gymnasium(seen[name]))),
            grouped(lambda name: {"action": from_gymnasium(actions[name])}),
            grouped(lambda _: {"reward": Unbounded(1)}),
            foreign=Foreign(action_space, self.group_map),
        )

    def seed(self, seed: int) -> None:
        """As VMAS's `seed` would, but that changes the stream of all its envs, and of the GPUs."""
        first = torch.Generator().manual_seed(seed).get_state()
        self.stream = [first, np.random.RandomState(seed).get_state()]
        self.stream.append(random.Random(seed).getstate())

    @contextmanager
    def _drawing(self) -> Iterator[None]:
        """Put this env's stream where VMAS keeps the one that all its envs draw from."""
        others, self.common[:] = self.common[:], self.stream
        try:
            yield
        finally:
            self.stream, self.common[:] = self.common[:], others

    def reset(self, options: Any = None) -> Leaves:
        if options is not None:
            raise TypeError("VMAS takes no options at a reset.")
        with self._drawing():
            return self._observed(self.simulator.reset())

    def reset_rows(self, rows: Tensor) -> Leaves:
        env = self.simulator
        if len(rows) == self.num_envs:  # Scenarios reset either all worlds or one.
            return self.reset()
        with self._drawing():
            *others, last = rows.tolist()
            for row in others:
                env.reset_at(row, return_observations=False)
            return self._observed(env.reset_at(last))

    def step(self, actions: Leaves) -> tuple[Leaves, None]:
        listed: list[Any] = [None] * self.simulator.n_agents
        for key, places in self.members.items():
            for place, action in zip(places, actions[key, "action"].unbind(1), strict=True):
                listed[place] = action.reshape(self.num_envs, -1)
        with self._drawing():
            observations, rewards, terminated, truncated, _ = self.simulator.step(listed)
        outcome = self._observed(observations)
        for key, places in self.members.items():
            own = [rewards[place].reshape(self.num_envs, 1) for place in places]
            outcome[key, "reward"] = torch.stack(own, 1).float()
        outcome[TERMINATED], outcome[TRUNCATED] = terminated.view(-1, 1), truncated.view(-1, 1)
        return outcome, None

    def _observed(self, observations: list[Any]) -> Leaves:
        leaves = {}
        for key, places in self.members.items():
            own = [flatten(_keyed(observations[place])) for place in places]
            for path in own[0]:
                leaves[key, *path] = torch.stack([each[path] for each in own], 1).float()
        return leaves


def _keyed(observation: Any) -> dict[str, Any]:
    """An agent's observation, or its spec, by the keys that it has in its group."""
    if not isinstance(observation, dict | Composite):
        return {"observation": observation}
    return {OBSERVED + key if key in TAKEN else key: each for key, each in observation.items()}


def _space(old: Any) -> Any:
    """Gymnasium's space for one of the retired Gym's."""
    from gymnasium import spaces

    if hasattr(old, "spaces"):
        return spaces.Dict([(key, _space(each)) for key, each in old.spaces.items()])
    if hasattr(old, "low"):
        return spaces.Box(old.low, old.high)
    return spaces.MultiDiscrete(old.nvec) if hasattr(old, "nvec") else spaces.Discrete(old.n)


def _groups(spaces: dict[str, Any], group_map: Any) -> dict[str, list[Any]]:
    groups: dict[str, list[Any]] = {}
    for key, names in group_agents(list(spaces), group_map).items():
        odd = [name for name in names if spaces[name] != spaces[names[0]]]
        if odd and group_map is not None:
            raise ValueError(
                f"The agents of the group {key!r} must have equal spaces, but {names[0]!r} has "
                f"{spaces[names[0]]} and {odd[0]!r} has {spaces[odd[0]]}. Part them in group_map."
            )
        groups |= {name: [name] for name in names} if odd else {key: names}
    return groups


def _draw(world: Any, index: int) -> np.ndarray:
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure
    from matplotlib.patches import Circle, Rectangle

    figure = Figure(figsize=(4, 4), dpi=100)
    reach = [1.2 * (limit or 1.0) for limit in (world.x_semidim, world.y_semidim)]
    axes = figure.add_axes((0, 0, 1, 1), aspect="equal")
    for entity in (each for each in world.entities if each.is_rendering[index]):
        shape, (x, y) = entity.shape, entity.state.pos[index].tolist()
        color = torch.as_tensor(entity.color)
        style: Any = {"color": (color[index] if color.ndim > 1 else color).clamp(0, 1).tolist()}
        style["alpha"] = 0.5 if entity in world.agents else 1.0
        if hasattr(shape, "radius"):
            axes.add_patch(Circle((x, y), shape.radius, **style))
        else:  # A line's width is in pixels.
            length, width = shape.length, shape.width if type(shape).__name__ == "Box" else 0.01
            style |= {"angle": entity.state.rot[index].rad2deg().item(), "rotation_point": "center"}
            axes.add_patch(Rectangle((x - length / 2, y - width / 2), length, width, **style))
        reach = [max(reach[0], abs(x) + 0.1), max(reach[1], abs(y) + 0.1)]
    axes.set(xlim=(-max(reach), max(reach)), ylim=(-max(reach), max(reach)))
    axes.set_axis_off()
    (canvas := FigureCanvasAgg(figure)).draw()
    return np.array(canvas.buffer_rgba())[..., :3]
