"""Holding a setting to its type, whether it comes from Python, a file or a flag."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import fields
from enum import Enum
from functools import cache
from numbers import Real
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Protocol, Union, get_args, get_origin, get_type_hints

import numpy as np
import torch

from rlkit._keys import suggest

_NOUNS: dict[Any, str] = {
    NoneType: "None", bool: "true or false", int: "a whole number", float: "a number", str: "text",
    Path: "a path", dict: """a JSON object, as in '{"size": 3}'""",
}  # fmt: skip


class _MisfitError(Exception):
    pass


def hints(kind: type) -> dict[str, Any]:
    """The type of each field of a dataclass."""
    return _hints(kind)  # To a type checker, a cached function takes no class.


@cache
def _hints(kind: type) -> dict[str, Any]:
    resolved: dict[str, Any] = {}
    with suppress(NameError):  # A quoted type may name what exists only inside a function.
        resolved = get_type_hints(kind)
    return {each.name: resolved.get(each.name, each.type) for each in fields(kind)}


def check_names(kind: type, names: Any, owner: str) -> None:
    """Refuse a name that is no field of the dataclass."""
    known = hints(kind)
    for name in names:
        if name not in known:
            initials = "".join(word[:1] for word in name.split("_"))  # As lr for learning_rate.
            near = suggest(initials if initials in known else name, known)
            raise ValueError(f"{owner} has no setting {name!r}.{near}")


def conform(name: str, value: Any, hint: Any) -> Any:
    """`value` as the type `hint`, if that means the same: a list as a tuple, 1e6 as an int."""
    try:
        return _conform(value, hint)
    except _MisfitError:
        raise ValueError(f"{name} must be {_describe(hint)}, but got {value!r}.") from None


def from_words(name: str, words: Sequence[str], hint: Any) -> Any:
    """The value of type `hint` that a flag's words stand for."""
    meanings: list[Any] = [[_literal(word) for word in words], list(words)]
    if len(words) == 1:
        literal = meanings[0][0]
        is_text = literal is not None and str in (hint, *_members(hint))
        meanings = [words[0] if is_text else literal, words[0], *meanings]
    for meaning in meanings:
        with suppress(_MisfitError):
            return _conform(meaning, hint)
    raise ValueError(f"{name} must be {_describe(hint)}, but got {' '.join(words) or 'nothing'}.")


def takes_several(hint: Any) -> bool:
    """Whether a flag of this type takes a word for each of its elements."""
    return any((get_origin(each) or each) in (tuple, list, Sequence) for each in _members(hint))


def as_text(value: Any) -> Any:
    """What config.json holds for a value that JSON has no form for."""
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, np.generic):
        return value.item()
    return getattr(value, "__qualname__", None) or str(value)


def _literal(word: str) -> Any:
    if word in ("None", "True", "False"):
        return {"None": None, "True": True, "False": False}[word]
    for read in int, float, json.loads:
        with suppress(ValueError):
            return read(word)
    return word


def _members(hint: Any) -> tuple[Any, ...]:
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)


def _conform(value: Any, hint: Any) -> Any:
    kind, arguments = get_origin(hint) or hint, get_args(hint)
    value = value.item() if isinstance(value, np.generic) else value
    if kind in (Union, UnionType):
        for member in sorted(arguments, key=lambda each: each is not type(value)):
            with suppress(_MisfitError):
                return _conform(value, member)
    elif kind is Literal:
        if isinstance(value, str | Real | None) and value in arguments:
            return value
    elif kind in (int, float):
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        if is_number and (kind is float or value % 1 == 0):
            return kind(value)
    elif kind in (tuple, list, Sequence):
        if isinstance(value, tuple | list | range | np.ndarray):
            fixed = kind is tuple and arguments and ... not in arguments
            each = arguments if fixed else (arguments[:1] or (Any,)) * len(value)
            if len(each) == len(value):
                return (list if kind is list else tuple)(map(_conform, value, each))
    elif not _can_check(kind) or isinstance(value, kind):
        return value
    elif kind in (str, Path) and isinstance(value, str | os.PathLike | torch.device):
        return kind(value)
    elif kind is dict and isinstance(value, Mapping):
        return dict(value)
    elif issubclass(kind, Enum) and isinstance(value, str) and value in kind.__members__:
        return kind[value]
    raise _MisfitError


def _can_check(kind: Any) -> bool:
    return isinstance(kind, type) and kind is not Any and Protocol not in kind.__bases__


def _describe(hint: Any) -> str:
    kind, arguments = get_origin(hint) or hint, get_args(hint)
    if kind in (Union, UnionType):
        return " or ".join(map(_describe, arguments))
    if kind is Literal:
        return f"one of {', '.join(map(str, arguments))}"
    if isinstance(kind, type) and issubclass(kind, Enum):
        return f"one of {', '.join(kind.__members__)}"
    if kind is tuple and arguments and ... not in arguments:
        return f"a list of {' and '.join(map(_describe, arguments))}"
    if kind in (tuple, list, Sequence):
        return f"a list, with each element {_describe(arguments[0])}" if arguments else "a list"
    return _NOUNS.get(kind) or f"a {getattr(kind, '__name__', kind)}"
