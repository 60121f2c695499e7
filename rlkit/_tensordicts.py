"""Cheap conversion between TensorDicts and flat dicts of tensors.

Hot loops and graphs pass `Leaves` around and build a TensorDict only where a user sees one.
Outside `rlkit.graphs`, this is the only module that touches tensordict's private entry points.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from rlkit._keys import Key, Path, aside, show, to_path

Leaves = dict[Path, Tensor]
"""The tensors of a TensorDict by their full keys."""

Groups = Mapping[Path, tuple[int, ...]]
"""For nested groups, the batch dimensions that they have beyond those of the root."""

_new_unsafe: Callable[..., TensorDict] = TensorDict._new_unsafe


def entries(td: TensorDictBase) -> Mapping[str, Any]:
    """The top-level entries of `td`, for reading only."""
    return td._tensordict if type(td) is TensorDict else dict(td.items())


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


def flatten(source: TensorDictBase | Mapping[Any, Any], prefix: Path = ()) -> Leaves:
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


def groups_of(td: TensorDictBase) -> dict[Path, tuple[int, ...]]:
    """The nested groups of `td` that have more batch dimensions than its root."""
    groups: dict[Path, tuple[int, ...]] = {}
    rank = len(td.batch_size)
    pending: list[tuple[Path, TensorDictBase]] = [((), td)]
    for prefix, node in pending:
        for name, value in entries(node).items():
            if type(value) is not Tensor and isinstance(value, TensorDictBase):
                pending.append(((*prefix, name), value))
                if len(value.batch_size) > rank:
                    groups[*prefix, name] = tuple(value.batch_size[rank:])
    return groups


def build(
    leaves: Mapping[Path, Tensor],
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

    def wrap(node: dict[str, Any], path: Path, shape: torch.Size) -> TensorDict:
        if path in groups:
            shape = torch.Size((*batch_size, *groups[path]))
        for name, value in node.items():
            if type(value) is dict:
                node[name] = wrap(value, (*path, name), shape)
        padded = names and [*names, *[None] * (len(shape) - len(names))]
        return unchecked(node, shape, device, padded)

    return wrap(tree, (), batch_size)


class Frame(NamedTuple):
    """All that a TensorDict is beside its leaves. It is hashable."""

    batch_size: torch.Size
    groups: tuple[tuple[Path, tuple[int, ...]], ...]
    device: torch.device | None
    names: tuple[str | None, ...] | None


def frame_of(td: TensorDictBase) -> Frame:
    names = tuple(td.names)
    return Frame(
        td.batch_size, tuple(groups_of(td).items()), td.device, names if any(names) else None
    )


def rebuild(leaves: Mapping[Path, Tensor], frame: Any) -> TensorDict:
    """The inverse of `flatten` and `frame_of`."""
    return build(leaves, frame.batch_size, dict(frame.groups), frame.device, frame.names)


def read(td: TensorDictBase, key: Key) -> Tensor:
    """`td[key]`, with an error that lists the keys that are present."""
    if type(td) is TensorDict and type(key) is tuple and len(key) == 1 and key[0] in td._tensordict:
        return td._tensordict[key[0]]
    if type(key) is tuple and len(key) == 2 and type(td) is TensorDict:
        inner = td._tensordict.get(key[0])
        if type(inner) is TensorDict and type(value := inner._tensordict.get(key[1])) is Tensor:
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


def selected(td: TensorDictBase, paths: Sequence[Path]) -> TensorDict:
    """`td.select(*paths)`, for leaves."""
    return rebuild({path: read(td, path) for path in paths}, frame_of(td))


def holds(td: TensorDictBase, path: Path) -> bool:
    """Whether `td` has an entry at `path`."""
    node: Any = td
    for name in path:
        if isinstance(node, Tensor) or (node := entries(node).get(name)) is None:
            return False
    return True


def own_key(td: TensorDictBase, path: Path) -> Path:
    """As `own_path`, for the transitions in `td`."""
    moved = aside(path)
    taken = holds(td, path) and holds(td, ("next", *path))
    return moved if taken or holds(td, moved) else path


def write(td: TensorDictBase, path: Path, value: Tensor) -> None:
    """`td[path] = value`, for a value whose shape and device the caller vouches for."""
    if type(td) is TensorDict and len(path) == 1 and not td._is_locked:
        td._tensordict[path[0]] = value
    elif type(td) is TensorDict and path[1:] and type(td._tensordict.get(path[0])) is TensorDict:
        write(td._tensordict[path[0]], path[1:], value)
    else:
        td.set(path, value)


def align(rows: Tensor, like: Tensor) -> Tensor:
    """Append singleton dimensions to `rows`, so that it broadcasts over the tail of `like`."""
    return rows.reshape(*rows.shape, *(1,) * (like.ndim - rows.ndim)) if rows.ndim else rows
