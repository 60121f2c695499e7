"""The statistics of Agarwal et al. (2021), with intervals from a stratified bootstrap.

A replicate draws runs with replacement within each task, and keeps the tasks. It is held as a row
that counts how often each run was drawn, so the scores are sorted once for all replicates.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

_PERCENTILES = (2.5, 97.5)
_BLOCK = 1 << 16  # Counts that are worked on at a time, so that they stay in the cache.


class Estimate(NamedTuple):
    """A value and its 95% interval. One run says nothing of the spread, so its interval is NaN."""

    value: float
    low: float = math.nan
    high: float = math.nan


def interquartile_mean(scores: Mapping[str, ArrayLike], *, replicates: int = 10_000) -> Estimate:
    """The mean of the middle half of all scores. `scores` has, for each task, one for each run.

    Tasks count equally, however many runs each has. Their scores should be on one scale.

    >>> interquartile_mean({"a": [0, 2, 3, 4], "b": [1, 5, 6, 100]}).value
    3.5
    """
    columns = [each[:, None] for each in _checked(scores).values()]
    return Estimate(*interquartile_curve(columns, replicates)[:, 0].tolist())


def interquartile_curve(tasks: Sequence[np.ndarray], replicates: int) -> np.ndarray:
    """The mean and both ends of its interval, `[3, points]`, from each task's `[runs, points]`."""
    sizes, values = [len(each) for each in tasks], np.concatenate(tasks)
    total, cut = len(values), len(values) // 4
    weights = np.repeat([total / (len(sizes) * size) for size in sizes], sizes)
    orders = values.argsort(0, kind="stable").T

    def means(counts: np.ndarray) -> np.ndarray:
        weighted, found = counts * weights, []
        for column, order in zip(values.T, orders, strict=True):
            # Each sorted score fills a stretch of the total weight. The middle half is kept.
            ends = weighted[:, order].cumsum(1).clip(cut, total - cut)
            above_lowest = column[order] - column[order[0]]  # Equal scores stay exactly equal.
            kept = np.diff(ends, prepend=cut) @ above_lowest
            found.append(column[order[0]] + kept / (total - 2 * cut))
        return np.stack(found, 1)

    drawn = np.concatenate([means(counts) for counts in _draws(sizes, replicates)])
    return np.concatenate([means(np.ones((1, total))), _interval(drawn, sizes)])


def probability_of_improvement(
    scores: Mapping[str, ArrayLike], baseline: Mapping[str, ArrayLike], *, replicates: int = 2000
) -> Estimate:
    """The chance that a run scores above one of the baseline, on a task that is picked at random.

    A tie counts as half. Only the order within each task matters, so scores need no common scale.

    >>> probability_of_improvement({"a": [2, 4]}, {"a": [1, 2]}).value
    0.875
    """
    ours, theirs = _checked(scores), _checked(baseline)
    if ours.keys() != theirs.keys():
        raise ValueError(
            f"Both sides need the same tasks, but the scores have {list(ours)} and the baseline "
            f"has {list(theirs)}. Leave out those that only one has."
        )
    wins = [(1 + np.sign(ours[task][:, None] - theirs[task])) / 2 for task in ours]
    sizes = [size for each in wins for size in each.shape]

    def chances(counts: np.ndarray) -> np.ndarray:
        parts = np.split(counts, np.cumsum(sizes)[:-1], axis=1)
        triples = zip(parts[::2], wins, parts[1::2], strict=True)
        return np.mean([(x @ won * y).sum(1) / won.size for x, won, y in triples], 0)

    drawn = np.concatenate([chances(counts) for counts in _draws(sizes, replicates)])
    return Estimate(chances(np.ones((1, sum(sizes)))).item(), *_interval(drawn, sizes).tolist())


def _checked(scores: Mapping[str, ArrayLike]) -> dict[str, np.ndarray]:
    """The tasks and their scores, sorted so that the order of neither changes an interval."""
    if not isinstance(scores, Mapping) or not scores:
        raise ValueError(f'Pass the scores by task, as in {{"a": [1.0, 2.5]}}, not {scores!r}.')
    found = {task: np.asarray(scores[task], float) for task in sorted(scores)}
    for task, each in found.items():
        if each.ndim != 1 or not len(each) or not np.isfinite(each).all():
            raise ValueError(f"The task {task} needs one finite score for each run, not {each}.")
    return {task: np.sort(each) for task, each in found.items()}


def _draws(sizes: Sequence[int], replicates: int) -> Iterator[np.ndarray]:
    """Blocks of `[replicates, runs]` counts, for strata of these sizes. They never vary."""
    generator, total = np.random.default_rng(0), sum(sizes)
    firsts, spans = np.repeat(np.cumsum(sizes) - sizes, sizes), np.repeat(sizes, sizes)
    block = max(1, _BLOCK // total)
    for done in range(0, replicates, block):
        rows = min(block, replicates - done)
        runs = firsts + (generator.random((rows, total)) * spans).astype(np.int64)
        runs += np.arange(rows)[:, None] * total
        yield np.bincount(runs.ravel(), minlength=runs.size).reshape(rows, total)


def _interval(drawn: np.ndarray, sizes: Sequence[int]) -> np.ndarray:
    ends = np.percentile(drawn, _PERCENTILES, axis=0)
    return ends if min(sizes) > 1 else np.full_like(ends, math.nan)
