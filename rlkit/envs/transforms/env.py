"""An env seen through transforms."""

from typing import Any
from weakref import WeakSet

import torch

from rlkit.envs.base import EnvBase, attribute_of, stepper_of
from rlkit.envs.layout import EnvSpecs
from rlkit.envs.seeds import stream_seed
from rlkit.envs.state import Stateful, resize
from rlkit.envs.transforms.actions import repeats_of
from rlkit.envs.transforms.base import Compose, Transform, seed_transforms
from rlkit.envs.transforms.chain import Chain, Link, Repeat

_IN_USE: WeakSet[Transform] = WeakSet()  # It goes by identity, so a copy of a transform is free.


class TransformedEnv(EnvBase):
    """`env` with transforms, the first of which is nearest to it.

    >>> from rlkit.envs import GymEnv, RewardSum, StepCounter
    >>> env = TransformedEnv(GymEnv("CartPole-v1"), StepCounter(3), RewardSum())
    >>> env.rollout(10)["next", "episode_reward"].flatten().tolist()
    [1.0, 2.0, 3.0]
    """

    base_env: EnvBase
    transform: Compose

    def __init__(self, env: EnvBase, *transforms: Transform) -> None:
        transform = Compose(*transforms)
        free = [member for member in transform if member not in _IN_USE]
        try:
            chain = _chain(env, transform)
        except Exception:
            _IN_USE.difference_update(free)
            raise
        self._setup(chain)
        self.base_env, self.transform = env, transform
        self.backend, self.time_limit = env.backend, env.time_limit

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """`call` of the `SerialEnv` or `ParallelEnv` inside."""
        return attribute_of(self.base_env, "call")(name, *args, **kwargs)

    def set_seed(self, seed: int) -> None:
        super().set_seed(seed)
        self.base_env.set_seed(seed)
        # The number of modules inside tells the streams of nested envs apart.
        seed_transforms(self.transform, stream_seed(seed, 2 + len(list(self.base_env.modules()))))

    def close(self) -> None:
        self.base_env.close()
        super().close()
        _IN_USE.difference_update(self.transform)


def _chain(env: EnvBase, transforms: Compose) -> Chain:
    """The stepper of the transforms. Most often one chain takes them all.

    A chain ends before a transform that repeats its steps, and after one whose `on_action` reads
    observations, which it must see as it left them.
    """
    inner, earlier = stepper_of(env), None
    links: list[Link] = []
    for index, member in enumerate(transforms):
        repeats = repeats_of(member)
        if links and (repeats > 1 or links[-1].sees_observations):
            inner = earlier = Chain(inner, links, earlier)
            links = []
        if repeats > 1:
            parts = (part for each in (env, *list(transforms)[:index]) for part in each.modules())
            inner = Repeat(inner, repeats, [p for p in parts if isinstance(p, Stateful)])
        specs = links[-1].outside if links else inner.specs
        links.append(Link(member, specs, _join(member, specs, env.batch_size, env.device)))
    return Chain(inner, links, earlier)


def _join(
    transform: Transform, specs: EnvSpecs, batch_size: torch.Size, device: torch.device
) -> EnvSpecs:
    """Size the state of a transform for an env, and return the specs outside it."""
    name = type(transform).__name__
    if transform in _IN_USE:
        fits = device == transform.device and (
            transform.shareable or specs == transform.input_specs
        )
        if transform.registered_state or not fits:
            raise ValueError(
                f"This {name} already holds the state or the specs of another env. Make a new "
                "one, or use copy.deepcopy."
            )
    resize(transform, batch_size, device)
    outside = transform.transform_specs(specs)
    if not isinstance(outside, EnvSpecs):
        raise TypeError(f"{name}.transform_specs must return the EnvSpecs.")
    transform.to(device)
    transform.input_specs = specs
    _IN_USE.add(transform)
    return outside
