"""Jobs of forked ranks on 127.0.0.1."""

import multiprocessing
import os
import socket
import sys
import traceback

import pytest
import torch
from torch import nn

from rlkit.envs import make_env


@pytest.fixture
def loopback():
    """Gives the variables by which ranks meet on a free port."""

    def variables():
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = str(probe.getsockname()[1])
        name = "lo0" if sys.platform == "darwin" else "lo"
        return {"GLOO_SOCKET_IFNAME": name, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}

    return variables


@pytest.fixture(scope="session")
def _warm():
    """The first use of these imports or compiles much. Done here, every fork inherits it."""
    torch.optim.Adam(nn.Linear(1, 1).parameters())
    make_env("Pendulum-v1", 2, "native").rollout(2)


@pytest.fixture
def job(tmp_path, loopback, _warm):
    """`job(work)` calls `work(rank)` in two processes, set up as torchrun does.

    It gives how each ended: with "ok", with a traceback, or with the signal that killed it.
    """
    if torch.cuda.is_available():
        pytest.skip("autograd has a thread for the GPU, so a forked rank could not use it")

    def run(work, ranks=2):
        meeting, reports = loopback(), [tmp_path / f"outcome-{rank}" for rank in range(ranks)]

        def main(rank):
            os.environ.update(meeting)
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
            try:
                work(rank)
                reports[rank].write_text("ok")
            except BaseException:
                reports[rank].write_text(traceback.format_exc())

        fork = multiprocessing.get_context("fork")
        processes = [fork.Process(target=main, args=[rank]) for rank in range(ranks)]
        try:
            for process in processes:
                process.start()
            for process in processes:
                process.join(120)
            return [p.exitcode or r.read_text() for p, r in zip(processes, reports, strict=True)]
        finally:
            for process, report in zip(processes, reports, strict=True):
                process.kill(), process.join(), report.unlink(missing_ok=True)

    return run
