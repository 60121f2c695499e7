"""A setting that is assigned takes effect, or is refused."""

import inspect

import pytest
import torch

from rlkit import data
from rlkit.data import LazyTensorStorage, ReplayBuffer, SamplerWithoutReplacement, SliceSampler

ADJUSTABLE = {"batch_size", "transform", "n_step", "gamma", "beta", "drop_last"}
BUILT = [
    lambda: ReplayBuffer(LazyTensorStorage(4)),
    lambda: LazyTensorStorage(4),
    lambda: data.LazyMemmapStorage(4),
    lambda: data.ListStorage(4),
    lambda: SliceSampler(slice_len=2),
    data.PrioritizedSampler,
    SamplerWithoutReplacement,
]


@pytest.mark.parametrize("build", BUILT)
def test_every_other_argument_refuses_a_new_value(build):
    part = build()
    adjustable = ADJUSTABLE | {"device"} if isinstance(part, ReplayBuffer) else ADJUSTABLE
    for name in inspect.signature(type(part)).parameters.keys() - adjustable:
        with pytest.raises(AttributeError, match=f"{name} of a {type(part).__name__} cannot"):
            setattr(part, name, getattr(part, name))


@pytest.mark.parametrize("prefetch", [0, 2])
def test_adjustable_settings_count_from_the_next_sample(steps, prefetch):
    sampler = SamplerWithoutReplacement(shuffle=False)
    buffer = ReplayBuffer(LazyTensorStorage(20), sampler, 2, prefetch=prefetch)
    buffer.gamma, buffer.n_step = 0.9, 3
    buffer.extend(steps(range(20)))
    assert buffer.sample()["next", "reward"][0] == pytest.approx(0.9 + 0.81 * 2)
    buffer.n_step, buffer.gamma, buffer.batch_size = 2, 0.5, 3
    after = buffer.sample()["next"]
    assert (after["reward"][:, 0].tolist(), after["discount"][0]) == ([3.5, 5, 6.5], 0.25)
    buffer.n_step, buffer.gamma, buffer.transform = 1, None, lambda rows: rows["next"]
    assert set(buffer.sample().keys()) == set(steps(0)["next"].keys())
    buffer.device = "meta"
    assert buffer.sample()["reward"].device == torch.device("meta")


def test_a_bad_value_is_refused_and_changes_nothing(steps):
    plain = ReplayBuffer(LazyTensorStorage(4), batch_size=2)
    sliced = ReplayBuffer(LazyTensorStorage(4), SliceSampler(slice_len=2), 2)
    plain.extend(steps(range(4)))
    sliced.extend(steps(range(4)).exclude(("next", "reward")))
    for buffer, name, value, message in [
        (plain, "gamma", 0.9, "not kept track of episodes"),
        (plain, "n_step", 3, "needs gamma"),
        (plain, "transform", 3, "callable"),
        (sliced, "gamma", 2, "gamma must be"),
        (sliced, "gamma", 0.9, "n_step needs"),
        (sliced, "batch_size", 3, "multiple of slice_len"),
    ]:
        before = getattr(buffer, name)
        with pytest.raises((ValueError, TypeError, KeyError), match=message):
            setattr(buffer, name, value)
        assert (getattr(buffer, name), buffer.sample().numel()) == (before, 2)
