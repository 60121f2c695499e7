"""A batch of envs that are stepped in turn."""

import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from rlkit._keys import show
from rlkit._numbers import whole
from rlkit._tensordicts import Leaves
from rlkit.envs.arrays import SimulatorEnv, any_true, restore_state, saved_state
from rlkit.envs.base import EnvBase, attribute_of, check_is_env, scoring, stepper_of
from rlkit.envs.layout import EnvSpecs
from rlkit.envs.seeds import spawn_seeds
from rlkit.envs.simulator import Arrays, Container, Mask, Simulator, reset_with
from rlkit.envs.stepper import Placed
from rlkit.envs.transforms.base import describe, is_learning

Factory = Callable[[], EnvBase]


class SerialEnv(SimulatorEnv):
    """`n` envs in this process, with batch size `[n, *member.batch_size]`.

    `factory` makes one env, or is a list of `n` such functions. The envs must have equal specs.

    >>> from rlkit.envs import GymEnv
    >>> env = SerialEnv(4, lambda: GymEnv("CartPole-v1"))
    >>> env.rollout(5).batch_size, env.call("gravity")
    (torch.Size([4, 5]), [9.8, 9.8, 9.8, 9.8])
    """

    def __init__(
        self, n: int, factory: Factory | Sequence[Factory], *, device: torch.device | str = "cpu"
    ) -> None:
        super().__init__(Members(list_factories(n, factory)), device)
        warn_about_statistics(self)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of every env, or read an attribute, under transforms and wrappers too."""
        return self.simulator.attribute(name)(*args, **kwargs)


def list_factories(n: int, factory: Factory | Sequence[Factory]) -> list[Factory]:
    """One factory for each of `n` envs."""
    n = whole("n", n)
    factories = list(factory) if isinstance(factory, list | tuple) else [factory] * n
    if len(factories) != n:
        raise ValueError(f"Got {len(factories)} factories for {n} envs. Pass one, or one for each.")
    for make in factories:
        if isinstance(make, EnvBase) or not callable(make):
            raise TypeError(
                f"A factory is a function that makes an env, such as `lambda: GymEnv(id)`, "
                f"but got a {type(make).__name__}."
            )
    return factories  # type: ignore[return-value]


def longest_limit(limits: Iterable[int | None]) -> int | None:
    """The time limit of a batch whose members have these."""
    known = [limit or math.inf for limit in limits]
    return None if math.inf in known else int(max(known))


def warn_about_statistics(env: EnvBase) -> None:
    """Warn if the members of a container each keep running statistics."""
    for transform, _ in stepper_of(env).transforms():
        if is_learning(transform) and env.batch_size[0] > 1:
            warnings.warn(
                f"Each env in this {type(env).__name__} has its own {type(transform).__name__}, so "
                "no single normaliser can go with the policy. Put it around the batch instead.",
                stacklevel=3,
            )


def check_alike(
    first: tuple[EnvSpecs, tuple[int, ...]], other: tuple[EnvSpecs, tuple[int, ...]], index: int
) -> None:
    """Refuse env `index` unless its specs and batch size equal those of the first."""

    def facts(specs: EnvSpecs, batch: tuple[int, ...]) -> dict[str, object]:
        leaves = {**specs.flat.actions, **specs.flat.outcome}
        return {
            "the batch size": tuple(batch),
            **{show(path): spec for path, spec in leaves.items()},
            **{f"the shape of {show(path)}": shape for path, shape in specs.flat.groups.items()},
            "the list of rewards": set(specs.reward.leaves()),
            "the action masks": dict(specs.action_masks),
        }

    ours, theirs = facts(*first), facts(*other)
    for name in {**ours, **theirs}:
        if ours.get(name) != theirs.get(name):
            raise ValueError(
                f"The envs of a batch must have equal specs, but {name} is "
                f"{theirs.get(name, 'absent')} in env {index} and {ours.get(name, 'absent')} in "
                "the first."
            )


def check_saved_count(state: Any, n: int) -> None:
    """Refuse anything but the state of a batch of `n` envs."""
    if not isinstance(state, list):
        raise ValueError("The saved env had another backend: it was no SerialEnv or ParallelEnv.")
    if len(state) != n:
        raise ValueError(f"The state is of {len(state)} envs, not of {n}.")


def call_env(env: EnvBase, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call a method of one env, or read an attribute."""
    found = attribute_of(env, name)
    is_method = callable(found) and not isinstance(found, torch.nn.Module)
    if not is_method and (args or kwargs):
        raise TypeError(
            f"{name!r} is not a method, so it takes no arguments. To set an attribute of "
            f'a Gymnasium env, use call("set_wrapper_attr", {name!r}, value).'
        )
    return found(*args, **kwargs) if is_method else found


