"""Random actions, from an env's own stream."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from rlkit._keys import Path
from rlkit._tensordicts import Leaves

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
    for mask, choices in env.specs._choices.items():
        noise = torch.rand(root[mask].shape, generator=env._action_rng).to(env.device)
        actions.update(choices.best(noise + 2 * root[mask].bool(), env.batch_size))
    return actions


def random_log_prob(env: "EnvBase", row: Leaves, key: Path, like: Tensor) -> Tensor:
    """The log-density of the random actions that the log-probability at `key` stands for."""
    specs = env.specs
    beside = [path for path in specs._actions if path[: len(key) - 1] == key[:-1]]
    named = [path for path in beside if f"{path[-1]}_log_prob" == key[-1]]
    masked = {}
    for mask, choices in specs._choices.items():
        legal = iter(part.bool().sum(-1) for part in choices.split(row[mask], env.batch_size))
        for path, counts in choices.counts.items():
            masked[path] = -torch.stack([next(legal) for _ in counts], -1).clamp_min(1).log()
    total = torch.zeros_like(like)
    for path in named or beside:
        terms = masked[path] if path in masked else specs._actions[path]._rand_log_prob(row[path])
        total = total + terms.reshape(*total.shape, -1).sum(-1)
    return total if beside else like
