"""Test and time rlkit on this GPU, and print a table: `python -m benchmarks.harness.gpu`."""

import argparse
import os
import platform
import subprocess
import sys
import time
from importlib import metadata

import torch

import rlkit
from benchmarks.harness.turns import ROOT, Worker, duration, race, table_row

PEER = "eager PyTorch"
CASES = [  # A title, the case, and the ratio to the peer that it aims at.
    ("A SAC update, 2×256", "test_gpu.py::test_sac_update[{}]", 5),
    ("SAC training, a frame", "test_gpu.py::test_sac_training[{}]", 3),
]
PPO, PPO_AIM = "test_gpu.py::test_ppo_training", 10e6


def versions():
    found = {dist.name: dist.version for dist in metadata.distributions()}
    names = "torch", "triton", "tensordict", "numpy"
    packages = ", ".join(f"{name} {found.get(name, 'missing')}" for name in names)
    return f"rlkit {rlkit.__version__}, Python {platform.python_version()}, {packages}"


def tests_row():
    """All `cuda` tests capture. To save minutes, Inductor compiles only in the benchmarks."""
    tests = (ROOT / "test").rglob("test_*.py")  # Others may import packages that are not installed.
    files = [file for file in tests if "mark.cuda" in file.read_text("utf-8")]
    command = [sys.executable, "-m", "pytest", "-m", "cuda", "--quiet", "--tb=short", *files]
    command += ["--numprocesses", "auto", "--maxprocesses", "8", "--dist", "worksteal"]
    variables = os.environ | {"RLKIT_BACKEND": "trace", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    report = done.stdout + done.stderr
    summary = (done.stdout or report).strip().splitlines()[-1]
    return table_row("The `cuda` tests", summary, "", "", "all pass"), report * bool(
        done.returncode
    )


def speed_rows(options):
    """Yields a row and any problem, for each case."""

    def seconds(result):
        return result.median / result.extra_info["per"]

    def compiling(result):
        took = result.extra_info.get("compile_seconds")
        return f", compiled in {took:.0f} s" if took else ""

    with Worker(options=options) as ours, Worker(options=options) as theirs:
        for title, case, aim in CASES:
            a, b = race([(ours, case.format("rlkit")), (theirs, case.format("script"))])
            if a.outcome == b.outcome == "passed":
                ratio = seconds(b) / seconds(a)
                times = duration(seconds(a)) + compiling(a), duration(seconds(b))
                goal = f"{aim}" + " (missed)" * (ratio < aim)
                yield table_row(title, *times, f"{ratio:.3g}", goal), ""
            else:
                yield table_row(title, a.outcome, b.outcome, "", f"{aim}"), a.problem + b.problem
        (a,) = race([(ours, PPO)])
        measured, goal = a.outcome, f"{PPO_AIM / 1e6:g}M"
        if a.outcome == "passed":
            measured = f"{1e-6 / seconds(a):.3g}M" + compiling(a)
            goal += " (missed)" * (1 / seconds(a) < PPO_AIM)
        yield (
            table_row("PPO on the native CartPole, frames a second", measured, "", "", goal),
            a.problem,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to pytest.")
    _, options = parser.parse_known_args()
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no GPU. Install a CUDA build of it.")
    start = time.monotonic()
    print(f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}, {os.cpu_count()} cores")
    print(f"{platform.system()}, {versions()}\n")
    print(table_row("Check", "rlkit", PEER, "Ratio", "Aim"), "|---|--:|--:|--:|--:|", sep="\n")
    row, problem = tests_row()
    print(row, flush=True)
    problems = [problem]
    for row, problem in speed_rows(["--device", "cuda", *options]):
        print(row, flush=True)
        problems.append(problem)
    print(f"\nIt took {time.monotonic() - start:.0f} s.")
    sys.exit("\n".join(filter(None, problems)) or None)


if __name__ == "__main__":
    main()
