import contextlib
import errno
import json
import math
import os
import shutil
import signal
import sys
import threading
from collections import Counter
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
from rlkit.training.checkpoints.saving import load, save

FIXTURE = Path(__file__).parent / "fixtures" / "checkpoint_v1"
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and resource limits")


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


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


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


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_saving_a_million_transitions_takes_under_a_tenth_more_memory(tmp_path):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    rows = 100_000
    after = {"observation": torch.ones(rows, 17), "reward": torch.ones(rows, 1)}
    data = {"observation": torch.ones(rows, 17), "action": torch.ones(rows, 6), "next": after}
    buffer = ReplayBuffer(LazyTensorStorage(10 * rows), PrioritizedSampler())
    for _ in range(11):
        buffer.extend(TensorDict(data, [rows]))
    sizes = [resident()]

    def watch(frame, event, function):
        if event == "c_call" and function.__name__ == "write":
            sizes.append(resident())

    sys.setprofile(watch)
    try:
        save(tmp_path, buffer=buffer)
    finally:
        sys.setprofile(None)
    written = file_of(tmp_path, "buffer").stat().st_size
    shutil.rmtree(tmp_path)
    assert written > 164e6
    assert len(sizes) > 150
    assert max(sizes) - sizes[0] < written / 10


def test_large_strided_and_mapped_tensors_stream_into_a_real_safetensors_file(tmp_path):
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


@pytest.mark.parametrize("name", ["notes.txt", "checkpoint.json", "model.safetensors"])
def test_foreign_folders_and_files_are_refused(tmp_path, name):
    (tmp_path / name).write_text("{}")
    for path in (tmp_path, tmp_path / name):
        with pytest.raises(FileExistsError, match=name):
            save(path, box=Box(1))
    assert contents(tmp_path) == {name: b"{}"}


def test_saving_again_removes_only_the_old_checkpoint(tmp_path):
    save(tmp_path, box=Box(1), other=Box(1))
    (tmp_path / "mine.safetensors").write_text("mine")
    save(tmp_path, box=Box(2))
    assert loaded(tmp_path) == 2
    assert len(contents(tmp_path)) == 4  # manifest, box, generator and the user's file
    assert (tmp_path / "mine.safetensors").read_text() == "mine"


@pytest.mark.parametrize("harm", ["truncate", "flip", "delete", "cut manifest", "edit manifest"])
def test_damage_is_refused_by_name_and_can_be_saved_over(tmp_path, harm):
    save(tmp_path, a=Box(1), b=Box([torch.ones(9), "text"]))
    file = tmp_path / "checkpoint.json" if "manifest" in harm else file_of(tmp_path, "b")
    data = file.read_bytes()
    file.write_bytes(
        {"flip": data[:-1] + b"x", "edit manifest": data.replace(b"text", b"tent")}.get(
            harm, data[:-4]
        )
    )
    if harm == "delete":
        file.unlink()
    a = Box(0)
    with pytest.raises(ValueError, match=f"damaged.*{file.name}"):
        load(tmp_path, a=a, b=Box())
    assert a.state == 0
    save(tmp_path, box=Box(3))
    assert (loaded(tmp_path), len(contents(tmp_path))) == (3, 3)


def test_a_newer_version_is_neither_loaded_nor_replaced(tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "c")
    file = folder / "checkpoint.json"
    file.write_text(file.read_text().replace('"version": 1', '"version": 2'))
    before = contents(folder)
    for call in (load, save):
        with pytest.raises(ValueError, match="version 2"):
            call(folder, box=Box())
    assert contents(folder) == before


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


@posix
def test_a_full_disk_leaves_the_previous_checkpoint(tmp_path):
    import resource

    save(tmp_path, box=Box(1))
    before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    for state in (torch.ones(100_000), "x" * 400_000):  # fails in the tensors, then the manifest
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
        try:
            with pytest.raises(OSError, match="unharmed") as caught:
                save(tmp_path, box=Box(state))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert caught.value.errno == errno.EFBIG
        assert contents(tmp_path) == before


def save_until(point, stop, folder, **objects):
    """Save, calling `stop` just before the call to the file system that has number `point`."""
    calls = iter(range(10**6))
    names = {"mkdir", "open", "write", "flush", "fsync", "replace", "unlink"}

    def watch(frame, event, function):
        if event == "c_call" and function.__name__ in names and next(calls) == point:
            stop()

    sys.setprofile(watch)
    try:
        save(folder, **objects)
    finally:
        sys.setprofile(None)


def killed(point, folder, **objects):
    child = os.fork()
    if not child:
        try:
            save_until(point, lambda: os.kill(os.getpid(), signal.SIGKILL), folder, **objects)
        finally:
            os._exit(0)
    return os.WIFSIGNALED(os.waitpid(child, 0)[1])


def interrupted(point, folder, **objects):
    try:
        save_until(point, lambda: signal.raise_signal(signal.SIGINT), folder, **objects)
    except KeyboardInterrupt:
        return True
    return False


def out_of_space(point, folder, **objects):
    full = []

    def fail():
        full.append(OSError(errno.ENOSPC, "No space left on device"))
        raise full[0]

    with contextlib.suppress(OSError):
        save_until(point, fail, folder, **objects)
    return bool(full)


@posix
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("stopped", [killed, interrupted, out_of_space])
def test_a_save_stopped_at_any_point_leaves_one_whole_checkpoint(tmp_path, stopped):
    def boxes(value):
        return {"a": Box(torch.full((300_000,), value)), "b": Box(torch.full((3,), value))}

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    found = []
    while True:
        save(tmp_path, **boxes(1.0))
        assert len(list(tmp_path.iterdir())) == 4
        if not stopped(len(found), tmp_path, **boxes(2.0)):
            break
        objects = boxes(0.0)
        load(tmp_path, **objects)
        (value,) = torch.cat([box.state for box in objects.values()]).unique().tolist()
        found.append(value)
    signal.signal(signal.SIGINT, handler)
    # A save survives some errors, such as a folder that cannot be synced.
    assert found == sorted(found) or stopped is out_of_space
    assert found.count(1.0) > 15
    assert found.count(2.0) > 3


@posix
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_what_a_killed_first_save_left_can_be_saved_over(tmp_path):
    assert killed(8, tmp_path, box=Box(torch.ones(3)))
    assert contents(tmp_path)
    save(tmp_path, box=Box(2))
    assert (loaded(tmp_path), len(contents(tmp_path))) == (2, 3)


@posix
def test_concurrent_saves_and_loads_see_whole_checkpoints(tmp_path):
    def saver(value):
        for _ in range(10):
            save(tmp_path, box=Box(torch.full((1000,), value)), other=Box())

    saver(0)
    threads = [threading.Thread(target=saver, args=(value,)) for value in (1, 2)]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        assert len(loaded(tmp_path).unique()) == 1
    assert loaded(tmp_path)[0] in (1, 2)
