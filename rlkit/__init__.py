"""Reinforcement learning parts for PyTorch that exchange TensorDicts and compile.

The public API is what the `__all__` of each subpackage lists, such as `rlkit.envs.GymEnv`.
"""

__version__ = "0.1.0"
