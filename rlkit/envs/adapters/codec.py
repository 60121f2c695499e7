"""Moving values between Gymnasium's nested observations and actions and flat arrays."""

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray

from rlkit._keys import Key, Path, show, suggest, to_path
from rlkit.envs.contract import wrong_shape
from rlkit.specs import Composite, Spec, Unbounded, from_gymnasium

if TYPE_CHECKING:
    from gymnasium import Space

InfoKeys = Iterable[str] | Mapping[str, Key | Spec]
Arrays = Mapping[Path, NDArray[Any]]


def put(array: NDArray[Any], value: Any, who: str, path: Path, rows: Any = None) -> None:
    """Write `value` into `array`, or into some of its rows, without broadcasting or loss."""
    if type(value) is not np.ndarray:
        value = np.asarray(value)
    shape = array.shape if rows is None else (len(rows), *array.shape[1:])
    if value.shape != shape:
        raise wrong_shape(who, path, value.shape, shape)
    if value.dtype != array.dtype and not value.dtype.kind == "f" == array.dtype.kind:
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

    Discrete values become indices from zero, and floats become `float_dtype`.
    """

    def __init__(self, space: "Space[Any]", root: Path, float_dtype: torch.dtype, who: str) -> None:
        self.space, self.root, self.who = space, root, who
        self.spec = from_gymnasium(space, float_dtype=float_dtype)
        self.spec = Composite({root: self.spec}) if root else self.spec
        # For each array: its key, the indices that lead to its value, and the offset.
        self.routes: list[tuple[Path, tuple[Any, ...], Any]] = []
        self._route(space, root, ())

    def _route(self, space: Any, path: Path, indices: tuple[Any, ...]) -> None:
        parts = getattr(space, "spaces", None)
        if parts is None:
            start = getattr(space, "start", 0)
            self.routes.append((path, indices, start if np.any(start) else None))
            return
        for index, part in parts.items() if isinstance(parts, Mapping) else enumerate(parts):
            self._route(part, (*path, str(index)), (*indices, index))

    def write(self, arrays: Arrays, value: Any, rows: Any = None) -> None:
        """Write a value of the space, or a batch of them for the given row numbers."""
        for path, indices, start in self.routes:
            part = value
            try:
                for index in indices:
                    part = part[index]
            except (LookupError, TypeError):
                raise KeyError(f"{self.who} gave no {show(path)}, which its space lists.") from None
            put(arrays[path], part if start is None else part - start, self.who, path, rows)

    def reader(self, arrays: Arrays) -> Callable[[], Any]:
        """A function that gives a new value of the space from what the arrays then hold."""
        return _reader(self.space, self.root, arrays)


def _reader(space: Any, path: Path, arrays: Arrays) -> Callable[[], Any]:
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
        if (low.astype(array.dtype) < low).any() or (high.astype(array.dtype) > high).any():
            return lambda: np.asarray(array.astype(dtype).clip(low, high))  # Rounded outwards.
    if start is None:
        return lambda: array.astype(dtype)
    if array.ndim == 0:
        first = int(start)
        return lambda: array.item() + first
    return lambda: (array + start).astype(dtype)


def observation_codec(space: "Space[Any]", float_dtype: torch.dtype, who: str) -> Codec:
    """The entries of a `Dict` go to the root, and any other observation to `"observation"`."""
    is_dict = isinstance(getattr(space, "spaces", None), Mapping)
    return Codec(space, () if is_dict else ("observation",), float_dtype, who)


class Infos:
    """Entries of `info` that are lifted into the observations."""

    def __init__(self, keys: InfoKeys, who: str) -> None:
        keys = [keys] if isinstance(keys, str) else keys
        named: Mapping[str, Any] = (
            keys if isinstance(keys, Mapping) else {name: name for name in keys}
        )
        self.given = {name: spec for name, spec in named.items() if isinstance(spec, Spec)}
        self.paths = {n: to_path(n if isinstance(key, Spec) else key) for n, key in named.items()}
        self.who = who

    def extend(self, spec: Composite, info: Any, rank: int, float_dtype: torch.dtype) -> Composite:
        """`spec` with the entries added, given a step's `info` with `rank` batch dimensions."""
        for name, path in self.paths.items():
            value = np.array(self._get(info, name))
            if value.dtype.kind not in "biuf":
                raise TypeError(f"info[{name!r}] of {self.who} is not numeric, but {info[name]!r}.")
            if path in spec or path in [("reward",), ("terminated",), ("truncated",), ("done",)]:
                raise ValueError(
                    f"The transition already has {show(path)}. Give the entry of info another "
                    f"key, as in info_keys={{{name!r}: 'info_{name}'}}."
                )
            dtype = {"f": float_dtype, "b": torch.bool}.get(value.dtype.kind, torch.int64)
            spec = spec.set(path, self.given.get(name) or Unbounded(value.shape[rank:], dtype))
        return spec

    def write(self, arrays: Arrays, info: Any, rows: Any = None, *, reset: bool = False) -> None:
        """Write the entries. At a reset, those that only steps report are zero."""
        for name, path in self.paths.items():
            if reset and name not in info:
                arrays[path][... if rows is None else rows] = 0
            else:
                put(arrays[path], self._get(info, name), self.who, path, rows)

    def _get(self, info: Any, name: str) -> Any:
        if name not in info:
            raise KeyError(
                f"A step of {self.who} has no info[{name!r}].{suggest(name, map(str, info))} "
                f"It has {list(info)}."
            )
        return info[name]
