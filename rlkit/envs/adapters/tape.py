"""Saving another library's env: by the state that it declares, or by a tape of its episode.

An env or a wrapper gives its state through `state_dict()` and `load_state_dict(state)`, or says
with `replay_safe = True` that an episode follows from `np_random`, the reset and the actions, and
that playing it again has no other effect. For well-known ones, this file makes the declaration.

A replay starts from an anchor, which is the declared state just before the last reset. It counts
only if it arrives at the saved observation. An env that declares nothing is never replayed.
"""

import ast
import copy
import re
import warnings
import zlib
from abc import abstractmethod
from collections import deque
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from rlkit._keys import KeyPath
from rlkit._plain import is_plain
from rlkit.envs.layout import EnvSpecs
from rlkit.envs.seeds import later_seed
from rlkit.envs.simulator import Arrays, Mask, Simulator, check_saved_from, reset_with

LONGEST, LARGEST = 1 << 21, 64 << 20
"""The steps, and the bytes of actions, beyond which an episode is too long to replay."""

DIVERGED = "arrived at another observation"

_REPLAY_SAFE = (
    "gymnasium.envs.box2d.", "gymnasium.envs.classic_control.", "gymnasium.envs.mujoco.",
    "gymnasium.envs.toy_text.", "gymnasium_robotics.envs.", "ale_py.", "minigrid.envs.", "mpe2.",
    "pettingzoo.sisl.", "pettingzoo.utils.",
)  # fmt: skip
_MOMENTS = ("mean", "var", "count")
# Gymnasium's wrappers that have no side effects and run no code of a user's, with their state.
_WRAPPERS: dict[str, tuple[str, ...]] = {
    "TimeLimit": ("_elapsed_steps",),
    "OrderEnforcing": ("_has_reset",),
    "TimeAwareObservation": ("timesteps",),
    "StickyAction": ("last_action", "is_sticky_actions", "num_repeats", "repeats_taken"),
    "DelayObservation": ("observation_queue",),
    "FrameStackObservation": ("obs_queue", "padding_value"),
    "MaxAndSkipObservation": ("_obs_buffer",),
    "AtariPreprocessing": ("obs_buffer", "lives", "game_over"),
    "RecordEpisodeStatistics": ("episode_count", "episode_returns", "episode_lengths"),
    "NormalizeObservation": tuple(f"obs_rms.{name}" for name in _MOMENTS),
    "NormalizeReward": ("discounted_reward", *(f"return_rms.{name}" for name in _MOMENTS)),
    **dict.fromkeys(
        (
            "AddRenderObservation", "ClipAction", "ClipReward", "DiscretizeAction",
            "DiscretizeObservation", "DtypeObservation", "FilterObservation", "FlattenObservation",
            "GrayscaleObservation", "PassiveEnvChecker", "RepeatAction", "RescaleAction",
            "RescaleObservation", "ReshapeObservation", "ResizeObservation",
        ),
        (),
    ),
}  # fmt: skip


class Layer:
    """One env or wrapper. `whole` tells whether `state` is all of its state."""

    started = False
    """Whether it has been reset."""

    def __init__(self, part: Any, *, innermost: bool) -> None:
        kind = type(part)
        self.part, self.name, self.innermost = part, kind.__name__, innermost
        stock = kind.__module__.startswith("gymnasium.wrappers.")
        self.fields = _WRAPPERS.get(self.name) if stock else None
        self.declared = hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict")
        self.whole = self.declared or self.fields is not None
        said = vars(part).get("replay_safe", getattr(kind, "replay_safe", None))
        known = kind.__module__.startswith(_REPLAY_SAFE) or (self.whole and not innermost)
        self.replay_safe = known if said is None else bool(said)
        self.is_ale = kind.__module__.startswith("ale_py.")

    def forget_episodes(self) -> None:
        """Before a reset, make the next episode independent of the earlier ones."""
        if type(self.part).__module__ == "gymnasium.envs.box2d.bipedal_walker":
            # Box2D orders contacts by the world's past. LunarLander makes a new one by itself.
            self.part._destroy()  # noqa: SLF001
            self.part.world = type(self.part.world)()

    def state(self) -> dict[str, Any]:
        """A copy of what is declared, and of the generator that Gymnasium gives every env."""
        part, state = self.part, {}
        for name in self.fields or ():
            value = attrgetter(name)(part)
            state[name] = copy.deepcopy(list(value) if type(value) is deque else value)
        if self.declared:
            # It is usual for a reset to create the attributes.
            with nullcontext() if self.started else suppress(AttributeError):
                state["own"] = copy.deepcopy(part.state_dict())
        if self.innermost and type(rng := getattr(part, "np_random", None)) is np.random.Generator:
            state["np_random"] = rng.bit_generator.state
        if self.is_ale:  # Its sticky actions have a generator that outlasts resets.
            state["ale"] = np.frombuffer(part.ale.cloneState(include_rng=True).serialize(), "B")
        return state

    def restore(self, state: dict[str, Any]) -> None:
        """The inverse of `state`."""
        part, state = self.part, copy.deepcopy(state)
        for field in self.fields or ():
            *inner, name = field.split(".")
            owner = getattr(part, inner[0]) if inner else part
            now, value = getattr(owner, name), state[field]
            setattr(owner, name, deque(value, now.maxlen) if type(now) is deque else value)
        if "own" in state:
            part.load_state_dict(state["own"])
        if "np_random" in state:
            _restore_np_random(part, state["np_random"])
        if "ale" in state:
            _restore_ale(part.ale, state["ale"].tobytes())


