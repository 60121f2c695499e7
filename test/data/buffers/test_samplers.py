import math

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from rlkit.data import (
    LazyTensorStorage,
    ListStorage,
    PrioritizedSampler,
    ReplayBuffer,
    SamplerWithoutReplacement,
    SliceSampler,
)
from rlkit.data.buffers.sum_tree import SumTree


def filled(sampler, data, capacity=100, **options):
    buffer = ReplayBuffer(LazyTensorStorage(capacity), sampler, seed=0, **options)
    buffer.extend(data)
    return buffer


def shares(ids, count):
    return (torch.bincount(ids, minlength=count) / len(ids)).tolist()


def starts(buffer):
    return buffer.sample(600 * buffer.sampler.slice_len)["id"][:, 0].unique().tolist()


def test_uniform_sampling_is_uniform(steps):
    ids = filled(None, steps(range(5))).sample(20_000)["id"]
    assert shares(ids, 5) == pytest.approx([0.2] * 5, abs=0.015)


@pytest.mark.parametrize(("drop_last", "sizes"), [(False, [4, 4, 2]), (True, [4, 4])])
def test_iterating_gives_one_epoch(steps, drop_last, sizes):
    buffer = filled(SamplerWithoutReplacement(drop_last=drop_last), steps(range(10)), batch_size=4)
    epochs = [[batch["id"].tolist() for batch in buffer] for _ in range(2)]
    assert epochs[0] != epochs[1]
    for epoch in epochs:
        assert list(map(len, epoch)) == sizes
        assert len(set().union(*epoch)) == sum(sizes)


def test_every_order_of_an_epoch_is_equally_likely(steps):
    buffer = filled(SamplerWithoutReplacement(), steps(range(3)).select("id"))
    orders = torch.stack([buffer.sample(3)["id"] for _ in range(1200)])
    assert orders.unique(dim=0, return_counts=True)[1].tolist() == pytest.approx([200] * 6, abs=45)


def test_drop_last_needs_one_full_batch(steps):
    with pytest.raises(ValueError, match="3 rows give no batch of 4"):
        filled(SamplerWithoutReplacement(drop_last=True), steps(range(3))).sample(4)


def test_priorities_set_probabilities_and_weights(steps):
    buffer = filled(PrioritizedSampler(alpha=0.5, beta=1.0), steps(range(4)))
    buffer.update_priority(torch.arange(4), torch.tensor([1.0, 4, 9, 16], requires_grad=True))
    for beta in (1.0, 0.5):
        buffer.sampler.beta = beta
        sample = buffer.sample(20_000)
        assert shares(sample["id"], 4) == pytest.approx([0.1, 0.2, 0.3, 0.4], abs=0.015)
        torch.testing.assert_close(sample["priority_weight"], (sample["id"] + 1.0) ** -beta)


def test_duplicates_take_the_largest_and_new_rows_the_largest_ever(steps):
    buffer = filled(PrioritizedSampler(alpha=1.0, beta=1.0), steps(range(2)))
    buffer.update_priority([1], [8.0])
    buffer.update_priority([1, 0, 1, 1], [2.0, 1.0, 4.0, 3.0])
    buffer.add(steps(2))
    sample = buffer.sample(200)
    expected = torch.tensor([1, 1 / 4, 1 / 8])[sample["id"]]
    torch.testing.assert_close(sample["priority_weight"], expected)
    assert sample["id"].unique().tolist() == [0, 1, 2]


@pytest.mark.parametrize(("capacity", "size"), [(500, 100), (1, 1), (8, 8), (9, 9), (5000, 4097)])
def test_the_tree_agrees_with_a_cumulative_sum_and_never_leaves_the_filled_rows(capacity, size):
    rng, tree = np.random.default_rng(0), SumTree(capacity)
    tree.put(np.arange(size), 1e18)
    masses = rng.random(size)
    tree.reweigh(np.arange(size), masses)
    assert (tree.total, tree.lowest) == (pytest.approx(math.fsum(masses), rel=1e-14), masses.min())
    targets = rng.random(500) * tree.total
    assert tree.find(targets).tolist() == np.searchsorted(masses.cumsum(), targets).tolist()
    assert tree.find(np.array([tree.total, tree.total * 2])).tolist() == [size - 1] * 2


def test_rows_of_priority_zero_are_never_drawn(steps):
    buffer = filled(PrioritizedSampler(eps=0), steps(range(3)))
    buffer.update_priority([0, 2], 0)
    sample = buffer.sample(50)
    assert (sample["id"].tolist(), sample["priority_weight"].tolist()) == ([1] * 50, [1] * 50)
    buffer.update_priority(1, 0)
    with pytest.raises(ValueError, match="priority 0"):
        buffer.sample(1)


