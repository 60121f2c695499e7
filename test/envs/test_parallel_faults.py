"""What a ParallelEnv says, and what it leaves behind, when things go wrong."""

import ctypes
import gc
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch

from rlkit.envs import GymEnv, ParallelEnv, StepCounter, TransformedEnv
from rlkit.envs.base import scoring

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
slow = partial(pytest.param, marks=pytest.mark.slow)


class Faulty(gymnasium.Env):
    """Counts its steps, and calls `fault` in the second one."""

    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, fault=None, size=1, on_close=None):
        self.observation_space = gymnasium.spaces.Box(0, np.inf, (size,))
        self.fault, self.on_close, self.pid = fault, on_close, os.getpid()

    def reset(self, *, seed=None, options=None):
        self.count = np.zeros(self.observation_space.shape, np.float32)
        return self.count, {}

    def step(self, action):
        self.count = self.count + 1
        if self.count[0] == 2 and self.fault:
            fault, self.fault = self.fault, None
            fault()
        return self.count, 0.0, False, False, {}

    def close(self):
        if self.on_close:
            self.on_close()


def batch(fault=None, *, timeout=60, **options):
    """Six envs in two workers. Env 4, in the middle of the second, has the fault."""
    factories = [lambda i=i: GymEnv(Faulty(fault if i == 4 else None, **options)) for i in range(6)]
    return ParallelEnv(6, factories, 2, start_method="fork", timeout=timeout)


def processes():
    """The parent and the session of every process that is running."""
    found = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, parent, _, session = path.read_text().rpartition(")")[2].split()[:4]
            if state != "Z":
                found[int(path.parent.name)] = int(parent), int(session)
    return found


def descendants(pid):
    table, found = processes(), [pid]
    for ancestor in found:
        found += [child for child, (parent, _) in table.items() if parent == ancestor]
    return set(found[1:])


def gone_in_five_seconds(pids):
    deadline = time.monotonic() + 5
    while (left := set(pids) & processes().keys()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return not left


def holdings():
    """This process's children, descriptors and maps of shared memory."""
    gc.collect()
    maps = Path("/proc/self/maps").read_text().count("/dev/shm/")
    return descendants(os.getpid()), len(os.listdir("/proc/self/fd")), maps


@pytest.fixture(autouse=True)
def _nothing_is_left():
    gc.freeze()  # Makes the collections cheap.
    before = holdings()
    yield
    after = holdings()
    gc.unfreeze()
    assert after == before


def explode():
    raise ZeroDivisionError("no fuel")


def test_an_error_arrives_with_its_type_env_and_traceback_and_a_reset_recovers():
    with TransformedEnv(batch(explode), StepCounter()) as env:
        td = env.step_and_maybe_reset(env.rand_action(env.reset()))[1]
        with pytest.raises(ZeroDivisionError) as caught:
            env.step(env.rand_action(td))
        for part in ("no fuel", "env 4 ", "worker 1 (envs 3 to 5)", "in explode", __file__):
            assert part in str(caught.value)
        for refused in (partial(env.step, td), env.state_dict):
            with pytest.raises(RuntimeError, match="Reset all"):
                refused()
        with pytest.raises(RuntimeError, match="Reset all"):
            env.reset(torch.arange(6) == 4)
        assert env.rollout(3)["next", "observation"].flatten(1).tolist() == [[1, 2, 3]] * 6


def die_with_a_child():
    if os.fork() == 0:  # It keeps the worker's connection open.
        time.sleep(600)
    os._exit(9)


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        (partial(sys.exit, 3), RuntimeError, "exit code 3"),
        (partial(os._exit, 0), RuntimeError, "exit code 0"),
        (die_with_a_child, RuntimeError, "exit code 9"),
        (partial(signal.raise_signal, signal.SIGKILL), RuntimeError, r"SIGKILL \(exit code -9\)"),
        (lambda: ctypes.PyDLL(None).sleep(600), TimeoutError, "timeout of 1 s"),
        slow(partial(signal.raise_signal, signal.SIGSTOP), TimeoutError, "timeout of 1 s"),
    ],
    ids=["exit", "exit 0", "child", "kill", "hang", "stop"],
)
def test_a_death_or_a_hang_names_the_env_and_closes_everything(fault, error, message):
    env = batch(fault, timeout=1 if error is TimeoutError else 60)
    session = os.getsid(env.call("pid")[0])
    with pytest.raises(error, match=f"{message} while in env 4"), scoring(env):
        env.rollout(3)
    assert gone_in_five_seconds(pid for pid, (_, own) in processes().items() if own == session)
    with pytest.raises(RuntimeError, match=f"closed, because worker 1 .*{message}"):
        env.reset()
    env.close()


