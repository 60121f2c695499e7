"""`torchrun` on two hosts, which are namespaces that a veth pair joins to each other alone.

As in containers, the hosts have one name and the same paths, but each has a disk, a /dev/shm and
processes of its own. As on Debian, that name stands for 127.0.1.1.
"""

import os
import secrets
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from rlkit.training import SavedRun

ADDRESSES, MACS = ["192.0.2.1", "192.0.2.2"], ["02:00:00:00:00:01", "02:00:00:00:00:02"]
TIMEOUT, SLACK = 8, 30  # The slack is for Python and torchrun to exit on a busy machine.
TRAIN = "train ppo Pendulum-v1 --resume --out"
FLAGS = (
    "--backend native --frames 640 --num-envs 2 --steps 8 --epochs 1 --minibatch-size 8 "
    "--hidden-sizes 8 --max-episode-steps 12 --eval-episodes 1 --curve-points 2 "
    "--checkpoint-seconds 1e-9 --no-compile --no-progress"
)
ENDED, SILENT, UNJOINED = "another rank, which has ended", "has been silent", "could not join"


def ip(command):
    subprocess.run(["ip", *command.split()], check=True, capture_output=True, text=True)


class Hosts:
    def __init__(self, folder, stack):
        self.folder, self.stack = folder, stack
        self.names = [f"rlkit-{secrets.token_hex(4)}" for _ in ADDRESSES]
        self.disks = [folder / f"disk-{host}" for host in (0, 1)]
        for place in folder / "here", *(disk / "tmp" for disk in self.disks):
            place.mkdir(parents=True)
        (folder / "hosts").write_text("127.0.0.1 localhost\n127.0.1.1 twin\n")
        (folder / "nsswitch.conf").write_text("passwd: files\nhosts: files\n")
        for name in self.names:
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
        ip("-n {} link add wire type veth peer name wire netns {}".format(*self.names))
        for name, address, mac in zip(self.names, ADDRESSES, MACS, strict=True):
            ip(f"-n {name} address add {address}/24 dev wire")
            ip(f"-n {name} link set wire address {mac} up")
            ip(f"-n {name} link set lo up")
        subprocess.run(self.on(0, ["true"]), check=True, capture_output=True, text=True)

    def link(self, *, up):
        """A cut link loses every packet and tells nobody, as one behind a switch does."""
        for name, address, mac in zip(self.names, ADDRESSES[::-1], MACS[::-1], strict=True):
            mac = mac if up else "02:00:00:00:00:99"
            ip(f"-n {name} neighbour replace {address} lladdr {mac} dev wire nud permanent")

    def on(self, host, words):
        """The command that runs `words` there. Killing it kills all of the host's processes."""
        here = self.folder / "here"
        steps = [
            ["mount", "-t", "tmpfs", "shm", "/dev/shm"],
            ["mount", "--bind", self.disks[host], here],
            ["mount", "--bind", self.folder / "hosts", "/etc/hosts"],
            ["mount", "--bind", self.folder / "nsswitch.conf", "/etc/nsswitch.conf"],
            ["hostname", "twin"],
            ["cd", here],
            ["exec", "env", f"TMPDIR={here / 'tmp'}", *words],
        ]
        script = " && ".join(shlex.join(map(str, step)) for step in steps)
        apart = ["unshare", "--mount", "--uts", "--ipc", "--pid", "--mount-proc", "--kill-child"]
        return ["ip", "netns", "exec", self.names[host], *apart, "sh", "-c", script]

    def start(self, command, moment=None, host=None):
        """Start `rlkit command` on both, and wait until `host` has stopped at that `moment`."""
        self.link(up=True)
        self.signs, self.launchers = Path(tempfile.mkdtemp(dir=self.folder)), []
        variables = {n: value for n, value in os.environ.items() if "SOCKET_IFNAME" not in n}
        variables["RLKIT_RANK_TIMEOUT"] = str(TIMEOUT)
        for node in 0, 1:
            words = [sys.executable, "-m", "torch.distributed.run", "--nnodes", 2, "--node-rank"]
            words += [node, "--master-addr", ADDRESSES[0], Path(__file__).with_name("host.py")]
            words += [self.signs, moment if node == host else None, *command.split()]
            with (self.signs / f"output {node}").open("w") as log:
                launcher = subprocess.Popen(
                    self.on(node, words), env=variables, stdout=log, stderr=log
                )
            self.launchers.append(self.stack.enter_context(launcher))
            self.stack.callback(launcher.kill)
        give_up = time.monotonic() + 300
        while moment and not (self.signs / "stopped").exists():
            assert self.are_running(), self.output(0) + self.output(1)
            assert time.monotonic() < give_up, self.output(0) + self.output(1)
            time.sleep(0.05)

    def are_running(self):
        return all(launcher.poll() is None for launcher in self.launchers)

    def output(self, host):
        return (self.signs / f"output {host}").read_text()

    def go_on(self):
        (self.signs / "go on").touch()

    def kill(self, host):
        self.launchers[host].kill()
        self.launchers[host].wait()

    def assert_fails(self, host, why):
        assert self.launchers[host].wait(TIMEOUT + SLACK) == 1, self.output(host)
        (error,) = (line for line in self.output(host).splitlines() if "rlkit: error" in line)
        assert why in error

    def assert_succeed(self):
        codes = [launcher.wait(300) for launcher in self.launchers]
        assert codes == [0, 0], self.output(0) + self.output(1)
        assert [self.output(host).count("Mean return") for host in (0, 1)] == [1, 0]

    def joined(self, out):
        """The run's folder as one disk would have it."""
        shutil.copytree(self.disks[0] / out, self.folder / out)
        shutil.copytree(self.disks[1] / out / "ranks", self.folder / out / "ranks")
        return self.folder / out


