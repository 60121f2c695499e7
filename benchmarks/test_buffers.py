"""Replay buffers beside TorchRL's and cpprb's. Each group is one comparison."""

import functools
import itertools
import os
import shutil
import tracemalloc

import numpy as np
import pytest
import torch
from tensordict import TensorDict

import rlkit.data
from benchmarks.harness.conditions import sized
from rlkit.data import LazyTensorStorage, PrioritizedSampler, ReplayBuffer, minibatches
from rlkit.training import save

BATCH = 256
TRANSITIONS, IMAGES = sized((1_000_000, 10_000), (1000, 300))
STORAGES = {"list": "ListStorage", "tensor": "LazyTensorStorage", "memmap": "LazyMemmapStorage"}
SAMPLERS = ["random", "epochs", "prioritized", "slices"]


def transitions(rows):
    """17 + 6 floats a step, in episodes of 1,000."""
    done = (torch.arange(rows) % 1000 == 999)[:, None]
    seen = torch.randn(rows, 17)
    after = {"observation": seen.roll(-1, 0), "reward": torch.randn(rows, 1), "done": done}
    after |= {"terminated": torch.zeros_like(done), "truncated": done.clone()}
    now = {"observation": seen, "action": torch.randn(rows, 6)}
    return TensorDict({**now, "next": after}, [rows])


@functools.cache
def dataset(shape, episodes=False):
    if shape == "transitions":
        return transitions(TRANSITIONS)
    pixels = torch.randint(256, (IMAGES, 3, 32, 32), dtype=torch.uint8)
    data = TensorDict({"state": torch.randn(IMAGES, 5), "camera": {"pixels": pixels}}, [IMAGES])
    if episodes:
        data["next", "done"] = (torch.arange(IMAGES) % 100 == 99)[:, None]
    return data


