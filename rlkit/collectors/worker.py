"""A `Collector` in a worker process, which gathers its part of each batch to order."""

import random
import warnings
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.nn import InteractionType, set_interaction_type
from torch import Tensor, nn

from rlkit._keys import KeyPath
from rlkit._modes import acting
from rlkit._moments import MomentSync, RunningMoments
from rlkit._seeding import get_globals, seed_globals, seeded, set_globals
from rlkit._tensordicts import Leaves, flatten, groups_of
from rlkit._workers.serve import Note
from rlkit._workers.shared import as_slots, tensor_layout
from rlkit.collectors.collector import Collector
from rlkit.collectors.remote_env import Description, call_envs, describe
from rlkit.collectors.snapshot import Inherited, Snapshot, Unpacked, is_equal
from rlkit.envs.parallel import adopt_gym_registry
from rlkit.envs.seeds import COLLECTOR_WORKER
from rlkit.envs.serial import Factory, Members

NEW_STATISTICS: KeyPath = ("<news>",)
"""The key, in a part, of what the normalisers have seen in it. Checkpoints hold this spelling."""
TRAJ_IDS: KeyPath = ("collector", "traj_ids")
PICKLE = "pickle"
"""The key of the pickled policy in a slot of shared memory. Its tensors have numbers."""

Slot = Mapping[Any, Tensor]
Caught = list[tuple[str, type[Warning]]]
"""Warnings, for the parent to give."""


class Settings(NamedTuple):
    """How a part is gathered."""

    version: int
    interaction: str
    training: bool | None  # The env's mode, if the parent has set one.


class Edition(NamedTuple):
    """Tells a worker whether the policy in a slot differs from its own."""

    content: int  # It rises with every change.
    structure: int  # It rises when the policy is pickled again.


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
        seed_globals(np.random.SeedSequence(seed, spawn_key=(COLLECTOR_WORKER,)))
        self.index, self.count = index, count
        self.members = Members([factory], index)
        self.env = self.members.envs[0]
        self.env.set_seed(seed)
        self.replica = Replica(inherited, self.env.device)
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
        policy = self.replica.module if has_policy else None
        self.collector = Collector(self.env, policy, frames_per_batch=frames, **options)

    def update_policy(self, edition: Edition, source: int) -> None:
        """Act with the policy in that slot from now on."""
        self.replica.update(edition, self.sources[source])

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
            self.replica.check(batch, self.sources[order.source])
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
        self.replica.reseed()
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
        self.collector.load_state_dict({**state, "policy": self.replica.module.state_dict()})
        set_globals(state["generators"])
        return self.collector.lost_episodes() is None

    def start_anew(self, frames: int, trajs: int) -> None:
        """Go on after that many frames with new episodes, whose numbers start at `trajs`."""
        state = self.collector.state_dict(episodes=False)
        self.collector.load_state_dict(state | {"frames": frames, "trajs": trajs})

    def close(self) -> None:
        """Close the env."""
        self.members.close()


class _Holder(nn.Module):
    """Acts as the policy that it was last given, so that a collector and its graphs outlast one."""

    policy: Any

    def forward(self, td: TensorDictBase) -> Any:
        return self.policy(td)

    def hold(self, policy: object) -> None:
        if hasattr(self, "policy"):  # A function cannot be assigned in place of a module.
            del self.policy
        self.policy = policy


