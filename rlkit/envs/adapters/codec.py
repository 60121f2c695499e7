"""Moving values between Gymnasium's nested observations and actions and flat arrays."""

import warnings
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray

from rlkit._keys import ASIDE, KeyPath, show
from rlkit.envs.contract import wrong_shape
from rlkit.specs import Composite, from_gymnasium

if TYPE_CHECKING:
    from gymnasium import Space

Arrays = Mapping[KeyPath, NDArray[Any]]

REWARD: KeyPath = ("reward",)
TAKEN = ("action", "reward", "done", "terminated", "truncated", "is_init", "next", "collector")
"""The keys that every transition needs for itself."""
OBSERVED = "observed_"
"""Goes before the name of an observation that has one of those keys."""


def put(array: NDArray[Any], value: Any, who: str, path: KeyPath, rows: Any = None) -> None:
    """Write `value` into `array`, or into some of its rows, without broadcasting or loss."""
    if type(value) is not np.ndarray:
        value = value.numpy(force=True) if isinstance(value, torch.Tensor) else np.asarray(value)
    shape = array.shape if rows is None else (len(rows), *array.shape[1:])
    if value.shape != shape:
        if value.squeeze().shape != tuple(size for size in shape if size != 1):
            raise wrong_shape(who, path, value.shape, shape)
        value = value.reshape(shape)
    if value.dtype != array.dtype and not value.dtype.kind == array.dtype.kind == "f":
        if value.dtype == object:
            with suppress(ValueError):
                value = np.array(value.tolist()).reshape(shape)
        with np.errstate(invalid="ignore"):
            lossless = value.dtype.kind in "biuf" and (
                array.dtype.kind == "f" or (value.astype(array.dtype) == value).all()
            )
        if not lossless:
            raise ValueError(
                f"{show(path)} from {who} holds {value.dtype} values that do not fit the "
                f"{array.dtype} of its spec. Widen its space or, for an entry of info, give it a "
                "spec in info_keys."
            )
    array[... if rows is None else rows] = value


class Codec:
    """The arrays that stand for a space, whose values are nested under the key `root`.

    Discrete values become indices from zero, and floats become `float_dtype`. `names` gives
    entries of a `Dict` other keys, and `skip` leaves entries out, by the indices that lead to them.
    """

    def __init__(
        self,
        space: "Space[Any]",
        root: KeyPath,
        float_dtype: torch.dtype,
        who: str,
        names: Mapping[str, str] | None = None,
        skip: Collection[tuple[Any, ...]] = (),
    ) -> None:
        self.space, self.root, self.who = space, root, who
        # For each array: its key, the indices that lead to its value, and the offset.
        self.routes: list[tuple[KeyPath, tuple[Any, ...], Any]] = []
        leaves = {}
        for indices, leaf in leaf_spaces(space).items():
            if not any(indices[: len(each)] == each for each in skip):
                first, *rest = (*root, *map(str, indices))
                path, start = ((names or {}).get(first, first), *rest), getattr(leaf, "start", 0)
                self.routes.append((path, indices, start if np.any(start) else None))
                try:
                    leaves[path] = from_gymnasium(leaf, float_dtype=float_dtype)
                except TypeError as error:
                    raise TypeError(f"{show(path)} of {who} cannot be used. {error}") from None
        self.spec = Composite(leaves)

    def write(self, arrays: Arrays, value: Any, rows: Any = None) -> None:
        """Write a value of the space, or a batch of them for the given row numbers."""
        for path, indices, start in self.routes:
            part = value
            try:
                for index in indices:
                    part = part[index]
            except (LookupError, TypeError):
                raise KeyError(
                    f"{self.who} gave no {show(path)}, which its space lists. Return it every "
                    "time, or take it out of the space."
                ) from None
            put(arrays[path], part if start is None else part - start, self.who, path, rows)

    def reader(self, arrays: Arrays) -> Callable[[], Any]:
        """A function that gives a new value of the space from what the arrays then hold."""
        return _reader(self.space, self.root, arrays)


def leaf_spaces(space: Any) -> dict[tuple[Any, ...], Any]:
    """The spaces within `Dict`s and `Tuple`s, by the indices that lead to them."""
    from gymnasium import spaces

    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return {(): space}
    parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
    return {(i, *rest): leaf for i, part in parts for rest, leaf in leaf_spaces(part).items()}


def _reader(space: Any, path: KeyPath, arrays: Arrays) -> Callable[[], Any]:
    parts = getattr(space, "spaces", None)
    if isinstance(parts, Mapping):
        named = {key: _reader(part, (*path, str(key)), arrays) for key, part in parts.items()}
        return lambda: {key: read() for key, read in named.items()}
    if parts is not None:
        listed = [_reader(part, (*path, str(key)), arrays) for key, part in enumerate(parts)]
        return lambda: tuple(read() for read in listed)
    array, dtype, start = arrays[path], space.dtype, getattr(space, "start", None)
    if start is None and dtype.kind == "f" and hasattr(space, "low"):
        low, high = space.low, space.high
        with np.errstate(over="ignore"):
            outwards = (low.astype(array.dtype) < low) | (high.astype(array.dtype) > high)
        if outwards.any():  # The array's dtype rounds a bound to a value outside the space.
            return lambda: np.asarray(array.astype(dtype).clip(low, high))
    if start is None:
        return lambda: array.astype(dtype)
    if array.ndim == 0:
        first = int(start)
        return lambda: array.item() + first
    return lambda: (array + start).astype(dtype)


def observation_codec(
    space: "Space[Any]",
    float_dtype: torch.dtype,
    who: str,
    taken: Collection[str] = (),
    skip: Collection[tuple[Any, ...]] = (),
) -> Codec:
    """The entries of a `Dict` go to the root, and any other observation to `"observation"`.

    Text beside other entries is left out. `taken` are further keys that no observation can have.
    """
    from gymnasium import spaces

    leaves = leaf_spaces(space)
    text = [
        indices
        for indices, leaf in leaves.items()
        if isinstance(leaf, spaces.Text) or type(leaf).__name__ == "MissionSpace"  # MiniGrid's.
    ]
    if not 0 < len(text) < len(leaves):
        text = []
    elif listed := show(*(tuple(map(str, indices)) for indices in text)):
        warnings.warn(
            f"The observation {listed} of {who} is text, and is left out. If the task depends on "
            "it, turn it into numbers in a wrapper.",
            stacklevel=1,
        )
    names = {name: OBSERVED + name for name in (*TAKEN, ASIDE, *taken)}
    root = () if isinstance(space, spaces.Dict) else ("observation",)
    return Codec(space, root, float_dtype, who, names, [*skip, *text])
