"""Conversion between specs and Gymnasium spaces."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from rlkit._devices import numpy_dtype
from rlkit.specs.composite import Composite
from rlkit.specs.leaves import (
    Binary,
    Bounded,
    Categorical,
    MultiCategorical,
    OneHot,
    Spec,
    Unbounded,
)

if TYPE_CHECKING:
    from gymnasium import Space

# torch cannot compare or add these, so they widen.
_WIDER = {"uint16": torch.int32, "uint32": torch.int64, "uint64": torch.int64}


def from_gymnasium(space: "Space[Any]", *, float_dtype: torch.dtype | None = None) -> Any:
    """The spec of a Gymnasium space. `float_dtype` replaces the dtype of every float `Box`.

    A `Tuple` becomes a `Composite` with the keys `"0"`, `"1"` and so on.

    >>> from gymnasium.spaces import Discrete
    >>> from_gymnasium(Discrete(3, start=-1))
    Categorical(n=3, start=-1, shape=(), dtype=torch.int64)
    """
    from gymnasium import spaces

    match space:
        case spaces.Box():
            dtype = _WIDER.get(space.low.dtype.name) or torch.tensor(space.low.copy()).dtype
            if dtype == torch.bool:
                return Binary(space.shape)
            low, high = space.low, space.high
            if dtype.is_floating_point:
                dtype = float_dtype or dtype
                if np.isneginf(low).all() and np.isposinf(high).all():
                    return Unbounded(space.shape, dtype)
            elif high.dtype == np.uint64:
                low, high = (np.minimum(b, 2**63 - 1).astype(np.int64) for b in (low, high))
            return Bounded(low, high, space.shape, dtype)
        case spaces.Discrete():
            return Categorical(int(space.n), start=int(space.start))
        case spaces.MultiDiscrete():
            return MultiCategorical(space.nvec, start=space.start)
        case spaces.MultiBinary():
            return Binary(space.shape, torch.int8)
        case spaces.Dict() | spaces.Tuple():
            parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
            return Composite({str(k): from_gymnasium(v, float_dtype=float_dtype) for k, v in parts})
    raise TypeError(
        f"A {type(space).__name__} space has no fixed tensor shape, so it has no spec. Wrap the "
        "env so that it uses only Box, Discrete, MultiDiscrete, MultiBinary, Dict and Tuple."
    )


def to_gymnasium(spec: Spec | Composite) -> "Space[Any]":
    """The Gymnasium space of a spec. `OneHot` becomes the space of its indices.

    >>> to_gymnasium(Bounded(-1.0, 1.0, (2,)))
    Box(-1.0, 1.0, (2,), float32)
    """
    from gymnasium import spaces

    shape = tuple(spec.shape)
    match spec:
        case Composite():
            parts = {name: to_gymnasium(inner) for name, inner in spec.items()}
            if parts and list(parts) == [str(index) for index in range(len(parts))]:
                return spaces.Tuple(parts.values())
            return spaces.Dict(list(parts.items()))
        case Bounded():
            low: Any = spec.low.numpy()
            return spaces.Box(low, spec.high.numpy(), shape, low.dtype.type)
        case Categorical() if not shape:
            return spaces.Discrete(spec.n, start=spec.start)
        case Categorical():
            return spaces.MultiDiscrete(np.full(shape, spec.n), start=np.full(shape, spec.start))
        case MultiCategorical():
            return spaces.MultiDiscrete(spec.nvec.numpy(), start=spec.start.numpy())
        case OneHot():
            return to_gymnasium(Categorical(spec.n, shape[:-1]))
        case Binary() if spec.dtype == torch.int8 and shape:
            return spaces.MultiBinary(shape[0] if len(shape) == 1 else shape)
    dtype = numpy_dtype(spec.dtype)
    if isinstance(spec, Binary) or spec.dtype == torch.bool:
        return spaces.Box(0, 1, shape, dtype.type)
    if spec.dtype.is_floating_point:
        return spaces.Box(-np.inf, np.inf, shape, dtype.type)
    return spaces.Box(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype.type)
