"""Specs as JSON values, and back."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlkit.specs.composite import Composite
from rlkit.specs.leaves import Binary, Bounded, Categorical, MultiCategorical, OneHot, Unbounded

_LEAVES: dict[str, Any] = {
    leaf.__name__: leaf
    for leaf in (Binary, Bounded, Categorical, MultiCategorical, OneHot, Unbounded)
}


def spec_to_json(spec: Any) -> dict[str, Any]:
    """A spec, or a composite of them, as JSON values."""
    if isinstance(spec, Composite):
        entries = {name: spec_to_json(inner) for name, inner in spec.items()}
        return {"kind": "Composite", "shape": list(spec.shape), "entries": entries}
    kind = next(name for name, leaf in _LEAVES.items() if isinstance(spec, leaf))
    fields = {name.lstrip("_"): to_json(value) for name, value in vars(spec).items()}
    return {"kind": kind, **fields}


def spec_from_json(described: dict[str, Any]) -> Any:
    """The inverse of `spec_to_json`."""
    kind, fields = described["kind"], {k: v for k, v in described.items() if k != "kind"}
    if kind == "Composite":
        entries = {name: spec_from_json(inner) for name, inner in fields["entries"].items()}
        return Composite(entries, shape=fields["shape"])
    fields["dtype"] = dtype = getattr(torch, fields["dtype"])
    for side in fields.keys() & {"low", "high"}:
        fields[side] = np.array(fields[side], float if dtype.is_floating_point else int)
    return _LEAVES[kind](**fields)


def to_json(value: Any) -> Any:
    """A field as JSON, in which an infinity is a string. A tensor of equal elements is one."""
    if isinstance(value, torch.dtype | np.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, Tensor):
        value = (value.double() if value.is_floating_point() else value).numpy()
        value = value.flat[0] if value.size and (value == value.flat[0]).all() else value
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    return str(value) if isinstance(value, float) and not np.isfinite(value) else value
