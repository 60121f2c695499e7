"""Running a policy in an env, to gather data or to score it."""

from rlkit.collectors.collector import Collector
from rlkit.collectors.evaluation import evaluate

__all__ = ["Collector", "evaluate"]
