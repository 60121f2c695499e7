"""Converting a CSV file of 20 columns, beside Polars' own read of it."""

import shutil
import subprocess
import sys

import numpy as np
import polars as pl
import pytest

from benchmarks.harness import conditions
from benchmarks.harness.conditions import sized
from rlkit.cli import main
from rlkit.data import load_dataset, load_table

ROWS = {"1M": 10**6, "10M": 10**7}
FLAGS = "--observation s* --action a* --reward reward --episode day --episode-end terminated"
# ru_maxrss would count the parent's memory too, which a child inherits until it has started.
PEAK = """
import sys
from rlkit.cli import main
assert main(sys.argv[1:]) == 0
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


@pytest.fixture(scope="module", params=ROWS)
def log(request, tmp_path_factory):
    """Episodes of 200 steps, with 16 sensors, 2 actions and a reward."""
    rows, rng = sized(ROWS[request.param], 2000), np.random.default_rng(0)
    names = [*(f"s{number}" for number in range(16)), "a0", "a1", "reward"]
    file = tmp_path_factory.mktemp("log") / "log.csv"
    with file.open("wb") as stream:
        for steps in np.split(np.arange(rows), 10):
            columns = {name: rng.normal(size=len(steps)).round(5) for name in names}
            block = pl.DataFrame({"day": steps // 200, **columns})
            block.write_csv(stream, include_header=not steps[0])
    yield file
    shutil.rmtree(file.parent)


def command(log):
    shutil.rmtree(out := log.with_name("data"), ignore_errors=True)
    return ["convert", str(log), *FLAGS.split(), "--out", str(out)]


@pytest.mark.parametrize("library", ["rlkit", "load_table", "polars"])
def test_convert(benchmark, log, library, request):
    """All of `rlkit convert` but its imports: the dataset is on the disk when it ends."""
    benchmark.group = f"convert {request.node.callspec.params['log']} rows"
    if library == "polars":
        benchmark.pedantic(pl.read_csv, (log,), rounds=3)
        return
    if library == "load_table":  # Like Polars, it writes nothing.
        roles = {"observation": "s*", "action": "a*", "reward": "reward", "episode": "day"}
        benchmark.pedantic(load_table, (log,), roles | {"episode_end": "terminated"}, rounds=3)
        return
    assert benchmark.pedantic(main, setup=lambda: ((command(log),), {}), rounds=3) == 0
    first = pl.read_csv(log, n_rows=1000).select(pl.col("^s.*$")).to_numpy().astype(np.float32)
    data = load_dataset(log.with_name("data"), check=False)
    np.testing.assert_array_equal(data["observation"][:1000], first)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("log", ["10M"], indirect=True)
def test_peak_memory(benchmark, log):
    """The most that a whole process holds, with its imports."""
    if conditions.tiny:
        pytest.skip("the imports outweigh a tiny dataset")
    arguments = [sys.executable, "-c", PEAK, *command(log)]
    printed = benchmark.pedantic(subprocess.check_output, (arguments,), rounds=1)
    size = sum(file.stat().st_size for file in log.with_name("data").iterdir())
    ratio = benchmark.extra_info["peak over dataset"] = 1024 * int(printed.split()[-1]) / size
    print(f"The peak is {ratio:.2f} times the dataset's {size / 1e9:.2f} GB.")
    assert ratio < 2
