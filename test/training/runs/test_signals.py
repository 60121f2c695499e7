"""The signals with which terminals and schedulers end a run."""

import multiprocessing
import os
import signal
import sys
from functools import partial
from pathlib import Path

import pytest

from rlkit._workers.supervisor import Supervisor
from rlkit.recipes import impala, ppo
from rlkit.training import SavedRun

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="forks, and needs these signals"),
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"),
]


@pytest.fixture
def handle():
    """`handle(number, handler)` sets a handler for one test."""
    previous = {}
    yield lambda number, handler: previous.setdefault(number, signal.signal(number, handler))
    for number, handler in previous.items():
        signal.signal(number, handler)


@pytest.mark.parametrize("name", ["HUP", "QUIT", "USR1", "USR2", "XCPU", "ALRM"])
def test_a_signal_that_would_end_the_process_saves_first(tiny, at_frame, handle, name):
    handle(number := getattr(signal, f"SIG{name}"), signal.SIG_DFL)
    at_frame(32, partial(signal.raise_signal, number))
    with pytest.raises(SystemExit, match=str(128 + number)):
        ppo.train(config := tiny())
    assert (SavedRun(config.out).state["done"], signal.getsignal(number)) == (32, signal.SIG_DFL)


def test_workers_outlive_a_warning_to_the_whole_job(tiny, at_frame, monkeypatch):
    groups, start = [], Supervisor.__init__

    def spy(self, *arguments, **keywords):
        start(self, *arguments, **keywords)
        groups.append(self.process.pid)

    monkeypatch.setattr(Supervisor, "__init__", spy)
    at_frame(
        32, lambda: (os.killpg(groups[0], signal.SIGUSR1), signal.raise_signal(signal.SIGUSR1))
    )
    with pytest.raises(SystemExit):
        impala.train(config := tiny("impala", start_method="fork"))
    assert SavedRun(config.out).state.items() >= {"done": 32, "failure": None}.items()


def test_a_run_saves_although_its_terminal_has_closed(tiny, at_frame):
    config, (ours, theirs) = tiny(progress=True), os.openpty()

    def hang_up():
        os.close(ours)
        signal.raise_signal(signal.SIGHUP)
        print("An env that prints.", flush=True)

    def main():
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        for descriptor, name in (1, "stdout"), (2, "stderr"):
            setattr(sys, name, os.fdopen(os.dup2(theirs, descriptor), "w"))
        released.wait()
        ppo.train(config)

    at_frame(32, hang_up)
    fork = multiprocessing.get_context("fork")
    released, process = fork.Event(), fork.Process(target=main)
    process.start()
    os.close(ours), os.close(theirs), released.set()
    process.join(60)
    assert (process.exitcode, SavedRun(config.out).state["done"]) == (129, 32)


def test_a_handler_that_requeues_runs_after_the_save_even_behind_sigterm(tiny, at_frame, handle):
    """These are submitit's handlers, and the signals of a job that Slurm preempts."""
    config, saved = tiny(), []

    def requeue(number, frame):
        saved.append(SavedRun(config.out).state["done"])
        sys.exit(-1)

    handle(signal.SIGUSR2, requeue), handle(signal.SIGTERM, lambda *_: None)
    at_frame(32, lambda: [signal.raise_signal(n) for n in (signal.SIGTERM, signal.SIGUSR2)])
    with pytest.raises(SystemExit, match="-1"):
        ppo.train(config)
    assert saved == [32]


def test_a_signal_that_the_program_gives_another_meaning_does_not_end_the_run(
    tiny, at_frame, handle
):
    config, seen = tiny(frames=48), []

    def note(number, frame):
        seen.append((number, Path(config.out, "checkpoint").exists()))

    (
        handle(signal.SIGUSR1, note),
        handle(signal.SIGALRM, note),
        handle(signal.SIGHUP, signal.SIG_IGN),
    )
    numbers = signal.SIGUSR1, signal.SIGALRM, signal.SIGHUP
    at_frame(16, lambda: [signal.raise_signal(number) for number in numbers])
    assert ppo.train(config)["frames"] == 48
    assert seen == [(signal.SIGALRM, False), (signal.SIGUSR1, True)]
