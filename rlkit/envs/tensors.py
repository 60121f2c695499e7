"""Stepping and checking an env that is written in tensors, as `_reset` and `_step`."""

import copy
import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlkit._keys import KeyPath
from rlkit._plain import is_plain, same
from rlkit._tensordicts import Leaves, align, flatten
from rlkit._timing import timed
from rlkit._tracing import is_tracing
from rlkit.envs.contract import (
    check_takes_options,
    conform,
    is_checked,
    out_of_range,
    take_action,
    unusable,
    usable,
    with_slack,
)
from rlkit.envs.layout import DONE, EnvSpecs, settle_flags, starting_flags
from rlkit.envs.state import Stateful, check_shapes, merge, only_rows
from rlkit.envs.stepper import Stepper
from rlkit.specs import Composite, Spec

_LEGAL = "<legal>"  # Before the key of a mask, it stands for whether that allows any action.
_CONSTANT = (torch.dtype, torch.device, torch.Size, Spec, Composite)
_LARGEST = 1 << 20  # Bytes. A larger array is a table, which changes only by assignment.


class _Absent:
    """Stands for the first value of an attribute that an episode made."""


class PlainAttributes:
    """The plain attributes of an env, such as a gravity that a curriculum changes.

    It remembers the first value of each, so that a checkpoint holds those that changed. The others
    stay those of the env that is loaded into. `managed` are the base classes' own.
    """

    _graph_opaque = True

    def __init__(self) -> None:
        self.managed: set[str] = set()
        self.first: dict[str, Any] = {}
        self.running = False  # From the first reset on, a new attribute is a change too.

    def note(self, env: object, name: str, value: Any) -> None:
        """Call it before `name` is set to `value`."""
        if name not in self.first and name not in self.managed:
            value = getattr(type(env), name, _Absent if self.running else value)
            small = is_plain(value) and getattr(value, "nbytes", 0) <= _LARGEST
            self.first[name] = copy.deepcopy(value) if small else value

    def _present(self, env: object) -> dict[str, Any]:
        return {n: v for n, v in vars(env).items() if n in self.first and n not in self.managed}

    def changed(self, env: object) -> dict[str, Any]:
        """The attributes that are not as they were at first."""
        return {n: v for n, v in self._present(env).items() if not same(v, self.first[n])}

    def opaque(self, env: object) -> list[str]:
        """The attributes that a checkpoint cannot hold, and that may have changed unseen."""
        return [
            name
            for name, value in self._present(env).items()
            if not (is_plain(value) or isinstance(value, _CONSTANT) or callable(value))
        ]

    def restore(self, env: Any, saved: dict[str, Any]) -> None:
        """Set what `changed` gave, and undo the changes that were made only here."""
        here = (name for name, value in self.changed(env).items() if is_plain(value))
        undone = {name: self.first[name] for name in here if self.first[name] is not _Absent}
        for name, value in (undone | saved).items():
            if name not in self.managed and not callable(getattr(env, name, None)):
                self.first.setdefault(name, getattr(env, name, _Absent))
                if isinstance(value, torch.Tensor):
                    value = value.to(getattr(getattr(env, name, None), "device", env.device))
                setattr(env, name, copy.deepcopy(value))


class CheckedStepper(Stepper):
    """Checks the values of actions and outcomes in torch."""

    def __init__(
        self, name: str, specs: EnvSpecs, batch_size: torch.Size, device: torch.device
    ) -> None:
        super().__init__(name, specs, batch_size, device)
        self.accepted = {path: with_slack(spec) for path, spec in self.flat.actions.items()}
        checked = [path for path, spec in self.flat.outcome.items() if is_checked(spec)]
        # Code that is traced or on a GPU cannot raise on a value, so it notes faults here.
        self.sound: Leaves = {
            path: torch.ones((), dtype=torch.bool, device=self.device)
            for path in (*self.accepted, *checked, *((_LEGAL, *key) for key in self.flat.masks))
        }

    def _actions(self, row: Leaves) -> Leaves:
        """Copies of the actions in `row`, if they are within their specs."""
        actions = {}
        for path, spec in self.flat.actions.items():
            action = take_action(row, path, spec, self.batch_size)
            actions[path] = nearest = spec.project(action.to(self.device))
            if _surely_finite(action) and nearest.is_cpu and nearest.equal(action):
                continue
            if not self._note(path, self.accepted[path].in_range(action)):
                raise out_of_range(path, spec, action)
        return actions

    def _check_reset(self, observed: Leaves, mask: Tensor | None) -> None:
        self._check_values(observed)
        if self.flat.masks:
            self._check_masks(observed, ~(self.all_rows() if mask is None else mask))

    def _check_step(self, outcome: Leaves, mask: Tensor | None) -> None:
        self._check_values(outcome)
        if self.flat.masks:
            ended = outcome[DONE].squeeze(-1)
            self._check_masks(outcome, ended if mask is None else ended | ~mask)

    def _check_values(self, leaves: Leaves) -> None:
        for path, value in leaves.items():
            spec = self.flat.outcome[path]
            if path not in self.sound or _surely_finite(value):
                continue
            if not self._note(path, passes := usable(spec, value)):
                raise unusable(self.name, path, spec, value, self.locate(~passes))

    def _check_masks(self, leaves: Leaves, excused: Tensor) -> None:
        """Whoever must act next needs a legal choice. `excused` is `[*batch]`."""
        for path, choices in self.flat.masks.items():
            sound = choices.offers(leaves[path], self.batch_size)
            sound = sound | align(excused, sound)
            for group in self.specs.done_groups:
                if group.key == path[:-1]:
                    sound = sound | ~leaves[group.path("active")].squeeze(-1)
            if not self._note((_LEGAL, *path), sound):
                raise choices.error(self.name, self.locate(~sound))

    def _note(self, path: KeyPath, sound: Tensor) -> bool:
        """Whether all of `sound` is true, if that can be known now. If not, it is noted."""
        if sound.is_cpu and not is_tracing():
            return bool(sound.all())
        self.sound[path].logical_and_(sound.all())
        return True

    def _all_sound(self) -> Tensor:
        return torch.stack(list(self.sound.values())).all()

    def raise_faults(self) -> None:
        if self.device.type != "cpu" and (self.device.type == "meta" or self._all_sound()):
            return  # That was one wait, and not one for each flag.
        for path, sound in self.sound.items():
            if not sound:
                for flag in self.sound.values():
                    flag.fill_(True)
                raise self._fault(path)

    def _fault(self, path: KeyPath) -> Exception:
        """The error for what was noted under `path`."""
        if path[0] == _LEGAL:
            return self.flat.masks[path[1:]].error(self.name)
        if path in self.flat.actions:
            return out_of_range(path, self.flat.actions[path])
        return unusable(self.name, path, self.flat.outcome[path], None, "")

    def move(self, device: torch.device) -> None:
        super().move(device)
        self.sound.update({path: value.to(device) for path, value in self.sound.items()})


