"""Envs with goals or sparse rewards, as users write them."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

from rlkit.envs import EnvBase
from rlkit.specs import Bounded, Composite, Unbounded


class Bits(gymnasium.Env):
    """Flip one bit a step until all are the goal's. Its reward takes a batch."""

    def __init__(self, bits=15, random_goals=True):
        self.bits, self.random_goals = bits, random_goals
        names = "observation", "achieved_goal", "desired_goal"
        self.observation_space = spaces.Dict({name: spaces.MultiBinary(bits) for name in names})
        self.action_space = spaces.Discrete(bits)

    def look(self):
        state = self.state.copy()
        return {"observation": state, "achieved_goal": state, "desired_goal": self.goal}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(-1) - 1.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, goal = self.np_random.integers(2, size=(2, self.bits), dtype=np.int8)
        self.goal, self.steps = goal if self.random_goals else np.ones_like(goal), 0
        return self.look(), {}

    def step(self, action):
        self.state[action] ^= 1
        self.steps += 1
        reward = self.compute_reward(self.state, self.goal, {})
        return (
            self.look(),
            reward,
            reward == 0,
            self.steps >= self.bits,
            {"is_success": reward == 0},
        )


class Rover(gymnasium.Env):
    """Drive to one far depot, in metres. Its functions take one goal, and it pays 100 there."""

    observation_space = spaces.Dict(
        {name: spaces.Box(0, 2000, (2,), np.float64) for name in ("achieved_goal", "desired_goal")}
    )
    action_space = spaces.Box(-50, 50, (2,))
    depot = np.array([1500.0, 1400.0])

    def look(self):
        return {"achieved_goal": self.place.copy(), "desired_goal": self.depot}

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return bool(np.linalg.norm(achieved_goal - desired_goal) < 40)

    def compute_reward(self, achieved_goal, desired_goal, info):
        return 100.0 if self.compute_terminated(achieved_goal, desired_goal, info) else 0.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.steps = self.np_random.uniform(900, 1100, 2), 0
        return self.look(), {}

    def step(self, action):
        self.place, self.steps = (self.place + action).clip(0, 2000), self.steps + 1
        there = self.compute_terminated(self.place, self.depot, {})
        return self.look(), 100.0 * there, there, self.steps >= 30, {"is_success": there}


class Slider(EnvBase):
    """A native task: slide to a random point."""

    native = True

    def __init__(self, batch_size=()):
        goals = Composite(achieved_goal=Unbounded(1), desired_goal=Unbounded(1))
        super().__init__(goals, Bounded(-1.0, 1.0, (1,)), batch_size=batch_size)
        self.register_state("place", Unbounded(1))
        self.register_state("goal", Unbounded(1))

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (abs(achieved_goal - desired_goal) < 0.3) * 1.0

    def _reset(self, mask):
        self.place = torch.zeros_like(self.place)
        self.goal = 3 * torch.rand(self.goal.shape, generator=self.rng)
        return {"achieved_goal": self.place, "desired_goal": self.goal}

    def _step(self, td):
        self.place = self.place + td["action"]
        reward = self.compute_reward(self.place, self.goal, {})
        seen = {"achieved_goal": self.place, "desired_goal": self.goal}
        return {**seen, "reward": reward, "terminated": reward > 0}


class DeepSea(gymnasium.Env):
    """Sink a row each step (Osband et al., 2020). Only always going right pays, and each try costs.

    Which action goes right differs from cell to cell.
    """

    action_space = spaces.Discrete(2)

    def __init__(self, size=16):
        self.size, self.right = size, np.random.default_rng(0).integers(2, size=(size, size))
        self.observation_space = spaces.Discrete((size + 1) ** 2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row = self.column = 0
        return 0, {}

    def step(self, action):
        right = int(action == self.right[self.row, self.column])
        self.row, self.column = self.row + 1, max(0, self.column + 2 * right - 1)
        found, cell = self.column == self.size, self.row * (self.size + 1) + self.column
        reward = found - right * 0.01 / self.size
        return cell, reward, self.row == self.size, False, {"is_success": found}
