"""Restoring a simulator that cannot be copied, by doing again what was done to it.

A tape starts with the simulator's attributes at an anchor and holds each reset and action since.
Anchors lie before resets, where a simulator rebuilds whatever its attributes do not show. A replay
counts only if it arrives at the saved observation.
"""

import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rlkit.envs.adapters.attributes import Attributes, Changes
from rlkit.envs.adapters.frozen import tag_of
from rlkit.envs.arrays import Mask, check_saved_from
from rlkit.envs.seeds import later_seed

SHORTEST, STEPS_PER_COST = 1000, 10
"""Steps before a reset moves the anchor. It is more where the attributes take long to read."""

LONGEST, LARGEST = 1 << 17, 16 << 20
"""The steps, and the bytes of actions, after which the anchor moves within an episode."""


class Tape:
    """The recent past of the simulator under the attributes `names` of `owner`."""

    _graph_opaque = True

    def __init__(self, name: str, owner: object, names: Iterable[str], lanes: int = 1) -> None:
        self.name, self.lanes = name, lanes
        self.attributes = Attributes(owner, names)
        self.anchor: Changes | None = None
        self.actions = bytearray()
        self.events: list[tuple[int, str, Any, Any]] = []  # Each precedes the step of its number.
        self.steps = self.earlier = self.due = 0
        self.seed: Any = None  # The last one that a reset had.
        self.unedited: Changes | None = None

    def bind(self, inputs: list[NDArray[Any]], outputs: list[NDArray[Any]]) -> None:
        """Name the arrays that hold the actions and the observations."""
        self.inputs, self.outputs = inputs, outputs
        self.width = sum(array.nbytes for array in inputs)
        self.longest = max(1, min(LONGEST // self.lanes, LARGEST // max(1, self.width)))
        self.limit = self.longest

    def step(self, mask: Mask = None) -> None:
        """Record the step that is about to be taken."""
        if self.steps >= self.limit:
            self._note_edits()
            if self.steps >= self.longest:
                self._drop_anchor()
        if mask is not None:
            self.events.append((self.steps, "mask", None, mask.tobytes()))
        for array in self.inputs:
            self.actions += array.tobytes()
        self.steps += 1

    def reset(self, seed: Any, mask: Mask = None) -> None:
        """Record the reset that is about to be made."""
        self._note_edits()
        if mask is None and self.steps + len(self.events) >= self.due:
            self._drop_anchor()
        if seed is not None:
            self.seed = seed
        self.events.append((self.steps, "reset", seed, None if mask is None else mask.tobytes()))

    def expect_edits(self) -> None:
        """Record whatever happens to the attributes from now until the next step or reset."""
        if self.anchor is not None and self.unedited is None:
            self.unedited, self.limit = self.attributes.changes(), 0

    def _note_edits(self) -> None:
        if self.unedited is None:
            return
        before, now = self.unedited, self.attributes.changes()
        first = self.attributes.first
        edits = {route: (first[route][1], True) for route in before if route in first} | now
        if edits := {route: new for route, new in edits.items() if before.get(route) != new}:
            self.events.append((self.steps, "edit", edits, None))
        self.unedited, self.limit = None, self.longest

    def _drop_anchor(self) -> None:
        self.anchor = self.attributes.changes()
        self.earlier += self.steps + len(self.events)
        self.actions, self.events, self.steps = bytearray(), [], 0
        self.due = max(SHORTEST, STEPS_PER_COST * self.attributes.cost)

    def _checksum(self) -> int:
        return zlib.crc32(b"".join(array.tobytes() for array in self.outputs))

    def get_state(self, pending_seed: Any) -> dict[str, Any]:
        """The tape, with the attributes and a checksum of the observation as they are now."""
        self._note_edits()
        kept = {name: getattr(self, name) for name in _KEPT}
        now = {"attributes": self.attributes.changes(), "checksum": self._checksum()}
        head = {"kind": "tape", "name": self.name, "width": self.width}
        return _convert(head | kept | now | {"pending_seed": pending_seed})

    def check_state(self, state: Any) -> None:
        """Refuse the state of another simulator."""
        check_saved_from(state, "tape", self.name)
        if state is not None and state["width"] != self.width:
            raise ValueError(
                f"The saved {self.name} had actions of {state['width']} bytes, but this one has "
                f"{self.width}. Give it the same action space, float_dtype and number of envs."
            )

    def set_state(
        self, state: Any, reset: Callable[[Any, Mask], None], step: Callable[[Mask], object]
    ) -> tuple[str | None, Any]:
        """Replay. Returns why the episode cannot go on, if so, and the seed of the next reset."""
        self.check_state(state)
        if state is None:
            return f"no state of {self.name} was saved", None
        state, lost = _convert(state), None
        self.unedited, self.limit, self.due = None, 2**62, 2**62
        try:
            if state["anchor"] is not None:
                self._replay(state, reset, step)
                if self._checksum() != state["checksum"]:
                    lost = f"a replay of {self.name} arrived at another observation"
        except Exception as error:
            lost = f"a replay of {self.name} raised {error!r}"
        finally:
            self.limit = self.longest
            vars(self).update({name: state[name] for name in _KEPT})
            self.actions = bytearray(self.actions)
        # Even if the episode is lost, statistics and counters carry over to the next.
        with suppress(Exception):
            self.attributes.restore(state["attributes"], only=True)
        seed = state["pending_seed"]
        if lost:
            self.anchor, self.due = None, 0
            if seed is None and self.seed is not None:
                seed = later_seed(self.seed, self.earlier + self.steps + len(self.events))
        return lost, seed

    def _replay(
        self,
        state: dict[str, Any],
        reset: Callable[[Any, Mask], None],
        step: Callable[[Mask], object],
    ) -> None:
        events, actions, position = list(reversed(state["events"])), state["actions"], 0
        within = not events or events[-1][:2] != (0, "reset") or events[-1][3] is not None
        # A reset builds the objects that the anchor's values go into.
        if within or any(tag_of(value) in ("new", "Enum") for value, _ in state["anchor"].values()):
            reset(None, None)
        self.attributes.restore(state["anchor"])
        for number in range(state["steps"] + 1):
            mask = None
            while events and events[-1][0] == number:
                _, kind, content, raw = events.pop()
                rows = None if raw is None else np.frombuffer(raw, bool).copy()
                if kind == "reset":
                    reset(content, rows)
                elif kind == "edit":
                    self.attributes.restore(content, only=True)
                else:
                    mask = rows
            if number < state["steps"]:
                for array in self.inputs:
                    array.flat[:] = np.frombuffer(actions, array.dtype, array.size, position)
                    position += array.nbytes
                step(mask)


_KEPT = ("anchor", "actions", "events", "steps", "earlier", "due", "seed")


def _convert(value: Any) -> Any:
    """A copy with bytes as tensors, which a checkpoint can hold, and tensors as bytes."""
    if isinstance(value, bytes | bytearray):
        return torch.from_numpy(np.frombuffer(bytes(value), np.uint8).copy())
    if isinstance(value, Tensor):
        return value.numpy(force=True).tobytes()
    if isinstance(value, dict):
        return {key: _convert(item) for key, item in value.items()}
    return type(value)(map(_convert, value)) if isinstance(value, list | tuple) else value
