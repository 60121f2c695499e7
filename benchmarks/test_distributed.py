"""Two ranks of PPO on HalfCheetah, one core each, beside two independent runs on those cores.

Every process collects as many frames and makes as many updates in both cases, so the time of the
independent runs over that of the ranks is the share of their speed that the ranks reach. The time
is that of training in the slower process: starting, compiling and evaluation are left out.
"""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest

from benchmarks.harness.conditions import count_only, now, sized

BATCHES = sized(20, 1)
FRAMES, UPDATES = BATCHES * 2048, BATCHES * 160  # Of each process.

pytestmark = pytest.mark.benchmark(group="PPO on HalfCheetah, two processes")


def rendezvous():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}


def start(core, out, frames, seed, variables):
    command = [sys.executable, "-m", "rlkit", "train", "ppo", "HalfCheetah-v5", "--no-progress"]
    command += ["--eval-episodes", "1", "--frames", str(frames), "--seed", str(seed), "--out", out]
    return subprocess.Popen(
        command,
        env=os.environ | variables,
        stdout=subprocess.DEVNULL,
        preexec_fn=lambda: os.sched_setaffinity(0, [core]),
    )


@pytest.mark.parametrize("case", ["ranks", "independent"])
def test_two_processes(benchmark, case, tmp_path_factory):
    pytest.importorskip("envpool")
    if not hasattr(os, "sched_getaffinity") or len(cores := sorted(os.sched_getaffinity(0))) < 2:
        pytest.skip("needs two cores that it can pin processes to")

    def train():
        folder, began, job = tmp_path_factory.mktemp("runs"), now(), rendezvous()
        with ExitStack() as stack:
            processes = []
            for index, core in enumerate((cores[0], cores[-1])):
                if case == "ranks":
                    variables = job | {"WORLD_SIZE": "2", "RANK": str(index)}
                    process = start(core, folder / "job", 2 * FRAMES, 100, variables)
                else:
                    process = start(core, folder / str(index), FRAMES, 100 + index, {})
                processes.append(stack.enter_context(process))
                stack.callback(process.kill)
            assert [process.wait() for process in processes] == [0, 0]
        summaries = [json.loads(path.read_text()) for path in folder.glob("*/summary.json")]
        count_only(max(each["train_seconds"] for each in summaries), since=began)
        return summaries

    summaries = benchmark.pedantic(train, rounds=3)
    assert sum(each["frames"] for each in summaries) == 2 * FRAMES
    assert {(each["updates"], each["compiled"]) for each in summaries} == {(UPDATES, True)}
