"""A batch of envs that are stepped in turn."""

import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch

from rlkit._keys import show
from rlkit._numbers import whole
from rlkit._tensordicts import Leaves
from rlkit.envs.arrays import ArrayEnv, Arrays, Mask, Simulator
from rlkit.envs.base import EnvBase, check_is_env
from rlkit.envs.layout import EnvSpecs
from rlkit.envs.seeds import spawn_seeds
from rlkit.envs.state import check_fits, scoring

if TYPE_CHECKING:
    from rlkit.envs.transforms.base import Transform

Factory = Callable[[], EnvBase]


class SerialEnv(ArrayEnv):
    """`n` envs in this process, with batch size `[n, *member.batch_size]`.

    `factory` makes one env, or is a list of `n` such functions. The envs must have equal specs.

    >>> from rlkit.envs import GymEnv
    >>> env = SerialEnv(4, lambda: GymEnv("CartPole-v1"))
    >>> env.rollout(5).batch_size, env.call("gravity")
    (torch.Size([4, 5]), [9.8, 9.8, 9.8, 9.8])
    """

    _simulator: "Members"

    def __init__(
        self, n: int, factory: Factory | Sequence[Factory], *, device: torch.device | str = "cpu"
    ) -> None:
        super().__init__(Members(list_factories(n, factory)), device)
        self.time_limit = longest_limit(env.time_limit for env in self._simulator.envs)
        warn_about_statistics(self)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of every env, or read an attribute, under transforms and wrappers too."""
        return self._simulator.lookup(name)(*args, **kwargs)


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


def warn_about_statistics(env: ArrayEnv) -> None:
    """Warn if the members of a container each keep running statistics."""
    for transform, _ in env._transforms():
        if transform._has_statistics and transform.training and env.batch_size[0] > 1:
            warnings.warn(
                f"Each env in this {type(env).__name__} has its own {type(transform).__name__}, so "
                "no single normaliser can go with the policy. Put it around the batch instead.",
                stacklevel=3,
            )


def check_alike(
    first: tuple[EnvSpecs, tuple[int, ...]], other: tuple[EnvSpecs, tuple[int, ...]], index: int
) -> None:
    """Refuse env `index` unless its specs and batch size equal those of the first."""

    def describe(specs: EnvSpecs, batch: tuple[int, ...]) -> dict[str, object]:
        leaves = {**specs._actions, **specs._outcome}
        return {
            "the batch size": tuple(batch),
            **{show(path): spec for path, spec in leaves.items()},
            **{f"the shape of {show(path)}": shape for path, shape in specs._groups.items()},
            "the list of rewards": set(specs.reward.leaves()),
            "the action masks": dict(specs.action_masks),
        }

    ours, theirs = describe(*first), describe(*other)
    for name in {**ours, **theirs}:
        if ours.get(name) != theirs.get(name):
            raise ValueError(
                f"The envs of a batch must have equal specs, but {name} is "
                f"{theirs.get(name, 'absent')} in env {index} and {ours.get(name, 'absent')} in "
                "the first."
            )


def check_count(state: Any, n: int) -> None:
    """Refuse anything but the state of a batch of `n` envs."""
    if not isinstance(state, list):
        raise ValueError("The saved env had another backend: it was no SerialEnv or ParallelEnv.")
    if len(state) != n:
        raise ValueError(f"The state is of {len(state)} envs, not of {n}.")


class Members(Simulator):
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
            env._simulator if isinstance(env, ArrayEnv) else TensorSimulator(env)
            for env in self.envs
        ]
        self.name, self.specs = self.members[0].name, self.envs[0].specs
        self.batch_size = (len(self.envs), *self.envs[0].batch_size)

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

    def bind(self, arrays: Arrays) -> None:
        super().bind(arrays)
        for row, member in enumerate(self.members):
            member.bind({path: array[row, ...] for path, array in arrays.items()})

    def reset(self, mask: Mask) -> None:
        self._drive("reset", mask)

    def step(self, mask: Mask) -> None:
        self._drive("step", mask)

    def _drive(self, method: str, mask: Mask) -> None:
        row = 0
        try:
            for row, member in enumerate(self.members):
                if mask is None:
                    getattr(member, method)(None)
                elif 1 in (rows := mask[row, ...]).tobytes():
                    getattr(member, method)(rows)
        except Exception as error:
            self._blame(error, row)
            raise

    def _blame(self, error: Exception, row: int) -> None:
        if self.first or len(self.envs) > 1 or row:  # Otherwise there is no other env yet.
            error.add_note(f"It was raised by env {self.first + row} of the batch.")

    def seed(self, seed: int) -> None:
        seeds = spawn_seeds(seed, self.first + len(self.envs))[self.first :]
        self._each(lambda env, own: env.set_seed(own), self.envs, seeds)

    def offer(self, options: Any) -> None:
        self._each(lambda member: member.offer(options), self.members)

    def age(self, row: tuple[int, ...]) -> int | None:
        return self.members[row[0]].age(row[1:])

    def call(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        """As `SerialEnv.call`."""

        def reach(env: EnvBase) -> Any:
            found = env._lookup(name)
            is_method = callable(found) and not isinstance(found, torch.nn.Module)
            if not is_method and (args or kwargs):
                raise TypeError(
                    f"{name!r} is not a method, so it takes no arguments. To set an attribute of "
                    f'a Gymnasium env, use call("set_wrapper_attr", {name!r}, value).'
                )
            return found(*args, **kwargs) if is_method else found

        return self._each(reach, self.envs)

    def lookup(self, name: str) -> Any:
        return lambda *args, **kwargs: self.call(name, args, kwargs)

    def train(self, mode: bool) -> None:
        self._each(lambda env: env.train(mode), self.envs)

    def scoring(self, on: bool) -> None:
        self.scored.close()
        for env in self.envs if on else ():
            self.scored.enter_context(scoring(env))

    def transforms(self) -> "list[tuple[Transform, EnvSpecs]]":
        return self.envs[0]._transforms()

    def get_state(self) -> list[Any]:
        return self._each(lambda member: member.get_state(), self.members)

    def check_state(self, state: list[Any]) -> None:
        check_count(state, len(self.envs))
        self._each(lambda member, own: member.check_state(own), self.members, state)

    def set_state(self, state: list[Any]) -> str | None:
        check_count(state, len(self.envs))
        lost = self._each(lambda member, own: member.set_state(own), self.members, state)
        return next(filter(None, lost), None)

    def close(self) -> None:
        with ExitStack() as stack:  # One that fails must not keep the others open.
            for env in reversed(self.envs):
                stack.callback(env.close)


class TensorSimulator(Simulator):
    """Any env, behind the array protocol."""

    def __init__(self, env: EnvBase) -> None:
        self.env = env
        self.just_reset = False
        self.name, self.specs = type(env._source()).__name__, env.specs
        self.batch_size = tuple(env.batch_size)

    def bind(self, arrays: Arrays) -> None:
        super().bind(arrays)
        self.actions = {path: torch.from_numpy(arrays[path]) for path in self.specs._actions}

    def reset(self, mask: Mask) -> None:
        self._write(self.env._restart(self._mask(mask)))
        self.just_reset = True

    def step(self, mask: Mask) -> None:
        env = self.env
        # Alone, a native env draws reset noise between any two steps, so it must here as well.
        # A step with a mask repeats the one before, with no reset in between.
        if mask is None and env._is_native() and not self.just_reset:
            env._restart(~env._all_rows())
        self._write(env._advance({**env._now, **self.actions}, self._mask(mask)))
        self.just_reset = False

    def _mask(self, mask: Mask) -> torch.Tensor | None:
        return None if mask is None else torch.tensor(mask, device=self.env.device)

    def _write(self, leaves: Leaves) -> None:
        for path, value in leaves.items():
            self.arrays[path][...] = value.numpy(force=True)

    def offer(self, options: Any) -> None:
        self.env._offer_reset_options(options)

    def seed(self, seed: int) -> None:
        self.env.set_seed(seed)

    def get_state(self) -> dict[str, Any]:
        return {"env": dict(self.env.state_dict()), "just_reset": self.just_reset}

    def check_state(self, state: dict[str, Any]) -> None:
        if not isinstance(state, dict) or "just_reset" not in state:
            raise ValueError(f"The saved env had other members than this batch of {self.name}.")
        check_fits(self.env, state["env"])

    def set_state(self, state: dict[str, Any]) -> str | None:
        self.env.load_state_dict(state["env"])
        self.just_reset = state["just_reset"]
        return self.env._lost

    def close(self) -> None:
        self.env.close()
