"""Compare the speed of two commits: `python -m benchmarks.harness.commits BASE [OTHER]`.

Two processes of the very same code differ in speed, by where their memory happens to lie. So each
commit is launched several times, and a change counts only if no launch of the one overlaps any of
the other. The benchmarks are this checkout's.
"""

import argparse
import io
import re
import subprocess
import sys
import tarfile
import tempfile
from contextlib import ExitStack
from statistics import median

from benchmarks.harness.comparisons import COMPARISONS
from benchmarks.harness.turns import ROOT, Worker, duration, race, table_row

LAUNCHES = 5  # With no true change, five stay clear of five others once in 126 times.
LEAST_CHANGE = 0.05


def verdict(before, after):
    """What the median times of each commit's launches show."""
    if min(after) > max(before) and median(after) > median(before) * (1 + LEAST_CHANGE):
        return "**slower**"
    if max(after) < min(before) and median(after) < median(before) / (1 + LEAST_CHANGE):
        return "**faster**"
    return "within noise"


def row(comparison, before, after):
    if not before or not after:
        return table_row(comparison.title, "", "", "", "did not run on both")
    times = [
        f"{duration(min(each) / comparison.per)} to {duration(max(each) / comparison.per)}"
        for each in (before, after)
    ]
    change = f"{median(after) / median(before) - 1:+.0%}"
    return table_row(comparison.title, *times, change, verdict(before, after))


def unpack(commit, folder):
    archive = subprocess.run(["git", "archive", commit, "rlkit"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        raise SystemExit(f"Cannot read rlkit/ at {commit}: {archive.stderr.decode().strip()}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base")
    parser.add_argument("other", nargs="?", help="by default, the working tree")
    parser.add_argument(
        "--only",
        default="^(?!Process|Env start|Two ranks)",
        help="a regular expression for the cases' titles; by default, all but whole processes",
    )
    arguments = parser.parse_args()
    times = {each.case: ([], []) for each in COMPARISONS if re.search(arguments.only, each.title)}
    if not times:
        parser.error(f"no title matches {arguments.only!r}")
    failures = {}
    with ExitStack() as stack:
        sources = [
            unpack(commit, stack.enter_context(tempfile.TemporaryDirectory())) if commit else ROOT
            for commit in (arguments.base, arguments.other)
        ]
        for _ in range(LAUNCHES):
            with Worker(sources[0]) as one, Worker(sources[1]) as other:
                for case, sides in times.items():
                    if case in one.cases and case in other.cases:
                        results = race([(one, case), (other, case)])
                        for side, result in zip(sides, results, strict=True):
                            side += [result.median] if result.outcome == "passed" else []
                        if results[1].outcome == "failed":  # The base may predate a case.
                            failures[case] = results[1].problem
    print(table_row("Case", arguments.base, arguments.other or "Working tree", "Time", "Verdict"))
    print("|---|--:|--:|--:|---|")
    print(*(row(each, *times[each.case]) for each in COMPARISONS if each.case in times), sep="\n")
    sys.exit("\n".join(f"{case} failed:\n{problem}" for case, problem in failures.items()) or None)


if __name__ == "__main__":
    main()
