"""A `Collector` in a worker process, which gathers its part of each batch to order."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict.nn import InteractionType, set_interaction_type
from torch import nn

from rlkit._keys import Path
from rlkit._moments import MomentSync
from rlkit._tensordicts import Leaves, flatten, groups_of
from rlkit._workers.serve import Note, get_globals, seed_globals, set_globals
from rlkit._workers.shared import as_slots, tensor_layout
from rlkit.collectors.collector import Collector
from rlkit.collectors.reach import Reach, is_equal
from rlkit.collectors.remote_env import Description, describe
from rlkit.envs.parallel import adopt_gym_registry
from rlkit.envs.runner import Policy
from rlkit.envs.serial import Factory, Members
from rlkit.envs.state import check_fits

NEWS: Path = ("<news>",)
"""The key, in a part, of what the normalisers have seen in it."""
TRAJ_IDS: Path = ("collector", "traj_ids")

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
    source: int  # The slot that holds the weights and statistics.
    target: int  # The slot for the part.
    values: dict[str, Any]  # The plain values of the policy that have changed.
    random_steps: int


class Report(NamedTuple):
    """The answer to an order. It holds the part only if that does not fit the shared memory."""

    leaves: Leaves | None
    groups: dict[Path, tuple[int, ...]]
    compiled: bool
    compile_seconds: float
    caught: Caught


class _Replaceable(nn.Module):
    """Lets a collector, and the graphs that it has compiled, outlast a policy."""

    policy: Any

    def forward(self, td: Any) -> Any:
        return self.policy(td)


class Worker:
    """Worker `index` of `count`. A forked one inherits its `policy`."""

    def __init__(
        self,
        factory: Factory,
        policy: Policy | None,
        index: int,
        count: int,
        seed: int,
        registry: dict[str, Any],
        _: Note,
    ) -> None:
        adopt_gym_registry(registry)
        seed_globals(np.random.SeedSequence(seed, spawn_key=(2**31 + 2,)))
        self.index, self.count, self.inherited = index, count, policy
        self.members = Members([factory], index)
        self.env = self.members.envs[0]
        self.env.set_seed(seed)
        self.holder, self.statistics = _Replaceable(), MomentSync(self.env)
        self.training: bool | None = None
        self.targets, self.caught = as_slots({}), Caught()
        warnings.showwarning = self._catch

    def _catch(self, message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
        self.caught.append((str(message), category))

    def describe(self) -> Description:
        """What the parent needs to know of the env."""
        return describe(self.env, self.members, whole=self.index == 0)

    def prepare(self, steps: int, has_policy: bool, options: dict[str, Any]) -> None:
        """Make the collector."""
        frames = steps * self.env.batch_size.numel()
        policy = self.holder if has_policy else None
        self.collector = Collector(self.env, policy, frames_per_batch=frames, **options)

    def take_policy(self, sent: Policy | None, values: dict[str, Any]) -> set[str]:
        """Use this policy, or else the inherited one, and name all that it can reach here."""
        policy = self.inherited if sent is None else sent
        self.reach = reach = Reach(policy)
        reach.write({}, values)
        for tensor in reach.named_tensors().values():
            if tensor.is_shared() or tensor.device != self.env.device:
                tensor.data = tensor.data.to(self.env.device, copy=True)
        vars(self.holder).pop("policy", None)
        self.holder._modules.clear()
        self.holder.policy, self.unchecked = policy, True
        return {*reach.named_tensors(), *reach.named_values()}

    def attach_sources(self, arrays: dict[Any, Any]) -> None:
        """Read weights and statistics from these arrays."""
        self.sources = as_slots(arrays)

    def attach_targets(self, arrays: dict[Any, Any]) -> None:
        """Write parts to these arrays."""
        self.targets = as_slots(arrays)

    def collect(self, order: Order) -> Report:
        """Gather one part."""
        collector, source = self.collector, self.sources[order.source]
        self._obey(order)
        envs = self.env.batch_size.numel()
        collector.init_random_frames = collector.frames + order.random_steps * envs
        with set_interaction_type(InteractionType(order.settings.interaction)):
            batch = collector._collect()
        if self.unchecked:
            self._warn_about_changes(source)
        leaves = flatten(batch)
        leaves[TRAJ_IDS] = ids = leaves[TRAJ_IDS] * self.count + self.index
        leaves["collector", "policy_version"] = torch.full_like(ids, order.settings.version)
        if not self.env.batch_size:
            leaves = {path: value.unsqueeze(0) for path, value in leaves.items()}
        leaves[NEWS] = self.statistics.news()
        target = self.targets[order.target]
        if fits := tensor_layout(leaves) == tensor_layout(target):
            for path, value in leaves.items():
                target[path].copy_(value)
        sent = None if fits else {path: value.cpu() for path, value in leaves.items()}
        caught, self.caught = self.caught, []
        return Report(sent, groups_of(batch), collector.compiled, collector.compile_seconds, caught)

    def _obey(self, order: Order) -> None:
        source = self.sources[order.source]
        self.reach.write(source, order.values)
        self.reach.reseed()
        for index, moments in enumerate(self.statistics.moments):
            for name, value in moments.named_buffers():
                value.copy_(source[index, name])
        self.statistics.mark()
        if order.settings.training not in (None, self.training):
            self.training = order.settings.training
            self.env.train(bool(self.training))

    def _warn_about_changes(self, source: dict[Any, torch.Tensor]) -> None:
        self.unchecked = False
        for name, own in self.reach.named_tensors().items():
            if name in source and not is_equal(own, source[name]):
                self._catch(
                    f"The policy changes {name} as it acts, and what workers change is lost after "
                    'each batch. Keep such state under "next", or put the layer in eval mode.',
                    UserWarning,
                )
                return

    def restart(self) -> None:
        """Start new episodes with the next part."""
        self.env._claim(started=False)

    def call(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        """Call a method of each env, or of the only one if it is no container."""
        try:
            each = self.env._lookup("call")
        except AttributeError:
            return self.members.call(name, args, kwargs)
        return each(name, *args, **kwargs)

    def get_state(self) -> dict[str, Any]:
        """Everything but the policy, which is the parent's."""
        return {**self.collector.state_dict(), "policy": {}, "generators": get_globals()}

    def check_state(self, state: dict[str, Any]) -> None:
        """Raise if `set_state` would, and change nothing."""
        check_fits(self.env, state["env"])

    def set_state(self, state: dict[str, Any]) -> bool:
        """The inverse of `get_state`. Returns whether the episodes go on."""
        self.collector.load_state_dict({**state, "policy": self.holder.state_dict()})
        set_globals(state["generators"])
        return self.collector.lost_episodes() is None

    def close(self) -> None:
        """Close the env."""
        self.members.close()
