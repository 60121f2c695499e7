"""What `save` takes and `load` gives back."""

import json
import math
import random
import re
import shutil
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from tensordict import TensorDict
from torch import nn

from rlkit.collectors import Collector
from rlkit.data import LazyTensorStorage, PrioritizedSampler, ReplayBuffer
from rlkit.envs import make_env
from rlkit.modules import MLP, Actor
from rlkit.training import Learner, load, read_checkpoint, save

FIXTURE = Path(__file__).parent / "fixtures" / "checkpoint_v1"


class Box:
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def loaded(path, name="box"):
    box = Box()
    load(path, **{name: box})
    return box.state


def assert_same(a, b):
    assert type(a) is type(b)
    if isinstance(a, dict):
        assert_same(list(a.items()), list(b.items()))
    elif isinstance(a, list | tuple):
        for x, y in zip(a, b, strict=True):
            assert_same(x, y)
    elif isinstance(a, torch.Tensor | np.ndarray):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        assert (a == b).all()
    else:
        assert repr(a) == repr(b)


def every_kind():
    grid = torch.arange(6.0).view(2, 3)
    return {
        "tensors": [grid, grid, grid.T, grid[1], grid.bfloat16(), grid > 2, torch.tensor(7)],
        "odd": [torch.zeros(0, 3), torch.ones(1).expand(4), torch.tensor([1j]).conj().clone()],
        "numpy": [np.arange(3, dtype=np.uint64)[::-1], np.float32(0.5), np.array(True)],
        "plain": [None, True, "é", 2**127 + 1, 0.1, -0.0, math.inf, -math.inf, math.nan],
        0: {("a", 1): (1, (2, [])), "tensor": Counter({3: 2})},
    }


def file_of(folder, name):
    return folder / json.loads((folder / "checkpoint.json").read_text())["objects"][name]["file"]


def test_every_kind_of_value_survives(tmp_path):
    save(tmp_path / "a" / "b", box=Box(every_kind()))
    state = loaded(tmp_path / "a" / "b")
    assert_same(state, every_kind())
    assert state["tensors"][0] is state["tensors"][1]


def test_version_1_stays_loadable():
    assert_same(loaded(FIXTURE), every_kind())
    net = nn.Linear(2, 1)
    load(FIXTURE, net=net)
    assert (net.weight.tolist(), net.bias.tolist()) == ([[1.0, 2.0]], [3.0])


def test_training_continues_bit_for_bit(tmp_path):
    def build():
        net = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(), nn.Linear(3, 3))
        net[3].weight = net[0].weight
        adam = torch.optim.Adam(net.parameters(), 0.1)
        return {
            "net": net,
            "adam": adam,
            "steps": torch.optim.lr_scheduler.MultiStepLR(adam, [2, 5]),
            "plateau": torch.optim.lr_scheduler.ReduceLROnPlateau(adam),
            "rng": torch.Generator().manual_seed(int(torch.randint(1000, ()))),
        }

    def train(net, adam, steps, plateau, rng):
        for _ in range(4):
            adam.zero_grad()
            net(torch.randn(5, 3, generator=rng)).square().mean().backward()
            adam.step()
            steps.step()
        return dict(net.state_dict())

    first, second = build(), build()
    train(**first)
    save(tmp_path, **first)
    expected = train(**first)
    load(tmp_path, **second)
    assert_same(train(**second), expected)


def test_a_subset_leaves_the_global_generator_alone(tmp_path):
    save(tmp_path, a=Box(1), b=Box(2))
    first = torch.rand(3)
    assert loaded(tmp_path, "b") == 2
    assert not torch.equal(torch.rand(3), first)
    load(tmp_path, b=Box(), a=Box())
    assert torch.equal(torch.rand(3), first)


def filled_buffer():
    buffer = ReplayBuffer(LazyTensorStorage(2), seed=0)
    buffer.extend(TensorDict(x=torch.ones(2), batch_size=[2]))
    return buffer


def learner():
    return Learner(net := nn.Linear(1, 1), torch.optim.SGD(net.parameters()))


def draws():
    return torch.rand(()).item(), np.random.rand(), random.random()


