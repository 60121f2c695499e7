"""Store transitions, in buffers and datasets, and draw batches from them."""

from rlkit.data.batching import Stack, minibatches, random_batches
from rlkit.data.buffers.buffer import ReplayBuffer
from rlkit.data.buffers.hindsight import HindsightSampler
from rlkit.data.buffers.list_storage import ListStorage
from rlkit.data.buffers.mixed import MixedReplayBuffer
from rlkit.data.buffers.ring import Ring
from rlkit.data.buffers.samplers import (
    Draw,
    PrioritizedSampler,
    RandomSampler,
    Sampler,
    SamplerWithoutReplacement,
    SliceSampler,
)
from rlkit.data.buffers.storages import LazyMemmapStorage, LazyTensorStorage, Storage
from rlkit.data.datasets.audit.auditing import audit
from rlkit.data.datasets.audit.chunks import Finding
from rlkit.data.datasets.files import from_episodes, load_dataset, save_dataset
from rlkit.data.datasets.info import DatasetInfo, TableColumn, dataset_info, episode_returns
from rlkit.data.datasets.windows import Windows, label_episodes
from rlkit.data.tables.loading import load_table

__all__ = [
    "DatasetInfo",
    "Draw",
    "Finding",
    "HindsightSampler",
    "LazyMemmapStorage",
    "LazyTensorStorage",
    "ListStorage",
    "MixedReplayBuffer",
    "PrioritizedSampler",
    "RandomSampler",
    "ReplayBuffer",
    "Ring",
    "Sampler",
    "SamplerWithoutReplacement",
    "SliceSampler",
    "Stack",
    "Storage",
    "TableColumn",
    "Windows",
    "audit",
    "dataset_info",
    "episode_returns",
    "from_episodes",
    "label_episodes",
    "load_dataset",
    "load_table",
    "minibatches",
    "random_batches",
    "save_dataset",
]
