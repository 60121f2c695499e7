import pytest
import torch

from rlkit.data import LazyTensorStorage, ReplayBuffer, SliceSampler


def test_a_slice_follows_the_steps_before_it_in_its_episode(steps):
    sampler = SliceSampler(slice_len=2, pad=True, burn_in=2)
    buffer = ReplayBuffer(LazyTensorStorage(6), sampler, 400, seed=0)
    buffer.extend(steps(range(8), terminated=[5]))  # The steps 0 and 1 are overwritten.
    sample = buffer.sample()
    assert sample.shape == (200, 4)
    rows = zip(sample["id"].tolist(), sample["mask"].int().tolist(), strict=True)
    whole, short = (0, 0, 1, 1), (0, 0, 1, 0)
    assert {(tuple(ids), tuple(mask)) for ids, mask in rows} == {
        ((2, 2, 2, 3), whole), ((2, 2, 3, 4), whole), ((2, 3, 4, 5), whole), ((3, 4, 5, 5), short),
        ((6, 6, 6, 7), whole), ((6, 6, 7, 7), short),
    }  # fmt: skip


def test_steps_that_only_burn_in_keep_their_priority(steps):
    sampler = SliceSampler(slice_len=1, burn_in=3, alpha=1.0, eps=0)
    buffer = ReplayBuffer(LazyTensorStorage(9), sampler, 1, seed=0)
    buffer.update_priority(buffer.extend(steps(range(4))), torch.tensor([1e-9] * 3 + [1]))
    sample = buffer.sample()
    buffer.update_priority(sample["index"], 5.0 * sample["mask"])
    assert sampler.state_dict()["masses"].float().equal(torch.tensor([1e-9] * 3 + [5]))


def test_the_buffers_sums_are_refused_since_they_skip_steps():
    with pytest.raises(ValueError, match="give n_step to RecurrentLoss"):
        ReplayBuffer(LazyTensorStorage(9), SliceSampler(slice_len=2, burn_in=1), n_step=2, gamma=1)
