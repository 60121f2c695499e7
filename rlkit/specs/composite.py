"""The spec of a TensorDict."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Generator, Tensor

from rlkit._keys import Key, KeyPath, show, to_path
from rlkit._tensordicts import build, flatten, read
from rlkit.specs.leaves import Device, Immutable, Shape, Spec, to_size


class Composite(Immutable):
    """Specs by key, nested at will. A `shape` makes it a group, such as a team of agents.

    The shape of every entry starts with the shape of the composite that holds it.

    >>> from rlkit.specs import Unbounded
    >>> spec = Composite(drones=Composite(position=Unbounded((3, 2)), shape=(3,)))
    >>> spec.rand((8,))["drones"].batch_size
    torch.Size([8, 3])
    >>> spec["drones", "position"]
    Unbounded(shape=(3, 2), dtype=torch.float32)
    """

    shape: torch.Size
    _entries: dict[str, "Spec | Composite"]

    def __init__(
        self,
        entries: "Mapping[Any, Any] | Composite | None" = None,
        /,
        *,
        shape: Shape = (),
        **named: "Spec | Composite",
    ) -> None:
        size = to_size(shape)
        own: dict[str, Spec | Composite] = {}
        for key, spec in [*({} if entries is None else entries).items(), *named.items()]:
            name, *rest = to_path(key)
            if isinstance(spec, Mapping):
                spec = Composite(spec, shape=size)
            if not isinstance(spec, Spec | Composite):
                raise TypeError(f"{show(key)} must be a spec, but got {spec!r}.")
            if rest:
                parent = own.get(name, Composite(shape=size))
                if not isinstance(parent, Composite):
                    raise ValueError(f"{show(key)} cannot nest under the tensor {show(name)}.")
                spec = parent.set(tuple(rest), spec)
            if spec.shape[: len(size)] != size:
                raise ValueError(
                    f"{show(key)} has shape {tuple(spec.shape)}, which does not start with the "
                    f"shape of its group, {tuple(size)}."
                )
            own[name] = spec
        vars(self).update(shape=size, _entries=own)

    def __getitem__(self, key: Key) -> Any:
        node: Any = self
        for name in to_path(key):
            node = dict(node.items()).get(name) if isinstance(node, Composite) else None
            if node is None:
                raise KeyError(f"{show(key)} is not in the spec. It holds {show(*self.leaves())}.")
        return node

    def __contains__(self, key: Key) -> bool:
        try:
            self[key]
        except KeyError:
            return False
        return True

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def keys(self) -> Iterable[str]:
        """The names at the top level."""
        return self._entries.keys()

    def items(self) -> Iterable[tuple[str, "Spec | Composite"]]:
        """The names and specs at the top level."""
        return self._entries.items()

    def leaves(self) -> dict[KeyPath, Spec]:
        """The spec of every tensor, by its full key as a tuple."""
        return {path: spec for path, spec in _walk(self) if isinstance(spec, Spec)}

    def groups(self) -> dict[KeyPath, tuple[int, ...]]:
        """The shape of every nested composite, by its full key as a tuple."""
        return {p: tuple(spec.shape) for p, spec in _walk(self) if isinstance(spec, Composite)}

    def set(self, key: Key, spec: "Spec | Composite") -> "Composite":
        """A copy with `key` added or replaced."""
        return Composite({**self._entries, key: spec}, shape=self.shape)

    def exclude(self, *keys: Key) -> "Composite":
        """A copy without these keys, and without any group that is left empty."""
        paths = [to_path(key) for key in keys]
        kept = {}
        for name, spec in self.items():
            if isinstance(spec, Composite):
                spec = spec.exclude(*(path[1:] for path in paths if path[0] == name and path[1:]))
            if (name,) not in paths and (isinstance(spec, Spec) or len(spec)):
                kept[name] = spec
        return Composite(kept, shape=self.shape)

    def rand(
        self, batch: Shape = (), *, generator: Generator | None = None, device: Device = None
    ) -> TensorDict:
        """A TensorDict of random values with batch size `[*batch, *shape]`."""
        return self._fill(batch, lambda _, s: s.rand(batch, generator=generator, device=device))

    def zero(self, batch: Shape = (), *, device: Device = None) -> TensorDict:
        """A TensorDict of zeros with batch size `[*batch, *shape]`."""
        return self._fill(batch, lambda _, spec: spec.zero(batch, device=device))

    def _fill(self, batch: Shape, make: Callable[[KeyPath, Spec], Tensor]) -> TensorDict:
        leaves = {path: make(path, spec) for path, spec in self.leaves().items()}
        groups = {path: shape[len(self.shape) :] for path, shape in self.groups().items()}
        return build(leaves, torch.Size(to_size(batch) + self.shape), groups)

    def is_in(self, value: TensorDictBase) -> bool:
        """Whether `value` holds every key of this spec, in range. Other keys are ignored."""
        found = flatten(value)
        return all(p in found and spec.is_in(found[p]) for p, spec in self.leaves().items())

    def project(self, value: TensorDictBase) -> TensorDictBase:
        """A copy of `value` with every entry of this spec brought into range."""
        projected = value.clone()
        for path, spec in self.leaves().items():
            projected.set(path, spec.project(read(value, path)))
        return projected

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Composite) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.shape, frozenset(self.items())))

    def __repr__(self) -> str:
        fields = [f"{name}={spec}" for name, spec in self.items()]
        if self.shape:
            fields.append(f"shape={tuple(self.shape)}")
        return f"Composite({', '.join(fields)})"


def _walk(composite: Composite) -> Iterator[tuple[KeyPath, Spec | Composite]]:
    for name, spec in composite.items():
        yield (name,), spec
        if isinstance(spec, Composite):
            yield from (((name, *path), inner) for path, inner in _walk(spec))
