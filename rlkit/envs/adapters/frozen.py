"""Plain data and generators as values that can be compared, saved and written back."""

import random
from collections import deque
from enum import Enum
from typing import Any

import numpy as np
import torch

_ATOMS = (type(None), bool, int, float, str)
_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, deque, dict)}
STREAMS = ("Generator", "RandomState", "Random", "torch")
# Anything larger is taken for a table or a data set, which does not change.
MOST_ITEMS, _MOST_BYTES = 256, 1 << 20


class NotPlain(Exception):
    """A value is neither plain data nor a generator."""


def freeze(value: Any, depth: int = 0) -> Any:
    """Plain data as atoms, bytes and tagged tuples, which compare by value."""
    kind = type(value)
    if kind in _ATOMS:
        return value
    if kind is np.ndarray or isinstance(value, np.generic):
        if value.dtype.kind in "biuf" and value.nbytes <= _MOST_BYTES:
            tag = "array" if kind is np.ndarray else "scalar"
            return tag, value.dtype.str, value.shape, value.tobytes()
    elif kind in _COLLECTIONS.values() and len(value) <= MOST_ITEMS and depth < 8:
        items = value.items() if kind is dict else sorted(value, key=repr) if kind is set else value
        frozen = tuple(freeze(item, depth + 1) for item in items)
        return kind.__name__, frozen, getattr(value, "maxlen", None)
    raise NotPlain


def _thaw(frozen: Any) -> Any:
    if type(frozen) is not tuple:
        return frozen
    tag, *content = frozen
    if tag in ("array", "scalar"):
        array = np.frombuffer(content[2], content[0]).reshape(content[1]).copy()
        return array if tag == "array" else array[()]
    items = map(_thaw, content[0])
    return deque(items, content[1]) if tag == "deque" else _COLLECTIONS[tag](items)


def read(value: Any) -> Any:
    """The frozen state of plain data, of a generator or of a handle that is understood."""
    name = type(value).__name__
    if isinstance(value, np.random.Generator):
        return "Generator", freeze(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return "RandomState", freeze(value.get_state(legacy=False))
    if type(value) is random.Random:
        version, words, gauss = value.getstate()
        return "Random", freeze((version, np.array(words), gauss))
    if isinstance(value, torch.Generator) and value.device.type == "cpu":
        return "torch", freeze(value.get_state().numpy())
    if isinstance(value, Enum):
        return "Enum", value.name
    if name == "ALEInterface":
        return name, value.cloneState(include_rng=True).serialize()
    return freeze(value)


def write(target: Any, frozen: Any) -> Any:
    """An object in the state `frozen`: `target` itself, unless that is None or cannot change."""
    tag = frozen[0] if type(frozen) is tuple else None
    if tag == "ALEInterface":
        target.restoreState(type(target.cloneState())(frozen[1]))
        return target
    if tag == "Enum":  # No class is saved, so the member comes from that of `target`.
        return getattr(type(target), "__members__", {})[frozen[1]]
    value = _thaw(frozen[1] if tag in STREAMS else frozen)
    if tag in ("Generator", "RandomState"):
        kinds = {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}
        target = target or getattr(np.random, tag)(kinds[value["bit_generator"]]())
        if tag == "Generator":
            target.bit_generator.state = value
        else:
            target.set_state(value)
    elif tag == "Random":
        target = target or random.Random()
        target.setstate((value[0], tuple(value[1].tolist()), value[2]))
    elif tag == "torch":
        target = (target or torch.Generator()).set_state(torch.from_numpy(value))
    elif isinstance(target, np.ndarray):
        target[...] = value
    elif isinstance(target, list | deque | set | dict):
        target.clear()
        (target.update if isinstance(target, set | dict) else target.extend)(value)
    else:
        return value
    return target


def tag_of(frozen: Any) -> str | None:
    """The kind of a frozen value, unless it is an atom."""
    return frozen[0] if type(frozen) is tuple else None


def layout_of(frozen: Any) -> Any:
    """What two values must share for one to be written into the other."""
    return frozen[:3] if tag_of(frozen) == "array" else tag_of(frozen)


def cost_of(frozen: Any) -> int:
    """Roughly the microseconds that freezing took."""
    if tag_of(frozen) in ("list", "tuple", "set", "deque", "dict"):
        return 1 + sum(map(cost_of, frozen[1]))
    return 2 + len(frozen[3]) // 4096 if tag_of(frozen) == "array" else 1
