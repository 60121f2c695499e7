"""The mode in which a policy is scored."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from rlkit.envs.arrays import SimulatorEnv
from rlkit.envs.base import stepper_of
from rlkit.envs.simulator import Container
from rlkit.envs.transforms.vecnorm import VecNorm


@contextmanager
def scoring(root: object) -> Iterator[None]:
    """Put an env or a policy in evaluation mode, and afterwards each part back as it was."""
    root = getattr(root, "__self__", root)  # A module's method may be the policy.
    modes = [(p, p.training) for p in root.modules()] if isinstance(root, nn.Module) else []

    def switch(on: bool) -> None:
        for part, mode in modes:
            if mode:
                part.training = not on
            if isinstance(part, VecNorm):  # A scale that drifts would make scores incomparable.
                part.scales_rewards = not on
            is_open = isinstance(part, SimulatorEnv) and not stepper_of(part).status.closed
            if is_open and isinstance(part.simulator, Container):
                part.simulator.scoring(on)

    try:
        switch(True)
        yield
    finally:
        switch(False)
