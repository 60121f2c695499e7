"""Envs whose simulator writes into preallocated NumPy arrays.

A container binds each member's simulator to a row of its own arrays, so a batch costs no
TensorDict and no torch call per member, in this process or over shared memory.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rlkit._keys import Path, show
from rlkit._tensordicts import Leaves
from rlkit.envs.base import EnvBase
from rlkit.envs.contract import out_of_range, take_action, unusable
from rlkit.envs.layout import DONE, IS_INIT, TERMINATED, TRUNCATED, EnvSpecs
from rlkit.envs.state import is_spared
from rlkit.specs import Bounded, Categorical, Spec
from rlkit.specs.spaces import numpy_dtype

if TYPE_CHECKING:
    from rlkit.envs.transforms.base import Transform

Arrays = dict[Path, NDArray[Any]]
Mask = NDArray[np.bool_] | None


def array_layout(
    specs: EnvSpecs, batch: tuple[int, ...]
) -> dict[Path, tuple[tuple[int, ...], Any]]:
    """The shape and dtype of each array that a simulator reads or writes."""
    leaves = {**specs._actions, **specs._outcome}
    if odd := [path for path, spec in leaves.items() if spec.dtype == torch.bfloat16]:
        raise TypeError(f"NumPy has no bfloat16 for {show(*odd)}. Cast around the batch instead.")
    return {path: ((*batch, *spec.shape), numpy_dtype(spec.dtype)) for path, spec in leaves.items()}


class Simulator(ABC):
    """Reads actions from `arrays` and writes observations, rewards and flags there.

    The root's `done` is derived, and need not be written. Masks are `[*batch]`, never all false.
    """

    name: str
    specs: EnvSpecs
    batch_size: tuple[int, ...]
    arrays: Arrays

    _graph_opaque = True

    def allocate(self) -> Arrays:
        """New arrays to `bind`."""
        layout = array_layout(self.specs, self.batch_size)
        return {path: np.zeros(shape, dtype) for path, (shape, dtype) in layout.items()}

    def bind(self, arrays: Arrays) -> None:
        """Use these arrays from now on."""
        self.arrays = arrays

    @abstractmethod
    def reset(self, mask: Mask) -> None:
        """Start episodes in the masked rows, and write only those rows.

        Without a mask, everything starts afresh. That is more than a mask that is all true asks
        for, which may continue a game after a lost life.
        """

    @abstractmethod
    def step(self, mask: Mask) -> None:
        """Step the masked rows, or all. The other rows have ended, and what they get is unused."""

    @abstractmethod
    def seed(self, seed: int) -> None:
        """Seed the episodes from the next reset on."""

    @abstractmethod
    def close(self) -> None:
        """Release whatever is held."""

    def offer(self, options: Any) -> None:
        """Have the resets from now on take these options."""
        if options is not None:
            raise TypeError(f'{self.name} takes no options at a reset. Use backend="gymnasium".')

    def age(self, row: tuple[int, ...]) -> int | None:
        """The steps of the episode in one row, if they are counted."""
        return None

    def lookup(self, name: str) -> Any:
        """An attribute of what is simulated."""
        raise AttributeError(f"{self.name} has no attribute {name!r}.")

    def train(self, mode: bool) -> None:  # noqa: B027
        """Pass `train` and `eval` on to transforms inside."""

    def scoring(self, on: bool) -> None:  # noqa: B027
        """Pass the start and end of `scoring` on to transforms inside."""

    def transforms(self) -> "list[tuple[Transform, EnvSpecs]]":
        """The transforms inside, as in `EnvBase._transforms`."""
        return []

    @abstractmethod
    def get_state(self) -> Any:
        """What `set_state` needs."""

    @abstractmethod
    def check_state(self, state: Any) -> None:
        """Refuse a state that does not fit, and change nothing."""

    @abstractmethod
    def set_state(self, state: Any) -> str | None:
        """Restore what can be. If the running episodes are lost, say why.

        The next reset then starts episodes that the saved run has not seen.
        """


def check_saved_from(state: Any, kind: str, name: str) -> None:
    """Refuse the state of another simulator. None stands for one that was not saved."""
    if state is None:
        return
    if not isinstance(state, dict) or state.get("kind") != kind:
        raise ValueError(f"The saved env had another backend, or other nesting, than this {name}.")
    if state["name"] != name:
        raise ValueError(f"The saved env is {state['name']}, but this one is {name}.")


def refuse_ended(name: str, ended: NDArray[np.bool_]) -> None:
    """Refuse to step envs that would answer with a reset instead of a transition."""
    if 1 in ended.tobytes():
        raise RuntimeError(
            f"Envs {np.flatnonzero(ended).tolist()} of {name} have ended. Reset them before the "
            "next step, or use step_and_maybe_reset."
        )


class ArrayEnv(EnvBase):
    """An env around a `Simulator`."""

    def __init__(self, simulator: Simulator, device: torch.device | str) -> None:
        self._setup(simulator.specs, torch.Size(simulator.batch_size), torch.device(device))
        self._simulator = simulator
        simulator.bind(simulator.allocate())
        checked = {path: self.specs._outcome.get(path) for path in self._sound} | self._accepted
        self._passes = {
            path: _range_test(spec)
            if path in self._accepted or not spec.dtype.is_floating_point
            else _finite
            for path, spec in checked.items()
            if spec is not None
        }
        self._checked = [path for path in self.specs._outcome if path in self._passes]

    def _restart(self, mask: Tensor | None) -> Leaves:
        self._simulator.reset(_rows(mask))
        self._check_arrays(self.specs._observed)
        observed = self._read(self.specs._observed)
        if self.specs._choices:
            self._check_masks(np.False_ if mask is None else ~mask.numpy(force=True))
        self._now.update(observed)
        return observed

    def _check_masks(self, excused: Any) -> None:
        """As `_check_legal_choices`, in NumPy. The members of a group are left to their env."""
        for path, choices in self.specs._choices.items():
            if not choices.group:
                offers = choices.offers_array(self._simulator.arrays[path], self.batch_size)
                if not (sound := offers | excused).all():
                    raise choices.error(
                        self._display_name(), self._whereabouts(~torch.tensor(sound))
                    )

    def _offer_reset_options(self, options: Any) -> None:
        self._simulator.offer(options)

    def _episode_step_of(self, row: tuple[int, ...]) -> int | None:
        return self._simulator.age(row)

    def _advance(self, row: Leaves, mask: Tensor | None = None) -> Leaves:
        actions = {}
        for path, spec in self.specs._actions.items():
            action = take_action(row, path, spec, self.batch_size)
            action = action.float() if action.dtype is torch.bfloat16 else action
            actions[path] = action.numpy(force=True)
        self._simulate(actions, _rows(mask))
        outcome = self._read(self.specs._outcome)
        for path in self.specs._observed:
            self._now[path] = outcome[path]
        return outcome

    def _simulate(self, actions: Arrays, mask: Mask = None) -> None:
        """A step that leaves its checked outcome in the simulator's arrays, and `_now` behind."""
        arrays, passes = self._simulator.arrays, self._passes
        for path, values in actions.items():
            if not passes[path](values):
                raise out_of_range(path, self.specs._actions[path], torch.tensor(values))
            arrays[path][...] = values
        self._simulator.step(mask)
        np.logical_or(arrays[TERMINATED], arrays[TRUNCATED], arrays[DONE])
        self._check_arrays(self._checked)
        if self.specs._choices:
            ended = arrays[DONE][..., 0]
            self._check_masks(ended if mask is None else ended | ~mask)

    def _check_arrays(self, paths: Iterable[Path]) -> None:
        arrays, passes = self._simulator.arrays, self._passes
        for path in paths:
            if path in passes and not passes[path](arrays[path]):
                raise self._unusable(path, torch.tensor(arrays[path]))

    def _play(self, actions: Leaves, stop_at_end: bool) -> Leaves | None:
        simulator, specs = self._simulator, self.specs
        if specs._masks or not actions:
            return None
        arrays, steps = simulator.arrays, len(next(iter(actions.values())))
        terminated, truncated, done = arrays[TERMINATED], arrays[TRUNCATED], arrays[DONE]
        done[...] = self._now[IS_INIT].numpy(force=True)  # The last step's `done` is `is_init`.
        tapes = {path: value.numpy(force=True) for path, value in actions.items()}
        inputs = [(arrays[path], tape) for path, tape in tapes.items()]

        def record(sources: dict[Path, Path]) -> list[tuple[NDArray[Any], NDArray[Any]]]:
            for key, path in sources.items():
                tapes[key] = np.empty((steps, *arrays[path].shape), arrays[path].dtype)
            return [(tapes[key], arrays[path]) for key, path in sources.items()]

        before = record({path: path for path in specs._observed} | {IS_INIT: DONE})
        after = record({("next", *path): path for path in specs._outcome})
        for step in range(steps):
            for tape, array in before:
                tape[step] = array
            for array, tape in inputs:
                array[...] = tape[step]
            simulator.step(None)
            np.logical_or(terminated, truncated, done)
            for tape, array in after:
                tape[step] = array
            if 1 in done.tobytes():
                if stop_at_end:
                    steps, done = step + 1, np.zeros_like(done)
                    break
                simulator.reset(done[..., 0].copy())
        rank = len(self.batch_size)
        leaves = {p: torch.from_numpy(tape[:steps]).movedim(0, rank) for p, tape in tapes.items()}
        for path in specs._outcome.keys() & self._sound.keys():
            for value in (leaves["next", *path], leaves.get(path)):
                if value is not None and not self._passes[path](value.numpy()):
                    spec = specs._outcome[path]  # The simulator has moved on since that step.
                    raise unusable(self._display_name(), path, spec, value, " in a rollout")
        self._now.update(self._read(specs._observed))
        self._now[IS_INIT] = torch.tensor(done, device=self.device)
        return {path: value.contiguous().to(self.device) for path, value in leaves.items()}

    def _read(self, paths: Iterable[Path]) -> Leaves:
        arrays = self._simulator.arrays
        leaves = {path: torch.from_numpy(arrays[path].copy()) for path in paths}
        if self.device.type != "cpu":
            return {path: value.to(self.device) for path, value in leaves.items()}
        return leaves

    def _display_name(self) -> str:
        return self._simulator.name

    def _raise_faults(self) -> None:
        """Arrays are checked as they pass, so nothing is ever noted."""

    def set_seed(self, seed: int) -> None:
        super().set_seed(seed)
        self._simulator.seed(int(seed))

    def close(self) -> None:
        if not self._closed:
            super().close()
            self._simulator.close()

    def train(self, mode: bool = True) -> "ArrayEnv":
        if not self._closed:
            self._simulator.train(mode)
        return super().train(mode)

    def _scoring(self, on: bool) -> None:
        if not self._closed:
            self._simulator.scoring(on)

    def _lookup(self, name: str) -> Any:
        return getattr(self, name) if hasattr(self, name) else self._simulator.lookup(name)

    def _transforms(self) -> "list[tuple[Transform, EnvSpecs]]":
        return [] if self._hides_transforms else self._simulator.transforms()

    def get_extra_state(self) -> dict[str, Any]:
        return {**super().get_extra_state(), "simulator": self._simulator.get_state()}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        super().set_extra_state(state)
        if is_spared(self):
            self._simulator.check_state(state["simulator"])
            return
        self._lose(self._simulator.set_state(state["simulator"]))
        for path in self.specs._observed.keys() & self._now.keys():
            self._simulator.arrays[path][...] = self._now[path].numpy(force=True)
        if self._now:  # A mask that was not saved is that of the replay.
            self._now.update(self._read(self.specs._choices.keys() - self._now.keys()))

    def extra_repr(self) -> str:
        return f"{self._simulator.name}, {super().extra_repr()}"


