"""What a policy can reach, by names that are the same for its copy in another process."""

import random
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlkit.graphs.introspection import Same, is_users
from rlkit.graphs.state import State

Places = dict[str, tuple[Any, Any]]
"""By name, a container and a key in it."""


class Reach(State):
    """The tensors and plain values of a policy, closures and globals included.

    These can be written into a copy. `signature` covers only the rest, a change in which takes a
    new copy.
    """

    def __init__(self, policy: object) -> None:
        self.policy = policy
        self._plain: list[tuple[str, Any, Any]] = []
        self._fixed: list[tuple[str, Any, Any]] = []  # Arrays, and tensors in tuples.
        super().__init__([policy])
        if self.lazy:
            raise ValueError(
                "The policy has lazy layers, which each worker would initialise differently. Run "
                "it once first."
            )
        slots = list(zip(self.names, self.boxes, self.keys, strict=True))
        self._tensors, self._values = _by_name(slots + self._fixed), _by_name(self._plain)

    def _entry(self, label: str, box: Any, key: Any, guard: bool) -> None:
        if _is_plain(box[key]) and not isinstance(key, Tensor):
            self._plain.append((f"{label}{key!r}]" if label[-1:] == "[" else label + key, box, key))
        else:
            super()._entry(label, box, key, guard)

    def _stops_at(self, name: str, value: object) -> bool:
        return not isinstance(value, np.ndarray) and super()._stops_at(name, value)

    def _module(self, module: ModuleType) -> None:
        if is_users(module.__name__):  # A library's own values are each process's business.
            super()._module(module)

    def _visit(self, name: str, value: Any) -> Any:
        if isinstance(value, torch.jit.ScriptModule):
            raise TypeError(
                f"{name} is TorchScript, whose weights cannot be followed into worker "
                "processes. Pass the plain module, with compile=True."
            )
        if isinstance(value, Tensor) and id(value) not in self._seen:
            self._fixed.append((name, [value], 0))
        elif isinstance(value, np.ndarray) and value.flags.writeable:
            with suppress(TypeError, ValueError):
                self._fixed.append((name, [torch.from_numpy(value)], 0))
                return Same(value)
        return super()._visit(name, value)

    def holds(self, policy: object) -> bool:
        """Whether a new walk from `policy` would find the same. May err towards no."""
        plain = (box[key] for box, key in self._values.values())
        with suppress(LookupError):
            return policy is self.policy and self.is_current() and all(map(_is_plain, plain))
        return False

    def is_like(self, other: "Reach") -> bool:
        """Whether the two differ in nothing but the content of their tensors and plain values."""
        return self.signature == other.signature and self._values.keys() == other._values.keys()

    def named_tensors(self) -> dict[str, Tensor]:
        """The tensors as they are now."""
        return {name: box[key] for name, (box, key) in self._tensors.items()}

    def named_values(self) -> dict[str, Any]:
        """The numbers, strings and flags as they are now."""
        return {name: box[key] for name, (box, key) in self._values.items()}

    def write(self, tensors: Mapping[str, Tensor], values: Mapping[str, Any]) -> None:
        """Take over the content of another copy, in place wherever it fits."""
        for name in values.keys() & self._values.keys():
            box, key = self._values[name]
            if type(box[key]) is not type(values[name]) or box[key] != values[name]:
                box[key] = values[name]
        misfits = []
        with torch.inference_mode():  # It allows writing to every kind of tensor.
            for name, (box, key) in self._tensors.items():
                own, source = box[key], tensors.get(name)
                if source is None:
                    continue
                if _is_alike(own, source) and 0 not in own.stride():
                    own.copy_(source)
                elif not is_equal(own, source):
                    misfits.append((box, key, source))
        for box, key, source in misfits:
            fresh = source.to(getattr(box[key], "device", "cpu"), copy=True)
            if _is_alike(box[key], source):
                box[key].data = fresh
            else:
                box[key] = fresh

    def reseed(self) -> None:
        """Seed the policy's own generators, whose copies would all draw alike, from torch's."""
        for generator in self.generators.values():
            seed = int(torch.randint(2**32, ()))
            if isinstance(generator, torch.Generator):
                generator.manual_seed(seed)
            elif isinstance(generator, np.random.Generator):
                generator.bit_generator.state = type(generator.bit_generator)(seed).state
            elif isinstance(generator, np.random.RandomState | random.Random):
                generator.seed(seed)

    @contextmanager
    def on_cpu(self) -> Iterator[None]:
        """Move the tensors for a moment, so that a copy made meanwhile needs no GPU."""
        away = [(t, t.data) for t in self.named_tensors().values() if not t.is_cpu]
        try:
            for tensor, data in away:
                tensor.data = data.cpu()
            yield
        finally:
            for tensor, data in reversed(away):
                tensor.data = data


def is_equal(own: Any, other: Tensor) -> bool:
    """Whether `own` is a tensor with the content of `other`, which is on the CPU."""
    if not _is_alike(own, other):
        return False
    own = own.detach().cpu()
    return own.equal(other) or bool(((own == other) | (own.isnan() & other.isnan())).all())


def _is_alike(own: Any, other: Tensor) -> bool:
    return isinstance(own, Tensor) and own.shape == other.shape and own.dtype == other.dtype


def _is_plain(value: object) -> bool:
    if type(value) is tuple:
        return all(map(_is_plain, value))
    return value is None or isinstance(value, int | float | str | np.number | np.bool_)


def _by_name(places: list[tuple[str, Any, Any]]) -> Places:
    seen: Counter[str] = Counter()
    named = {}
    for name, box, key in places:
        seen[name] += 1
        named[name if seen[name] == 1 else f"{name} ({seen[name]})"] = box, key
    return named
