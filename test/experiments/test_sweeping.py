import os
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch

from rlkit._workers.supervisor import Supervisor
from rlkit.cli import main
from rlkit.cli import sweep as command
from rlkit.data import save_dataset
from rlkit.envs import GymEnv
from rlkit.experiments import compare, processes, sweep
from rlkit.experiments.jobs import plan
from rlkit.recipes import a2c, impala, ppo, sac
from rlkit.training import SavedRun

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="they fork, and send signals")


def folders(out="out"):
    return sorted(file.parent for file in Path(out).glob("*/config.json"))


def is_alive(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.fixture
def planned(monkeypatch):
    """The jobs that a command would run."""

    def parse(line):
        found = []

        def only_plan(*arguments):
            found.extend(plan(*arguments))
            return []

        monkeypatch.setattr("rlkit.experiments.sweeping.plan", only_plan)
        command.run(line.split() if isinstance(line, str) else line)
        return found

    return parse


# Planning


@pytest.mark.parametrize(
    ("entry", "values"),
    [
        ("lr=3e-4,1e-3,0.001", [3e-4, 1e-3]),
        ("hidden-sizes=[64,64],(32,),16,8 8", [(64, 64), (32,), (16,), (8, 8)]),
        ("max_grad_norm=None,0.5", [None, 0.5]),
        ("anneal_lr=true,False", [True, False]),
        ("recurrent=None,gru", [None, "gru"]),
        ("wrappers=[],[m:A,m:B]", [(), ("m:A", "m:B")]),
        ('env_kwargs={},{"a": [1, 2], "b": "},/"}', [{}, {"a": [1, 2], "b": "},/"}]),
        ("compile=True,False", [True, False]),
    ],
)
def test_grid_values_of_every_type(planned, entry, values):
    jobs = planned(["ppo", "A-v0", "--seeds", "0", "--grid", entry])
    assert [job.given[entry.partition("=")[0].replace("-", "_")] for job in jobs] == values


def test_a_setting_goes_to_the_algorithms_that_have_it(planned):
    Path("c.toml").write_text("gamma = 0.5\nlr = 1\nseed = 7\nout = 'there'")
    jobs = planned("ppo,sac A-v0 --lr 2 --config c.toml --tau 0.5 --grid epochs=1,2 --grid steps=3")
    shared = {"env": "A-v0", "seed": 7, "gamma": 0.5, "lr": 2, "steps": 3}
    assert [(job.recipe, job.given) for job in jobs] == [
        ("ppo", shared | {"epochs": 1}),
        ("ppo", shared | {"epochs": 2}),
        ("sac", shared | {"tau": 0.5}),
    ]
    assert {job.folder.parent for job in jobs} == {Path("there")}


def test_folders_are_safe_and_distinct_for_any_name():
    envs = ["a/b", "a:b", "A:B", "../..", "-", "é" * 300, "x" * 300 + "1", "x" * 300 + "2"]
    grid = {"env_kwargs": [{"p": "/"}, {"p": "\\"}]}
    jobs = plan([ppo], envs, [0, 1], grid, {}, Path("out"))
    assert len({job.folder.name.lower() for job in jobs}) == len(envs) * 4
    assert all(re.fullmatch(r"out/\w[\w.=+-]{,130}", str(job.folder), re.ASCII) for job in jobs)
    assert [job.given["seed"] for job in jobs] == [0] * 16 + [1] * 16


def test_runs_share_the_cores_that_this_process_may_use(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {2, 3, 5})
    (one,), (two,) = (plan([r], ["A-v0"], [0], {}, {}, Path("out")) for r in (a2c, impala))
    (four,) = plan([sac], ["A-v0"], [0], {}, {"threads": 4}, Path("out"))
    cases = [
        (one, [one] * 2),
        (one, [one] * 3),
        (two, [one]),
        (two, [two]),
        (four, []),
        (four, [one]),
    ]
    assert [processes.has_room(*case, None) for case in cases] == [True, False] * 3
    assert [processes.has_room(four, [four] * n, 2) for n in (1, 2)] == [True, False]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "Name the algorithms"),
        ("ppo", "Name an env"),
        ("ppo sac A-v0", "commas"),
        ("ppo, A-v0", "empty part"),
        ("ppo,sca A-v0", "Did you mean sac"),
        ("broken.py A-v0", "no Config"),
        ("ppo A-v0 --grid gama=1,2", "--grid gama=1,2 .* Did you mean gamma"),
        ("ppo A-v0 --grid lr=1,fast", "--grid lr=1,fast .* must be a number"),
        ("ppo A-v0 --grid epochs=1,2.5", "whole number"),
        ("ppo A-v0 --grid lr=1,-1", "lr must be positive"),
        ("ppo A-v0 --grid lr", "with its values"),
        ("ppo A-v0 --grid lr=1 lr=2", "once"),
        ("ppo A-v0 --grid hidden_sizes=[1,2", "unclosed"),
        ("ppo A-v0 --grid seed=1,2", "--seeds"),
        ("ppo A-v0 --grid lr=1,2 --lr 3", "both"),
        ("ppo A-v0 --grid num_envs=1,10000000", "num_envs"),
        ("ppo,sac A-v0 --gama 1", "Did you mean --gamma"),
        ("ppo A-v0 --seeds -1", "at least 0"),
        ("ppo A-v0 --jobs 0", "jobs"),
        (f"ppo A-v0 --grid lr={'1,' * 50}1 gamma={'1,' * 50}1", "at most 10,000"),
        ("ppo A-v0 --slurm-options {}", "needs --slurm"),
        ("ppo CartPole-v1,CartPool-v1", "CartPool-v1 cannot start"),
        ("td3 CartPole-v1", "td3-CartPole-v1 cannot start"),
        ("ppo CartPole-v1 --grid lmbda=2", "lmbda"),
        ("ppo CartPole-v1 --init-from nowhere", "nowhere"),
        ("bc CartPole-v1 --dataset nowhere", "nowhere"),
    ],
)
def test_bad_input_is_refused_before_anything_starts(capsys, arguments, message):
    Path("broken.py").touch()
    assert main(["sweep", *arguments.split(), "--out", "out", "--backend", "gymnasium"]) != 0
    assert re.search(message, capsys.readouterr().err)
    assert not Path("out").exists()


