"""Keeps the workers' copies of a policy, and of the env's statistics, up to date."""

import warnings
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from rlkit._moments import MomentSync, RunningMoments
from rlkit._workers.shared import as_slots, slots_layout, tensor_layout
from rlkit.collectors.queue import Queue
from rlkit.collectors.reach import Reach, is_equal


class Broadcast:
    """Publishes tensors in `slots` sets of shared memory.

    None is written while an order names it. So no worker can read torn weights, and nothing needs
    a lock, which a dying process could leave held.
    """

    reach: Reach

    def __init__(
        self,
        queue: Queue,
        reach: Reach,
        moments: Sequence[RunningMoments],
        slots: int,
        forked: bool,
    ) -> None:
        self.queue, self.moments, self.count = queue, moments, slots
        self.statistics = MomentSync(*moments)
        self.version = self.slot = 0
        self.outdated = False  # Whether the policy is known to have changed.
        self.astray = False  # Whether the workers may hold another policy than that of `reach`.
        self._ship(reach, inherited=forked)
        self._write()

    def has_changed(self, policy: object) -> bool:
        """Whether the policy differs from what was last published."""
        reach = self._look(policy)
        if self.outdated or reach is not self.reach or reach.named_values() != self.values:
            return True
        published = self.slots[self.slot]
        return not all(is_equal(t, published[name]) for name, t in reach.named_tensors().items())

    def publish(self, policy: object) -> None:
        """Put the policy and the statistics, as they are now, in `slot`."""
        self.outdated = self.has_changed(policy)
        if (reach := self._look(policy)) is not self.reach:
            self._ship(reach)
        elif not self.outdated and not self.moments:
            return
        self._write()
        self.version, self.outdated = self.version + self.outdated, False

    def resume(self, policy: object, version: int, outdated: bool) -> None:
        """Take the policy as it is now for that `version`, or if `outdated` for the next."""
        self.publish(policy)
        self.version, self.outdated = version, outdated

    def unknown_values(self, worker: int) -> dict[str, Any]:
        """The published values that a worker has not been told."""
        told = self.told[worker]
        if told is self.values:
            return {}
        return {name: value for name, value in self.values.items() if value is not told[name]}

    def _look(self, policy: object) -> Reach:
        """`reach`, brought up to date, or else a new one if the workers need a new copy."""
        if self.astray or not self.reach.holds(policy):
            if not (reach := Reach(policy)).is_like(self.reach) or self.astray:
                return reach
            self.reach = reach
        return self.reach

    def _ship(self, reach: Reach, inherited: bool = False) -> None:
        tensors, values, pool = reach.named_tensors(), reach.named_values(), self.queue.pool
        self.queue.drain()
        before, self.astray = self.astray, True
        try:
            with reach.on_cpu():
                found = pool.call("take_policy", None if inherited else reach.policy, values)[0]
        except TypeError as error:
            self.astray = before  # Nothing was sent.
            error.add_note('They hold the policy. With start_method="fork" it is not pickled.')
            raise
        if missing := [name for name in (*tensors, *values) if name not in found]:
            what = "cannot be found in the workers' copy of the policy, so it cannot be updated"
            if weights := [n for n in missing if isinstance(tensors.get(n), nn.Parameter)]:
                raise ValueError(
                    f"{weights[0]} {what}. Make the policy an nn.Module that holds it."
                )
            warnings.warn(f"{missing[0]} {what} there.", stacklevel=5)
        layout = slots_layout(tensor_layout(tensors | self._statistics()), self.count)
        self.slots = as_slots(pool.share("attach_sources", layout))
        self.told, self.values, self.reach = [values] * len(pool), values, reach
        self.astray = False

    def _statistics(self) -> dict[Any, Tensor]:
        return {
            (index, name): value
            for index, moments in enumerate(self.moments)
            for name, value in moments.named_buffers()
        }

    def _write(self) -> None:
        if len(self.queue.sources()) == self.count:
            self.queue.drain()
        slot = min(set(range(self.count)) - self.queue.sources())
        # Not under no_grad: an interrupt as that is entered or left keeps gradients off for good.
        for name, value in (self.reach.named_tensors() | self._statistics()).items():
            self.slots[slot][name].copy_(value.detach())
        self.slot, self.values = slot, self.reach.named_values()
