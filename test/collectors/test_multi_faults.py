"""How a MultiCollector is saved, and what it says and leaves behind when things go wrong."""

import gc
import os
import shutil
import signal
import sys
import time
import warnings
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictSequential
from torch import nn

from rlkit.collectors import Collector, MultiCollector
from rlkit.data import LazyTensorStorage, ReplayBuffer
from rlkit.envs import GymEnv, TransformedEnv, VecNorm, make_env
from rlkit.modules import MLP, GRUModule, StochasticActor
from rlkit.specs import Bounded, Unbounded
from rlkit.testing import CountingEnv, CountingGymEnv, assert_same
from rlkit.training import load, save

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
multi = partial(MultiCollector, start_method="fork", timeout=60)
ordered_modes = pytest.mark.parametrize("sync", [True, False])
IDS = "collector", "traj_ids"


def take(collector, batches=1):
    return torch.cat(list(islice(collector, batches)), -1)


def is_running(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def gone_in_five_seconds(pids):
    deadline = time.monotonic() + 5
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.02)
    return not any(map(is_running, pids))


def holdings():
    """This process's descriptors and maps of shared memory."""
    return len(os.listdir("/proc/self/fd")), Path("/proc/self/maps").read_text().count("/dev/shm/")


def pendulums(seed, workers=2, backend="gymnasium", **options):
    def factory():
        raw = make_env("Pendulum-v1", 2, backend, max_episode_steps=7)
        return TransformedEnv(raw, VecNorm(["observation", "reward"]))

    torch.manual_seed(seed)
    head = StochasticActor(MLP(4, 2, [4]), Bounded(-1.0, 1.0, (1,)), in_keys=["features"])
    actor = TensorDictSequential(GRUModule(3, 4), head)
    return multi(workers, factory, actor, frames_per_batch=6 * workers, **options)


def learn(collector, batches):
    """Batches, with a change of the weights after every other one that depends on the data."""
    found = []
    for batch in islice(collector, batches):
        found.append(batch)
        if collector.frames // collector.frames_per_batch % 2:
            next(collector.policy.parameters()).data.add_(batch["action"].mean())
    return torch.cat(found, -1)


