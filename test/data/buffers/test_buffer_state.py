import pytest
import torch
from tensordict import TensorDict

from rlkit.data import (
    LazyMemmapStorage,
    LazyTensorStorage,
    ListStorage,
    PrioritizedSampler,
    ReplayBuffer,
    SamplerWithoutReplacement,
    SliceSampler,
)
from rlkit.training import load, save


def test_the_cursor_survives(parts, steps, tmp_path):
    storage, sampler = parts
    first, second = (ReplayBuffer(storage(4), sampler()) for _ in "ab")
    first.extend(steps(range(6)))
    save(tmp_path, buffer=first)
    first.extend(steps([8, 9]))  # The checkpoint is a copy.
    first.close()
    load(tmp_path, buffer=second)
    second.add(steps(6))
    assert sorted(second[:]["id"].tolist()) == [3, 4, 5, 6]
    assert second.sample(200)["id"].unique().tolist() == [3, 4, 5, 6]


@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_restored_buffer_draws_the_same(parts, steps, same, tmp_path, prefetch):
    storage, sampler = parts

    def run(buffer, times):
        samples = []
        for t in times:
            buffer.extend(steps([[t], [100 + t]], truncated=[7, 112]))
            samples.append(buffer.sample())
            buffer.update_priority(samples[-1]["index"], samples[-1]["id"] % 7)
        return samples

    options = {"n_step": 2, "gamma": 0.9, "store_once": "observation", "prefetch": prefetch}
    first, second = (ReplayBuffer(storage(15), sampler(), 4, **options) for _ in "ab")
    first.extend(steps([range(8), range(100, 108)]))
    run(first, range(8, 11))
    save(tmp_path, buffer=first)
    load(tmp_path, buffer=second)
    same(run(second, range(11, 16)), run(first, range(11, 16)))


def test_a_half_used_epoch_is_finished(storage, steps):
    first, second = (ReplayBuffer(storage(9), SamplerWithoutReplacement(), 2) for _ in "ab")
    first.extend(steps(range(9)))
    seen = [first.sample(), first.sample()]
    second.load_state_dict(first.state_dict())
    assert sorted(torch.cat([*seen, *second])["id"].tolist()) == list(range(9))


def test_beta_is_saved():
    first, second = (ReplayBuffer(ListStorage(2), PrioritizedSampler()) for _ in "ab")
    first.sampler.beta = 0.75
    second.load_state_dict(first.state_dict())
    assert second.sampler.beta == 0.75


def test_a_state_is_a_copy_and_moves_between_ram_and_disk():
    first, second = ReplayBuffer(LazyMemmapStorage(2)), ReplayBuffer(LazyTensorStorage(2))
    first.extend(torch.ones(2, 200_000))
    state = first.state_dict()
    first.extend(torch.zeros(2, 200_000))
    for _ in range(2):
        second.load_state_dict(state)
        assert second[:].all()
        second.extend(torch.zeros(2, 200_000))


def test_ragged_rows_are_saved(steps, same, tmp_path):
    rows = [steps(0), steps([1, 2]), steps(3).set("more", torch.ones(2)), steps(4)]
    first, second = (ReplayBuffer(ListStorage(4), None, 3, seed=0, prefetch=4) for _ in "ab")
    first.extend(rows)
    first.sample()
    save(tmp_path, buffer=first)
    load(tmp_path, buffer=second)
    same([second[i] for i in range(4)], rows)
    for _ in range(5):
        same(list(second.sample()), list(first.sample()))


def test_saving_objects_is_refused(tmp_path):
    buffer = ReplayBuffer(ListStorage(2))
    buffer.add(object())
    with pytest.raises(TypeError, match="needs TensorDicts"):
        save(tmp_path / "c", buffer=buffer)
    assert not (tmp_path / "c").exists()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ReplayBuffer(LazyTensorStorage(5)), "max_size: 5.*had 4"),
        (lambda: ReplayBuffer(ListStorage(4)), "storage: list"),
        (lambda: ReplayBuffer(LazyTensorStorage(4), SliceSampler(slice_len=2)), "SliceSampler"),
        (lambda: ReplayBuffer(LazyTensorStorage(4), gamma=0.9), "n_step"),
        (lambda: ReplayBuffer(LazyTensorStorage(4), store_once="observation"), "store_once"),
        (lambda: ReplayBuffer(LazyTensorStorage(4)), 'new key "other"'),
    ],
)
def test_a_mismatch_leaves_the_buffer_and_other_objects(steps, same, tmp_path, build, message):
    saved, buffer, net = ReplayBuffer(LazyTensorStorage(4)), build(), torch.nn.Linear(1, 1)
    saved.add(TensorDict(other=torch.ones(1)))
    save(tmp_path, net=torch.nn.Linear(1, 1), buffer=saved)
    buffer.extend(steps(range(3)))
    before = [net.weight.clone(), buffer.state_dict()]
    with pytest.raises(ValueError, match=f"'buffer' does not fit.*{message}"):
        load(tmp_path, net=net, buffer=buffer)
    same([net.weight.clone(), buffer.state_dict()], before)


def test_a_buffer_is_untouched_when_another_object_refuses(steps, tmp_path):
    buffer = ReplayBuffer(LazyTensorStorage(4))
    save(tmp_path, buffer=buffer, net=torch.nn.Linear(1, 1))
    buffer.add(steps(5))
    with pytest.raises(ValueError, match="'net' does not fit"):
        load(tmp_path, buffer=buffer, net=torch.nn.Linear(2, 1))
    with pytest.raises(ValueError, match="not the state of a ReplayBuffer"):
        buffer.load_state_dict({})
    assert buffer[:]["id"].tolist() == [5]
    load(tmp_path, buffer=buffer)
    assert len(buffer) == 0


@pytest.mark.parametrize("saved_prefetch", [1, 9])
@pytest.mark.parametrize(("size", "prefetch"), [(2, 0), (4, 1)])
def test_prefetched_rows_return_to_the_epoch(steps, tmp_path, saved_prefetch, size, prefetch):
    first, second = (
        ReplayBuffer(LazyTensorStorage(10), SamplerWithoutReplacement(), n, prefetch=ahead)
        for n, ahead in ((2, saved_prefetch), (size, prefetch))
    )
    first.extend(steps(range(10)))
    seen = first.sample()["id"]
    save(tmp_path, buffer=first)
    load(tmp_path, buffer=second)
    rest = [sample["id"] for sample in second]
    assert {len(part) for part in rest} == {size}
    assert sorted(torch.cat([seen, *rest]).tolist()) == list(range(10))


def test_prefetched_tuples_and_dicts_are_saved(steps, same, tmp_path):
    def split(sample):
        return sample["id"], {"after": sample["next"]}

    first, second = (
        ReplayBuffer(ListStorage(9), None, 3, prefetch=2, transform=split) for _ in "ab"
    )
    first.extend(steps(range(9)))
    first.sample()
    save(tmp_path, buffer=first)
    load(tmp_path, buffer=second)
    found = second.sample()
    assert type(found) is tuple
    same(list(found), list(first.sample()))


def test_truncating_leaves_the_whole_episodes_in_a_list_alone(steps, same):
    buffer, episode = ReplayBuffer(ListStorage(4)), steps(range(5), terminated=[4])
    buffer.add(episode)
    buffer.truncate_episodes()
    same(buffer[0], episode)
