"""Where a simulator's cost comes from: a sixth value of its step, or its `info`."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from rlkit._keys import suggest
from rlkit.envs.adapters.codec import Arrays, put
from rlkit.envs.layout import COST
from rlkit.specs import Composite, Unbounded

Cost = bool | str | Callable[[Mapping[str, Any]], Any] | None
_SIXTH = "If a cost follows the reward, as in Safety-Gymnasium, pass cost=True, or --cost-key cost."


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
    """Writes the cost of each step. It is false if there is none."""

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
        return Composite(dict.fromkeys(["reward", "cost"][: 1 + bool(self)], Unbounded(1, dtype)))

    def take(self, arrays: Arrays, step: Any) -> Any:
        """Write the cost of a step, and return its five other values."""
        if len(step) < 5:
            raise self._miscounted(len(step))
        observation, reward, *sixth, terminated, truncated, info = step
        self.write(arrays, sixth, info)
        return observation, reward, terminated, truncated, info

    def _miscounted(self, count: int) -> ValueError:
        return ValueError(
            f"A step of {self.who} returned {count} values. Gymnasium's has five: observation, "
            f"reward, terminated, truncated and info. {_SIXTH if count == 6 else ''}".strip()
        )

    def explain(self, error: Exception) -> None:
        """Add the way out to what Gymnasium's wrappers raise for a step of six values."""
        if any(text in str(error) for text in ("(expected 5", "number of elements returned: 6")):
            error.add_note(_SIXTH)

    def write(self, arrays: Arrays, sixth: Sequence[Any], info: Any, rows: Any = None) -> None:
        """`sixth` is what the step returned between the reward and the flags."""
        if len(sixth) > 1 or (sixth and self.source is None):
            raise self._miscounted(5 + len(sixth))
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
