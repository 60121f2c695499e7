import numpy as np
import pytest
import torch
from tensordict import TensorDict

from rlkit.data import HindsightSampler, LazyTensorStorage, ReplayBuffer
from rlkit.training import load, save

FAR = 10_000.0


def sparse(achieved, desired, info):
    return (np.abs(achieved - desired).sum(-1) < 0.5) - 1.0


def walk(ids, terminated=(), truncated=(), goal=FAR):
    """The step `id` goes from the place `id` to `id + 1`."""
    ids = torch.as_tensor(ids)
    ended, cut = (torch.isin(ids, torch.tensor(at))[..., None] for at in (terminated, truncated))
    place = ids[..., None].float()
    now = {"achieved_goal": place, "desired_goal": torch.full_like(place, goal)}
    after = {**now, "achieved_goal": place + 1, "reward": -(place + 1 != goal).float()}
    after |= {"terminated": ended, "truncated": cut, "done": ended | cut}
    return TensorDict({**now, "id": ids, "next": after}, ids.shape)


def filled(*writes, capacity=100, storage=LazyTensorStorage, functions=(sparse,), **options):
    sampler = HindsightSampler(*functions, **{"share": 1} | options)
    buffer = ReplayBuffer(storage(capacity), sampler, 64, seed=0)
    for rows in writes:
        buffer.extend(rows)
    return buffer


def outcomes(buffer, *names):
    """Each step's id with each goal that it gets, and what then stands under these names."""
    sample = buffer.sample(2000)
    assert sample["desired_goal"].equal(sample["next", "desired_goal"])
    columns = [sample["id"], sample["desired_goal"], *(sample["next", name] for name in names)]
    return set(zip(*(column.flatten().tolist() for column in columns), strict=True))


def test_a_goal_is_what_the_step_or_a_later_one_achieved_and_the_reward_follows(storage):
    buffer = filled(rows := walk(range(5), truncated=[2]), storage=storage)
    first = {(0, 1, 0), (0, 2, -1), (0, 3, -1), (1, 2, 0), (1, 3, -1), (2, 3, 0)}
    assert outcomes(buffer, "reward") == first | {(3, 4, 0), (3, 5, -1), (4, 5, 0)}
    assert (buffer[:] == rows).all()


def test_a_share_is_relabelled_and_every_later_step_is_as_likely():
    sample = filled(walk(range(4)), share=0.8).sample(80_000)
    goals = sample["desired_goal"][sample["id"] == 0]
    values, counts = goals.unique(return_counts=True)
    assert values.tolist() == [1, 2, 3, 4, FAR]
    assert (counts / len(goals)).tolist() == pytest.approx([0.2] * 5, abs=0.015)
    expected = torch.where(sample["goal_index"] < 0, FAR, sample["goal_index"] + 1)
    assert sample["desired_goal"][:, 0].equal(expected)


@pytest.mark.parametrize("seed", range(4))
def test_goals_stay_in_their_episode_whatever_the_writes(seed):
    """Two writers of two envs take turns at random, in a ring that wraps."""
    rng, buffer, written = np.random.default_rng(seed), filled(capacity=23), []
    ends, clocks = set(np.flatnonzero(rng.random(4000) < 0.15).tolist()), [0, 2000]
    for _ in range(25):
        writer, count = rng.integers(2), rng.choice([1, 1, 2, 5, 13])
        ids = clocks[writer] + np.arange(count) + np.array([[0], [1000]])
        clocks[writer] += count
        buffer.extend(walk(ids, truncated=sorted(ends)))
        written += ids.T.flatten().tolist()
        expected = set()
        for step in written[-23:]:
            expected.add((step, (last := step) + 1))
            while last not in ends and last + 1 in written:
                expected.add((step, (last := last + 1) + 1))
        assert outcomes(buffer) | outcomes(buffer) == expected


def at_goal(achieved, desired, info):
    return bool(np.linalg.norm(achieved - desired) < 0.5)  # As PointMaze's, it takes one step.


@pytest.mark.parametrize("functions", [(sparse, at_goal), (sparse,)], ids=["told", "seen"])
def test_where_success_ends_an_episode_a_new_goal_does_and_a_fall_stays_one(functions):
    success, fall = walk([0, 1], [1], goal=2), walk([10, 11], [11])
    buffer = filled(success, fall, walk([20, 21], truncated=[21]), functions=functions)
    found = {row[:2]: row[2:] for row in outcomes(buffer, "terminated", "done", "truncated")}
    reached = (0, 1), (1, 2), (10, 11), (11, 12), (20, 21)
    expected = dict.fromkeys(reached, (True, True, False)) | {(21, 22): (True, True, True)}
    assert found == expected | dict.fromkeys([(0, 2), (10, 12), (20, 22)], (False,) * 3)