# Running


def test_the_same_command_trains_only_what_is_new(mine, tiny, turns, capsys):
    def trained(*flags):
        Path("turns").write_text("")
        assert main(["sweep", "mine.py", "CartPole-v1", "--out", "out", *tiny, *flags]) == 0
        assert {runs for _, runs, _, _ in turns()} <= {1}, "A process had seen another run."
        return len({process for process, *_ in turns()})

    assert trained("--seeds", "0", "--lr", "0.01") == 1
    assert "Next: rlkit compare out" in capsys.readouterr().out
    assert trained("--seeds", "0", "--lr", "0.01", "--checkpoint-seconds", "5") == 0
    assert trained("--seeds", "0", "1", "--grid", "lr=0.01,0.002") == 3
    mine.write_text(f"# A comment.\n{mine.read_text()}")
    assert trained("--seeds", "0", "1") == 0
    mine.write_text(f"{mine.read_text()}\nCHANGE = 1")
    assert trained("--seeds", "0") == 1
    assert sorted(row.runs for row in compare("out").results) == [1, 2, 2]

    capsys.readouterr()
    assert main(["sweep", "mine.py", "CartPole-v1", "--out", "out", *tiny, "--eval-episodes", "2"])
    assert "eval_episodes=1, but this sweep asks for 2" in capsys.readouterr().err


