"""Random actions, from an env's own stream."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from rlkit._keys import Path
from rlkit._tensordicts import Leaves
from rlkit.specs import OneHot

if TYPE_CHECKING:
    from rlkit.envs.base import EnvBase


def draw_actions(env: "EnvBase", steps: int) -> Leaves:
    """`[steps, *batch, ...]` actions that take no notice of masks."""
    return {
        path: spec.rand((steps, *env.batch_size), generator=env._action_rng).to(env.device)
        for path, spec in env.specs._actions.items()
    }


def allowed(env: "EnvBase", actions: Leaves, root: Leaves) -> Leaves:
    """One step's `actions`, with each masked one drawn again from the choices that it has."""
    for path, mask in env.specs._masks.items():
        spec = env.specs._actions[path]
        noise = torch.rand(root[mask].shape, generator=env._action_rng).to(env.device)
        scores = noise + 2 * root[mask].bool()
        actions[path] = spec.project(scores if isinstance(spec, OneHot) else scores.argmax(-1))
    return actions


def random_log_prob(env: "EnvBase", row: Leaves, key: Path) -> Tensor:
    """The log-density of the random actions that the log-probability at `key` stands for."""
    beside = [path for path in env.specs._actions if path[: len(key) - 1] == key[:-1]]
    named = [path for path in beside if f"{path[-1]}_log_prob" == key[-1]]
    total = torch.zeros_like(row[key])
    for path in named or beside:
        if path in env.specs._masks:
            terms = -row[env.specs._masks[path]].bool().sum(-1).clamp_min(1).log()
        else:
            terms = env.specs._actions[path]._rand_log_prob(row[path])
        total = total + terms.reshape(*total.shape, -1).sum(-1)
    return total if beside else row[key]
