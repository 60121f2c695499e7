"""The env of a `Simulator`, and how it is stepped and checked in NumPy."""

import copy
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rlkit._devices import download, send, upload
from rlkit._keys import KeyPath
from rlkit._tensordicts import Leaves
from rlkit._timing import timed
from rlkit.envs.base import EnvBase
from rlkit.envs.contract import is_checked, out_of_range, take_action, unusable, usable, with_slack
from rlkit.envs.layout import DONE, IS_INIT, ROOT_FLAGS, TERMINATED, TRUNCATED, settle_arrays
from rlkit.envs.simulator import Container, Mask, Simulator, allocate, reset_with
from rlkit.envs.stepper import Placed, Stepper
from rlkit.specs import Bounded, Categorical, Spec


class SimulatorEnv(EnvBase):
    """The env of a `Simulator`, which it keeps as `simulator`. Tensors go to `device`."""

    def __init__(self, simulator: Simulator, device: torch.device | str = "cpu") -> None:
        if not isinstance(simulator, Simulator):
            raise TypeError(f"Expected an instance of Simulator, but got {simulator!r}.")
        if not hasattr(simulator, "rng"):
            raise TypeError(f"{type(simulator).__name__} must call super().__init__(specs).")
        self._setup(ArrayStepper(simulator, torch.device(device)))
        self.simulator, self.time_limit = simulator, simulator.time_limit

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.simulator.bind(self.simulator.arrays)  # A copy of a view is no view of the copy.

    def set_seed(self, seed: int) -> None:
        super().set_seed(seed)
        self.simulator.seed(int(seed))

    def close(self) -> None:
        if not self._stepper.status.closed:
            super().close()
            self.simulator.close()

    def train(self, mode: bool = True) -> Self:
        if isinstance(self.simulator, Container) and not self._stepper.status.closed:
            self.simulator.train(mode)
        return super().train(mode)

    def extra_repr(self) -> str:
        return f"{self.simulator.name}, {super().extra_repr()}"


