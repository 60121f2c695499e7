"""Find the tensors and the Python values that a traced function can reach."""

import argparse
import os
import random
import weakref
from collections import OrderedDict, deque
from collections.abc import Collection, Iterable
from functools import partial
from itertools import zip_longest
from operator import getitem
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rlkit.graphs.guards import Guards, hooks_of
from rlkit.graphs.introspection import (
    CACHED_FUNCTION,
    Attributes,
    Same,
    class_settings,
    imported_by,
    is_constant,
    is_sealed,
    is_users,
    names_in,
)
from rlkit.graphs.layout import Layout, describe, is_weight
from rlkit.graphs.tripwires import Place

_ATOMS = {type(None), bool, int, str, bytes, range, CodeType, torch.Size, torch.dtype, torch.device}
_CONTAINERS = {dict, OrderedDict, list, deque, set, tuple}
_GENERATORS = torch.Generator, np.random.Generator, np.random.RandomState, random.Random
_MODULE_INTERNALS = set(vars(nn.Module())) - {"training"}
_NO_PART_IN_FORWARD = {
    name
    for name in _MODULE_INTERNALS
    if any(word in name for word in ("state_dict", "persistent", "kwargs", "always_called"))
}
_GLOBAL_HOOKS = [
    getattr(nn.modules.module, f"_global_{way}_hooks")
    for way in ("forward_pre", "forward", "backward_pre", "backward")
]
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
_LARGEST_ARRAY = 1 << 18  # Bytes. Comparing a larger NumPy array on each call would take too long.


class _Keys(tuple[str, ...]):
    """The names of an object's attributes."""


