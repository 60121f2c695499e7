"""What lets a run get past a failure: its last good weights, and settings that have changed."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from rlkit.modules import Schedulable
from rlkit.training.learner.learner import Learner

# A failed update changes nothing, but the one before it may have wrecked the weights. They count
# as wrecked if the largest has grown by this factor, until they have lasted this many updates.
_GROWTH, _PROBATION = 100, 1000


class LastGood:
    """A copy of the tensors of a learner's loss, as they were after a recent turn."""

    def __init__(self, learner: Learner) -> None:
        self._learner = learner
        self._weights = [weight.detach() for weight in learner.loss.parameters()]
        self._tensors = [*self._weights, *learner.loss.buffers()]
        self._copy(self._largest())

    def keep(self) -> None:
        """Take the present state as good, unless it looks wrecked."""
        largest = self._largest()
        if largest <= self._limit or self._learner.updates > self._updates + _PROBATION:
            self._copy(largest)

    def go_back(self, *, only_if_wrecked: bool) -> None:
        """Put the copy in place of the present state."""
        wrecked = not self._largest() <= self._limit  # A NaN is wrecked too.
        if wrecked or not only_if_wrecked:
            for tensor, kept in zip(self._tensors, self._kept, strict=True):
                tensor.copy_(kept)
        if wrecked:  # Huge moments would stall the updates for long.
            for optimizer in _optimizers(self._learner):
                optimizer.state.clear()

    def _copy(self, largest: float) -> None:
        self._kept = [tensor.clone() for tensor in self._tensors]
        self._limit, self._updates = _GROWTH * max(1.0, largest), self._learner.updates

    def _largest(self) -> float:
        device = self._weights[0].device
        return float(torch.cat([each.flatten().to(device) for each in self._weights]).abs().max())


def stored_settings(learner: Learner) -> dict[str, float]:
    """The settings that a learner's state holds, such as rates and coefficients, by name."""
    return {name: float(holder[key]) for name, holder, key in _places(learner)}


def change_settings(learner: Learner, values: dict[str, float], parts: Iterable[Any]) -> None:
    """Give some of those new values, which a scheduler among `parts` then starts from."""
    for name, holder, key in _places(learner):
        if name in values and isinstance(holder[key], Tensor):
            holder[key].fill_(values[name])
        elif name in values:
            holder[key] = values[name]
    for part in parts:
        if isinstance(part, LRScheduler) and hasattr(part, "base_lrs"):
            part.base_lrs = [group["initial_lr"] for group in part.optimizer.param_groups]


def _places(learner: Learner) -> Iterator[tuple[str, dict[str, Any], str]]:
    """The name of each such number, a dict that holds it, and its key there."""
    groups = (group for each in _optimizers(learner) for group in each.param_groups)
    holders = {f"group {index}": group for index, group in enumerate(groups)}
    for prefix, root in ("loss", learner.loss), ("updater", learner.target_updater):
        if not isinstance(root, nn.Module):
            continue
        for name, module in root.named_modules(prefix=prefix):
            if isinstance(module, Schedulable):
                holders[name] = dict(module.named_buffers(recurse=False))
    for name, holder in holders.items():
        for key, value in holder.items():
            is_scalar = isinstance(value, Tensor) and value.is_floating_point() and not value.ndim
            if is_scalar or isinstance(value, float):
                yield f"{name}.{key}", holder, key


def _optimizers(learner: Learner) -> list[Optimizer]:
    optimizer = learner.optimizer
    return [optimizer] if isinstance(optimizer, Optimizer) else list(optimizer)
