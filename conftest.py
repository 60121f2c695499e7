"""Settings shared by the tests, the doctests and the benchmarks."""

import gc
import multiprocessing
import os
import sys

import pytest
import torch

from rlkit._workers import pool

os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
torch.set_num_threads(1)
# Tracing gives a CUDA build of torch a pretended GPU. If the first backward pass came after that,
# it would start a thread for it, and no forked process could then differentiate.
if not torch.cuda.is_available():
    torch.ones((), requires_grad=True).backward()
# A forked child that frees an earlier test's garbage, such as an EnvPool pool, joins threads that
# it does not have, and crashes.
if sys.platform == "linux":
    os.register_at_fork(after_in_child=gc.freeze)

# These name signals at import that Windows lacks, and read /proc.
collect_ignore_glob = [] if sys.platform == "linux" else ["test/*_faults.py"]


@pytest.fixture(autouse=True)
def _fresh_torch():
    torch.manual_seed(0)
    torch.set_grad_enabled(True)  # Tests that interrupt at random can cut torch's no_grad short.


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("cuda"):  # A fallback would let a test pass without its subject.
            for fallback in ("No CUDA graph", ".* cannot be compiled"):
                item.add_marker(pytest.mark.filterwarnings(f"error:{fallback}"))


def pytest_collection_finish():
    gc.freeze()  # Otherwise each full collection walks all that torch and pytest have loaded.


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=sys.platform != "linux", scope="session")
def _skip_forks():
    """Tests fork because it is quick. Windows cannot, and macOS cannot safely."""

    def skip():
        pytest.skip("it forks, which is tested on Linux only")

    def get_context(method=None, known=multiprocessing.get_context):
        return skip() if method == "fork" else known(method)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fork", skip, raising=False)
        patch.setattr(multiprocessing, "get_context", get_context)
        patch.setattr(pool, "START_METHODS", ("forkserver", "spawn", "fork"))
        yield
