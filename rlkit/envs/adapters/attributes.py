"""What a foreign simulator's attributes hold, as plain data that can be written back.

No class is ever named or built, so this is less than a pickle: objects are only entered, and
what cannot be read is passed over. A `Tape` finds out whether it was enough.
"""

import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import numpy as np

from rlkit.envs.adapters.frozen import (
    MOST_ITEMS,
    STREAMS,
    NotPlain,
    cost_of,
    freeze,
    layout_of,
    read,
    tag_of,
    write,
)

Route = tuple[Any, ...]
Changes = dict[Route, tuple[Any, bool]]
"""For each route the frozen value, and whether it is still in the object that first held it."""

_HANDLES = ("<physics>", "<generators>")
_ALWAYS = (*STREAMS, "ALEInterface", "object")  # A constructor may leave these to chance.
_OWNERS = (list, tuple, dict)
_STANDARD = sys.stdlib_module_names
_DEEPEST = 64


class _Physics:
    """MuJoCo's state, as an attribute."""

    def __init__(self, model: Any, data: Any) -> None:
        self.mujoco, self.model, self.data = sys.modules["mujoco"], model, data
        self.parts = self.mujoco.mjtState.mjSTATE_INTEGRATION

    def __getitem__(self, name: str) -> Any:
        state = np.empty(self.mujoco.mj_stateSize(self.model, self.parts))
        self.mujoco.mj_getState(self.model, self.data, state, self.parts)
        return state

    def __setitem__(self, name: str, state: Any) -> None:
        self.mujoco.mj_setState(self.model, self.data, state, self.parts)


class _Remote:
    """The generators of the members of an `AsyncVectorEnv`, as an attribute."""

    def __init__(self, env: Any) -> None:
        self.env = env

    def __getitem__(self, name: str) -> Any:
        return [each.bit_generator.state for each in self.env.get_attr("np_random")]

    def __setitem__(self, name: str, states: Any) -> None:
        self.env.set_attr("np_random", [write(None, ("Generator", freeze(s))) for s in states])


def _inside(value: Any) -> Iterator[tuple[Any, Any]]:
    """Each place in an object, as a mapping and its key."""
    kind = type(value)
    if isinstance(value, list | tuple | dict):
        if len(value) <= MOST_ITEMS:
            keys = value if isinstance(value, dict) else range(len(value))
            yield from ((value, key) for key in keys if _is_key(key))
        return
    module = kind.__module__ or ""
    # Files, processes and renderers belong to this process, and specs never change.
    foreign = module.partition(".")[0] in _STANDARD and kind is not SimpleNamespace
    if foreign or module.endswith("rendering") or kind.__name__ in ("EnvSpec", "Tape"):
        return
    fields = getattr(value, "__dict__", None)
    if type(fields) is dict:
        yield from ((fields, name) for name in fields)
        if type(fields.get("data")).__name__ == "MjData" and "model" in fields:
            yield _Physics(fields["model"], fields["data"]), "<physics>"
        if kind.__name__ == "AsyncVectorEnv" and not value.closed:
            yield _Remote(value), "<generators>"


def _is_key(key: Any) -> bool:
    return type(key) in (str, int) or (type(key) is tuple and all(map(_is_key, key)))


def _borrowed(found: dict[Route, tuple[Any, Any]]) -> set[Route]:
    """The routes of new objects that were only picked: from a module, a class or a large table.

    Another may have been picked here than when the state was saved, so none may be written into.
    """
    values = [value for value, _ in found.values()]
    kinds = {base for value in values for base in type(value).__mro__}
    kinds = {k for k in kinds if (k.__module__ or "").partition(".")[0] not in _STANDARD}
    scopes = {*kinds, *(sys.modules[k.__module__] for k in kinds if k.__module__ in sys.modules)}
    level: list[Any] = [dict(vars(scope)) for scope in scopes]
    level += [value for value in values if type(value) in _OWNERS and len(value) > MOST_ITEMS]
    listed: set[int] = set()
    for _ in range(3):
        tables = {id(table): table for table in level if type(table) in _OWNERS}.values()
        level = [item for t in tables for item in (t.values() if type(t) is dict else t)]
        listed.update(map(id, level))
    return {r for r, (value, frozen) in found.items() if frozen == ("new",) and id(value) in listed}


