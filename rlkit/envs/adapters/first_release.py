"""Reading the state of a simulator that release 0.1 saved.

It holds attributes by the route to them, as in `("['env']['env']", "_np_random")`. Each value is
a number, a string or None, or else a tuple that starts with the name of its kind.
"""

import ast
import re
from collections import deque
from contextlib import suppress
from typing import Any

import numpy as np

from rlkit.envs.adapters.layers import Layer, generator_from, restore_ale


def is_first_release(state: Any) -> bool:
    """Whether release 0.1 wrote this state of a simulator."""
    return isinstance(state, dict) and state.get("kind") == "tape"


def upgraded(state: dict[str, Any], layers: list[Layer]) -> dict[str, Any]:
    """The state in today's form, if it is of release 0.1."""
    if not is_first_release(state):
        return state

    def declared(attributes: Any) -> dict[str, Any]:
        return {"attributes": attributes, "layers": [{}] * len(layers), "settings": {}}

    events = []
    for step, kind, content, rows in state["events"]:
        mask = None if rows is None else rows.numpy().astype(bool)
        events.append((step, kind, [content, None] if kind == "reset" else content, mask))
    return state | {
        "layers": [layer.name for layer in layers],
        "now": declared(state["attributes"]),
        "anchor": None if state["anchor"] is None else declared(state["anchor"]),
        "events": events,
        "actions": state["actions"].numpy(),
    }


def restore_attributes(env: Any, attributes: dict[tuple[Any, ...], Any]) -> None:
    """Write the generators and the plain data into `env`, its wrappers and what they hold."""
    for (owner, *route), (frozen, _) in attributes.items():
        # The first key is the adapter's own attribute. A place may be missing before a reset.
        with suppress(LookupError, TypeError, ValueError):
            *way, last = [*map(ast.literal_eval, re.findall(r"\[(.*?)\]", owner)[1:]), *route]
            holder = env
            for key in way:
                holder = _places(holder)[key]
            _write(holder, last, frozen)


def _places(holder: Any) -> Any:
    return holder if isinstance(holder, dict | list | tuple) else vars(holder)


def _write(holder: Any, key: Any, frozen: Any) -> None:
    places, kind = _places(holder), frozen[0] if type(frozen) is tuple else None
    if key == "<generators>":
        holder.set_attr("np_random", list(map(generator_from, _thaw(frozen))))
    elif kind == "ALEInterface":
        restore_ale(places[key], frozen[1].numpy().tobytes())
    elif kind == "Generator" and isinstance(dict(places).get(key), np.random.Generator):
        places[key].bit_generator.state = _thaw(frozen[1])
    else:
        places[key] = generator_from(_thaw(frozen[1])) if kind == "Generator" else _thaw(frozen)


def _thaw(frozen: Any) -> Any:
    """Plain data. A reference to another object is a `KeyError`."""
    if type(frozen) is not tuple:
        return frozen
    kind, *content = frozen
    if kind in ("array", "scalar"):
        array = np.frombuffer(content[2].numpy(), content[0]).reshape(content[1]).copy()
        return array if kind == "array" else array[()]
    if kind == "deque":
        return deque(map(_thaw, content[0]), content[1])
    return {"list": list, "tuple": tuple, "set": set, "dict": dict}[kind](map(_thaw, content[0]))
