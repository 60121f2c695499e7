"""Samples that are half prior data."""

import pytest
import torch
from tensordict import TensorDict

from rlkit.data import LazyTensorStorage, MixedReplayBuffer, PrioritizedSampler, SliceSampler


def steps(start, count):
    """One running episode, whose observations count from `start` and whose rewards are 1."""
    seen = torch.arange(start, start + count, dtype=torch.float32)[:, None]
    no = torch.zeros(count, 1, dtype=torch.bool)
    after = {"observation": seen + 1, "reward": torch.ones(count, 1), "done": no, "terminated": no}
    return TensorDict(observation=seen, next=after, batch_size=[count])


def filled(sampler=None, rows=20, **options):
    options = {"prior": steps(-1000, 500), **options}
    buffer = MixedReplayBuffer(LazyTensorStorage(8), sampler, 4, **options)
    buffer.extend(steps(0, rows))
    return buffer


@pytest.mark.parametrize("rows", [1, 20])
def test_every_batch_is_half_and_half_however_it_is_drawn(rows):
    """Also when the buffer is nearly empty or has wrapped, and within a stack of many batches."""
    buffer = filled(rows=rows)
    stacked = [batch for stack in buffer.sample_stacks(20) for batch in stack.unstacked()]
    batches = [buffer.sample(), next(iter(buffer)), *stacked]
    assert (len(batches), len(buffer)) == (22, min(rows, 8))
    for batch in batches:
        assert batch.shape == (8,)
        assert (batch["observation"][:, 0] < 0).tolist() == [False] * 4 + [True] * 4
        assert batch["next", "observation"].equal(batch["observation"] + 1)
        assert batch["index"][4:].tolist() == [-1] * 4
    assert torch.cat(batches)["observation"].unique().lt(0).sum() > 70


def test_prior_rows_are_single_steps_beside_longer_ones():
    after = filled(n_step=2, gamma=0.5).sample(50)["next"]
    assert (after["reward"][:50].max(), after["discount"][:50].min()) == (1.5, 0.25)
    assert (after["reward"][50:].unique(), after["discount"][50:].unique()) == (1, 0.5)


def test_priorities_reach_only_its_own_rows_and_both_halves_weigh_the_same():
    buffer = filled(PrioritizedSampler(alpha=1.0))
    buffer.update_priority(torch.arange(8), torch.ones(8))
    buffer.update_priority(torch.tensor([3, -1]), torch.tensor([9.0, 1e9]))
    batch, info = buffer.sample(2000, return_info=True)
    assert (info["index"][:2000] == 3).float().mean() == pytest.approx(9 / 16, abs=0.04)
    assert info["index"].equal(batch["index"])
    own, prior = batch["priority_weight"].chunk(2)
    assert own.min() < prior.min() == prior.max() == own.mean()


def test_a_transform_reaches_both_halves():
    def doubled(batch):
        return batch.set(("next", "reward"), 2 * batch["next", "reward"])

    assert filled(transform=doubled).sample()["next", "reward"].flatten().tolist() == [2] * 8


def test_a_state_goes_on_with_the_same_prior_data_only():
    saved, restored = filled(fingerprint="a"), filled(rows=3, fingerprint="a")
    restored.load_state_dict(saved.state_dict())
    samples = []
    for buffer in saved, restored:
        torch.manual_seed(1)
        samples.append(buffer.sample()["observation"])
    assert samples[0].equal(samples[1])
    with pytest.raises(ValueError, match="prior data with the fingerprint: b"):
        filled(fingerprint="b").load_state_dict(saved.state_dict())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prior": steps(0, 5).exclude(("next", "done"))}, '"done".* no such entry'),
        ({"prior": steps(0, 5).set("observation", torch.zeros(5, 2))}, r"\(1,\).* shape \(2,\)"),
        ({"prior": steps(0, 6).reshape(2, 3)}, "flat batch"),
        ({"sampler": SliceSampler(slice_len=2)}, "sampler of single steps"),
    ],
)
def test_prior_data_that_does_not_fit_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        filled(**options).sample()
