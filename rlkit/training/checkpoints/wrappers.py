"""Loading weights into a network that is wrapped otherwise than the one that was saved."""

from collections import OrderedDict
from typing import Any

# The attributes in which `torch.compile` and `DistributedDataParallel` hold their network.
_WRAPPERS = frozenset({"_orig_mod", "module"})


def match_wrappers(saved: Any, current: Any) -> Any:
    """`saved`, with the keys that the weights have in `current`, the state that it is to replace.

    Keys are renamed only where nothing but wrappers sets them apart. Any other difference is left
    for `load_state_dict` to refuse.
    """
    if type(saved) in (list, tuple) and type(current) is type(saved) and len(saved) == len(current):
        return type(saved)(map(match_wrappers, saved, current))
    if type(saved) not in (dict, OrderedDict) or not isinstance(current, dict):
        return saved
    names, like = {key: key for key in saved}, saved
    if saved.keys() != current.keys() and all(type(key) is str for key in (*saved, *current)):
        # The sort is stable, so keys that are equal without wrappers keep the network's order.
        old, new = sorted(saved, key=_unwrapped), sorted(current, key=_unwrapped)
        if list(map(_unwrapped, old)) == list(map(_unwrapped, new)):
            names, like = dict(zip(old, new, strict=True)), current
    matched = type(saved)(
        (names[key], match_wrappers(value, current.get(names[key]))) for key, value in saved.items()
    )
    if hasattr(saved, "_metadata") and hasattr(like, "_metadata"):  # The layers' versions, by key.
        matched._metadata = like._metadata  # noqa: SLF001
    return matched


def _unwrapped(key: str) -> list[str]:
    *path, name = key.split(".")
    return [*(part for part in path if part not in _WRAPPERS), name]
