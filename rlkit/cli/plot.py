"""`rlkit plot RUN... [flags]`."""

from pathlib import Path

import tyro

from rlkit._disk import unused_path
from rlkit.experiments import plot
from rlkit.experiments.curves import Band


def run(arguments: list[str]) -> None:
    """Parse the flags and draw."""
    tyro.cli(_plot, args=arguments, prog="rlkit plot")


def _plot(
    runs: list[Path],
    /,
    metric: str | None = None,
    against: str | None = None,
    smooth: int = 1,
    ignore: tuple[str, ...] = (),
    out: Path | None = None,
) -> None:
    """Overlay runs. Those that differ only in their seed become a mean, in a band of their range.

    Args:
        runs: Run folders, folders that hold runs, or CSV files.
        metric: A column of metrics.csv. By default, the return.
        against: Another, such as train_seconds. By default, frames or updates.
        smooth: Show the mean of this many rows.
        ignore: Settings in which the runs of one line may differ.
        out: An image file, such as a .png, .svg or .pdf. By default, a new plot.png.
    """
    out = out or unused_path(Path("plot.png"))
    out = out if out.suffix else out.with_suffix(".png")
    ignore = tuple(name.replace("-", "_") for name in ignore)
    for band in plot(runs, out, metric=metric, against=against, smooth=smooth, ignore=ignore):
        print(_last_value(band))
    print(f"Drew {out}")


def _last_value(band: Band) -> str:
    task, x, y = band.panel
    name = f"{band.variant} on {task}" if task else band.variant
    line = f"{name}: {y} {band.y[-1]:.6g} at {band.x[-1]:,.10g} {x}"
    if band.runs > 1:
        line += f", {band.runs} runs from {band.low[-1]:.6g} to {band.high[-1]:.6g}"
    return line
