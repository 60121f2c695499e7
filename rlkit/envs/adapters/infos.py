"""What is taken from a simulator's `info`: further observations, numbers to log, and a cost."""

import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from rlkit._keys import Key, KeyPath, show, suggest, to_path
from rlkit.envs.adapters.codec import TAKEN, Arrays, put
from rlkit.envs.layout import COST, METRICS
from rlkit.specs import Composite, Spec, Unbounded

InfoKeys = Iterable[str] | Mapping[str, Key | Spec]
Cost = bool | str | Callable[[Mapping[str, Any]], Any] | None

SUCCESS = "is_success"
_SIXTH = "If a cost follows the reward, as in Safety-Gymnasium, pass cost=True, or --cost-key cost."


class Infos:
    """Entries of `info` that are lifted into the observations. Where one is absent, it is zero."""

    def __init__(self, keys: InfoKeys, who: str) -> None:
        keys = [keys] if isinstance(keys, str) else keys
        named: Mapping[str, Any] = (
            keys if isinstance(keys, Mapping) else {name: name for name in keys}
        )
        self.given = {name: spec for name, spec in named.items() if isinstance(spec, Spec)}
        self.paths = {n: to_path(n if isinstance(key, Spec) else key) for n, key in named.items()}
        self.names, self.who = {path: name for name, path in self.paths.items()}, who
        self.unseen: set[str] = set()  # Those whose spec is a guess, until they first come.

    def extend(
        self, spec: Composite, info: Any, rank: int, float_dtype: torch.dtype, first: Any = ()
    ) -> Composite:
        """`spec` with the entries added, given a step's `info` with `rank` batch dimensions.

        `first` is the `info` of the reset before it.
        """
        for name, path in self.paths.items():
            if path in spec or path[0] in TAKEN:
                raise ValueError(
                    f"The transition already has {show(path)}. Give the entry of info another "
                    f"key, as in info_keys={{{name!r}: 'info_{name}'}}."
                )
            own = self.given.get(name) or self._spec(name, info, first, rank, float_dtype)
            spec = spec.set(path, own)
        return spec

    def _spec(self, name: str, info: Any, first: Any, rank: int, float_dtype: torch.dtype) -> Spec:
        if name not in info and name not in first:
            if name != SUCCESS and (advice := suggest(name, map(str, info))):
                raise KeyError(
                    f"A step of {self.who} has no info[{name!r}].{advice} It has {list(info)}. "
                    "If only later steps have it, give it a spec in info_keys."
                )
            self.unseen.add(name)
            return Unbounded((), torch.bool if name == SUCCESS else float_dtype)
        given = info[name] if name in info else first[name]
        value = np.array(given)
        if value.dtype.kind not in "biuf":
            raise TypeError(f"info[{name!r}] of {self.who} is not numeric, but {given!r}.")
        dtype = {"f": float_dtype, "b": torch.bool}.get(value.dtype.kind, torch.int64)
        if type(given) is int and name in first:  # A total that starts as 0 may go on as 0.25.
            dtype = torch.float64
        return Unbounded(value.shape[rank:], dtype)

    def write(self, arrays: Arrays, info: Any, rows: Any = None) -> None:
        """Write the entries."""
        for name, path in self.paths.items():
            if (value := info.get(name)) is None:
                arrays[path][... if rows is None else rows] = 0
            else:
                put(arrays[path], value, self.who, path, rows)
                self.unseen.discard(name)

    def episode_ended(self, info: Any) -> None:
        """Name the entries that a whole episode has not had."""
        if unseen := sorted(self.unseen - {SUCCESS}):
            self.unseen.clear()
            warnings.warn(
                f"No step of an episode of {self.who} had {unseen} in its info, so zeros stand "
                f"there. The last step had {list(info)}.",
                stacklevel=1,
            )