def empty(library, storage, sampler, rows, device="cpu", **options):
    """A tensor storage lies on the device, and the samples of any other are moved there."""
    if library == "rlkit":
        parts, make, slicing = rlkit.data, ReplayBuffer, {}
    else:
        parts = pytest.importorskip("torchrl.data")
        make = parts.TensorDictReplayBuffer
        slicing = {"cache_values": True}  # Or every sample searches all rows for episodes.
    samplers = {
        "random": parts.RandomSampler,
        "epochs": parts.SamplerWithoutReplacement,
        "prioritized": PrioritizedSampler,
        "slices": functools.partial(parts.SliceSampler, slice_len=BATCH // 8, **slicing),
    }
    place = {"device": device} if storage == "tensor" else {}
    if not place and torch.device(device).type != "cpu":
        moving = {"transform": lambda sample: sample.to(device)}
        options |= {"device": device} if library == "rlkit" else moving
    storage = getattr(parts, STORAGES[storage])(rows, **place)
    return make(storage=storage, sampler=samplers[sampler](), batch_size=BATCH, **options)


def filled(library, storage, sampler, data, **options):
    buffer = empty(library, storage, sampler, len(data), **options)
    buffer.extend(data)
    buffer.sample()  # Loads the compiled loops.
    return buffer


def pairs():
    """Every pair of rlkit's, and those that TorchRL has. A million Python objects take long."""
    for case in itertools.product(["images", "transitions"], STORAGES, SAMPLERS):
        shape, storage, sampler = case
        marks = [pytest.mark.slow] if (shape, storage) == ("transitions", "list") else []
        yield pytest.param((*case, "rlkit"), id="-".join((*case, "rlkit")), marks=marks)
        if sampler != "prioritized" and (storage, sampler) != ("list", "slices"):
            yield pytest.param((*case, "torchrl"), id="-".join((*case, "torchrl")), marks=marks)


@pytest.fixture(scope="module", params=pairs())
def pair(request, device):
    shape, storage, sampler, library = request.param
    data = dataset(shape, episodes=sampler == "slices" and shape == "images")
    name = f"{shape}, {storage}, {sampler}"
    parts = library, storage, sampler
    return name, data, parts, filled(*parts, data, device=device)


def test_sample(benchmark, pair):
    name, data, (_, _, sampler), buffer = pair
    benchmark.group = f"sample: {name}"
    sample = benchmark(buffer.sample)
    assert sample.numel() in (BATCH, len(data) % BATCH if sampler == "epochs" else BATCH)
    assert set(sample.keys(True, True)) >= set(data.keys(True, True))


def test_iterate(benchmark, pair):
    name, _, _, buffer = pair
    benchmark.group = f"iterate over 32 batches: {name}"
    epochs = itertools.chain.from_iterable(itertools.repeat(buffer))
    assert benchmark(lambda: sum(1 for _ in itertools.islice(epochs, 32))) == 32


def test_populate(benchmark, pair, device):
    name, data, parts, _ = pair
    benchmark.group = f"populate in 10 writes: {name}"
    chunks = data.chunk(10)

    def populate():
        buffer = empty(*parts, len(data), device)
        for chunk in chunks:
            buffer.extend(chunk)
        return len(buffer)

    assert benchmark.pedantic(populate, rounds=3) == len(data)


@pytest.mark.parametrize("shape", ["images", "transitions"])
def test_bare_take(benchmark, shape):
    """The floor: numpy gathers each leaf, and nothing is built."""
    benchmark.group = f"sample: {shape}, tensor, random"
    arrays = [leaf.numpy().copy() for leaf in dataset(shape).values(True, True)]
    rng = np.random.default_rng(0)

    def take():
        index = rng.integers(len(arrays[0]), size=BATCH)
        return [array.take(index, 0) for array in arrays]

    assert len(benchmark(take)[0]) == BATCH


@pytest.mark.benchmark(group="extend by one step")
@pytest.mark.parametrize("library", ["rlkit", "torchrl"])
def test_extend_by_one_step(benchmark, library):
    buffer = filled(library, "tensor", "random", dataset("transitions"))
    assert len(benchmark(buffer.extend, transitions(1))) == 1


@pytest.mark.benchmark(group="prioritized sample and update")
@pytest.mark.parametrize("library", ["rlkit", "cpprb"])
def test_prioritized_sample_and_update(benchmark, library):
    data = dataset("transitions")
    errors = itertools.cycle(torch.rand(64, BATCH))
    if library == "rlkit":
        buffer = filled("rlkit", "tensor", "prioritized", data)

        def step():
            sample = buffer.sample()
            buffer.update_priority(sample["index"], next(errors))
            return sample["priority_weight"]
    else:
        arrays = {key: leaf.numpy() for key, leaf in data.flatten_keys("_").items()}
        layout = {key: {"shape": a.shape[1:], "dtype": a.dtype} for key, a in arrays.items()}
        buffer = pytest.importorskip("cpprb").PrioritizedReplayBuffer(len(data), layout, alpha=0.6)
        buffer.add(**arrays)

        def step():
            sample = buffer.sample(BATCH, beta=0.4)
            buffer.update_priorities(sample["indexes"], next(errors).numpy())
            return sample["weights"]

    assert len(benchmark(step)) == BATCH


@pytest.mark.benchmark(group="sample with options: transitions")
@pytest.mark.parametrize("option", ["plain", "n_step", "store_once"])
def test_options(benchmark, option):
    options = {"n_step": {"n_step": 3, "gamma": 0.99}, "store_once": {"store_once": "observation"}}
    data = dataset("transitions")
    buffer = filled("rlkit", "tensor", "random", data, **options.get(option, {}))
    assert len(benchmark(buffer.sample)) == BATCH


def allocated(build):
    """What `build` returns, and the bytes that it keeps. A buffer allocates through numpy."""
    tracemalloc.start()
    try:
        return build(), tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("rows", [100_000, 1_000_000, 10_000_000])
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_growth(benchmark, sampler, rows):
    benchmark.group = f"one write and one sample as the buffer grows: {sampler}"
    chunk, step = dataset("transitions")[:100_000], transitions(1)
    filled("rlkit", "tensor", sampler, chunk)
    rows = sized(rows, 20_000)

    def build():
        buffer = empty("rlkit", "tensor", sampler, rows)
        for _ in range(rows // len(chunk)):
            buffer.extend(chunk)
        return buffer

    buffer, size = allocated(build)
    benchmark.extra_info["bytes per row"] = size / rows
    benchmark(lambda: (buffer.extend(step), buffer.sample()))
    assert 167 <= size / rows < 167 + 20  # The data itself takes 167.


@pytest.mark.benchmark(group="sample Atari stacks")
@pytest.mark.parametrize("once", [False, True])
def test_atari(benchmark, once):
    envpool, rows = pytest.importorskip("envpool"), sized(10_000, 1000)
    pool = envpool.make_gymnasium("Breakout-v5", num_envs=4, episodic_life=True, seed=7)
    rng, keys = np.random.default_rng(0), ["pixels"] if once else []

    def build(rows, steps):
        buffer = ReplayBuffer(LazyTensorStorage(rows), batch_size=BATCH, store_once=keys)
        now = pool.reset()[0]
        for _ in range(steps):
            action = rng.integers(4, size=4)
            after, reward, terminated, truncated, _ = pool.step(action)
            flags = {"terminated": terminated[:, None], "truncated": truncated[:, None]}
            step = {"pixels": after, "reward": reward[:, None], **flags}
            step = TensorDict({"pixels": now, "action": action, "next": step}, [4])
            buffer.extend(step.unsqueeze(-1))
            now = after.copy()
            if len(ended := np.flatnonzero(terminated | truncated)):
                now[ended] = pool.step(action[ended], ended)[0]
        return buffer

    build(8, 2)
    buffer, size = allocated(lambda: build(rows, rows * 3 // 10))
    benchmark.extra_info["bytes per row"] = size / rows
    benchmark(buffer.sample)
    assert 7056 < size / rows <= (7500 if once else 57_000)


@pytest.mark.benchmark(group="save 1M transitions")
@pytest.mark.parametrize("way", ["tensor", "memmap", "write and fsync", "write"])
def test_save(benchmark, tmp_path, way):
    data = dataset("transitions")
    buffer = filled("rlkit", way, "random", data) if way in STORAGES else None

    def run():
        if buffer is not None:
            save(tmp_path, buffer=buffer)
            return
        with open(tmp_path / "copy", "wb") as file:
            for leaf in data.values(True, True):
                file.write(leaf.numpy().data)
            if way == "write and fsync":
                os.fsync(file.fileno())

    def clear():
        shutil.rmtree(tmp_path)
        tmp_path.mkdir()

    benchmark.pedantic(run, setup=clear, rounds=5)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) >= 167 * TRANSITIONS
    shutil.rmtree(tmp_path)


@pytest.mark.benchmark(group="an epoch of 32 minibatches")
@pytest.mark.parametrize("way", ["minibatches", "indexing"])
def test_minibatches(benchmark, way):
    batch = transitions(2048)
    ways = {
        "minibatches": lambda: list(minibatches(batch, 64)),
        "indexing": lambda: [batch[rows] for rows in torch.randperm(2048).split(64)],
    }
    assert len(benchmark(ways[way])) == 32
