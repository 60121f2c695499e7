"""A multi-agent task: reach your own goal, and keep clear of the others."""

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlkit._keys import Key
from rlkit._numbers import whole
from rlkit.envs.tasks.timed import TimedEnv
from rlkit.specs import Bounded, Composite, Spec, Unbounded
from rlkit.specs.leaves import Shape


class NavigationEnv(TimedEnv):
    """Discs with inertia in a walled square, from -1 to 1, each with a goal of its own.

    In the group `"agents"`, `"action"` is a thrust from -1 to 1 along each axis. `"observation"`
    is an agent's position, its velocity, and the offsets to its goal and to each other agent.
    `"reward"` is minus the distance to the goal, less `collision_penalty` for each agent touched.
    The root's `"state"` has every position, velocity and offset to a goal, for a central critic.

    >>> env = NavigationEnv(batch_size=8)
    >>> env.rollout(100, env.scripted_policy)["next", "agents", "reward"].shape
    torch.Size([8, 50, 3, 1])
    """

    native = True
    position: Tensor
    velocity: Tensor
    goal: Tensor

    radius, dt, drag = 0.1, 0.1, 0.5

    def __init__(
        self,
        *,
        num_agents: int = 3,
        collision_penalty: float = 0.5,
        max_episode_steps: int = 50,
        batch_size: Shape = (),
        device: torch.device | str = "cpu",
    ) -> None:
        n = whole("num_agents", num_agents, 2)

        def agents(name: str, spec: Spec) -> Composite:
            return Composite(agents=Composite({name: spec}, shape=n))

        super().__init__(
            agents("observation", Unbounded((n, 4 + 2 * n))).set("state", Unbounded(6 * n)),
            agents("action", Bounded(-1.0, 1.0, (n, 2))),
            agents("reward", Unbounded((n, 1))),
            max_episode_steps=max_episode_steps,
            batch_size=batch_size,
            device=device,
        )
        self.num_agents, self.collision_penalty = n, collision_penalty
        for name in ("position", "velocity", "goal"):
            self.register_state(name, Unbounded((n, 2)))

    def _reset(self, mask: Tensor | None) -> dict[Key, Tensor]:
        self._start_clock()
        self.position, self.goal = self._uniform(self.position), 0.9 * self._uniform(self.goal)
        self.velocity = torch.zeros_like(self.velocity)
        return self._view(self._offsets())

    def _step(self, td: TensorDictBase) -> dict[Key, Tensor]:
        self.velocity = self.velocity.lerp(td["agents", "action"], self.drag)
        self.position = (self.position + self.dt * self.velocity).clamp(-1, 1)
        offsets = self._offsets()
        touched = (offsets.norm(dim=-1) < 2 * self.radius).sum(-1, keepdim=True)
        distance = (self.goal - self.position).norm(dim=-1, keepdim=True)
        reward = -distance - self.collision_penalty * touched
        return {**self._view(offsets), ("agents", "reward"): reward, "truncated": self._tick()}

    def _offsets(self) -> Tensor:
        """From each agent to the others, starting with the next: `[*batch, n, n - 1, 2]`."""
        others = [self.position.roll(-shift, -2) for shift in range(1, self.num_agents)]
        return torch.stack(others, -2) - self.position.unsqueeze(-2)

    def _view(self, offsets: Tensor) -> dict[Key, Tensor]:
        own = torch.cat([self.position, self.velocity, self.goal - self.position], -1)
        observation = torch.cat([own, offsets.flatten(-2)], -1)
        return {("agents", "observation"): observation, "state": own.flatten(-2)}

    @classmethod
    def scripted_policy(cls, td: TensorDictBase) -> TensorDictBase:
        """A yardstick for learners: head for the goal, brake, and veer around near agents."""
        observation = td["agents", "observation"]
        velocity, to_goal = observation[..., 2:4], observation[..., 4:6]
        offsets = observation[..., 6:].unflatten(-1, (-1, 2))
        gap = offsets.norm(dim=-1, keepdim=True).clamp_min(1e-6)
        away = (-offsets / gap * (1 - gap / (3.5 * cls.radius)).clamp_min(0)).sum(-2)
        aside = torch.stack([-away[..., 1], away[..., 0]], -1)
        pull = (8 * to_goal - 0.5 * velocity).clamp(-1, 1)
        thrust = pull + 3 * away + 2 * to_goal.norm(dim=-1, keepdim=True) * aside
        return td.set(("agents", "action"), thrust.clamp(-1, 1))
