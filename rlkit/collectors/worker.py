"""A `Collector` in a worker process, which gathers its part of each batch to order."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict.nn import InteractionType, set_interaction_type
from torch import Tensor

from rlkit._keys import KeyPath
from rlkit._moments import MomentSync, RunningMoments
from rlkit._seeding import get_globals, seed_globals, set_globals
from rlkit._tensordicts import Leaves, flatten, groups_of
from rlkit._workers.serve import Note
from rlkit._workers.shared import as_slots, tensor_layout
from rlkit.collectors.collector import Collector
from rlkit.collectors.remote_env import Description, call_envs, describe
from rlkit.collectors.replica import Edition, Inherited, Subscriber
from rlkit.envs.parallel import adopt_gym_registry
from rlkit.envs.serial import Factory, Members

NEW_STATISTICS: KeyPath = ("<news>",)
"""The key, in a part, of what the normalisers have seen in it. Checkpoints hold this spelling."""
TRAJ_IDS: KeyPath = ("collector", "traj_ids")

Caught = list[tuple[str, type[Warning]]]
"""Warnings, for the parent to give."""


class Settings(NamedTuple):
    """How a part is gathered."""

    version: int
    interaction: str
    training: bool | None  # The env's mode, if the parent has set one.


class Order(NamedTuple):
    """The request for one part."""

    settings: Settings
    edition: Edition
    source: int  # The slot that holds the policy and the statistics.
    random_steps: int


class Report(NamedTuple):
    """The answer to an order. It holds the part only if that does not fit the shared memory."""

    leaves: Leaves | None
    groups: dict[KeyPath, tuple[int, ...]]
    compiled: bool
    compile_seconds: float
    caught: Caught


def statistics_of(moments: Sequence[RunningMoments]) -> dict[Any, Tensor]:
    """The tensors of an env's normalisers, by their keys in a slot of shared memory."""
    return {
        (index, name): value
        for index, each in enumerate(moments)
        for name, value in each.named_buffers()
    }


class Worker:
    """Worker `index` of `count`. A forked one has `inherited` what the policy cannot pickle."""

    def __init__(
        self,
        factory: Factory,
        inherited: Inherited,
        index: int,
        count: int,
        seed: int,
        registry: dict[str, Any],
        _: Note,
    ) -> None:
        adopt_gym_registry(registry)
        seed_globals(np.random.SeedSequence(seed, spawn_key=(2**31 + 2,)))
        self.index, self.count = index, count
        self.members = Members([factory], index)
        self.env = self.members.envs[0]
        self.env.set_seed(seed)
        self.subscriber = Subscriber(inherited, self.env.device)
        self.statistics = MomentSync(self.env)
        self.training: bool | None = None
        self.targets, self.caught = as_slots({}), Caught()
        warnings.showwarning = self._catch

    def _catch(self, message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
        self.caught.append((str(message), category))

    def describe(self) -> Description:
        """What the parent needs to know of the env."""
        return describe(self.env, whole=self.index == 0)

    def prepare(self, steps: int, has_policy: bool, options: dict[str, Any]) -> None:
        """Make the collector."""
        frames = steps * self.env.batch_size.numel()
        policy = self.subscriber.replica if has_policy else None
        self.collector = Collector(self.env, policy, frames_per_batch=frames, **options)

    def update_policy(self, edition: Edition, source: int) -> None:
        """Act with the policy in that slot from now on."""
        self.subscriber.update(edition, self.sources[source])

    def attach_sources(self, arrays: dict[Any, Any]) -> None:
        """Read the policy and the statistics from these arrays."""
        self.sources = as_slots(arrays)

    def attach_targets(self, arrays: dict[Any, Any]) -> None:
        """Write parts to these arrays."""
        self.targets = as_slots(arrays)

    def collect(self, order: Order, slot: int) -> Report:
        """Gather one part, into that slot."""
        collector = self.collector
        self._obey(order)
        envs = self.env.batch_size.numel()
        collector.init_random_frames = collector.frames + order.random_steps * envs
        with set_interaction_type(InteractionType(order.settings.interaction)):
            batch = next(iter(collector))
            self.subscriber.check(batch, self.sources[order.source])
        leaves = flatten(batch)
        # No two workers share an id, so a change of the id also shows a change of the worker.
        leaves[TRAJ_IDS] = ids = leaves[TRAJ_IDS] * self.count + self.index
        leaves["collector", "policy_version"] = torch.full_like(ids, order.settings.version)
        if not self.env.batch_size:
            leaves = {path: value.unsqueeze(0) for path, value in leaves.items()}
        leaves[NEW_STATISTICS] = self.statistics.increment()
        target = self.targets[slot]
        if fits := tensor_layout(leaves) == tensor_layout(target):
            for path, value in leaves.items():
                target[path].copy_(value)
        sent = None if fits else {path: value.cpu() for path, value in leaves.items()}
        caught, self.caught = self.caught, []
        return Report(sent, groups_of(batch), collector.compiled, collector.compile_seconds, caught)

    def _obey(self, order: Order) -> None:
        self.update_policy(order.edition, order.source)
        self.subscriber.reseed()
        for key, value in statistics_of(self.statistics.moments).items():
            value.copy_(self.sources[order.source][key])
        self.statistics.mark()
        if order.settings.training not in (None, self.training):
            self.training = order.settings.training
            self.env.train(bool(self.training))

    def restart(self) -> None:
        """Start new episodes with the next part."""
        self.env.reset()

    def call(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        """Call a method of each env, or of the only one if it is no container."""
        return call_envs(self.env, name, args, kwargs)

    def get_state(self) -> dict[str, Any]:
        """Everything but the policy, which is the parent's."""
        return {**self.collector.state_dict(), "policy": {}, "generators": get_globals()}

    def check_state(self, state: dict[str, Any]) -> None:
        """Raise if `set_state` would, and change nothing."""
        self.env.check_state(state["env"])

    def set_state(self, state: dict[str, Any]) -> bool:
        """The inverse of `get_state`. Returns whether the episodes go on."""
        self.collector.load_state_dict({**state, "policy": self.subscriber.replica.state_dict()})
        set_globals(state["generators"])
        return self.collector.lost_episodes() is None

    def close(self) -> None:
        """Close the env."""
        self.members.close()
