"""The parts that workers have been asked for, from the order until they join a batch."""

import warnings
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from rlkit._keys import Path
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
    groups: dict[Path, tuple[int, ...]] = field(default_factory=dict)
    done: bool = False
    error: Exception | None = None


class Lane:
    """The parts of one worker, oldest first, and the shared memory that they pass through."""

    def __init__(self) -> None:
        self.parts: deque[Part] = deque()
        self.unanswered: deque[Part | None] = deque()  # None stands for a gift of memory.
        self.slots, self.orders = as_slots({}), 0
        self.wanted: TensorLayout | None = None
        self.said: Counter[tuple[str, type[Warning]]] = Counter()
        self.report, self.answered = Report(None, {}, False, 0.0, []), False


class Queue:
    """Holds up to `depth` parts of each worker in a pool.

    A part that is lost leaves a gap in its episodes. So after an error, or an interrupt in the
    middle of the bookkeeping, the queue is `astray`: it drops all parts, and episodes start anew.
    """

    def __init__(self, pool: Pool, depth: int) -> None:
        self.pool, self.depth = pool, depth
        self.lanes = [Lane() for _ in range(len(pool))]
        self.astray = False
        self.ordered = 0
        self._can_share = True
        self._said: Counter[tuple[str, type[Warning]]] = Counter()

    def __len__(self) -> int:
        return sum(len(lane.parts) for lane in self.lanes)

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Leave the queue `astray` unless the block gets to its end."""
        self.astray = True
        yield
        self.astray = False

    def recover(self) -> None:
        """Make a queue that is `astray` usable, and refuse one that is closed."""
        self.pool.check_open()
        if self.astray:
            self.clear()
            self.pool.call("restart")
            self.astray = False

    def clear(self) -> None:
        """Wait for the workers, and drop all that they have gathered."""
        self.pool.settle()
        for lane in self.lanes:
            lane.parts.clear()
            lane.unanswered.clear()

    def sources(self) -> set[int]:
        """The slots of weights that workers may still read."""
        return {part.source for lane in self.lanes for part in lane.unanswered if part}

    def order(self, worker: int, settings: Settings, source: int, *rest: Any) -> None:
        """Ask a worker for a part. `rest` is the rest of an `Order`."""
        lane = self.lanes[worker]
        with self.changing():
            if lane.wanted is not None:
                self._share(worker, lane.wanted)
            target = lane.orders % self.depth
            part = Part(self.ordered, settings, source, lane.slots[target])
            self.pool.send(worker, "collect", Order(settings, source, target, *rest))
            lane.parts.append(part)
            lane.unanswered.append(part)
            lane.orders, self.ordered = lane.orders + 1, self.ordered + 1

    def _share(self, worker: int, layout: TensorLayout) -> None:
        """Make room for parts like one that had to come as a message, as the first always does."""
        lane = self.lanes[worker]
        if self._can_share and layout != tensor_layout(lane.slots[0]):
            try:
                arrays = slots_layout(layout, self.depth)
                lane.slots = as_slots(self.pool.send_memory(worker, "attach_targets", arrays))
                lane.unanswered.append(None)
            except MemoryError as error:
                self._can_share = False
                warnings.warn(
                    f"{error} Batches are pickled instead, which is slower.", stacklevel=6
                )
        lane.wanted = None

    def wait(self, everyone: bool) -> list[int]:
        """Wait for the next part of every worker, or of any, and say whose parts to take."""
        while True:
            heads = {i: lane.parts[0] for i, lane in enumerate(self.lanes) if lane.parts}
            done = [worker for worker, part in heads.items() if part.done]
            self._raise_first(*(heads[worker] for worker in done))
            if everyone and len(done) == len(self.lanes):
                return done
            if not everyone and done:
                return [min(done, key=lambda worker: heads[worker].number)]
            self._receive()

    def drain(self) -> None:
        """Wait until the workers are idle. Their parts stay queued."""
        self.recover()
        while any(lane.unanswered for lane in self.lanes):
            self._receive()
        self._raise_first(*(part for lane in self.lanes for part in lane.parts))

    def _raise_first(self, *parts: Part) -> None:
        for part in parts:
            if part.error is not None:
                self.astray = True
                raise part.error

    def _receive(self) -> None:
        for worker in self.pool.ready():
            with self.changing():
                caught = self._file(worker)
            for warning in caught:  # What every worker says is passed on once.
                self.lanes[worker].said[warning] += 1
                if self.lanes[worker].said[warning] > self._said[warning]:
                    self._said[warning] += 1
                    warnings.warn(*warning, stacklevel=5)

    def _file(self, worker: int) -> Caught:
        lane = self.lanes[worker]
        part = lane.unanswered.popleft()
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
            part.leaves, lane.wanted = report.leaves, tensor_layout(report.leaves)
        part.groups, part.done = report.groups, True
        lane.report, lane.answered = report._replace(leaves=None), True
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
                for part in lane.parts
            ]
            for lane in self.lanes
        ]

    def load(self, state: list[list[dict[str, Any]]]) -> None:
        """Add the parts of a `state` to an empty queue."""
        for lane, parts in zip(self.lanes, state, strict=True):
            for saved in parts:
                leaves = {tuple(path): value.clone() for path, value in saved["leaves"]}
                groups = {tuple(path): tuple(shape) for path, shape in saved["groups"]}
                settings = Settings(*saved["settings"])
                lane.parts.append(Part(saved["number"], settings, 0, leaves, groups, done=True))
                self.ordered = max(self.ordered, saved["number"] + 1)

    def close(self) -> None:
        """End the workers, and let go of the shared memory."""
        for lane in self.lanes:
            lane.parts, lane.unanswered, lane.slots = deque(), deque(), as_slots({})
        self.pool.close()
