"""The learning curve of one run."""

from pathlib import Path
from typing import Any, BinaryIO


def plain_text() -> Any:
    """A context in which matplotlib takes a name with dollar signs for text, and not for maths."""
    import matplotlib

    return matplotlib.rc_context({"text.parse_math": False, "text.usetex": False})


def plot_curve(
    rows: list[dict[str, float]],
    final: float,
    title: str,
    path: Path | BinaryIO,
    best_at: int | None = None,
) -> None:
    """Draw the returns along a run, and the final evaluation of its last or best policy."""
    from matplotlib.figure import Figure

    x = next(iter(rows[-1]))
    labels = {"train_return": "training episodes", "eval_return": "small evaluations"}
    with plain_text():
        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.subplots()
        for y, label in labels.items():
            if points := [(row[x], row[y]) for row in rows if y in row]:
                axes.plot(*zip(*points, strict=True), label=label)
        label = f"evaluation{' of the best policy' if best_at else ''}: {final:.1f}"
        axes.plot(best_at or rows[-1][x], final, "*", markersize=12, label=label)
        axes.set(xlabel=x, ylabel="return", title=title)
        axes.grid(alpha=0.3)
        axes.legend()
        figure.savefig(path, dpi=120)
