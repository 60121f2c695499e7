"""An env seen through transforms, and how it is stepped."""

from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlkit._keys import to_path
from rlkit._tensordicts import Leaves, build, flatten
from rlkit.envs.base import EnvBase, attribute_of, stepper_of
from rlkit.envs.contract import conform, take_action
from rlkit.envs.layout import (
    DONE,
    TERMINATED,
    TRUNCATED,
    EnvSpecs,
    end_with_members,
    settle_flags,
    starting_flags,
)
from rlkit.envs.seeds import stream_seed
from rlkit.envs.state import Stateful, merge, only_rows, resize
from rlkit.envs.stepper import Placed, Stepper
from rlkit.envs.transforms.actions import repeats_of
from rlkit.envs.transforms.base import (
    Compose,
    Transform,
    call_hook,
    is_trusted,
    overrides,
    seed_transforms,
)

_IN_USE: WeakSet[Transform] = WeakSet()  # It goes by identity, so a copy of a transform is free.


class TransformedEnv(EnvBase):
    """`env` with transforms, the first of which is nearest to it.

    >>> from rlkit.envs import GymEnv, RewardSum, StepCounter
    >>> env = TransformedEnv(GymEnv("CartPole-v1"), StepCounter(3), RewardSum())
    >>> env.rollout(10)["next", "episode_reward"].flatten().tolist()
    [1.0, 2.0, 3.0]
    """

    base_env: EnvBase
    transform: Compose

    def __init__(self, env: EnvBase, *transforms: Transform) -> None:
        transform = Compose(*transforms)
        free = [member for member in transform if member not in _IN_USE]
        try:
            chain = _chain(env, transform)
        except Exception:
            _IN_USE.difference_update(free)
            raise
        self._setup(chain)
        self.base_env, self.transform = env, transform
        self.backend, self.time_limit = env.backend, env.time_limit

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """`call` of the `SerialEnv` or `ParallelEnv` inside."""
        return attribute_of(self.base_env, "call")(name, *args, **kwargs)

    def set_seed(self, seed: int) -> None:
        super().set_seed(seed)
        self.base_env.set_seed(seed)
        # The number of modules inside tells the streams of nested envs apart.
        seed_transforms(self.transform, stream_seed(seed, 2 + len(list(self.base_env.modules()))))

    def close(self) -> None:
        self.base_env.close()
        super().close()
        _IN_USE.difference_update(self.transform)


def _chain(env: EnvBase, transforms: Compose) -> "Chain":
    """The stepper of the transforms. Most often one chain takes them all.

    A chain ends before a transform that repeats its steps, and after one whose `on_action` reads
    observations, which it must see as it left them.
    """
    inner, earlier = stepper_of(env), None
    links: list[Link] = []
    for index, member in enumerate(transforms):
        repeats = repeats_of(member)
        if links and (repeats > 1 or links[-1].sees_observations):
            inner = earlier = Chain(inner, links, earlier)
            links = []
        if repeats > 1:
            parts = (part for each in (env, *list(transforms)[:index]) for part in each.modules())
            inner = Repeat(inner, repeats, [p for p in parts if isinstance(p, Stateful)])
        specs = links[-1].outside if links else inner.specs
        links.append(Link(member, specs, _join(member, specs, env.batch_size, env.device)))
    return Chain(inner, links, earlier)


def _join(
    transform: Transform, specs: EnvSpecs, batch_size: torch.Size, device: torch.device
) -> EnvSpecs:
    """Size the state of a transform for an env, and return the specs outside it."""
    name = type(transform).__name__
    if transform in _IN_USE:
        fits = device == transform.device and (
            transform.shareable or specs == transform.input_specs
        )
        if transform.registered_state or not fits:
            raise ValueError(
                f"This {name} already holds the state or the specs of another env. Make a new "
                "one, or use copy.deepcopy."
            )
    resize(transform, batch_size, device)
    outside = transform.transform_specs(specs)
    if not isinstance(outside, EnvSpecs):
        raise TypeError(f"{name}.transform_specs must return the EnvSpecs.")
    transform.to(device)
    transform.input_specs = specs
    _IN_USE.add(transform)
    return outside


class Link:
    """A transform at its place in an env, between the specs `inside` and `outside` it."""

    def __init__(self, transform: Transform, inside: EnvSpecs, outside: EnvSpecs) -> None:
        self.transform, self.inside, self.outside = transform, inside, outside
        self.trusts_step = is_trusted(transform, "on_step")
        self.trusts_reset = is_trusted(transform, "on_reset")
        self.sees_observations = not is_trusted(transform, "on_action")


