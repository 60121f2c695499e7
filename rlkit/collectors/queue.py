"""The parts that workers have been asked for, from the order until they join a batch."""

import warnings
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from rlkit._keys import KeyPath
from rlkit._tensordicts import Leaves
from rlkit._workers.pool import Pool
from rlkit._workers.shared import TensorLayout, as_slots, slots_layout, tensor_layout
from rlkit.collectors.worker import Caught, Order, Report, Settings


@dataclass
class Part:
    """One worker's share of a batch. Its leaves may be views of shared memory."""

    number: int  # Rises with each order.
    settings: Settings
    source: int
    leaves: Leaves
    groups: dict[KeyPath, tuple[int, ...]] = field(default_factory=dict)
    done: bool = False
    error: Exception | None = None


class WorkerQueue:
    """The parts of one worker, oldest first, and the shared memory that they pass through."""

    def __init__(self) -> None:
        self.parts: deque[Part] = deque()
        self.unanswered: deque[Part | None] = deque()  # None: new memory was sent.
        self.slots, self.orders = as_slots({}), 0
        self.wanted: TensorLayout | None = None  # Of the last part, if it did not fit the slots.
        self.warned: Counter[tuple[str, type[Warning]]] = Counter()
        self.report, self.answered = Report(None, {}, False, 0.0, []), False


class Queue:
    """Holds up to `depth` parts of each worker in a pool.

    A part that is lost leaves a gap in its episodes. So after an error, or an interrupt in the
    middle of the bookkeeping, the queue drops all parts, and every env starts an episode with a
    new id. No reader can then take the steps on both sides of the gap for one episode.
    """

    def __init__(self, pool: Pool, depth: int) -> None:
        self.pool, self.depth = pool, depth
        self.workers = [WorkerQueue() for _ in range(len(pool))]
        self._needs_restart = False
        self.ordered = 0
        self._can_share = True
        self._warned: Counter[tuple[str, type[Warning]]] = Counter()

    def __len__(self) -> int:
        return sum(len(own.parts) for own in self.workers)

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Have the next `recover` start afresh, unless the block gets to its end."""
        self._needs_restart = True
        yield
        self._needs_restart = False

    def restart(self) -> None:
        """Drop all parts, and start new episodes."""
        self._needs_restart = True
        self.recover()

    def recover(self) -> None:
        """Start afresh if a part may have been lost, and refuse a queue that is closed."""
        self.pool.check_open()
        if self._needs_restart:
            self.clear()
            self.pool.call("restart")
            self._needs_restart = False

    def clear(self) -> None:
        """Wait for the workers, and drop all that they have gathered."""
        self.pool.settle()
        for own in self.workers:
            own.parts.clear()
            own.unanswered.clear()

    def sources(self) -> set[int]:
        """The slots of weights that workers may still read."""
        return {part.source for own in self.workers for part in own.unanswered if part}

    def order(self, worker: int, order: Order) -> None:
        """Ask a worker for a part."""
        own = self.workers[worker]
        with self.changing():
            if own.wanted is not None:
                self._share(worker, own.wanted)
            target = own.orders % self.depth
            part = Part(self.ordered, order.settings, order.source, own.slots[target])
            self.pool.send(worker, "collect", order, target)
            own.parts.append(part)
            own.unanswered.append(part)
            own.orders, self.ordered = own.orders + 1, self.ordered + 1

    def _share(self, worker: int, layout: TensorLayout) -> None:
        """Make room for parts like one that had to come as a message, as the first always does."""
        own = self.workers[worker]
        if self._can_share and layout != tensor_layout(own.slots[0]):
            try:
                arrays = slots_layout(layout, self.depth)
                own.slots = as_slots(self.pool.send_memory(worker, "attach_targets", arrays))
                own.unanswered.append(None)
            except MemoryError as error:
                self._can_share = False
                warnings.warn(
                    f"{error} Batches are pickled instead, which is slower.", stacklevel=6
                )
        own.wanted = None

    def wait(self, everyone: bool) -> list[int]:
        """Wait for the next part of every worker, or of any, and say whose parts to take."""
        while True:
            heads = {i: own.parts[0] for i, own in enumerate(self.workers) if own.parts}
            done = [worker for worker, part in heads.items() if part.done]
            self._raise_first(*(heads[worker] for worker in done))
            if everyone and len(done) == len(self.workers):
                return done
            if not everyone and done:
                return [min(done, key=lambda worker: heads[worker].number)]
            self._receive()

    def drain(self) -> None:
        """Wait until the workers are idle. Their parts stay queued."""
        self.recover()
        while any(own.unanswered for own in self.workers):
            self._receive()
        self._raise_first(*(part for own in self.workers for part in own.parts))

    def _raise_first(self, *parts: Part) -> None:
        for part in parts:
            if part.error is not None:
                self._needs_restart = True
                raise part.error

    def _receive(self) -> None:
        for worker in self.pool.ready():
            with self.changing():
                caught = self._take_answer(worker)
            for warning in caught:  # What every worker says is passed on once.
                self.workers[worker].warned[warning] += 1
                if self.workers[worker].warned[warning] > self._warned[warning]:
                    self._warned[warning] += 1
                    warnings.warn(*warning, stacklevel=5)

    def _take_answer(self, worker: int) -> Caught:
        own = self.workers[worker]
        part = own.unanswered.popleft()
        try:
            (report,) = self.pool.receive([worker])
        except Exception as error:
            if part is None:
                self.pool.close()  # The worker would write where nobody reads.
                raise
            part.error, part.done = error, True  # The parts before it are good, and come first.
            return []
        if part is None:
            return []
        if report.leaves is not None:
            part.leaves, own.wanted = report.leaves, tensor_layout(report.leaves)
        part.groups, part.done = report.groups, True
        own.report, own.answered = report._replace(leaves=None), True
        return report.caught

    def state(self) -> list[list[dict[str, Any]]]:
        """A copy of the parts, once they are done."""
        self.drain()
        return [
            [
                {
                    "number": part.number,
                    "settings": list(part.settings),
                    "leaves": [[list(path), value.clone()] for path, value in part.leaves.items()],
                    "groups": [[list(path), list(shape)] for path, shape in part.groups.items()],
                }
                for part in own.parts
            ]
            for own in self.workers
        ]

    def load(self, state: list[list[dict[str, Any]]]) -> None:
        """Add the parts of a `state` to an empty queue."""
        for own, parts in zip(self.workers, state, strict=True):
            for saved in parts:
                leaves = {tuple(path): value.clone() for path, value in saved["leaves"]}
                groups = {tuple(path): tuple(shape) for path, shape in saved["groups"]}
                settings = Settings(*saved["settings"])
                own.parts.append(Part(saved["number"], settings, 0, leaves, groups, done=True))
                self.ordered = max(self.ordered, saved["number"] + 1)

    def close(self) -> None:
        """End the workers, and let go of the shared memory."""
        for own in self.workers:
            own.parts, own.unanswered, own.slots = deque(), deque(), as_slots({})
        self.pool.close()