@pytest.mark.parametrize(
    ("make", "resumes"),
    [
        (lambda: {"actor": nn.Linear(1, 1), "critic": nn.Linear(1, 1)}, False),
        (lambda: {"policy": pendulums().inference_policy()}, False),
        (lambda: {"actor": nn.Linear(1, 1), "demonstrations": filled_buffer()}, False),
        (lambda: {"net": (net := nn.Linear(1, 1)), "sgd": torch.optim.SGD(net.parameters())}, True),
        (lambda: {"net": nn.Linear(1, 1), "rng": torch.default_generator}, True),
        (lambda: {"learner": learner()}, True),
        (lambda: {"collector": pendulums()}, True),
        (lambda: {"env": pendulums().env}, True),
    ],
)
def test_only_a_training_loop_restores_the_global_generators(make, resumes, tmp_path):
    save(tmp_path, **make())
    after_saving, objects = draws(), make()
    states = torch.get_rng_state(), np.random.get_state(), random.getstate()
    undisturbed = draws()
    torch.set_rng_state(states[0]), np.random.set_state(states[1]), random.setstate(states[2])
    load(tmp_path, **objects)
    assert draws() == (after_saving if resumes else undisturbed)


def test_the_default_generator_is_restored_when_it_is_named_in_a_subset(tmp_path):
    save(tmp_path, rng=torch.default_generator, other=Box())
    expected = torch.rand(3)
    load(tmp_path, rng=torch.default_generator)
    assert torch.rand(3).equal(expected)


def test_states_are_read_without_objects(tmp_path):
    save(tmp_path, a=Box(1), b=Box([2]))
    assert read_checkpoint(tmp_path) == {"a": 1, "b": [2]}
    assert read_checkpoint(tmp_path, "b") == {"b": [2]}


def test_a_generator_from_another_device_is_reseeded_with_a_warning(tmp_path):
    save(tmp_path, rng=Box({"device": "cuda", "state": torch.ones(16, dtype=torch.uint8)}))
    generators = [torch.Generator().manual_seed(seed) for seed in (3, 4)]
    for generator in generators:
        with pytest.warns(UserWarning, match="cuda generator"):
            load(tmp_path, rng=generator)
    assert torch.equal(*(torch.rand(3, generator=generator) for generator in generators))


def pendulums(device="cpu"):
    env = make_env("Pendulum-v1", 2, "native", seed=0, device=device, max_episode_steps=5)
    return Collector(env, Actor(MLP(3, 1, []), env.action_spec).to(device), frames_per_batch=6)


@pytest.mark.parametrize("gpu", ["made up", pytest.param("real", marks=pytest.mark.cuda)])
def test_a_gpu_checkpoint_goes_on_on_a_cpu(gpu, tmp_path, monkeypatch):
    first, second = pendulums("cuda" if gpu == "real" else "cpu"), pendulums()
    start = next(iter(first))["observation"][:, 0].cpu()
    state = first.state_dict()
    if gpu == "made up":  # A file names no device, so only the states of generators differ.
        stream = state["env"]["_extra_state"]["rng"] = torch.arange(16, dtype=torch.uint8)
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.cuda, "get_rng_state_all", lambda: [stream])
    save(tmp_path, collector=Box(state))
    monkeypatch.undo()
    load(tmp_path, collector=second)
    seen, expected = (next(iter(each))["observation"].cpu() for each in (second, first))
    torch.testing.assert_close(seen[:, :2], expected[:, :2])
    assert not torch.isclose(seen[:, 2], start).any()  # The next episodes are not the first again.


def test_the_global_generators_of_version_1_load_without_those_of_numpy():
    names = json.loads((FIXTURE / "checkpoint.json").read_text())["objects"]
    draws = []
    for seed in (1, 2):
        torch.manual_seed(seed)
        load(FIXTURE, **{name: Box() for name in names})
        draws.append((torch.rand(()).item(), np.random.rand()))
    assert draws[0][0] == draws[1][0]
    assert draws[0][1] != draws[1][1]


