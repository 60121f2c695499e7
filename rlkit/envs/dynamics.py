"""The private stepping protocol, and its implementation on top of `_reset` and `_step`.

Runners, containers and `TransformedEnv` drive an env through `_restart` and `_advance`, which
exchange flat dicts of tensors. The env never changes a tensor that these have returned.
"""

import inspect
from collections.abc import Callable, Mapping
from functools import partial, update_wrapper
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from rlkit._keys import Path
from rlkit._tensordicts import Leaves, align, build, flatten
from rlkit._tracing import is_tracing
from rlkit.envs.contract import (
    at_step,
    conform,
    is_checked,
    out_of_range,
    take_action,
    unusable,
    usable,
    with_slack,
)
from rlkit.envs.flags import settle_flags, starting_flags
from rlkit.envs.layout import DONE, IS_INIT, EnvSpecs
from rlkit.envs.state import Stateful, merge

Outputs = TensorDictBase | Mapping[Any, Any]
_OFFERS = "<offers>"  # Before the key of a mask, it stands for whether that allows any action.


class Dynamics(Stateful):
    """The part of `EnvBase` that turns what a subclass returns into whole, checked steps."""

    _graph_ignore = ("_owner", "_pending_reset_options")

    def __init__(self, specs: EnvSpecs, batch_size: torch.Size, device: torch.device) -> None:
        super().__init__(batch_size, device)
        self.specs = specs
        self._now: Leaves = {}  # The current observations and the members' flags.
        self._lost: str | None = None  # Why the last load could not continue the episodes.
        self._pending_reset_options: Any = None  # For the reset that is under way.
        self._accepted = {path: with_slack(spec) for path, spec in specs._actions.items()}
        self._derived = {*specs._flags, *(group.path("active") for group in specs.done_groups)}
        # Code that is traced or on a GPU cannot raise on a value, so it notes faults here.
        self._sound: Leaves = {
            path: torch.ones((), dtype=torch.bool, device=device)
            for path, spec in {**specs._actions, **specs._outcome}.items()
            if path in specs._actions or is_checked(spec)
        }
        for path in specs._choices:
            self._sound[_OFFERS, *path] = torch.ones((), dtype=torch.bool, device=device)

    def _reset(self, mask: Tensor | None) -> Outputs:
        """Start episodes and return the observations of the whole batch.

        `mask` is `[*batch]`, true for the rows to reset, or None for all. Only those rows of the
        result and of registered state are kept, so an env with no other state can ignore it.
        To receive those of `reset(options=...)`, take a keyword `options=None`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define _reset(self, mask).")

    def _step(self, td: TensorDictBase) -> Outputs:
        """Apply the actions in `td`, and return observations, rewards and any of the flags."""
        raise NotImplementedError(f"{type(self).__name__} must define _step(self, td).")

    def _restart(self, mask: Tensor | None) -> Leaves:
        """Reset the rows in `mask[*batch]`, or all, and return the observations of every row."""
        specs = self.specs
        before = {} if mask is None else {path: value.clone() for path, value in self._now.items()}
        # Only an env that is traced needs a mask for a single row.
        rows = mask if self.batch_size or self._is_native() else None
        reset: Any = self._reset
        if self._pending_reset_options is not None:
            reset = update_wrapper(partial(reset, options=self._pending_reset_options), reset)
        fresh = self._masked(mask, self._run, reset, rows, specs._observed)
        fresh.update(starting_flags(specs, self.batch_size, self.device))
        self._now.update(fresh if mask is None else merge(mask, fresh, before))
        observed = {path: self._now[path].clone() for path in specs._observed}
        self._check_values(observed)
        if specs._choices:
            self._check_legal_choices(observed, ~(self._all_rows() if mask is None else mask))
        return observed

    def _offer_reset_options(self, options: Any) -> None:
        """Have the resets from now on take these options."""
        if options is not None and "options" not in inspect.signature(self._reset).parameters:
            raise TypeError(
                f"{type(self).__name__} takes no options at a reset. For that, it must define "
                "_reset(self, mask, options=None)."
            )
        self._pending_reset_options = options

    def _advance(self, row: Leaves, mask: Tensor | None = None) -> Leaves:
        """Take the actions in `row` and return all that belongs under `"next"`.

        With a `mask`, the other rows have ended and await a reset: their outcome is arbitrary.
        """
        specs = self.specs
        inputs = {path: self._now[path] for path in specs._observed}
        for path, spec in specs._actions.items():
            action, accepted = take_action(row, path, spec, self.batch_size), self._accepted[path]
            if not self._note(path, accepted.in_range(action)):
                raise out_of_range(path, spec, action)
            inputs[path] = spec.project(action.to(self.device))
        outcome = self._run(self._step, self._build(inputs), specs._outcome)
        settle_flags(outcome, self._now, specs, self.batch_size, self.device)
        self._remember(outcome)
        self._check_values(outcome)
        if specs._choices:
            ended = outcome[DONE].squeeze(-1)
            self._check_legal_choices(outcome, ended if mask is None else ended | ~mask)
        return {path: outcome[path].clone() for path in specs._outcome}

    def _play(self, actions: Leaves, stop_at_end: bool) -> Leaves | None:
        """The `[*batch, time]` transitions of `[time, *batch]` valid actions, or None.

        It is for envs that can do better than `_advance` when no policy has to see each step.
        """
        return None

    def _source(self) -> "Dynamics":
        """The env under all transforms.

        `_advance(row)` equals `_from_source(_source()._advance(_to_source(row)))`, which lets a
        collector compile what lies on either side of a simulator.
        """
        return self

    def _around_source(self) -> list[object]:
        """All that `_to_source` and `_from_source` can read or change."""
        return []

    def _to_source(self, row: Leaves) -> Leaves:
        return row

    def _from_source(self, outcome: Leaves) -> Leaves:
        return outcome

    def _is_native(self) -> bool:
        """Whether all state is registered, so that steps and resets can be traced."""
        return bool(self.native)

    def _undeclared(self) -> list[str]:
        """The classes that keep this env out of a graph only for lack of `native = True`."""
        return [type(self).__name__] if self.native is None and self._state_specs else []

    def _started(self) -> bool:
        return bool(self._now)

    def _observe(self) -> Leaves:
        """A copy of the current root."""
        return {path: self._now[path].clone() for path in (*self.specs._observed, IS_INIT)}

    def _remember(self, outcome: Leaves) -> None:
        now = self._now
        for path in self.specs._observed:
            now[path] = outcome[path]
        for group in self.specs.done_groups:
            now.update({path: outcome[path] for path in group.flags})

    def _run(self, method: Callable[[Any], Outputs], argument: Any, specs: Any) -> Leaves:
        name = method.__name__
        outputs = self._run_hook(name, method, argument)
        who = f"{type(self).__name__}.{name}"
        if not isinstance(outputs, Mapping | TensorDictBase):
            raise TypeError(f"{who} must return a mapping or a TensorDict, not {type(outputs)}.")
        return conform(who, flatten(outputs), specs, self._derived, self.batch_size, self.device)

    def _check_values(self, leaves: Leaves) -> None:
        for path, value in leaves.items():
            if path in self._sound and not self._note(
                path, usable(self.specs._outcome[path], value)
            ):
                raise self._unusable(path, value)

    def _check_legal_choices(self, leaves: Leaves, excused: Tensor) -> None:
        """Whoever must act next needs a legal choice. `excused` is `[*batch]`."""
        for path, choices in self.specs._choices.items():
            sound = choices.offers(leaves[path], self.batch_size)
            sound = sound | align(excused, sound)
            for group in self.specs.done_groups:
                if group.key == path[:-1]:
                    sound = sound | ~leaves[group.path("active")].squeeze(-1)
            if not self._note((_OFFERS, *path), sound):
                raise choices.error(self._display_name(), self._whereabouts(~sound))

    def _unusable(self, path: Path, value: Tensor | None = None) -> ValueError:
        spec = self.specs._outcome[path]
        where = "" if value is None else self._whereabouts(~usable(spec, value))
        return unusable(self._display_name(), path, spec, value, where)

    def _whereabouts(self, wrong: Tensor) -> str:
        """Where the first of the `wrong` elements came from, in words."""
        row = tuple(wrong.nonzero()[0, : len(self.batch_size)].tolist())
        env = f" in env {row[0] if len(row) == 1 else row}" if row else ""
        return env + at_step(self._episode_step_of(row))

    def _episode_step_of(self, row: tuple[int, ...]) -> int | None:
        """The steps of the episode in one row, if they are counted."""
        return None

    def _display_name(self) -> str:
        return type(self).__name__

    def _note(self, path: Path, sound: Tensor) -> bool:
        """Whether all of `sound` is true, if that can be known now. If not, it is noted."""
        if sound.is_cpu and not is_tracing():
            return bool(sound.all())
        self._sound[path].logical_and_(sound.all())
        return True

    def _raise_faults(self) -> None:
        """Raise for any fault that was noted since the last call."""
        for path, sound in self._sound.items():
            if not sound.is_meta and not sound:
                for flag in self._sound.values():
                    flag.fill_(True)
                if path[0] == _OFFERS:
                    raise self.specs._choices[path[1:]].error(self._display_name())
                if path in self.specs._actions:
                    raise out_of_range(path, self.specs._actions[path])
                raise self._unusable(path)

    def _build(self, leaves: Leaves) -> TensorDict:
        return build(leaves, self.batch_size, self.specs._groups, self.device)

    def _all_rows(self) -> Tensor:
        return torch.ones(self.batch_size, dtype=torch.bool, device=self.device)

    def _move(self, device: torch.device) -> None:
        super()._move(device)
        for leaves in (self._now, self._sound):
            leaves.update({path: value.to(device) for path, value in leaves.items()})

    def get_extra_state(self) -> dict[str, Any]:
        now = [[list(path), value.clone()] for path, value in self._now.items()]
        return {**super().get_extra_state(), "now": now}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        now = {tuple(path): value.to(self.device, copy=True) for path, value in state["now"]}
        if now:
            observed = self.specs._observed
            # A release may have given `info` other dtypes, and may not have looked for a mask.
            now |= {path: now[path].to(observed[path].dtype) for path in now.keys() & observed}
            who, optional = "the saved env", {*self._derived, *self.specs._choices, IS_INIT}
            conform(who, now, observed, optional, self.batch_size, self.device)
        super().set_extra_state(state)
        self._now.clear()  # In place, since a collector's graphs watch this dict.
        self._now.update(now)
        self._lost = None

    def _lose(self, why: str | None) -> None:
        """Give up the loaded episodes, if there is a reason to."""
        if why and self._now:
            self._now.clear()
            self._lost = why
