from functools import partial

import pytest
import torch

from rlkit.envs import GymEnv, RewardSum, SerialEnv, StepCounter, TransformedEnv
from rlkit.specs import Composite, Unbounded
from rlkit.testing import CountingEnv, CountingGymEnv


def test_a_partial_reset_restarts_only_its_own_counter():
    env = TransformedEnv(CountingEnv(9, batch_size=(2,)), StepCounter(), RewardSum())
    env.rollout(3)
    td = env.reset(torch.tensor([True, False]))
    assert td["step_count"].tolist() == td["episode_reward"].tolist() == [[0], [3]]
    assert env.step(env.rand_action(td))["next", "step_count"].tolist() == [[1], [4]]


def test_the_limit_truncates_and_does_not_terminate():
    data = TransformedEnv(CountingEnv(9), StepCounter(2)).rollout(4, break_when_any_done=False)
    assert data["next", "truncated"].flatten().tolist() == [False, True] * 2
    assert data["observation"].flatten().tolist() == [0, 1] * 2
    assert not data["next", "terminated"].any()


@pytest.mark.parametrize("make", [CountingEnv, lambda length: GymEnv(CountingGymEnv(length))])
def test_reported_returns_are_those_of_whole_episodes(make):
    env = TransformedEnv(SerialEnv(2, [partial(make, 2), partial(make, 5)]), RewardSum())
    after = env.rollout(20, break_when_any_done=False)["next"]
    assert after["episode_reward"][after["done"]].tolist() == [2] * 10 + [5] * 4


def test_every_reward_is_summed_beside_itself():
    rewards = Composite(cost=Unbounded(1), team=Composite(gain=Unbounded((2, 1)), shape=(2,)))
    last = TransformedEnv(CountingEnv(3, reward_spec=rewards), RewardSum()).rollout(9)[-1]["next"]
    assert (last["episode_cost"].tolist(), last["team"].batch_size) == ([3], (2,))
    assert last["team", "episode_gain"].tolist() == [[3], [3]]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [StepCounter(0)], "at least 1"),
        (lambda: [StepCounter(), StepCounter()], "already has"),
        (lambda: [RewardSum(["gain"])], '"gain" is not in the spec'),
        (lambda: [RewardSum(["reward"], ["a", "b"])], "one out key"),
    ],
)
def test_bad_arguments_are_explained(make, message):
    with pytest.raises((ValueError, KeyError), match=message):
        TransformedEnv(CountingEnv(), *make())


def test_a_member_that_has_ended_earns_no_more():
    rewards = Composite(team=Composite(reward=Unbounded((3, 1)), shape=(3,)))
    env = TransformedEnv(CountingEnv(4, reward_spec=rewards, done_groups=["team"]), RewardSum())
    sums = env.rollout(8, break_when_any_done=False)["next", "team", "episode_reward"]
    assert sums[3::4].flatten().tolist() == [4, 3, 2] * 2
