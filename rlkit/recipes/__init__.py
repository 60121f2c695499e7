"""One short file per algorithm, made of public parts, to run as it is or to copy.

Each has a `Config`, `defaults(env)` for the settings tuned for a task, `make_collector(config)`
and `train(config)`.
"""

from rlkit.recipes.networks import make_network, policy_width
from rlkit.recipes.registry import ALGORITHMS, load_policy

__all__ = ["ALGORITHMS", "load_policy", "make_network", "policy_width"]
