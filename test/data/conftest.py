import functools

import pytest
import torch
from tensordict import TensorDict

from rlkit import data

STORAGES = {
    "list": data.ListStorage,
    "tensor": data.LazyTensorStorage,
    "memmap": data.LazyMemmapStorage,
}
SAMPLERS = {
    "random": data.RandomSampler,
    "epochs": data.SamplerWithoutReplacement,
    "prioritized": data.PrioritizedSampler,
    "slices": functools.partial(data.SliceSampler, slice_len=2),
    "padded": functools.partial(data.SliceSampler, slice_len=2, pad=True),
    "prioritized_slices": functools.partial(data.SliceSampler, slice_len=2, alpha=0.6),
}


@pytest.fixture(params=STORAGES)
def storage(request):
    return STORAGES[request.param]


@pytest.fixture(params=["tensor", "memmap"])
def tensor_storage(request):
    return STORAGES[request.param]


@pytest.fixture(params=SAMPLERS)
def sampler(request):
    return SAMPLERS[request.param]


@pytest.fixture(params=zip([*STORAGES] * 2, SAMPLERS, strict=True), ids="-".join)
def parts(request):
    """A storage and a sampler. Each sampler comes once, since they do not know of each other."""
    storage, sampler = request.param
    return STORAGES[storage], SAMPLERS[sampler]


@pytest.fixture
def steps():
    """Makes transitions whose `id`, observation and reward are the given numbers."""

    def make(ids, terminated=(), truncated=()):
        ids = torch.as_tensor(ids)
        ended, cut = (
            torch.isin(ids, torch.tensor(at))[..., None] for at in (terminated, truncated)
        )
        value = ids[..., None].float()
        after = {"terminated": ended, "truncated": cut, "done": ended | cut}
        after |= {"observation": value + 1, "reward": value.clone()}
        return TensorDict({"id": ids, "observation": value, "next": after}, ids.shape)

    return make


@pytest.fixture
def same():
    """Asserts that two TensorDicts, or two states, are equal bit for bit."""

    def check(a, b):
        if isinstance(a, TensorDict):
            assert a.shape == b.shape
        if isinstance(a, dict | TensorDict):
            assert set(a.keys()) == set(b.keys())
            for key, value in a.items():
                check(value, b[key])
        elif isinstance(a, list):
            for x, y in zip(a, b, strict=True):
                check(x, y)
        elif isinstance(a, torch.Tensor):
            assert (a.shape, a.dtype) == (b.shape, b.dtype)
            if a.numel():
                assert torch.equal(*(t.flatten().repeat(2).view(torch.uint8) for t in (a, b)))
        else:
            assert a == b

    return check
