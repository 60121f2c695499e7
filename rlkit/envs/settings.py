"""The plain attributes of an env that a user wrote, such as a gravity that a curriculum changes."""

import copy
from typing import Any

import torch

from rlkit._plain import is_plain, same
from rlkit.specs import Composite, Spec

_CONSTANT = (torch.dtype, torch.device, torch.Size, Spec, Composite)
_LARGEST = 1 << 20  # Bytes. A larger array is a table, which changes only by assignment.


class _Absent:
    """Stands for the first value of an attribute that an episode made."""


class Settings:
    """Remembers the first value of each attribute, so that a checkpoint holds those that changed.

    The others stay those of the env that is loaded into. `managed` are the base classes' own.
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
