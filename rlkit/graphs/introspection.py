"""Look into Python objects: whose code they are, what it names, and how to reach attributes."""

import dis
import sys
from functools import cache
from types import CodeType
from typing import Any

import torch

_LIBRARIES = {"torch", "tensordict", "numpy", "numba"}  # Wherever they are installed.
_SEALED = {*_LIBRARIES, *sys.stdlib_module_names}
_MISSING = object()


class Same:
    """Stands for an object in a signature by its identity, and keeps that from being reused."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other.value is self.value


class Attributes:
    """Item access to attributes that are in no writable `__dict__`: of cells, classes and so on."""

    def __init__(self, owner: object) -> None:
        self.owner = owner

    def __getitem__(self, name: str) -> Any:
        try:
            if isinstance(self.owner, type):
                return vars(self.owner)[name]
            return getattr(self.owner, name)
        except (AttributeError, KeyError, ValueError):
            return _MISSING

    def __setitem__(self, name: str, value: Any) -> None:
        assign: Any = setattr if isinstance(self.owner, type) else object.__setattr__
        if value is _MISSING:
            delattr(self.owner, name)
        else:
            assign(self.owner, name, value)


@cache
def is_users(module: str | None) -> bool:
    """Whether a module is one that its user may edit, as opposed to an installed library."""
    file = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    root = (module or "").partition(".")[0]
    if root in ("rlkit", *_LIBRARIES) or "site-packages" in file or "dist-packages" in file:
        return False
    # A user's `test` or `code` package only shares its name with one of the standard library.
    return root not in _SEALED or not (file or sys.base_prefix).startswith(sys.base_prefix)


def is_stock(module: torch.nn.Module) -> bool:
    """Whether a module runs only a library's code: no class, hook or function of its user's."""
    hooked = module._forward_hooks or module._forward_pre_hooks
    functions = (value for value in vars(module).values() if callable(value))
    owners = (getattr(code, "__module__", None) for code in (type(module), *functions))
    return not hooked and not any(map(is_users, owners))


@cache
def names_in(code: CodeType) -> tuple[dict[str, None], dict[str, None]]:
    """The globals that `code` names, and all its names, attributes included."""
    used = {op.argval: None for op in dis.get_instructions(code) if op.opname.endswith("_GLOBAL")}
    every = dict.fromkeys(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            used |= names_in(constant)[0]
            every |= names_in(constant)[1]
    return used, every


def is_sealed(module: str) -> bool:
    """Whether the insides of a module's objects are none of a graph's business."""
    return module.partition(".")[0] in _SEALED and not is_users(module)
