"""Two ranks beside two independent runs: `python -m benchmarks.harness.ranks [COMMIT...]`.

Both train PPO on HalfCheetah with a core for each process. Every process collects as many frames
and makes as many updates, so the time of the independent runs over that of the ranks is the share
of their speed that the ranks reach. The time is that of training in the slower process: starting,
compiling and evaluation are left out. The working tree and the commits take turns.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from benchmarks.harness.commits import unpack
from benchmarks.harness.turns import ROOT, duration, table_row

CASES = "ranks", "independent"
FRAMES, UPDATES = 2048, 160  # Of a batch.
# The work does not follow a commit's defaults.
COMMAND = (
    "-m rlkit train ppo HalfCheetah-v5 --backend envpool --num-envs 8 --steps 256 --epochs 10 "
    "--minibatch-size 128 --recompute-advantage --hidden-sizes 64 64 --eval-episodes 1 "
    "--no-progress"
)


def train(case, batches, source=ROOT):
    """The seconds that two processes take for so many batches each, with the rlkit in `source`."""
    cores = sorted(os.sched_getaffinity(0))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    with ExitStack() as stack:
        folder, processes = Path(stack.enter_context(tempfile.TemporaryDirectory())), []
        for index, core in enumerate((cores[0], cores[-1])):
            frames, seed, out, variables = batches * FRAMES, 100 + index, folder / str(index), {}
            if case == "ranks":
                frames, seed, out = 2 * frames, 100, folder / "job"
                variables = job | {
                    "GLOO_SOCKET_IFNAME": "lo",
                    "WORLD_SIZE": "2",
                    "RANK": str(index),
                }
            flags = ["--frames", str(frames), "--seed", str(seed), "--out", out]
            process = subprocess.Popen(
                [sys.executable, *COMMAND.split(), *flags],
                cwd=source,  # `-m` looks there first.
                env=os.environ | variables,
                stdout=subprocess.DEVNULL,
                preexec_fn=lambda core=core: os.sched_setaffinity(0, [core]),
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        assert [process.wait() for process in processes] == [0, 0]
        summaries = [json.loads(path.read_text()) for path in folder.glob("*/summary.json")]
    assert sum(each["frames"] for each in summaries) == 2 * batches * FRAMES
    assert {(each["updates"], each["compiled"]) for each in summaries} == {
        (batches * UPDATES, True)
    }
    return max(each["train_seconds"] for each in summaries)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commits", nargs="*")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batches", type=int, default=20, help="of each process, in a round")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        sources = {"Working tree": ROOT}
        for commit in arguments.commits:
            sources[commit] = unpack(commit, stack.enter_context(tempfile.TemporaryDirectory()))
        times = {(name, case): [] for case in CASES for name in sources}
        for _ in range(arguments.rounds):
            for (name, case), seconds in times.items():
                seconds.append(train(case, arguments.batches, sources[name]))
                print(f"{name}, {case}: {duration(seconds[-1])}", file=sys.stderr)
    print(table_row("Code", "Two ranks", "Two independent runs", "Share"))
    print("|---|--:|--:|--:|")
    for name in sources:
        both = ranks, apart = [times[name, case] for case in CASES]
        cells = (f"{duration(median(s))} ({min(s):.2f} to {max(s):.2f})" for s in both)
        print(table_row(name, *cells, f"{median(apart) / median(ranks):.0%}"))


if __name__ == "__main__":
    main()
