"""Settings shared by the tests, the doctests and the benchmarks."""

import os

import pytest
import torch

os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("cuda"):  # A fallback would let a test pass without its subject.
            for fallback in ("No CUDA graph", ".* cannot be compiled"):
                item.add_marker(pytest.mark.filterwarnings(f"error:{fallback}"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
