import errno
import gc
import os
import shutil
import subprocess
import sys
import threading
import weakref
from collections import namedtuple

import pytest
import torch
from tensordict import LazyStackedTensorDict, TensorDict

from rlkit.data import (
    LazyMemmapStorage,
    LazyTensorStorage,
    ListStorage,
    PrioritizedSampler,
    RandomSampler,
    ReplayBuffer,
    SamplerWithoutReplacement,
    SliceSampler,
)
from rlkit.data.buffers import memory


def test_every_dtype_and_shape_comes_back(storage, same):
    dtypes = [torch.bfloat16, torch.complex64, torch.uint16, torch.float8_e4m3fn, torch.bool]
    data = TensorDict({str(d): torch.rand(5, 2).mul(9).to(d) for d in dtypes}, [5])
    data.update({"empty": torch.zeros(5, 0), "grad": torch.ones(5, requires_grad=True) * 2})
    with torch.inference_mode():
        buffer = ReplayBuffer(storage(8))
        buffer.extend(data[:2])
    buffer.extend(data[2:])
    same(buffer[:], data.detach())
    assert not buffer.sample(2)["grad"].requires_grad


def test_indexing(storage, steps, same):
    buffer = ReplayBuffer(storage(8))
    buffer.extend(steps(range(5)))
    same(buffer[-1], steps(4))
    for index in (slice(1, None, 2), [3, -5], torch.tensor([[0, 1], [4, 4]])):
        same(buffer[index], steps(torch.arange(5)[index]))
    buffer[0]["id"].fill_(9)
    assert buffer[0]["id"] == 0
    for index in (5, -6, [0, 7]):
        with pytest.raises(IndexError, match="holds 5 rows"):
            buffer[index]
    with pytest.raises(TypeError, match="integer"):
        buffer[torch.tensor([True, False])]


def test_time_is_the_named_dimension_or_else_the_last(storage, steps):
    ids = torch.arange(12).view(2, 2, 3)
    for data in (steps(ids), steps(ids.permute(2, 0, 1)).refine_names("time", None, None)):
        buffer = ReplayBuffer(storage(12), SliceSampler(slice_len=3), 300)
        assert torch.equal(buffer[buffer.extend(data)]["id"], data["id"])
        assert buffer.sample()["id"].unique(dim=0).tolist() == ids.view(4, 3).tolist()


def test_time_first_is_not_mistaken_for_the_shape_of_the_last_write(steps):
    buffer = ReplayBuffer(LazyTensorStorage(19))
    for _ in range(3):
        buffer.extend(steps([[0, 1], [2, 3]]))
    by_time = steps([[0, 1], [2, 3]]).refine_names("time", None)
    assert buffer.extend(by_time).tolist() == [[12, 13], [14, 15]]
    assert buffer.extend(steps([[1], [2]]).refine_names("time", None)).tolist() == [[16], [17]]


def test_seeds(sampler, steps):
    def draw(seed):
        buffer = ReplayBuffer(LazyTensorStorage(50), sampler(), 20, seed=seed)
        buffer.extend(steps(range(50)))
        before = torch.get_rng_state()
        ids = buffer.sample()["id"].tolist()
        assert torch.equal(before, torch.get_rng_state())
        return ids

    assert draw(3) == draw(3) != draw(4)
    unseeded = draw(None)
    assert draw(None) != unseeded
    torch.manual_seed(0)
    assert draw(None) == unseeded


def test_a_transform_changes_samples_only(storage, steps):
    buffer = ReplayBuffer(storage(4), transform=lambda td: td.set("id", td["id"].mul_(2)))
    buffer.extend(steps([1, 1]))
    assert buffer.sample(3)["id"].tolist() == buffer.sample(3)["id"].tolist() == [2, 2, 2]
    assert buffer[:]["id"].tolist() == [1, 1]
    buffer.transform = lambda td: None
    with pytest.raises(TypeError, match="returned None"):
        buffer.sample(1)


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_samples_arrive_on_the_device(storage, steps, device):
    buffer = ReplayBuffer(storage(4), PrioritizedSampler(), device=device, n_step=2, gamma=0.9)
    buffer.extend(steps([1, 2]))
    sample = buffer.sample(3)
    assert {leaf.device.type for leaf in [sample, *sample.values(True, True)]} == {device}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_torch_path_of_other_devices_agrees_with_numpy(steps, same, monkeypatch, device):
    def run(device):
        options = {"seed": 0, "n_step": 2, "gamma": 0.5, "store_once": "observation"}
        first, second = (ReplayBuffer(LazyTensorStorage(9, device=device), **options) for _ in "ab")
        first.add(steps(40))
        first.extend(steps(range(3)))
        first.extend(steps(torch.arange(8).view(2, 4), truncated=[1, 2]))
        second.load_state_dict(first.state_dict())
        return second.sample(30).cpu()

    expected = run("cpu")
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    same(run(device), expected)


