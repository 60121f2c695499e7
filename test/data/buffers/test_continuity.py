"""Slices and n-step targets never run across envs, episodes or writers."""

import pytest
import torch

from rlkit.collectors import Collector
from rlkit.data import (
    LazyTensorStorage,
    ReplayBuffer,
    SamplerWithoutReplacement,
    SliceSampler,
    audit,
)
from rlkit.envs import make_env


def n_step_buffer(**options):
    sampler = SamplerWithoutReplacement(shuffle=False)
    return ReplayBuffer(LazyTensorStorage(400), sampler, n_step=3, gamma=0.5, **options)


def targets(batches, key="id", **options):
    """For each row, its summed reward and its discount."""
    buffer = n_step_buffer(**options)
    for batch in batches:
        buffer.extend(batch)
    rows = buffer.sample(400)
    values = torch.cat([rows["next", "reward"], rows["next", "discount"]], 1).tolist()
    return {str(row): value for row, value in zip(rows[key].tolist(), values, strict=True)}


@pytest.fixture(scope="module")
def streams():
    """The batches of two collectors, whose episodes have the same ids and end at the same times."""
    envs = [make_env("Pendulum-v1", 2, "gymnasium", seed=s, max_episode_steps=11) for s in (0, 5)]
    return [list(Collector(env, frames_per_batch=4, total_frames=60)) for env in envs]


@pytest.mark.parametrize("once", [(), "observation"])
@pytest.mark.parametrize("way", ["in turn", "two to one", "side by side"])
def test_collectors_that_share_a_buffer_get_the_targets_of_their_own(streams, way, once):
    one, other = streams
    batches = {
        "in turn": [batch for pair in zip(one, other, strict=True) for batch in pair],
        "two to one": [b for i in range(15) for b in (*one[2 * i : 2 * i + 2], other[i])],
        "side by side": [torch.cat(pair) for pair in zip(one, other, strict=True)],
    }
    apart = targets(one, "observation") | targets(other, "observation")
    assert targets(batches[way], "observation", store_once=once) == apart


def test_slices_span_the_turns_of_their_writer_also_after_a_restore(streams):
    buffer, restored = (
        ReplayBuffer(LazyTensorStorage(70), SliceSampler(slice_len=5)) for _ in "ab"
    )
    for turn, pair in enumerate(zip(*streams, strict=True)):
        if turn == 12:
            restored.load_state_dict(buffer.state_dict())
            buffer = restored
        for batch in pair:
            buffer.extend(batch)
    drawn = buffer.sample(5000)
    assert torch.equal(drawn["next", "observation"][:, :-1], drawn["observation"][:, 1:])
    # Steps 14 to 29 of four envs are held, with step 12 or 13 for six of their eight rows.
    assert len(drawn["index"][:, 0].unique()) == 4 * (4 + 4) + 6
    assert audit(buffer) == []


def test_batches_that_are_joined_in_time_are_cut_at_the_seam(streams):
    one, other = (torch.cat(stream[1:4], 1) for stream in streams)
    apart = targets([one], "observation") | targets([other], "observation")
    assert targets([torch.cat([one, other], 1)], "observation") == apart
    assert targets([torch.cat([one[0], other[0], one[1], other[1]])], "observation") == apart


def test_writers_in_one_discrete_state_are_not_swapped(steps):
    def step(writer, time):  # Both pass through the states 0, 1 and 2, and then part.
        row = steps([100 * writer + time])
        row["observation"][:] = time + 50 * writer * (time > 2)
        row["next", "observation"][:] = time + 1 + 50 * writer * (time >= 2)
        return row.set("is_init", torch.tensor([[time == 0]]))

    found = targets([step(writer, time) for time in range(6) for writer in (0, 1)])
    assert [found[row] for row in ("0", "1", "100")] == [[0, 0.5], [1, 0.5], [100, 0.5]]
    assert [found[row] for row in ("2", "102")] == [[4.5, 0.125], [179.5, 0.125]]


def test_a_start_cuts_even_if_all_else_goes_on(steps):
    data = steps(range(4)).set("is_init", torch.tensor([[True], [False], [True], [False]]))
    data["collector", "traj_ids"] = torch.zeros(4, dtype=torch.int64)
    for size in (1, 4):
        assert [targets(data.split(size))[row][0] for row in "0123"] == [0.5, 1, 3.5, 3]


def test_ids_that_are_not_stored_still_part_episodes(steps):
    data = steps(range(4)).set(("collector", "traj_ids"), torch.tensor([0, 0, 1, 1]))
    buffer = n_step_buffer()
    buffer.extend(data, ["id", ("next", "reward")])
    assert buffer.sample(4)["next", "reward"].flatten().tolist() == [0.5, 1, 3.5, 3]


@pytest.mark.parametrize("discrete", [False, True])
def test_shuffled_and_time_major_batches_are_refused(steps, discrete):
    data, buffer = steps(torch.arange(60).view(4, 15)), n_step_buffer()
    for key in ("observation", ("next", "observation")) if discrete else ():
        data[key] = data[key].long() % 6
    for mixed in (data.transpose(0, 1), data.reshape(-1)[torch.randperm(60)]):
        with pytest.raises(ValueError, match=r'not in the order of time.*"observation"'):
            buffer.extend(mixed)
    assert not len(buffer)


def test_observations_that_differ_on_purpose_can_be_left_out_of_the_comparison(steps):
    data = steps(range(80))
    expected = targets([data])
    data["noisy"], data["next", "noisy"] = torch.rand(2, 80)
    for size in (80, 1):
        with pytest.raises(ValueError, match=r'"noisy".*continuity_keys='):
            targets(data.split(size))
        for keys in ("observation", ()):
            assert targets(data.split(size), continuity_keys=keys) == expected
    with pytest.raises(KeyError, match='continuity_keys needs "typo"'):
        targets([data], continuity_keys="typo")


@pytest.mark.parametrize(("next_id", "reward"), [(7, 2), (8, 1)])
def test_a_state_of_the_first_release_goes_on_with_its_episodes(steps, next_id, reward):
    data = steps([0, 1, 2]).set(("collector", "traj_ids"), torch.tensor([7, 7, next_id]))
    saved, between, buffer = (n_step_buffer() for _ in "abc")
    saved.extend(data[:2])
    state = saved.state_dict()
    state["contents"]["ring"] = {"written": 2, "lanes": 1, "ahead": torch.tensor([1, 0]).int()}
    state["contents"]["ring"] |= {"running": torch.tensor([True]), "ids": torch.tensor([[7]])}
    between.load_state_dict(state)
    buffer.load_state_dict(between.state_dict())
    buffer.extend(data[2:])
    assert buffer.sample(3)["next", "reward"][1] == reward


def test_a_name_that_means_another_thing_under_next_cuts_nothing(steps):
    data = steps(range(6))
    expected = targets([data])
    data["info"], data["next", "info"] = torch.zeros(6, 2), torch.zeros(6, 3)
    data["next", "info"] += 1
    assert targets(data.split(2)) == expected
