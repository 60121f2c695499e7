import math

import pytest
import torch
from tensordict import TensorDict

from rlkit.data import LazyTensorStorage, ReplayBuffer, SamplerWithoutReplacement


def in_order(data, storage=LazyTensorStorage, **keys):
    buffer = ReplayBuffer(storage(9), SamplerWithoutReplacement(shuffle=False), n_step=3, gamma=0.5)
    buffer.set_keys(**keys).extend(data)
    return buffer.sample(9)


@pytest.mark.parametrize(
    ("rewards", "ends", "target"),
    [
        ([1, 2, 4], {}, 5),
        ([1, 2, 4], {"truncated": [2]}, 6),
        ([1, 2], {}, 6),
        ([1, 2, 4], {"terminated": [2]}, 2),
    ],
)
def test_three_step_targets(storage, steps, rewards, ends, target):
    data = steps(range(1, len(rewards) + 1), **ends)
    data["next", "reward"] = torch.tensor(rewards).float()[:, None]
    after = in_order(data, storage)[0]["next"]
    assert after["reward"] + after["discount"] * ~after["terminated"] * 16 == target


def test_renamed_and_nested_keys(steps):
    data = steps([1, 2, 4], terminated=[2])
    team = {"gain": data["next", "reward"].long(), "over": data["next", "done"]}
    data = TensorDict({"next": {"team": team}}, [3])
    with pytest.raises(KeyError, match=r'n_step needs \("next", "reward"\)'):
        in_order(data)
    sample = in_order(data, reward=("team", "gain"), done=("next", "team", "over"), discount="g")
    assert sample["next", "team", "gain"].flatten().tolist() == [2.0, 2.0, 4.0]
    assert sample["next", "g"].flatten().tolist() == [0.25, 0.5, 0.5]


def test_a_window_closes_when_a_member_of_a_group_ends(storage, steps):
    data = steps(range(5)).exclude(("next", "reward"))
    time = torch.arange(5)[:, None, None]
    last = torch.tensor([[1], [9]])  # The first agent is truncated at step 1.
    data["agents"] = TensorDict(active=time <= last, batch_size=[5, 2])
    data["next", "agents"] = TensorDict(
        reward=(time <= last) * torch.tensor([[1.0], [8.0]]), done=time >= last, batch_size=[5, 2]
    )
    sample = in_order(data, storage)
    assert sample["next", "agents"].shape == (5, 2)
    rewards = sample["next", "agents", "reward"][..., 0].tolist()
    assert rewards == [[1.5, 12], [1, 8], [0, 14], [0, 12], [0, 8]]
    assert sample["next", "observation"].flatten().tolist() == [2, 2, 5, 5, 5]
    assert sample["next", "discount"].flatten().tolist() == [0.25, 0.5, 0.125, 0.25, 0.5]


def test_a_bad_reward_stays_in_its_episode(steps):
    data = steps([1, 2, 3], terminated=[1, 2])
    data["next", "reward"][1] = math.inf
    assert in_order(data)["next", "reward"].flatten().tolist() == [1, math.inf, 3]


def test_a_stored_discount_is_not_overwritten(steps):
    with pytest.raises(ValueError, match=r"set_keys\(discount="):
        in_order(steps([1]).set(("next", "discount"), torch.ones(1, 1)))


def test_keys_are_fixed_by_the_first_write(steps):
    buffer = ReplayBuffer(LazyTensorStorage(4))
    with pytest.raises(ValueError, match="Did you mean reward"):
        buffer.set_keys(rewards="r")
    buffer.add(steps(0))
    with pytest.raises(ValueError, match="before writing"):
        buffer.set_keys(reward="r")
