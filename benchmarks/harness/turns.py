"""Start workers, and have them time their cases in turns."""

import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from multiprocessing import Pipe
from pathlib import Path
from statistics import median, quantiles

ROOT = Path(__file__).parents[2]


@dataclass
class Result:
    """The seconds that each round took. `problem` says why a case was skipped or failed."""

    outcome: str = "ready"
    seconds: list[float] = field(default_factory=list)
    extra_info: dict = field(default_factory=dict)
    problem: str = ""

    @property
    def median(self):
        return median(self.seconds)

    @property
    def spread(self):
        """Half the distance between the quartiles, as a share of the median."""
        if len(self.seconds) < 2:
            return 0.0
        low, _, high = quantiles(self.seconds, n=4, method="inclusive")
        return (high - low) / 2 / self.median


class Worker:
    """A pytest process that runs this checkout's benchmarks on the rlkit in `source`."""

    def __init__(self, source=ROOT, options=(), folder=ROOT / "benchmarks"):
        self._pipe, theirs = Pipe()
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        command = [sys.executable, "-m", "pytest", folder, "-p", "benchmarks.harness.worker"]
        command += ["-p", "no:benchmark", "-p", "no:cacheprovider", "-m", "", *options]
        self._process = subprocess.Popen(
            [*command, "-o", f"pythonpath={source}", "--continue-on-collection-errors"],
            cwd=ROOT,
            env=os.environ | {"BENCHMARK_DRIVER": str(theirs.fileno())},
            pass_fds=[theirs.fileno()],
            stdout=self._log,
            stderr=subprocess.STDOUT,
        )
        theirs.close()
        self.cases = self._receive()[1]

    def ask(self, message):
        self._pipe.send(message)
        return self._receive()

    def _receive(self):
        while self._pipe.poll(1) or self._process.poll() is None:
            try:
                if self._pipe.poll():
                    return self._pipe.recv()
            except (EOFError, ConnectionError):
                break
        self._log.seek(0)
        raise RuntimeError(f"A benchmark process ended early:\n{self._log.read()[-3000:]}")

    def __enter__(self):
        return self

    def __exit__(self, kind, *error):
        if kind is None:
            self._pipe.send(None)
        else:
            self._process.terminate()
        self._process.wait()
        self._log.close()


def race(entries):
    """Time each `(worker, case)`, with the rounds of all of them evenly mixed."""
    results, schedule = [Result() for _ in entries], []

    def tell(index, message):
        result, (kind, value) = results[index], entries[index][0].ask(message)
        if kind == "ready":
            schedule.extend(((turn + 0.5) / value, index) for turn in range(value))
        elif kind == "timed":
            result.seconds.append(value)
        elif kind == "passed":
            result.outcome, result.extra_info = kind, value
        else:
            result.outcome, result.problem = kind, value

    for index, (_, case) in enumerate(entries):
        tell(index, case)
    turns = [(index, "round") for _, index in sorted(schedule)]
    for index, message in [*turns, *((index, "end") for index in range(len(entries)))]:
        if results[index].outcome == "ready":
            tell(index, message)
    return results


def duration(seconds):
    """Three significant digits and a unit."""
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{float(f'{seconds * scale:.3g}'):g} {unit}"


def table_row(*cells):
    return f"| {' | '.join(cells)} |"