def test_a_refused_update_changes_nothing(sampler, steps, same):
    buffer = filled(sampler(), steps(range(3)))
    before = buffer.state_dict()
    for index, priority, error, message in [
        ([0, 1], [5, math.nan], ValueError, "index 1 is nan"),
        ([0, 1], [5, math.inf], ValueError, "index 1 is inf"),
        ([0, 2], [5, -1], ValueError, "index 2 is -1"),
        ([0, 3], [5, 5], IndexError, "Index 3"),
        ([0, -1], [5, 5], IndexError, "Index -1"),
        ([0.0, 1.0], [5, 5], TypeError, "integer"),
        ([0, 1], [[5], [5]], ValueError, r"\(2, 1\).*\(2,\)"),
    ]:
        with pytest.raises(error, match=message):
            buffer.update_priority(torch.tensor(index), torch.tensor(priority))
        same(buffer.state_dict(), before)


def test_a_priority_that_would_overflow_the_sum_is_refused(steps):
    with pytest.raises(ValueError, match="too large"):
        filled(PrioritizedSampler(alpha=1), steps(range(3))).update_priority([0, 1], 1e308)


@pytest.mark.parametrize("alpha", [None, 1.0])
def test_a_priority_cannot_make_an_invalid_start_drawable(alpha):
    episodes = torch.tensor([0, 0, 0, 1, 1, 2, 2, 2])
    data = TensorDict({"id": torch.arange(8), ("meta", "episode"): episodes}, [8])
    buffer = filled(SliceSampler(slice_len=3, traj_key=("meta", "episode"), alpha=alpha), data)
    buffer.update_priority([2], [1e9])
    assert starts(buffer) == [0, 5]


def test_every_window_is_equally_likely(steps):
    sample = filled(SliceSampler(slice_len=2), steps(range(3))).sample(20_000)
    assert sample.names == [None, "time"]
    assert shares(sample["id"][:, 0], 3) == pytest.approx([0.5, 0.5, 0], abs=0.015)
    uneven = filled(SliceSampler(slice_len=2), steps(range(6), terminated=[1])).sample(20_000)
    assert shares(uneven["id"][:, 0], 5) == pytest.approx([0.25, 0, 0.25, 0.25, 0.25], abs=0.015)


def test_a_slice_has_the_priority_of_its_first_row(steps):
    buffer = filled(SliceSampler(slice_len=2, alpha=1.0), steps(range(2)))
    buffer.update_priority(torch.tensor([[0, 1]]), torch.tensor([[1.0, 3.0]]))
    buffer.add(steps(2))
    assert shares(buffer.sample(20_000)["id"][:, 0], 2) == pytest.approx([0.25, 0.75], abs=0.015)


@pytest.mark.parametrize("sign", ["truncated", "is_init", "traj_ids"])
@pytest.mark.parametrize("chunk", [1, 2, 6])
def test_each_sign_of_an_end_cuts_slices_across_writes(steps, sign, chunk):
    ids = torch.tensor([[0, 1, 2, 3, 4, 5], [10, 11, 12, 13, 14, 15]])
    data = steps(ids, truncated=[1, 12] if sign == "truncated" else []).exclude(("next", "done"))
    if sign == "is_init":
        data["is_init"] = ((ids == 2) | (ids == 13))[..., None]
    if sign == "traj_ids":
        data["collector", "traj_ids"] = torch.tensor([[0, 0, 2, 2, 2, 2], [1, 1, 1, 3, 3, 3]])
    buffer = ReplayBuffer(LazyTensorStorage(13), SliceSampler(slice_len=3))
    for part in data.split(chunk, 1):
        buffer.extend(part)
    assert starts(buffer) == [2, 3, 10, 13]


def test_padding_repeats_the_last_step(steps):
    buffer = filled(SliceSampler(slice_len=3, pad=True), steps(range(3), terminated=[1]))
    sample = buffer.sample(300)
    found = torch.cat([sample["id"], sample["mask"]], 1).unique(dim=0).tolist()
    assert found == [[0, 1, 1, 1, 1, 0], [1, 1, 1, 1, 0, 0], [2, 2, 2, 1, 0, 0]]


def test_an_episode_too_short_is_an_error_until_it_grows(steps, same):
    buffer = filled(SliceSampler(slice_len=3), steps(range(4), terminated=[1]))
    before = buffer.state_dict()
    with pytest.raises(ValueError, match="4 rows has slice_len=3"):
        buffer.sample(3)
    same(buffer.state_dict(), before)
    buffer.add(steps(4))
    assert starts(buffer) == [2]


def test_slices_say_what_they_need(steps):
    with pytest.raises(KeyError, match=r'\("next", "done"\).*traj_key'):
        filled(SliceSampler(slice_len=2), steps(range(3)).select("id"))
    with pytest.raises(KeyError, match='needs "episode"'):
        filled(SliceSampler(slice_len=2, traj_key="episode"), steps(range(3)))
    with pytest.raises(ValueError, match=r"set_keys\(mask="):
        filled(SliceSampler(slice_len=2, pad=True), steps(range(3)).set("mask", torch.ones(3)))
    for options in ({"sampler": SliceSampler(slice_len=2)}, {"n_step": 2, "gamma": 0.9}):
        with pytest.raises(TypeError, match="needs TensorDicts"):
            ReplayBuffer(ListStorage(4), **options).add("text")
