"""A check that an object resumes from a checkpoint."""

import tempfile
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from rlkit.testing.assertions import require
from rlkit.training import load, read_checkpoint, save


def check_checkpoint(make: Callable[[], Any], use: Callable[[Any], Any]) -> None:
    """Raise `AssertionError` unless an object that is saved and loaded goes on exactly.

    It also checks the hooks `held_state`, `check_state` and `lost_episodes`, if there are any.

    Args:
        make: Builds a new object.
        use: Advances an object, and returns tensors, numbers or TensorDicts that show its state.

    >>> def step(counter):
    ...     return counter.weight.data.add_(1).item()
    >>> check_checkpoint(lambda: torch.nn.Linear(1, 1), step)
    """
    first, second = make(), make()
    use(first)
    with tempfile.TemporaryDirectory() as folder:
        save(folder, part=first)  # It takes `held_state()`, if there is such a hook.
        saved = _plain(read_checkpoint(folder)["part"])
        require(saved == _plain(first.state_dict()), "What was saved differs from state_dict().")
        if hasattr(second, "check_state"):
            before = _plain(second.state_dict())
            second.check_state(first.state_dict())
            require(before == _plain(second.state_dict()), "check_state() changed the object.")
            try:
                second.check_state({"not a part of any state": None})
            except Exception:
                pass
            else:
                raise AssertionError("check_state() accepted a state that is not the object's.")
        random = torch.get_rng_state()
        expected = [_plain(use(first)) for _ in range(2)]
        load(folder, part=second)
        torch.set_rng_state(random)  # A network alone does not restore it.
    if not hasattr(second, "lost_episodes") or second.lost_episodes() is None:
        require(
            [_plain(use(second)) for _ in range(2)] == expected,
            "The loaded object does not go on as the saved one did. state_dict() must hold all "
            "that use() changes, and load_state_dict() must restore it.",
        )


def _plain(value: Any) -> Any:
    """A copy that `==` compares by value, with NaN equal to itself."""
    if isinstance(value, Mapping | TensorDictBase):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return repr(value.tolist() if isinstance(value, torch.Tensor | np.ndarray) else value)
