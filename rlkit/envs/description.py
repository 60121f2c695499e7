"""An env's specs as JSON, and an env that is nothing but its specs."""

from dataclasses import asdict
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from rlkit import specs
from rlkit.envs.base import EnvBase
from rlkit.envs.layout import DoneGroup, EnvSpecs, Foreign
from rlkit.envs.stepper import Stepper
from rlkit.specs import Composite

_LEAVES = {
    name: getattr(specs, name)
    for name in ("Binary", "Bounded", "Categorical", "MultiCategorical", "OneHot", "Unbounded")
}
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
    return {
        "observation": _from_spec(env.observation.exclude(*env.reported)),
        "action": _from_spec(env.action),
        "reward": _from_spec(env.reward),
        "done_groups": [asdict(group) for group in env.done_groups],
        "action_masks": list(env.action_masks.items()),
        "action_space": foreign and _from_space(foreign.action_space),
        "agents": foreign and foreign.agents,
        "found_mask": foreign and foreign.found_mask,
        "from_info": foreign and list(foreign.from_info.items()),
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
        foreign = Foreign(_to_space(space), described["agents"], described["found_mask"], from_info)
    return EnvSpecs(
        _to_spec(described["observation"]),
        _to_spec(described["action"]),
        _to_spec(described["reward"]),
        done_groups=tuple(groups),
        action_masks={tuple(action): tuple(mask) for action, mask in described["action_masks"]},
        foreign=foreign,
    )


def _from_spec(spec: Any) -> dict[str, Any]:
    if isinstance(spec, Composite):
        entries = {name: _from_spec(inner) for name, inner in spec.items()}
        return {"kind": "Composite", "shape": list(spec.shape), "entries": entries}
    kind = next(name for name, leaf in _LEAVES.items() if isinstance(spec, leaf))
    fields = {name.lstrip("_"): _json(value) for name, value in vars(spec).items()}
    return {"kind": kind, **fields}


def _to_spec(described: dict[str, Any]) -> Any:
    kind, fields = described["kind"], {k: v for k, v in described.items() if k != "kind"}
    if kind == "Composite":
        entries = {name: _to_spec(inner) for name, inner in fields["entries"].items()}
        return Composite(entries, shape=fields["shape"])
    fields["dtype"] = dtype = getattr(torch, fields["dtype"])
    for side in fields.keys() & {"low", "high"}:
        fields[side] = np.array(fields[side], float if dtype.is_floating_point else int)
    return _LEAVES[kind](**fields)


def _from_space(space: Any) -> dict[str, Any]:
    from gymnasium import spaces

    if isinstance(space, spaces.Dict):
        return {"Dict": [[key, _from_space(part)] for key, part in space.items()]}
    if isinstance(space, spaces.Tuple):
        return {"Tuple": list(map(_from_space, space))}
    kind = next(name for name in _SPACES if isinstance(space, getattr(spaces, name)))
    return {kind: {name: _json(getattr(space, name)) for name in _SPACES[kind]}}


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


def _json(value: Any) -> Any:
    """A field as JSON, in which an infinity is a string. A tensor of equal elements is one."""
    if isinstance(value, torch.dtype | np.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, Tensor):
        value = (value.double() if value.is_floating_point() else value).numpy()
        value = value.flat[0] if value.size and (value == value.flat[0]).all() else value
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, list | tuple):
        return [_json(item) for item in value]
    return str(value) if isinstance(value, float) and not np.isfinite(value) else value
