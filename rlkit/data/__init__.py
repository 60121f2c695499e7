"""Store transitions, in buffers and datasets, and draw batches from them."""

from rlkit.data.batching import minibatches
from rlkit.data.buffers.buffer import ReplayBuffer
from rlkit.data.buffers.samplers import (
    PrioritizedSampler,
    RandomSampler,
    SamplerWithoutReplacement,
    SliceSampler,
)
from rlkit.data.buffers.storages import LazyMemmapStorage, LazyTensorStorage, ListStorage
from rlkit.data.datasets.audit.auditing import audit
from rlkit.data.datasets.audit.findings import Finding
from rlkit.data.datasets.drawing import random_batches
from rlkit.data.datasets.files import from_episodes, load_dataset, save_dataset
from rlkit.data.datasets.windows import Windows, label_episodes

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
