"""What a transform is, and a chain of them."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlkit._keys import show
from rlkit._tensordicts import flatten
from rlkit.envs.layout import EnvSpecs
from rlkit.envs.seeds import spawn_seeds
from rlkit.envs.state import Stateful


def is_builtin(code: Callable[..., Any]) -> bool:
    """Whether a hook or class is this package's: it keeps to its specs and changes no tensor."""
    return code.__module__.startswith("rlkit.envs.transforms.")


def call_hook(transform: "Transform", name: str, td: TensorDictBase, *args: Any) -> Any:
    """Call a hook. One that a user wrote gets a copy of `td`, which it may change in place."""
    hook = getattr(transform, name)
    if is_builtin(hook):
        return hook(td, *args)
    td = td.clone()
    result = transform._run_hook(name, hook, td, *args)
    if not isinstance(result, TensorDictBase | None):
        raise TypeError(
            f"{type(transform).__name__}.{name} must return a TensorDict, "
            f"not a {type(result).__name__}."
        )
    return td if result is None else result


class Transform(Stateful):
    """Changes what passes between an env and its policy. Override only the hooks that you need.

    Hooks receive a TensorDict of their own, which they may change, and return it. Per-env state
    is declared with `register_state`, and noise comes from `self.rng`.

    >>> from rlkit.envs import GymEnv, TransformedEnv
    >>> class Bonus(Transform):
    ...     def on_step(self, next_td):
    ...         return next_td.set("reward", next_td["reward"] + 1)
    >>> TransformedEnv(GymEnv("CartPole-v1"), Bonus()).rollout(2)["next", "reward"].tolist()
    [[2.0], [2.0]]
    """

    _has_statistics = False  # Whether it learns from all the envs that it sees.
    _fits_any_env = False  # Whether `transform_specs` leaves it as it was.
    _repeats = 1  # How many steps of the env inside make one step outside.

    def __init__(self) -> None:
        super().__init__(torch.Size(), torch.device("cpu"))
        self._taken: int | None = None  # Its own id while it is in an env, so a copy is free.
        self._inside: EnvSpecs | None = None  # The specs that it last received from an env.

    def transform_specs(self, specs: EnvSpecs) -> EnvSpecs:
        """The specs outside, given those inside. Called once, when the transform joins an env."""
        return specs

    def on_step(self, next_td: TensorDictBase) -> TensorDictBase:
        """Change the observations, rewards and flags of a step. `done` follows the other flags."""
        return next_td

    def on_reset(self, td: TensorDictBase, mask: Tensor) -> TensorDictBase:
        """Change the observations of a reset. Only the rows in `mask[*batch]` are kept."""
        return td

    def on_action(self, td: TensorDictBase) -> TensorDictBase:
        """Change the actions on their way in. The transition keeps the policy's own."""
        return td

    def for_inference(self) -> "Transform | None":
        """A frozen copy to go with a trained policy, or None if a policy has no use for it."""
        return copy.deepcopy(self).eval()

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        """Apply a stateless transform to a copy of stored transitions, such as a replay sample."""
        if self._state_specs or self._repeats != 1:
            raise ValueError(
                f"{type(self).__name__} depends on earlier steps, so it only works in an env."
            )
        if self._is_users("on_action"):
            raise ValueError(
                f"{type(self).__name__}.on_action cannot be undone on stored actions, so it only "
                "works in an env."
            )
        data = data.copy()
        after: Any = data.pop("next", None)
        everywhere = torch.ones(data.batch_size, dtype=torch.bool, device=data.device)
        data = call_hook(self, "on_reset", data, everywhere)
        if after is None:
            return data
        stepped = call_hook(self, "on_step", after)
        if self._is_users("on_step") and not self._overrides("on_reset"):
            old, new = flatten(after), flatten(stepped)
            if changed := [
                p for p in flatten(data) if p in old and not old[p].equal(new.get(p, old[p]))
            ]:
                raise ValueError(
                    f"{type(self).__name__} changes {show(*changed)} in on_step but has no "
                    "on_reset, so the root would stay as it is. Subclass MapTransform instead."
                )
        return data.set("next", stepped)

    def _reset_rows(self, td: TensorDictBase, mask: Tensor) -> Any:
        """`on_reset`, with the state of the other rows kept."""
        return self._masked(mask, call_hook, self, "on_reset", td, mask)

    def _overrides(self, name: str) -> bool:
        return getattr(type(self), name) is not getattr(Transform, name)

    def _is_users(self, hook: str) -> bool:
        return not is_builtin(getattr(self, hook))

    def _describe(self) -> str:
        """The class, its public settings and its buffers."""
        public = {n: v for n, v in vars(self).items() if n[0] != "_" and n not in self._state_specs}
        values = {**public, **dict(self.named_buffers())}
        plain = {
            n: v for n, v in values.items() if isinstance(v, Tensor | int | float | str | list)
        }
        return f"{type(self).__name__}{plain}"

    def _members(self) -> "list[Transform]":
        return [self]

    def _join(self, specs: EnvSpecs, batch_size: torch.Size, device: torch.device) -> EnvSpecs:
        """Size the state for an env, and return the specs outside."""
        name = type(self).__name__
        if self._taken == id(self) and not self._can_share(specs, device):
            raise ValueError(
                f"This {name} already holds the state or the specs of another env. Make a new "
                "one, or use copy.deepcopy."
            )
        self._resize(batch_size, device)
        outside = self.transform_specs(specs)
        if not isinstance(outside, EnvSpecs):
            raise TypeError(f"{name}.transform_specs must return the EnvSpecs.")
        self.to(device)
        self._taken, self._inside = id(self), specs
        return outside

    def _can_share(self, specs: EnvSpecs, device: torch.device) -> bool:
        fits = self._fits_any_env or self._has_statistics or not self._overrides("transform_specs")
        return not self._state_specs and device == self.device and (fits or specs == self._inside)

    def _resize(self, batch_size: torch.Size, device: torch.device) -> None:
        """Give every row of a new batch the state of the first row."""
        for name, spec in self._state_specs.items():
            first = getattr(self, name).reshape(-1, *spec.shape)[0]
            setattr(self, name, first.expand(batch_size + spec.shape).clone())
        self.batch_size = batch_size
        self._move(device)

    def _seed(self, seed: int) -> None:
        self.rng.manual_seed(seed)