class ArrayStepper(Stepper):
    """Steps a simulator, and checks its values as they pass.

    On a GPU a step is one transfer each way, and the `done` that went there is not read back.
    """

    _graph_ignore = ("sent_done",)

    def __init__(self, simulator: Simulator, device: torch.device) -> None:
        super().__init__(simulator.name, simulator.specs, torch.Size(simulator.batch_size), device)
        self.simulator = simulator
        simulator.bind(
            simulator.new_arrays() if isinstance(simulator, Container) else allocate(simulator)
        )
        actions, outcome = self.flat.actions, self.flat.outcome
        self.accepts = {path: _range_test(with_slack(spec)) for path, spec in actions.items()}
        self.passes = {
            path: _finite if spec.dtype.is_floating_point else _range_test(spec)
            for path, spec in outcome.items()
            if is_checked(spec)
        }
        self.values = [path for path in outcome if path not in ROOT_FLAGS]
        # Most steps end nothing, and those share their flags instead of making three tensors.
        self.no_end = {path: outcome[path].zero(self.batch_size) for path in ROOT_FLAGS}
        self.sent_done: tuple[Tensor, NDArray[np.bool_]] | None = None  # On the GPU, and here.
        self.move(device)

    def reset(self, mask: Tensor | None, options: Any = None) -> Leaves:
        self.restart(None if mask is None else self._on_host(mask), options)
        self.current.update(observed := self.read(self.flat.observed))
        return observed

    def step(self, row: Leaves, mask: Tensor | None = None) -> Leaves:
        actions = {}
        for path, spec in self.flat.actions.items():
            action = take_action(row, path, spec, self.batch_size)
            actions[path] = action.float() if action.dtype is torch.bfloat16 else action
        ended = self.simulate(download(actions), None if mask is None else mask.numpy(force=True))
        outcome = self.read_outcome() if ended else self.read(self.values) | self.no_end
        if ended and not self.on_cpu:
            self.sent_done = outcome[DONE], self.simulator.arrays[DONE].copy()
        for path in self.flat.observed:
            self.current[path] = outcome[path]
        return outcome

    def any_ended(self, done: Tensor) -> bool:
        return done is not self.no_end[DONE] and any_true(self._on_host(done))

    def _on_host(self, flags: Tensor) -> NDArray[np.bool_]:
        """A flag for each env. It may be a view of the `done` that was last sent."""
        if self.sent_done and flags.data_ptr() == self.sent_done[0].data_ptr():
            return self.sent_done[1].reshape(flags.shape)
        return flags.numpy(force=True)

    @timed("simulator")
    def restart(self, mask: Mask, options: Any = None) -> None:
        """A reset that leaves its checked observations in the arrays, and `current` behind."""
        arrays, rows = self.simulator.arrays, ... if mask is None else mask
        for group in self.specs.done_groups:
            for path in group.flags:  # The root's end set them, so the simulator may never do.
                arrays[path][rows] = False
        reset_with(self.simulator, mask, options)
        for group in self.specs.done_groups:
            arrays[group.path("active")][rows] = True
        for path, passes in self.passes.items():
            if path in self.flat.observed and not passes(arrays[path]):
                raise self._unusable(path)
        if self.flat.masks:
            self._check_masks(np.False_ if mask is None else ~mask)

    @timed("simulator")
    def simulate(self, actions: Mapping[KeyPath, NDArray[Any]], mask: Mask = None) -> bool:
        """A step that does the same with its outcome. Returns whether any episode has ended."""
        arrays = self.simulator.arrays
        for path, values in actions.items():
            if not self.accepts[path](values):
                raise out_of_range(path, self.flat.actions[path], torch.tensor(values))
            arrays[path][...] = values
        self.simulator.step(mask)
        done = np.logical_or(arrays[TERMINATED], arrays[TRUNCATED], arrays[DONE])
        if self.specs.done_groups:
            settle_arrays(arrays, self.specs)
        for path, passes in self.passes.items():
            if not passes(arrays[path]):
                raise self._unusable(path)
        if self.flat.masks:
            self._check_masks(done[..., 0] if mask is None else done[..., 0] | ~mask)
        return any_true(done)

    def read(self, paths: Iterable[KeyPath]) -> Leaves:
        """Copies of some arrays, as tensors."""
        arrays = self.simulator.arrays
        if self.on_cpu:
            return {path: torch.from_numpy(arrays[path].copy()) for path in paths}
        return upload({path: arrays[path] for path in paths}, self.device)

    def read_outcome(self) -> Leaves:
        """All that the last step has left in the arrays, in the order in which `step` gives it."""
        return self.read((*self.values, *ROOT_FLAGS))

    def run_actions(self, actions: Leaves, stop_at_end: bool) -> Leaves | None:
        """Steps that make no tensor and check values once, in a third of the time of `step`."""
        simulator, flat = self.simulator, self.flat
        if flat.masks or self.specs.done_groups or not actions:
            return None
        arrays, steps = simulator.arrays, len(next(iter(actions.values())))
        terminated, truncated, done = arrays[TERMINATED], arrays[TRUNCATED], arrays[DONE]
        done[...] = self.current[IS_INIT].numpy(force=True)  # The last step's `done` is `is_init`.
        columns = {path: value.numpy(force=True) for path, value in actions.items()}
        inputs = [(arrays[path], column) for path, column in columns.items()]

        def record(sources: dict[KeyPath, KeyPath]) -> list[tuple[NDArray[Any], NDArray[Any]]]:
            for key, path in sources.items():
                columns[key] = np.empty((steps, *arrays[path].shape), arrays[path].dtype)
            return [(columns[key], arrays[path]) for key, path in sources.items()]

        before = record({path: path for path in flat.observed} | {IS_INIT: DONE})
        after = record({("next", *path): path for path in flat.outcome})
        for step in range(steps):
            for column, array in before:
                column[step] = array
            for array, column in inputs:
                array[...] = column[step]
            simulator.step(None)
            np.logical_or(terminated, truncated, done)
            for column, array in after:
                column[step] = array
            if any_true(done):
                if stop_at_end:
                    steps, done = step + 1, np.zeros_like(done)
                    break
                simulator.reset(done[..., 0].copy())
        rank = len(self.batch_size)
        leaves = {p: torch.from_numpy(c[:steps]).movedim(0, rank) for p, c in columns.items()}
        for path, passes in self.passes.items():
            for value in (leaves["next", *path], leaves.get(path)):
                if value is not None and not passes(value.numpy()):
                    raise unusable(self.name, path, flat.outcome[path], value, " in a rollout")
        self.current.update(self.read(flat.observed))
        self.current[IS_INIT] = torch.tensor(done, device=self.device)
        return {path: send(value.contiguous(), self.device) for path, value in leaves.items()}

    def _unusable(self, path: KeyPath) -> ValueError:
        spec, value = self.flat.outcome[path], torch.tensor(self.simulator.arrays[path])
        return unusable(self.name, path, spec, value, self.locate(~usable(spec, value)))

    def _check_masks(self, excused: Any) -> None:
        """Whoever must act next needs a legal choice. `excused` is `[*batch]`."""
        arrays = self.simulator.arrays
        for path, choices in self.flat.masks.items():
            sound = choices.offers_array(arrays[path], self.batch_size)
            sound = (sound.T | excused.T).T  # Transposed, the batch broadcasts over a group.
            for group in self.specs.done_groups:
                if group.key == path[:-1]:
                    sound = sound | ~arrays[group.path("active")][..., 0]
            if not sound.all():
                raise choices.error(self.name, self.locate(~torch.tensor(sound)))

    def transforms(self) -> Placed:
        if self.hides_transforms or not isinstance(self.simulator, Container):
            return []
        return self.simulator.transforms()

    def members_agree(self) -> bool:
        if not isinstance(self.simulator, Container):
            return True
        first, *others = self.simulator.transform_settings()
        return all(other == first for other in others)

    def scoring(self, on: bool) -> None:
        if isinstance(self.simulator, Container) and not self.status.closed:
            self.simulator.scoring(on)

    def attribute(self, name: str) -> Any:
        return self.simulator.attribute(name)

    def episode_step(self, row: tuple[int, ...]) -> int | None:
        return self.simulator.episode_step(row)

    def move(self, device: torch.device) -> None:
        super().move(device)
        self.on_cpu, self.sent_done = device.type == "cpu", None
        self.no_end = {p: torch.zeros_like(flag, device=device) for p, flag in self.no_end.items()}

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "simulator": saved_state(self.simulator)}

    def check_state(self, state: dict[str, Any]) -> None:
        super().check_state(state)
        self.simulator.check_state(state.get("simulator"))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.lose_episodes(restore_state(self.simulator, state.get("simulator")))
        for path in self.flat.observed.keys() & self.current.keys():
            self.simulator.arrays[path][...] = self.current[path].numpy(force=True)
        if self.current:  # A mask that was not saved is that of the replay.
            self.current.update(self.read(self.flat.masks.keys() - self.current.keys()))


