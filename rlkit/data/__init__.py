"""Store transitions, in buffers and datasets, and draw batches from them."""

from rlkit.data._audit.findings import Finding
from rlkit.data.auditing import audit
from rlkit.data.batching import minibatches
from rlkit.data.buffer import ReplayBuffer
from rlkit.data.datasets import from_episodes, load_dataset, save_dataset
from rlkit.data.drawing import random_batches
from rlkit.data.samplers import (
    PrioritizedSampler,
    RandomSampler,
    SamplerWithoutReplacement,
    SliceSampler,
)
from rlkit.data.storages import LazyMemmapStorage, LazyTensorStorage, ListStorage
from rlkit.data.windows import Windows, label_episodes

__all__ = [
    "Finding",
    "LazyMemmapStorage",
    "LazyTensorStorage",
    "ListStorage",
    "PrioritizedSampler",
    "RandomSampler",
    "ReplayBuffer",
    "SamplerWithoutReplacement",
    "SliceSampler",
    "Windows",
    "audit",
    "from_episodes",
    "label_episodes",
    "load_dataset",
    "minibatches",
    "random_batches",
    "save_dataset",
]
