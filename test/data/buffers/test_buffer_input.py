"""Data and calls that could be misread without an error."""

import pytest
import torch
from tensordict import LazyStackedTensorDict, NonTensorStack, TensorDict

from rlkit.data import (
    LazyTensorStorage,
    ListStorage,
    ReplayBuffer,
    SliceSampler,
    minibatches,
)
from rlkit.data.buffers import memory


def test_strings_that_differ_by_row_are_kept_or_refused(tensor_storage):
    data = TensorDict({"x": torch.arange(2), "task": NonTensorStack("push", "pull")}, [2])
    buffer = ReplayBuffer(ListStorage(4))
    buffer.extend(data)
    assert [buffer[i]["task"] for i in range(2)] == ["push", "pull"]
    with pytest.raises(TypeError, match='"task"'):
        ReplayBuffer(tensor_storage(4)).extend(data)
    with pytest.raises(TypeError, match='"task"'):
        minibatches(data, 2)


@pytest.mark.parametrize("other", [{"x": [1.0], "y": [2.0]}, {"x": [1.0, 2.0]}, {"x": [1]}])
def test_a_nested_lazy_stack_loses_nothing(storage, same, other):
    rows = [TensorDict(x=[1.0]), TensorDict(other)]
    buffer = ReplayBuffer(ListStorage(4))
    buffer.extend(TensorDict({"seen": LazyStackedTensorDict(*rows)}, [2]))
    same([buffer[i]["seen"] for i in range(2)], rows)

    buffer = ReplayBuffer(storage(4))
    agents = LazyStackedTensorDict(*(row.expand(3) for row in rows), stack_dim=1)
    with pytest.raises(TypeError, match='"agents" is a lazy stack'):
        buffer.extend(TensorDict({"agents": agents}, [3]))
    with pytest.raises(TypeError, match="lazy stack"):
        buffer.add(LazyStackedTensorDict(*rows))
    with pytest.raises(TypeError, match="lazy stack"):
        minibatches(LazyStackedTensorDict(*rows), 2)
    assert not len(buffer)


def test_a_lazy_stack_of_like_parts_is_ordinary_data(storage, steps, same):
    data, buffer = steps([[0, 1, 2], [3, 4, 5]]), ReplayBuffer(storage(6))
    same(buffer[buffer.extend(LazyStackedTensorDict(*data.unbind(0)))], data)


def test_sequences_follow_the_dimension_named_time(steps):
    data = steps([[0, 10], [1, 11]]).refine_names("time", None)
    assert next(minibatches(data, 4, seq_len=2, shuffle=False))["id"].tolist() == [[0, 1], [10, 11]]


def test_one_step_of_several_envs_is_refused_as_a_flat_batch(steps):
    def write(data):
        data["is_init"] = torch.ones(*data.shape, 1, dtype=torch.bool)
        return ReplayBuffer(LazyTensorStorage(9), n_step=2, gamma=0.5).extend(data).numel()

    assert write(steps([[0], [10], [20]])) == write(steps([0, 1, 2], terminated=[0, 1])) == 3
    with pytest.raises(ValueError, match=r"unsqueeze\(-1\)"):
        write(steps([0, 10, 20]))


@pytest.mark.parametrize("name", ["done", "truncated", "is_init", "traj_ids", "reward"])
def test_a_renamed_key_must_be_present(steps, name):
    buffer = ReplayBuffer(LazyTensorStorage(4), SliceSampler(slice_len=2), gamma=0.5)
    with pytest.raises(KeyError, match=rf"set_keys\({name}=.*typo"):
        buffer.set_keys(**{name: "typo"}).extend(steps([0, 1]))
    assert buffer.set_keys(**{name: buffer.default_keys[name]}).extend(steps([0])).tolist() == [0]


@pytest.mark.parametrize("index", [(1, 0), "id", (slice(None), 0)])
def test_a_buffer_has_one_dimension_and_no_keys(steps, index):
    buffer = ReplayBuffer(LazyTensorStorage(4))
    buffer.extend(steps([[0, 1], [2, 3]]))
    with pytest.raises(TypeError, match="indexed by slots"):
        buffer[index]


@pytest.mark.parametrize("once", [(), "observation"])
def test_reading_no_rows_gives_the_keys(storage, steps, same, once):
    data, buffer = steps([[0, 1], [2, 3]]), ReplayBuffer(storage(4), store_once=once)
    buffer.extend(data)
    same(buffer[:0], data[0, :0])
    same(buffer[buffer.extend(data[:, :0])], data[:, :0])


def test_a_list_that_could_never_fill_is_refused(monkeypatch):
    monkeypatch.setattr(memory, "free_memory", lambda: 8e9)
    buffer = ReplayBuffer(ListStorage(1_000_000))
    with pytest.raises(MemoryError, match=r"28\.2 GB"):
        buffer.add(TensorDict(pixels=torch.zeros(4, 84, 84, dtype=torch.uint8)))
    assert buffer.add("anything") == 0


def test_a_negative_seed_repeats_as_it_does_in_torch(steps, same):
    first, second = (ReplayBuffer(LazyTensorStorage(9), seed=-1) for _ in "ab")
    first.extend(steps(range(9)))
    second.extend(steps(range(9)))
    same(first.sample(20), second.sample(20))


def test_a_closed_buffer_says_so_to_priorities(steps):
    with ReplayBuffer(LazyTensorStorage(4)) as buffer:
        slots = buffer.extend(steps([0]))
    with pytest.raises(ValueError, match="closed"):
        buffer.update_priority(slots, 1.0)