def test_a_list_holds_any_object():
    buffer = ReplayBuffer(ListStorage(3), PrioritizedSampler(alpha=1, eps=0))
    items = ["text", {"a": 1}, None]
    buffer.extend([0, *items[:2]])
    buffer.add(None)
    assert (buffer[:], buffer[1]) == ([None, "text", {"a": 1}], "text")
    buffer.update_priority([0, 1, 2], [0, 0, 1])
    sample, info = buffer.sample(2, return_info=True)
    assert (sample, info["index"].tolist()) == ([{"a": 1}] * 2, [2, 2])


def test_plain_tensors_are_stacked(storage):
    buffer = ReplayBuffer(storage(4), SamplerWithoutReplacement(shuffle=False))
    buffer.extend(torch.eye(2))
    buffer.add(torch.ones(2))
    assert buffer.sample(3).tolist() == [[1, 0], [0, 1], [1, 1]]


def test_a_list_keeps_ragged_rows_as_they_are(same):
    rows = [
        TensorDict(x=torch.ones(2), y=torch.tensor(1), sub={"z": torch.ones(1)}),
        TensorDict(x=torch.ones(3), y=torch.tensor(1.5)),
    ]
    buffer = ReplayBuffer(ListStorage(4), SamplerWithoutReplacement(shuffle=False))
    buffer.extend(LazyStackedTensorDict(*rows))
    sample = buffer.sample(2)
    assert sample["index"].tolist() == [0, 1]
    for found, row in zip(sample, rows, strict=True):
        same(found.exclude("index"), row)
    buffer.extend(TensorDict(x=torch.ones(2), batch_size=[2]).set_non_tensor("note", "hi"))
    assert buffer[3]["note"] == "hi"


def test_a_list_holds_whole_episodes(steps, same):
    buffer = ReplayBuffer(ListStorage(4), SamplerWithoutReplacement(shuffle=False))
    episodes = [steps([0, 1]), steps([2, 3]), steps([4, 5, 6]), steps([7])]
    buffer.extend(episodes)
    even, uneven = buffer.sample(2), buffer.sample(2)
    same(even, steps([[0, 1], [2, 3]]).set("index", torch.tensor([[0, 0], [1, 1]])))
    same(uneven[0].exclude("index"), episodes[2])
    same(buffer[3], episodes[3])


def test_ragged_rows_have_slices_and_n_step_targets(steps):
    buffer = ReplayBuffer(ListStorage(4), SliceSampler(slice_len=3), n_step=2, gamma=0.5)
    buffer.extend([steps(i).set(("next", "seen"), torch.ones(i)) for i in (1, 2, 3)])
    sample = buffer.sample(3)
    assert sample["next", "reward"].flatten().tolist() == [2, 3.5, 3]
    assert [len(row["next", "seen"]) for row in sample[0]] == [2, 3, 3]


@pytest.mark.parametrize("options", [{}, {"store_once": "observation", "n_step": 2, "gamma": 0.9}])
def test_a_refused_write_changes_nothing(sampler, steps, same, options):
    buffer = ReplayBuffer(LazyTensorStorage(4), sampler(), **options)
    buffer.extend(steps(range(6)))
    before, good = buffer.state_dict(), steps([7, 8])
    wide = torch.zeros(2, 3)
    for data, error, message in [
        (good.exclude("id"), KeyError, 'lacks "id"'),
        (good.exclude("observation"), KeyError, '"observation"'),
        (good.clone().set(("next", "new"), wide), KeyError, r'new key \("next", "new"\)'),
        (good.clone().set("id", good["id"].int()), ValueError, '"id".*int32.*int64'),
        (good.clone().set(("next", "observation"), wide), ValueError, r'observation"\).*\(3,\)'),
        (good.clone().set_non_tensor("id", "text"), TypeError, '"id".*ListStorage'),
        (good.clone().set("id", good["id"].to("meta")), NotImplementedError, "meta"),
        ([good[0], good[1].exclude("id")], TypeError, '"id"'),
        ([good], ValueError, "step"),
        (good[0], ValueError, "add"),
        (good.to_dict(), TypeError, "TensorDict"),
        (good.empty(), ValueError, "no tensor"),
    ]:
        with pytest.raises(error, match=message):
            buffer.extend(data)
        same(buffer.state_dict(), before)
    assert buffer.extend(good[:0]).shape == (0,)
    same(buffer.state_dict(), before)


