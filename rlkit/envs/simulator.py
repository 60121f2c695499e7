"""The array protocol: a simulator reads and writes preallocated NumPy arrays.

A batch binds each member's simulator to a row of its own arrays, so it costs no TensorDict and no
torch call per member, in this process or over shared memory.
"""

import copy
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rlkit._devices import numpy_dtype
from rlkit._keys import KeyPath, show, to_path
from rlkit.envs.contract import check_takes_options
from rlkit.envs.layout import EnvSpecs
from rlkit.envs.stepper import Placed
from rlkit.specs.leaves import Shape, to_size

Mask = NDArray[np.bool_] | None


class Arrays(dict[KeyPath, NDArray[Any]]):
    """The arrays of a simulator by their keys, such as `"reward"` or `("agents", "action")`."""

    def __missing__(self, key: Any) -> NDArray[Any]:
        if to_path(key) not in self:
            raise KeyError(f"There is no array {show(key)}. The specs give {show(*self)}.")
        return self[to_path(key)]

    def __setitem__(self, key: Any, value: Any) -> None:
        """Write into the array, since one that replaced it would never be read."""
        self[key][...] = value

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)


class Simulator(ABC):
    """An env, or a batch of envs, that works on NumPy arrays. `SimulatorEnv` makes an env of it.

    `arrays` has a `[*batch_size, *spec.shape]` array for each action, observation and reward in
    `specs`, and `"terminated"` and `"truncated"` for the root and for each done group. `step`
    reads the actions and writes the rest, as in `self.arrays["reward"] = 1.0`. Arrays keep their
    values between calls, and `done` and `active` are derived. Draw noise from `self.rng`.

    >>> from rlkit.envs import SimulatorEnv
    >>> from rlkit.specs import Categorical, Unbounded
    >>> class Counter(Simulator):
    ...     def __init__(self):
    ...         super().__init__(EnvSpecs.of(Unbounded(1), Categorical(2)))
    ...     def reset(self, mask):
    ...         self.arrays["observation"] = 0
    ...     def step(self, mask):
    ...         self.arrays["observation"] += 1
    ...         self.arrays["terminated"] = self.arrays["observation"] == 3
    >>> SimulatorEnv(Counter()).rollout(9)["next", "observation"].flatten().tolist()
    [1.0, 2.0, 3.0]
    """

    name: str
    """What errors call it. By default, its class."""
    arrays: Arrays
    """The arrays that it was last bound to."""
    time_limit: int | None = None
    """The steps after which its episodes are known to end."""

    _graph_opaque = True

    def __init__(self, specs: EnvSpecs, batch_size: Shape = (), name: str | None = None) -> None:
        self.specs, self.batch_size = specs, tuple(to_size(batch_size))
        self.name = name or type(self).__name__
        self.rng = np.random.default_rng()

    def bind(self, arrays: Arrays) -> None:
        """Use these arrays from now on. Override it to keep views of them, and call this one."""
        self.arrays = arrays

    @abstractmethod
    def reset(self, mask: Mask) -> None:
        """Start episodes in the rows where `mask[*batch]` is true, and write their observations.

        The other rows must stay as they are. A mask is never all false, so a single env can ignore
        it. Without one, everything starts afresh: that is more than a mask that is all true asks
        for, which may continue a game after a lost life. To receive the options of
        `env.reset(options=...)`, take a keyword `options=None`.
        """

    @abstractmethod
    def step(self, mask: Mask) -> None:
        """Take the actions, and write the observations, rewards and flags.

        Rows outside a `mask` have ended and await their reset. They may be stepped or left alone.
        """

    def seed(self, seed: int) -> None:
        """Seed the episodes from the next reset on."""
        self.rng = np.random.default_rng(seed)

    def close(self) -> None:  # noqa: B027
        """Release whatever is held."""

    def attribute(self, name: str) -> Any:
        """What `call(name)` of a batch finds."""
        return getattr(self, name)

    def episode_step(self, row: tuple[int, ...]) -> int | None:
        """The steps of the episode in one row, for error messages, if they are counted."""
        return None

    def state_dict(self) -> Any:
        """All state apart from the observations in `arrays`, as plain data, `rng` included.

        By default that is only a seed, from which a resumed run starts new episodes.
        """
        return {"seed": int(copy.deepcopy(self.rng).integers(2**31))}

    def check_state(self, state: Any) -> None:
        """Raise if `load_state_dict` would, and change nothing. By default it compares keys."""
        own = None
        with suppress(AttributeError):  # It is usual for a reset to create the attributes.
            own = self.state_dict()
        if isinstance(own, dict) and not (isinstance(state, dict) and state.keys() == own.keys()):
            raise ValueError(f"{self.name} has the state {list(own)}, which the saved env lacks.")

    def load_state_dict(self, state: Any) -> str | None:
        """The inverse of `state_dict`. If the running episodes cannot go on, return the reason."""
        self.seed(state["seed"])
        return f"{self.name} must have state_dict() and load_state_dict(state) for that"


class Container(Simulator):
    """A simulator that is made of whole envs, which may have transforms."""

    def new_arrays(self) -> Arrays:
        """The arrays that it is best bound to."""
        return allocate(self)

    @abstractmethod
    def train(self, mode: bool) -> None:
        """Pass `train` and `eval` on to the envs."""

    @abstractmethod
    def scoring(self, on: bool) -> None:
        """Pass the start and the end of `scoring` on to the envs."""

    @abstractmethod
    def transforms(self) -> Placed:
        """The transforms of the first env."""

    @abstractmethod
    def transform_settings(self) -> list[list[str]]:
        """For each env, a description of each of its transforms."""


def array_shapes(
    specs: EnvSpecs, batch: tuple[int, ...]
) -> dict[KeyPath, tuple[tuple[int, ...], Any]]:
    """The shape and dtype of each array that a simulator reads or writes."""
    leaves = {**specs.flat.actions, **specs.flat.outcome}
    if odd := [path for path, spec in leaves.items() if spec.dtype == torch.bfloat16]:
        raise TypeError(f"NumPy has no bfloat16 for {show(*odd)}. Cast around the batch instead.")
    return {path: ((*batch, *spec.shape), numpy_dtype(spec.dtype)) for path, spec in leaves.items()}


def allocate(simulator: Simulator) -> Arrays:
    """New arrays to bind a simulator to."""
    shapes = array_shapes(simulator.specs, simulator.batch_size)
    return Arrays({path: np.zeros(shape, dtype) for path, (shape, dtype) in shapes.items()})


def reset_with(simulator: Simulator, mask: Mask, options: Any) -> None:
    """Reset a simulator, which need not take options unless there are some."""
    reset: Any = simulator.reset
    if options is None:
        reset(mask)
    else:
        check_takes_options(simulator.name, reset)
        reset(mask, options=options)


def check_saved_from(state: Any, kind: str, name: str) -> None:
    """Refuse the state of another simulator. None stands for one that was not saved."""
    if state is None:
        return
    if not isinstance(state, dict) or state.get("kind") != kind:
        raise ValueError(f"The saved env had another backend, or other nesting, than this {name}.")
    if state["name"] != name:
        raise ValueError(f"The saved env is {state['name']}, but this one is {name}.")