@pytest.mark.parametrize(
    ("before", "options"),
    [
        (3, {}),
        (0, {"init_random_frames": 20}),
        pytest.param(2, {"compile": "strict"}, marks=pytest.mark.slow),
        (3, {"sync": False, "queue_size": 2, "init_random_frames": 66}),
        pytest.param(4, {"sync": False}, marks=pytest.mark.slow),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_resumed_collector_equals_one_that_was_never_saved(before, options, tmp_path):
    with pendulums(0, **options) as unbroken:
        expected = learn(unbroken, before + 4)[:, 3 * before :]
    with pendulums(0, **options) as first, pendulums(1, **options) as second:
        if before:
            learn(first, before)
        save(tmp_path / "saved", collector=first)
        learn(second, 2)
        load(tmp_path / "saved", collector=second)
        for collector in (first, second):
            assert_same(learn(collector, 4), expected)
            assert collector.frames == unbroken.frames
            assert collector.policy_version == unbroken.policy_version


def test_out_of_order_no_step_is_lost_or_repeated_by_a_resume(tmp_path):
    factories = [partial(CountingEnv, 999, start=1000 * i) for i in range(2)]
    options = {"frames_per_batch": 3, "total_frames": 60, "sync": False, "in_order": False}
    with multi(2, factories, **options) as collector:
        batches = list(islice(collector, 7))
        save(tmp_path / "saved", collector=collector)
    with multi(2, factories, **options) as collector:
        load(tmp_path / "saved", collector=collector)
        batches += collector
    data = torch.cat(batches, -1)
    assert data.numel() == collector.frames == 60
    for worker in range(2):
        own = data["observation"][data["collector", "worker"] == worker].flatten() - 1000 * worker
        assert own.tolist() == list(range(len(own)))


@pytest.mark.parametrize("sync", [pytest.param(True, marks=pytest.mark.slow), False])
def test_episodes_that_cannot_be_restored_are_cut_in_the_buffer(sync, tmp_path):
    pytest.importorskip("envpool")
    make = partial(pendulums, backend="envpool", sync=sync)
    buffer = ReplayBuffer(LazyTensorStorage(99))
    with make(0) as collector:
        slots = buffer.extend(before := take(collector))
        save(tmp_path / "saved", collector=collector, buffer=buffer)
    with make(1) as collector:
        load(tmp_path / "saved", collector=collector, buffer=buffer)
        with pytest.warns(UserWarning, match="could not be restored") as caught:
            after = take(collector, 2)
    assert sum("could not be restored" in str(each.message) for each in caught) == 1
    assert buffer[slots]["next", "truncated"][..., 0].tolist() == [[False, False, True]] * 4
    assert after["is_init"][:, 0].all()
    assert not torch.isin(after[IDS], before[IDS]).any()
    assert collector.frames == 36


def test_a_checkpoint_that_does_not_fit_changes_nothing(tmp_path):
    with pendulums(0, sync=False) as twin:
        take(twin)
        save(tmp_path / "extra", collector=twin, extra=nn.Linear(1, 1))
        expected = take(twin, 4)[:, 3:]
    save(tmp_path / "single", collector=Collector(CountingEnv(), frames_per_batch=1))
    with pendulums(0, sync=False) as collector:
        take(collector, 2)
        with pytest.raises(ValueError, match="a single process"):
            load(tmp_path / "single", collector=collector)
        with pytest.raises(ValueError, match="'extra' does not fit"):
            load(tmp_path / "extra", collector=collector, extra=nn.Linear(2, 1))
        state = collector.state_dict()
        state["workers"][1]["env"] = CountingEnv().state_dict()
        with pytest.raises(ValueError, match="In worker 1"):
            collector.load_state_dict(state)
        assert_same(take(collector, 3), expected)


class Faulty(CountingGymEnv):
    """Calls `fault` once, in its fifth step."""

    def __init__(self, fault=None):
        super().__init__(10**6)
        self.fault, self.pid = fault, os.getpid()

    def step(self, action):
        if self.count == 4 and self.fault:
            fault, self.fault = self.fault, None
            fault()
        return super().step(action)


def faulty(fault=None, policy=None, **options):
    factories = [lambda: GymEnv(Faulty()), lambda: GymEnv(Faulty(fault))]
    return multi(2, factories, policy, frames_per_batch=4, **options)


def explode():
    raise ZeroDivisionError("no fuel")


@pytest.mark.parametrize("options", [{}, {"sync": False, "queue_size": 4}], ids=str)
def test_an_error_comes_in_its_turn_with_its_origin_and_then_episodes_start_anew(options):
    with faulty(explode, **options) as collector:
        before = take(collector, 2)
        with pytest.raises(ZeroDivisionError, match=r"(?s)no fuel.*In worker 1:.*in explode"):
            take(collector)
        with pytest.warns(UserWarning, match="new episodes start"):
            after = take(collector, 2)
    assert before["observation"].equal(after["observation"])
    assert not torch.isin(after[IDS], before[IDS]).any()
    assert collector.frames == 16


@pytest.mark.filterwarnings("ignore:.*new episodes start")
@pytest.mark.parametrize(
    "options", [{}, {"sync": False, "queue_size": 2}, {"sync": False, "in_order": False}], ids=str
)
def test_ids_and_is_init_tell_exactly_which_steps_follow_each_other(options):
    batches, errors = [], 0
    with faulty(explode, **options) as collector:
        while not errors or len(batches) < errors + 6:
            try:
                batches.append(take(collector))
            except ZeroDivisionError:
                errors = len(batches) + 1
    data = torch.cat(batches, -1)
    assert data["is_init"][..., 0].equal(data["observation"][..., 0] == 0)
    for episode in data[IDS].unique():
        own = data[IDS] == episode
        assert data["observation"][own].flatten().tolist() == list(range(own.sum()))
        assert own.any(-1).sum() == 1
        assert (
            "worker" not in data["collector"] or data["collector", "worker"][own].diff().eq(0).all()
        )
    assert data["is_init"].sum() == len(data[IDS].unique()) > 2


@pytest.mark.parametrize("sync", [pytest.param(True, marks=pytest.mark.slow), False])
@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        (partial(sys.exit, 3), RuntimeError, "ended with exit code 3"),
        (partial(signal.raise_signal, signal.SIGKILL), RuntimeError, "was killed by SIGKILL"),
        (partial(time.sleep, 600), TimeoutError, "gave no answer within the timeout of 2 s"),
    ],
    ids=["exit", "kill", "hang"],
)
def test_a_death_or_a_hang_is_named_and_closes_everything(fault, error, message, sync):
    collector = faulty(fault, sync=sync, timeout=2 if error is TimeoutError else 60)
    pids = collector.env.call("pid")
    with pytest.raises(error, match=f"Worker 1 {message}"):
        take(collector, 3)
    assert gone_in_five_seconds(pids)
    with pytest.raises(RuntimeError, match=f"closed, because worker 1 {message}"):
        take(collector)
    collector.close()


