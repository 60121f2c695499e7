"""Finding out whether a state fits a module, by loading it and putting the old one back."""

import copy
from collections.abc import Mapping, Set
from typing import Any

from torch import nn


def extra_state_key(module_name: str) -> str:
    """Where `state_dict` keeps the `get_extra_state` of the submodule with this name."""
    return f"{module_name}._extra_state".lstrip(".")


def try_load(module: nn.Module, state: Mapping[str, Any], skipped: Set[str] = frozenset()) -> None:
    """Raise if `module.load_state_dict(state)` would, and leave the module as it was.

    The extra states at the keys `skipped` are neither read from the module nor loaded.
    """
    before = _state_without(module, skipped) if skipped else module.state_dict()
    for key, value in list(before.items()):
        if nn.parameter.is_lazy(value):
            del before[key]
        else:
            before[key] = copy.deepcopy(value)
    tried: Any = copy.copy(state)  # It keeps the versions of the layers.
    for key in skipped:
        del tried[key]
    try:
        missing, unexpected = module.load_state_dict(tried, strict=False)
    finally:
        module.load_state_dict(before, strict=False)
    missing = [key for key in missing if key not in skipped]
    if missing or unexpected:
        raise RuntimeError(
            f"The state does not fit this {type(module).__name__}. Missing keys: {missing}. "
            f"Unexpected keys: {unexpected}."
        )


def _state_without(module: nn.Module, skipped: Set[str]) -> dict[str, Any]:
    state: dict[str, Any] = dict(module.named_parameters(remove_duplicate=False))
    state |= module.named_buffers(remove_duplicate=False)
    for name, part in module.named_modules(remove_duplicate=False):
        has_extra = type(part).get_extra_state is not nn.Module.get_extra_state
        if has_extra and extra_state_key(name) not in skipped:
            state[extra_state_key(name)] = part.get_extra_state()
    return state
