"""Saving a simulator: by the state that it declares, or by what was done to it since its reset.

A replay starts from an anchor, which is the declared state just before that reset. It counts only
if it arrives at the saved observation. A simulator that declares nothing is never replayed.
"""

import copy
import warnings
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlkit._plain import is_plain
from rlkit.envs.adapters import first_release
from rlkit.envs.adapters.layers import Layer
from rlkit.envs.seeds import later_seed
from rlkit.envs.simulator import Mask, check_saved_from

LONGEST, LARGEST = 1 << 21, 64 << 20
"""The steps, and the bytes of actions, beyond which an episode is too long to replay."""

DIVERGED = "arrived at another observation"

Reset = Callable[[Any, Any, Mask], object]
Step = Callable[[Mask], object]


class Tape:
    """The state of the simulator that is made of `layers`. `find` gives its methods by name."""

    _graph_opaque = True

    def __init__(
        self, name: str, layers: list[Layer], find: Callable[[str], Any], lanes: int = 1
    ) -> None:
        self.name, self.layers, self.find, self.lanes = name, layers, find, lanes
        self.whole = all(layer.whole for layer in layers)
        self.replays = not self.whole and all(layer.replay_safe for layer in layers)
        self.anchor: dict[str, Any] | None = None
        self.actions = bytearray()
        self.events: list[tuple[int, str, Any, Any]] = []  # Each precedes the step of its number.
        self.steps = self.earlier = 0
        self.seed: Any = None  # The last one that a reset had.
        self.settings: dict[str, Any] = {}  # The last call of each setter.

    def bind(self, inputs: list[NDArray[Any]], outputs: list[NDArray[Any]]) -> None:
        """Name the arrays that hold the actions, and those that a replay must arrive at."""
        self.inputs, self.outputs = inputs, outputs
        self.width = sum(array.nbytes for array in inputs)
        self.limit = min(LONGEST // self.lanes, LARGEST // max(1, self.width))

    def step(self, mask: Mask = None) -> None:
        """Record the step that is about to be taken."""
        if self.anchor is not None:
            if mask is not None:
                self.events.append((self.steps, "mask", None, mask.copy()))
            for array in self.inputs:
                self.actions += array.tobytes()
            if self.steps >= self.limit:
                self.anchor, self.actions, self.events = None, bytearray(), []
        self.steps += 1

    def reset(self, seed: Any, options: Any = None, mask: Mask = None) -> None:
        """Record the reset that is about to be made."""
        if mask is None:
            self.earlier += self.steps + 1
            self.actions, self.events, self.steps = bytearray(), [], 0
            self.layers[-1].forget_episodes()
            self.anchor = self._declared() if self.replays else None
            self.seed = self.seed if seed is None else seed
            for layer in self.layers:
                layer.started = True
        if self.anchor is not None:
            given = [seed, options and copy.deepcopy(options)]
            self.events.append((self.steps, "reset", given, None if mask is None else mask.copy()))

    def setter(self, name: str) -> Callable[..., Any]:
        """The simulator's method `name`, whose calls a load makes again."""
        method = self.find(name)

        def call(*args: Any, **kwargs: Any) -> Any:
            result = method(*args, **kwargs)
            made = [name, list(args), kwargs]
            made = copy.deepcopy(made) if is_plain(made) else made
            key = f"{name}.{args[0]}" if name.endswith("_attr") and args else name
            self.settings = {**{k: v for k, v in self.settings.items() if k != key}, key: made}
            if self.anchor is not None:
                self.events.append((self.steps, "call", made, None))
            return result

        return call

    def _declared(self) -> dict[str, Any]:
        return {"layers": [layer.state() for layer in self.layers], "settings": self.settings}

    def _restore(self, declared: dict[str, Any]) -> None:
        for made in declared["settings"].values():
            self._call(made)
        for layer, state in zip(self.layers, declared["layers"], strict=True):
            layer.restore(state)

    def _call(self, made: Any) -> None:
        name, args, kwargs = copy.deepcopy(made)
        if not name.startswith("set"):  # A checkpoint may come from anyone.
            raise ValueError(f"{name} is no setter")
        self.find(name)(*args, **kwargs)

    def _checksum(self) -> int:
        return zlib.crc32(b"".join(array.tobytes() for array in self.outputs))

    def state_dict(self, pending_seed: Any) -> dict[str, Any]:
        """All that can be saved, with a checksum of the observation as it is now."""
        state: dict[str, Any] = {
            "now": self._declared(),
            "anchor": self.anchor,
            "events": list(self.events),
            "actions": np.frombuffer(bytes(self.actions), np.uint8).copy(),
        }
        if not is_plain(state):
            why = (
                f"the state of {self.name}, or what it was reset or set with, holds more than "
                "dicts, lists, tuples, arrays, tensors, numbers, strings and None"
            )
            warnings.warn(f"A resumed run will start new episodes: {why}.", stacklevel=1)
            state = {"lost": why}
        head = {"kind": "declared", "name": self.name, "width": self.width}
        head |= {"layers": [layer.name for layer in self.layers], "checksum": self._checksum()}
        counts = {"steps": self.steps, "earlier": self.earlier, "seed": self.seed}
        return head | counts | state | {"pending_seed": pending_seed}

    def check_state(self, state: Any) -> None:
        """Refuse the state of another simulator."""
        check_saved_from(state, "tape" if first_release.wrote(state) else "declared", self.name)
        if state is not None and state["width"] != self.width:
            raise ValueError(
                f"The saved {self.name} had actions of {state['width']} bytes, but this one has "
                f"{self.width}. Give it the same action space, float_dtype and number of envs."
            )

    def load_state_dict(self, state: Any, reset: Reset, step: Step) -> tuple[str | None, Any]:
        """Restore. Returns why the episode cannot go on, if so, and the seed of the next reset."""
        self.check_state(state)
        if state is None:
            return f"no state of {self.name} was saved", None
        try:
            lost = self._continue(state, reset, step)
        except Exception as error:
            lost = f"restoring {self.name} raised {error!r}"
        self.steps, self.earlier, self.seed = state["steps"], state["earlier"], state["seed"]
        seed = state["pending_seed"]
        if lost:
            self.anchor = None
            if seed is None and self.seed is not None:
                seed = later_seed(self.seed, self.earlier + self.steps)
        return lost, seed

    def _continue(self, state: dict[str, Any], reset: Reset, step: Step) -> str | None:
        if first_release.wrote(state):
            state = first_release.converted(state)
            return self._continue_first_release(state, reset, step)
        if "lost" in state:
            return state["lost"]
        if state["layers"] != (names := [layer.name for layer in self.layers]):
            return f"{self.name} was saved as {state['layers']}, but is {names} here"
        lost = self._cannot_replay()
        if self.replays and state["anchor"] is not None:
            self.settings = state["anchor"]["settings"]
            self._restore(state["anchor"])
            if not (lost := self._replay(state, reset, step)):
                return None
        elif self.replays and state["earlier"]:
            lost = f"the episode of {self.name} was too long to replay"
        elif self.whole and self._declares_more_than(state["now"]):
            lost = f"{self.name} gave no state when it was saved"
        # Even if the episode is lost, statistics and settings carry over to the next.
        self.settings = state["now"]["settings"]
        self._restore(state["now"])
        return lost

    def _declares_more_than(self, saved: dict[str, Any]) -> bool:
        pairs = zip(self.layers, saved["layers"], strict=True)
        return any(layer.declared and "own" not in state for layer, state in pairs)

    def _continue_first_release(self, state: Any, reset: Reset, step: Step) -> str | None:
        root, lost = self.layers[0].part, self._cannot_replay()
        if self.replays and state["anchor"] is not None:
            first_release.restore(root, state["anchor"])
            lost = self._replay(state, reset, step)
        elif self.whole:
            lost = f"{self.name} gave no state when it was saved"
        if lost:
            first_release.restore(root, state["attributes"])
        return lost

    def _cannot_replay(self) -> str | None:
        if self.whole or self.replays:
            return None
        stateful = self.layers[-1].whole
        names = [x.name for x in self.layers if not (x.whole if stateful else x.replay_safe)]
        return (
            f"{' and '.join(names)} must have state_dict() and load_state_dict(state)"
            f"{'' if stateful else ', or declare replay_safe = True,'} for an episode to go on"
        )

    def _replay(self, state: dict[str, Any], reset: Reset, step: Step) -> str | None:
        """Do it all again, which also records it again."""
        events, actions, position = list(reversed(state["events"])), state["actions"], 0
        for number in range(state["steps"] + 1):
            mask = None
            while events and events[-1][0] == number:
                _, kind, content, rows = events.pop()
                if kind == "reset":
                    reset(content[0], copy.deepcopy(content[1]), rows)
                elif kind == "call":
                    self._call(content)
                    self.events.append((self.steps, kind, content, None))
                elif kind == "edit":
                    first_release.restore(self.layers[0].part, content)
                else:
                    mask = rows
            if number < state["steps"]:
                for array in self.inputs:
                    array.flat[:] = np.frombuffer(actions, array.dtype, array.size, position)
                    position += array.nbytes
                step(mask)
        self.settings = state.get("now", {}).get("settings", {})
        if self._checksum() != state["checksum"]:
            return f"a replay of {self.name} {DIVERGED}"
        return None