class Metrics:
    """Numbers in `info` that are to be logged, and that no policy reads."""

    def __init__(self, names: Iterable[str], who: str) -> None:
        names = [names] if isinstance(names, str) else names
        self.paths: dict[str, KeyPath] = {name: (*METRICS, name) for name in names}
        self.who = who
        self.unseen = self.paths.keys() - {SUCCESS}

    def extend(self, spec: Composite) -> Composite:
        """`spec` with the entries added."""
        for path in self.paths.values():
            spec = spec.set(path, Unbounded(2, torch.float64))
        return spec

    def write(self, arrays: Arrays, *infos: Any) -> None:
        """Write the means over one env's `infos`, of which each agent has one."""
        for name, path in self.paths.items():
            found = [info[name] for info in infos if info.get(name) is not None]
            value = self._numbers(name, found).mean() if found else np.nan
            arrays[path][:] = (value, 1) if np.isfinite(value) else 0
            if found:
                self.unseen.discard(name)

    def episode_ended(self, info: Any) -> None:
        """Name the entries that a whole episode has not had, before a long run is spent."""
        unseen, self.unseen = sorted(self.unseen), set()
        warnings.warn(
            f"No step of an episode of {self.who} had {unseen} in its info, so there is nothing "
            f"to log yet. The last step had {list(info)}.",
            stacklevel=1,
        )

    def write_batch(self, arrays: Arrays, info: Any, rows: Any = None) -> None:
        """Write the `info` of a vector env, in which `_name` says which members gave `name`."""
        rows = ... if rows is None else rows
        for name, path in self.paths.items():
            if name not in info:
                arrays[path][rows] = 0
                continue
            values = self._numbers(name, info[name]).reshape(len(info[name]), -1).mean(1)
            came = np.isfinite(values) & info.get(f"_{name}", True)
            arrays[path][rows] = np.stack([np.where(came, values, 0), came], -1)

    def _numbers(self, name: str, values: Any) -> Any:
        try:
            return np.array(values, np.float64)
        except (TypeError, ValueError):
            raise TypeError(
                f"info[{name!r}] of {self.who} is {values[0]!r}, but only numbers can be logged. "
                "Leave it out of --info-metrics."
            ) from None


@dataclass(frozen=True)
class VelocityCost:
    """For `cost=`: 1 on each step of a MuJoCo task whose speed over the ground is above `limit`.

    >>> VelocityCost(3.2)({"x_velocity": -3.5}).item()
    1.0
    """

    limit: float

    def __post_init__(self) -> None:
        if not 0 <= self.limit < math.inf:
            raise ValueError(f"A speed limit is zero or more, but got {self.limit}.")

    def __call__(self, info: Mapping[str, Any]) -> Any:
        speed = np.hypot(info["x_velocity"], info.get("y_velocity", 0.0))
        return (speed > self.limit).astype(np.float32)


class Costs:
    """Writes each step's cost, from `info` or a sixth value. It is false if there is no cost."""

    def __init__(self, cost: Cost, who: str) -> None:
        if not (cost is None or isinstance(cost, bool | str) or callable(cost)):
            raise TypeError(
                f"cost is True, False, a key of info or a function of info, but got {cost!r}."
            )
        self.source, self.who = cost, who

    def __bool__(self) -> bool:
        return self.source not in (None, False)

    def rewards(self, dtype: torch.dtype) -> Composite:
        """The reward spec."""
        names = ["reward", "cost"] if self else ["reward"]
        return Composite(dict.fromkeys(names, Unbounded(1, dtype)))

    def explain(self, error: Exception) -> None:
        """Add the way out to what Gymnasium's wrappers raise for a step of six values."""
        if any(text in str(error) for text in ("(expected 5", "number of elements returned: 6")):
            error.add_note(_SIXTH)

    def split(self, step: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
        """Gymnasium's five values of a step, and a list of the sixth if there is one."""
        if len(step) != 5 and (len(step) != 6 or self.source is None):
            raise ValueError(
                f"A step of {self.who} returned {len(step)} values. Gymnasium's has five: "
                "observation, reward, terminated, truncated and info."
                + (f" {_SIXTH}" if len(step) == 6 else "")
            )
        observation, reward, *sixth, terminated, truncated, info = step
        return (observation, reward, terminated, truncated, info), sixth

    def write(self, arrays: Arrays, sixth: Sequence[Any], info: Any, rows: Any = None) -> None:
        """Write the cost, if there is one."""
        if self:
            value = sixth[0] if sixth and self.source in (True, "cost") else self._from(info)
            put(arrays[COST][..., 0], value, self.who, COST, rows)

    def _from(self, info: Any) -> Any:
        source = self.source
        try:
            return source(info) if callable(source) else info["cost" if source is True else source]
        except KeyError as error:
            raise KeyError(
                f"The cost needs info[{error}], but a step of {self.who} has {list(info)}."
                f"{suggest(str(error.args[0]), map(str, info))}"
            ) from error
