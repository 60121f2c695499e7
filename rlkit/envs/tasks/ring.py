"""The Decision Diffuser paper's task for composing constraints."""

import math

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from rlkit._numbers import whole
from rlkit.envs.tasks.timed import TimedEnv
from rlkit.specs import Bounded, Unbounded
from rlkit.specs.leaves import Shape


class RingEnv(TimedEnv):
    """A point that starts near the origin, and should end within radius 1 but beyond radius 0.7.

    The action is a velocity, from -1 to 1 along each axis. The observation is the position, then
    the share of the episode that has passed; as the point sees the clock, the last step terminates.
    That step pays 1 if both constraints hold. The radii and the length are those of appendix A of
    Ajay et al. (2023).

    >>> data = RingEnv.demonstrations(10, seed=0)
    >>> data["observation"].shape, data["constraint"].shape
    (torch.Size([500, 3]), torch.Size([500, 2]))
    """

    native = True
    position: Tensor

    inner, outer, farthest, start, reach = 0.7, 1.0, 1.7, 0.25, 5.0

    def __init__(
        self,
        *,
        max_episode_steps: int = 50,
        batch_size: Shape = (),
        device: torch.device | str = "cpu",
    ) -> None:
        super().__init__(
            Unbounded(3),
            Bounded(-1.0, 1.0, 2),
            Unbounded(1),
            max_episode_steps=max_episode_steps,
            batch_size=batch_size,
            device=device,
        )
        self.register_state("position", Unbounded(2))

    @classmethod
    def satisfied(cls, observation: Tensor) -> Tensor:
        """`[*batch, 2]`: whether the point is within the outer radius, and beyond the inner one."""
        radius = observation[..., :2].norm(dim=-1)
        return torch.stack([radius <= cls.outer, radius >= cls.inner], -1)

    def _reset(self, mask: Tensor | None) -> dict[str, Tensor]:
        self._start_clock()
        angle = math.pi * self._uniform(self.position[..., :1])
        self.position = self.start * torch.cat([angle.cos(), angle.sin()], -1)
        return {"observation": self._view()}

    def _step(self, td: TensorDictBase) -> dict[str, Tensor]:
        velocity = td["action"].clamp(-1, 1)
        self.position = self.position + self.reach / self.max_episode_steps * velocity
        over = self._tick()
        reward = (over & self.satisfied(self.position).all(-1, keepdim=True)).float()
        return {"observation": self._view(), "reward": reward, "terminated": over}

    def _view(self) -> Tensor:
        return torch.cat([self.position, self.steps / self.max_episode_steps], -1)

    @classmethod
    def demonstrations(cls, episodes: int = 1000, *, seed: int | None = None) -> TensorDict:
        """Flat transitions of an expert that is told one constraint, which "constraint" marks.

        Even episodes end at a uniform radius from 0 to 1, and odd ones from 0.7 to 1.7, so 30% of
        each kind meet the other constraint by chance. The goal's direction is uniform, whatever the
        start. The expert wavers on its way there, and waits for the last fifth of the episode.
        """
        episodes = whole("episodes", episodes)
        env = cls(batch_size=episodes)
        if seed is not None:
            env.set_seed(seed)
        length, kind = env.max_episode_steps, torch.arange(episodes) % 2
        share = torch.rand(episodes, generator=env.rng)
        radius = torch.where(kind == 0, share * cls.outer, cls.farthest - share * cls.outer)
        angle = 2 * math.pi * torch.rand(episodes, generator=env.rng)
        goal = radius.unsqueeze(-1) * torch.stack([angle.cos(), angle.sin()], -1)

        def expert(td: TensorDictBase) -> TensorDictBase:
            left = (0.8 * length - env.steps).clamp_min(1)
            velocity = (goal - env.position) / left * length / cls.reach
            waver = 0.25 * ((left - 1) / (0.8 * length)).sqrt()
            noise = torch.randn(goal.shape, generator=env.rng)
            return td.set("action", (velocity + waver * noise).clamp(-1, 1))

        data = env.rollout(length, expert)
        data["episode"] = torch.arange(episodes)[:, None].repeat(1, length)
        data["constraint"] = (kind[:, None, None] == torch.arange(2)).repeat(1, length, 1)
        data.names = None
        return data.reshape(-1).exclude("is_init")