class Attributes:
    """All that can be reached from some attributes of `owner`, against what it was at first.

    Settings that never changed are left out, so they stay those of the env that is loaded into.
    An object that was there at first is named for where it then was, wherever it is now, and a
    reference to it is frozen as `("object", name)`. Any other is `("new",)`.
    """

    def __init__(self, owner: object, names: Iterable[str]) -> None:
        self.fields, self.names = vars(owner), tuple(names)
        self.objects: dict[str, Any] = {}
        self.first = self._look(naming=True)[0]
        self.cost = 0
        """Roughly the microseconds that the last call of `changes` took."""

    def _look(self, naming: bool = False) -> tuple[dict[Route, tuple[Any, Any]], dict[Route, Any]]:
        """By route, each value with its frozen state, and each mapping that holds values."""
        found: dict[Route, tuple[Any, Any]] = {}
        holders: dict[Route, Any] = {(): self.fields}
        pending: deque[Any] = deque(((), self.fields, n) for n in self.names if n in self.fields)
        named = {id(value): name for name, value in self.objects.items()}
        seen: dict[int, Route] = {}

        def enter(route: Route, value: Any) -> None:
            for holder, key in _inside(value):
                holders[(*route, key) if key in _HANDLES else route] = holder
                # An object is named for a list that owns it, before any pointer picked from that.
                owns = holder is value or (type(holder) is dict and type(holder[key]) in _OWNERS)
                (pending.appendleft if owns else pending.append)((route, holder, key))

        for name, value in self.objects.items():
            enter((name,), value)
        while pending:
            parent, holder, key = pending.popleft()
            route, value = (*parent, key), holder[key]
            try:
                # Others may hold views of the arrays in a dict, so each is a value of its own.
                is_table = (
                    naming and type(value) is dict and np.ndarray in map(type, value.values())
                )
                if id(value) in named or is_table:
                    raise NotPlain
                frozen = read(value)
                if tag_of(frozen) in STREAMS and seen.setdefault(id(value), route) is not route:
                    frozen = "same", seen[id(value)]
            except NotPlain:
                if naming and id(value) not in named:
                    named[id(value)] = name = f"{parent[0] if parent else ''}[{key!r}]"
                    self.objects[name] = value
                    enter((name,), value)
                frozen = ("object", named[id(value)]) if id(value) in named else ("new",)
                unseen = frozen == ("new",) and seen.setdefault(id(value), route) is route
                if unseen and len(route) < _DEEPEST:
                    enter(route, value)
            found[route] = value, frozen
        return found, holders

    def changes(self) -> Changes:
        """The values that are not as they were at first, and all generators and references."""
        changes, self.cost = {}, 0
        for route, (value, frozen) in self._look()[0].items():
            origin, was = self.first.get(route, (NotPlain, NotPlain))
            self.cost += 1 + cost_of(frozen)
            always = tag_of(frozen) in _ALWAYS or route[-1] in _HANDLES
            if always or frozen != was:
                changes[route] = frozen, value is origin and type(frozen) is tuple
        return changes

    def restore(self, changes: Changes, *, only: bool = False) -> None:
        """Write `changes` and, unless `only`, put every other value back to what it was first."""
        found, holders = self._look()
        at_first = {} if only else {route: (was, True) for route, (_, was) in self.first.items()}
        wanted = sorted((at_first | changes).items(), key=lambda item: tag_of(item[1][0]) == "same")
        names = {frozen[1] for frozen, _ in changes.values() if tag_of(frozen) == "object"}
        alike = names <= self.objects.keys()
        borrowed = _borrowed(found)
        for route, (frozen, kept) in wanted:
            if any(route[:length] in borrowed for length in range(1, len(route))):
                continue
            holder = holders.get(route if route[-1] in _HANDLES else route[:-1])
            now, tag = found.get(route, (None, NotPlain))[1], tag_of(frozen)
            if tag == "new" or (tag == "object" and not alike) or (now == frozen and tag != "same"):
                continue
            if now is NotPlain and type(holder) is not dict:
                continue
            if now == ("new",) and tag != "object":  # Such as a window that is open only here.
                continue
            with suppress(LookupError, TypeError):  # A place that is missing here, or a tuple.
                if tag == "object":
                    value = self.objects[frozen[1]]
                elif tag == "same":
                    value = holders[frozen[1][:-1]][frozen[1][-1]]
                else:
                    value = self._thawed(route, frozen, kept, found)
                holder[route[-1]] = value  # type: ignore[index]

    def _thawed(self, route: Route, frozen: Any, kept: bool, found: dict[Route, Any]) -> Any:
        """Only an object that changed in place there does so here: it may be, or have, a view."""
        target, was = self.first.get(route, (None, None))
        if tag_of(frozen) == "Enum":
            target = target if tag_of(was) == "Enum" else found[route][0]
        elif tag_of(frozen) == "ALEInterface":
            target = found[route][0]
        elif not kept or route[-1] in _HANDLES or layout_of(was) != layout_of(frozen):
            target = None
        return target if target is not None and read(target) == frozen else write(target, frozen)