@pytest.mark.filterwarnings("default:.*Mind the gap")
def test_a_run_that_raises_or_crashes_fails_alone(mine, tiny, capsys):
    line = ["sweep", "mine.py", "CartPole-v1", "--out", "out", "--seeds", "0", "--no-check", *tiny]
    assert main([*line, "--progress", "--grid", "fault=error,SIGSEGV,SIGKILL,warning"]) == 1
    err = capsys.readouterr().err
    assert "1 of 4 runs finished, 3 failed" in err
    assert err.count("Mind the gap") == 1
    found = compare("out")
    assert [row.variant for row in found.results] == ["mine.py, fault=warning"]
    for fault, cause in [("error", "blew up"), ("SIGSEGV", "by SIGSEGV"), ("SIGKILL", "memory")]:
        assert re.search(f"\n  .*fault={fault}.*{cause}", err)
        assert re.search(f"Left out: .*fault={fault}.* failed: .*{cause}", str(found))
    (log,) = Path("out").glob("sweep-logs/*error*.log")
    assert 'raise ZeroDivisionError("The plant blew up")' in log.read_text()
    Path("mended").touch()
    assert main([*line, "--fault", "error"]) == 0
    assert len(compare("out").left_out) == 2


def test_runs_die_with_their_sweep_and_then_resume(mine, tiny, turns, held, until, in_background):
    Path("hold-0").touch()
    line = ["sweep", "mine.py", "CartPole-v1", "--seeds", "0", "--no-check", *tiny]
    process, (run,) = in_background([*line, "--checkpoint-seconds", "1e-9"]), held(1)
    os.kill(process, signal.SIGKILL)
    until(lambda: not is_alive(run))
    Path("hold-0").unlink()
    assert main(line) == 0
    assert [frames for *_, frames in turns()] == [16, 32, 32, 48, 64]


def test_short_runs_of_rlkits_own_code_share_a_process_to_the_same_effect(tiny, monkeypatch):
    started = []
    monkeypatch.setattr(processes, "Supervisor", lambda *a: started.append(a) or Supervisor(*a))
    line = ["ppo", "Pendulum-v1", *tiny]
    assert (
        main(["sweep", *line, "--seeds", "0", "1", "--out", "out", "--jobs", "1", "--no-check"])
        == 0
    )
    assert main(["train", *line, "--seed", "1", "--out", "alone"]) == 0
    first, second, alone = (SavedRun(each).summary() for each in [*folders(), "alone"])
    assert first["eval_return"] != second["eval_return"] == alone["eval_return"]
    assert len(started) == 1


@pytest.mark.slow
def test_a_sweep_that_is_killed_twice_gives_the_table_of_an_unbroken_one(
    mine, tiny, turns, held, until, in_background
):
    line = ["sweep", "mine.py", "CartPole-v1,Pendulum-v1", "--grid", "lr=0.01,0.1", *tiny]
    line += ["--seeds", "0", "1", "2", "--jobs", "2", "--no-check", "--out"]
    assert main([*line, "whole"]) == 0
    for seed in 1, 2:
        Path(f"hold-{seed}").touch()
        saving = ["--checkpoint-seconds", "1e-9"] * (seed == 2)
        process, runs = in_background([*line, "broken", *saving]), held(2)
        os.kill(process, signal.SIGKILL)
        until(lambda runs=runs: not any(map(is_alive, runs)))
        Path(f"hold-{seed}").unlink()
    reasons = sorted(compare("broken").left_out.values())
    assert reasons == ["has not finished"] * 2 + ["has not started"] * 2
    Path("turns").write_text("")
    assert main([*line, "broken"]) == 0
    assert len(turns()) == 2 * 3 + 2 * 4, "Two runs go on from their first turn."
    whole, broken = compare("whole"), compare("broken")
    assert len({row.iqm for row in whole.results}) > 3
    assert str(whole) == str(broken)
    assert [row.iqm for row in whole.results] == [row.iqm for row in broken.results]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_runs_and_starts_no_more(mine, tiny, held, until, in_background, number):
    Path("hold-0").touch()
    line = ["sweep", "mine.py", "CartPole-v1", "--out", "out", "--jobs", "1", "--no-check", *tiny]
    process = in_background(line)
    held(1)
    os.kill(process, number)
    (log,) = Path("out").glob("sweep-logs/*seed0*.log")
    until(lambda: "saving" in log.read_text())
    Path("hold-0").unlink()
    assert os.waitstatus_to_exitcode(os.waitpid(process, 0)[1]) == 128 + number
    assert [SavedRun(folder).state["done"] for folder in folders()] in ([32], [48])
    assert list(Path("out").glob("sweep-logs/*.failed")) == []


