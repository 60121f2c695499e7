"""An env seen through transforms."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlkit._tensordicts import Leaves, build, flatten
from rlkit.envs.base import EnvBase, check_is_env
from rlkit.envs.contract import conform, take_action
from rlkit.envs.dynamics import Dynamics
from rlkit.envs.flags import settle_flags, starting_flags
from rlkit.envs.layout import DONE, TERMINATED, TRUNCATED, EnvSpecs
from rlkit.envs.seeds import stream_seed
from rlkit.envs.state import merge
from rlkit.envs.transforms.base import Compose, Transform, call_hook, is_builtin
from rlkit.envs.transforms.repeated import Repeated


class TransformedEnv(EnvBase):
    """`env` with transforms, the first of which is nearest to it.

    >>> from rlkit.envs import GymEnv, RewardSum, StepCounter
    >>> env = TransformedEnv(GymEnv("CartPole-v1"), StepCounter(3), RewardSum())
    >>> env.rollout(10)["next", "episode_reward"].flatten().tolist()
    [1.0, 2.0, 3.0]
    """

    base_env: EnvBase
    transform: Compose
    _inner: EnvBase

    def __init__(self, env: EnvBase, *transforms: Transform) -> None:
        check_is_env(env)
        transform = Compose(*transforms)
        taken = [member._taken for member in transform]
        try:
            inner, members = _split(env, list(transform))
            specs = [inner.specs]
            for member in members:
                specs.append(member._join(specs[-1], env.batch_size, env.device))
        except Exception:
            for member, was in zip(transform, taken, strict=True):
                member._taken = was
            raise
        self._setup(specs[-1], env.batch_size, env.device)
        self.base_env, self.transform, self.backend = env, transform, env.backend
        vars(self)["_inner"] = inner  # Its parts are registered above, so it is no submodule.
        self._links = list(zip(members, specs, specs[1:], strict=False))
        self._actors = [member for member in reversed(members) if member._overrides("on_action")]
        self._doubtful = [
            member
            for member in members
            if member.native is False or (not member.native and member._is_users("on_reset"))
        ]
        self.time_limit = env.time_limit
        self._all_builtin = all(is_builtin(type(member)) for member in members)
        self.register_load_state_dict_post_hook(_follow_base_env)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """`call` of the `SerialEnv` or `ParallelEnv` inside."""
        return self.base_env._lookup("call")(name, *args, **kwargs)

    def _restart(self, mask: Tensor | None) -> Leaves:
        td = self._inner._build(self._inner._restart(mask))
        rows = self._all_rows() if mask is None else mask
        if mask is not None and mask.numel() == 1 and not self._is_native() and mask:
            mask = None  # There is no other row to keep.
        for member, inside, outside in self._links:
            if is_builtin(member.on_reset):
                td = member.on_reset(td, rows) if mask is None else member._reset_rows(td, rows)
                continue
            result = member._reset_rows(self._grouped(flatten(td), inside), rows)
            who = f"{type(member).__name__}.on_reset"
            td = self._grouped(self._conform(who, flatten(result), outside), outside)
        fresh = self._conform("the transforms' on_reset", flatten(td), self.specs)
        fresh.update(starting_flags(self.specs, self.batch_size, self.device))
        self._now.update(fresh if mask is None else merge(mask, fresh, self._now))
        return {path: self._now[path] for path in self.specs._observed}

    def _advance(self, row: Leaves, mask: Tensor | None = None) -> Leaves:
        return self._from_source(self._source()._advance(self._to_source(row), mask))

    def _source(self) -> Dynamics:
        return self._inner._source()

    def _around_source(self) -> list[object]:
        own = [self._now, *(member for member, *_ in self._links)]
        return [*own, *self._inner._around_source()]

    def _to_source(self, row: Leaves) -> Leaves:
        if self._actors:
            given = {path: self._now[path] for path in self.specs._observed}
            for path, spec in self.specs._actions.items():
                given[path] = take_action(row, path, spec, self.batch_size)
            td = self._build(given)
            for member in self._actors:
                td = call_hook(member, "on_action", td)
            row = flatten(td)
        return self._inner._to_source(row)

    def _from_source(self, outcome: Leaves) -> Leaves:
        specs = self.specs
        before = self._inner._from_source(outcome)
        td = self._inner._build(before)
        for link in self._links:
            on_step = link[0].on_step
            trusted = self._all_builtin or is_builtin(on_step)
            td = on_step(td) if trusted else self._checked_step(td, *link)
        outcome = flatten(td)
        if not self._all_builtin:
            outcome = self._conform("the transforms' on_step", outcome, specs, step=True)
        if specs.done_groups:
            settle_flags(outcome, self._now, specs, self.batch_size, self.device)
            if not self._all_builtin:
                self._end_with_members(outcome, before)
        elif (
            outcome[TERMINATED] is not before[TERMINATED]
            or outcome[TRUNCATED] is not before[TRUNCATED]
        ):
            outcome[DONE] = outcome[TERMINATED] | outcome[TRUNCATED]
        self._remember(outcome)
        return outcome

    def _checked_step(
        self, td: TensorDictBase, member: Transform, inside: EnvSpecs, outside: EnvSpecs
    ) -> TensorDictBase:
        """A user's `on_step`, held to its specs, with the flags made to agree again."""
        given = flatten(td)
        settle_flags(given, {}, inside, self.batch_size, self.device)
        result = flatten(call_hook(member, "on_step", self._grouped(given, inside)))
        result = {path: given[path] for path in outside._flags if path in given} | result
        result = self._conform(f"{type(member).__name__}.on_step", result, outside, step=True)
        # `done` counts only where the hook set it. Elsewhere it follows from the other two flags.
        for path in (DONE, *(group.flags[0] for group in outside.done_groups)):
            if path in given:
                result[path] = result[path] & ~given[path]
        settle_flags(result, {}, outside, self.batch_size, self.device)
        return self._grouped(result, outside)

    def _end_with_members(self, outcome: Leaves, before: Leaves) -> None:
        """End the episodes in which it was a transform that left no member running."""

        def everyone(leaves: Leaves, specs: EnvSpecs, flag: str) -> Tensor:
            flags = [leaves[g.path(flag)].flatten(len(self.batch_size)) for g in specs.done_groups]
            return torch.cat(flags or [leaves[flag,]], -1).all(-1, keepdim=True)

        ended = everyone(outcome, self.specs, "done") & ~everyone(before, self._inner.specs, "done")
        ended, terminated = ended & ~outcome[DONE], everyone(outcome, self.specs, "terminated")
        outcome[TERMINATED] = outcome[TERMINATED] | (ended & terminated)
        outcome[TRUNCATED] = outcome[TRUNCATED] | (ended & ~terminated)
        outcome[DONE] = outcome[DONE] | ended

    def _grouped(self, leaves: Leaves, specs: EnvSpecs) -> TensorDictBase:
        return build(leaves, self.batch_size, specs._groups, self.device)

    def _conform(self, who: str, leaves: Leaves, specs: EnvSpecs, step: bool = False) -> Leaves:
        wanted = specs._outcome if step else specs._observed
        derived = [*specs._flags, *(group.path("active") for group in specs.done_groups)]
        return conform(who, leaves, wanted, derived, self.batch_size, self.device)

    def _is_native(self) -> bool:
        # A native env resets on every step, by mask, which only registered state survives.
        return not self._doubtful and self._inner._is_native()

    def _undeclared(self) -> list[str]:
        inner = self._inner._undeclared()
        own = [type(member).__name__ for member in self._doubtful if member.native is None]
        return inner + own if inner or self._inner._is_native() else []

    def _offer_reset_options(self, options: Any) -> None:
        self.base_env._offer_reset_options(options)

    def _raise_faults(self) -> None:
        self.base_env._raise_faults()

    def _claim(self, owner: int | None = None, *, started: bool = True) -> None:
        self.base_env._claim(owner, started=False)
        super()._claim(owner, started=started)

    def _owned_by(self, owner: int) -> bool:
        return super()._owned_by(owner) and self.base_env._owned_by(owner)

    def _transforms(self) -> list[tuple[Transform, EnvSpecs]]:
        own = [(member, specs) for member, specs, _ in self._links]
        return [] if self._hides_transforms else [*self._inner._transforms(), *own]

    def _lookup(self, name: str) -> Any:
        return getattr(self, name) if hasattr(self, name) else self.base_env._lookup(name)

    def _move(self, device: Any) -> None:
        super()._move(device)
        if self._inner is not self.base_env:
            self._inner._move(device)

    def set_seed(self, seed: int) -> None:
        super().set_seed(seed)
        self.base_env.set_seed(seed)
        self.transform._seed(stream_seed(seed, 2 + len(list(self.base_env.modules()))))

    def close(self) -> None:
        super().close()
        self.base_env.close()
        for transform in self.transform:
            transform._taken = None

    def get_extra_state(self) -> dict[str, Any]:
        return {
            **super().get_extra_state(),
            "hidden": [e.get_extra_state() for e in self._hidden()],
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        super().set_extra_state(state)
        for env, own in zip(self._hidden(), state["hidden"], strict=True):
            env.set_extra_state(own)

    def _hidden(self) -> list[EnvBase]:
        """The env that `_split` made for the earlier transforms, if it made one."""
        inner = self._inner.env if isinstance(self._inner, Repeated) else self._inner
        return [] if inner is self.base_env else [inner]


def _follow_base_env(env: TransformedEnv, _: object) -> None:
    """After a load, episodes go on only if the env inside could restore them."""
    if not env.base_env._started():
        env._now.clear()
        env._lost = env.base_env._lost


def _split(env: EnvBase, members: list[Transform]) -> tuple[EnvBase, list[Transform]]:
    """The env to step, and the transforms that are left to apply to it.

    Transforms go inside that env if a later one repeats their steps, or if the `on_action` of the
    last of them would otherwise see observations that later ones have changed.
    """
    for index in reversed(range(len(members))):
        if index + 1 < len(members) and members[index]._is_users("on_action"):
            return TransformedEnv(env, *members[: index + 1]), members[index + 1 :]
        if members[index]._repeats > 1:
            inside = TransformedEnv(env, *members[:index]) if index else env
            return Repeated(inside, members[index]._repeats), members[index:]
    return env, members
