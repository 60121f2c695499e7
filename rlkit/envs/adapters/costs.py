"""Where a simulator's cost comes from: a sixth value of its step, or its `info`."""

import dis
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from rlkit._keys import suggest
from rlkit.envs.adapters.codec import put
from rlkit.envs.arrays import Arrays
from rlkit.envs.layout import COST
from rlkit.specs import Composite, Unbounded

Cost = bool | str | Callable[[Mapping[str, Any]], Any] | None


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

    def write(self, arrays: Arrays, sixth: Sequence[Any], info: Any, rows: Any = None) -> None:
        """`sixth` is what the step returned between the reward and the flags."""
        if len(sixth) > 1 or (sixth and self.source is None):
            raise ValueError(
                f"A step of {self.who} returned {5 + len(sixth)} values. Gymnasium's has five. If "
                "a cost follows the reward, as in Safety-Gymnasium, pass cost=True."
            )
        if self:
            value = sixth[0] if sixth and self.source is True else self._from(info)
            target = arrays[COST][..., 0]
            value = np.asarray(value)
            value = value.reshape(()) if not target.ndim and value.size == 1 else value
            put(target, value, self.who, COST, rows)

    def _from(self, info: Any) -> Any:
        source = self.source
        try:
            return source(info) if callable(source) else info["cost" if source is True else source]
        except KeyError as error:
            raise KeyError(
                f"The cost needs info[{error}], but a step of {self.who} has {list(info)}."
                f"{suggest(str(error.args[0]), map(str, info))}"
            ) from error


def returns_six(env: Any) -> bool:
    """Whether the outermost `step` that builds its result builds one of six values.

    This reads the code, because trying a step would move the caller's env.
    """
    while env is not None:
        code = getattr(type(env).step, "__code__", None)
        instructions = pairwise(dis.get_instructions(code)) if code else ()
        for made, then in instructions:
            if made.opname == "BUILD_TUPLE" and then.opname == "RETURN_VALUE":
                return made.arg == 6
        env = vars(env).get("env")
    return False