def a_million_transitions(device="cpu"):
    rows = 100_000
    after = {"observation": torch.ones(rows, 17), "reward": torch.ones(rows, 1)}
    data = {"observation": torch.ones(rows, 17), "action": torch.ones(rows, 6), "next": after}
    buffer = ReplayBuffer(LazyTensorStorage(10 * rows, device=device), PrioritizedSampler())
    for _ in range(11):
        buffer.extend(TensorDict(data, [rows]))
    return buffer


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    "make",
    [
        a_million_transitions,
        pytest.param(lambda: a_million_transitions("cuda"), marks=pytest.mark.cuda, id="gpu"),
        pytest.param(lambda: Box(torch.ones(1000).expand(42_000, -1)), id="strided"),
    ],
)
def test_saving_takes_under_a_tenth_more_memory(make, tmp_path):
    def megabytes(name):
        return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1e3

    buffer = make()
    with ThreadPoolExecutor(1) as pool:
        sizes, task = [megabytes("VmRSS")], pool.submit(save, tmp_path, buffer=buffer)
        while not wait([task], timeout=0.005).done:
            sizes.append(megabytes("VmRSS"))
        task.result()
    written = file_of(tmp_path, "buffer").stat().st_size / 1e6
    shutil.rmtree(tmp_path)
    assert written > 164
    assert len(sizes) > 1
    assert max(sizes) - sizes[0] < written / 10


def test_large_strided_and_mapped_tensors_go_into_a_real_safetensors_file(tmp_path):
    mapped = np.memmap(tmp_path / "live", np.float32, "w+", shape=(2, 4_300_000))
    mapped[:] = np.arange(4_300_000)
    state = [torch.from_numpy(mapped), torch.randn(700, 900).T]
    save(tmp_path / "c", box=Box(state))
    assert_same(list(load_file(file_of(tmp_path / "c", "box")).values()), state)
    loaded(tmp_path / "c")[0].zero_()  # must not reach the file
    assert_same(loaded(tmp_path / "c"), state)


@pytest.mark.parametrize(
    "value",
    [
        object(),
        {1},
        b"x",
        np.array(["a"]),
        torch.eye(2).to_sparse(),
        torch.zeros(1, dtype=torch.complex128),
        torch.zeros(1, device="meta"),
    ],
)
def test_other_values_are_refused_by_key_before_anything_is_written(tmp_path, value):
    with pytest.raises(TypeError, match=r"box\['a'\]\[1\] is a"):
        save(tmp_path / "c", good=Box(1), box=Box({"a": [0, value]}))
    assert not (tmp_path / "c").exists()


def test_bad_arguments(tmp_path):
    with pytest.raises(TypeError, match="'step' is a int"):
        save(tmp_path, step=3)
    with pytest.raises(ValueError, match="nothing to save"):
        save(tmp_path)
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        load(tmp_path / "absent", box=Box())
    save(tmp_path, actor=Box(), critic=Box())
    with pytest.raises(KeyError, match=r"Did you mean actor.*holds actor, critic"):
        load(tmp_path, actr=Box())


def test_a_mismatch_rolls_every_object_back(tmp_path):
    def build(width):
        return {"a": nn.Linear(2, 2), "b": nn.Sequential(nn.Linear(2, 2), nn.Linear(2, width))}

    save(tmp_path, **build(3), box=Box(1))
    objects, box = build(4), Box([np.zeros(2)])
    before = [p.clone() for net in objects.values() for p in net.parameters()]
    generator = torch.get_rng_state()
    with pytest.raises(ValueError, match=r"'b' does not fit.*1\.weight"):
        load(tmp_path, box=box, **objects)
    assert_same([p.clone() for net in objects.values() for p in net.parameters()], before)
    assert_same([box.state, torch.get_rng_state()], [[np.zeros(2)], generator])


def test_an_optimiser_of_other_parameters_is_refused(tmp_path):
    save(tmp_path, adam=torch.optim.Adam(nn.Linear(2, 3).parameters()))
    with pytest.raises(ValueError, match=r"'adam' does not fit.*\[4, 2\]"):
        load(tmp_path, adam=torch.optim.Adam(nn.Linear(2, 4).parameters()))


def test_lazy_modules_take_the_saved_shapes(tmp_path):
    net, lazy = nn.Linear(5, 2), nn.LazyLinear(2)
    save(tmp_path, net=net, sgd=torch.optim.SGD(net.parameters()))
    load(tmp_path, net=lazy, sgd=torch.optim.SGD(lazy.parameters()))
    assert torch.equal(lazy.weight, net.weight)
