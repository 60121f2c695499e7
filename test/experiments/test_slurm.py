import getpass
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from rlkit.cli import main
from rlkit.experiments import compare, slurm
from rlkit.training import SavedRun

pytest.importorskip("submitit")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="they fork, and send signals")

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1
MailProg=/bin/true
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes={host} Default=YES
"""


@pytest.fixture
def line(mine, tiny):
    return ["sweep", "mine.py", "CartPole-v1", "--out", "out", "--slurm", "--no-check", *tiny]


@pytest.fixture
def no_slurm(monkeypatch):
    monkeypatch.setattr(slurm.shutil, "which", lambda _: None)


@pytest.fixture
def cluster(monkeypatch, until):
    """A Slurm of one node. Its daemons listen on the address of the host's name."""
    path = f"{os.environ['PATH']}:/usr/sbin"
    programs = [shutil.which(name, path=path) for name in ("munged", "slurmctld", "slurmd")]
    host = socket.gethostname()
    if not (all(programs) and shutil.which("sbatch") and os.geteuid() == 0):
        pytest.skip("needs root, and Debian's slurm-wlm and munge")
    if socket.gethostbyname(host) != "127.0.0.1":
        pytest.skip("needs a host whose name stands for 127.0.0.1")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # Short, for a socket.
        with (
            socket.create_server(("127.0.0.1", 0)) as a,
            socket.create_server(("127.0.0.1", 0)) as b,
        ):
            ports = a.getsockname()[1], b.getsockname()[1]
        facts = {"host": host.partition(".")[0], "user": getpass.getuser()}
        (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, ports=ports, **facts))
        monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        (folder / "munge.key-file").write_bytes(os.urandom(64))

        def start(*command):
            daemon = stack.enter_context(subprocess.Popen(command))
            stack.callback(daemon.terminate)

        files = ("socket", "key-file", "pid-file", "seed-file")
        start(programs[0], "--foreground", "--force", *(f"--{n}={folder}/munge.{n}" for n in files))
        until((folder / "munge.socket").exists, 20)
        start(programs[1], "-D")
        start(programs[2], "-D")
        until(lambda: ask("sinfo", "--noheader", "--format=%t") == ["idle"], 60)
        yield
        ask("scancel", "--me")
        until(lambda: not ask("squeue", "--noheader"), 60)


def ask(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.split()


def assert_resumed(turns, first_process):
    """No turn was lost or repeated, and another process took the last."""
    assert [frames for *_, frames in turns] == [16, 32, 48, 64]
    assert turns[0][0] == first_process != turns[-1][0]


def log_of_seed_0():
    (log,) = Path("out").glob("sweep-logs/*seed0*.log")
    return log


@pytest.mark.slow
def test_a_job_of_the_local_executor_saves_is_requeued_and_resumes(
    no_slurm, line, turns, held, in_background
):
    Path("hold-0").touch()
    process = in_background([*line, "--seeds", "0", "--grid", "fault=none,error", "--jobs", "1"])
    (run,) = held(1)
    os.kill(run, signal.SIGUSR2)
    Path("hold-0").unlink()
    assert os.waitstatus_to_exitcode(os.waitpid(process, 0)[1]) == 1
    assert_resumed(turns()[:4], run)
    found = compare("out")
    assert [row.runs for row in found.results] == [1]
    assert ["blew up" in reason for reason in found.left_out.values()] == [True]


@pytest.mark.slow
def test_a_sweep_on_a_real_slurm_is_followed_again_and_requeued(
    cluster, line, turns, held, in_background
):
    Path("hold-0").touch()
    line += ["--seeds", "0", "1", "--slurm-options", '{"partition": "all", "time": 30}']
    first, (run,) = in_background(line), held(1)
    os.kill(first, signal.SIGKILL)
    second, job = in_background(line), log_of_seed_0().with_suffix(".job").read_text()
    # As Slurm warns of the time limit. It reaches the run a moment after the command returns.
    ask("scancel", "--signal=USR2", job)
    time.sleep(2)
    Path("hold-0").unlink()
    assert os.waitpid(second, 0)[1] == 0
    assert "Restarts=1" in ask("scontrol", "show", "job", job)
    assert len({file.read_text().split("_")[0] for file in Path("out").glob("*/*.job")}) == 1
    assert_resumed([turn for turn in turns() if turn[2] == 0], run)
    assert len(SavedRun(Path("out", log_of_seed_0().stem)).starts) == 2
    assert [row.runs for row in compare("out").results] == [2]


def test_a_cluster_gets_each_run_once_with_its_cores(line, monkeypatch, capsys):
    """Its commands are scripts: they run nothing, and the queue is a file."""
    scripts = {"sbatch": 'cat "$1" >> submitted; echo job 7', "squeue": "cat queue", "srun": ""}
    Path("bin").mkdir()
    for name, script in scripts.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{script}\n")
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').resolve()}:{os.environ['PATH']}")
    line += ["--seeds", "0", "1", "--threads", "3", "--device", "cuda", "--jobs", "1"]
    line += ["--slurm-options", '{"partition": "long"}']
    Path("queue").write_text("7_0\n7_1\n")
    with monkeypatch.context() as patch:
        patch.setattr(slurm.time, "sleep", lambda s: s < 5 or signal.default_int_handler(2, None))
        assert [main(line), main(line)] == [130, 130]
    assert capsys.readouterr().err.count("To end them: scancel 7") == 2
    submitted = Path("submitted").read_text()
    wanted = ["array=0-1%1", "cpus-per-task=3", "gpus-per-node=1", "partition=long", "signal=USR2"]
    assert [submitted.count(f"#SBATCH --{each}") for each in wanted] == [1] * 5

    Path("queue").write_text("")
    monkeypatch.setattr(slurm, "_POLL_SECONDS", 0)
    assert main(line) == 1
    assert "Job 7_1 ended before the run did" in capsys.readouterr().err
    assert Path("submitted").read_text().count("--array") == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ('{"partiton": "a"}', "Did you mean partition"),
        ('{"time": "1:00:00"}', "number of minutes"),
        ('{"nodes": 2}', "one task"),
        ("[1]", "JSON object"),
    ],
)
def test_bad_options_are_refused(line, capsys, options, message):
    assert main([*line, "--slurm-options", options]) == 1
    assert message in capsys.readouterr().err
    assert not Path("out").exists()
