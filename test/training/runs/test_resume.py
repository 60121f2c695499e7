"""A run that is stopped and resumed, against one that never was."""

import errno
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from rlkit._workers.supervisor import Supervisor
from rlkit.cli import main
from rlkit.recipes.common.registry import find_recipe
from rlkit.training.checkpoints import saving as checkpoint

CARTPOLE, PENDULUM = "CartPole-v1", "Pendulum-v1"
TERMINATE = partial(signal.raise_signal, signal.SIGTERM)
CTRL_C = partial(signal.raise_signal, signal.SIGINT)
ALWAYS = 1e-9  # Seconds between checkpoints.


def train(config, **changes):
    return find_recipe(config.algorithm).train(replace(config, **changes))


def crash():
    raise ZeroDivisionError


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


RECIPES = [
    ("ppo", PENDULUM, {"recurrent": "lstm", "seq_len": 4, "backend": "gymnasium"}),
    ("a2c", CARTPOLE, {}),
    ("reinforce", CARTPOLE, {}),
    ("ppo", CARTPOLE, {"anneal_clip": True}),
    ("dqn", CARTPOLE, {"prioritized": True, "eps_fraction": 1.0, "target_period": 5}),
    ("ddpg", PENDULUM, {"noise": "ou"}),
    ("td3", PENDULUM, {"actor_delay": 3}),
    ("sac", PENDULUM, {"save_buffer": False, "backend": "gymnasium"}),
    ("redq", PENDULUM, {"num_critics": 3}),
    ("mappo", "Navigation-v0", {"backend": "auto"}),
    ("pqn", CARTPOLE, {}),
    ("qmix", "TwoStep-v0", {}),
]
QUICK = ("ppo", "dqn", "sac")
CASES = [
    *(case if case[0] in QUICK else slow(*case) for case in RECIPES),
    ("dqn", CARTPOLE, {"compile": True, "frames": 96}),
    *(slow(name, env, {**changes, "compile": True}) for name, env, changes in RECIPES),
    slow("dqn", CARTPOLE, {"noisy": True, "compile": True}),
    slow("qmix", "mpe2/simple_speaker_listener_v4", {"backend": "auto", "prioritized": True}),
    slow("ppo", "Hopper-v5", {"backend": "gymnasium", "frames": 256}),
    slow("mappo", "mpe2/simple_spread_v4", {"backend": "auto"}),
]


@pytest.mark.parametrize(("algorithm", "env", "changes"), CASES, ids=str)
def test_a_resumed_run_equals_one_that_was_never_stopped(
    tiny, at_frame, assert_same_run, algorithm, env, changes
):
    whole, parts = (tiny(algorithm, env, out, **changes) for out in ("whole", "parts"))
    assert train(whole)["compiled"] == whole.compile
    for frame in (16, 64):  # Before an off-policy update, and after the buffer has wrapped.
        at_frame(frame, TERMINATE)
        with pytest.raises(SystemExit, match="143"):
            train(parts, resume=True)
    at_frame(64, crash)  # It must not start again.
    train(parts, resume=True)
    assert_same_run(whole.out, parts.out)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_run_saves_when_its_workers_get_sigterm_too(tiny, at_frame, assert_same_run, monkeypatch):
    """Slurm and systemd send it to every process of a job."""
    options = {"start_method": "fork", "backend": "gymnasium"}
    whole, parts = (tiny("impala", out=out, **options) for out in ("whole", "parts"))
    train(whole)
    supervisors, start = [], Supervisor.__init__

    def spy(self, *arguments, **keywords):
        start(self, *arguments, **keywords)
        supervisors.append(self.process.pid)

    def terminate_all():
        os.killpg(supervisors[0], signal.SIGTERM)
        TERMINATE()

    monkeypatch.setattr(Supervisor, "__init__", spy)
    at_frame(64, terminate_all)
    with pytest.raises(SystemExit, match="143"):
        train(parts)
    at_frame(64, crash)  # It must not start again.
    train(parts, resume=True)
    assert_same_run(whole.out, parts.out)


def test_the_comparison_notices_a_difference(tiny, assert_same_run):
    first, second = tiny(out="first"), tiny(out="second", lr=1.0001e-3)
    train(first), train(second)
    with pytest.raises(AssertionError):
        assert_same_run(first.out, second.out)


def test_rows_that_span_a_stop_keep_their_episodes(tiny, at_frame, assert_same_run, monkeypatch):
    monkeypatch.setattr("rlkit.training.runs.run._ROWS", 2)
    whole, parts = tiny(out="whole", frames=256), tiny(out="parts", frames=256)
    train(whole)
    at_frame(112, TERMINATE)
    with pytest.raises(SystemExit):
        train(parts)
    train(parts, resume=True)
    assert_same_run(whole.out, parts.out)


