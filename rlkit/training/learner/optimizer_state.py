"""An optimiser's state as tensors and JSON values, and checks that a saved state fits."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

_ADVICE = "Build the learner with the same networks and optimiser as the one that was saved."


def optimizer_state(optimizer: Optimizer) -> dict[str, Any]:
    """`optimizer.state_dict()` with strings for keys and lists for tuples."""
    saved = optimizer.state_dict()
    return {
        "type": type(optimizer).__name__,
        "state": {str(index): dict(state) for index, state in saved["state"].items()},
        "param_groups": [
            {
                key: list(value) if isinstance(value, tuple) else value
                for key, value in group.items()
            }
            for group in saved["param_groups"]
        ],
    }


def to_torch_format(saved: Mapping[str, Any], optimizer: Optimizer) -> dict[str, Any]:
    """The inverse of `optimizer_state`. Raises unless the state is one of such an optimiser."""
    groups = optimizer.param_groups
    check_like(
        saved, {"type": None, "state": None, "param_groups": [None] * len(groups)}, "optimizer"
    )
    theirs = saved["type"], [len(group["params"]) for group in saved["param_groups"]]
    ours = type(optimizer).__name__, [len(group["params"]) for group in groups]
    if theirs != ours:
        raise ValueError(
            "The saved optimiser is {} with groups of {} parameters, but this one is {} with {}. "
            "{}".format(*theirs, *ours, _ADVICE)
        )
    parameters = [parameter for group in groups for parameter in group["params"]]
    for index, state in saved["state"].items():
        for name in ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "square_avg", "momentum_buffer"):
            if state.get(name) is not None:
                check_like(state[name], parameters[int(index)], f"optimizer.state.{index}.{name}")
    return {
        "state": {int(index): dict(state) for index, state in saved["state"].items()},
        "param_groups": [
            {
                key: tuple(new) if isinstance(old.get(key), tuple) else new
                for key, new in group.items()
            }
            for group, old in zip(saved["param_groups"], groups, strict=True)
        ],
    }


def check_like(saved: Any, expected: Any, name: str) -> None:
    """Raise unless `saved` has the keys, lengths and shapes of `expected`. None fits anything."""
    if isinstance(expected, Mapping):
        keys = set(saved) if isinstance(saved, Mapping) else set()
        if keys != set(expected):
            missing, extra = sorted(set(expected) - keys), sorted(keys - set(expected))
            raise ValueError(f"The saved {name} lacks {missing} and adds {extra}. {_ADVICE}")
        for key, value in expected.items():
            check_like(saved[key], value, f"{name}.{key}")
    elif isinstance(expected, list | Tensor):
        got, wanted = _describe(saved), _describe(expected)
        if got != wanted:
            raise ValueError(f"The saved {name} is {got}, but {wanted} is needed. {_ADVICE}")


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    return f"a list of {len(value)}" if isinstance(value, list) else repr(value)
