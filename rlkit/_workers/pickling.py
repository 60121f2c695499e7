"""cloudpickle, with two additions.

A module that a new process could not import, such as a test module, is sent by value. And a class
that comes back from a worker is the original, with its own methods.
"""

import io
import sys
import weakref
from collections.abc import Callable
from functools import reduce
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

_ALWAYS_IMPORTABLE = {"builtins", "cloudpickle", "copyreg", "numpy", "rlkit", "tensordict", "torch"}
_defined: weakref.WeakSet[type] = weakref.WeakSet()
"""The classes that have been sent or received by value, and so are complete in this process."""


def dumps(value: object, forked: bool = False) -> bytes:
    """Pickle `value` for another process. If `forked`, that is the one this one is a copy of."""
    file = io.BytesIO()
    Pickler(file, forked).dump(value)
    return file.getvalue()


class Pickler(cloudpickle.Pickler):
    """The pickler behind `dumps`. `pickle.loads` reads what it writes."""

    def __init__(self, file: io.BytesIO, forked: bool = False) -> None:
        super().__init__(file)
        self._forked = forked

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, type | FunctionType | ModuleType):
            return NotImplemented
        module = value if isinstance(value, ModuleType) else sys.modules.get(value.__module__)
        # cloudpickle's registry is the whole program's, so the module leaves it again at once.
        if lent := module is not None and _needs_registering(module):
            cloudpickle.register_pickle_by_value(module)
        try:
            if isinstance(value, ModuleType):
                return self.dispatch_table[ModuleType](value)
            reduced = super().reducer_override(value)
        finally:
            if lent:
                cloudpickle.unregister_pickle_by_value(module)
        if not isinstance(value, type) or reduced is NotImplemented or len(reduced) == 2:
            return reduced
        _defined.add(value)
        address = value.__bases__[0], id(value), value.__qualname__
        if self._forked and is_named(value):
            return _class_at, address  # It needs no methods, which may not be picklable.
        make, arguments, state, _, _, fill = reduced
        return _make_class, (address, make, arguments), (fill, state), None, None, _fill_class


def is_named(code: type | FunctionType) -> bool:
    """Whether a class or a function is found in its module under its name."""
    found: Any = sys.modules.get(code.__module__)
    parts = code.__qualname__.split(".")
    return reduce(lambda owner, name: getattr(owner, name, None), parts, found) is code


def importable(name: str) -> bool:
    """Whether a new process with this `sys.path` would find the module that is loaded as `name`."""
    package = name.partition(".")[0]
    if package in _ALWAYS_IMPORTABLE:
        return True
    # `importlib.util.find_spec` would answer from `sys.modules`.
    specs = (f.find_spec(package, None) for f in sys.meta_path if hasattr(f, "find_spec"))
    if name == "__main__" or (spec := next(filter(None, specs), None)) is None:
        return False
    file = str(getattr(getattr(sys.modules.get(name), "__spec__", None), "origin", None))
    places = (str(spec.origin), *(spec.submodule_search_locations or ()))
    return not file.endswith(".py") or file.startswith(places)


def _needs_registering(module: ModuleType) -> bool:
    name = getattr(module, "__name__", "")
    if name == "__main__" or sys.modules.get(name) is not module:
        return False
    return not importable(name) and name not in cloudpickle.list_registry_pickle_by_value()


def _class_at(base: type, address: int, name: str) -> type | None:
    """A class that is older than a fork has the same address on both sides of it."""
    kinds: list[type] = type.__subclasses__(base)
    return next((k for k in kinds if (id(k), k.__qualname__) == (address, name)), None)


def _make_class(address: tuple[type, int, str], make: Callable[..., type], arguments: Any) -> type:
    if (original := _class_at(*address)) is None:
        return make(*arguments)  # cloudpickle recognises a class that it has sent or received.
    _defined.add(original)
    return original


def _fill_class(kind: type, content: tuple[Callable[[type, Any], object], Any]) -> None:
    """Give a new class its attributes. cloudpickle would also overwrite those of an original."""
    if kind not in _defined:
        fill, state = content
        fill(kind, state)
        _defined.add(kind)