def test_a_worker_that_was_killed_while_idle_is_named_with_its_envs():
    with batch() as env:
        pid = env.call("pid")[0]
        os.kill(pid, signal.SIGKILL)
        assert gone_in_five_seconds([pid])
        with pytest.raises(RuntimeError, match=r"Worker 0 \(envs 0 to 2\) .*SIGKILL.*-9\)\. All"):
            env.reset()


def test_processes_that_an_env_starts_can_still_be_terminated():
    def terminate_children():
        forked = multiprocessing.get_context("fork").Process(target=time.sleep, args=(5,))
        forked.start()
        with subprocess.Popen(["sleep", "5"]) as launched:
            time.sleep(0.2)
            forked.terminate(), launched.terminate(), forked.join()
        assert forked.exitcode == launched.returncode == -signal.SIGTERM

    with ParallelEnv(1, lambda: GymEnv(Faulty(terminate_children)), start_method="fork") as env:
        assert env.rollout(3).shape == (1, 3)


def test_the_workers_go_if_their_supervisor_is_killed():
    with batch() as env:
        pids = env.call("pid")
        os.kill(supervisor := processes()[pids[0]][0], signal.SIGKILL)
        assert gone_in_five_seconds([supervisor])
        with pytest.raises(RuntimeError, match="supervises the workers has ended"):
            env.reset()
        assert gone_in_five_seconds(pids)


@pytest.mark.parametrize(
    ("factory", "error", "message"),
    [
        (explode, ZeroDivisionError, "no fuel\nIt was raised by env 3"),
        (partial(GymEnv, "CartPole-v7"), ValueError, "no env 'CartPole-v7'"),
        (partial(os._exit, 5), RuntimeError, "exit code 5 while in env 3"),
    ],
)
def test_a_factory_that_fails_is_named(factory, error, message):
    with pytest.raises(error, match=message):
        ParallelEnv(4, [lambda: GymEnv(Faulty())] * 3 + [factory], 2, start_method="fork")


def test_too_little_shared_memory_is_refused_with_the_figures(monkeypatch):
    usage = shutil.disk_usage("/dev/shm")._replace(total=2**22, free=2**21)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(MemoryError, match=r"need 6\.0 MiB of shared memory, .* 2\.0 MiB free"):
        batch(size=2**18)


def test_ctrl_c_in_mid_step_spares_the_workers_and_asks_for_a_reset():
    parent = os.getpid()

    def interrupt():
        signal.raise_signal(signal.SIGINT)
        time.sleep(0.5)  # For the parent to have read the other worker's answer.
        os.kill(parent, signal.SIGINT)
        time.sleep(0.2)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with batch(interrupt) as env:
            td = env.step_and_maybe_reset(env.rand_action(env.reset()))[1]
            with pytest.raises(KeyboardInterrupt):
                env.step(env.rand_action(td))
            with pytest.raises(RuntimeError, match="Reset all"):
                env.step(td)
            assert env.rollout(3)["next", "observation"].flatten(1).tolist() == [[1, 2, 3]] * 6
    finally:
        signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize("trials", [10, slow(300)])
def test_an_interrupt_at_any_moment_leaves_the_env_in_step_or_closed(trials):
    def interrupt(*_):
        raise KeyboardInterrupt

    env, previous = batch(), signal.signal(signal.SIGALRM, interrupt)
    try:
        for delay in np.random.default_rng(0).uniform(1e-5, 3e-3, trials):
            td = env.rand_action(env.reset())
            with suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delay)
                for _ in range(200):  # Python drops an interrupt that comes in a destructor.
                    env.step(td.copy())
            signal.setitimer(signal.ITIMER_REAL, 0)
            try:
                seen = env.step(td.copy())["next", "observation"]
                assert seen.flatten().tolist() == [env.call("count")[0].item()] * 6
            except RuntimeError as error:
                if "Reset all" in str(error):
                    assert env.rollout(2)["next", "observation"].flatten().tolist() == [1, 2] * 6
                elif "closed, because a message" in str(error):
                    env = batch()
                else:
                    raise
    finally:
        signal.signal(signal.SIGALRM, previous)
        env.close()