@pytest.mark.parametrize("shape", [(1,), (1, 1), (3, 1), (2, 2, 1), (2, 3), (2, 2, 2)])
def test_repeated_writes_are_checked_like_any_batch(steps, same, shape):
    buffer = ReplayBuffer(LazyTensorStorage(99))
    good, other = (steps(torch.randint(99, shape)) for _ in "ab")
    for _ in range(3):
        buffer.extend(good)
    same(buffer[buffer.extend(other)], other)
    same(buffer.newest(other.numel()), other.reshape(-1, shape[-1]).transpose(0, 1).reshape(-1))
    before = buffer.state_dict()
    for bad in [
        good.exclude(("next", "done")),
        good.clone().rename_key_("id", "name"),
        good.clone().set(("next", "new"), good["id"]),
        good.clone().set(("next", "reward"), good["next", "reward"].double()),
        good.clone().set(("next", "reward"), good["next", "reward"][..., 0]),
        good.clone().set("next", good["id"]),
        good.clone().set("id", good["next"]),
        good.clone().set("id", good["id"].to("meta")),
        good.clone().set("id", good["id"].to_sparse()),
    ]:
        with pytest.raises((KeyError, ValueError, TypeError, NotImplementedError)):
            buffer.extend(bad)
        same(buffer.state_dict(), before)
    for reward in [
        torch.rand(*shape, 1, requires_grad=True),
        torch.rand(*shape, 3)[..., 1:2],
        torch.ones(()).expand(*shape, 1),
        torch.rand(*shape, 1, dtype=torch.complex64).conj().imag,
    ]:
        slots = buffer.extend(good.set(("next", "reward"), reward))
        assert torch.equal(buffer[slots]["next", "reward"], reward)


@pytest.mark.parametrize("shape", [(1,), (3,), (3, 1), (2, 3), (2, 1, 2)])
@pytest.mark.parametrize("keys", [None, ["id", ("next", "reward")]])
def test_repeated_writes_land_where_a_list_puts_them(tensor_storage, steps, same, shape, keys):
    buffer, plain = ReplayBuffer(tensor_storage(25)), ReplayBuffer(ListStorage(25))
    for turn in range(20):  # They wrap around, and a write of another shape shifts them.
        data = steps(torch.randint(99, (2,) if turn == 7 else shape))
        assert torch.equal(buffer.extend(data, keys), plain.extend(data, keys))
        same(buffer[:], plain[:])


def test_a_refused_first_write_fixes_no_keys(tensor_storage, steps):
    buffer = ReplayBuffer(tensor_storage(4))
    with pytest.raises(NotImplementedError):
        buffer.extend(TensorDict(x=torch.zeros(2, device="meta"), batch_size=[2]))
    buffer.extend(steps([1]))
    assert buffer[:]["id"].tolist() == [1]


