import warnings

import pytest
import torch
from torch.testing import assert_close

from rlkit.data import load_dataset, save_dataset
from rlkit.envs import RingEnv, check_env_specs, make_env


def test_it_is_a_native_task():
    with warnings.catch_warnings(action="error"):
        check_env_specs(make_env("Ring-v0", 3, max_episode_steps=7), steps=10)
    data = RingEnv(batch_size=(2, 3), device="meta").rollout(2, break_when_any_done=False)
    assert all(value.is_meta for value in data.values(True, True))


def test_only_an_end_within_the_ring_pays():
    env = RingEnv(batch_size=4)
    env.set_seed(0)
    start = env.reset()["observation"]
    assert_close(start.norm(dim=-1), torch.full((4,), 0.25))
    goals = torch.tensor([[0.69], [0.71], [1.01], [0.99]]) * torch.tensor([0.6, -0.8])
    velocity = (goals - start[:, :2]) / 5
    env.set_seed(0)
    data = env.rollout(60, lambda td: td.set("action", velocity))
    assert_close(data["next", "observation"][:, -1], torch.cat([goals, torch.ones(4, 1)], -1))
    assert data["next", "reward"].sum(1).flatten().tolist() == [0, 1, 0, 1]
    assert data["next", "terminated"].sum(0).flatten().tolist() == [0] * 49 + [4]


def test_each_demonstration_meets_its_own_constraint_and_few_meet_both(tmp_path):
    save_dataset(RingEnv.demonstrations(1000, seed=3), tmp_path / "ring")
    data = load_dataset(tmp_path / "ring")
    assert torch.equal(data["action"], RingEnv.demonstrations(1000, seed=3)["action"])
    last = data[data["next", "done"].squeeze(-1)]
    radius, told = last["next", "observation"][:, :2].norm(dim=-1), last["constraint"]
    assert (told.sum(0).tolist(), told.sum(1).unique().tolist()) == ([500, 500], [1])
    assert radius[told[:, 0]].max() <= 1
    assert radius[told[:, 1]].min() >= 0.7
    assert last["next", "reward"].mean() == pytest.approx(0.3, abs=0.05)


def test_the_start_says_nothing_of_where_a_demonstration_ends():
    episodes = RingEnv.demonstrations(1000, seed=3).reshape(1000, 50)
    start, end = episodes["observation"][:, 0, :2], episodes["next", "observation"][:, -1, :2]
    assert torch.corrcoef(torch.cat([start, end], 1).T)[:2, 2:].abs().max() < 0.1