def test_close_closes_each_env_once_and_frees_the_memory(tmp_path):
    def record():
        with (tmp_path / "closed").open("a") as file:
            file.write("x")

    before = holdings()
    env = batch(size=2**18, on_close=record)
    env.reset()
    assert holdings()[2] > before[2]
    env.close()
    env.close()
    assert holdings() == before
    assert (tmp_path / "closed").read_text() == "x" * 6
    for use in (env.reset, partial(env.call, "pid")):
        with pytest.raises(RuntimeError, match="closed"):
            use()


def test_garbage_collection_ends_the_workers():
    pids = batch().call("pid")
    gc.collect()
    assert not set(pids) & processes().keys()


def test_a_fork_of_the_program_can_neither_use_nor_close_the_workers():
    with batch() as env:
        if (pid := os.fork()) == 0:
            try:
                with pytest.raises(RuntimeError, match="forked"):
                    env.reset()
                env.close()
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(pid, 0)[1] == 0
        assert env.rollout(2)["next", "observation"].max() == 2


SCRIPT = """
import ctypes, multiprocessing, os, sys, torch
from rlkit.envs import EnvBase, ParallelEnv
from rlkit.specs import Bounded, Unbounded

START = 7.0

class Cell(EnvBase):
    def __init__(self):
        super().__init__(Unbounded(1), Bounded(-1.0, 1.0, 1))
    def _reset(self, mask):
        return {"observation": torch.full((1,), START) + 0 * torch.ones(2**20).sum()}
    def _step(self, td):
        os.write(1, b"stuck\\n")
        ctypes.PyDLL(None).sleep(600)  # With the interpreter's lock held.

torch.set_num_threads(2)
torch.ones(2**20).sum()  # Starts OpenMP's threads.
print("top")
env = ParallelEnv(2, Cell, 2, start_method=sys.argv[1] or None)
method = multiprocessing.get_start_method(allow_none=True)
print(env.reset()["observation"].tolist(), method, flush=True)
if sys.argv[2] == "step":
    env.rollout(1)
else:
    os.read(0, 1)
"""


@pytest.mark.parametrize(
    ("source", "start_method", "end"),
    [
        slow("file", "", signal.SIGKILL),
        slow("file", "", signal.SIGINT),
        slow("file", "", None),
        ("command", "fork", signal.SIGKILL),
        slow("command", "", None),
        slow("stdin", "spawn", signal.SIGKILL),
        slow("file", "spawn", None),
    ],
)
def test_a_script_without_a_guard_runs_once_and_leaves_nothing_however_it_ends(
    tmp_path, source, start_method, end
):
    (tmp_path / "script.py").write_text(SCRIPT)
    given = {"file": ["script.py"], "command": ["-c", SCRIPT], "stdin": ["-"]}[source]
    named = set(os.listdir("/dev/shm"))
    with subprocess.Popen(
        [sys.executable, *given, start_method, "step" if end else "return"],
        cwd=tmp_path,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=partial(signal.signal, signal.SIGINT, signal.SIG_DFL),
    ) as script:
        try:
            if source == "stdin":
                script.stdin.write(SCRIPT)
                script.stdin.close()
            expected = ["top\n", "[[7.0], [7.0]] None\n", *["stuck\n"] * (2 if end else 0)]
            assert [script.stdout.readline() for _ in expected] == expected
            started = descendants(script.pid)
            assert len(started) == 3
            maps = "".join(Path(f"/proc/{pid}/maps").read_text() for pid in started)
            assert "/dev/shm/" in maps
            assert not any(f"/dev/shm/{n}" in maps for n in set(os.listdir("/dev/shm")) - named)
            if end:
                os.killpg(script.pid, end)
            script.stdin.close()
            if end != signal.SIGKILL:
                script.wait(60)
            assert gone_in_five_seconds(started)
            assert script.wait() == -(end or 0)
        finally:
            script.kill()


@pytest.mark.slow
def test_a_million_steps_leak_neither_memory_nor_descriptors():
    def usage():
        pages = [int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in pids]
        descriptors = [len(os.listdir(f"/proc/{pid}/fd")) for pid in pids]
        return np.array(pages) * os.sysconf("SC_PAGE_SIZE"), descriptors

    def run(steps):
        for _ in range(steps // 500):
            env.rollout(500, break_when_any_done=False)

    with ParallelEnv(2, partial(GymEnv, "CartPole-v1"), 2) as env:
        pids = [os.getpid(), *descendants(os.getpid())]
        run(10_000)
        memory, descriptors = usage()
        run(1_000_000)
        later_memory, later_descriptors = usage()
    assert later_descriptors == descriptors
    assert (later_memory - memory).max() < 2**22  # A pointer kept on each step would exceed it.