def test_a_second_ctrl_c_stops_at_once(mine, tiny, held, until, in_background):
    Path("hold-0").touch()
    process = in_background(
        ["sweep", "mine.py", "CartPole-v1", "--seeds", "0", "--no-check", *tiny]
    )
    (run,) = held(1)
    os.kill(process, signal.SIGINT)
    (log,) = Path("runs/sweep").glob("sweep-logs/*.log")
    until(lambda: "saving" in log.read_text())
    os.kill(process, signal.SIGINT)
    assert os.waitstatus_to_exitcode(os.waitpid(process, 0)[1]) == 130
    until(lambda: not is_alive(run))


def test_an_edit_during_a_sweep_does_not_reach_its_runs(mine, tiny, held, in_background):
    Path("hold-0").touch()
    line = ["sweep", "mine.py", "CartPole-v1", "--seeds", "0", "1", "--jobs", "1", *tiny]
    process = in_background([*line, "--out", "out", "--no-check"])
    held(1)
    mine.write_text(mine.read_text().replace("0.002", "0.5"))
    Path("hold-0").unlink()
    assert os.waitpid(process, 0)[1] == 0
    assert [row.runs for row in compare("out").results] == [2]


def test_offline_recipes_take_datasets_for_tasks():
    for name in "one", "two":
        save_dataset(GymEnv("CartPole-v1").rollout(100, break_when_any_done=False), name)
    small = {"updates": 2, "hidden_sizes": (4,), "compile": False, "progress": False}
    small["estimate_updates"] = 2
    outcomes = sweep("iql", seeds=[0], grid={"dataset": ["one", "two"]}, check=False, **small)
    assert [each.error for each in outcomes] == [None, None]
    scores = [(row.task, row.iqm.value) for row in compare("runs").results[:2]]
    assert scores == [
        (n, o.summary["estimated_return"]) for n, o in zip(("one", "two"), outcomes, strict=True)
    ]


def test_a_replaced_dataset_is_trained_on_anew_and_compared_apart():
    small = {"updates": 2, "estimate_updates": 2, "hidden_sizes": (4,), "compile": False}
    first, second = (GymEnv("Pendulum-v1").rollout(20) for _ in range(2))
    for data, runs in (first, 1), (first, 1), (second, 2):
        shutil.rmtree("log", ignore_errors=True)
        save_dataset(data, "log")
        (outcome,) = sweep("bc", seeds=[0], dataset="log", out="out", check=False, **small)
        assert outcome.error is None
        assert len(list(Path("out").glob("*/summary.json"))) == runs
    assert len({row.task for row in compare("out").results if "log" in row.task}) == 2


def test_a_process_that_has_used_threads_is_not_forked(monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.delitem(sys.modules, "polars", raising=False)
    one, two = plan([ppo], ["A-v0"], [0], {"threads": [1, 2]}, {}, Path("out"))
    assert [processes._can_fork(one), processes._can_fork(two)] == [True, False]
    monkeypatch.setitem(sys.modules, "polars", object())
    assert not processes._can_fork(one)


@pytest.mark.parametrize("threads", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_an_env_of_the_callers_own_in_a_fork_and_in_a_new_interpreter(threads):
    def make():
        import gymnasium

        return gymnasium.make("CartPole-v1", max_episode_steps=3)

    small = {"frames": 16, "steps": 8, "num_envs": 2, "eval_episodes": 1, "compile": False}
    (outcome,) = sweep(a2c, make, seeds=[0], threads=threads, check=False, **small)
    assert (outcome.error, outcome.summary["eval_return"]) == (None, 3)


def test_a_grid_overrides_a_file_of_settings(planned):
    Path("settings.toml").write_text("lr = 0.5\nepochs = 3")
    jobs = planned("ppo CartPole-v1 --seeds 0 --config settings.toml --grid lr=0.1,0.2")
    assert [(job.given["lr"], job.given["epochs"]) for job in jobs] == [(0.1, 3), (0.2, 3)]