class State:
    """What some objects hold at one moment.

    A place that holds a tensor is a slot, `boxes[i][keys[i]]`. Everything else goes into
    `signature`. A graph traced in one state is right in any other that has the same signature,
    even if it is made of other objects, and their slots correspond one to one.

    Objects of torch, NumPy and the standard library, and those that cannot be looked into, stay
    `closed` unless their place is among `touched`. One that is touched but cannot be looked into
    is `hidden`.
    """

    def __init__(self, roots: Iterable[object], touched: Collection[str] = ()) -> None:
        self.boxes: list[Any] = []
        self.keys: list[Any] = []
        self.names: list[str] = []
        self.generators: dict[str, Any] = {}
        self.closed: list[Place] = []
        self.hidden: str | None = None  # a clause that names it
        self.lazy = False  # whether some layer is yet to be initialised
        self.guards, self._touched = Guards(), touched
        self._tokens: list[tuple[str, Any]] = []
        self._seen: dict[object, tuple[int, object]] = {}
        self._modules: list[ModuleType] = []
        self._names_in_code: dict[str, None] = {}
        self._strings: dict[str, None] = {}  # Both are sets that keep their order.

        self._pending: deque[tuple[str, Any]] = deque()
        for root in (*roots, *_GLOBAL_HOOKS):  # One by one, so the first gives things their names.
            self._pending.append((getattr(root, "__name__", type(root).__name__), root))
            self._walk()
        self.signature = tuple(self._tokens)
        self.tensors = self.read()
        self._layout: Layout | None = None

    def _walk(self) -> None:
        while self._pending:
            while self._pending:
                name, value = self._pending.popleft()
                self._tokens.append((name, self._visit(name, value)))
            for module in self._modules:
                self._module(module)

    def read(self) -> list[Tensor]:
        """What the slots hold now."""
        return list(map(getitem, self.boxes, self.keys))

    def is_current(self) -> bool:
        """Whether a new walk would find the same containers and signature. May err towards no.

        `guards.hold()` is the part of it that leaves the slots' tensors to a program.
        """
        self._layout = self._layout or Layout(self.tensors)
        try:
            return self.guards.hold() and self._layout.fits(self.read())
        except LookupError:
            return False

    def difference(self, other: "State") -> str | None:
        """The name of a value that is not the same in the two states, if there is one."""
        if self.signature == other.signature:
            return None
        pairs = zip_longest(self.signature, other.signature)
        mine, theirs = next(pair for pair in pairs if pair[0] != pair[1])
        if mine and theirs and mine[0] == theirs[0] and isinstance(theirs[1], _Keys):
            added = [
                key for key in (*theirs[1], *mine[1]) if (key in theirs[1]) != (key in mine[1])
            ]
            return ".".join([mine[0], *map(str, added[:1])])
        return (mine or theirs)[0]

    def _visit(self, name: str, value: Any) -> Any:
        """Queue what `value` holds, and return the token that stands for it in the signature."""
        kind = type(value)
        if kind in _ATOMS:
            if kind is str:
                self._strings[value] = None
            return kind, value
        if isinstance(value, float | complex | np.generic):
            return repr(value)
        if isinstance(value, tuple):
            self._pending.extend((f"{name}[{i}]", item) for i, item in enumerate(value))
            self._subclass(name, value)
            return kind, len(value)
        if isinstance(value, MethodType):
            owner = value.__self__
            self._pending.extend([(type(owner).__name__, owner), (name, value.__func__)])
            return kind
        if id(value) in self._seen:
            return "same as", self._seen[id(value)][0]
        self._seen[id(value)] = len(self._seen), value
        if getattr(kind, "_graph_opaque", False):
            return Same(value)
        if isinstance(value, dict | list | deque | set):
            return self._collection(name, value)
        if isinstance(value, FunctionType):
            self._function(name, value)
            return kind
        if inner := _wrapped(value):
            self._pending.append((name, inner))
            return kind
        if isinstance(value, CACHED_FUNCTION):
            self._pending.append((name + "()", self.guards.cache(value)))
            return kind
        if isinstance(value, TensorDict):
            self._entries(name + ".", vars(value), ["_tensordict", "_batch_size"])
            return kind
        if _is_small_array(value):
            self.guards.array(value)
            return value.shape, value.dtype, value.tobytes()
        if isinstance(value, type):
            self._class(value, constructors=True)
        elif isinstance(value, ModuleType):
            self._modules.append(value)
        elif isinstance(value, _GENERATORS):
            self.generators[name] = value
        elif isinstance(value, torch.jit.ScriptModule):
            self.hidden = f"{name} is TorchScript, which hides its state"
        elif isinstance(value, np.ndarray):
            self.hidden = f"it reads {name}, an array too large to compare, where a tensor belongs"
        elif not (isinstance(value, Tensor) or is_constant(value)):
            if _has_attributes(value):
                return self._object(name, value)
            self.hidden = f"it uses the {kind.__name__} {name}, whose state is hidden"
        return Same(value)

    def _collection(self, name: str, value: Any) -> Any:
        self._subclass(name, value)
        if isinstance(value, set):
            self._container(name, value, ())
            return frozenset(value)
        if isinstance(value, dict):
            self._container(name + "[", value, list(value))
            return type(value), tuple(Same(k) if isinstance(k, Tensor) else k for k in value)
        self._container(name + "[", value, range(len(value)))
        return type(value), len(value)

    def _subclass(self, name: str, container: object) -> None:
        if type(container) not in _CONTAINERS and id(container) in self._seen:
            self._tokens.append((name, self._object(name, container)))
        elif type(container) not in _CONTAINERS:
            self._class(type(container))

    def _object(self, name: str, value: object) -> Any:
        kind = type(value)
        self._class(kind)
        self._tokens.append((name, kind))
        ignored = {key for base in kind.__mro__ for key in vars(base).get("_graph_ignore", ())}
        slots = [key for base in kind.__mro__ for key in vars(base).get("__slots__", ())]
        slots = [key for key in slots if key[:2] != "__" and key not in ignored]
        self._entries(name + ".", Attributes(value), slots)
        if not hasattr(value, "__dict__"):
            return kind
        keys = [key for key in vars(value) if key not in ignored]
        self._container(name + ".", vars(value), keys, isinstance(value, nn.Module), ignored)
        return _Keys(keys)

    def _class(self, kind: type, constructors: bool = False) -> None:
        if (kind, constructors) in self._seen:
            return
        self._seen[kind, constructors] = len(self._seen), kind
        ignored = {*getattr(kind, "_graph_ignore", ()), *([] if constructors else _CONSTRUCTORS)}
        for base in kind.__mro__:
            names = [key for key in class_settings(base) if key not in ignored]
            if is_users(base.__module__) and ("length", base) not in self._seen:
                self._seen["length", base] = len(self._seen), base
                self.guards.length(vars(base))  # A notebook may add an override.
            self._entries(base.__name__ + ".", Attributes(base), names)

    def _function(self, name: str, function: FunctionType) -> None:
        code = function.__code__
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if variable != "__class__":  # It is there for `super()`.
                self._entries(variable, Attributes(cell), ["cell_contents"])
        if not is_users(function.__globals__.get("__name__")):
            self._tokens.append((name, code))
            self._pending.append((name, function.__defaults__))
            if function is os.getenv:
                self._pending.append(("os.environ", os.environ))
            return
        parts = ["__code__", "__defaults__", "__kwdefaults__", "__dict__"]
        self._entries(name + ".", Attributes(function), parts)
        used, every = names_in(code)
        self._names_in_code |= every
        self._entries(
            "", function.__globals__, [key for key in used if key in function.__globals__]
        )
        self._pending.extend((module.__name__, module) for module in imported_by(function))

    def _module(self, module: ModuleType) -> None:
        """Watch those of a module's attributes that the user's code may ask for."""
        strings = self._strings if is_users(module.__name__) else ()  # for `getattr`
        names = [key for key in (*self._names_in_code, *strings) if key in vars(module)]
        self._entries(module.__name__ + ".", vars(module), [k for k in names if k[:2] != "__"])

    def _container(
        self, label: str, box: Any, keys: Any, module: bool = False, ignored: Collection[str] = ()
    ) -> None:
        """Watch a whole container, or all of it but the `ignored` keys."""
        whole = not ignored and not any(isinstance(box[key], Tensor) for key in keys)
        self.guards.container(box, whole=whole)
        for key in keys:
            value = box[key]
            if module and key in _MODULE_INTERNALS:
                if key in ("_parameters", "_buffers", "_modules"):
                    self._container(label, value, list(value))
                    self._tokens.append((label[:-1], _Keys(value)))
                elif key not in _NO_PART_IN_FORWARD:
                    self._pending.append((label + key, value))
            else:
                # `==` settles plain values and modules; anything else must be the same object.
                settled = whole and (type(value) in _ATOMS or isinstance(value, float | nn.Module))
                self._entry(label, box, key, guard=not settled)

    def _entries(self, label: str, box: Any, keys: Iterable[str]) -> None:
        """Watch only some entries of a namespace."""
        for key in keys:
            entry = id(box.owner if isinstance(box, Attributes) else box), key
            if entry not in self._seen:
                self._seen[entry] = len(self._seen), box
                self.guards.remember(box, key)
                self._entry(label, box, key, guard=True)

    def _entry(self, label: str, box: Any, key: Any, guard: bool) -> None:
        value = box[key]
        if label.endswith("["):
            name = f"{label}{'tensor' if isinstance(key, Tensor) else repr(key)}]"
        else:
            name = label if key == "cell_contents" else label + key
        if self._stops_at(name, value):
            self.closed.append(Place(name, box, key))
            self._tokens.append((name, Same(value)))
        elif not isinstance(value, Tensor) or (id(value) in self._seen and is_weight(value)):
            self._pending.append((name, value))
        elif nn.parameter.is_lazy(value) or value.layout != torch.strided:
            self.lazy |= nn.parameter.is_lazy(value)
            self._tokens.append((name, (type(value), Same(value))))
        else:
            self.boxes.append(box)
            self.keys.append(key)
            self.names.append(name)
            self._tokens.append((name, describe(value)))
            if guard := is_weight(value):  # A tied weight has one slot, and must stay tied.
                self._weight(name, value)
        if guard:
            self.guards.same(box, key)

    def _stops_at(self, name: str, value: object) -> bool:
        return _is_closed(value) and name not in self._touched

    def _weight(self, name: str, weight: Tensor) -> None:
        self._seen[id(weight)] = len(self._seen), weight
        self.guards.length(vars(weight))
        if own := [key for key in vars(weight) if key[0] != "_"]:
            self._entries(name + ".", vars(weight), own)
        if hooks_of(weight):
            self._pending.append((f"the hooks of {name}", hooks_of(weight)))
        else:
            self.guards.unhooked(weight)


