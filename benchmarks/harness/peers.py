"""Print one table of rlkit's speed beside the peers: `python -m benchmarks.harness.peers`."""

import argparse
import re
import sys
from contextlib import ExitStack

from benchmarks.harness.comparisons import COMPARISONS
from benchmarks.harness.turns import Worker, duration, race, table_row


def describe(result, per):
    if result.outcome != "passed":
        return result.outcome
    text = f"{duration(result.median / per)} ±{result.spread:.0%}"
    if compiling := result.extra_info.get("compile_seconds"):
        text += f", compiled in {compiling:.1f} s"
    return text


def rows(comparison, ours, theirs):
    """A row for each peer. The ratio is its median time over rlkit's."""
    first = [comparison.title, describe(ours, comparison.per)]
    for peer, result in zip(comparison.peers, theirs, strict=True):
        ratio, aim = "", f"{peer.aim:g}" if peer.aim else ""
        if ours.outcome == result.outcome == "passed":
            ratio = f"{result.median / ours.median:.3g}"
            aim += " (missed)" * (result.median / ours.median < peer.aim)
        yield table_row(*first, peer.name, describe(result, comparison.per), ratio, aim)
        first = ["", ""]


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to pytest.")
    parser.add_argument("--only", default="", help="a regular expression for the cases' titles")
    arguments, options = parser.parse_known_args()
    chosen = [each for each in COMPARISONS if re.search(arguments.only, each.title)]
    if not chosen:
        parser.error(f"no title matches {arguments.only!r}")
    print(table_row("Case", "rlkit", "Peer", "Its time", "Ratio", "Aim"))
    print("|---|--:|---|--:|--:|--:|")
    failures = []
    with ExitStack() as stack:
        # The first worker never imports a peer, some of which change torch's global settings.
        count = 1 + max(len(each.peers) for each in chosen)
        workers = [stack.enter_context(Worker(options=options)) for _ in range(count)]
        for comparison in chosen:
            ours, *theirs = results = race(list(zip(workers, comparison.cases, strict=False)))
            print(*rows(comparison, ours, theirs), sep="\n", flush=True)
            failures += [each.problem for each in results if each.outcome == "failed"]
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