class Compose(Transform):
    """Transforms in a row. Observations pass through them in order, and actions in reverse."""

    def __init__(self, *transforms: Transform) -> None:
        super().__init__()
        for transform in transforms:
            if not isinstance(transform, Transform):
                raise TypeError(f"Expected an instance of Transform, but got {transform!r}.")
        members = [member for transform in transforms for member in transform._members()]
        for index, member in enumerate(members):
            self.add_module(str(index), member)
        self._list = members

    def __len__(self) -> int:
        return len(self._list)

    def __iter__(self) -> Iterator[Transform]:
        return iter(self._list)

    def __getitem__(self, index: int) -> Any:
        return self._list[index]

    def transform_specs(self, specs: EnvSpecs) -> EnvSpecs:
        for member in self._list:
            specs = member.transform_specs(specs)
        return specs

    def on_step(self, next_td: TensorDictBase) -> TensorDictBase:
        for member in self._list:
            next_td = call_hook(member, "on_step", next_td)
        return next_td

    def on_reset(self, td: TensorDictBase, mask: Tensor) -> TensorDictBase:
        for member in self._list:
            td = member._reset_rows(td, mask)
        return td

    def on_action(self, td: TensorDictBase) -> TensorDictBase:
        for member in reversed(self._list):
            td = call_hook(member, "on_action", td)
        return td

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        for member in self._list:
            data = member(data)
        return data

    def _members(self) -> list[Transform]:
        return self._list

    def _seed(self, seed: int) -> None:
        super()._seed(seed)
        for member, own in zip(self._list, spawn_seeds(seed, len(self)), strict=True):
            member._seed(own)
