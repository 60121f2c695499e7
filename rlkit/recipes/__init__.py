"""One short file per algorithm, made of public parts, to run as it is or to copy.

Each has a `Config`, `defaults(env)` for the settings tuned for a task, `train(config)`, and
`make_collector(config)` or, if it learns from a dataset, `make_policy(config)`.
"""

from rlkit.recipes.common.collecting import collect_dataset
from rlkit.recipes.common.networks import make_network, policy_width
from rlkit.recipes.common.observations import observed
from rlkit.recipes.common.off_policy import OffPolicyConfig, learn_from_replay
from rlkit.recipes.common.offline import OfflineConfig, OfflineValueConfig, learn_from_dataset
from rlkit.recipes.common.on_policy import OnPolicyConfig
from rlkit.recipes.common.online import OnlineConfig
from rlkit.recipes.common.registry import ALGORITHMS, load_policy

__all__ = [
    "ALGORITHMS",
    "OffPolicyConfig",
    "OfflineConfig",
    "OfflineValueConfig",
    "OnPolicyConfig",
    "OnlineConfig",
    "collect_dataset",
    "learn_from_dataset",
    "learn_from_replay",
    "load_policy",
    "make_network",
    "observed",
    "policy_width",
]
