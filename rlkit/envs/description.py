"""An env's specs as JSON, and an env that is nothing but its specs."""

from dataclasses import asdict
from typing import Any, NoReturn

import numpy as np
import torch

from rlkit.envs.base import EnvBase
from rlkit.envs.layout import DoneGroup, EnvSpecs, Foreign
from rlkit.envs.stepper import Stepper
from rlkit.specs.columns import columns_from_json
from rlkit.specs.serial import spec_from_json, spec_to_json, to_json

_COLUMNS = ("observation_columns", "action_columns")
_SPACES = {
    "Box": ("low", "high", "shape", "dtype"),
    "Discrete": ("n", "start"),
    "MultiDiscrete": ("nvec", "start", "dtype"),
    "MultiBinary": ("n",),
}


class DescribedEnv(EnvBase):
    """Has the specs of an env that is not there. Policies can be built for it, but not run."""

    def __init__(
        self, specs: EnvSpecs, num_envs: int = 1, device: torch.device | str = "cpu"
    ) -> None:
        self._setup(
            AbsentStepper("DescribedEnv", specs, torch.Size([num_envs]), torch.device(device))
        )


class AbsentStepper(Stepper):
    """Stands in for envs that cannot be stepped here."""

    why = "A DescribedEnv has only specs. Make the real env to run a policy in it."

    def reset(self, *_: object, **__: object) -> NoReturn:
        raise RuntimeError(self.why)

    step = reset


def describe(env: EnvSpecs) -> dict[str, Any]:
    """What a policy needs to know of an env, as JSON values."""
    foreign = env.foreign
    columns = {name: list(map(vars, getattr(foreign, name, ()))) for name in _COLUMNS}
    return {
        "observation": spec_to_json(env.observation.exclude(*env.reported)),
        "action": spec_to_json(env.action),
        "reward": spec_to_json(env.reward),
        "done_groups": [asdict(group) for group in env.done_groups],
        "action_masks": list(env.action_masks.items()),
        "action_space": foreign and _from_space(foreign.action_space),
        "agents": foreign and foreign.agents,
        "found_mask": foreign and foreign.found_mask,
        "from_info": foreign and list(foreign.from_info.items()),
        **{name: listed for name, listed in columns.items() if listed},
    }


def specs_from(described: dict[str, Any]) -> EnvSpecs:
    """The inverse of `describe`."""
    groups = [
        DoneGroup(**each | {"key": tuple(each["key"]), "shape": tuple(each["shape"])})
        for each in described["done_groups"]
    ]
    foreign = None
    if space := described["action_space"]:
        from_info = {tuple(path): name for path, name in described.get("from_info", ())}
        columns = (columns_from_json(described.get(name, ())) for name in _COLUMNS)
        agents, found_mask = described["agents"], described["found_mask"]
        foreign = Foreign(_to_space(space), agents, found_mask, from_info, *columns)
    return EnvSpecs(
        spec_from_json(described["observation"]),
        spec_from_json(described["action"]),
        spec_from_json(described["reward"]),
        done_groups=tuple(groups),
        action_masks={tuple(action): tuple(mask) for action, mask in described["action_masks"]},
        foreign=foreign,
    )


def _from_space(space: Any) -> dict[str, Any]:
    from gymnasium import spaces

    if isinstance(space, spaces.Dict):
        return {"Dict": [[key, _from_space(part)] for key, part in space.items()]}
    if isinstance(space, spaces.Tuple):
        return {"Tuple": list(map(_from_space, space))}
    kind = next(name for name in _SPACES if isinstance(space, getattr(spaces, name)))
    return {kind: {name: to_json(getattr(space, name)) for name in _SPACES[kind]}}


def _to_space(described: dict[str, Any]) -> Any:
    from gymnasium import spaces

    ((kind, content),) = described.items()
    if kind == "Dict":
        return spaces.Dict([(key, _to_space(part)) for key, part in content])
    if kind == "Tuple":
        return spaces.Tuple(map(_to_space, content))
    fields = {name: content[name] for name in _SPACES[kind]}
    for side in fields.keys() & {"low", "high"}:
        fields[side] = np.array(fields[side], fields["dtype"]).reshape(fields["shape"])
    return getattr(spaces, kind)(**fields)
