"""A batch of envs that are stepped in worker processes."""

import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from copy import copy
from functools import partial
from itertools import chain, pairwise
from typing import Any

import numpy as np
import torch

from rlkit._numbers import whole
from rlkit._seeding import get_globals, seed_globals, seed_simulators, set_globals
from rlkit._workers.pickling import dumps, importable
from rlkit._workers.pool import Pool
from rlkit._workers.serve import Note
from rlkit.envs.arrays import SimulatorEnv, any_true
from rlkit.envs.layout import EnvSpecs
from rlkit.envs.seeds import PARALLEL_WORKER
from rlkit.envs.serial import (
    Factory,
    Members,
    check_alike,
    check_saved_count,
    list_factories,
    longest_limit,
    warn_about_statistics,
)
from rlkit.envs.simulator import Arrays, Container, Mask, allocate, array_shapes
from rlkit.envs.stepper import Placed

_MASK = ()  # The key of the mask among the shared arrays. No leaf has an empty path.


class ParallelEnv(SimulatorEnv):
    """`n` envs in `num_workers` processes, which give the same data as a `SerialEnv` of them.

    `factory` makes one env, or is a list of `n` such functions. `num_workers` defaults to the
    number of cores, and is at most `n`. A worker that takes more than `timeout` seconds over a
    step or any other command is killed. `start_method` is `"forkserver"` (the default on Linux),
    `"spawn"` (elsewhere) or `"fork"`. None of them runs the program's script again.

    >>> from rlkit.envs import GymEnv
    >>> with ParallelEnv(4, lambda: GymEnv("CartPole-v1"), num_workers=2) as env:
    ...     env.rollout(5).batch_size, env.call("gravity")
    (torch.Size([4, 5]), [9.8, 9.8, 9.8, 9.8])
    """

    def __init__(
        self,
        n: int,
        factory: Factory | Sequence[Factory],
        num_workers: int | None = None,
        *,
        timeout: float | None = 300.0,
        start_method: str | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        factories = list_factories(n, factory)
        workers = Workers(factories, split(len(factories), num_workers), timeout, start_method)
        try:
            super().__init__(workers, device)
            self._workers = workers
            with suppress(TypeError):  # A transform that cannot be pickled still works there.
                warn_about_statistics(self)
        except BaseException:
            workers.close()
            raise

    @property
    def num_workers(self) -> int:
        """The number of worker processes."""
        return len(self._workers.rows)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of every env, or read an attribute, and return copies of the results."""
        return self._workers.attribute(name)(*args, **kwargs)

    def get_extra_state(self) -> dict[str, Any]:
        generators = self._workers.pool.call("get_globals")
        return {**super().get_extra_state(), "worker_generators": generators}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        super().set_extra_state(state)
        # A state from a `SerialEnv`, or from another number of workers, has none that fit.
        generators = state.get("worker_generators", ())
        if len(generators) == self.num_workers:
            self._workers.pool.scatter("set_globals", generators)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, num_workers={self.num_workers}"


def split(n: int, num_workers: int | None) -> list[slice]:
    """The envs of each worker: neighbours, in shares that differ by one at most."""
    if num_workers is None:
        affinity = getattr(os, "sched_getaffinity", None)
        num_workers = len(affinity(0)) if affinity else os.cpu_count() or 1
    num_workers = whole("num_workers", num_workers)
    count = min(n, num_workers)
    return [slice(*ends) for ends in pairwise(n * i // count for i in range(count + 1))]


class Workers(Container):
    """Envs in a pool of processes, each of which holds the `Members` for some `rows`."""

    def __init__(
        self,
        factories: Sequence[Factory],
        rows: list[slice],
        timeout: float | None,
        start_method: str | None,
    ) -> None:
        self.rows = rows
        self.interrupted = False  # Whether a command stopped halfway, with only some envs moved on.
        self.untransformed = False  # Once known to be true, it is answered without the workers.
        registry = {} if start_method == "fork" else gym_registry()
        # So that a program's seed also fixes what constructors draw from NumPy and `random`.
        entropy = int(np.random.randint(2**31))
        self.pool = Pool(
            [partial(WorkerMembers, factories[own], own.start, registry, entropy) for own in rows],
            labels=[_label(own) for own in rows],
            item="env",
            timeout=timeout,
            start_method=start_method,
            preload=[__name__, "gymnasium"],
        )
        try:
            described = list(chain(*self.pool.call("describe")))
            _, name, specs, batch = described[0]
            for index, _, *other in described[1:]:
                check_alike((specs, batch), (other[0], other[1]), index)
            super().__init__(specs, (len(factories), *batch), name)
            self.time_limit = longest_limit(self.attribute("time_limit")())
            shapes = {**array_shapes(specs, self.batch_size), _MASK: (self.batch_size, bool)}
            self.shared = Arrays(self.pool.share("attach", shapes))
            self.mask = self.shared.pop(_MASK)
        except BaseException:
            self.pool.close()
            raise

    def new_arrays(self) -> Arrays:
        return self.shared

    def reset(self, mask: Mask, options: Any = None) -> None:
        if mask is not None:
            self._refuse_interrupted()
        self._drive("restart", mask, *([] if options is None else [options]))

    def step(self, mask: Mask) -> None:
        self._refuse_interrupted()
        self._drive("advance", mask)

    def _refuse_interrupted(self) -> None:
        if self.interrupted and not self.pool.closed:
            raise RuntimeError(
                "The last step or reset of this ParallelEnv was interrupted or failed, so only "
                "some of its envs may have made it. Reset all of them first."
            )

    def _drive(self, method: str, mask: Mask, *options: Any) -> None:
        self.interrupted = True
        nested = self.arrays is not self.shared  # A container around this one has its own arrays.
        if nested:
            _copy(self.arrays, self.shared)
        if mask is None:
            self.pool.call(method, *options)
        else:
            self.mask[...] = mask
            needed = [index for index, own in enumerate(self.rows) if any_true(mask[own])]
            self.pool.call(f"{method}_masked", *options, workers=needed)
        if nested:
            _copy(self.shared, self.arrays)
        self.interrupted = False

    def seed(self, seed: int) -> None:
        self.pool.call("seed", seed)

    def episode_step(self, row: tuple[int, ...]) -> int | None:
        worker = next(index for index, own in enumerate(self.rows) if row[0] < own.stop)
        within = (row[0] - self.rows[worker].start, *row[1:])
        return self.pool.call("episode_step", within, workers=[worker])[0]

    def attribute(self, name: str) -> Any:
        return lambda *args, **kwargs: list(chain(*self.pool.call("call", name, args, kwargs)))

    def train(self, mode: bool) -> None:
        if not self.pool.closed:  # These run in clean-ups, which must not hide a worker's death.
            self.pool.call("train", mode)

    def scoring(self, on: bool) -> None:
        if not self.pool.closed:
            self.pool.call("scoring", on)

    def transforms(self) -> Placed:
        found = [] if self.untransformed else self.pool.call("transforms", workers=[0])[0]
        self.untransformed = not found
        return found

    def transform_settings(self) -> list[list[str]]:
        return list(chain(*self.pool.call("transform_settings")))

    def state_dict(self) -> list[Any]:
        self._refuse_interrupted()
        return list(chain(*self.pool.call("state_dict")))

    def check_state(self, state: list[Any]) -> None:
        check_saved_count(state, self.batch_size[0])
        self.pool.scatter("check_state", [state[own] for own in self.rows])

    def load_state_dict(self, state: list[Any]) -> str | None:
        check_saved_count(state, self.batch_size[0])
        self.interrupted = True
        lost = self.pool.scatter("load_state_dict", [state[own] for own in self.rows])
        _copy(self.shared, self.arrays)
        self.interrupted = False
        return next(filter(None, lost), None)

    def close(self) -> None:
        # The memory goes with the last array that views it.
        self.arrays = self.shared = allocate(self)
        self.mask = self.mask.copy()
        self.pool.close()


class WorkerMembers(Members):
    """The envs in one worker, which note whose turn it is for the case that it dies or hangs."""

    def __init__(
        self,
        factories: Sequence[Factory],
        first: int,
        registry: dict[str, Any],
        entropy: int,
        note: Note,
    ) -> None:
        seed_simulators(entropy + first)
        adopt_gym_registry(registry)
        self.note = note
        self.described = [0]  # The members that the parent must compare with its first env.
        super().__init__(factories, first)
        self.members = _Noted(self.members, first, note)
        self.rows = slice(first, first + len(factories))

    def _add(self, factory: Factory) -> None:
        row = len(self.envs)
        try:
            super()._add(factory)
        except ValueError:
            if len(self.envs) == row:
                raise
            self.described.append(row)  # Unlike the first here, which may be the odd one itself.

    def _each(self, function: Callable[..., Any], *columns: Sequence[Any]) -> list[Any]:
        return super()._each(function, _Noted(columns[0], self.first, self.note), *columns[1:])

    def describe(self) -> list[tuple[int, str, EnvSpecs, tuple[int, ...]]]:
        """The index, name, specs and batch size of the first env and of any that are unlike it."""
        envs = {self.first + row: self.envs[row] for row in self.described}
        return [(i, self.name, env.specs, tuple(env.batch_size)) for i, env in envs.items()]

    def attach(self, arrays: Arrays) -> None:
        """Bind to this worker's rows of the whole batch's arrays."""
        own = Arrays({path: array[self.rows] for path, array in arrays.items()})
        self.mask = own.pop(_MASK)
        self.bind(own)

    def restart(self, options: Any = None, mask: Mask = None) -> None:
        """Reset, without gradients as in a rollout."""
        with torch.no_grad():
            self.reset(mask, options)

    def advance(self, mask: Mask = None) -> None:
        """Step, without gradients as in a rollout."""
        with torch.no_grad():
            self.step(mask)

    def restart_masked(self, options: Any = None) -> None:
        """Reset the rows in the shared mask."""
        self.restart(options, self.mask.copy())

    def advance_masked(self) -> None:
        """Step the rows in the shared mask."""
        self.advance(self.mask.copy())

    def seed(self, seed: int) -> None:
        seed_globals(np.random.SeedSequence(seed, spawn_key=(PARALLEL_WORKER, self.first)))
        super().seed(seed)

    get_globals = staticmethod(get_globals)
    set_globals = staticmethod(set_globals)


class _Noted(list[Any]):
    """A list that notes the index of each item as a loop reaches it."""

    def __init__(self, items: Iterable[Any], first: int, note: Note) -> None:
        super().__init__(items)
        self.first, self.note = first, note

    def __iter__(self) -> Iterator[Any]:
        for index, item in enumerate(super().__iter__(), self.first):
            self.note(index)
            yield item


def _copy(source: Arrays, target: Arrays) -> None:
    for path, array in source.items():
        target[path] = array


def _label(rows: slice) -> str:
    last = rows.stop - 1
    return f"env {last}" if rows.start == last else f"envs {rows.start} to {last}"


def gym_registry() -> dict[str, Any]:
    """The ids that are registered with Gymnasium here, in a form that a new process can use."""
    registry = {}
    for name, spec in getattr(sys.modules.get("gymnasium"), "registry", {}).items():
        with suppress(Exception):  # An id that cannot be sent may be one that no worker needs.
            spec = copy(spec)
            for field in ("entry_point", "vector_entry_point"):
                module, _, attribute = str(getattr(spec, field)).partition(":")
                if module in sys.modules and not importable(module):
                    setattr(spec, field, getattr(sys.modules[module], attribute))
            dumps(spec)
            registry[name] = spec
    return registry


def adopt_gym_registry(registry: dict[str, Any]) -> None:
    """Register in a worker what `gym_registry` found in its parent."""
    if registry:
        import gymnasium

        gymnasium.registry.update(registry)
        # A factory may import the package that registered some of them.
        warnings.filterwarnings("ignore", ".*Overriding environment")
