"""`rlkit compare DIR... [flags]`."""

from pathlib import Path

from rlkit.cli.flags import Keywords, parse
from rlkit.experiments import compare


def run(arguments: list[str]) -> None:
    """Parse the flags and compare."""
    parse(_compare, arguments, "rlkit compare")


def _compare(
    folders: list[Path],
    /,
    metric: str | None = None,
    baseline: str | None = None,
    ranges: Keywords = None,
    ignore: tuple[str, ...] = (),
    out: Path | None = None,
) -> None:
    """Score the variants among the runs by task and overall, and write compare.csv and compare.png.

    Args:
        folders: Run folders, or folders that hold runs.
        metric: An entry of summary.json. By default eval_return, or else estimated_return.
        baseline: The variant to hold the others against, as the table names it.
        ranges: The scores that count as 0 and 1 overall, as in '{"CartPole-v1": [0, 500]}'.
        ignore: Settings in which the runs of a variant may differ.
        out: The folder for the two files. By default, the first that is named.
    """
    if not folders:
        raise ValueError("Name the folder that holds the runs: rlkit compare DIR")
    ignore = tuple(name.replace("-", "_") for name in ignore)
    comparison = compare(folders, metric=metric, baseline=baseline, ranges=ranges, ignore=ignore)
    print(comparison, flush=True)
    out = out or folders[0]
    comparison.save(out)
    print(f"Wrote {out / 'compare.csv'} and {out / 'compare.png'}")
