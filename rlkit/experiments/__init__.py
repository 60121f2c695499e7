"""Many runs at once: training them in a sweep, and saying which did better."""

from rlkit.experiments.comparing import Comparison, Result, compare
from rlkit.experiments.curves import plot
from rlkit.experiments.statistics import Estimate, interquartile_mean, probability_of_improvement
from rlkit.experiments.sweeping import Outcome, sweep

__all__ = [
    "Comparison",
    "Estimate",
    "Outcome",
    "Result",
    "compare",
    "interquartile_mean",
    "plot",
    "probability_of_improvement",
    "sweep",
]
