"""One short file per algorithm, made of public parts, to run as it is or to copy.

Each has a `Config`, `defaults(env)` for the settings tuned for a task, `train(config)`, and
`make_collector(config)` or, if it learns from a dataset, `make_policy(config)`.
"""

from rlkit.recipes.common.agents import GroupLosses, agent_groups, agent_transforms, state_keys
from rlkit.recipes.common.collecting import collect_dataset
from rlkit.recipes.common.diffuser_plots import plot_plans
from rlkit.recipes.common.memory import RecurrentConfig, make_memory, previous_action
from rlkit.recipes.common.networks import make_network, policy_width
from rlkit.recipes.common.observations import (
    AsVector,
    Standardized,
    action_transforms,
    is_quantity,
    observed,
    running_norm,
)
from rlkit.recipes.common.off_policy import OffPolicyConfig, SoftActorConfig, learn_from_replay
from rlkit.recipes.common.offline import OfflineConfig, OfflineValueConfig, learn_from_dataset
from rlkit.recipes.common.on_policy import OnPolicyConfig
from rlkit.recipes.common.online import OnlineConfig
from rlkit.recipes.common.registry import ALGORITHMS, load_policy
from rlkit.recipes.common.replay_scales import ReplayScales
from rlkit.recipes.common.transitions import Transitions

__all__ = [
    "ALGORITHMS",
    "AsVector",
    "GroupLosses",
    "OffPolicyConfig",
    "OfflineConfig",
    "OfflineValueConfig",
    "OnPolicyConfig",
    "OnlineConfig",
    "RecurrentConfig",
    "ReplayScales",
    "SoftActorConfig",
    "Standardized",
    "Transitions",
    "action_transforms",
    "agent_groups",
    "agent_transforms",
    "collect_dataset",
    "is_quantity",
    "learn_from_dataset",
    "learn_from_replay",
    "load_policy",
    "make_memory",
    "make_network",
    "observed",
    "plot_plans",
    "policy_width",
    "previous_action",
    "running_norm",
    "state_keys",
]
