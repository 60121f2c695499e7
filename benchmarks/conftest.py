"""The options of the benchmarks."""

import multiprocessing
import os

import pytest
import torch

from benchmarks.harness import conditions

collect_ignore = ["baselines", "harness"]


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where tensors and networks are, as in cuda")
    parser.addoption("--tiny", action="store_true", help="run each case once, small and untimed")


def pytest_configure(config):
    try:
        conditions.device = torch.empty(0, device=config.option.device).device
    except (RuntimeError, AssertionError) as error:
        raise pytest.UsageError(f"--device {config.option.device}: {error}") from error
    # TorchRL's default, unless an earlier case has used Python's. This process has the threads of
    # many libraries, so it is not safe to fork.
    multiprocessing.set_start_method("spawn", force=True)
    config.option.benchmark_timer = "benchmarks.harness.conditions.now"
    if config.option.tiny:
        conditions.tiny = config.option.benchmark_disable = True
        os.environ["RLKIT_BACKEND"] = "trace"
        torch.compiler.set_stance("force_eager")


def pytest_runtest_setup(item):
    if conditions.device.type != "cpu" and "device" not in item.fixturenames:
        pytest.skip("has no work for a GPU")


@pytest.fixture(autouse=True)
def _one_thread():
    yield
    assert torch.get_num_threads() == 1, "this case changed the number of torch's threads"


@pytest.fixture(scope="session")
def device():
    """A case that asks for this runs on a GPU too."""
    return conditions.device
