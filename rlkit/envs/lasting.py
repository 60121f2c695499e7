"""The state of an env that outlasts its episodes, and so fits any number of envs."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from rlkit.envs.layout import EnvSpecs
from rlkit.envs.state import Stateful, extra_state_key, state_without


def episode_keys(env: nn.Module) -> set[str]:
    """Where the `state_dict` of an env has its simulators and their running episodes."""
    parts = env.named_modules(remove_duplicate=False)
    return {extra_state_key(name) for name, part in parts if hasattr(part, "lost_episodes")}


def lasting_state(env: nn.Module) -> dict[str, Any]:
    """The weights, the statistics and the transforms. No simulator is asked."""
    return state_without(env, episode_keys(env))


def fitted_state(env: Stateful, saved: Mapping[str, Any]) -> dict[str, Any]:
    """What lasts of a saved state. All that has a row for each env stays the env's own."""
    own, skipped = lasting_state(env), episode_keys(env)
    fitted: Any = copy.copy(saved)  # It keeps the versions of the layers.
    for key in skipped:
        fitted.pop(key, None)
    for key in own.keys() & fitted.keys():
        ours, theirs = own[key], fitted[key]
        if isinstance(ours, Tensor) and isinstance(theirs, Tensor):
            rank = len(env.batch_size)
            has_rows = (
                ours.shape[:rank] == env.batch_size and ours.shape[rank:] == theirs.shape[rank:]
            )
            # A statistic of another shape is a misfit, even if it is as long as the batch.
            if has_rows and ours.shape != theirs.shape and ".moments." not in key:
                fitted[key] = ours
        elif isinstance(ours, dict) and isinstance(theirs, dict) and "state" in ours:
            fitted[key] = theirs | {"state": ours["state"]}
    return fitted


def saved_batch(saved: Mapping[str, Any], specs: EnvSpecs) -> torch.Size | None:
    """The batch of the env that gave `saved`, if it was running and had these observations."""
    extra = saved.get(extra_state_key(""))
    now = {tuple(p): value for p, value in extra.get("now", ())} if isinstance(extra, dict) else {}
    batches = {
        now[path].shape[: now[path].ndim - len(spec.shape)] if spec.fits_shape(now[path]) else None
        for path, spec in specs.flat.observed.items()
        if path in now
    }
    return batches.pop() if len(batches) == 1 else None