def test_an_empty_buffer_cannot_be_sampled(parts):
    storage, sampler = parts
    buffer = ReplayBuffer(storage(4), sampler(), 2)
    for draw in (buffer.sample, lambda: next(iter(buffer))):
        with pytest.raises(ValueError, match="empty"):
            draw()


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: ListStorage(0), ValueError, "max_size"),
        (lambda: LazyTensorStorage(0.5), ValueError, "max_size"),
        (lambda: LazyTensorStorage(True), ValueError, "max_size"),
        (lambda: PrioritizedSampler(alpha=-1), ValueError, "alpha"),
        (lambda: PrioritizedSampler(beta=float("nan")), ValueError, "beta"),
        (lambda: ReplayBuffer(100), TypeError, "storage"),
        (lambda: ReplayBuffer(ListStorage(4), RandomSampler), TypeError, "sampler"),
        (lambda: ReplayBuffer(ListStorage(4)).sample(), ValueError, "batch_size"),
        (lambda: ReplayBuffer(ListStorage(4)).sample(0), ValueError, "batch_size"),
        (lambda: ReplayBuffer(ListStorage(4), SliceSampler(slice_len=3), 4), ValueError, "multip"),
        (lambda: ReplayBuffer(ListStorage(4), n_step=3), ValueError, "gamma"),
        (lambda: ReplayBuffer(ListStorage(4), prefetch=1), ValueError, "batch_size"),
        (lambda: ReplayBuffer(ListStorage(4), seed=torch.Generator()), TypeError, "seed must"),
        (lambda: ReplayBuffer(ListStorage(4), gamma=1.5), ValueError, "gamma"),
        (lambda: ReplayBuffer(ListStorage(4), transform=[]), TypeError, "transform"),
        (lambda: ReplayBuffer(ListStorage(4), store_once=("next", "x")), ValueError, "next"),
        (lambda: ReplayBuffer(ListStorage(4), None, 2, prefetch=1).sample(3), ValueError, "built"),
        (lambda: ReplayBuffer(ReplayBuffer(ListStorage(4)).storage), ValueError, "another"),
        (lambda: ReplayBuffer(ListStorage(10**14), PrioritizedSampler()), MemoryError, "GB"),
    ],
)
def test_bad_arguments(build, error, message):
    with pytest.raises(error, match=message):
        build()


def test_a_capacity_beyond_free_space_is_refused_before_allocating(tensor_storage, monkeypatch):
    monkeypatch.setattr(memory, "free_memory", lambda: 8e9)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(8e9))
    buffer = ReplayBuffer(tensor_storage(1_000_000))
    with monkeypatch.context() as patch:
        patch.setattr(buffer.storage, "allocate", None)
        with pytest.raises((MemoryError, OSError), match=r'28\.2 GB.*"pixels".*8\.0 GB is free'):
            buffer.add(TensorDict(pixels=torch.zeros(4, 84, 84, dtype=torch.uint8)))
    assert buffer.add(TensorDict(small=torch.tensor(True))) == 0


@pytest.mark.skipif(not hasattr(os, "posix_fallocate"), reason="needs posix_fallocate")
def test_scratch_space_is_reserved_so_a_full_disk_is_an_exception(steps, monkeypatch):
    reserved, fallocate = [], os.posix_fallocate

    def nearly_full(descriptor, offset, size):
        if reserved:
            raise OSError(errno.ENOSPC, "No space left on device")
        fallocate(descriptor, offset, size)
        reserved.append(os.fstat(descriptor).st_blocks * 512)

    buffer = ReplayBuffer(LazyMemmapStorage(100_000))
    monkeypatch.setattr(os, "posix_fallocate", nearly_full)
    with pytest.raises(OSError, match=r"reserve 0\.4 MB.*No space"):
        buffer.extend(steps([1]))
    assert (len(buffer), reserved[0] >= 800_000) == (0, True)
    monkeypatch.delattr(os, "posix_fallocate")  # as on macOS
    buffer.extend(steps([2]))
    assert buffer[:]["id"].tolist() == [2]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_buffers_share_a_scratch_folder_and_leave_nothing(tmp_path, steps):
    def mapped():
        with open("/proc/self/maps") as maps:
            return sum(str(tmp_path) in line for line in maps)

    (tmp_path / "mine").write_text("kept")
    first, second = (ReplayBuffer(LazyMemmapStorage(4, scratch_dir=tmp_path)) for _ in "ab")
    with second:
        with first:
            first.extend(steps([1, 2]))
            second.extend(steps([3, 4]))
            sample, files = first[:], mapped()
        assert mapped() == files / 2 > 0
        assert (sample["id"].tolist(), second[:]["id"].tolist()) == ([1, 2], [3, 4])
    assert (mapped(), [file.name for file in tmp_path.iterdir()]) == (0, ["mine"])
    first.close()
    for use in (lambda: first.sample(1), lambda: first.add(steps(1)), first.state_dict):
        with pytest.raises(ValueError, match="closed"):
            use()


