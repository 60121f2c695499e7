"""Hindsight experience replay (Andrychowicz et al., 2017)."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlkit._keys import Key, KeyPath, show, to_path
from rlkit.data.buffers.batches import Batch
from rlkit.data.buffers.checks import fixed, within
from rlkit.data.buffers.memory import zeros
from rlkit.data.buffers.ring import kernels
from rlkit.data.buffers.samplers import Draw, TreeSampler
from rlkit.data.buffers.storages import Storage
from rlkit.data.columns import as_array

GoalFunction = Callable[[Any, Any, Any], Any]
"""From an achieved goal, a desired one and an empty `info` to a reward or a flag."""

_SLACK = 0.01  # Rounding may have moved a stored goal by this share of its distance.


class HindsightSampler(TreeSampler):
    """Gives a `share` of the rows a goal that their episode went on to achieve.

    The goal is that of a step from the row's own to the newest of its episode, each equally likely.
    It replaces the desired goal before and after the step, and the reward and the flags follow.
    Samples carry `goal_index`: the slot of that step, or -1 for a row that has its own goal.

    Args:
        compute_reward: As in Gymnasium-Robotics. It gets NumPy arrays: those of many steps at once,
            or of one at a time if it cannot take more. A write whose rewards differ is refused.
        compute_terminated: Likewise, whether a goal ends the episode. Without it, a goal does if
            its reward is above that of every step that went on, once such a step has terminated.
        share: The probability that a row is relabelled.
        alpha: If given, rows are drawn as by `PrioritizedSampler`, with `beta` and `eps`.

    >>> from tensordict import TensorDict
    >>> from rlkit.data import LazyTensorStorage, ReplayBuffer
    >>> sampler = HindsightSampler(lambda achieved, desired, info: achieved == desired, share=1)
    >>> buffer = ReplayBuffer(LazyTensorStorage(10), sampler, 1)
    >>> after = dict(achieved_goal=1, desired_goal=5, reward=[0.0], terminated=[False])
    >>> _ = buffer.add(TensorDict(achieved_goal=0, desired_goal=5, next=after))
    >>> buffer.sample()["desired_goal"], buffer.sample()["next", "reward"]
    (tensor([1]), tensor([[1.]]))
    """

    needs_episodes = True
    reserved_keys = ("goal_index",)
    why_single_steps = "the later steps of a sum were taken for another goal"
    _draws_row_by_row = True
    share: float = fixed()
    achieved_key: KeyPath = fixed()
    desired_key: KeyPath = fixed()

    def __init__(
        self,
        compute_reward: GoalFunction,
        compute_terminated: GoalFunction | None = None,
        *,
        share: float = 0.8,
        achieved_key: Key = "achieved_goal",
        desired_key: Key = "desired_goal",
        alpha: float | None = None,
        beta: float = 0.4,
        eps: float = 1e-8,
    ) -> None:
        super().__init__(alpha, beta, eps)
        self.share = within("share", share, 0, 1)
        self.achieved_key, self.desired_key = to_path(achieved_key), to_path(desired_key)
        self._reward = _OverRows("compute_reward", compute_reward)
        self._ends = compute_terminated and _OverRows("compute_terminated", compute_terminated)
        # The highest rewards of the steps that went on, and of those that terminated.
        self._went_on = self._ended = -math.inf
        self._ends_at_goal = False
        self._checked = -math.inf, -math.inf, False  # Those three for the write under way.

    def setup(self) -> None:
        if self.uses_priorities:
            super().setup()
        # See `kernels.number_steps`.
        numbers = zeros(4 * self.ring.capacity, np.int32, "the index of episodes")
        self._places, self._episodes = numbers.reshape(2, -1, 2)
        self._cursor = 0

    def on_write(self, slots: np.ndarray) -> None:
        if self.uses_priorities:
            super().on_write(slots)
        self._number(slots)
        went_on, ended, ends_at_goal = self._checked
        self._went_on, self._ended = max(self._went_on, went_on), max(self._ended, ended)
        self._ends_at_goal |= ends_at_goal

    def _number(self, slots: np.ndarray) -> None:
        self._cursor = kernels().number_steps(
            self._places, self._episodes, self.ring.behind, slots, self._cursor
        )

    def draw(self, batch_size: int, rng: np.random.Generator) -> Draw:
        if self.uses_priorities:
            slots, extras, _ = super().draw(batch_size, rng)
            uniform = rng.random(batch_size)
        else:
            where, uniform = rng.random((batch_size, 2)).T
            slots, extras = (where * self.ring.size).astype(np.int64), {}
        goals = kernels().later_steps(
            self._places, self._episodes, self.ring.ahead, slots, uniform, self.share
        )
        return Draw(slots, {**extras, "goal_index": goals})

    def check_rows(
        self, slots: np.ndarray, rows: Mapping[KeyPath, Tensor], keys: Mapping[str, KeyPath]
    ) -> None:
        """Refuse rows that could not be relabelled, and note which rewards end an episode."""
        batch = Batch(dict(rows), slots.shape, {})

        def get(*path: str) -> np.ndarray:
            column = as_array(batch.tensor(path, "Hindsight replay"))
            return column.reshape(batch.count, *column.shape[len(batch.shape) :])

        achieved, desired = get("next", *self.achieved_key), get("next", *self.desired_key)
        before, rewards = get(*self.desired_key), get(*keys["reward"]).ravel()
        ended = get(*keys["terminated"]).ravel().astype(bool)
        if achieved.shape != desired.shape or not len(rewards) == len(ended) == batch.count:
            raise ValueError(
                f"Hindsight replay needs one reward a step and goals of one shape, but has "
                f"{len(rewards) // batch.count}, and {show(self.achieved_key, self.desired_key)} "
                f"of shapes {achieved.shape[1:]} and {desired.shape[1:]}."
            )
        if (odd := np.flatnonzero(self._reward(achieved, desired) != rewards)).size:
            self._check_rewards(achieved[odd], desired[odd], before[odd], rewards[odd])
        at_goal = bool(self._ends and self._ends(achieved[:1], achieved[:1])[0])
        best = [max(rewards[mask].tolist(), default=-math.inf) for mask in (~ended, ended)]
        self._checked = best[0], best[1], at_goal

    def _check_rewards(
        self, achieved: np.ndarray, desired: np.ndarray, before: np.ndarray, rewards: np.ndarray
    ) -> None:
        """Allow for rounding at the edge of a goal, and for a goal that moves when it is met."""
        goals = [desired, before]
        if desired.dtype.kind == "f":
            goals += [desired + slack * (desired - achieved) for slack in (_SLACK, -_SLACK)]
        computed = np.array([self._reward(achieved, goal) for goal in goals], np.float64)
        nearest = rewards.clip(computed.min(0), computed.max(0))
        if (wrong := np.flatnonzero(~np.isclose(nearest, rewards, 1e-4, 1e-6))).size:
            row = wrong[0]
            raise ValueError(
                f"A step has the reward {rewards[row]:g}, but compute_reward gives "
                f"{computed[0, row]:g} for its achieved goal {achieved[row]} and its desired goal "
                f"{desired[row]}, so relabelled rewards would be of another task. Whatever changes "
                "rewards or goals, such as a wrapper, must change compute_reward too."
            )

    def relabel(
        self, rows: dict[KeyPath, Tensor], draw: Draw, storage: Storage, keys: Mapping[str, KeyPath]
    ) -> None:
        """Give the rows that have a `goal_index` that goal, and the reward and flags it brings."""
        goal_index = draw.extras["goal_index"].ravel()
        if not (chosen := (goal_index >= 0).nonzero()[0]).size:
            return
        achieved_key, rank = ("next", *self.achieved_key), draw.slots.ndim

        def get(path: KeyPath) -> np.ndarray:
            column = as_array(rows[path])
            return column.reshape(-1, *column.shape[rank:]).take(chosen, 0)

        def put(path: KeyPath, values: np.ndarray) -> None:
            rows[path] = _with_rows(rows[path], rank, chosen, values)

        goals = as_array(storage.read(goal_index.take(chosen), [achieved_key])[achieved_key])
        achieved = get(achieved_key)
        rewards = self._reward(achieved, goals)
        if self._ends_at_goal or self._ended > -math.inf:
            ended = get(keys["terminated"]).ravel().astype(bool)
            if self._ends:
                reached, had_reached = self._ends(achieved, goals).astype(bool), ended.copy()
                if ended.any():
                    had_reached[ended] = self._ends(achieved[ended], get(self.desired_key)[ended])
            else:
                # In single precision, as the stored rewards from which the limit comes.
                limit = np.float32(self._went_on if self._ended > self._went_on else math.inf)
                reached = rewards.astype(np.float32) > limit
                had_reached = get(keys["reward"]).ravel().astype(np.float32) > limit
            # An end that the goal did not cause, such as a fall, comes under any goal.
            terminated = reached | (ended & ~had_reached)
            put(keys["terminated"], terminated)
            if keys["done"] in rows:
                has_flag = keys["truncated"] in rows
                cut = (
                    get(keys["truncated"]).ravel()
                    if has_flag
                    else get(keys["done"]).ravel() > ended
                )
                put(keys["done"], np.logical_or(cut, terminated))
        put(keys["reward"], rewards)
        put(self.desired_key, goals)
        put(("next", *self.desired_key), goals)

    def settings(self) -> dict[str, Any]:
        return {**super().settings(), "share": self.share}

    def state_dict(self) -> dict[str, Any]:
        seen = torch.tensor([self._went_on, self._ended, self._ends_at_goal], dtype=torch.float64)
        return {"seen": seen} | (super().state_dict() if self.uses_priorities else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.setup()
        self._number(self.ring.by_age(np.arange(self.ring.size)[::-1]))
        self._went_on, self._ended, at_goal = state["seen"].tolist()
        self._ends_at_goal = bool(at_goal)
        if self.uses_priorities:
            super().load_state_dict(state)


class _OverRows:
    """Calls a function of goals once for all rows if that gives the same as once for each."""

    def __init__(self, name: str, function: GoalFunction) -> None:
        if not callable(function):
            raise TypeError(f"{name} must be a function, but got {type(function).__name__}.")
        self._name, self._function = name, function
        self._takes_rows: bool | None = None

    def __call__(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        if self._takes_rows is None:
            self._takes_rows = self._try_rows(achieved, desired)
        # A function that takes both may mistake one row of a batch for a lone goal.
        together = self._takes_rows and len(achieved) > 1
        return self._together(achieved, desired) if together else self._each(achieved, desired)

    def _try_rows(self, achieved: np.ndarray, desired: np.ndarray) -> bool:
        # Every other row is at its goal, and there are more rows than any dimension has elements.
        rows = np.arange(2 + max(achieved.shape[1:], default=0)) % len(achieved)
        achieved, desired = achieved[rows], desired[rows]
        desired[::2] = achieved[::2]
        expected = self._each(achieved, desired)
        with suppress(Exception):  # Code for one goal fails on many in all sorts of ways.
            return np.allclose(self._together(achieved, desired), expected)
        return False

    def _together(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        count = len(achieved)
        return as_array(self._function(achieved, desired, [{}] * count)).reshape(count)

    def _each(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        if achieved.ndim == 1:  # As Gymnasium gives a Discrete.
            achieved, desired = achieved.tolist(), desired.tolist()
        try:
            results = [self._function(*goals, {}) for goals in zip(achieved, desired, strict=True)]
        except KeyError as error:
            raise ValueError(
                f"{self._name} reads info[{error}], which hindsight replay does not keep. Make it "
                "a part of both goals, so that the function needs nothing else."
            ) from error
        return np.array(results).reshape(len(results))


def _with_rows(column: Tensor, rank: int, rows: np.ndarray, values: np.ndarray) -> Tensor:
    """`column`, which may be changed, with `values` in these of its flattened rows."""
    array = as_array(column)
    flat = array.reshape(-1, *array.shape[rank:])
    flat[rows] = values.reshape(-1, *flat.shape[1:])
    if column.is_cpu and column.is_contiguous() and array.itemsize == column.itemsize:
        return column  # The array was a view of it, and a new tensor costs as much as the rest.
    return torch.from_numpy(flat.reshape(array.shape)).to(column)