@pytest.mark.parametrize("saves", [0, 3])
def test_a_crash_loses_only_what_followed_the_last_checkpoint(
    tiny, at_frame, assert_same_run, capsys, saves
):
    whole, parts = tiny(out="whole"), tiny(out="parts")
    train(whole)
    parts.checkpoint_seconds = ALWAYS if saves else 300
    at_frame(48, lambda: setattr(parts, "checkpoint_seconds", 300))
    at_frame(96, crash)
    with pytest.raises(ZeroDivisionError):
        find_recipe("ppo").train(parts)
    table = Path(parts.out, "metrics.csv")
    assert len(table.read_text().splitlines()) == 1 + 5
    table.write_text(table.read_text().replace(",", ";").replace(".", ","), encoding="utf-16")
    train(parts, resume=True)
    assert ("after 48 frames" in capsys.readouterr().err) == bool(saves)
    assert_same_run(whole.out, parts.out)


def test_a_crash_in_the_final_evaluation_loses_nothing(tiny, assert_same_run, monkeypatch):
    whole, parts = (tiny("dqn", out=out, save_buffer=False) for out in ("whole", "parts"))
    train(whole)
    with monkeypatch.context() as patch:
        patch.setattr("rlkit.training.runs.run.play", lambda *arguments: crash())
        with pytest.raises(ZeroDivisionError):
            train(parts)
    train(parts, resume=True)
    assert_same_run(whole.out, parts.out)


def test_a_finished_run_is_left_alone_or_made_longer(tiny, assert_same_run):
    steady = {"anneal_lr": False, "final_entropy": 0.5}  # Schedules would stretch.
    whole, parts = (tiny("sac", out=out, buffer_size=1000, **steady) for out in ("whole", "parts"))
    summary = train(parts, frames=64)
    before = files(parts.out)
    assert train(parts, frames=64, resume=True) == summary
    assert files(parts.out) == before
    train(parts, resume=True), train(whole)
    assert_same_run(whole.out, parts.out)
    assert json.loads(Path(parts.out, "config.json").read_text())["frames"] == 128


def test_room_for_a_longer_run_does_not_change_what_is_learned(tiny, run_contents):
    learners = []
    for kept in (False, True):
        changes = {"save_buffer": kept, "prioritized": True, "buffer_size": 100_000}
        train(config := tiny("dqn", out=str(kept), **changes))
        learners.append(run_contents(config.out)["checkpoint", "learner"])
    assert learners[0] == learners[1]


def test_a_run_without_its_buffer_cannot_be_made_longer(tiny):
    train(config := tiny("dqn", frames=32, save_buffer=False))
    with pytest.raises(ValueError, match="save_buffer"):
        train(config, frames=64, resume=True)


@pytest.fixture
def stopped(tiny, at_frame):
    at_frame(48, CTRL_C)
    with pytest.raises(KeyboardInterrupt):
        train(config := tiny(seed=3))
    return config


def test_the_printed_command_continues_with_the_saved_settings(
    capsys, stopped, tiny, assert_same_run
):
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    program, _, rest = capsys.readouterr().err.splitlines()[-1].strip().partition(" train ")
    assert program in ("rlkit", f"{sys.executable} -m rlkit")
    arguments = ["train", *rest.split()]
    moved = Path(stopped.out).rename(stopped.out + "-moved")
    arguments[arguments.index(stopped.out)] = str(moved)
    assert main([*arguments, "--seed", "3", "--backend", "auto"]) == 0
    train(whole := tiny(out="whole", seed=3))
    assert_same_run(whole.out, moved)


def test_conflicts_are_refused_by_name_and_change_nothing(stopped, capsys):
    before = files(stopped.out)
    for arguments, message in [
        ("ppo CartPole-v1 --resume --lr 0.5", "lr is 0.001, not 0.5"),
        ("ppo CartPole-v1 --resume --seed 0", "seed is 3, not 0"),
        ("ppo CartPole-v1 --resume --frames 64", "frames is 128, not 64"),
        ("ppo CartPole-v1 --resume --hidden-sizes 4 4", "hidden_sizes is [8], not [4, 4]"),
        ("ppo CartPole-v1 --resume --backend gymnasium", "backend is 'native'"),
        ("a2c CartPole-v1 --resume", "the algorithm ppo"),
        ("ppo Acrobot-v1 --resume", "the env CartPole-v1"),
        ("ppo CartPole-v1", "pass --resume"),
    ]:
        assert main(["train", *arguments.split(), "--out", stopped.out]) == 1
        assert message in capsys.readouterr().err
    assert files(stopped.out) == before


