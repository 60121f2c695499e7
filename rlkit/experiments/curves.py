"""The learning curves of several runs, and `plot`, which draws them with their range."""

import os
import warnings
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rlkit._keys import suggest
from rlkit._numbers import whole
from rlkit.experiments.groups import Paths, as_paths, distinct_seeds, find_runs, group_runs, split
from rlkit.training.runs.curves import plain_text
from rlkit.training.runs.metrics import read_metric_columns
from rlkit.training.runs.saved import METRICS

_STEPS = ("frames", "updates", "step")
_RETURNS = ("train_return", "eval_return", "estimated_return")


class NoValuesError(ValueError):
    """A run has nothing to draw, as before its first episode has ended."""


class Curve(NamedTuple):
    """One column of a run against another. `names` are those of `x` and `y`."""

    names: tuple[str, str]
    x: np.ndarray
    y: np.ndarray


class Band(NamedTuple):
    """A line through the runs of a variant, in a band. `panel` is the task and the two axes."""

    panel: tuple[str, str, str]
    variant: str
    runs: int
    x: np.ndarray
    y: np.ndarray
    low: np.ndarray
    high: np.ndarray


def read_curve(
    file: Path, metric: str | None = None, against: str | None = None, smooth: int = 1
) -> Curve:
    """The curve in a table of metrics, as a running mean over `smooth` rows."""
    wanted = [metric] if metric else list(_RETURNS)
    table = read_metric_columns(file, _STEPS, [*wanted, against or ""]) if file.exists() else {}
    if not table:
        raise NoValuesError(f"{file} has no rows yet.")
    filled = [name for name, values in table.items() if np.isfinite(values).any()]
    x = against or next(iter(table))
    y = next((name for name in wanted if name in filled), wanted[0])
    points = np.stack([table[x], table[y]], 1) if {x, y} <= table.keys() else np.empty((0, 2))
    if not len(points := points[np.isfinite(points).all(1)]):
        known = list(read_metric_columns(file, _STEPS))
        name = y if x in filled else x
        near = suggest(name, known) if name not in known else ""
        raise NoValuesError(f"{file} has no values of {name}.{near} It has {', '.join(known)}.")
    xs, ys = points[points[:, 0].argsort(kind="stable")].T
    window = np.ones(min(smooth, len(ys)))
    sums, counts = (np.convolve(each, window)[: len(ys)] for each in (ys, np.ones(len(ys))))
    return Curve((x, y), xs, sums / counts)


def shared_range(curves: Collection[Curve]) -> tuple[float, float]:
    """Where every curve has data. Beyond that, a mean would jump as runs come and go."""
    return max(curve.x[0] for curve in curves), min(curve.x[-1] for curve in curves)


def values_at(x: np.ndarray, curves: Sequence[Curve]) -> np.ndarray:
    """`[runs, points]`."""
    return np.stack([np.interp(x, curve.x, curve.y) for curve in curves])


def plot(
    runs: Paths,
    out: str | os.PathLike[str],
    *,
    metric: str | None = None,
    against: str | None = None,
    smooth: int = 1,
    ignore: Collection[str] = (),
) -> list[Band]:
    """Draw each variant's mean over its seeds, in a band of their range, and return those lines.

    Args:
        runs: Run folders, folders that hold runs, or CSV files.
        out: An image file, such as a .png, .svg or .pdf.
        metric: A column of metrics.csv. By default, the return.
        against: Another, such as train_seconds. By default, frames or updates.
        smooth: Show the mean of this many rows.
        ignore: Settings in which the runs of a variant may differ.
    """
    smooth, paths = whole("smooth", smooth), as_paths(runs)
    files = list(dict.fromkeys(path for path in paths if path.is_file()))
    saved, left_out = find_runs(path for path in paths if path not in files)
    curves, empty = {}, []
    for file in [*files, *(run.folder / METRICS for run in saved)]:
        try:
            curves[file] = read_curve(file, metric, against, smooth)
        except NoValuesError as error:
            empty.append(str(error))
    lines = [("", str(file), [curves[file]]) for file in files if file in curves]
    saved = [run for run in saved if run.folder / METRICS in curves]
    for group in group_runs(saved, ignore, "train_seconds" in (metric, against)) if saved else ():
        kept, repeats = distinct_seeds(group.runs)
        left_out |= repeats
        lines.append((group.task, group.variant, [curves[run.folder / METRICS] for run in kept]))
    reasons = [*empty, *(f"{folder} {reason}" for folder, reason in left_out.items())]
    if not lines:
        nothing = f"{', '.join(map(str, paths))} is not a run folder, and holds none."
        raise ValueError([*reasons, nothing][0] if paths else "Name the runs: rlkit plot RUN...")
    for reason in reasons:
        warnings.warn(f"A run is left out: {reason}", stacklevel=2)
    bands = [
        _range_band(task, variant, alike)
        for task, variant, each in lines
        for alike in split(each, lambda curve: curve.names).values()
    ]
    _save(bands, Path(out))
    return bands


def _range_band(task: str, variant: str, curves: list[Curve]) -> Band:
    first, last = shared_range(curves)
    x = np.unique(np.concatenate([curve.x for curve in curves]))
    x = x[(first <= x) & (x <= last)]
    if not len(x):
        raise ValueError(f"The runs of {variant} share no range of {curves[0].names[0]} yet.")
    y = values_at(x, curves)
    return Band((task, *curves[0].names), variant, len(curves), x, y.mean(0), y.min(0), y.max(0))


def _save(bands: Sequence[Band], path: Path) -> None:
    from matplotlib.figure import Figure

    panels, colors = split(bands, lambda band: band.panel), colors_of([b.variant for b in bands])
    with plain_text():
        figure = Figure(figsize=(7, 4 * len(panels)), layout="constrained")
        column = figure.subplots(len(panels), squeeze=False)[:, 0]
        for axes, shown in zip(column, panels.values(), strict=True):
            labels = [f"{b.variant} ({b.runs} runs)" if b.runs > 1 else b.variant for b in shown]
            # Left to itself, a legend skips a label that starts with an underscore.
            axes.legend(draw_bands(axes, shown, colors), labels)
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=120)


def colors_of(variants: Sequence[str]) -> dict[str, str]:
    """A colour for each variant, which it keeps in every panel."""
    return {variant: f"C{index}" for index, variant in enumerate(dict.fromkeys(variants))}


def draw_bands(axes: Any, bands: Sequence[Band], colors: dict[str, str]) -> list[Any]:
    """Fill one panel, and return its lines."""
    lines = []
    for band in bands:
        color = colors[band.variant]
        lines += axes.plot(band.x, band.y, "-" if len(band.x) > 1 else "o", color=color)
        axes.fill_between(band.x, band.low, band.high, color=color, alpha=0.2, lw=0)
    title, x, y = bands[0].panel
    axes.set(title=title, xlabel=x, ylabel=y)
    axes.grid(alpha=0.3)
    return lines
