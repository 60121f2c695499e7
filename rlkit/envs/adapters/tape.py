"""Saving another library's env: by the state that it declares, or by a tape of its episode.

A replay starts from an anchor, which is the declared state just before the last reset. It counts
only if it arrives at the saved observation. An env that declares nothing is never replayed.
"""

import copy
import warnings
import zlib
from abc import abstractmethod
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from rlkit._keys import KeyPath
from rlkit._plain import is_plain
from rlkit.envs.adapters.first_release import is_first_release, restore_attributes, upgraded
from rlkit.envs.adapters.layers import Layer
from rlkit.envs.layout import EnvSpecs
from rlkit.envs.seeds import later_seed
from rlkit.envs.simulator import Arrays, Mask, Simulator, check_saved_from, reset_with

LONGEST, LARGEST = 1 << 21, 64 << 20
"""The steps, and the bytes of actions, beyond which an episode is too long to replay."""

DIVERGED = "arrived at another observation"


class TapedSimulator(Simulator):
    """Saves and restores `env`, which is made of `layers`. A replay must arrive at `compared`.

    A subclass calls `record_reset` and `record_step` before it resets and steps `env`.
    """

    env: Any

    def __init__(self, specs: EnvSpecs, layers: list[Layer], compared: Iterable[KeyPath]) -> None:
        super().__init__(specs, self.batch_size, self.name)
        self.layers, self.compared = layers, list(compared)
        self.whole = all(layer.whole for layer in layers)
        self.replays = not self.whole and all(layer.replay_safe for layer in layers)
        self.anchor: dict[str, Any] | None = None
        self.taped = bytearray()  # The actions of each step.
        self.events: list[tuple[int, str, Any, Any]] = []  # Each precedes the step of its number.
        self.steps = self.earlier = 0  # Of this episode, and of all before it.
        self.pending_seed: Any = None  # For the next reset.
        self.last_seed: Any = None
        self.settings: dict[str, Any] = {}  # The last call of each setter.

    @abstractmethod
    def find(self, name: str) -> Any:
        """An attribute of the env or of a wrapper."""

    def bind(self, arrays: Arrays) -> None:
        super().bind(arrays)
        self.inputs = [arrays[path] for path in self.specs.flat.actions]
        self.width = sum(array.nbytes for array in self.inputs)
        self.longest = min(LONGEST // int(np.prod(self.batch_size)), LARGEST // max(1, self.width))

    def seed(self, seed: int) -> None:
        self.pending_seed = seed

    def close(self) -> None:
        self.env.close()

    def episode_step(self, row: tuple[int, ...]) -> int | None:
        return None if self.batch_size else self.steps

    def record_step(self, mask: Mask = None) -> None:
        """Record the step that is about to be taken."""
        if self.anchor is not None:
            if mask is not None:
                self.events.append((self.steps, "mask", None, mask.copy()))
            for array in self.inputs:
                self.taped += array.tobytes()
            if self.steps >= self.longest:
                self.anchor, self.taped, self.events = None, bytearray(), []
        self.steps += 1

    def record_reset(self, options: Any, mask: Mask = None) -> None:
        """Record the reset that is about to be made. One without a mask starts a new tape."""
        seed = self.pending_seed if mask is None else None
        if mask is None:
            self.earlier += self.steps + 1
            self.taped, self.events, self.steps = bytearray(), [], 0
            self.layers[-1].forget_episodes()
            self.anchor = self._declared() if self.replays else None
            self.last_seed = self.last_seed if seed is None else seed
            for layer in self.layers:
                layer.started = True
        if self.anchor is not None:
            given = [seed, options and copy.deepcopy(options)]
            self.events.append((self.steps, "reset", given, None if mask is None else mask.copy()))

    def attribute(self, name: str) -> Any:
        found = self.find(name)
        return partial(self._set, name) if name.startswith("set") and callable(found) else found

    def _set(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call a setter, and record the call for a load to make again."""
        result = self.find(name)(*args, **kwargs)
        call = [name, list(args), kwargs]
        call = copy.deepcopy(call) if is_plain(call) else call
        key = f"{name}.{args[0]}" if name.endswith("_attr") and args else name
        self.settings = {k: v for k, v in self.settings.items() if k != key} | {key: call}
        if self.anchor is not None:
            self.events.append((self.steps, "call", call, None))
        return result

    def _set_again(self, call: Any) -> None:
        name, args, kwargs = copy.deepcopy(call)
        if not name.startswith("set"):  # A checkpoint may come from anyone.
            raise ValueError(f"{name} is no setter")
        self.find(name)(*args, **kwargs)

    def _declared(self) -> dict[str, Any]:
        return {"layers": [layer.state() for layer in self.layers], "settings": self.settings}

    def _restore(self, declared: dict[str, Any]) -> None:
        self.settings = declared["settings"]
        for call in self.settings.values():
            self._set_again(call)
        if "attributes" in declared:
            restore_attributes(self.env, declared["attributes"])
            return
        for layer, state in zip(self.layers, declared["layers"], strict=True):
            layer.restore(state)

    def _checksum(self) -> int:
        return zlib.crc32(b"".join(self.arrays[path].tobytes() for path in self.compared))

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {
            "now": self._declared(),
            "anchor": self.anchor,
            "events": list(self.events),
            "actions": np.frombuffer(bytes(self.taped), np.uint8).copy(),
        }
        if not is_plain(state):
            why = (
                f"the state of {self.name}, or what it was reset or set with, holds more than "
                "dicts, lists, tuples, arrays, tensors, numbers, strings and None"
            )
            warnings.warn(f"A resumed run will start new episodes: {why}.", stacklevel=1)
            state = {"lost": why}
        return state | {
            "kind": "declared",
            "name": self.name,
            "width": self.width,
            "layers": [layer.name for layer in self.layers],
            "checksum": self._checksum(),
            "steps": self.steps,
            "earlier": self.earlier,
            "seed": self.last_seed,
            "pending_seed": self.pending_seed,
        }

    def check_state(self, state: Any) -> None:
        check_saved_from(state, "tape" if is_first_release(state) else "declared", self.name)
        if state is not None and state["width"] != self.width:
            raise ValueError(
                f"The saved {self.name} had actions of {state['width']} bytes, but this one has "
                f"{self.width}. Give it the same action space, float_dtype and number of envs."
            )

    def load_state_dict(self, state: Any) -> str | None:
        self.check_state(state)
        if state is None:
            self.pending_seed = None
            return f"no state of {self.name} was saved"
        try:
            lost = self._continue(upgraded(state, self.layers))
        except Exception as error:
            lost = f"restoring {self.name} raised {error!r}"
        self.steps, self.earlier = state["steps"], state["earlier"]
        self.last_seed, self.pending_seed = state["seed"], state["pending_seed"]
        if lost:
            self.anchor = None
            if self.pending_seed is None and self.last_seed is not None:
                self.pending_seed = later_seed(self.last_seed, self.earlier + self.steps)
        return lost

    def _continue(self, state: dict[str, Any]) -> str | None:
        """Restore what can be, and say why the episode cannot go on, if so."""
        if "lost" in state:
            return state["lost"]
        if state["layers"] != (names := [layer.name for layer in self.layers]):
            return f"{self.name} was saved as {state['layers']}, but is {names} here"
        if self.replays and state["anchor"] is not None:
            self._replay(state)
            if self._checksum() == state["checksum"]:
                self.settings = state["now"]["settings"]
                return None
        # Even if the episode is lost, statistics and settings carry over to the next.
        self._restore(state["now"])
        return self._why_lost(state)

    def _why_lost(self, state: dict[str, Any]) -> str | None:
        if self.whole:
            pairs = zip(self.layers, state["now"]["layers"], strict=True)
            unsaved = any(layer.declared and "own" not in saved for layer, saved in pairs)
            return f"{self.name} gave no state when it was saved" if unsaved else None
        if self.replays and state["anchor"] is not None:
            return f"a replay of {self.name} {DIVERGED}"
        if self.replays:
            too_long = f"the episode of {self.name} was too long to replay"
            return too_long if state["earlier"] else None  # Else it had not been reset yet.
        stateful = self.layers[-1].whole
        names = [x.name for x in self.layers if not (x.whole if stateful else x.replay_safe)]
        return (
            f"{' and '.join(names)} must have state_dict() and load_state_dict(state)"
            f"{'' if stateful else ', or declare replay_safe = True,'} for an episode to go on"
        )

    def _replay(self, state: dict[str, Any]) -> None:
        """Do it all again, which also records it again."""
        self._restore(state["anchor"])
        events, actions, position = list(reversed(state["events"])), state["actions"], 0
        for number in range(state["steps"] + 1):
            mask = None
            while events and events[-1][0] == number:
                _, kind, content, rows = events.pop()
                if kind == "reset":
                    self.pending_seed, options = copy.deepcopy(content)
                    reset_with(self, rows, options)
                elif kind == "call":
                    self._set_again(content)
                    self.events.append((self.steps, kind, content, None))
                elif kind == "edit":
                    restore_attributes(self.env, content)
                else:
                    mask = rows
            if number < state["steps"]:
                for array in self.inputs:
                    array.flat[:] = np.frombuffer(actions, array.dtype, array.size, position)
                    position += array.nbytes
                self.step(mask)