@pytest.mark.parametrize("prefetch", [0, 2])
def test_one_thread_writes_while_another_samples(sampler, steps, prefetch):
    options = {"store_once": "observation", "n_step": 2, "gamma": 1.0, "prefetch": prefetch}
    buffer = ReplayBuffer(LazyTensorStorage(8), sampler(), 16, **options)
    batches = steps(range(120)).split(3)
    buffer.extend(batches[0])
    writer = threading.Thread(target=lambda: [buffer.extend(batch) for batch in batches[1:]])
    interval, samples = sys.getswitchinterval(), []
    sys.setswitchinterval(1e-5)
    try:
        writer.start()
        while writer.is_alive() or not samples:
            samples.append(buffer.sample())
            buffer.update_priority(samples[-1]["index"], 2.0)
    finally:
        sys.setswitchinterval(interval)
    rows = torch.cat(samples)
    now, after = rows["observation"], rows["next", "observation"]
    assert torch.equal(now[..., 0].long(), rows["id"])
    assert torch.equal(rows["next", "reward"], torch.where(after - now == 2, 2 * now + 1, now))
    assert sorted(buffer[:]["id"].tolist()) == list(range(112, 120))


def test_prefetching_gives_the_same_samples_from_another_thread(parts, steps, same):
    storage, sampler = parts
    threads = []

    def draw(prefetch):
        note = lambda td: threads.append(threading.current_thread()) or td  # noqa: E731
        with ReplayBuffer(storage(9), sampler(), 4, seed=1, prefetch=prefetch, transform=note) as b:
            b.extend(steps(range(9)))
            return [b.sample() for _ in range(7)]

    same(draw(0), draw(3))
    assert not threads[-1].is_alive()


def test_a_prefetched_epoch_includes_rows_written_before_it(steps):
    buffer = ReplayBuffer(LazyTensorStorage(9), SamplerWithoutReplacement(), 2, prefetch=8)
    for size in (3, 6):
        buffer.extend(steps(range(size - 3, size)))
        assert sorted(torch.cat(list(buffer))["id"].tolist()) == list(range(size))


def test_an_error_on_the_prefetching_thread_reaches_the_caller(steps):
    buffer = ReplayBuffer(ListStorage(2), None, 2, prefetch=2, transform=lambda td: td["absent"])
    buffer.add(steps(0))
    with pytest.raises(KeyError, match="absent"):
        buffer.sample()


@pytest.mark.slow
def test_a_plain_buffer_does_not_import_numba():
    code = (
        "import sys, torch; from rlkit.data import *; b = ReplayBuffer(LazyTensorStorage(2));"
        "b.extend(torch.ones(2)); b.sample(1); sys.exit('numba' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_sizes_may_be_written_as_floats(steps):
    buffer = ReplayBuffer(LazyTensorStorage(1e3), batch_size=4.0)
    buffer.extend(steps([7]))
    assert buffer.sample()["id"].tolist() == [7] * 4


@pytest.mark.parametrize("keys", [["id", ("next", "reward")], ["id", "next"], "id"])
def test_only_the_chosen_keys_are_stored(storage, steps, same, keys):
    buffer = ReplayBuffer(storage(9))
    for first in range(0, 10, 2):
        data = steps([[first], [first + 1]])
        same(buffer[buffer.extend(data, keys)], data.select(*[keys] if keys == "id" else keys))
    with pytest.raises(KeyError, match=r'keys=...\) needs "id"'):
        buffer.extend(data.exclude("id"), keys)


def test_the_newest_rows_come_in_the_order_written(steps):
    buffer = ReplayBuffer(LazyTensorStorage(5))
    buffer.extend(steps([[0, 1, 2, 3], [10, 11, 12, 13]]))
    assert buffer.newest(3)["id"].tolist() == [12, 3, 13]
    assert buffer.newest(99)["id"].tolist() == [11, 2, 12, 3, 13]


def test_a_buffer_that_is_dropped_frees_its_rows_and_its_thread(steps):
    buffer = ReplayBuffer(LazyMemmapStorage(4), batch_size=2, prefetch=2)
    before = set(threading.enumerate())
    buffer.extend(steps([1, 2]))
    buffer.sample()
    buffer.extend(steps([3]))
    (thread,), storage = set(threading.enumerate()) - before, weakref.ref(buffer.storage)
    del buffer
    gc.collect(1)
    thread.join(10)
    assert (storage(), thread.is_alive()) == (None, False)