class Replica:
    """Keeps `module` equal to the parent's policy, and refuses a policy that has a memory."""

    def __init__(self, inherited: Inherited, device: torch.device) -> None:
        self.module = _Holder()
        self._inherited, self._device = inherited, device
        self._edition = Edition(-1, -1)
        self._generators: list[Any] = []
        self._batches = 0  # Since the structure changed.
        self._step: TensorDictBase | None = None  # An input, once the policy has changed itself.
        self._follows_tensors = True  # Whether writing to its tensors brings it up to date.

    def update(self, edition: Edition, slot: Slot) -> None:
        """Become the policy in `slot`."""
        if edition.structure != self._edition.structure:
            self._batches, self._step = 0, None
            self._load(slot)
        elif edition != self._edition and self._follows_tensors:
            for index, own in self._tensors.items():
                own.detach().copy_(slot[index])
        elif edition != self._edition:
            self._load(slot)
            if self._step is not None:  # A graph would trace again to see scratch values appear.
                self._act(self._step)
        self._edition = edition

    def reseed(self) -> None:
        """Seed the policy's own generators, whose copies would all draw alike, from torch's."""
        for generator in self._generators:
            seed = int(torch.randint(2**32, ()))
            if isinstance(generator, torch.Generator):
                generator.manual_seed(seed)
            elif isinstance(generator, np.random.Generator):
                generator.bit_generator.state = type(generator.bit_generator)(seed).state
            elif isinstance(generator, np.random.RandomState | random.Random):
                generator.seed(seed)

    def check(self, batch: TensorDictBase, slot: Slot) -> None:
        """Raise if the policy has carried a value of its own from step to step in `batch`.

        After one more step, a policy without a memory equals a new copy that made that step only.
        That tells a memory from a cache or a scratch value, such as the last logits.
        """
        self._batches += 1
        if not self._has_changed_itself(slot):
            return
        self._step = step = batch[..., -1].exclude("next", "collector").clone()
        step["is_init"].fill_(False)
        after_many = self._act(step)
        self._load(slot)
        if name := _difference(after_many, self._act(step)):
            self._load(slot)
            self._batches = 0  # If the caller goes on, the next batch is refused too.
            raise ValueError(
                f"The policy changes {name} as it acts, and what workers change never reaches "
                'your process. Keep such state under "next", change it in the training loop, use '
                "VecNorm for running statistics, or put the layer in eval mode."
            )

    def _has_changed_itself(self, slot: Slot) -> bool:
        # Weights take long to compare and a snapshot longer, so both are done ever more rarely.
        thorough = self._batches.bit_count() == 1  # At each power of two.
        for index, own in self._tensors.items():
            if (thorough or type(own) is not nn.Parameter) and not is_equal(own, slot[index]):
                return True
        # But a user's code may start a cache at any time, which the next weights must not meet.
        if not (thorough or (self._loaded.variables and self._follows_tensors)):
            return False
        now, loaded = Snapshot(self.module.policy), self._loaded
        replaced = list(map(id, now.sources)) != list(map(id, loaded.sources))
        return replaced or now.structure != loaded.structure

    def _act(self, step: TensorDictBase) -> Snapshot:
        """Run the policy once, always with the same noise, and see what it holds then."""
        self._follows_tensors = False  # It may make a cache of these weights.
        gpus = [self._device] if self._device.type == "cuda" else []
        with seeded(0, gpus), torch.no_grad(), acting(self.module):
            self.reseed()
            self.module(step.clone())
        after = Snapshot(self.module.policy)
        self._generators = after.generators  # It may make them on first use.
        return after

    def _load(self, slot: Slot) -> None:
        pickled = slot[PICKLE].numpy().tobytes()
        unpacked = Unpacked(pickled, slot, self._inherited, self._device)
        self._unpacked = unpacked  # It keeps alive what the policy refers to only weakly.
        self.module.hold(unpacked.policy)
        self._loaded = loaded = Snapshot(unpacked.policy)
        self._generators = loaded.generators
        self._tensors = {
            index: torch.from_numpy(source) if isinstance(source, np.ndarray) else source
            for index, source in unpacked.sources.items()
        }
        # A `__setstate__` may have kept copies of the tensors that it was given.
        given = set(map(id, unpacked.sources.values()))
        self._follows_tensors = given <= set(map(id, loaded.sources))


def _difference(one: Snapshot, other: Snapshot) -> str | None:
    """The name of something in which two copies of a policy differ, if there is any."""
    if one.structure != other.structure:
        others = {(name, _outline(value)) for name, value in other.named_values()}
        for name, value in one.named_values():
            if (name, _outline(value)) not in others:
                return name
        return "one of its values"
    for index, tensors in enumerate(zip(one.tensors, other.tensors, strict=True)):
        if not is_equal(*tensors):
            return one.name_of(index)
    return None


def _outline(value: object) -> object:
    """What can be compared of a value without looking into it."""
    if isinstance(value, list | dict | set | deque):
        return len(value)
    return repr(value) if isinstance(value, int | float | str) else None
