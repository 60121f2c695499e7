"""A policy taken apart into its tensors and everything else, and put together in a worker.

Pickle does the walking, so whatever an object would save is seen. Pickle knows code by its name
alone, so the variables of the user's code are added: closures, globals and class attributes.
The walk of `graphs.state` would not do: it stops at a library's objects, and compares by identity.
"""

import copyreg
import io
import pickle
import random
import weakref
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import cache
from types import CodeType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from rlkit._workers.pickling import Pickler, is_named
from rlkit.graphs.introspection import class_settings, imported_by, is_sealed, is_users, names_in

Inherited = Mapping[int, object]
"""Objects that both processes have, by their id in the parent."""

_GENERATORS = torch.Generator, np.random.Generator, np.random.RandomState, random.Random
_FUNCTION_PARTS = "__code__", "__defaults__", "__kwdefaults__", "__dict__"
_CONTAINERS = dict, list, tuple, set, Tensor, np.ndarray, nn.Module
_CODE = type, FunctionType, ModuleType


class Variable(NamedTuple):
    """A value that belongs to a function, a class or a module. A closure's cells have numbers."""

    owner: Any
    name: str | int
    value: Any

    def assign(self) -> None:
        """Give the owner, which is another process's copy, this value."""
        owner, name, value = self
        if isinstance(name, int):
            owner.__closure__[name].cell_contents = value
        elif isinstance(owner, FunctionType) and name not in _FUNCTION_PARTS:
            owner.__globals__[name] = value
        elif isinstance(owner, type) and name == "__dict__":  # The names that it still has.
            for deleted in set(_class_variables(owner)) - set(value):
                delattr(owner, deleted)
        elif name != "__code__" or owner.__code__ != value:  # A copy lacks the file's name.
            setattr(owner, name, value)


