"""Small envs with known answers, and a check for each kind of part that you can write."""

from rlkit.testing.buffers import check_sampler, check_storage
from rlkit.testing.checkpoints import check_checkpoint
from rlkit.testing.conformance import (
    assert_same,
    check_containers,
    check_rollout,
    check_simulator,
    check_transform,
)
from rlkit.testing.counting import CountingEnv, CountingGymEnv
from rlkit.testing.objectives import (
    check_distribution,
    check_estimator,
    check_loss,
    check_target_updater,
)

__all__ = [
    "CountingEnv",
    "CountingGymEnv",
    "assert_same",
    "check_checkpoint",
    "check_containers",
    "check_distribution",
    "check_estimator",
    "check_loss",
    "check_rollout",
    "check_sampler",
    "check_simulator",
    "check_storage",
    "check_target_updater",
    "check_transform",
]
