"""One small task: as a Gymnasium env, and as batched simulators that reset in each known way.

The states follow each other as 0, 1, 2, 3, 2, 3 and so on, and leaving 3 earns 1. Action 1 ends the
episode, and earns 0.25. An env's episodes start in states 0 and 1 by turns, and time out on step 6.
"""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

from rlkit.envs import TensorVectorEnv

LIMIT, QUIT = 6, 0.25


class Single(gymnasium.Env):
    observation_space, action_space = spaces.Box(-np.inf, np.inf, (4,)), spaces.Discrete(2)

    def __init__(self, limit=LIMIT):
        self.limit, self.episodes = limit, 0

    def reset(self, *, seed=None, options=None):
        self.episodes = 0 if seed is not None else self.episodes + 1
        self.state, self.time = self.episodes % 2, 0
        return np.eye(4, dtype=np.float32)[self.state], {}

    def step(self, action):
        reward = QUIT if action else float(self.state == 3)
        self.state, self.time = [1, 2, 3, 2][self.state], self.time + 1
        seen = np.eye(4, dtype=np.float32)[self.state]
        return seen, reward, bool(action), self.time == self.limit, {}


class OnRequest:
    """Resets by index, as mjlab can. It writes all results into the same tensors."""

    single_action_space = spaces.Discrete(2)

    def __init__(self, num_envs, device="cpu", limit=LIMIT):
        self.state, self.time, self.episodes = torch.zeros(3, num_envs, device=device).long()
        self.seen = torch.zeros(num_envs, 4, device=device)
        self.reward = torch.zeros(num_envs, device=device)
        self.terminated, self.truncated = torch.zeros(2, num_envs, device=device).bool()
        self.limit, self.info, self.seeds, self.closed = limit, {}, [], False

    def observe(self):
        return self.seen.copy_(self.state[:, None] == torch.arange(4, device=self.state.device))

    def restart(self, mask):
        self.episodes += mask
        self.state.copy_((self.episodes % 2).where(mask, self.state))
        self.time.masked_fill_(mask, 0)
        return self.observe()

    def reset(self, *, seed=None, env_ids=None):
        if seed is not None:
            self.seeds.append(seed)
            self.episodes.fill_(-1)
        mask = torch.full_like(self.terminated, env_ids is None)
        return self.restart(mask if env_ids is None else mask.index_fill_(0, env_ids, True)), {}

    def step(self, action):
        assert not self.closed
        self.reward.copy_((self.state == 3).float().masked_fill(action == 1, QUIT))
        self.state.copy_((self.state + 1).masked_fill(self.state == 3, 2))
        self.time += 1
        self.terminated.copy_(action == 1)
        self.truncated.copy_(self.time == self.limit)
        action.zero_()  # Some simulators work in the actions that they are given.
        return self.observe(), self.reward, self.terminated, self.truncated, self.info

    def close(self):
        self.closed = True


class KeepsFinal(OnRequest):
    """Resets within the step, as Isaac Lab does."""

    metadata = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP}  # noqa: RUF012

    def step(self, action):
        seen, reward, terminated, truncated, info = super().step(action)
        done = terminated | truncated
        final = info.setdefault("final_obs", torch.zeros_like(seen))
        final.copy_(seen.masked_fill(~done[:, None], torch.nan))
        return self.restart(done), reward, terminated, truncated, info


class LosesFinal(OnRequest):
    """Resets within the step and has one flag, in the style of rsl_rl and Brax."""

    def step(self, action):
        _, reward, terminated, truncated, _ = super().step(action)
        done = terminated | truncated
        return self.restart(done), reward, done.long(), {"time_outs": truncated & ~terminated}


class Saved(LosesFinal):
    def state_dict(self):
        return {"state": self.state, "time": self.time, "episodes": self.episodes}

    def load_state_dict(self, state):
        for name, value in state.items():
            getattr(self, name).copy_(value)


class Drifts:
    """Resets at random within the step, every fifth step, and copies what it then observes."""

    single_action_space = spaces.Box(-1, 1, (1,))

    def reset(self, env_ids=None):
        self.x, self.time = torch.rand(1, 1), 0
        return self.x

    def step(self, action):
        self.x, self.time = self.x + action, self.time + 1
        final, late = self.x, torch.tensor([self.time == 5])
        seen = self.reset() if late else self.x
        info = {"time_outs": late, "final": final.clone(), "same": seen, "copy": seen.clone()}
        return seen, action[:, 0], late, info


def drifts(num_envs, **options):
    simulator = Drifts()
    return TensorVectorEnv(simulator, reset_rows=simulator.reset, **{"autoreset": True} | options)


class Falls(Drifts):
    """As a robot under random actions, it terminates and never times out."""

    def step(self, action):
        self.x, self.time = self.x + action, self.time + 1
        final, fallen = self.x, self.x[:, 0].abs() > 1
        seen = self.reset() if fallen else self.x
        info = {"final": final.clone(), "copy": seen.clone()}
        return seen, action[:, 0], fallen, torch.tensor([False]), info


def falls(num_envs, **options):
    simulator = Falls()
    return TensorVectorEnv(simulator, reset_rows=simulator.reset, **{"autoreset": True} | options)


class Coasts:
    """Observes a place, a speed that resets zero in place, and a constant. `view` is the fault."""

    single_action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, view):
        self.view, self.motion = view, torch.tensor([[0.0, 9.8]])

    def reset(self):
        self.x, self.time, self.motion[:, 0] = torch.rand(1), 0, 0.0
        return {"x": self.x, "motion": self.motion}

    def step(self, action):
        self.motion[:, 0] += action[:, 0]
        self.x, self.time = self.x + self.motion[:, 0], self.time + 1
        final = {"x": self.x, "motion": self.motion if self.view else self.motion.clone()}
        late = torch.tensor([self.time == 5])
        seen = self.reset() if late else {"x": self.x, "motion": self.motion}
        return (
            dict(seen, motion=self.motion.clone()),
            self.x,
            late,
            {"time_outs": late, "final": final},
        )


def coasts(num_envs, view):
    return TensorVectorEnv(Coasts(view), autoreset=True, final_key="final")


class EndsTwice(KeepsFinal):
    """Reports a time-out as a termination too."""

    def step(self, action):
        seen, reward, terminated, truncated, info = super().step(action)
        return seen, reward, terminated | truncated, truncated, info


def ends_twice(num_envs):
    return TensorVectorEnv(EndsTwice(num_envs), final_key="final_obs", time_limit=LIMIT)


def by_index(simulator):
    return lambda rows: simulator.reset(env_ids=rows)


def on_request(num_envs, device="cpu"):
    simulator = OnRequest(num_envs, device)
    return TensorVectorEnv(simulator, autoreset=False, reset_rows=by_index(simulator))


def keeps_final(num_envs, device="cpu"):
    return TensorVectorEnv(KeepsFinal(num_envs, device), final_key="final_obs", time_limit=LIMIT)


def loses_final(num_envs, device="cpu", kind=LosesFinal):
    return TensorVectorEnv(kind(num_envs, device), autoreset=True, time_limit=LIMIT)


def loses_final_by_index(num_envs, device="cpu"):
    simulator = LosesFinal(num_envs, device)
    reset_rows = by_index(simulator)
    return TensorVectorEnv(simulator, autoreset=True, time_limit=LIMIT, reset_rows=reset_rows)


def saved(num_envs):
    return loses_final(num_envs, kind=Saved)


ONLY = LosesFinal(24)


def only_one(num_envs):
    return TensorVectorEnv(ONLY, num_envs, autoreset=True, time_limit=LIMIT, shared=True)
