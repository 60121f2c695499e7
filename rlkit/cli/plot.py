"""`rlkit plot RUN... [flags]`."""

import warnings
from pathlib import Path

import tyro

from rlkit._disk import unused_path
from rlkit._numbers import whole
from rlkit.training.runs.curves import Band, NoValuesError, bands, plot_bands, read_curve


def run(arguments: list[str]) -> None:
    """Parse the flags and draw."""
    tyro.cli(_plot, args=arguments, prog="rlkit plot")


def _plot(
    runs: list[Path],
    /,
    metric: str | None = None,
    against: str | None = None,
    smooth: int = 1,
    out: Path | None = None,
) -> None:
    """Overlay runs. Those that differ only in their seed become a mean, in a band of their range.

    Args:
        runs: Run folders, folders that hold runs, or CSV files.
        metric: A column of metrics.csv. By default, the return.
        against: Another, such as train_seconds. By default, frames or updates.
        smooth: Show the mean of this many rows.
        out: An image file, such as a .png, .svg or .pdf. By default, a new plot.png.
    """
    if not runs:
        raise ValueError("Name the runs to draw: rlkit plot RUN...")
    paths = {each.resolve(): each for given in runs for each in _expand(given)}
    smooth = whole("smooth", smooth)
    curves, empty = [], []
    for path in paths.values():
        try:
            curves.append(read_curve(path, metric, against, smooth))
        except NoValuesError as error:
            empty.append(error)
    if not curves:
        raise empty[0]
    for reason in empty:
        warnings.warn(f"A run is left out: {reason}", stacklevel=1)
    found = bands(curves)
    out = out or unused_path(Path("plot.png"))
    out = out if out.suffix else out.with_suffix(".png")
    out.parent.mkdir(parents=True, exist_ok=True)
    plot_bands(found, out)
    for band in found:
        print(_last_value(band))
    print(f"Drew {out}")


def _last_value(band: Band) -> str:
    env, x, y = band.panel
    name = f"{band.label} on {env}" if env else band.label
    line = f"{name}: {y} {band.mean[-1]:.6g} at {band.x[-1]:,.10g} {x}"
    if band.runs > 1:
        line += f", {band.runs} runs from {band.low[-1]:.6g} to {band.high[-1]:.6g}"
    return line


def _expand(path: Path) -> list[Path]:
    """The runs in a folder of runs. Anything else stands for itself."""
    if (path / "config.json").exists():
        return [path]
    return sorted(config.parent for config in path.glob("*/config.json")) or [path]
