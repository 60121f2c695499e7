"""The env of a user, on which some of the stored runs were trained."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Depot(gymnasium.Env):
    """Whole-number observations, a grey picture, choices from -1 and a mask in `info`."""

    observation_space = spaces.Dict(
        stock=spaces.Box(0, 900, (2,), np.int64), view=spaces.Box(0, 255, (36, 36), np.uint8)
    )
    action_space = spaces.Discrete(3, start=-1)

    def look(self):
        seen = {"stock": self.stock.copy(), "view": np.full((36, 36), self.day, np.uint8)}
        return seen, {"action_mask": np.int8([0, 1, 1])}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stock, self.day = self.np_random.integers(400, 500, 2), 0
        return self.look()

    def step(self, action):
        self.stock, self.day = self.stock + 10 * action, self.day + 1
        seen, info = self.look()
        return seen, -abs(self.stock[0] - 450) / 10, self.day == 7, False, info


class Risky(gymnasium.Env):
    """Its step has six values."""

    observation_space, action_space = spaces.Box(-9, 9, (1,)), spaces.Box(0, 5, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.uniform(-1, 1, 1).astype("f"), {}

    def step(self, action):
        return self.reset()[0], float(action[0]), float(action[0] > 0.2), False, False, {}


gymnasium.register("Depot-v0", Depot)
gymnasium.register("Risky-v0", Risky, max_episode_steps=5, disable_env_checker=True)
