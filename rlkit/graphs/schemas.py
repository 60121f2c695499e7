"""The arguments of ATen operators: their names, and which of them change in place."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from torch import Tensor

from rlkit._torch import schema_of, tree_leaves


def by_name(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """All arguments of an ATen operator, in the order of its schema."""
    defaults = _arguments_of(op)[0]
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def written_names(op: Any, arguments: dict[str, Any]) -> list[str]:
    """The names of the arguments that an ATen operator changes in place."""
    _, declared, statistics = _arguments_of(op)
    return declared + statistics if arguments.get("training") else declared


def written_by(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that an ATen operator changes in place."""
    if not any(_arguments_of(op)[1:]):
        return []
    given = by_name(op, args, kwargs)
    found = tree_leaves([given[name] for name in written_names(op, given)])
    return [tensor for tensor in found if isinstance(tensor, Tensor)]


@cache
def _arguments_of(op: Any) -> tuple[dict[str, Any], list[str], list[str]]:
    """The defaults by name, the names that it writes, and those that it writes in training."""
    arguments = schema_of(op).arguments
    declared = [a.name for a in arguments if a.alias_info is not None and a.alias_info.is_write]
    # Batch norm updates its statistics without saying so in its schema.
    statistics = [a.name for a in arguments if a.name in ("running_mean", "running_var")]
    defaults = {argument.name: argument.default_value for argument in arguments}
    return defaults, declared, [] if "backward" in op.__name__ else statistics
