"""Three envs as users write them, which no preset knows, each with a scripted optimum."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Boiler(gymnasium.Env):
    """Raw units and a dict: hold a temperature in kelvin with watts, at a cost in cents."""

    observation_space = spaces.Dict(
        kelvin=spaces.Box(250, 450, (1,)),
        target=spaces.Box(320, 360, (1,)),
        draw_ml=spaces.Box(0, 4000, (1,), np.int64),
    )
    action_space = spaces.Box(1000, 9000, (1,))

    def look(self):
        self.draw = int(self.np_random.integers(4001))
        seen = {"kelvin": [self.kelvin], "target": [self.target], "draw_ml": [self.draw]}
        return {name: np.array(v, self.observation_space[name].dtype) for name, v in seen.items()}

    def loss(self):
        return 0.05 * (self.kelvin - 290) + self.draw / 1000

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.kelvin, self.target = self.np_random.uniform(320, 360, 2)
        self.minute = 0
        return self.look(), {}

    def step(self, watts):
        self.kelvin += float(watts[0]) / 1000 - self.loss()
        self.minute += 1
        return self.look(), -1000 * abs(self.kelvin - self.target), False, self.minute == 50, {}

    def scripted(self):
        return np.float32([np.clip(1000 * (self.target - self.kelvin + self.loss()), 1000, 9000)])


class Workshop(gymnasium.Env):
    """A mask by method: order six jobs so that the weighted sum of their finishing times is low."""

    observation_space = spaces.Box(0, 120, (6, 2), np.int32)
    action_space = spaces.Discrete(6)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        minutes, weights = self.np_random.integers(10, 121, 6), self.np_random.integers(1, 10, 6)
        self.jobs = np.stack([minutes, weights], 1).astype(np.int32)
        return self.jobs.copy(), {}

    def action_masks(self):
        return self.jobs[:, 0] > 0

    def step(self, job):
        if not self.action_masks()[job]:
            raise ValueError(f"Job {job} is done already.")
        waiting = int(self.jobs[job, 0] * self.jobs[:, 1].sum())
        self.jobs[job] = 0
        return self.jobs.copy(), -waiting, not self.jobs.any(), False, {}

    def scripted(self):
        """Smith's rule, which is optimal."""
        return int(np.argmax(self.jobs[:, 1] / self.jobs[:, 0].clip(1)))


class Catcher(gymnasium.Env):
    """Pixels: move a tray under a ball that falls through eight rows."""

    observation_space = spaces.Box(0, 255, (32, 32, 3), np.uint8)
    action_space = spaces.Discrete(3, start=-1)
    render_mode = "rgb_array"

    def render(self):
        cells = np.full((8, 8, 3), 40, np.uint8)
        cells[7, self.tray], cells[self.row, self.ball] = (0, 200, 0), (255, 80, 80)
        return cells.repeat(4, 0).repeat(4, 1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.ball, self.tray), self.row = self.np_random.integers(8, size=2), 0
        return self.render(), {}

    def step(self, move):
        self.tray, self.row = min(7, max(0, self.tray + move)), self.row + 1
        landed = self.row == 7
        info = {"is_success": self.tray == self.ball} if landed else {}
        return self.render(), float(landed and self.tray == self.ball), landed, False, info

    def scripted(self):
        return int(np.sign(self.ball - self.tray))


def mean_return(env, act, episodes=100):
    """The mean return of `act(observation)`, over the same episodes on each call."""
    total = 0.0
    for seed in range(10_000, 10_000 + episodes):
        observation, ended = env.reset(seed=seed)[0], False
        while not ended:
            observation, reward, terminated, truncated, _ = env.step(act(observation))
            total, ended = total + reward, terminated or truncated
    return total / episodes


def gap_closed(env, policy):
    """The returns of random play, of `policy` and of the script, and the share of the gap."""
    env.action_space.seed(0)
    masked = hasattr(env, "action_masks")

    def at_random(_):
        return env.action_space.sample(env.action_masks().astype(np.int8) if masked else None)

    def learned(observation):
        return policy.predict(observation, {"action_mask": env.action_masks()} if masked else None)

    low, own, high = (
        mean_return(env, act) for act in (at_random, learned, lambda _: env.scripted())
    )
    return low, own, high, (own - low) / (high - low)