class RemoteLayer(Layer):
    """A vector env, whose members may be in other processes and are known by their specs."""

    def __init__(self, env: Any) -> None:
        self.part, self.name, self.whole = env, type(env).__name__, False
        specs = env.get_attr("spec") if self.name == "AsyncVectorEnv" else [None]
        self.replay_safe = all(
            spec
            and str(spec.entry_point).startswith(_REPLAY_SAFE[:4])
            and not spec.additional_wrappers
            for spec in specs
        )

    def state(self) -> dict[str, Any]:
        generators = self.part.get_attr("np_random") if self.replay_safe else ()
        return {"np_random": [each.bit_generator.state for each in generators]}

    def restore(self, state: dict[str, Any]) -> None:
        if state["np_random"]:
            self.part.set_attr("np_random", list(map(_generator, state["np_random"])))


def layers_of(env: Any) -> list[Layer]:
    """The wrappers of a Gymnasium or PettingZoo env from the outside in, and then the env."""
    inner = vars(env).get("env", vars(env).get("aec_env"))
    if env is env.unwrapped or inner is None:
        return [Layer(env, innermost=True)]
    return [Layer(env, innermost=False), *layers_of(inner)]


def _generator(state: dict[str, Any]) -> np.random.Generator:
    kinds = {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}
    bits = kinds[state["bit_generator"]]()
    bits.state = state
    return np.random.Generator(bits)


def _restore_np_random(env: Any, state: dict[str, Any]) -> None:
    if type(getattr(env, "np_random", None)) is np.random.Generator:
        env.np_random.bit_generator.state = state  # In place: the env's parts may hold it too.
    else:
        env.np_random = _generator(state)


def _restore_ale(ale: Any, state: bytes) -> None:
    ale.restoreState(type(ale.cloneState())(state))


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
            _restore_attributes(self.env, declared["attributes"])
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
            lost = self._continue(_upgraded(state, self.layers))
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
                    _restore_attributes(self.env, content)
                else:
                    mask = rows
            if number < state["steps"]:
                for array in self.inputs:
                    array.flat[:] = np.frombuffer(actions, array.dtype, array.size, position)
                    position += array.nbytes
                self.step(mask)


# Release 0.1 saved attributes by the route to them, as in `("['env']['env']", "_np_random")`. Each
# value is a number, a string or None, or else a tuple that starts with the name of its kind.


def is_first_release(state: Any) -> bool:
    """Whether release 0.1 wrote this state of a simulator."""
    return isinstance(state, dict) and state.get("kind") == "tape"


def _upgraded(state: dict[str, Any], layers: list[Layer]) -> dict[str, Any]:
    """The state in today's form, if it is of release 0.1."""
    if not is_first_release(state):
        return state

    def declared(attributes: Any) -> dict[str, Any]:
        return {"attributes": attributes, "layers": [{}] * len(layers), "settings": {}}

    events = []
    for step, kind, content, rows in state["events"]:
        mask = None if rows is None else rows.numpy().astype(bool)
        events.append((step, kind, [content, None] if kind == "reset" else content, mask))
    return state | {
        "layers": [layer.name for layer in layers],
        "now": declared(state["attributes"]),
        "anchor": None if state["anchor"] is None else declared(state["anchor"]),
        "events": events,
        "actions": state["actions"].numpy(),
    }


def _restore_attributes(env: Any, attributes: dict[tuple[Any, ...], Any]) -> None:
    """Write the generators and the plain data into `env`, its wrappers and what they hold."""
    for (owner, *route), (frozen, _) in attributes.items():
        # The first key is the adapter's own attribute. A place may be missing before a reset.
        with suppress(LookupError, TypeError, ValueError):
            *way, last = [*map(ast.literal_eval, re.findall(r"\[(.*?)\]", owner)[1:]), *route]
            holder = env
            for key in way:
                holder = _places(holder)[key]
            _write(holder, last, frozen)


def _places(holder: Any) -> Any:
    return holder if isinstance(holder, dict | list | tuple) else vars(holder)


def _write(holder: Any, key: Any, frozen: Any) -> None:
    places, kind = _places(holder), frozen[0] if type(frozen) is tuple else None
    if key == "<generators>":
        holder.set_attr("np_random", list(map(_generator, _thaw(frozen))))
    elif kind == "ALEInterface":
        _restore_ale(places[key], frozen[1].numpy().tobytes())
    elif kind == "Generator" and isinstance(dict(places).get(key), np.random.Generator):
        places[key].bit_generator.state = _thaw(frozen[1])
    else:
        places[key] = _generator(_thaw(frozen[1])) if kind == "Generator" else _thaw(frozen)


def _thaw(frozen: Any) -> Any:
    """Plain data. A reference to another object is a `KeyError`."""
    if type(frozen) is not tuple:
        return frozen
    kind, *content = frozen
    if kind in ("array", "scalar"):
        array = np.frombuffer(content[2].numpy(), content[0]).reshape(content[1]).copy()
        return array if kind == "array" else array[()]
    if kind == "deque":
        return deque(map(_thaw, content[0]), content[1])
    return {"list": list, "tuple": tuple, "set": set, "dict": dict}[kind](map(_thaw, content[0]))