def _rows(mask: Tensor | None) -> Mask:
    return None if mask is None else mask.numpy(force=True)


def _finite(values: NDArray[Any]) -> bool:
    return 0 not in np.isfinite(values).tobytes()  # On a small array, far quicker than `all`.


def _range_test(spec: Spec) -> Callable[[NDArray[Any]], bool]:
    """`spec.in_range(...).all()`, in NumPy for the common specs, where it is much cheaper."""
    if isinstance(spec, Categorical):
        return _Between(np.array(0), np.array(spec.n - 1))
    if isinstance(spec, Bounded) and (spec.high - spec.low).isfinite().all():
        return _Between(spec.low.numpy(), spec.high.numpy())
    return _InSpec(spec)


class _Between:
    def __init__(self, low: NDArray[Any], high: NDArray[Any]) -> None:
        self.low, self.high = low, high

    def __call__(self, values: NDArray[Any]) -> bool:
        if values.size == 1:
            return self.low.item() <= values.item() <= self.high.item()
        return 0 not in (values >= self.low).tobytes() and 0 not in (values <= self.high).tobytes()


class _InSpec:
    def __init__(self, spec: Spec) -> None:
        self.spec = spec

    def __call__(self, values: NDArray[Any]) -> bool:
        return bool(self.spec.in_range(torch.from_numpy(values)).all())
