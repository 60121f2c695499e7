"""Tasks written in tensors, which are batched, run on any device and can be traced."""

from collections.abc import Callable

from rlkit.envs.base import EnvBase

TASKS: dict[str, Callable[..., EnvBase]] = {}