class Members(Container):
    """Several envs, each bound to one row of the arrays. `first` is the index of the first."""

    def __init__(self, factories: Sequence[Factory], first: int = 0) -> None:
        self.first, self.scored = first, ExitStack()
        self.envs: list[EnvBase] = []
        try:
            self._each(self._add, factories)
        except BaseException:
            self.close()
            raise
        self.members = [
            env.simulator if isinstance(env, SimulatorEnv) else TensorSimulator(env)
            for env in self.envs
        ]
        like = self.members[0]
        super().__init__(like.specs, (len(self.envs), *like.batch_size), like.name)
        self.time_limit = longest_limit(env.time_limit for env in self.envs)

    def _add(self, factory: Factory) -> None:
        env = factory()
        check_is_env(env)
        if any(env is other for other in self.envs):
            raise ValueError("The factory returned the same env twice. It must make a new one.")
        self.envs.append(env)
        first, index = self.envs[0], self.first + len(self.envs) - 1
        check_alike((first.specs, first.batch_size), (env.specs, env.batch_size), index)

    def _each(self, function: Callable[..., Any], *columns: Sequence[Any]) -> list[Any]:
        results = []
        try:
            for arguments in zip(*columns, strict=True):
                results.append(function(*arguments))
        except Exception as error:
            self._blame(error, len(results))
            raise
        return results

    def _blame(self, error: Exception, row: int) -> None:
        if self.first or len(self.envs) > 1 or row:  # Otherwise there is no other env yet.
            error.add_note(f"It was raised by env {self.first + row} of the batch.")

    def bind(self, arrays: Arrays) -> None:
        super().bind(arrays)
        for row, member in enumerate(self.members):
            member.bind(Arrays({path: array[row, ...] for path, array in arrays.items()}))

    # These two spell the loop of `_each` out, since they run on every step.

    def reset(self, mask: Mask, options: Any = None) -> None:
        row = 0
        try:
            for row, member in enumerate(self.members):
                if mask is None or any_true(mask[row, ...]):
                    reset_with(member, None if mask is None else mask[row, ...], options)
        except Exception as error:
            self._blame(error, row)
            raise

    def step(self, mask: Mask) -> None:
        row = 0
        try:
            for row, member in enumerate(self.members):
                if mask is None or any_true(mask[row, ...]):
                    member.step(None if mask is None else mask[row, ...])
        except Exception as error:
            self._blame(error, row)
            raise

    def seed(self, seed: int) -> None:
        seeds = spawn_seeds(seed, self.first + len(self.envs))[self.first :]
        self._each(lambda env, own: env.set_seed(own), self.envs, seeds)

    def episode_step(self, row: tuple[int, ...]) -> int | None:
        return self.members[row[0]].episode_step(row[1:])

    def call(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        """As `SerialEnv.call`."""
        return self._each(lambda env: call_env(env, name, args, kwargs), self.envs)

    def attribute(self, name: str) -> Any:
        return lambda *args, **kwargs: self.call(name, args, kwargs)

    def train(self, mode: bool) -> None:
        self._each(lambda env: env.train(mode), self.envs)

    def scoring(self, on: bool) -> None:
        self.scored.close()
        for env in self.envs if on else ():
            self.scored.enter_context(scoring(env))

    def transforms(self) -> Placed:
        return stepper_of(self.envs[0]).transforms()

    def transform_settings(self) -> list[list[str]]:
        return [[describe(each) for each, _ in stepper_of(env).transforms()] for env in self.envs]

    def state_dict(self) -> list[Any]:
        return self._each(saved_state, self.members)

    def check_state(self, state: Any) -> None:
        check_saved_count(state, len(self.envs))
        self._each(lambda member, own: member.check_state(own), self.members, state)

    def load_state_dict(self, state: Any) -> str | None:
        check_saved_count(state, len(self.envs))
        return next(filter(None, self._each(restore_state, self.members, state)), None)

    def close(self) -> None:
        with ExitStack() as stack:  # One that fails must not keep the others open.
            for env in reversed(self.envs):
                stack.callback(env.close)


class TensorSimulator(Simulator):
    """Any env, behind the array protocol."""

    def __init__(self, env: EnvBase) -> None:
        self.env, self.stepper, self.just_reset = env, stepper_of(env), False
        super().__init__(env.specs, env.batch_size, self.stepper.name)

    def bind(self, arrays: Arrays) -> None:
        super().bind(arrays)
        self.actions = {path: torch.from_numpy(arrays[path]) for path in self.specs.flat.actions}

    def reset(self, mask: Mask, options: Any = None) -> None:
        self._write(self.stepper.reset(self._mask(mask), options))
        self.just_reset, self.stepper.status.lost = True, None

    def step(self, mask: Mask) -> None:
        stepper = self.stepper
        # Alone, a native env draws reset noise between any two steps, so it must here as well.
        # A step with a mask repeats the one before, with no reset in between.
        if mask is None and stepper.source.native and not self.just_reset:
            (stepper if stepper.native else stepper.source).reset(~stepper.all_rows())
        self._write(stepper.step(dict(self.actions), self._mask(mask)))
        self.just_reset = False

    def _mask(self, mask: Mask) -> torch.Tensor | None:
        return None if mask is None else torch.tensor(mask, device=self.env.device)

    def _write(self, leaves: Leaves) -> None:
        for path, value in leaves.items():
            self.arrays[path][...] = value.numpy(force=True)

    def seed(self, seed: int) -> None:
        self.env.set_seed(seed)

    def state_dict(self) -> dict[str, Any]:
        return {"env": dict(self.env.state_dict()), "just_reset": self.just_reset}

    def check_state(self, state: Any) -> None:
        if not isinstance(state, dict) or "just_reset" not in state:
            raise ValueError(f"The saved env had other members than this batch of {self.name}.")
        self.env.check_state(state["env"])

    def load_state_dict(self, state: Any) -> str | None:
        self.env.load_state_dict(state["env"])
        self.just_reset = state["just_reset"]
        return self.stepper.status.lost

    def close(self) -> None:
        self.env.close()
