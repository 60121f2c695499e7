"""What another library's env, and each wrapper around it, declares about its state.

An env or a wrapper gives its state through `state_dict()` and `load_state_dict(state)`, or says
with `replay_safe = True` that an episode follows from `np_random`, the reset and the actions, and
that playing it again has no other effect. For well-known ones, this file makes the declaration.
"""

import copy
from collections import deque
from contextlib import nullcontext, suppress
from operator import attrgetter
from typing import Any

import numpy as np

_GYMNASIUMS = tuple(
    f"gymnasium.envs.{family}." for family in ("box2d", "classic_control", "mujoco", "toy_text")
)
# The modules whose envs are known to be safe to replay.
_REPLAY_SAFE = (
    *_GYMNASIUMS, "gymnasium_robotics.envs.", "ale_py.", "minigrid.envs.", "mpe2.",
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
            restore_ale(part.ale, state["ale"].tobytes())


class RemoteLayer(Layer):
    """A vector env, whose members may be in other processes and are known by their specs."""

    def __init__(self, env: Any) -> None:
        self.part, self.name, self.whole = env, type(env).__name__, False
        specs = env.get_attr("spec") if self.name == "AsyncVectorEnv" else [None]
        self.replay_safe = all(
            spec and str(spec.entry_point).startswith(_GYMNASIUMS) and not spec.additional_wrappers
            for spec in specs
        )

    def state(self) -> dict[str, Any]:
        generators = self.part.get_attr("np_random") if self.replay_safe else ()
        return {"np_random": [each.bit_generator.state for each in generators]}

    def restore(self, state: dict[str, Any]) -> None:
        if state["np_random"]:
            self.part.set_attr("np_random", list(map(generator_from, state["np_random"])))


def layers_of(env: Any) -> list[Layer]:
    """The wrappers of a Gymnasium or PettingZoo env from the outside in, and then the env."""
    inner = vars(env).get("env", vars(env).get("aec_env"))
    if env is env.unwrapped or inner is None:
        return [Layer(env, innermost=True)]
    return [Layer(env, innermost=False), *layers_of(inner)]


def generator_from(state: dict[str, Any]) -> np.random.Generator:
    """A new generator whose `bit_generator` has this state."""
    kinds = {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}
    bits = kinds[state["bit_generator"]]()
    bits.state = state
    return np.random.Generator(bits)


def _restore_np_random(env: Any, state: dict[str, Any]) -> None:
    if type(getattr(env, "np_random", None)) is np.random.Generator:
        env.np_random.bit_generator.state = state  # In place: the env's parts may hold it too.
    else:
        env.np_random = generator_from(state)


def restore_ale(ale: Any, state: bytes) -> None:
    """Give an Atari emulator a serialised state."""
    ale.restoreState(type(ale.cloneState())(state))
