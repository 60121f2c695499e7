"""Find the tensors and the Python values that a traced function can reach."""

import argparse
import random
from collections import deque
from collections.abc import Collection, Iterable
from functools import partial
from itertools import zip_longest
from operator import attrgetter, getitem, is_
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rlkit.graphs.introspection import Attributes, Same, is_sealed, is_users, names_in
from rlkit.graphs.layout import Layout, describe, is_weight

_ATOMS = {type(None), bool, int, str, bytes, range, CodeType, torch.Size, torch.dtype, torch.device}
_MODULE_INTERNALS = {name for name, value in vars(nn.Module()).items() if name != "training"}
_NO_PART_IN_FORWARD = {
    name
    for name in _MODULE_INTERNALS
    if any(word in name for word in ("state_dict", "persistent", "kwargs", "always_called"))
}
_GLOBAL_HOOKS = [
    nn.modules.module._global_forward_pre_hooks,
    nn.modules.module._global_forward_hooks,
]
_hooks_of = attrgetter("_backward_hooks")
_LARGEST_ARRAY = 1 << 16  # Bytes. Larger NumPy arrays are known by their identity alone.


class _Keys(tuple[str, ...]):
    """The names of an object's attributes."""


class State:
    """What some objects hold at one moment.

    A place that holds a tensor is a slot, `boxes[i][keys[i]]`. Everything else goes into
    `signature`. A graph traced in one state is right in any other that has the same signature,
    even if it is made of other objects, and their slots correspond one to one.
    """

    def __init__(self, roots: Iterable[object]) -> None:
        self.boxes: list[Any] = []
        self.keys: list[Any] = []
        self.names: list[str] = []
        self.generators: dict[str, Any] = {}
        self.scripted: str | None = None  # a TorchScript module, whose state is out of sight
        self.lazy = False  # whether some layer is yet to be initialised
        self._tokens: list[tuple[str, Any]] = []
        self._seen: dict[object, tuple[int, object]] = {}
        self._copies: list[tuple[Any, Any]] = []
        self._entries: list[tuple[Any, Any, Any]] = []
        self._arrays: list[tuple[np.ndarray, bytes]] = []
        # The guards: containers compared whole or by length, and entries compared by identity.
        self._empty: list[Any] = []
        self._unhooked: list[Tensor] = []
        self._whole: tuple[list[Any], list[Any]] = [], []
        self._sized: tuple[list[Any], list[int]] = [], []
        self._same: tuple[list[Any], list[Any], list[Any]] = [], [], []

        self._pending = deque(
            (getattr(root, "__name__", type(root).__name__), root)
            for root in (*roots, *_GLOBAL_HOOKS)
        )
        while self._pending:
            name, value = self._pending.popleft()
            self._tokens.append((name, self._visit(name, value)))
        self.signature = tuple(self._tokens)
        self.tensors = self.read()
        self._layout: Layout | None = None

    def read(self) -> list[Tensor]:
        """What the slots hold now."""
        return list(map(getitem, self.boxes, self.keys))

    def is_current(self) -> bool:
        """Whether a new walk would find the same containers and signature. May err towards no."""
        self._layout = self._layout or Layout(self.tensors)
        boxes, keys, values = self._same
        try:
            return (
                not any(self._empty)
                and not any(map(_hooks_of, self._unhooked))
                and all(map(is_, map(getitem, boxes, keys), values))
                and self._whole[0] == self._whole[1]
                and list(map(len, self._sized[0])) == self._sized[1]
                and self._layout.fits(self.read())
                and all(array.tobytes() == content for array, content in self._arrays)
            )
        except (LookupError, RuntimeError, ValueError):  # A lost key, or `==` met a new array.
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

    def restore(self) -> None:
        """Put back every Python value and what each slot held, but not the tensors' values."""
        for box, copy in self._copies:
            if list(map(id, box)) != list(map(id, copy)):
                box.clear()
                if not isinstance(box, dict):
                    (box.update if isinstance(box, set) else box.extend)(copy)
            for key, value in copy.items() if isinstance(box, dict) else ():
                if key not in box or box[key] is not value:
                    box[key] = value
        for box, key, value in self._entries:
            if box[key] is not value:
                box[key] = value
        for array, content in self._arrays:
            if array.tobytes() != content:
                array[...] = np.frombuffer(content, array.dtype).reshape(array.shape)

    def _visit(self, name: str, value: Any) -> Any:
        """Queue what `value` holds, and return the token that stands for it in the signature."""
        kind = type(value)
        if kind in _ATOMS:
            return kind, value
        if isinstance(value, float | complex | np.generic):
            return repr(value)
        if isinstance(value, tuple):
            self._pending.extend((f"{name}[{i}]", item) for i, item in enumerate(value))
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
        if isinstance(value, torch.jit.ScriptModule):
            self.scripted = name
            return Same(value)
        if isinstance(value, dict):
            self._container(name + "[", value, list(value))
            return kind, tuple(Same(key) if isinstance(key, Tensor) else key for key in value)
        if isinstance(value, list | deque):
            self._container(name + "[", value, range(len(value)))
            return kind, len(value)
        if isinstance(value, set):
            self._container(name, value, ())
            return frozenset(value)
        if isinstance(value, np.ndarray) and value.nbytes <= _LARGEST_ARRAY and value.dtype != "O":
            self._arrays.append((value, value.tobytes()))
            return value.shape, value.dtype, value.tobytes()
        if isinstance(value, FunctionType):
            self._function(name, value)
            return kind
        if isinstance(value, partial):
            self._pending.append((name, (value.func, value.args, value.keywords)))
            return kind
        if isinstance(value, staticmethod | classmethod | property):
            self._pending.append(
                (name, value.fget if isinstance(value, property) else value.__func__)
            )
            return kind
        if isinstance(value, TensorDict):
            self._some(name + ".", vars(value), ["_tensordict", "_batch_size"])
            return kind
        if isinstance(value, type):
            for base in filter(lambda base: is_users(base.__module__), value.__mro__):
                names = [key for key in vars(base) if key[:2] != "__" or key == "__call__"]
                ignored = getattr(value, "_graph_ignore", ())
                names = [key for key in names if key not in ignored]
                self._some(base.__name__ + ".", Attributes(base), names)
        elif isinstance(
            value, torch.Generator | np.random.Generator | np.random.RandomState | random.Random
        ):
            self.generators[name] = value
        elif (
            isinstance(value, nn.Module | SimpleNamespace | argparse.Namespace)
            or not is_sealed(kind.__module__)
        ) and not isinstance(value, Tensor | ModuleType):
            return self._object(name, value)
        return Same(value)

    def _object(self, name: str, value: object) -> Any:
        kind = type(value)
        self._pending.append((kind.__name__, kind))
        ignored = {key for base in kind.__mro__ for key in vars(base).get("_graph_ignore", ())}
        slots = [key for base in kind.__mro__ for key in vars(base).get("__slots__", ())]
        slots = [key for key in slots if key[:2] != "__" and key not in ignored]
        self._some(name + ".", Attributes(value), slots)
        if not hasattr(value, "__dict__"):
            return kind if slots else Same(value)
        keys = [key for key in vars(value) if key not in ignored]
        self._container(name + ".", vars(value), keys, isinstance(value, nn.Module), ignored)
        return _Keys(keys)

    def _function(self, name: str, function: FunctionType) -> None:
        code = function.__code__
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._some(variable, Attributes(cell), ["cell_contents"])
        if not is_users(function.__globals__.get("__name__")):
            self._tokens.append((name, code))
            self._pending.append((name, function.__defaults__))
            return
        parts = ["__code__", "__defaults__", "__kwdefaults__"]
        self._some(name + ".", Attributes(function), parts)
        used, every = names_in(code)
        known = [key for key in used if key in function.__globals__]
        self._some("", function.__globals__, known)
        for module in map(function.__globals__.get, known):
            if isinstance(module, ModuleType) and is_users(module.__name__):
                attributes = [key for key in every if key in vars(module)]
                self._some(module.__name__ + ".", vars(module), attributes)

    def _container(
        self, label: str, box: Any, keys: Any, module: bool = False, ignored: Collection[str] = ()
    ) -> None:
        """Watch a whole container, or all of it but the `ignored` keys."""
        copy = dict(box) if isinstance(box, dict) else box.copy()
        self._copies.append((box, copy))
        whole = not ignored and not any(isinstance(box[key], Tensor) for key in keys)
        if not box:
            self._empty.append(box)
        else:
            boxes, expected = self._whole if whole else self._sized
            boxes.append(box)
            expected.append(copy if whole else len(box))  # type: ignore[arg-type]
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

    def _some(self, label: str, box: Any, keys: Iterable[str]) -> None:
        """Watch only some entries of a namespace."""
        for key in keys:
            entry = id(box.owner if isinstance(box, Attributes) else box), key
            if entry not in self._seen:
                self._seen[entry] = len(self._seen), box
                self._entries.append((box, key, box[key]))
                self._entry(label, box, key, guard=True)

    def _entry(self, label: str, box: Any, key: Any, guard: bool) -> None:
        value = box[key]
        if label.endswith("["):
            name = f"{label}{'tensor' if isinstance(key, Tensor) else repr(key)}]"
        else:
            name = label if key == "cell_contents" else label + key
        if not isinstance(value, Tensor) or (id(value) in self._seen and is_weight(value)):
            self._pending.append((name, value))
        elif nn.parameter.is_lazy(value) or value.layout != torch.strided:
            self.lazy |= nn.parameter.is_lazy(value)
            self._tokens.append((name, (type(value), Same(value))))
        else:
            self.boxes.append(box)
            self.keys.append(key)
            self.names.append(name)
            self._tokens.append((name, describe(value)))
            guard = is_weight(value)  # A tied weight has one slot, and must stay tied.
            if guard:
                self._seen[id(value)] = len(self._seen), value
                if _hooks_of(value):
                    self._pending.append((f"the hooks of {name}", _hooks_of(value)))
                else:
                    self._unhooked.append(value)
        if guard:
            for column, item in zip(self._same, (box, key, value), strict=True):
                column.append(item)
