import itertools
import math

import numpy as np
import pytest

from rlkit.experiments import interquartile_mean, probability_of_improvement
from rlkit.experiments.statistics import interquartile_curve

stats = pytest.importorskip("scipy.stats")


def draw(seed, sizes):
    generator = np.random.default_rng(seed)
    return {f"t{i}": generator.gamma(2, 1 + i, size) for i, size in enumerate(sizes)}


def scipys_interval(samples, statistic):
    """Samples that are not paired are drawn independently, as strata are."""
    options = {"n_resamples": 20_000, "method": "percentile", "rng": 1}
    return stats.bootstrap(samples, statistic, **options).confidence_interval


@pytest.mark.parametrize("sizes", [[10], [7, 7, 7], [5] * 6])
def test_the_interquartile_mean_and_its_interval_are_scipys(sizes):
    def pooled(*samples, axis=-1):
        return stats.trim_mean(np.concatenate(samples, axis), 0.25, axis)

    scores = draw(0, sizes)
    found, (low, high) = interquartile_mean(scores), scipys_interval([*scores.values()], pooled)
    assert found.value == pytest.approx(pooled(*scores.values()), abs=1e-12)
    assert found[1:] == pytest.approx((low, high), abs=0.025 * (high - low))


def test_the_probability_of_improvement_and_its_interval_are_scipys():
    def chance(a, b, c, d, axis=-1):
        options = {"axis": axis, "method": "asymptotic"}
        first, second = (
            stats.mannwhitneyu(*pair, **options).statistic for pair in [(a, c), (b, d)]
        )
        return (first / (8 * 6) + second / (5 * 9)) / 2

    ours, theirs = (
        {t: x.round() for t, x in draw(*each).items()} for each in [(0, [8, 5]), (1, [6, 9])]
    )
    samples = [*ours.values(), *theirs.values()]
    found, (low, high) = probability_of_improvement(ours, theirs), scipys_interval(samples, chance)
    assert found.value == pytest.approx(chance(*samples))
    assert found[1:] == pytest.approx((low, high), abs=0.05 * (high - low))


def test_a_task_counts_the_same_however_many_runs_it_has():
    few, many = [1.0, 2.0, 4.0, 8.0], [3.0, 5.0, 6.0, 9.0]
    expected = (3 + 4 + 5 + 6) / 4
    assert interquartile_mean({"a": few, "b": many * 5}).value == pytest.approx(expected)


def test_runs_are_redrawn_within_their_task():
    assert interquartile_mean({"a": [0.1] * 4, "b": [0.7] * 4}) == pytest.approx([0.4] * 3)


def test_an_interval_depends_on_no_order_and_no_global_seed():
    scores = draw(2, [6, 6])
    np.random.seed(5)
    shuffled = {task: scores[task][::-1] for task in reversed(scores)}
    assert interquartile_mean(scores) == interquartile_mean(shuffled)


def test_a_single_run_has_no_interval():
    for found in [
        interquartile_mean({"a": [3.0], "b": [1.0, 2.0]}),
        probability_of_improvement({"a": [3.0]}, {"a": [1.0, 2.0]}),
    ]:
        assert list(map(math.isnan, found)) == [False, True, True]


def test_a_curve_is_the_estimate_at_each_of_its_points():
    tasks = [np.array([[1.0, 9.0], [2.0, 5.0], [6.0, 0.0]])]
    found = interquartile_curve(tasks, 20_000)
    for point, values in enumerate(tasks[0].T):
        every_draw = [np.mean(each) for each in itertools.product(values, repeat=3)]
        assert found[:, point] == pytest.approx([values.mean(), min(every_draw), max(every_draw)])


@pytest.mark.parametrize(
    ("scores", "message"),
    [({}, "by task"), ([1, 2], "by task"), ({"a": []}, "a needs"), ({"a": [math.nan]}, "finite")],
)
def test_bad_scores_are_refused(scores, message):
    with pytest.raises(ValueError, match=message):
        interquartile_mean(scores)


def test_both_sides_need_the_same_tasks():
    with pytest.raises(ValueError, match="same tasks"):
        probability_of_improvement({"a": [1]}, {"b": [1]})
