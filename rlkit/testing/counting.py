"""Envs that count their steps, so that every value of a rollout can be worked out by hand."""

from collections.abc import Iterable
from typing import Any

import gymnasium
import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlkit._keys import Key, KeyPath
from rlkit._tensordicts import Leaves, align
from rlkit.envs import DoneGroup, EnvBase
from rlkit.specs import Categorical, Composite, Spec, Unbounded

Length = int | tuple[int, int]


def _bounds(length: Length) -> tuple[int, int]:
    low, high = (length, length) if isinstance(length, int) else length
    if not 1 <= low <= high:
        raise ValueError(f"length is a positive number or a range of them, but got {length}.")
    return low, high


class CountingEnv(EnvBase):
    """A tensor-native env with any layout, whose every observation is `start` plus its step count.

    An episode has `length` steps, or a random number within a pair of bounds, and then terminates,
    or is truncated if `truncate`. Every reward is 1, plus the sum of all actions if `echo`. In each
    done group, member `i` terminates `i` steps early. Without `root_flags`, only groups report.

    >>> data = CountingEnv(2).rollout(4, break_when_any_done=False)
    >>> data["observation"].flatten().tolist(), data["next", "observation"].flatten().tolist()
    ([0.0, 1.0, 0.0, 1.0], [1.0, 2.0, 1.0, 2.0])
    """

    native = True
    count: Tensor
    limit: Tensor

    def __init__(
        self,
        length: Length = 3,
        *,
        start: int = 0,
        truncate: bool = False,
        echo: bool = False,
        root_flags: bool = True,
        observation_spec: Spec | Composite | None = None,
        action_spec: Spec | Composite | None = None,
        reward_spec: Spec | Composite | None = None,
        done_groups: Iterable[Key | DoneGroup] = (),
        batch_size: tuple[int, ...] = (),
        device: torch.device | str = "cpu",
    ) -> None:
        super().__init__(
            Unbounded(1) if observation_spec is None else observation_spec,
            Categorical(2) if action_spec is None else action_spec,
            reward_spec,
            done_groups,
            batch_size,
            device,
        )
        self.lengths, self.start, self.truncate, self.echo = _bounds(length), start, truncate, echo
        self.root_flags = root_flags or not self.specs.done_groups
        self.register_state("count", Unbounded((), torch.int64))
        self.register_state("limit", Unbounded((), torch.int64))

    def _reset(self, mask: Tensor | None) -> Leaves:
        low, high = self.lengths
        self.count = torch.zeros_like(self.count)
        self.limit = torch.randint(
            low, high + 1, self.batch_size, generator=self.rng, device=self.device
        )
        return self._fill(self.observation_spec.leaves(), self.count + self.start)

    def _step(self, td: TensorDictBase) -> Leaves:
        self.count = self.count + 1
        reward = torch.ones_like(self.count, dtype=torch.float32)
        for key in self.action_keys if self.echo else ():
            reward = reward + td[key].reshape(*self.batch_size, -1).sum(-1)
        outcome = self._fill(self.observation_spec.leaves(), self.count + self.start)
        outcome |= self._fill(self.specs.reward.leaves(), reward)
        left = self.limit - self.count
        if self.root_flags:
            outcome["truncated" if self.truncate else "terminated",] = (left <= 0).unsqueeze(-1)
        for group in self.specs.done_groups:
            shape = self.specs.flat.flags[group.path("done")].shape
            early = torch.arange(shape.numel(), device=self.device).view(shape)
            # True on one step only: keeping it set is the base class's job.
            ends = (self.limit.view(*self.batch_size, *[1] * len(shape)) - early).clamp_min(1)
            outcome[group.path("terminated")] = ends == align(self.count, ends)
        return outcome

    def _fill(self, specs: dict[KeyPath, Spec], value: Tensor) -> Leaves:
        def spread(spec: Spec) -> Tensor:
            rows = value.view(self.batch_size + (1,) * len(spec.shape))
            return spec.project(rows.expand(self.batch_size + spec.shape))

        return {path: spread(spec) for path, spec in specs.items()}


class CountingGymEnv(gymnasium.Env[Any, Any]):
    """The flat `CountingEnv` as a Gymnasium env. A step's `info` holds its `"action"`."""

    replay_safe = True

    def __init__(
        self, length: Length = 3, *, start: int = 0, truncate: bool = False, echo: bool = False
    ) -> None:
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,), np.float32)
        self.action_space = gymnasium.spaces.Discrete(2)
        self.lengths, self.start, self.truncate, self.echo = _bounds(length), start, truncate, echo
        self.count = self.limit = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.count, self.limit = 0, int(self.np_random.integers(*self.lengths, endpoint=True))
        return np.array([self.start], np.float32), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.count += 1
        observation, ended = (
            np.array([self.start + self.count], np.float32),
            self.count >= self.limit,
        )
        flags = ended and not self.truncate, ended and self.truncate
        return observation, 1.0 + self.echo * int(action), *flags, {"action": int(action)}
