"""Random actions, from a stream of the env's own."""

import torch
from torch import Tensor

from rlkit._devices import send
from rlkit._keys import ASIDE, KeyPath
from rlkit._tensordicts import Leaves
from rlkit.envs.layout import IS_INIT, FlatSpecs
from rlkit.envs.state import seeded_by_entropy
from rlkit.specs import Spec, bounds, is_numeric


class RandomActions:
    """Draws the actions of a batch of envs, on the CPU so that a seed means one thing anywhere."""

    _graph_ignore = ("log_probs",)

    def __init__(self, specs: FlatSpecs, batch_size: torch.Size) -> None:
        self.specs, self.batch_size = specs, batch_size
        self.rng = seeded_by_entropy(torch.device("cpu"))
        # Most often all actions are equally likely, so one step's log-probabilities serve for all.
        self.is_uniform = not specs.masks and all(map(_is_uniform, specs.actions.values()))
        self.log_probs: dict[tuple[KeyPath, torch.Size], Tensor] = {}

    def draw(self, steps: int, device: torch.device) -> Leaves:
        """`[steps, *batch, ...]` actions that take no notice of masks."""
        return {
            path: send(spec.rand((steps, *self.batch_size), generator=self.rng), device)
            for path, spec in self.specs.actions.items()
        }

    def legal(self, actions: Leaves, root: Leaves) -> Leaves:
        """One step's `actions`, with each masked one drawn again from the choices that it has."""
        for key, choices in self.specs.masks.items():
            noise = send(torch.rand(root[key].shape, generator=self.rng), root[key].device)
            # The noise is below 1, so every legal choice scores above every other.
            actions.update(choices.best(noise + 2 * root[key].bool(), self.batch_size))
        return actions

    def rescore(self, steps: Leaves) -> None:
        """Replace a policy's log-probabilities by those of the random actions that were taken."""
        for path in steps:
            if path[-1].endswith("_log_prob") and not self._is_the_envs(path):
                like, usual = steps[path], tuple(name for name in path if name != ASIDE)
                log_prob = self.log_probs.get((path, like.shape))
                if log_prob is None:
                    log_prob = self._log_prob(steps, usual, like)
                if self.is_uniform and log_prob is not like:
                    self.log_probs[path, like.shape] = log_prob
                steps[path] = log_prob.to(like, copy=True)

    def _is_the_envs(self, path: KeyPath) -> bool:
        return (path[1:] if path[0] == "next" else path) in self.specs.outcome

    def _log_prob(self, steps: Leaves, key: KeyPath, like: Tensor) -> Tensor:
        """The log-density of the actions that the log-probability at `key` stands for."""
        actions, shape = self.specs.actions, steps[IS_INIT].shape[:-1]
        beside = [path for path in actions if path[: len(key) - 1] == key[:-1]]
        named = [path for path in beside if f"{path[-1]}_log_prob" == key[-1]]
        masked = {}
        for mask, choices in self.specs.masks.items():
            legal = iter(part.bool().sum(-1) for part in choices.split(steps[mask], shape))
            for path, counts in choices.counts.items():
                masked[path] = -torch.stack([next(legal) for _ in counts], -1).clamp_min(1).log()
        total = torch.zeros_like(like)
        for path in named or beside:
            terms = masked[path] if path in masked else actions[path].rand_log_prob(steps[path])
            total = total + terms.reshape(*total.shape, -1).sum(-1)
        return total if beside else like


def _is_uniform(spec: Spec) -> bool:
    return not is_numeric(spec) or bool(torch.stack(bounds(spec)).isfinite().all())