def test_an_end_follows_the_new_goal_only_if_the_old_one_caused_it():
    def too_far(achieved, desired, info):
        return np.abs(achieved - desired).sum(-1) > 50

    lost, fell = walk([0], [0]), walk([10], [10], goal=20)
    buffer = filled(lost, fell, functions=(sparse, too_far))
    assert outcomes(buffer, "terminated", "done") == {(0, 1, False, False), (10, 11, True, True)}


def test_where_success_goes_on_no_goal_ends_an_episode():
    buffer = filled(walk([0, 1, 2], [2], goal=1))
    assert {row[0] for row in outcomes(buffer, "terminated") if row[2]} == {2}


def test_a_function_of_one_step_is_not_given_many():
    def by_if(achieved, desired, info):
        return 0.0 if achieved[0] == desired[0] else -1.0

    def by_norm(achieved, desired, info):
        return at_goal(achieved, desired, info) - 1.0

    def along_the_first(achieved, desired, info):
        return (np.abs(achieved - desired).cumsum(0)[..., -1] < 0.5) - 1.0

    expected = outcomes(filled(walk(range(3))), "reward")
    for function in by_if, by_norm, along_the_first:
        assert outcomes(filled(walk(range(3)), functions=[function]), "reward") == expected


def test_it_draws_what_stable_baselines_does():
    peer = pytest.importorskip("stable_baselines3")
    from stable_baselines3.common.envs import BitFlippingEnv
    from stable_baselines3.common.vec_env import DummyVecEnv

    env = BitFlippingEnv(n_bits=5)
    spaces = env.observation_space, env.action_space
    theirs = peer.HerReplayBuffer(20, *spaces, DummyVecEnv([lambda: env]), device="cpu")
    ours, (now, _) = filled(functions=[env.compute_reward], share=0.8), env.reset(seed=0)
    for action in 4, 1, 4, 2, 2:
        after, reward, ended, cut, _ = env.step(action)
        theirs.add(now, after, np.array([action]), np.array([reward]), np.array([cut]), [{}])
        assert not ended
        flags = {"reward": [reward], "terminated": [ended], "truncated": [cut]}
        ours.add(TensorDict({**now, "next": {**after, **flags}}))
        now = after

    def shares(now, after, reward):
        keys = "achieved_goal", "desired_goal"
        rows = torch.cat([*(each[key] for each in (now, after) for key in keys), reward], 1)
        kinds, counts = rows.float().unique(dim=0, return_counts=True)
        return kinds, counts / len(rows)

    np.random.seed(0)
    mine, other = ours.sample(40_000), theirs.sample(40_000)
    expected = shares(other.observations, other.next_observations, other.rewards)
    found = shares(mine, mine["next"], mine["next", "reward"])
    torch.testing.assert_close(found, expected, atol=0.01, rtol=0)


def test_stacks_hold_the_samples_that_would_come_in_turn():
    one, other = (filled(walk(range(9), [4], goal=5), share=0.5) for _ in range(2))
    (stack,) = one.sample_stacks(3)
    assert [(sample == other.sample()).all() for sample in stack.unstacked()] == [True] * 3


@pytest.mark.parametrize("alpha", [None, 0.6])
def test_a_loaded_buffer_goes_on_with_the_same_samples(alpha, tmp_path):
    writes = walk([0, 1], [1], goal=2), walk(range(10, 24), truncated=[15])
    whole, loaded = filled(*writes, capacity=11, alpha=alpha), filled(capacity=11, alpha=alpha)
    whole.update_priority(3, 50.0)
    save(tmp_path / "saved", buffer=whole)
    load(tmp_path / "saved", buffer=loaded)
    for buffer in whole, loaded:
        buffer.extend(walk([24, 25]))
    sample = whole.sample(500)
    assert (sample == loaded.sample(500)).all()
    assert sample["next", "terminated"].any()
    assert ((sample["index"] == 3).float().mean() > 0.2) == bool(alpha)


def test_rounding_at_the_edge_and_a_goal_that_has_moved_on_are_no_other_task():
    edge, moved = walk([0], goal=1.5), walk([5], goal=6)
    edge["next", "reward"] += 1
    moved["next", "desired_goal"] = moved["desired_goal"] + 9
    assert len(filled(edge, moved)) == 2


def test_what_cannot_be_relabelled_is_refused():
    buffer, scaled = filled(walk([0])), walk([1])
    scaled["next", "reward"] *= 2
    with pytest.raises(ValueError, match="reward -2, but compute_reward gives -1"):
        buffer.extend(scaled)
    assert len(buffer) == 1
    with pytest.raises(KeyError, match=r"Hindsight replay needs .*achieved_goal"):
        filled(walk([0]).exclude(("next", "achieved_goal")))
    with pytest.raises(ValueError, match=r"compute_reward reads info\['effort'\]"):
        filled(walk([0]), functions=[lambda achieved, desired, info: info["effort"]])
    with pytest.raises(ValueError, match="takes n_step=1"):
        ReplayBuffer(LazyTensorStorage(9), HindsightSampler(sparse), n_step=3, gamma=0.9)
