import math

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from rlkit.data import LazyTensorStorage, ReplayBuffer
from rlkit.data.buffers import memory


def stacked(envs, time, frame, dim, dtype=torch.uint8, episode=40):
    """Stacks of 4 random frames. Episodes start with repeats, or go on as after a lost life."""
    rows = []
    for env in range(envs):
        for t in range(time):
            new = [torch.randint(256, frame).to(dtype) for _ in range(2)]
            if t == 0 or (t + env) % (2 * episode) == 0:
                stack = [new[0]] * 4
            elif (t + env) % episode == 0:
                stack = [*stack[1:], new[0]]
            now, stack = torch.cat(stack, dim), [*stack[1:], new[1]]
            rows.append((now, torch.cat(stack, dim), torch.tensor([(t + env + 1) % episode == 0])))
    now, after, done = map(torch.stack, zip(*rows, strict=True))
    after = {"pixels": after, "done": done, "reward": torch.rand(envs * time, 1)}
    return TensorDict({"pixels": now, "next": after}, [envs * time]).view(envs, time)


def bytes_in(state):
    if isinstance(state, dict | list):
        return sum(map(bytes_in, state.values() if isinstance(state, dict) else state))
    return getattr(state, "nbytes", 0)


def test_samples_equal_those_of_a_plain_buffer(parts, same):
    storage, sampler = parts
    plain, once = (
        ReplayBuffer(storage(31), sampler(), 12, seed=0, n_step=3, gamma=0.9, store_once=keys)
        for keys in ([], ["pixels"])
    )
    for part in stacked(3, 36, (1, 4, 4), 0, episode=5).split([2, 1, 6, 1, 14, 3, 9], 1):
        plain.extend(part)
        once.extend(part)
        same(once.sample(), plain.sample())


@pytest.mark.parametrize("first", [1, 50])
@pytest.mark.parametrize(
    ("frame", "dim", "dtype", "limit"),
    [
        ((1, 84, 84), 0, torch.uint8, 7500),
        ((3, 32, 32), 0, torch.uint8, 3400),
        ((32, 32, 1), 2, torch.uint8, 1150),
        ((2, 17), 1, torch.float32, 200),
        ((64,), 0, torch.bfloat16, 190),
    ],
)
def test_a_stack_costs_about_one_frame(same, first, frame, dim, dtype, limit):
    data = stacked(2, 250, frame, dim, dtype)
    buffer = ReplayBuffer(LazyTensorStorage(400), store_once="pixels")
    slots = torch.cat([buffer.extend(part) for part in data.split(first, 1)], 1)
    same(buffer[slots[:, -200:]], data[:, -200:])
    assert bytes_in(buffer.state_dict()) / 400 < limit


@pytest.mark.parametrize("shape", [(), (1,), (3,), (4, 8), (4, 32, 8)])
def test_data_that_repeats_nothing_is_kept_exactly(storage, same, shape):
    values = torch.tensor([0.0, -0.0, math.nan, 1.0])[torch.randint(4, (2, 30, 2, *shape))]
    groups = [TensorDict(x=half, batch_size=[30, 2]) for half in values]
    data = TensorDict({"agents": groups[0], "next": {"agents": groups[1]}}, [30])
    for key in ("y", ("next", "y")):
        data[key] = values[0, :, 0]
    buffer = ReplayBuffer(storage(7), store_once=[("agents", "x"), "y"])
    for part in (data[:1], *data[1:].split(5)):
        same(buffer[buffer.extend(part)], part)
    with pytest.raises(KeyError, match='"y"'):
        buffer.extend(data.exclude("y"))


def test_running_out_of_room_for_final_observations_changes_nothing(steps, same, monkeypatch):
    buffer = ReplayBuffer(LazyTensorStorage(50), store_once="observation")
    buffer.extend(steps(range(50)))
    before = buffer.state_dict()
    with monkeypatch.context() as patch:
        patch.setattr(memory, "free_memory", lambda: 0)
        with pytest.raises(MemoryError, match='more frames of "observation"'):
            buffer.extend(steps(range(100, 160, 2)))
    same(buffer.state_dict(), before)
    same(buffer[:], steps(range(50)))


def test_both_keys_must_be_there_and_alike(steps):
    buffer = ReplayBuffer(LazyTensorStorage(4), store_once="id")
    with pytest.raises(KeyError, match=r'store_once needs \("next", "id"\)'):
        buffer.extend(steps([1]))
    with pytest.raises(ValueError, match="alike"):
        buffer.extend(steps([1]).set(("next", "id"), torch.zeros(1)))


@pytest.mark.slow
@pytest.mark.parametrize("episodic_life", [False, True])
def test_real_atari_transitions_are_exact_and_small(same, episodic_life):
    envpool = pytest.importorskip("envpool")
    pool = envpool.make_gymnasium("Breakout-v5", num_envs=1, episodic_life=episodic_life, seed=7)
    buffer, rng = (
        ReplayBuffer(LazyTensorStorage(1500), store_once="pixels"),
        np.random.default_rng(0),
    )
    now, rows = pool.reset()[0], []
    for _ in range(2500):
        after, _, terminated, truncated, _ = pool.step(rng.integers(4, size=1))
        rows.append(TensorDict({"pixels": now, "next": {"pixels": after}}, [1]))
        buffer.extend(rows[-1])
        now = pool.step(np.zeros(1, int))[0] if terminated or truncated else after
    same(buffer[torch.arange(1000, 2500) % 1500], torch.cat(rows[1000:]))
    assert bytes_in(buffer.state_dict()) / 1500 <= 7500
