"""Small envs with known answers, and checks for your own envs and transforms."""

from rlkit.testing.conformance import assert_same, check_containers, check_rollout, check_transform
from rlkit.testing.counting import CountingEnv, CountingGymEnv

__all__ = [
    "CountingEnv",
    "CountingGymEnv",
    "assert_same",
    "check_containers",
    "check_rollout",
    "check_transform",
]
