"""The picture of a comparison."""

import math
import textwrap
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from rlkit.experiments.curves import (
    Band,
    Curve,
    NoValuesError,
    colors_of,
    draw_bands,
    read_curve,
    shared_range,
    values_at,
)
from rlkit.experiments.groups import Group, split
from rlkit.experiments.statistics import interquartile_curve
from rlkit.training.runs.curves import plain_text
from rlkit.training.runs.saved import METRICS

OVERALL = "overall"
Range = tuple[float, float]
_MOST_VARIANTS = 10  # There are no more colours that can be told apart.
_POINTS, _REPLICATES = 40, 500
_COLUMNS, _READERS = 3, 2


def normalized(scores: np.ndarray, ends: Range) -> np.ndarray:
    """0 at the lower end and 1 at the higher. If the two are equal, all scores are 0.5."""
    low, high = ends
    return (scores - low) / (high - low) if high > low else np.full_like(scores, 0.5)


def draw_comparison(
    groups: Sequence[Group], results: Sequence[Any], baseline: str, ranges: dict[str, Range]
) -> Any:
    """The curves of the groups by task and overall, and the intervals of one task's `results`."""
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    variants = list(dict.fromkeys(group.variant for group in groups))
    scores = {result.variant: result.iqm.value for result in results}
    ranked = sorted(variants, key=lambda name: (name != baseline, -scores.get(name, -math.inf)))
    colors = colors_of([name for name in variants if name in ranked[:_MOST_VARIANTS]])
    drawn = {(group.variant, group.task): group for group in groups if group.variant in colors}
    with ThreadPoolExecutor(_READERS) as pool:  # Much of the reading needs no GIL.
        curves = dict(zip(drawn, pool.map(_curves, drawn.values()), strict=True))
    bands = [
        _band((task, *alike[0].names), variant, [alike])
        for (variant, task), each in sorted(curves.items(), key=lambda item: item[0][1])
        for alike in split(each, lambda curve: curve.names).values()
    ]
    results = [result for result in results if result.variant in colors]
    if results and results[0].task == OVERALL:
        bands += _overall_bands(curves, [result.variant for result in results], ranges)
    panels = list(split(filter(None, bands), lambda band: band.panel).values())
    count = len(panels) + 2
    columns = min(count, max(_COLUMNS, math.isqrt(count)))
    rows = math.ceil(count / columns)
    title = "Interquartile means, with 95% intervals"
    if len(colors) < len(variants):
        title += f": the baseline and the highest {len(colors) - 1} of {len(variants)} variants"
    with plain_text():
        # The margins are in inches. An automatic layout would draw everything three times.
        legend = 0.25 * len(colors) + 0.7
        width, height = 4.8 * columns, 3.6 * rows + legend
        figure = Figure((width, height))
        figure.subplots_adjust(
            0.9 / width, legend / height, 1 - 0.2 / width, 1 - 0.9 / height, 0.25, 0.45
        )
        *others, iqm, improvement = (figure.add_subplot(rows, columns, n + 1) for n in range(count))
        for axes, shown in zip(others, panels, strict=True):
            draw_bands(axes, shown, colors)
            axes.set_title(textwrap.fill(axes.get_title(), 44))
            axes.locator_params("x", nbins=5)
        _draw_intervals(iqm, {r.variant: r.iqm for r in results}, colors)
        _draw_intervals(improvement, {r.variant: r.improvement for r in results}, colors)
        improvement.axvline(0.5, color="grey", ls=":")
        improvement.set(xlabel="P(above baseline)", xlim=(-0.03, 1.03))
        for result in results[:1]:
            iqm.set_title(textwrap.fill(f"{result.task}: final scores", 44))
            iqm.set_xlabel(f"final {result.metric}")
            improvement.set_title(textwrap.fill(f"{result.task}: against the baseline", 44))
        handles = [Line2D([], [], color=color) for color in colors.values()]
        labels = [name + " (baseline)" * (name == baseline) for name in colors]
        figure.legend(handles, labels, loc="lower center", frameon=False)
        figure.suptitle(title, y=1 - 0.1 / height)
    return figure


def _curves(group: Group) -> list[Curve]:
    found = []
    for run in group.runs:
        try:
            found.append(read_curve(run.folder / METRICS))
        except NoValuesError:  # A run need not log a return to have a score.
            continue
        except (ValueError, OSError) as error:
            warnings.warn(f"A curve is left out: {error}", stacklevel=1)
    return found


def _band(panel: tuple[str, str, str], variant: str, tasks: list[list[Curve]]) -> Band | None:
    everything = [curve for curves in tasks for curve in curves]
    first, last = shared_range(everything)
    if first > last:
        return None
    # Variants of about one length share their points, so that equal curves are drawn alike.
    step = 2.0 ** round(math.log2((last - first) / _POINTS or 1))
    x = np.unique((np.arange(first // step, last // step + 2) * step).clip(first, last))
    lines = interquartile_curve([values_at(x, curves) for curves in tasks], _REPLICATES)
    return Band(panel, variant, len(everything), x, *lines)


def _overall_bands(
    curves: dict[tuple[str, str], list[Curve]], variants: list[str], ranges: dict[str, Range]
) -> list[Band | None]:
    """Curves start far below the final scores, so by default they are scaled by their own range."""
    scaled: dict[str, list[list[Curve]]] = {variant: [] for variant in variants}
    for task, keys in split(curves, lambda key: key[1]).items():
        if not (everything := [curve for key in keys for curve in curves[key]]):
            return []
        values = np.concatenate([curve.y for curve in everything])
        ends = ranges.get(task) or (values.min(), values.max())
        longest = max(curve.x[-1] for curve in everything) or 1
        for variant in variants:
            own = curves[variant, task]
            scaled[variant].append([Curve(n, x / longest, normalized(y, ends)) for n, x, y in own])
    panel = OVERALL, "share of the longest training", "return, scaled to each task's range"
    return [_band(panel, variant, tasks) for variant, tasks in scaled.items() if all(tasks)]


def _draw_intervals(axes: Any, estimates: dict[str, Any], colors: dict[str, str]) -> None:
    for place, (variant, (value, low, high)) in enumerate(estimates.items()):
        axes.plot(
            [low, high],
            [place, place],
            color=colors[variant],
            lw=6,
            alpha=0.4,
            solid_capstyle="butt",
        )
        axes.plot(value, place, "o", color=colors[variant])
        if not math.isnan(value):
            name = textwrap.shorten(variant, 50, placeholder="…")
            axes.text(0.01, place - 0.15, name, size=8, transform=axes.get_yaxis_transform())
    axes.set(yticks=[], ylim=(len(estimates), -1))
    axes.grid(alpha=0.3)
