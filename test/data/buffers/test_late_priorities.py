"""A priority never lands on a row that has replaced its own."""

import pytest
import torch

from rlkit.data import LazyTensorStorage, PrioritizedSampler, ReplayBuffer


def filled(steps, **options):
    sampler = PrioritizedSampler(alpha=1, beta=1, eps=0)
    buffer = ReplayBuffer(LazyTensorStorage(4), sampler, 64, seed=0, **options)
    buffer.extend(steps(range(4)))
    return buffer


def priorities(buffer):
    return buffer.sampler.state_dict()["masses"].tolist()


@pytest.mark.parametrize(
    "form",
    [
        lambda index: index,
        lambda index: index.clone().view(8, 8),
        lambda index: index.tolist(),
        lambda index: index[::2],
        lambda index: torch.cat([index, index]),
    ],
)
def test_a_late_priority_is_dropped_in_any_form_of_the_index(steps, form):
    buffer = filled(steps)
    index = buffer.sample()["index"]
    buffer.add(steps(4))
    buffer.update_priority(form(index), 0.5)
    assert priorities(buffer) == [1, 0.5, 0.5, 0.5]
    buffer.update_priority([0], 0.25)
    assert priorities(buffer) == [0.25, 0.5, 0.5, 0.5]


def test_samples_and_writes_may_be_answered_in_any_order(steps):
    buffer = filled(steps)
    early = buffer.sample()["index"]
    slots = buffer.extend(steps([4, 5]))
    buffer.update_priority(slots, 0.75)
    assert priorities(buffer) == [0.75, 0.75, 1, 1]
    buffer.update_priority(buffer.sample()["index"], 0.5)
    buffer.update_priority(early, 0.25)
    assert priorities(buffer) == [0.5, 0.5, 0.25, 0.25]


@pytest.mark.parametrize("restore", [False, True])
def test_a_prefetched_sample_is_as_old_as_its_draw(steps, restore):
    buffer = filled(steps, prefetch=1)
    buffer.update_priority(buffer.sample()["index"], 1.0)
    buffer.add(steps(4))
    if restore:
        state, buffer = buffer.state_dict(), filled(steps, prefetch=1)
        buffer.load_state_dict(state)
    buffer.update_priority(buffer.sample()["index"], 0.5)
    assert priorities(buffer) == [1, 0.5, 0.5, 0.5]
    buffer.update_priority(buffer.sample()["index"], 0.25)
    assert priorities(buffer) == [0.25] * 4


def test_rows_of_a_batch_beyond_the_capacity_give_no_priority_to_its_later_rows(steps):
    buffer, data = filled(steps), steps([[4, 6, 8], [5, 7, 9]])
    buffer.update_priority(buffer.extend(data), 10.0 - data["id"])
    assert priorities(buffer) == (10 - buffer[:]["id"]).tolist() == [2, 1, 4, 3]
