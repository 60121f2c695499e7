"""`host.py SIGNS MOMENT WORDS...` is `rlkit WORDS...` on one rank, which stops at that moment.

The folder SIGNS is the test's, and no disk of a host.
"""

import itertools
import os
import sys
import time
from pathlib import Path

import torch

import rlkit.cli.train
from rlkit.training.checkpoints import folder as checkpoint_folder
from rlkit.training.distributed.summing import AllReduce
from rlkit.training.runs import evaluations
from rlkit.training.runs.folder import RunFolder

# Before which call of which function.
MOMENTS = {
    "start": (torch.distributed, "rendezvous", 1),
    "joining": (torch.distributed, "init_process_group", 1),
    "all-reduce": (AllReduce, "__call__", 14),
    "checkpoint": (checkpoint_folder, "commit", 2),
    "evaluation": (evaluations, "play", 1),
    "summary": (RunFolder, "write_summary", 1),
}


def wait_for(sign):
    while not sign.exists():
        time.sleep(0.05)


def stop_at(signs, owner, name, call):
    function, calls = getattr(owner, name), itertools.count(1)

    def stopping(*arguments, **options):
        if next(calls) == call:
            (signs / "stopped").touch()
            wait_for(signs / "go on")
        return function(*arguments, **options)

    setattr(owner, name, stopping)


if __name__ == "__main__":
    signs, moment, rank = Path(sys.argv[1]), sys.argv[2], int(os.environ["RANK"])
    if moment in MOMENTS:
        stop_at(signs, *MOMENTS[moment])
    # On a busy machine, one rank's imports may outlast the short timeout.
    (signs / f"imported {rank}").touch()
    wait_for(signs / f"imported {1 - rank}")
    sys.exit(rlkit.cli.main(sys.argv[3:]))
