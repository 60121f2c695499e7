"""From one transition to the root of the next."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from rlkit._keys import Key, to_paths
from rlkit._tensordicts import entries, read, unchecked

Keys = Key | Iterable[Key] | None
_Tree = dict[str, Any]  # Keys to leave out: a name maps to True, or to the tree of its group.


def step_mdp(
    td: TensorDictBase,
    *,
    keep_other: bool = True,
    exclude_reward: bool = True,
    exclude_done: bool = False,
    exclude_action: bool = True,
    reward_keys: Keys = None,
    done_keys: Keys = None,
    action_keys: Keys = None,
) -> TensorDict:
    """A new TensorDict with the entries of `td["next"]` at its root. It shares their tensors.

    `keep_other` keeps root entries that `"next"` does not replace, and `is_init` turns false.
    By default, rewards, flags and actions are the entries with the usual names, in any group.
    Pass `env.reward_keys` and `env.action_keys` where they are named otherwise.

    >>> td = TensorDict(x=1, action=0, next=TensorDict(x=2, reward=0.5))
    >>> step_mdp(td).to_dict()
    {'x': tensor(2)}
    """
    rewards, flags, actions = (
        keys if keys is None else tuple(to_paths(keys))
        for keys in (reward_keys, done_keys, action_keys)
    )
    dropped, action = _plan(exclude_reward, exclude_done, exclude_action, rewards, flags, actions)
    root = dict(entries(td))
    after = root.pop("next", None)
    if after is None:
        read(td, "next")  # It raises, and lists the keys that are there.
    if "cost" in root and reward_keys is None and "cost" in entries(after):  # An observation.
        dropped = dropped[0] - {"cost"}, dropped[1]
    is_init = root.get("is_init")
    if not keep_other:
        root = {} if exclude_action else _only(root, *action)
    content = _overlay(root, entries(after), *dropped)
    if is_init is not None:
        content["is_init"] = torch.zeros_like(is_init)
    return _like(td, content)


@lru_cache(maxsize=256)
def _plan(no_reward: bool, no_done: bool, no_action: bool, *keys: Any) -> Any:
    """The names and keys to drop, and those of the actions."""

    def select(*wanted: bool) -> tuple[set[str], _Tree]:
        names: set[str] = set()
        tree: _Tree = {}
        usual = (["reward", "cost"], ["done", "terminated", "truncated"], ["action"])
        for want, paths, default in zip(wanted, keys, usual, strict=True):
            if want and paths is None:
                names.update(default)
            for path in paths if want and paths else ():
                node = tree
                for name in path[:-1]:
                    node = node.setdefault(name, {})
                node[path[-1]] = True
        return names, tree

    return select(no_reward, no_done, no_action), select(False, False, True)


def _overlay(below: Any, above: Any, names: set[str], tree: _Tree) -> dict[str, Any]:
    content = {}
    for name, value in {**below, **above}.items():
        if name in names or (tree and tree.get(name) is True):
            continue
        if not isinstance(value, Tensor) and _is_group(value):
            under = below.get(name)
            under = entries(under) if under is not value and _is_group(under) else {}
            inner = _overlay(under, entries(value), names, tree.get(name, {}))
            if not inner:
                continue
            value = _like(value, inner)
        content[name] = value
    return content


def _only(content: Any, names: set[str], tree: _Tree) -> dict[str, Any]:
    kept = {}
    for name, value in content.items():
        if name in names or tree.get(name) is True:
            kept[name] = value
        elif _is_group(value) and (inner := _only(entries(value), names, tree.get(name, {}))):
            kept[name] = _like(value, inner)
    return kept


def _is_group(value: object) -> bool:
    return type(value) is TensorDict or isinstance(value, TensorDictBase)


def _like(td: TensorDictBase, content: dict[str, Any]) -> TensorDict:
    names = td.names
    return unchecked(content, td.batch_size, td.device, names if any(names) else None)
