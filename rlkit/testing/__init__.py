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
from rlkit.testing import buffers, objectives, simulators

for _part in buffers, objectives, simulators:
    __all__ += _part.__all__
    globals().update({name: getattr(_part, name) for name in _part.__all__})
