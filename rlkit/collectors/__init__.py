"""Running a policy in an env, to gather data or to score it."""

from rlkit.collectors.collector import Collector
from rlkit.collectors.evaluation import evaluate
from rlkit.collectors.multi import MultiCollector

__all__ = ["Collector", "MultiCollector", "evaluate"]