def _surely_finite(value: Tensor) -> bool:
    """Whether floats on the CPU have a finite sum, which is far quicker to test than each."""
    known = value.is_cpu and value.is_floating_point() and not is_tracing()
    return known and math.isfinite(value.detach().sum())


class TensorStepper(CheckedStepper):
    """Turns what the hooks of `env` return into whole, checked steps."""

    _graph_ignore = ("checked_hooks",)

    def __init__(
        self, env: Stateful, specs: EnvSpecs, settings: PlainAttributes, saves_itself: bool
    ) -> None:
        super().__init__(type(env).__name__, specs, env.batch_size, env.device)
        self.env: Any = env
        self.settings, self.saves_itself = settings, saves_itself
        self.checked_hooks: set[str] = set()  # Those that have once left the state in shape.

    @property
    def native(self) -> bool:
        return bool(self.env.native)

    def undeclared(self) -> list[str]:
        return [self.name] if self.env.native is None and self.env.registered_state else []

    @timed("simulator")
    def reset(self, mask: Tensor | None, options: Any = None) -> Leaves:
        if mask is None:
            self.settings.running, before = True, {}
        else:  # The hook may change a tensor in place that is also a current observation.
            before = {path: value.clone() for path, value in self.current.items()}
        # Only an env that is traced needs a mask for a single row.
        rows = mask if self.batch_size or self.native else None
        fresh = only_rows(self.env, mask, self._call, "_reset", rows, self.flat.observed, options)
        fresh.update(starting_flags(self.specs, self.batch_size, self.device))
        self.current.update(fresh if mask is None else merge(mask, fresh, before))
        observed = {path: self.current[path].clone() for path in self.flat.observed}
        self._check_reset(observed, mask)
        return observed

    @timed("simulator")
    def step(self, row: Leaves, mask: Tensor | None = None) -> Leaves:
        inputs = {path: self.current[path] for path in self.flat.observed} | self._actions(row)
        outcome = self._call("_step", self.build(inputs), self.flat.outcome)
        settle_flags(outcome, self.current, self.specs, self.batch_size, self.device)
        self.remember(outcome)
        self._check_step(outcome, mask)
        return {path: outcome[path].clone() for path in self.flat.outcome}

    def _call(
        self, name: str, argument: Any, specs: Mapping[KeyPath, Spec], options: Any = None
    ) -> Leaves:
        """What a hook returns, held to `specs`."""
        hook, who = getattr(self.env, name), f"{self.name}.{name}"
        if options is not None:
            check_takes_options(self.name, hook)
            hook = partial(hook, options=options)
        outputs = hook(argument)
        if name not in self.checked_hooks and not is_tracing():
            check_shapes(self.env)
            self.checked_hooks.add(name)
        if not isinstance(outputs, Mapping | TensorDictBase):
            raise TypeError(f"{who} must return a mapping or a TensorDict, not {type(outputs)}.")
        optional = self.flat.derived
        return conform(who, flatten(outputs), specs, optional, self.batch_size, self.device)

    def state_dict(self) -> dict[str, Any]:
        changed = self.settings.changed(self.env)
        saved = {name: copy.deepcopy(value) for name, value in changed.items() if is_plain(value)}
        state = {**super().state_dict(), "settings": saved}
        # On account of these attributes, the running episodes cannot be trusted to go on.
        opaque = self.settings.opaque(self.env)
        unsaved = changed.keys() - saved.keys() if self.native else {*changed, *opaque}
        if unsaved and not self.saves_itself:
            state["unsaved"] = sorted(unsaved)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if "settings" in state:
            self.settings.restore(self.env, state["settings"])
            self.settings.running |= self.started
        if "unsaved" in state:
            names = ", ".join(state["unsaved"])
            self.lose_episodes(f"{self.name} keeps {names} outside register_state")
            # It may have a generator of its own, which would repeat the first episodes.
            self.env.set_seed(int(torch.randint(2**31, (), generator=self.random.rng)))
