"""Messages between a parent and a worker, and how the objects in them are pickled."""

import io
import pickle
import socket
import struct
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

_HEADER = struct.Struct("<Q56p")  # The length of the body, and the subject.
SMALL = 4096
"""Bytes that fit any system's buffer, so that sending them needs nobody to read."""

Classes = dict[int, type]
"""Classes that both ends have, by their id in the parent."""


class Channel:
    """One end of a connection. A message is a short subject and a body, which may be empty."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(None)
        self.socket = connection
        self.timeout: float | None = None  # For bodies, whose transfer needs the other end awake.
        self.know({})

    def know(self, classes: Classes) -> None:
        """Send these classes by reference from now on.

        A notebook's class would otherwise come back from a worker as a copy, or overwrite the
        methods of the original.
        """
        self._classes = classes
        self._keys = {id(kind): key for key, kind in classes.items()}

    def send(self, subject: str, body: bytes = b"") -> None:
        """Send one message."""
        header = _HEADER.pack(len(body), subject.encode())
        if len(body) <= SMALL:
            self.socket.sendall(header + body)
            return
        self.socket.sendall(header)
        with self._limited():
            self.socket.sendall(body)

    def receive(self) -> tuple[str, bytes]:
        """Wait for one message. Raises `EOFError` or `OSError` if the other end has gone."""
        header = self.socket.recv(_HEADER.size)
        if len(header) < _HEADER.size:
            header += self._read(_HEADER.size - len(header))
        size, subject = _HEADER.unpack(header)
        body = b""
        if size:
            with self._limited():
                body = self._read(size)
        return subject.decode(), body

    @contextmanager
    def _limited(self) -> Iterator[None]:
        """Apply the timeout. Left on, it would double the system calls of an empty message."""
        self.socket.settimeout(self.timeout)
        yield
        self.socket.settimeout(None)

    def _read(self, size: int) -> bytes:
        parts = []
        while size:
            parts.append(self.socket.recv(min(size, 2**20)))
            if not parts[-1]:
                raise EOFError
            size -= len(parts[-1])
        return b"".join(parts)

    def dumps(self, value: object) -> bytes:
        """`value` as the body of a message."""
        return dumps(value, self._keys)[0]

    def loads(self, body: bytes) -> Any:
        """The inverse of `dumps` at the other end."""
        return _Unpickler(body, self._classes).load()


def dumps(value: object, keys: dict[int, int] | None = None) -> tuple[bytes, Classes]:
    """Pickle `value`, with all code that a new process could not import, and list its classes."""
    file = io.BytesIO()
    pickler = _Pickler(file, keys or {})
    try:
        pickler.dump(value)
        if keys is None:
            pickler.dump(dict(pickler.classes))
    finally:
        for module in pickler.registered:
            cloudpickle.unregister_pickle_by_value(module)
    return file.getvalue(), pickler.classes


def loads(body: bytes) -> tuple[Any, Classes]:
    """The inverse of `dumps` without `keys`."""
    unpickler = _Unpickler(body, {})
    return unpickler.load(), unpickler.load()


def all_classes() -> Classes:
    """Every class in this process, all of which a forked copy of it has too."""
    found: Classes = {}
    waiting: list[type] = [object]
    while waiting:
        kind = waiting.pop()
        if id(kind) not in found:
            found[id(kind)] = kind
            waiting += type.__subclasses__(kind)
    return found


def importable(name: str) -> bool:
    """Whether a new process with this `sys.path` would find the module that is loaded as `name`."""
    if name == "__main__" or _find(name.partition(".")[0]) is None:
        return False
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if spec is None or not str(spec.origin).endswith(".py"):
        return True
    return getattr(_find(spec.name), "origin", None) == spec.origin


def _find(name: str) -> ModuleSpec | None:
    """As `importlib.util.find_spec`, but it imports nothing and ignores what is imported."""
    path: Sequence[str] | None = None
    if parent := name.rpartition(".")[0]:
        locations = getattr(_find(parent), "submodule_search_locations", None)
        if locations is None or parent not in sys.modules:
            return None
        path = list(locations)
    specs = (f.find_spec(name, path) for f in sys.meta_path if hasattr(f, "find_spec"))
    return next(filter(None, specs), None)


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, keys: dict[int, int]) -> None:
        super().__init__(file)
        self.keys = keys
        self.classes: Classes = {}
        self.registered: list[ModuleType] = []
        self.seen = {"__main__", *cloudpickle.list_registry_pickle_by_value()}

    def persistent_id(self, value: object) -> int | None:
        return self.keys.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type):
            self.classes[id(value)] = value
        if isinstance(value, type | FunctionType | ModuleType):
            name = value.__name__ if isinstance(value, ModuleType) else value.__module__
            module = sys.modules.get(name)
            if name not in self.seen and getattr(module, "__name__", None) == name:
                self.seen.add(name)
                if isinstance(module, ModuleType) and not importable(name):
                    cloudpickle.register_pickle_by_value(module)
                    self.registered.append(module)
        return super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    def __init__(self, body: bytes, classes: Classes) -> None:
        super().__init__(io.BytesIO(body))
        self.classes = classes

    def persistent_load(self, key: int) -> type:
        return self.classes[key]
