"""Cheap conversion between TensorDicts and flat dicts of tensors.

Hot loops and graphs pass `Leaves` around and build a TensorDict only where a user sees one.
Outside `rlkit.graphs`, this is the only module that touches tensordict's private entry points.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from rlkit._keys import Key, KeyPath, aside, show, to_path

Leaves = dict[KeyPath, Tensor]
"""The tensors of a TensorDict by their full keys."""

Groups = Mapping[KeyPath, tuple[int, ...]]
"""For nested groups, the batch dimensions that they have beyond those of the root."""

_new_unsafe: Callable[..., TensorDict] = TensorDict._new_unsafe  # noqa: SLF001


def entries(td: TensorDictBase) -> Mapping[str, Any]:
    """The top-level entries of `td`, for reading only."""
    return td._tensordict if type(td) is TensorDict else dict(td.items())  # noqa: SLF001


def unchecked(
    content: dict[str, Any],
    batch_size: torch.Size,
    device: torch.device | None = None,
    names: Sequence[str | None] | None = None,
) -> TensorDict:
    """A TensorDict of entries whose shapes and devices the caller vouches for."""
    if torch.compiler.is_dynamo_compiling():
        return TensorDict(content, batch_size, device=device)
    return _new_unsafe(content, batch_size, device, names and list(names), False, False, False)


def flatten(source: TensorDictBase | Mapping[Any, Any], prefix: KeyPath = ()) -> Leaves:
    """The leaves of a TensorDict, or of a mapping that is nested or has nested keys."""
    leaves: Leaves = {}
    is_td = type(source) is TensorDict or isinstance(source, TensorDictBase)
    content = entries(source) if is_td else source  # type: ignore[arg-type]
    for key, value in content.items():
        path = (*prefix, key) if type(key) is str else prefix + to_path(key)
        if type(value) is Tensor or not isinstance(value, TensorDictBase | dict):
            leaves[path] = value
        else:
            leaves.update(flatten(value, path))
    return leaves


def groups_of(td: TensorDictBase) -> dict[KeyPath, tuple[int, ...]]:
    """The nested groups of `td` that have more batch dimensions than its root."""
    groups: dict[KeyPath, tuple[int, ...]] = {}
    rank = len(td.batch_size)
    pending: list[tuple[KeyPath, TensorDictBase]] = [((), td)]
    for prefix, node in pending:
        for name, value in entries(node).items():
            if type(value) is not Tensor and isinstance(value, TensorDictBase):
                pending.append(((*prefix, name), value))
                if len(value.batch_size) > rank:
                    groups[*prefix, name] = tuple(value.batch_size[rank:])
    return groups


def build(
    leaves: Mapping[KeyPath, Tensor],
    batch_size: torch.Size,
    groups: Groups,
    device: torch.device | None = None,
    names: Sequence[str | None] | None = None,
) -> TensorDict:
    """The inverse of `flatten` and `groups_of`. Shapes are not checked."""
    tree: dict[str, Any] = {}
    nested = False
    for path, value in leaves.items():
        node = tree
        if len(path) > 1:
            nested = True
            for name in path[:-1]:
                node = node.setdefault(name, {})
        node[path[-1]] = value
    if not nested:
        return unchecked(tree, batch_size, device, names)
    return _nest(tree, (), batch_size, batch_size, groups, device, names)


def _nest(
    node: dict[str, Any],
    path: KeyPath,
    shape: torch.Size,
    batch_size: torch.Size,
    groups: Groups,
    device: torch.device | None,
    names: Sequence[str | None] | None,
) -> TensorDict:
    """The TensorDict of the dicts within `node`. A group has its parent's `shape` or its own."""
    if path in groups:
        shape = torch.Size((*batch_size, *groups[path]))
        names = names and [*names[: len(batch_size)], *[None] * len(groups[path])]
    for name, value in node.items():
        if type(value) is dict:
            node[name] = _nest(value, (*path, name), shape, batch_size, groups, device, names)
    return unchecked(node, shape, device, names)


class Frame(NamedTuple):
    """All that a TensorDict is beside its leaves. It is hashable."""

    batch_size: torch.Size
    groups: tuple[tuple[KeyPath, tuple[int, ...]], ...]
    device: torch.device | None
    names: tuple[str | None, ...] | None


def frame_of(td: TensorDictBase) -> Frame:
    names = tuple(td.names)
    return Frame(
        td.batch_size, tuple(groups_of(td).items()), td.device, names if any(names) else None
    )


def rebuild(leaves: Mapping[KeyPath, Tensor], frame: Any) -> TensorDict:
    """The inverse of `flatten` and `frame_of`."""
    return build(leaves, frame.batch_size, dict(frame.groups), frame.device, frame.names)


def read(td: TensorDictBase, key: Key) -> Tensor:
    """`td[key]`, with an error that lists the keys that are present."""
    if type(td) is TensorDict and type(key) is tuple:  # The usual keys, at a tenth of `get`'s cost.
        content = td._tensordict  # noqa: SLF001
        if len(key) == 1 and key[0] in content:
            return content[key[0]]
        if len(key) == 2 and type(inner := content.get(key[0])) is TensorDict:
            value = inner._tensordict.get(key[1])  # noqa: SLF001
            if type(value) is Tensor:
                return value
    value = td.get(key, None)
    if value is None:
        present, path = list(flatten(td)), to_path(key)
        moved = [
            p for p in present if p[-1] == path[-1] and (p[0] == "next") == (path[0] == "next")
        ]
        hint = f": name {show(*moved)} with set_keys or in_keys" if moved else ""
        raise KeyError(f"{show(key)} is missing{hint}. The data holds {show(*present)}.")
    return value


def holds(td: TensorDictBase, path: KeyPath) -> bool:
    """Whether `td` has an entry at `path`."""
    node: Any = td
    for name in path:
        if isinstance(node, Tensor) or (node := entries(node).get(name)) is None:
            return False
    return True


def own_key(td: TensorDictBase, path: KeyPath) -> KeyPath:
    """As `own_path`, for the transitions in `td`."""
    moved = aside(path)
    taken = holds(td, path) and holds(td, ("next", *path))
    return moved if taken or holds(td, moved) else path


def write(td: TensorDictBase, path: KeyPath, value: Tensor) -> None:
    """`td[path] = value`, for a value whose shape and device the caller vouches for."""
    if type(td) is TensorDict:
        content = td._tensordict  # noqa: SLF001
        if len(path) == 1 and not td._is_locked:  # noqa: SLF001
            content[path[0]] = value
            return
        if path[1:] and type(content.get(path[0])) is TensorDict:
            write(content[path[0]], path[1:], value)
            return
    td.set(path, value)


def align(rows: Tensor, like: Tensor) -> Tensor:
    """Append singleton dimensions to `rows`, so that it broadcasts over the tail of `like`."""
    return rows.reshape(*rows.shape, *(1,) * (like.ndim - rows.ndim)) if rows.ndim else rows