def test_a_caller_that_takes_longer_than_the_timeout_is_no_hang():
    with faulty(sync=False, queue_size=3, timeout=1) as collector:
        take(collector)
        time.sleep(1.2)
        assert take(collector, 5)["observation"][:, -1].tolist() == [[11]] * 2


@pytest.mark.parametrize("changed", [False, True])
def test_after_ctrl_c_it_goes_on_but_never_with_old_weights(changed):
    parent, action = os.getpid(), torch.tensor(0)

    def interrupt():
        time.sleep(0.5)  # For the parent to have read the other worker's answer.
        os.kill(parent, signal.SIGINT)
        time.sleep(0.2)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with faulty(interrupt, lambda td: td.set("action", action)) as collector:
            take(collector, 2)
            with pytest.raises(KeyboardInterrupt):
                take(collector)
            action.fill_(changed)
            with warnings.catch_warnings(action="ignore"):
                batch = take(collector)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert (batch["action"] == changed).all()
    assert batch["observation"][..., 0].tolist() == [[0, 1] if changed else [4, 5]] * 2


@ordered_modes
@pytest.mark.filterwarnings("ignore:The env is not where")
@pytest.mark.parametrize("trials", [15, pytest.param(300, marks=pytest.mark.slow)])
def test_an_interrupt_at_any_moment_leaves_it_in_step_or_closed(sync, trials):
    def interrupt(*_):
        raise KeyboardInterrupt

    weight = torch.zeros(())

    def policy(td):
        return td.set("action", torch.tensor(0)).set("weight", weight)

    collector, previous = faulty(None, policy, sync=sync), signal.signal(signal.SIGALRM, interrupt)
    try:
        for delay in np.random.default_rng(0).uniform(1e-5, 5e-3, trials):
            with suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delay)
                for _ in islice(collector, 50):  # Python drops an interrupt in a destructor.
                    weight.add_(1)
                signal.setitimer(signal.ITIMER_REAL, 0)
            assert torch.is_grad_enabled()
            weight.add_(1)
            try:
                data = take(collector, 4)
            except RuntimeError as error:
                if "closed, because a message" not in str(error):
                    raise
                collector.close()
                collector = faulty(None, policy, sync=sync)
                data = take(collector, 4)
            assert (data["observation"][..., 0].diff() == 1)[data[IDS].diff() == 0].all()
            assert (data["weight"][:, 0 if sync else 4 :] == weight).all()
    finally:
        signal.signal(signal.SIGALRM, previous)
        collector.close()


def test_closing_with_large_unread_batches_leaves_nothing():
    def factory():
        env = CountingEnv(observation_spec=Unbounded(2**18))
        env.pid = os.getpid()
        return env

    gc.collect()
    before = holdings()
    collector = multi(2, factory, frames_per_batch=4, sync=False, queue_size=3)
    pids, batch = collector.env.call("pid"), take(collector, 6)
    assert holdings()[1] >= before[1] + 3
    collector.close()
    collector.close()
    assert not any(map(is_running, pids))
    assert holdings() == before
    assert batch["observation"][0, :, -1].tolist() == [0, 1, 2] * 4
    for use in (partial(take, collector), collector.state_dict, partial(collector.env.call, "pid")):
        with pytest.raises(RuntimeError, match="closed"):
            use()


def test_dropping_it_ends_the_workers():
    pids = faulty().env.call("pid")
    gc.collect()
    assert not any(map(is_running, pids))


def test_the_workers_go_when_the_parent_is_killed():
    read, write = os.pipe()
    if (parent := os.fork()) == 0:
        try:
            collector = faulty(partial(time.sleep, 600), sync=False)
            os.write(write, " ".join(map(str, collector.env.call("pid"))).encode())
            take(collector, 2)
            signal.raise_signal(signal.SIGKILL)
        finally:
            os._exit(1)
    os.close(write)
    pids = os.read(read, 99).split()
    os.close(read)
    assert os.waitstatus_to_exitcode(os.waitpid(parent, 0)[1]) == -signal.SIGKILL
    assert len(pids) == 2
    assert gone_in_five_seconds(list(map(int, pids)))


def test_without_room_in_shared_memory_batches_are_pickled(monkeypatch):
    usage = shutil.disk_usage("/dev/shm")._replace(total=2**22, free=2**20)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    factory = partial(CountingEnv, 99, observation_spec=Unbounded(2**18))
    with (
        multi(2, factory, frames_per_batch=2, sync=False) as collector,
        pytest.warns(UserWarning, match=r"need 4\.0 MiB of shared memory.*pickled"),
    ):
        assert take(collector, 5)["observation"][..., -1].tolist() == [list(range(5))] * 2
