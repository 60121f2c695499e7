"""What a transform is, and a row of them."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlkit._keys import show
from rlkit._moments import RunningMoments
from rlkit._tensordicts import flatten
from rlkit.envs.layout import EnvSpecs
from rlkit.envs.seeds import spawn_seeds
from rlkit.envs.state import Stateful, check_shapes, declared, only_rows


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

    trusted: bool = False
    """True spares the hooks of this class a copy and a check on every step. It promises that they
    return their TensorDict, change no tensor in place, keep to the specs and keep `done` in step
    with the other flags; that `on_step` makes observations as `on_reset` does, apart from
    registered state; and that `on_action` reads only actions. `check_transform` tests it. A hook
    that a subclass overrides is not trusted until the subclass says so."""

    input_specs: EnvSpecs | None
    """The specs that it last received from an env."""

    def __init__(self) -> None:
        super().__init__(torch.Size(), torch.device("cpu"))
        self.input_specs = None

    @property
    def shareable(self) -> bool:
        """Whether envs with different specs may share it, since it keeps nothing of theirs."""
        return not overrides(self, "transform_specs")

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

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Only a `forward` that is as new as the `on_action` knows what that does to actions.
        if not _declared(self, "forward", "on_action"):
            raise ValueError(
                f"{type(self).__name__}.on_action cannot be undone on stored actions, so it only "
                "works in an env."
            )
        return super().__call__(*args, **kwargs)

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        """Apply a stateless transform to a copy of stored transitions, such as a replay sample."""
        name = type(self).__name__
        if self.registered_state:
            raise needs_env(self)
        data = data.copy()
        after: Any = data.pop("next", None)
        everywhere = torch.ones(data.batch_size, dtype=torch.bool, device=data.device)
        data = call_hook(self, "on_reset", data, everywhere)
        if after is None:
            return data
        stepped = call_hook(self, "on_step", after)
        if not is_trusted(self, "on_step") and not overrides(self, "on_reset"):
            old, new = flatten(after), flatten(stepped)
            kept = (path for path in flatten(data) if path in old and path in new)
            if changed := [path for path in kept if not old[path].equal(new[path])]:
                raise ValueError(
                    f"{name} changes {show(*changed)} in on_step but has no on_reset, so the root "
                    "would stay as it is. Subclass MapTransform instead."
                )
        return data.set("next", stepped)


class Compose(Transform):
    """Transforms in a row. Observations pass through them in order, and actions in reverse."""

    def __init__(self, *transforms: Transform) -> None:
        super().__init__()
        self._members: list[Transform] = []
        for transform in transforms:
            if not isinstance(transform, Transform):
                raise TypeError(f"Expected an instance of Transform, but got {transform!r}.")
            self._members += transform if isinstance(transform, Compose) else [transform]
        for index, member in enumerate(self._members):
            self.add_module(str(index), member)

    def __len__(self) -> int:
        return len(self._members)

    def __iter__(self) -> Iterator[Transform]:
        return iter(self._members)

    def __getitem__(self, index: int) -> Any:
        return self._members[index]

    def transform_specs(self, specs: EnvSpecs) -> EnvSpecs:
        for member in self._members:
            specs = member.transform_specs(specs)
        return specs

    def on_step(self, next_td: TensorDictBase) -> TensorDictBase:
        for member in self._members:
            next_td = call_hook(member, "on_step", next_td)
        return next_td

    def on_reset(self, td: TensorDictBase, mask: Tensor) -> TensorDictBase:
        for member in self._members:
            td = only_rows(member, mask, call_hook, member, "on_reset", td, mask)
        return td

    def on_action(self, td: TensorDictBase) -> TensorDictBase:
        for member in reversed(self._members):
            td = call_hook(member, "on_action", td)
        return td

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        for member in self._members:
            data = member(data)
        return data


def overrides(transform: Transform, hook: str) -> bool:
    """Whether it does anything in this hook."""
    return hook in vars(transform) or getattr(type(transform), hook) is not getattr(Transform, hook)


def is_trusted(transform: Transform, hook: str) -> bool:
    """Whether a hook is covered by `trusted = True`, or is left as `Transform` has it."""
    if hasattr(Transform, hook) and not overrides(transform, hook):
        return True
    return _declared(transform, "trusted", hook)


def _declared(transform: Transform, name: str, hook: str) -> bool:
    return bool(declared(map(vars, (transform, *type(transform).__mro__)), name, {hook}))


def call_hook(transform: Transform, name: str, td: TensorDictBase, *args: Any) -> Any:
    """Call a hook. Unless it is trusted, it gets a copy of `td`, which it may change in place."""
    hook = getattr(transform, name)
    if is_trusted(transform, name):
        return hook(td, *args)
    td = td.clone()
    result = hook(td, *args)
    check_shapes(transform)
    if not isinstance(result, TensorDictBase | None):
        raise TypeError(
            f"{type(transform).__name__}.{name} must return a TensorDict, "
            f"not a {type(result).__name__}."
        )
    return td if result is None else result


def needs_env(transform: Transform) -> ValueError:
    """The error for stored transitions that are given to a transform with a memory."""
    return ValueError(
        f"{type(transform).__name__} depends on earlier steps, so it only works in an env."
    )


def seed_transforms(transforms: Compose, seed: int) -> None:
    """Give each transform a stream of its own."""
    transforms.rng.manual_seed(seed)
    for member, own in zip(transforms, spawn_seeds(seed, len(transforms)), strict=True):
        member.rng.manual_seed(own)


def has_statistics(transform: Transform) -> bool:
    """Whether it keeps running statistics of all the envs that it sees."""
    return any(isinstance(part, RunningMoments) for part in transform.modules())


def is_learning(transform: Transform) -> bool:
    """Whether it keeps running statistics, and they are not frozen."""
    return transform.training and has_statistics(transform)


def describe(transform: Transform) -> str:
    """The class, its public settings and its buffers, by which two transforms are compared."""
    values = {**vars(transform), **dict(transform.named_buffers())}
    plain = {
        name: value
        for name, value in values.items()
        if isinstance(value, Tensor | int | float | str | list)
        and name not in transform.registered_state
        and (name[0] != "_" or name not in vars(transform))
    }
    return f"{type(transform).__name__}{plain}"
