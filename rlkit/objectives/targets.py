"""Moving a loss's target networks towards the networks that it trains."""

from typing import Any

import torch
from torch import Tensor, nn

from rlkit._tracing import is_tracing
from rlkit.modules.schedulable import Schedulable
from rlkit.objectives.base import LossModule


def _check_pair(online: nn.Module, target: nn.Module) -> None:
    """Refuse a pair whose update would do nothing, or would undo the training."""
    ours, theirs = list(online.parameters()), list(target.parameters())
    name = type(online).__name__
    if ours and set(ours) == set(theirs):
        raise ValueError(
            f"In target_pairs(), a {name} and its target have the very same weights, so the target "
            "cannot lag. Make it with deepcopy(network).requires_grad_(False)."
        )
    if any(p.requires_grad for p in theirs) and not any(p.requires_grad for p in ours):
        raise ValueError(
            f"In target_pairs(), a frozen {name} has a target that is trained, which each update "
            "would pull back. The order is (network, target)."
        )


class TargetUpdater(Schedulable):
    """Call `step()` after the optimiser and before `loss.advance()`, as the `Learner` does.

    Its `state_dict` holds its own settings and counters. The targets are saved with the loss.
    """

    loss: LossModule

    def __init__(self, loss: LossModule) -> None:
        super().__init__()
        pairs = loss.target_pairs() if isinstance(loss, LossModule) else []
        if not pairs:
            raise TypeError(
                f"{type(self).__name__} needs a loss with target networks, such as SACLoss, "
                f"but got a {type(loss).__name__}. A LossModule of your own lists them in "
                "target_pairs()."
            )
        for pair in pairs:
            _check_pair(*pair)
        vars(self)["loss"] = loss  # Not a submodule, or its weights would be saved twice.
        loss._has_updater = True
        online, target = (nn.ModuleList(side) for side in zip(*pairs, strict=True))
        self._online, self._target = list(online.parameters()), list(target.parameters())
        # Buffers are looked up on each step, since moving a module replaces them.
        saved = online.state_dict(keep_vars=True)
        self._buffer_places: list[tuple[Any, Any, str]] = []
        for name, _ in online.named_buffers():
            if name in saved:
                owner, _dot, leaf = name.rpartition(".")
                place = online.get_submodule(owner), target.get_submodule(owner), leaf
                self._buffer_places.append(place)

    def step(self) -> None:
        """Update the targets, unless the loss is in a phase that leaves them alone."""
        if self.loss.moves_targets:
            with torch.no_grad():
                self._move()

    def _join_targets(self) -> None:
        """Move this updater's own tensors to the targets' device."""
        if self._target:
            self.to(self._target[0].device)

    def _buffer_pairs(self) -> list[tuple[Tensor, Tensor]]:
        return [(getattr(a, name), getattr(b, name)) for a, b, name in self._buffer_places]

    def _move(self) -> None:
        raise NotImplementedError


class SoftUpdate(TargetUpdater):
    """Polyak averaging: `target += tau * (online - target)`. Buffers are copied outright."""

    tau: Tensor

    def __init__(self, loss: LossModule, *, tau: float = 0.005) -> None:
        super().__init__(loss)
        self._schedulable(tau=tau, at_most=1)
        self._join_targets()

    def _move(self) -> None:
        tau = self.tau
        for online, target in zip(self._online, self._target, strict=True):
            target.lerp_(online, tau)
        for source, copy in self._buffer_pairs():
            copy.copy_(source)


class HardUpdate(TargetUpdater):
    """Copies weights and buffers on every `period`-th step."""

    steps: Tensor

    def __init__(self, loss: LossModule, *, period: int = 1000) -> None:
        super().__init__(loss)
        if period < 1 or period != int(period):
            raise ValueError(f"period must be a whole number of updates, but got {period}.")
        self.period = int(period)
        self.register_buffer("steps", torch.zeros((), dtype=torch.int64))
        self._join_targets()

    def _move(self) -> None:
        due = self.steps.add_(1) % self.period == 0
        if not is_tracing() and due.is_cpu and not due:  # Here alone is it free to look.
            return
        for online, target in (
            *zip(self._online, self._target, strict=True),
            *self._buffer_pairs(),
        ):
            target.copy_(online.where(due, target))
