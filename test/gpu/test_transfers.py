"""What crosses between the host and a device, and devices without float64."""

from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rlkit import _devices
from rlkit.collectors import Collector
from rlkit.data import LazyTensorStorage, ReplayBuffer
from rlkit.envs import (
    ClipAction,
    ObservationNorm,
    PendulumEnv,
    RewardSum,
    TransformedEnv,
    VecNorm,
    make_env,
)
from rlkit.modules import MLP, StochasticActor, ValueOperator
from rlkit.objectives import GAE, ClipPPOLoss
from rlkit.recipes import dqn, ppo, sac
from rlkit.training import Learner

each_device = pytest.mark.parametrize(
    "device", ["meta", pytest.param("cuda", marks=pytest.mark.cuda)]
)


class Watch(TorchDispatchMode):
    """Counts the transfers "up" and "down", and notes operators that leave float64 on a device."""

    def __init__(self):
        super().__init__()
        self.transfers, self.wide = Counter(), set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        given, made = ([t for t in tree_leaves(x) if torch.is_tensor(t)] for x in (args, result))
        if any(t.dtype == torch.float64 and not t.is_cpu for t in made):
            self.wide.add(str(op))
        if op is torch.ops.aten._local_scalar_dense.default:
            self.transfers["down"] += not given[0].is_cpu
        elif made and any(t.is_cpu != made[0].is_cpu and (t.ndim or made[0].is_cpu) for t in given):
            self.transfers["down" if made[0].is_cpu else "up"] += 1
        return result


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_arrays_of_any_kind_survive_the_trip(device):
    rng = np.random.default_rng(0)
    arrays = {
        "flags": rng.random((3, 1)) < 0.5,
        "strided": rng.random((4, 6))[::2, ::3],
        "number": np.array(7),
        "empty": np.zeros((2, 0), np.float32),
        "image": rng.integers(256, size=(3, 5), dtype=np.uint8),
        "half": rng.random(3).astype(np.float16),
    }
    there = _devices.upload(arrays, torch.device(device))
    expected = {key: torch.tensor(array, device=device) for key, array in arrays.items()}
    torch.testing.assert_close(there, expected, rtol=0, atol=0)
    for key, array in _devices.download(there).items():
        np.testing.assert_array_equal(array, arrays[key], strict=True)


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1"])
def test_a_simulator_costs_one_transfer_each_way_a_step(name, monkeypatch):
    env = make_env(name, 4, "gymnasium", max_episode_steps=20).to("cuda")
    env = TransformedEnv(env, RewardSum(), VecNorm(["observation", "reward"]))
    actor = StochasticActor(MLP(*env.observation_spec["observation"].shape, 2), env.action_spec)
    batches = iter(Collector(env, actor.cuda(), frames_per_batch=4 * 50, compile="strict"))
    next(batches)
    with Watch() as watch:
        batch = next(batches)
    resets = int(batch["next", "done"].any(0).sum())
    assert resets >= 2
    # The episodes of a batch are numbered on the host, and a reset sends its observations.
    assert watch.transfers == {"down": 50 + 1, "up": 50 + 1 + resets}


@each_device
def test_a_storage_sends_its_slots_once_for_all_keys(device):
    storage = LazyTensorStorage(10, device=device)
    rows = {(name,): torch.zeros(3, 2, device=device) for name in "abcde"}
    with Watch() as watch:
        storage.write(np.array([9, 0, 1]), rows)
        storage.read(np.array([1, 9]), list(rows))
    assert watch.transfers == {"up": 2}


@pytest.mark.cuda
def test_samples_from_a_gpu_equal_those_from_the_host():
    steps = PendulumEnv(batch_size=2, max_episode_steps=9).rollout(30, break_when_any_done=False)
    samples = []
    for device in ("cpu", "cuda"):
        storage = LazyTensorStorage(50, device=device)
        buffer = ReplayBuffer(storage, None, 8, seed=0, n_step=3, gamma=0.9, device="cuda")
        buffer.extend(steps.to(device))
        samples.append([buffer.sample_stacks(4)[0].leaves, buffer.sample().to_dict()])
    torch.testing.assert_close(*samples)


@each_device
def test_a_recipe_keeps_its_buffer_on_the_device_if_it_fits(device, monkeypatch):
    monkeypatch.setattr("rlkit.data.buffers.memory.free_on", lambda device: 1e6)

    def kept_on(size):
        config = sac.defaults("Pendulum-v1", buffer_size=size)
        env = config.make_training_env()
        config.device = device
        buffer = config.make_buffer(env)
        assert buffer.device.type == device
        return buffer.storage.device.type

    assert (kept_on(10_000), kept_on(20_000)) == (device, "cpu")  # A row has 35 bytes.


@each_device
def test_parts_need_no_float64_on_a_device_that_lacks_it(device, monkeypatch):
    def wide_operators():
        env = PendulumEnv(batch_size=2)
        norms = ObservationNorm([0.0] * 3, 2.0), VecNorm(["observation", "reward"])
        env = TransformedEnv(env, ClipAction(), *norms)
        actor, critic = StochasticActor(MLP(3, 2), env.action_spec), ValueOperator(MLP(3, 1))
        loss = ClipPPOLoss(actor, critic)
        with Watch() as watch:
            loss.to(device)
            batch = env.to(device).rollout(4, actor, break_when_any_done=False)
            GAE(gamma=0.9, lmbda=0.9, value_network=critic).to(device)(batch)
        with watch:
            learner = Learner(loss, torch.optim.Adam(loss.parameters()))
            update = learner._update
            update.refresh()
            outputs, gradients = update.gradients(batch)
            update.apply_traced(gradients, outputs["grad_norm",], 1.0)
        return watch.wide

    assert wide_operators()
    monkeypatch.setattr(_devices, "WITHOUT_FLOAT64", {device})
    assert wide_operators() == set()


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("recipe", "env", "settings"),
    [
        (ppo, "Pendulum-v1", {"steps": 16, "minibatch_size": 16, "rnd": True}),
        (sac, "Pendulum-v1", {"init_random_frames": 48, "batch_size": 8, "n_step": 3}),
        (dqn, "CartPole-v1", {"init_random_frames": 48, "batch_size": 8, "prioritized": True}),
    ],
)
def test_recipes_need_none_either(recipe, env, settings, tmp_path, monkeypatch):
    monkeypatch.setattr(_devices, "WITHOUT_FLOAT64", {"cuda"})
    settings = settings | {"frames": 64, "num_envs": 2, "max_episode_steps": 10, "compile": False}
    quiet = {"eval_episodes": 1, "progress": False, "out": str(tmp_path), "backend": "gymnasium"}
    with Watch() as watch:
        summary = recipe.train(recipe.defaults(env, device="cuda", **settings, **quiet))
    assert (watch.wide, summary["updates"] > 0) == (set(), True)