class Wrapper(Stepper):
    """A stepper around the stepper `inner`."""

    def __init__(self, inner: Stepper, specs: EnvSpecs) -> None:
        super().__init__(inner.name, specs, inner.batch_size, inner.device)
        self.inner, self.status = inner, inner.status

    @property
    def native(self) -> bool:
        return self.inner.native

    @property
    def base(self) -> Stepper:
        return self.inner.base

    def undeclared(self) -> list[str]:
        return self.inner.undeclared()

    def transforms(self) -> Placed:
        return self.inner.transforms()

    def raise_faults(self) -> None:
        self.inner.raise_faults()

    def poll_faults(self) -> None:
        self.inner.poll_faults()

    def any_ended(self, done: Tensor) -> bool:
        return self.inner.any_ended(done)

    @property
    def always_resets(self) -> bool:
        return self.inner.always_resets

    def move(self, device: torch.device) -> None:
        super().move(device)
        self.inner.move(device)


class Chain(Wrapper):
    """Transforms in a row. Only the last one's `on_action` may read observations.

    `earlier` is the chain inside it, if that is of the same env and so is saved with it.
    """

    _graph_ignore = ("checked",)

    def __init__(self, inner: Stepper, links: list[Link], earlier: "Chain | None") -> None:
        super().__init__(inner, links[-1].outside if links else inner.specs)
        self.links, self.earlier = links, earlier
        members = [link.transform for link in links]
        self.stepping = [link for link in links if overrides(link.transform, "on_step")]
        self.acting = [member for member in reversed(members) if overrides(member, "on_action")]
        # A native env resets on every step, by mask, which only registered state survives.
        self.not_native = [
            member
            for member in members
            if member.native is False or (not member.native and overrides(member, "on_reset"))
        ]
        self.checked = False  # Trusted hooks are held to the specs on the first step only.

    def reset(self, mask: Tensor | None, options: Any = None) -> Leaves:
        td: TensorDictBase = self.inner.build(self.inner.reset(mask, options))
        rows = self.all_rows() if mask is None else mask
        if mask is not None and mask.numel() == 1 and not self.native and mask.is_cpu and mask:
            mask = None  # There is no other row to keep.
        for link in self.links:
            if link.trusts_reset:
                td = only_rows(link.transform, mask, link.transform.on_reset, td, rows)
            else:
                td = only_rows(link.transform, mask, self._checked_reset, link, td, rows)
        fresh = self._conform("the transforms' on_reset", flatten(td), self.specs, step=False)
        fresh.update(starting_flags(self.specs, self.batch_size, self.device))
        self.current.update(fresh if mask is None else merge(mask, fresh, self.current))
        return {path: self.current[path] for path in self.flat.observed}

    def step(self, row: Leaves, mask: Tensor | None = None) -> Leaves:
        return self._on_step(self.inner.step(self._on_action(row) if self.acting else row, mask))

    @property
    def source(self) -> Stepper:
        return self.inner.source

    def to_source(self, row: Leaves) -> Leaves:
        return self.inner.to_source(self._on_action(row) if self.acting else row)

    def from_source(self, outcome: Leaves) -> Leaves:
        return self._on_step(self.inner.from_source(outcome))

    def before_source(self) -> list[object]:
        seen = [self.current] if self.acting and self.links[-1].sees_observations else []
        return [*seen, *self.acting, *self.inner.before_source()]

    def after_source(self) -> list[object]:
        members = [link.transform for link in self.stepping]
        return [self.current, *members, *self.inner.after_source()]

    def _on_action(self, row: Leaves) -> Leaves:
        seen = self.flat.observed if self.links[-1].sees_observations else ()
        given = {path: self.current[path] for path in seen}
        for path, spec in self.flat.actions.items():
            given[path] = take_action(row, path, spec, self.batch_size)
        td = self.build(given)
        for member in self.acting:
            td = call_hook(member, "on_action", td)
        return flatten(td)

    def _on_step(self, before: Leaves) -> Leaves:
        td: TensorDictBase = self.inner.build(before)
        for link in self.stepping:
            td = link.transform.on_step(td) if link.trusts_step else self._checked_step(link, td)
        outcome = flatten(td)
        if not self.checked:
            self._conform("the transforms' on_step", outcome, self.specs, step=True)
            self.checked = True
        if self.specs.done_groups:
            settle_flags(outcome, self.current, self.specs, self.batch_size, self.device)
            if not all(link.trusts_step for link in self.stepping):
                end_with_members(outcome, self.specs, before, self.inner.specs)
        elif (
            outcome[TERMINATED] is not before[TERMINATED]
            or outcome[TRUNCATED] is not before[TRUNCATED]
        ):
            outcome[DONE] = outcome[TERMINATED] | outcome[TRUNCATED]
        self.remember(outcome)
        return outcome

    def _checked_reset(self, link: Link, td: TensorDictBase, rows: Tensor) -> TensorDictBase:
        result = call_hook(link.transform, "on_reset", self._nested(flatten(td), link.inside), rows)
        who = f"{type(link.transform).__name__}.on_reset"
        leaves = self._conform(who, flatten(result), link.outside, step=False)
        return self._nested(leaves, link.outside)

    def _checked_step(self, link: Link, td: TensorDictBase) -> TensorDictBase:
        """`on_step`, held to its specs, with the flags made to agree again."""
        given, outside = flatten(td), link.outside
        settle_flags(given, {}, link.inside, self.batch_size, self.device)
        result = flatten(call_hook(link.transform, "on_step", self._nested(given, link.inside)))
        result = {path: given[path] for path in outside.flat.flags if path in given} | result
        who = f"{type(link.transform).__name__}.on_step"
        result = self._conform(who, result, outside, step=True)
        # `done` counts only where the hook set it. Elsewhere it follows from the other two flags.
        for path in (DONE, *(group.flags[0] for group in outside.done_groups)):
            if path in given:
                result[path] = result[path] & ~given[path]
        settle_flags(result, {}, outside, self.batch_size, self.device)
        return self._nested(result, outside)

    def _nested(self, leaves: Leaves, specs: EnvSpecs) -> TensorDictBase:
        return build(leaves, self.batch_size, specs.flat.groups, self.device)

    def _conform(self, who: str, leaves: Leaves, specs: EnvSpecs, *, step: bool) -> Leaves:
        wanted = specs.flat.outcome if step else specs.flat.observed
        return conform(who, leaves, wanted, specs.flat.derived, self.batch_size, self.device)

    @property
    def native(self) -> bool:
        return not self.not_native and self.inner.native

    @property
    def always_resets(self) -> bool:
        return not self.not_native and self.inner.always_resets

    def undeclared(self) -> list[str]:
        inner = self.inner.undeclared()
        own = [type(member).__name__ for member in self.not_native if member.native is None]
        return inner + own if inner or self.inner.native else []

    def transforms(self) -> Placed:
        own = [(link.transform, link.inside) for link in self.links]
        return [] if self.hides_transforms else [*self.inner.transforms(), *own]

    def state_dict(self) -> dict[str, Any]:
        hidden = [self.earlier.state_dict()] if self.earlier else []
        return {**super().state_dict(), "hidden": hidden}

    def check_state(self, state: dict[str, Any]) -> None:
        super().check_state(state)
        if len(state["hidden"]) != bool(self.earlier):
            raise ValueError("The saved env had other transforms than this one.")
        if self.earlier:
            self.earlier.check_state(state["hidden"][0])

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.check_state(state)
        super().load_state_dict(state)
        if self.earlier:
            self.earlier.load_state_dict(state["hidden"][0])


