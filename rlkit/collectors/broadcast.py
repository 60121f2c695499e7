"""Sending the policy and the statistics of a `MultiCollector` to its workers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rlkit._moments import MomentSync, RunningMoments
from rlkit._workers.shared import as_slots, slots_layout, tensor_layout
from rlkit.collectors.queue import Queue
from rlkit.collectors.snapshot import Inherited, Snapshot, is_equal, pack
from rlkit.collectors.worker import (
    PICKLE,
    Edition,
    statistics_of,
)


class Broadcast:
    """Writes the policy's tensors, and a pickle of the rest, into `slots` sets of shared memory.

    No slot is written while an order names it. So no worker can read torn weights, and nothing
    needs a lock, which a dying process could leave held.

    Attributes:
        slot: The slot that was written last.
        edition: Describes the policy in it.
        version: The number by which users know that policy. A resume sets it back.
    """

    def __init__(
        self,
        queue: Queue,
        snapshot: Snapshot,
        inherited: Inherited,
        moments: Sequence[RunningMoments],
        slots: int,
    ) -> None:
        self.moments, self.statistics = moments, MomentSync(*moments)
        self.version = self.slot = 0
        self.edition = Edition(0, 0)
        self._queue, self._inherited, self._count = queue, inherited, slots
        self._slots = as_slots({})
        self._snapshot = snapshot
        self._outdated = False  # Whether the policy is known to differ from `edition`.
        self._pickled: Tensor | None = None  # None while the structure may be another.
        self._left_out: set[int] = set()
        self._write(snapshot)
        queue.pool.call("update_policy", self.edition, self.slot)

    def has_changed(self, policy: object) -> bool:
        """Whether the policy differs from what was last published."""
        return self._differs(Snapshot(policy))

    def publish(self, snapshot: Snapshot) -> None:
        """Put the policy and the statistics, as they are now, in `slot`."""
        # An attribute, so that the change is not forgotten if what follows is interrupted.
        self._outdated = self._differs(snapshot)
        if self._outdated or self.moments or self._pickled is None:
            self._write(snapshot)

    def resume(self, policy: object, version: int, outdated: bool) -> None:
        """Take the policy as it is now for that `version`, or if `outdated` for the next."""
        self.publish(Snapshot(policy))
        self.version, self._outdated = version, outdated

    def close(self) -> None:
        """Let go of the shared memory."""
        self._slots.clear()

    def _differs(self, snapshot: Snapshot) -> bool:
        if self._outdated or snapshot.structure != self._snapshot.structure or not self._slots:
            return True
        published = self._slots[self.slot]
        return not all(is_equal(t, published[i]) for i, t in enumerate(snapshot.tensors))

    def _write(self, snapshot: Snapshot) -> None:
        pickled, structure = self._pickled, self.edition.structure
        if pickled is None or self._needs_pickling(snapshot):
            pickled, structure = self._pickle(snapshot), structure + 1
        tensors: dict[Any, Tensor] = dict(enumerate(snapshot.tensors))
        tensors |= {**statistics_of(self.moments), PICKLE: pickled}
        if structure != self.edition.structure:
            self._make_room(tensors)
        if len(self._queue.sources()) == self._count:
            self._queue.drain()
        slot = min(set(range(self._count)) - self._queue.sources())
        # Not under no_grad: an interrupt as that is entered or left keeps gradients off for good.
        for key, target in self._slots[slot].items():
            target.copy_(tensors[key].detach())
        step = int(self._outdated)
        self.edition = Edition(self.edition.content + step, structure)
        self.slot, self.version = slot, self.version + step
        self._snapshot, self._pickled, self._outdated = snapshot, pickled, False

    def _needs_pickling(self, snapshot: Snapshot) -> bool:
        if snapshot.structure != self._snapshot.structure:
            return True
        # A `__getstate__` may have derived the pickle from tensors that it does not name.
        published = self._slots[self.slot]
        return not all(is_equal(snapshot.tensors[i], published[i]) for i in self._left_out)

    def _pickle(self, snapshot: Snapshot) -> Tensor:
        resources = {(id(owner), name): value for owner, name, value in self._snapshot.resources}
        for owner, name, value in snapshot.resources:
            if resources.get((id(owner), name), value) is not value:
                raise TypeError(
                    f"The policy uses a new {type(value).__name__}, which cannot be sent to a "
                    "worker process. Make a new MultiCollector."
                )
        try:
            pickled, left_out = pack(snapshot, self._inherited)
        except Exception as error:
            raise TypeError(
                f"The policy cannot be sent to a worker process: {error}. With "
                'start_method="fork", it may keep such objects that it had from the start.'
            ) from error
        for index in sorted(left_out):
            if isinstance(snapshot.sources[index], nn.Parameter):
                raise ValueError(
                    f"{snapshot.name_of(index)} cannot be found in the workers' copy of the "
                    "policy, so it cannot be updated. Let __getstate__ keep the weights."
                )
        self._pickled, self._left_out = None, left_out
        # With room to spare, so that a longer number or string needs no new memory.
        padded = pickled.ljust(1 << len(pickled).bit_length(), b"\0")
        return torch.frombuffer(bytearray(padded), dtype=torch.uint8)

    def _make_room(self, tensors: dict[Any, Tensor]) -> None:
        if (layout := tensor_layout(tensors)) != tensor_layout(self._slots[0]):
            self._queue.drain()
            self._slots.clear()  # After an interrupt, the workers may have either memory.
            arrays = self._queue.pool.share("attach_sources", slots_layout(layout, self._count))
            self._slots = as_slots(arrays)