@pytest.fixture
def hosts(tmp_path):
    with ExitStack() as stack:
        try:
            made = Hosts(tmp_path, stack)
        except (OSError, subprocess.CalledProcessError) as error:
            cause = getattr(error, "stderr", error)
            pytest.skip(f"needs Linux, iproute2 and the right to make namespaces: {cause}")
        yield made


@pytest.mark.slow
def test_a_job_ends_when_it_loses_a_host_or_the_link_and_resumes_exactly(hosts, assert_same_run):
    def saved():
        return SavedRun(hosts.disks[0] / "parts").state["done"]

    hosts.start(f"{TRAIN} whole {FLAGS}")
    hosts.assert_succeed()

    hosts.start(f"{TRAIN} parts {FLAGS}", "all-reduce", host=1)
    hosts.kill(1)
    hosts.assert_fails(0, ENDED)
    assert saved() == 64

    resume = f"{TRAIN} parts"  # From here on, each host reads the settings from its own disk.
    hosts.start(resume, "checkpoint", host=1)
    hosts.link(up=False), hosts.kill(1)  # A power cut.
    hosts.assert_fails(0, SILENT)
    assert saved() == 96

    hosts.start(resume, "checkpoint", host=0)
    hosts.kill(0)
    hosts.assert_fails(1, ENDED)
    assert (saved(), sorted(os.listdir(hosts.disks[1] / "parts/ranks"))) == (128, ["1-4", "1-5"])

    for moment, host, why, frames in [
        ("start", 1, UNJOINED, 128),
        ("joining", 0, UNJOINED, 128),
        ("all-reduce", 1, SILENT, 192),
        ("evaluation", 0, SILENT, 288),
        ("summary", 0, SILENT, 640),
    ]:
        hosts.start(resume, moment, host)
        if moment == "evaluation":  # It may take as long as it likes.
            time.sleep(TIMEOUT + 2)
            assert "rlkit: error" not in hosts.output(1)
        hosts.link(up=False), hosts.go_on()
        hosts.assert_fails(0, why), hosts.assert_fails(1, why)
        assert saved() == frames, moment

    hosts.start(resume)
    hosts.assert_succeed()
    assert_same_run(hosts.joined("whole"), hosts.joined("parts"))
    assert not (hosts.disks[0] / "parts/ranks").exists()
