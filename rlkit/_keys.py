"""Nested keys: one spelling for them inside the package, and renaming for components."""

from collections.abc import Container, Iterable, Mapping
from difflib import get_close_matches
from typing import ClassVar, Self

Key = str | tuple[str, ...]
"""A key as users write it: `"action"` or `("agents", "action")`."""

KeyPath = tuple[str, ...]
"""A key as the package holds it: always a tuple. The root is `()`."""


def to_path(key: Key) -> KeyPath:
    """Spell a key as a flat tuple.

    >>> to_path("action"), to_path(("next", ("agents", "reward")))
    (('action',), ('next', 'agents', 'reward'))
    """
    if isinstance(key, str):
        return (key,)
    if not isinstance(key, tuple):
        raise TypeError(f"A key is a string or a tuple of strings, but got {key!r}.")
    return tuple(name for part in key for name in to_path(part))


def to_paths(keys: Key | Iterable[Key]) -> list[KeyPath]:
    """Spell a list of keys as paths. A lone string or tuple is one key."""
    return [to_path(keys)] if isinstance(keys, str | tuple) else [to_path(key) for key in keys]


def to_key(key: Key) -> Key:
    """Spell a key as users write it: a string unless it is nested."""
    path = to_path(key)
    return path[0] if len(path) == 1 else path


ASIDE = "rlkit"
"""The group that holds an entry of rlkit's whose usual key an observation has."""


def aside(path: KeyPath) -> KeyPath:
    """Where the entry `path` goes if an observation has its key.

    >>> aside(("agents", "advantage"))
    ('agents', 'rlkit', 'advantage')
    """
    return (*path[:-1], ASIDE, path[-1])


def own_path(paths: Container[KeyPath], path: KeyPath) -> KeyPath:
    """The key of rlkit's entry `path` in transitions that hold `paths`.

    An observation is what both the root and "next" hold, and it keeps its key.
    """
    moved = aside(path)
    taken = path in paths and ("next", *path) in paths
    return moved if taken or moved in paths else path


def show(*keys: Key) -> str:
    """Format keys for an error message."""
    return ", ".join(repr(to_key(key)).replace("'", '"') for key in keys) or "nothing"


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known names nearest to a mistyped one, or an empty string."""
    by_lower = {other.lower(): other for other in known}
    near = [by_lower[other] for other in get_close_matches(name.lower(), by_lower, n=3)]
    return f" Did you mean {' or '.join(near)}?" if near else ""


class Keyed:
    """A component whose inputs and outputs can be renamed.

    A subclass lists its names and their default keys in `default_keys`, and looks keys up
    with `self.key(name)`.
    """

    default_keys: ClassVar[Mapping[str, Key]] = {}
    _renamed: Mapping[str, KeyPath] = {}

    def set_keys(self, **keys: Key) -> Self:
        """Use other keys, as in `set_keys(reward=("agents", "reward"))`."""
        for name in keys:
            self.key(name)
        self._renamed = {**self._renamed, **{name: to_path(key) for name, key in keys.items()}}
        return self

    def key(self, name: str) -> KeyPath:
        """The key that stands for `name` now."""
        if name not in self.default_keys:
            raise ValueError(
                f"{type(self).__name__} has no key named {name!r}."
                f"{suggest(name, self.default_keys)} "
                f"Its default_keys are {', '.join(self.default_keys)}."
            )
        return self._renamed.get(name) or to_path(self.default_keys[name])
