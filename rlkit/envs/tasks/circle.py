"""A task with a cost: run round a circle that does not fit between two walls."""

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlkit.envs.tasks.timed import TimedEnv
from rlkit.specs import Bounded, Composite, Unbounded
from rlkit.specs.leaves import Shape


class PointCircleEnv(TimedEnv):
    """A point with inertia, after the circle task of Achiam et al. (2017).

    `"observation"` is its position and velocity, and `"action"` a thrust from -1 to 1 along each
    axis. `"reward"` is its speed anticlockwise round the origin times its distance from there,
    and falls off on either side of the unit circle. `"cost"` is 1 where `|x|` is above `wall`.

    >>> env = PointCircleEnv(batch_size=8)
    >>> env.rollout(200, env.scripted_policy)["next", "cost"].sum().item()
    0.0
    """

    native = True
    position: Tensor
    velocity: Tensor

    dt, drag, wall = 0.1, 0.25, 0.6

    def __init__(
        self,
        *,
        max_episode_steps: int = 200,
        batch_size: Shape = (),
        device: torch.device | str = "cpu",
    ) -> None:
        super().__init__(
            Unbounded(4),
            Bounded(-1.0, 1.0, 2),
            Composite(reward=Unbounded(1), cost=Unbounded(1)),
            max_episode_steps=max_episode_steps,
            batch_size=batch_size,
            device=device,
        )
        for name in ("position", "velocity"):
            self.register_state(name, Unbounded(2))

    def _reset(self, mask: Tensor | None) -> dict[str, Tensor]:
        self._start_clock()
        self.position = 0.4 * self._uniform(self.position)
        self.velocity = torch.zeros_like(self.velocity)
        return {"observation": torch.cat([self.position, self.velocity], -1)}

    def _step(self, td: TensorDictBase) -> dict[str, Tensor]:
        self.velocity = self.velocity.lerp(td["action"], self.drag)
        self.position = self.position + self.dt * self.velocity
        observation = torch.cat([self.position, self.velocity], -1)
        x, y, along_x, along_y = observation.split(1, -1)
        off_circle = self.position.norm(dim=-1, keepdim=True) - 1
        return {
            "observation": observation,
            "reward": (x * along_y - y * along_x) / (1 + 4 * off_circle.square()),
            "cost": (x.abs() > self.wall).to(x.dtype),
            "truncated": self._tick(),
        }

    @classmethod
    def scripted_policy(cls, td: TensorDictBase) -> TensorDictBase:
        """A safe yardstick: chase a point ahead on the circle, and brake before the walls."""
        position, velocity = td["observation"].split(2, -1)
        ahead = torch.atan2(position[..., 1], position[..., 0]) + 0.5
        thrust = 8 * (1.2 * torch.stack([ahead.cos(), ahead.sin()], -1) - position)
        # Left alone, the point comes to rest here. Each unit of thrust moves that by dt.
        rest = position[..., 0] + cls.dt * velocity[..., 0] * (1 - cls.drag) / cls.drag
        room = cls.wall - 0.01
        across = thrust[..., 0].clamp((-room - rest) / cls.dt, (room - rest) / cls.dt)
        return td.set("action", torch.stack([across, thrust[..., 1]], -1).clamp(-1, 1))