class Repeat(Wrapper):
    """Repeats each action and sums the rewards. A row whose episode ends stops there.

    `parts` are the envs and transforms inside.
    """

    def __init__(self, inner: Stepper, repeats: int, parts: list[Stateful]) -> None:
        super().__init__(inner, inner.specs)
        self.repeats, self.parts = repeats, parts

    def reset(self, mask: Tensor | None, options: Any = None) -> Leaves:
        return self.inner.reset(mask, options)

    def step(self, row: Leaves, mask: Tensor | None = None) -> Leaves:
        outcome = self.inner.step(row, mask)
        for _ in range(self.repeats - 1):
            running = ~outcome[DONE].squeeze(-1)
            running = running if mask is None else running & mask
            if not self.native and not running.any():
                break
            later = self._step_rows(row, running)
            for path in self.specs.reward.leaves():
                later[path] = later[path] + outcome[path]
            for group in self.specs.done_groups:  # A member that ends stops there too.
                key, active = to_path(group.key), outcome[group.path("active")].squeeze(-1)
                own = {path: value for path, value in later.items() if path[: len(key)] == key}
                later.update(merge(active, own, outcome))
            outcome = merge(running, later, outcome)
        return outcome

    def _step_rows(self, row: Leaves, running: Tensor) -> Leaves:
        """Tensor code steps every row, so the state of those that have ended is put back."""
        step = partial(self.inner.step, row, running)
        for part in self.parts:
            if part.registered_state:
                step = partial(only_rows, part, running, step)
        return dict(step())
