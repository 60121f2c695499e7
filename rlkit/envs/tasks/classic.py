"""Two classic control tasks, with the equations and constants that Gymnasium uses."""

import math

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlkit.envs.tasks.timed import TimedEnv
from rlkit.specs import Bounded, Categorical, Unbounded
from rlkit.specs.leaves import Shape


class CartPoleEnv(TimedEnv):
    """Gymnasium's `CartPole-v1`: push a cart left (0) or right (1) to keep a pole upright.

    `state` is `[*batch, 4]`: the cart's position and velocity, then the pole's angle and
    angular velocity. It is also the observation.

    >>> CartPoleEnv(batch_size=1024).rollout(5)["observation"].shape
    torch.Size([1024, 5, 4])
    """

    native = True
    state: Tensor

    gravity, cart_mass, pole_mass, half_length, force, dt = 9.8, 1.0, 0.1, 0.5, 10.0, 0.02
    max_position, max_angle = 2.4, math.radians(12)

    def __init__(
        self,
        *,
        max_episode_steps: int = 500,
        float_dtype: torch.dtype = torch.float32,
        batch_size: Shape = (),
        device: torch.device | str = "cpu",
    ) -> None:
        high = [2 * self.max_position, math.inf, 2 * self.max_angle, math.inf]
        super().__init__(
            Bounded([-bound for bound in high], high, dtype=float_dtype),
            Categorical(2),
            Unbounded(1, float_dtype),
            max_episode_steps=max_episode_steps,
            batch_size=batch_size,
            device=device,
        )
        self.register_state("state", Unbounded(4, float_dtype))

    def _reset(self, mask: Tensor | None) -> dict[str, Tensor]:
        self._start_clock()
        self.state = 0.05 * self._uniform(self.state)
        return {"observation": self.state}

    def _step(self, td: TensorDictBase) -> dict[str, Tensor]:
        _, velocity, angle, spin = self.state.unbind(-1)
        mass, moment = self.cart_mass + self.pole_mass, self.pole_mass * self.half_length
        sin, cos = angle.sin(), angle.cos()
        force = (2 * td["action"] - 1).to(angle.dtype) * self.force
        push = (force + moment * spin.square() * sin) / mass
        inertia = self.half_length * (4 / 3 - self.pole_mass / mass * cos.square())
        spin_rate = (self.gravity * sin - cos * push) / inertia
        acceleration = push - moment / mass * spin_rate * cos
        rates = torch.stack([velocity, acceleration, spin, spin_rate], -1)
        self.state = self.state + self.dt * rates
        position, angle = self.state[..., 0:1], self.state[..., 2:3]
        return {
            "observation": self.state,
            "reward": torch.ones_like(position),
            "terminated": (position.abs() > self.max_position) | (angle.abs() > self.max_angle),
            "truncated": self._tick(),
        }


class PendulumEnv(TimedEnv):
    """Gymnasium's `Pendulum-v1`: swing a pendulum up with a torque from -2 to 2.

    `state` is `[*batch, 2]`: the angle from upright and the angular velocity. The observation
    is the angle's cosine and sine, then the velocity.

    >>> PendulumEnv(batch_size=8).rollout(1000).batch_size
    torch.Size([8, 200])
    """

    native = True
    state: Tensor

    mass, length, dt, max_speed, max_torque = 1.0, 1.0, 0.05, 8.0, 2.0

    def __init__(
        self,
        *,
        g: float = 10.0,
        max_episode_steps: int = 200,
        float_dtype: torch.dtype = torch.float32,
        batch_size: Shape = (),
        device: torch.device | str = "cpu",
    ) -> None:
        super().__init__(
            Bounded([-1, -1, -self.max_speed], [1, 1, self.max_speed], dtype=float_dtype),
            Bounded(-self.max_torque, self.max_torque, 1, float_dtype),
            Unbounded(1, float_dtype),
            max_episode_steps=max_episode_steps,
            batch_size=batch_size,
            device=device,
        )
        self.g = g
        self.register_state("state", Unbounded(2, float_dtype))

    def _reset(self, mask: Tensor | None) -> dict[str, Tensor]:
        self._start_clock()
        noise = self._uniform(self.state)
        return {"observation": self._place(math.pi * noise[..., :1], noise[..., 1:])}

    def _step(self, td: TensorDictBase) -> dict[str, Tensor]:
        angle, speed, torque = self.state[..., :1], self.state[..., 1:], td["action"]
        tilt = (angle + math.pi) % (2 * math.pi) - math.pi
        cost = tilt.square() + 0.1 * speed.square() + 0.001 * torque.square()
        falling = 1.5 * self.g / self.length * angle.sin()
        speed = speed + (falling + 3 / (self.mass * self.length**2) * torque) * self.dt
        speed = speed.clamp(-self.max_speed, self.max_speed)
        observation = self._place(angle + speed * self.dt, speed)
        return {"observation": observation, "reward": -cost, "truncated": self._tick()}

    def _place(self, angle: Tensor, speed: Tensor) -> Tensor:
        """Set the state, and return its observation."""
        self.state = torch.cat([angle, speed], -1)
        return torch.cat([angle.cos(), angle.sin(), speed], -1)
