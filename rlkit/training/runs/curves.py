"""Learning curves: that of one run, and those of several with a band across seeds."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rlkit._keys import suggest
from rlkit.training.runs.config import RunConfig
from rlkit.training.runs.metrics import read_metrics
from rlkit.training.runs.saved import METRICS, SavedRun

_RETURNS = {"frames": "train_return", "updates": "eval_return"}
_STEPS = (*_RETURNS, "step")
# Runs that differ only in these settings are drawn as one band, unless an axis shows time.
_INCIDENTAL = ("seed", "eval_episodes", "curve_points", "curve_episodes", "save_buffer")
_SPEED = ("compile", "device", "threads")


class NoValuesError(ValueError):
    """A run has nothing to draw, as before its first episode has ended."""


def plot_curve(rows: list[dict[str, float]], final: float, title: str, path: Path) -> None:
    """Draw the returns along a run, and the final evaluation."""
    from matplotlib.figure import Figure

    x = next(iter(rows[-1]))
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for y, label in [("train_return", "training episodes"), ("eval_return", "small evaluations")]:
        if points := [(row[x], row[y]) for row in rows if y in row]:
            axes.plot(*zip(*points, strict=True), label=label)
    axes.plot(rows[-1][x], final, "*", markersize=12, label=f"evaluation: {final:.1f}")
    axes.set(xlabel=x, ylabel="return", title=title)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=120)


@dataclass
class Curve:
    """One column of a run against another, and the settings that its seeds share."""

    names: tuple[str, str]
    x: np.ndarray
    y: np.ndarray
    settings: dict[str, Any]


@dataclass
class Band:
    """The mean, the lowest and the highest of runs that differ only in their seed.

    `panel` is the env and the names of the two axes.
    """

    panel: tuple[str, str, str]
    label: str
    runs: int
    x: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


def read_curve(path: Path, metric: str | None, against: str | None, smooth: int) -> Curve:
    """The curve of a run folder or a CSV file, as a running mean over `smooth` rows."""
    if path.is_file():
        file, settings = path, {"algorithm": str(path)}
    else:
        timed = "train_seconds" in (metric, against)
        file, settings = path / METRICS, _defining_settings(SavedRun(path), timed)
    wanted = [metric] if metric else list(_RETURNS.values())
    rows = read_metrics(file, _STEPS, [*wanted, against or ""]) if file.exists() else []
    if not rows:
        raise NoValuesError(f"{file} has no rows yet.")
    x = against or next(iter(rows[0]))
    y = next((name for name in wanted if any(name in row for row in rows)), wanted[0])
    points = np.array([(row[x], row[y]) for row in rows if x in row and y in row], float)
    points = points[np.isfinite(points).all(-1)] if len(points) else points
    if not len(points):
        known = list(dict.fromkeys(name for row in read_metrics(file, _STEPS) for name in row))
        name = y if x in known else x
        raise NoValuesError(
            f"{file} has no values of {name}.{suggest(name, known)} It has {', '.join(known)}."
        )
    xs, ys = points[points[:, 0].argsort(kind="stable")].T
    window = np.ones(min(smooth, len(ys)))
    sums, counts = (np.convolve(each, window)[: len(ys)] for each in (ys, np.ones(len(ys))))
    return Curve((x, y), xs, sums / counts, settings)


def _defining_settings(run: SavedRun, timed: bool) -> dict[str, Any]:
    """The settings that tell a run from another experiment, and not merely from another seed."""
    incidental = {*_INCIDENTAL, *RunConfig.may_change} - {*(_SPEED if timed else ())}
    settings = {name: value for name, value in run.settings.items() if name not in incidental}
    return {"algorithm": run.algorithm, **settings, "ranks": run.world_size}


def bands(curves: Sequence[Curve]) -> list[Band]:
    """Group the curves by their settings, and label each group by what sets it apart."""
    groups: dict[str, list[Curve]] = {}
    for curve in curves:
        groups.setdefault(repr((curve.names, sorted(curve.settings.items()))), []).append(curve)
    return [_band(group, _label(group[0], curves)) for group in groups.values()]


def _label(curve: Curve, curves: Sequence[Curve]) -> str:
    """The algorithm, and the settings in which its runs on the same env differ."""
    own = curve.settings
    rivals = [
        other.settings
        for other in curves
        if all(other.settings.get(name) == own.get(name) for name in ("algorithm", "env"))
    ]
    differing = [name for name in own if any(rival.get(name) != own[name] for rival in rivals)]
    return ", ".join([own["algorithm"], *(f"{name}={own[name]}" for name in differing)])


def _band(group: list[Curve], label: str) -> Band:
    # Beyond where every seed has data, a mean would jump as seeds come and go.
    first, last = max(curve.x[0] for curve in group), min(curve.x[-1] for curve in group)
    x = np.unique(np.concatenate([curve.x for curve in group]))
    x = x[(first <= x) & (x <= last)]
    if not len(x):
        raise ValueError(f"The runs of {label} share no range of {group[0].names[0]} yet.")
    ys = np.stack([np.interp(x, curve.x, curve.y) for curve in group])
    panel = group[0].settings.get("env", ""), *group[0].names
    return Band(panel, label, len(group), x, ys.mean(0), ys.min(0), ys.max(0))


def plot_bands(found: Sequence[Band], path: Path) -> None:
    """Draw the bands, in a panel for each env."""
    from matplotlib.figure import Figure

    panels = list(dict.fromkeys(band.panel for band in found))
    figure = Figure(figsize=(7, 4 * len(panels)), layout="constrained")
    for panel, (axes,) in zip(panels, figure.subplots(len(panels), squeeze=False), strict=True):
        for band in (band for band in found if band.panel == panel):
            label = f"{band.label} ({band.runs} runs)" if band.runs > 1 else band.label
            (line,) = axes.plot(band.x, band.mean, "-" if len(band.x) > 1 else "o", label=label)
            axes.fill_between(band.x, band.low, band.high, color=line.get_color(), alpha=0.2, lw=0)
        axes.set(title=panel[0], xlabel=panel[1], ylabel=panel[2])
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path, dpi=120)