def _wrapped(value: object) -> tuple[object, ...]:
    """All that an object stands for, if it only passes calls on."""
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, staticmethod | classmethod):
        return (value.__func__,)
    if isinstance(value, property):
        return (value.fget,)
    if isinstance(value, weakref.ref):
        return (value(),)
    if _is_bound(value):
        return value.__name__, value.__self__  # type: ignore[attr-defined]
    return ()


def _is_bound(value: object) -> bool:
    """Whether it is a method, written in C, of some instance."""
    method = isinstance(value, BuiltinMethodType | MethodWrapperType)
    return method and not isinstance(value.__self__, ModuleType | type | None)  # type: ignore[attr-defined]


def _is_small_array(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.nbytes <= _LARGEST_ARRAY and value.dtype != "O"


def _has_attributes(value: object) -> bool:
    """Whether its state is in attributes. That of a file or a cursor is not."""
    bases = type(value).__mro__
    in_c = hasattr(value, "__next__") and not isinstance(type(value).__next__, FunctionType)
    return not in_c and (hasattr(value, "__dict__") or any("__slots__" in vars(b) for b in bases))


_OPEN = (
    *(float, complex, np.generic, tuple, dict, list, deque, set, type, ModuleType, *_GENERATORS),
    *(FunctionType, MethodType, partial, staticmethod, classmethod, property, CACHED_FUNCTION),
    *(Tensor, TensorDict, nn.Module, SimpleNamespace, argparse.Namespace),
)


def _is_closed(value: object) -> bool:
    """Whether a walk stops here, unless the function is known to touch it."""
    kind = type(value)
    if kind in _ATOMS or isinstance(value, _OPEN) or getattr(kind, "_graph_opaque", False):
        return False
    if isinstance(value, np.ndarray):
        return not _is_small_array(value)
    if isinstance(value, weakref.ref) or _is_bound(value):
        return True
    return not is_constant(value) and (is_sealed(kind.__module__) or not _has_attributes(value))
