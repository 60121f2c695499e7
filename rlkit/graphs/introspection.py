"""Look into Python objects: whose code they are, what it names, and how to reach attributes."""

import datetime
import dis
import gc
import re
import sys
from enum import Enum
from functools import cache
from itertools import accumulate
from numbers import Number
from pathlib import PurePath
from types import BuiltinFunctionType, CodeType, EllipsisType, FunctionType, ModuleType, UnionType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlkit._torch import OPERATORS

_LIBRARIES = {"torch", "tensordict", "numpy", "numba"}  # Wherever they are installed.
_SEALED = {*_LIBRARIES, *sys.stdlib_module_names}
_MISSING = object()
CACHED_FUNCTION = type(cache(id))
_CONSTANTS = (
    *(Enum, Number, frozenset, slice, EllipsisType, UnionType, PurePath, re.Pattern),
    *(datetime.date, datetime.timedelta, np.dtype, np.ufunc, np.finfo, np.iinfo),
    *OPERATORS,
)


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
    hooked = module._forward_hooks or module._forward_pre_hooks  # noqa: SLF001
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


def imported_by(function: FunctionType) -> list[ModuleType]:
    """The modules that a function imports as it runs, with their packages, if they are loaded."""
    package = function.__globals__.get("__package__") or ""
    names: list[str] = []
    for name in _imports(function.__code__):
        for base in ("", *accumulate(part + "." for part in package.split("."))):  # if relative
            names += accumulate(f"{base}{name}".strip(".").split("."), "{}.{}".format)
    return [sys.modules[name] for name in dict.fromkeys(names) if name in sys.modules]


@cache
def _imports(code: CodeType) -> list[str]:
    own = [op.argval for op in dis.get_instructions(code) if op.opname == "IMPORT_NAME"]
    return own + [name for c in code.co_consts if isinstance(c, CodeType) for name in _imports(c)]


def cached_by(function: object) -> tuple[object, ...]:
    """What a function under `functools.cache` or `lru_cache` holds, its results among them."""
    held = gc.get_referents(function)
    held = [each for part in held for each in (part.values() if type(part) is dict else [part])]
    return tuple(each for each in held if type(each).__name__ not in ("type", "_lru_list_elem"))


def class_settings(kind: type) -> list[str]:
    """The attributes of one class that its user may change: of a library's, only the usual ones."""
    if is_users(kind.__module__):
        special = FunctionType | staticmethod
        return [k for k, v in vars(kind).items() if k[:2] != "__" or isinstance(v, special)]
    plain = () if is_sealed(kind.__module__) else (int, float, str, tuple, Tensor)
    public = ((key, value) for key, value in vars(kind).items() if key[0] != "_")
    return [key for key, value in public if key == "forward" or isinstance(value, plain)]


def is_constant(value: object) -> bool:
    """Whether nothing about an object can change that a function could compute with."""
    kind = type(value)
    if kind.__module__.partition(".")[0] in ("_thread", "logging", "typing"):
        return kind.__name__ != "_local"
    if kind is BuiltinFunctionType and value.__module__ == "time":
        return False
    in_c = not hasattr(value, "__dict__") and not hasattr(kind, "__slots__")
    stateless = callable(value) or hasattr(kind, "__get__") or kind.__module__ == "torch"
    return isinstance(value, _CONSTANTS) or kind is object or (in_c and stateless)


def is_sealed(module: str) -> bool:
    """Whether a module is torch's, NumPy's or of the standard library."""
    return module.partition(".")[0] in _SEALED and not is_users(module)