def test_a_damaged_checkpoint_is_refused_and_the_logs_stay(stopped):
    for file in Path(stopped.out, "checkpoint").glob("*.safetensors"):
        file.write_bytes(file.read_bytes()[:-1])
    before = files(stopped.out)
    with pytest.raises(ValueError, match="damaged"):
        train(stopped, resume=True, frames=256)
    assert files(stopped.out) == before


def test_resume_needs_a_folder_that_is_a_run(tiny, tmp_path):
    with pytest.raises(ValueError, match="--resume needs --out"):
        train(tiny(), out=None, resume=True)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="not an empty folder"):
        train(tiny(out=""), resume=True)
    assert os.listdir(tmp_path) == ["notes.txt"]


def test_a_second_ctrl_c_stops_at_once_but_a_second_sigterm_does_not(tiny, at_frame):
    at_frame(32, lambda: (CTRL_C(), CTRL_C()))
    with pytest.raises(KeyboardInterrupt):
        train(config := tiny())
    assert not Path(config.out, "checkpoint").exists()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    at_frame(32, lambda: (TERMINATE(), TERMINATE()))
    with pytest.raises(SystemExit):
        train(config, resume=True)
    assert Path(config.out, "checkpoint").exists()


def test_the_programs_own_handler_runs_after_the_save(tiny, at_frame):
    config, saved = tiny(), []

    def handler(number, frame):
        saved.append(Path(config.out, "checkpoint").exists())

    previous = signal.signal(signal.SIGTERM, handler)
    at_frame(32, TERMINATE)
    with pytest.raises(SystemExit):
        train(config)
    assert (saved, signal.signal(signal.SIGTERM, previous)) == ([True], handler)


def test_a_run_works_off_the_main_thread(tiny):
    with ThreadPoolExecutor() as pool:
        assert pool.submit(train, tiny(frames=32)).result()["frames"] == 32


def test_a_full_disk_costs_a_checkpoint_but_not_the_run(tiny, at_frame, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    write = checkpoint.write_tensors
    at_frame(16, lambda: monkeypatch.setattr(checkpoint, "write_tensors", full))
    at_frame(32, lambda: monkeypatch.setattr(checkpoint, "write_tensors", write))
    with pytest.warns(UserWarning, match="Training goes on.*No space"):
        assert train(tiny(frames=48, checkpoint_seconds=ALWAYS))["frames"] == 48


def test_a_folder_has_one_process_until_that_is_killed(tiny, at_frame, assert_same_run):
    fork = multiprocessing.get_context("fork")
    whole, parts, waiting = tiny(out="whole"), tiny(out="parts", resume=True), fork.Event()
    train(whole)
    at_frame(48, lambda: (waiting.set(), time.sleep(60)))
    first = fork.Process(target=train, args=[parts], kwargs={"checkpoint_seconds": ALWAYS})
    first.start()
    try:
        assert waiting.wait(60)
        before = files(parts.out)
        with pytest.raises(FileExistsError, match="Another process is training"):
            train(parts)
        assert files(parts.out) == before
    finally:
        first.kill(), first.join()
    at_frame(48, lambda: None)
    train(parts)
    assert_same_run(whole.out, parts.out)


def test_envpool_says_once_that_episodes_restart(tiny, at_frame):
    pytest.importorskip("envpool")
    config = tiny("dqn", backend="envpool", resume=True, checkpoint_seconds=ALWAYS)
    at_frame(48, TERMINATE)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with pytest.raises(SystemExit):
            train(config)
        assert train(config)["frames"] == 128
    assert ["episodes" in str(w.message) for w in caught if w.category is UserWarning] == [True]


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        "ppo Hopper-v5 --frames 20000 --backend gymnasium",
        "sac Pendulum-v1 --frames 6000 --buffer-size 1000 --backend native",
    ],
)
def test_a_compiled_run_survives_signals_in_new_processes(tmp_path, assert_same_run, arguments):
    command = [sys.executable, "-m", "rlkit", "train", *arguments.split(), "--resume"]
    command += ["--no-progress", "--eval-episodes", "2", "--checkpoint-seconds", "0.2", "--out"]
    subprocess.run([*command, tmp_path / "whole"], check=True)
    table = tmp_path / "parts" / "metrics.csv"
    rows = len((tmp_path / "whole" / "metrics.csv").read_text().splitlines())
    for share, number, status in [(0.3, signal.SIGTERM, 143), (0.6, signal.SIGKILL, -9)]:
        with subprocess.Popen([*command, table.parent]) as process:
            while process.poll() is None and _lines(table) < share * rows:
                time.sleep(0.01)
            process.send_signal(number)
        assert process.returncode == status
    subprocess.run([*command, table.parent], check=True)
    assert json.loads((table.parent / "summary.json").read_text())["compiled"]
    assert_same_run(tmp_path / "whole", table.parent)


def _lines(path):
    try:
        return path.read_text().count("\n")
    except FileNotFoundError:
        return 0
