"""A run's table of metrics, and its learning curve."""

import csv
from collections.abc import Mapping
from pathlib import Path


class MetricsFile:
    """A CSV file that grows by a row at a time, and by a column when a new name appears."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.rows: list[dict[str, float]] = []
        self._columns: dict[str, None] = {}

    def append(self, row: Mapping[str, float]) -> None:
        """Add a row, and write it out at once."""
        self.rows.append(dict(row))
        rewrite = not row.keys() <= self._columns.keys()
        self._columns |= dict.fromkeys(row)
        target = self.path.with_suffix(".tmp") if rewrite else self.path
        with target.open("w" if rewrite else "a", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list(self._columns))
            if rewrite:
                writer.writeheader()
            writer.writerows(self.rows if rewrite else self.rows[-1:])
        if rewrite:
            target.replace(self.path)


def plot_curve(rows: list[dict[str, float]], final: float, title: str, path: Path) -> None:
    """Draw the returns of training episodes, and the final evaluation."""
    from matplotlib.figure import Figure

    x = "frames" if "frames" in rows[-1] else "updates"
    y, label = ("train_return", "training") if x == "frames" else ("eval_return", "a few")
    points = [(row[x], row[y]) for row in rows if y in row]
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot([x for x, _ in points], [y for _, y in points], label=f"{label} episodes")
    axes.plot(rows[-1][x], final, "*", markersize=12, label=f"evaluation: {final:.1f}")
    axes.set(xlabel=x, ylabel="return", title=title)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=120)