class Snapshot(pickle.Pickler):
    """What a policy holds at one moment.

    Policies of equal `structure` differ in nothing but the content of their `tensors`. It is a
    pickle for comparing, not for loading: unlike cloudpickle's, it is quick enough for every batch.

    Attributes:
        sources: The tensors and NumPy arrays, in the order in which they were met.
        tensors: The same, with each array viewed as a tensor.
        code: By id, the functions, classes, modules and singletons. A fork has them too.
        unpicklable: By id, the objects that only a fork can have, such as locks.
        resources: The variables that hold a library's unpicklable object, such as a log writer.
            Each process has its own.
    """

    def __init__(self, policy: object, follow_variables: bool = True) -> None:
        super().__init__(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
        self.policy = policy
        self.sources: list[Any] = []
        self.tensors: list[Tensor] = []
        self.generators: list[Any] = []
        self.variables: list[Variable] = []
        self.resources: list[Variable] = []
        self.code: dict[int, Any] = {}
        self.unpicklable: dict[int, Any] = {}
        self._pending: list[Variable] = []
        self._names: dict[str, None] = {}  # All that the user's code spells.
        self._unread: dict[ModuleType, set[str]] = {}  # Of the user's modules, what is not pending.
        self.dump(policy)
        while follow_variables and self._pending:
            self._dump_variables()
        self.structure = file.getvalue(), [(t.shape, t.dtype) for t in self.tensors]

    def named_values(self) -> Iterator[tuple[str, Any]]:
        """The attributes of the objects, and the variables, by what an error calls them."""
        for _, each in sorted(self.memo.copy().values()):  # All that was pickled, in order.
            named = {} if isinstance(each, _CODE) else dict(getattr(each, "__dict__", {}))
            if isinstance(each, nn.Module):
                named.update(each.named_parameters(recurse=False))
                named.update(each.named_buffers(recurse=False))
            yield from ((f"{type(each).__name__}.{name}", value) for name, value in named.items())
        for owner, key, value in self.variables:
            yield owner.__code__.co_freevars[key] if isinstance(key, int) else key, value

    def name_of(self, index: int) -> str:
        """What an error calls one of the tensors."""
        source = self.sources[index]
        names = (name for name, value in self.named_values() if value is source)
        return next(names, f"a tensor of shape {tuple(source.shape)}")

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if value is _part:
            return NotImplemented
        if (tensor := _as_tensor(value)) is not None:
            self.sources.append(value)
            self.tensors.append(tensor)
            if tensor.__dict__:
                self._pending.append(Variable(value, "__dict__", vars(value)))
            return _part, (kind.__name__, kind is nn.Parameter and value.requires_grad)
        if isinstance(value, nn.Module):
            _check_module(value)
            if kind.__getstate__ is nn.Module.__getstate__:
                # Most of a module is empty tables of hooks, each of which would cost a call.
                held = {k: v for k, v in vars(value).items() if type(v) is not OrderedDict or v}
                held.pop("_compiled_call_impl", None)
                return _part, (kind,), held
        if reduced := _reduce_wrapper(value):
            return reduced
        if isinstance(value, _CODE):
            self.code[id(value)] = value
            return _part, self._describe_code(value)
        if kind is object:
            self.code[id(value)] = value
            return _part, ()
        if kind is CodeType:
            return _part, (hash(value),)
        if isinstance(value, _GENERATORS) and kind is not random.SystemRandom:
            self.generators.append(value)  # Its state does not matter: workers seed their copies.
            return _part, (kind,)
        return self._describe_object(value)

    def _describe_object(self, value: Any) -> Any:
        kind, reducer = type(value), cloudpickle.Pickler.dispatch_table.get(type(value))
        try:
            reduced = reducer(value) if reducer else value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        except Exception:
            self.unpicklable[id(value)] = value
            if _is_third_party(kind) and hasattr(value, "__dict__"):
                self._pending.append(Variable(value, "__dict__", vars(value)))
            return _part, (id(value),)
        if isinstance(reduced, str):  # A singleton, which is pickled by name.
            self.code[id(value)] = value
            return _part, (reduced, id(value))
        if is_users(getattr(kind.__getstate__, "__module__", "builtins")):
            # What it leaves out of its pickle, such as a cache, can change too.
            return _part, (kind,), getattr(value, "__dict__", reduced[2:3])
        return reduced

    def _describe_code(self, code: Any) -> tuple[Any, ...]:
        if isinstance(code, ModuleType):
            if is_users(code.__name__):
                self._unread[code] = {name for name in vars(code) if name[:2] != "__"}
            return (code.__name__,)
        if isinstance(code, FunctionType):
            if is_users(code.__module__) or not is_named(code):
                self._pending += self._function_variables(code)
            return code.__module__, code.__qualname__
        if not _is_third_party(code):
            return (id(code),)
        names = _class_variables(code)
        self._pending.append(Variable(code, "__dict__", names))
        self._pending += [Variable(code, name, vars(code)[name]) for name in names]
        return id(code), code.__bases__

    def _function_variables(self, function: FunctionType) -> Iterator[Variable]:
        for name in _FUNCTION_PARTS:
            yield Variable(function, name, getattr(function, name))
        for index, cell in enumerate(function.__closure__ or ()):
            with suppress(ValueError):  # It is still empty.
                yield Variable(function, index, cell.cell_contents)
        if is_users(function.__globals__.get("__name__")):
            code, space = function.__code__, function.__globals__
            global_names, all_names = names_in(code)
            self._names |= all_names | {c: None for c in code.co_consts if type(c) is str}
            yield from (Variable(function, n, space[n]) for n in global_names if n in space)
            for module in imported_by(function):
                if id(module) not in self.code:
                    self.code[id(module)] = module
                    self._describe_code(module)

    def _dump_variables(self) -> None:
        """Describe the pending variables, and queue those that they lead to."""
        pending, self._pending = self._pending, []
        described = []
        for variable in pending:
            resource = _is_resource(variable.value)
            if not _holds_sentinel(variable):
                (self.resources if resource else self.variables).append(variable)
            described.append((variable.name, id(variable.value) if resource else variable.value))
        self.dump(described)
        for module, unread in self._unread.items():
            names = [name for name in self._names if name in unread]
            unread.difference_update(names)
            self._pending += [Variable(module, name, vars(module)[name]) for name in names]


def pack(snapshot: Snapshot, inherited: Inherited) -> tuple[bytes, set[int]]:
    """The policy pickled with numbers in place of its tensors, and the numbers that it lacks."""
    packer = _Packer(file := io.BytesIO(), snapshot, inherited)
    packer.dump((snapshot.policy, snapshot.variables))
    return file.getvalue(), packer.left_out


class _Packer(Pickler):
    def __init__(self, file: io.BytesIO, snapshot: Snapshot, inherited: Inherited) -> None:
        super().__init__(file)
        self._indices = {id(source): index for index, source in enumerate(snapshot.sources)}
        self._inherited = inherited
        self.left_out = set(self._indices.values())

    def persistent_id(self, value: Any) -> tuple[str, int, bool] | None:
        if (index := self._indices.get(id(value))) is None:
            return ("inherited", id(value), False) if id(value) in self._inherited else None
        self.left_out.discard(index)
        return type(value).__name__, index, type(value) is nn.Parameter and value.requires_grad

    def reducer_override(self, value: Any) -> Any:
        return _reduce_wrapper(value) or super().reducer_override(value)


class Unpacked(pickle.Unpickler):
    """The inverse of `pack`: a `policy` whose `sources`, by number, are copies of `contents`.

    Keep it while the policy is in use. Its memo holds what the policy refers to only weakly.
    """

    def __init__(
        self, pickled: bytes, contents: Mapping[Any, Tensor], inherited: Inherited, device: Any
    ) -> None:
        super().__init__(io.BytesIO(pickled))
        self._contents, self._inherited, self._device = contents, inherited, device
        self.sources: dict[int, Any] = {}
        self.policy, variables = self.load()
        for variable in variables:
            variable.assign()

    def persistent_load(self, reference: tuple[str, int, bool]) -> Any:
        kind, key, requires_grad = reference
        if kind == "inherited":
            return self._inherited[key]
        if key not in self.sources and kind == "ndarray":
            self.sources[key] = self._contents[key].numpy().copy()
        elif key not in self.sources:
            own = self._contents[key].detach().to(self._device, copy=True)
            self.sources[key] = nn.Parameter(own, requires_grad) if kind == "Parameter" else own
        return self.sources[key]


def _reduce_wrapper(value: Any) -> tuple[Any, ...] | None:
    """How to pickle the wrappers that refuse it, or that a worker has no use for."""
    if isinstance(value, nn.Module):
        if _is_compiled(value):
            return _unwrapped, tuple(value.children())
        if parametrize.is_parametrized(value):  # As by weight norm or spectral norm.
            return copyreg.__newobj__, (type(value),), vars(value)  # type: ignore[attr-defined]
    elif type(value) is FunctionType and vars(value).get("_torchdynamo_wrapper_id") == id(value):
        return _unwrapped, (vars(value)["_torchdynamo_orig_callable"],)
    elif type(value) is weakref.ref and value() is not None:
        return weakref.ref, (value(),)
    return None


def is_equal(one: Tensor, other: Tensor) -> bool:
    """Whether two tensors have the same shape and content, on whichever devices. NaNs are equal."""
    if one.shape != other.shape or one.dtype != other.dtype:
        return False
    one, other = one.detach().cpu(), other.detach().cpu()
    return one.equal(other) or bool(((one == other) | (one.isnan() & other.isnan())).all())


def _part(*_: object) -> None:
    """Stands for an object in a description."""


def _unwrapped(original: object) -> object:
    """What `torch.compile` was given. The collector's `compile` decides how workers run it."""
    return original


def _as_tensor(value: object) -> Tensor | None:
    """A view of a value whose content can go through shared memory."""
    if type(value) is nn.Parameter or type(value) is Tensor:
        odd = value.is_quantized or value.is_nested or value.is_meta
        return value if value.layout is torch.strided and not odd else None
    if type(value) is np.ndarray and value.flags.writeable:
        with suppress(TypeError, ValueError):  # Of objects or strings, or with negative strides.
            return torch.from_numpy(value)
    return None


def _is_compiled(module: nn.Module) -> bool:
    """Whether it is the wrapper of `torch.compile`, whose class takes seconds to import."""
    return type(module).__module__.startswith("torch._dynamo")


def _check_module(module: nn.Module) -> None:
    if _is_compiled(module) and (module._forward_hooks or module._forward_pre_hooks):  # noqa: SLF001
        raise TypeError(
            "The policy has a hook on a wrapper of torch.compile, which workers do not use. "
            "Register it on the module inside."
        )
    if isinstance(module, torch.jit.ScriptModule):
        raise TypeError(
            "The policy holds TorchScript, whose weights cannot be followed into worker "
            "processes. Pass the plain module, with compile=True."
        )
    if isinstance(module, nn.modules.lazy.LazyModuleMixin) and module.has_uninitialized_params():
        raise ValueError(
            "The policy has lazy layers, which each worker would initialise differently. Run it "
            "once first."
        )


@cache
def _is_third_party_module(name: str) -> bool:
    return not is_sealed(name) and name.partition(".")[0] != "rlkit"


def _is_third_party(kind: type) -> bool:
    """Whether a class is neither rlkit's, nor torch's, NumPy's or of the standard library."""
    return _is_third_party_module(str(kind.__module__))


def _class_variables(kind: type) -> list[str]:
    # A network's constructor has done its work, and often reads globals such as the env.
    ignored = ("_abc_impl", "__init__") if issubclass(kind, nn.Module) else ("_abc_impl",)
    names = [] if issubclass(kind, Enum) else [n for n in class_settings(kind) if n not in ignored]
    return [name for name in names if type(vars(kind)[name]) is not MemberDescriptorType]  # Slots.


def _holds_sentinel(variable: Variable) -> bool:
    """Whether it is a bare `object()`, or defaults with one. A copy would fail tests with `is`."""
    _, name, value = variable
    if name == "__kwdefaults__" and value:
        return object in map(type, value.values())
    return object in map(type, value if name == "__defaults__" and value else [value])


def _is_resource(value: object) -> bool:
    if value is None or isinstance(value, (int, float, str, CodeType, *_CODE, *_CONTAINERS)):
        return False
    if is_users(type(value).__module__):
        return False
    inside = Snapshot(value, follow_variables=False)
    return bool(inside.unpicklable) and not inside.tensors
