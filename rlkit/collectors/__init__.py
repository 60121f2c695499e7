"""Running a policy in an env, to gather data or to score it."""

from rlkit.collectors.collector import Collector
from rlkit.collectors.evaluation import evaluate
from rlkit.collectors.multi import MultiCollector
from rlkit.envs.transforms.inference import InferencePolicy

__all__ = ["Collector", "InferencePolicy", "MultiCollector", "evaluate"]