def saved_state(simulator: Simulator) -> Any:
    """The state of a simulator, which its later steps cannot change."""
    state = simulator.state_dict()
    return state if isinstance(simulator, Container) else copy.deepcopy(state)


def restore_state(simulator: Simulator, state: Any) -> str | None:
    """Load a state that stays as it is, and say why the episodes cannot go on, if so."""
    state = state if isinstance(simulator, Container) else copy.deepcopy(state)
    return simulator.load_state_dict(state)


def refuse_ended(name: str, ended: NDArray[np.bool_]) -> None:
    """Refuse to step envs that would answer with a reset instead of a transition."""
    if any_true(ended):
        raise RuntimeError(
            f"Envs {np.flatnonzero(ended).tolist()} of {name} have ended. Reset them before the "
            "next step, or use step_and_maybe_reset."
        )


def any_true(flags: NDArray[np.bool_]) -> bool:
    """`flags.any()`, which on a small array takes ten times as long as this search of its bytes."""
    return 1 in flags.tobytes()


def _finite(values: NDArray[Any]) -> bool:
    return 0 not in np.isfinite(values).tobytes()  # On a small array, far quicker than `all`.


def _range_test(spec: Spec) -> Callable[[NDArray[Any]], bool]:
    """`spec.in_range(...).all()`, in NumPy for the common specs, where it is much cheaper."""
    if isinstance(spec, Categorical):
        return partial(_between, np.array(0), np.array(spec.n - 1))
    if isinstance(spec, Bounded) and (spec.high - spec.low).isfinite().all():
        return partial(_between, spec.low.numpy(), spec.high.numpy())
    return partial(_in_spec, spec)


def _between(low: NDArray[Any], high: NDArray[Any], values: NDArray[Any]) -> bool:
    if values.size == 1:
        return low.item() <= values.item() <= high.item()
    return 0 not in (values >= low).tobytes() and 0 not in (values <= high).tobytes()


def _in_spec(spec: Spec, values: NDArray[Any]) -> bool:
    return bool(spec.in_range(torch.from_numpy(values)).all())
