"""N iterations, a save, a load into new objects and M more equal N + M."""

import itertools
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictSequential

from rlkit.collectors import Collector
from rlkit.data import (
    LazyMemmapStorage,
    LazyTensorStorage,
    ListStorage,
    PrioritizedSampler,
    ReplayBuffer,
    SliceSampler,
)
from rlkit.envs import (
    CatFrames,
    EnvPoolEnv,
    GymEnv,
    ParallelEnv,
    RewardSum,
    SerialEnv,
    TransformedEnv,
    VecNorm,
    make_env,
)
from rlkit.modules import (
    MLP,
    Actor,
    EGreedyModule,
    LSTMModule,
    OrnsteinUhlenbeckProcessModule,
    QValueActor,
    StochasticActor,
    ValueOperator,
)
from rlkit.objectives import DQNLoss, HardUpdate, SACLoss, SoftUpdate, TD3Loss
from rlkit.testing import CountingEnv, assert_same
from rlkit.training import Learner, load, read_checkpoint, save

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def critics(width):
    return [ValueOperator(MLP(width, 1, [8]), in_keys=["observation", "action"]) for _ in range(2)]


def td3():
    """Workers, a normaliser, drifting noise, a delayed actor, priorities and n-step targets."""
    batch = ParallelEnv(
        2, lambda: GymEnv("Pendulum-v1", max_episode_steps=13), 2, start_method="fork"
    )
    env = TransformedEnv(batch, RewardSum(), VecNorm())
    actor = Actor(MLP(3, 1, [8]), env.action_spec)
    noise = OrnsteinUhlenbeckProcessModule(env.action_spec, sigma_end=0.0)
    loss = TD3Loss(actor, critics(4), gamma=0.9)
    buffer = ReplayBuffer(LazyMemmapStorage(50), PrioritizedSampler(), 8, n_step=3, gamma=0.9)
    return env, TensorDictSequential(actor, noise), loss, SoftUpdate(loss, tau=0.1), buffer


def dqn():
    """Recurrent state, stacked frames that are stored once, slices and prefetching."""
    env = TransformedEnv(SerialEnv(2, lambda: GymEnv("CartPole-v1")), CatFrames(2, dim=-1))
    head = QValueActor(MLP(8, 2, []), env.action_spec, in_keys=["features"])
    actor = TensorDictSequential(LSTMModule(8, 8), head)
    loss = DQNLoss(actor, gamma=0.9)
    sampler = SliceSampler(slice_len=2)
    buffer = ReplayBuffer(LazyTensorStorage(50), sampler, 8, store_once="observation", prefetch=2)
    policy = TensorDictSequential(actor, EGreedyModule(env.action_spec, annealing_num_steps=200))
    return env, policy, loss, HardUpdate(loss, period=4), buffer


def sac():
    """A tensor-native env, which is compiled with the policy."""
    env = make_env("Pendulum-v1", 2, "native")
    actor = StochasticActor(MLP(3, 2, [8]), env.action_spec)
    loss = SACLoss(actor, critics(4), gamma=0.9)
    return env, actor, loss, SoftUpdate(loss, tau=0.1), ReplayBuffer(ListStorage(50), None, 8)


def build(name, compile, seed):
    torch.manual_seed(seed)
    env, policy, loss, updater, buffer = globals()[name]()
    env.set_seed(seed)
    adam = torch.optim.Adam(loss.parameters(), 0.01)
    return {
        "collector": Collector(
            env, policy, frames_per_batch=20, init_random_frames=20, compile=compile
        ),
        "learner": Learner(loss, adam, target_updater=updater, compile=compile),
        "buffer": buffer,
        "schedule": torch.optim.lr_scheduler.ExponentialLR(adam, 0.9),
    }


def train(collector, learner, buffer, schedule):
    seen = []
    for batch in itertools.islice(collector, 3):
        buffer.extend(batch)
        for _ in range(3):
            sample = buffer.sample()
            out = learner.step(sample)
            buffer.update_priority(sample["index"], out["td_error"])
            seen += [dict(each.flatten_keys()) for each in (batch, sample, out)]
        for module in collector.policy.modules():
            if hasattr(module, "annealing_num_steps"):
                module.step(batch.numel())
        schedule.step()
    others = {"numpy": np.random.rand(), "python": random.random()}
    return [*seen, dict(buffer[:].flatten_keys()), dict(learner.loss.named_parameters()), others]


class Box:
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def resume(folder, compile):
    for name in ("td3", "dqn", "sac"):
        parts = build(name, compile or False, seed=1)
        load(folder / name, **parts)
        save(folder / f"{name}-after", box=Box(train(**parts)))
        parts["collector"].close()


@pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")
@pytest.mark.filterwarnings("error:The saved episodes")
@pytest.mark.parametrize(
    ("new_process", "compile"),
    [(False, ""), *(pytest.param(True, mode, marks=pytest.mark.slow) for mode in ("", "strict"))],
)
def test_new_objects_continue_bit_for_bit(new_process, compile, tmp_path):
    expected = {}
    for name in ("td3", "dqn", "sac"):
        parts = build(name, compile or False, seed=0)
        train(**parts)
        save(tmp_path / name, **parts)
        expected[name] = train(**parts)
        parts["collector"].close()
        assert not expected[name][0]["is_init"][:, 0].all()
    if new_process:
        path = os.pathsep.join([str(Path(__file__).parents[3]), os.environ.get("PYTHONPATH", "")])
        command = [sys.executable, "-W", "error:The saved episodes", __file__, tmp_path, compile]
        subprocess.run(command, check=True, env={**os.environ, "PYTHONPATH": path})
    else:
        resume(tmp_path, compile)
    for name, wanted in expected.items():
        found = read_checkpoint(tmp_path / f"{name}-after")["box"]
        torch.testing.assert_close(found, wanted, rtol=0, atol=0, msg=lambda m, n=name: n + m)


def test_a_resumed_collector_takes_no_eager_step():
    """Compiled code may round otherwise, so an eager step would change the run."""

    def make():
        env = TransformedEnv(GymEnv("Pendulum-v1", max_episode_steps=5), RewardSum())
        actor = Actor(MLP(3, 1, []), env.action_spec)
        return Collector(env, actor, frames_per_batch=4, compile="strict")

    first, second = make(), make()
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert_same(next(iter(second)), next(iter(first)))
    assert second._graphs["act"].calls == 4


def pool_parts(storage, **options):
    pytest.importorskip("envpool")
    env = TransformedEnv(EnvPoolEnv("Pendulum-v1", 2, seed=0), CatFrames(2, dim=-1))
    buffer = ReplayBuffer(storage(28), **options)
    return {"collector": Collector(env, frames_per_batch=10), "buffer": buffer}


@pytest.mark.parametrize("storage", [LazyTensorStorage, LazyMemmapStorage, ListStorage])
@pytest.mark.parametrize("layout", ["whole", "flat", "without ids or is_init"])
def test_a_buffer_ends_the_episodes_that_could_not_be_restored(storage, layout, tmp_path):
    def fill(collector, buffer):
        batch = next(iter(collector))
        stored = {"whole": batch, "flat": batch.reshape(-1)}
        return batch, buffer.extend(stored.get(layout, batch.exclude("collector", "is_init")))

    def parts():
        options = {"n_step": 3, "gamma": 0.5, "store_once": "observation", "batch_size": 600}
        return pool_parts(storage, sampler=SliceSampler(slice_len=2), **options)

    first, second = parts(), parts()
    for _ in range(3):
        old, slots = fill(**first)
    save(tmp_path, **first)
    load(tmp_path, **second)
    with pytest.warns(UserWarning, match="EnvPool"):
        new, later = fill(**second)

    buffer, last = second["buffer"], slots.view(2, 5)[:, -1]
    rows = buffer[:]
    for flag in ("truncated", "done"):
        assert rows["next", flag].nonzero()[:, 0].tolist() == sorted(last.tolist())
    assert not rows["next", "terminated"].any()
    assert rows[last]["next", "observation"].equal(old[:, -1]["next", "observation"])
    assert rows[later.view(2, 5)]["observation"].equal(new["observation"])
    sample = buffer.sample()
    assert not torch.isin(sample["index"][:, 0], last).any()
    ending = sample[torch.isin(sample["index"], last)]
    assert ending["next", "discount"].unique().tolist() == [0.5]


def test_a_cut_ends_the_members_that_are_still_running():
    env = CountingEnv(batch_size=(2,))
    data = env.rollout(2).exclude("is_init")
    flags = torch.tensor([[True], [False]]).expand(2, 2, 2, 1)
    team = {"done": flags, "terminated": flags, "truncated": flags & False, "active": ~flags}
    data["next", "team"] = team
    buffer = ReplayBuffer(LazyTensorStorage(9))
    slots = buffer.extend(data)
    buffer.truncate_episodes()
    rows = buffer[slots]
    assert_same(rows[:, 0], data[:, 0])
    found = {name: rows["next", "team", name][1, 1].flatten().tolist() for name in team}
    assert found == {
        "done": [True, True],
        "terminated": [True, False],
        "truncated": [False, True],
        "active": [False, False],
    }


def test_a_cut_leaves_ended_episodes_and_those_of_others_alone():
    data = CountingEnv(batch_size=(3,)).rollout(2)
    data["collector", "traj_ids"] = torch.tensor([[4, 4], [5, 5], [6, 6]])
    data["next", "terminated"][0, 1] = data["next", "done"][0, 1] = True
    buffer = ReplayBuffer(LazyTensorStorage(9))
    buffer.truncate_episodes([4])
    slots = buffer.extend(data)
    buffer.truncate_episodes([4, 6, 7])
    assert buffer[slots]["next", "truncated"].nonzero().tolist() == [[2, 1, 0]]


if __name__ == "__main__":
    torch.set_num_threads(1)  # As under pytest: another number rounds differently.
    resume(Path(sys.argv[1]), sys.argv[2])
