"""Moving a loss's target networks towards the networks that it trains."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rlkit._tracing import is_tracing
from rlkit.modules import Schedulable
from rlkit.objectives.base import LossModule
from rlkit.objectives.wiring import ONLINE_OF

Pairs = list[tuple[Tensor, Tensor]]
"""Tensors of the trained networks, each with its counterpart in a target."""


class TargetUpdater(Schedulable):
    """Call `step()` after the optimiser and before `loss.advance()`, as the `Learner` does.

    A subclass writes `move`, and keeps its settings and counters in buffers, which its `state_dict`
    saves. The targets are saved with the loss. `rlkit.testing.check_target_updater` checks it.

    Args:
        loss: A `LossModule`, or a module that holds some. Each one's targets follow its own phases.

    Attributes:
        weights: Every pair of a trained weight and its target.
    """

    loss: nn.Module
    # The loss's count of updates when a `Learner` that was not given this updater took it on.
    adopted_at: int | None = None

    def __init__(self, loss: nn.Module) -> None:
        super().__init__()
        self._groups = target_groups(loss) if isinstance(loss, nn.Module) else []
        if not self._groups:
            raise TypeError(
                f"{type(self).__name__} needs a loss with target networks, such as SACLoss, "
                f"but got a {type(loss).__name__}. A LossModule of your own makes them with "
                "add_targets(), or lists them in target_pairs()."
            )
        self.weights = tuple(pair for group in self._groups for pair in group.weights)
        self.register_constants(loss=loss)  # Not a submodule, or its weights would be saved twice.
        self._losses = [each for group in self._groups for each in group.losses]
        for each in self._losses:
            vars(each)["last_updater"] = self
            ONLINE_OF.update({target: online for online, target in each.target_pairs()})

    def step(self) -> None:
        """Update the targets, unless their loss is in a phase that leaves them alone."""
        if self.adopted_at is not None:
            adopted_at, self.adopted_at = self.adopted_at, None
            if count_updates(self.loss) != adopted_at:
                return  # The Learner has just made this step, and leaves the next to the caller.
        weights: Pairs = []
        buffers: Pairs = []
        for group in self._groups:
            if all(loss.moves_targets for loss in group.losses):
                weights += group.weights
                # Buffers are looked up on each step, since moving a module replaces them.
                buffers += [(getattr(*ours), getattr(*theirs)) for ours, theirs in group.buffers]
        for loss in self._losses:
            if loss.check_targets:
                loss.check_targets = False
        if weights or buffers:
            with torch.no_grad():
                self.move(weights, buffers)

    def move(self, weights: Pairs, buffers: Pairs) -> None:
        """Change the second tensor of each `(online, target)` pair in place.

        `buffers` are those that are saved, such as batch norm's statistics. Some are integers.
        """
        raise NotImplementedError

    def _any_weight(self) -> Tensor | None:
        return self.weights[0][1] if self.weights else None


class SoftUpdate(TargetUpdater):
    """Polyak averaging: `target += tau * (online - target)`. Buffers are copied outright."""

    tau: Tensor

    def __init__(self, loss: nn.Module, *, tau: float = 0.005) -> None:
        super().__init__(loss)
        if tau == 0:
            raise ValueError("tau must be above 0, or the targets would never move.")
        self.register_settings(tau=tau, at_most=1)

    def move(self, weights: Pairs, buffers: Pairs) -> None:
        tau = self.tau
        for online, target in weights:
            target.lerp_(online, tau)
        for online, target in buffers:
            target.copy_(online)


class HardUpdate(TargetUpdater):
    """Copies weights and buffers on every `period`-th step."""

    period: int
    steps: Tensor

    def __init__(self, loss: nn.Module, *, period: int = 1000) -> None:
        super().__init__(loss)
        rests = (type(each).moves_targets is not LossModule.moves_targets for each in self._losses)
        if len(self._groups) > 1 and any(rests):
            raise ValueError(
                "HardUpdate has one counter, but some of these targets rest in phases in which "
                "others move, so they could miss every copy. Use SoftUpdate."
            )
        self.register_counts(period=period)
        self.register_buffer("steps", torch.zeros((), dtype=torch.int64))

    def move(self, weights: Pairs, buffers: Pairs) -> None:
        due = self.steps.add_(1) % self.period == 0
        if not is_tracing() and due.is_cpu and not due:  # Here alone is it free to look.
            return
        for online, target in weights + buffers:
            target.copy_(online.where(due, target))


class EMAUpdate(SoftUpdate):
    """An exponential moving average of the weights after each update, as a `target_updater`.

    It is corrected for its start as Adam's moments are, so the initial weights never count and no
    warm-up is needed.
    """

    decay: Tensor
    total: Tensor

    def __init__(self, loss: nn.Module, *, decay: float = 0.995) -> None:
        super().__init__(loss, tau=1.0)
        if not 0 <= decay < 1:
            raise ValueError(f"decay must be at least 0 and below 1, but got {decay}.")
        self.register_settings(decay=decay, at_most=1)
        self.register_constants(tau=self.tau)  # Each step works it out from `decay`.
        self.register_buffer("total", torch.zeros(()))

    def move(self, weights: Pairs, buffers: Pairs) -> None:
        self.tau.copy_(self.total.mul_(self.decay).add_(1).reciprocal())
        super().move(weights, buffers)


class TargetGroup(NamedTuple):
    """Targets that move whenever all of `losses` let them."""

    losses: tuple[LossModule, ...]
    weights: tuple[tuple[Tensor, Tensor], ...]
    buffers: tuple[tuple[tuple[nn.Module, str], tuple[nn.Module, str]], ...]


def losses_in(module: nn.Module) -> list[LossModule]:
    """`module` if it is a loss, and all that it holds, each before those that it holds."""
    return [each for each in module.modules() if isinstance(each, LossModule)]


def count_updates(module: nn.Module) -> int:
    """A number that grows whenever a loss in `module` advances."""
    return sum(loss.updates for loss in losses_in(module))


def target_groups(module: nn.Module) -> list[TargetGroup]:
    """The targets of all losses in `module`, by the losses that list them. Each is there once."""
    listed_by: dict[tuple[nn.Module, nn.Module], list[LossModule]] = {}
    for loss in losses_in(module):
        for online, target in loss.target_pairs():
            listed_by.setdefault((online, target), []).append(loss)
    groups: dict[tuple[LossModule, ...], tuple[list[Any], list[Any]]] = {}
    seen: set[Any] = set()
    for (online, target), losses in listed_by.items():
        _check_pair(online, target)
        weights, buffers = groups.setdefault(tuple(losses), ([], []))
        weights += _new_pairs(online.parameters(), target.parameters(), seen)
        buffers += _new_pairs(_saved_buffers(online), _saved_buffers(target), seen)
    return [TargetGroup(losses, tuple(w), tuple(b)) for losses, (w, b) in groups.items()]


def _new_pairs(ours: Iterable[Any], theirs: Iterable[Any], seen: set[Any]) -> list[Any]:
    """The pairs whose target is not yet `seen`. Networks may share a layer, which moves once."""
    pairs = [pair for pair in zip(ours, theirs, strict=True) if pair[1] not in seen]
    seen.update(target for _, target in pairs)
    return pairs


def _saved_buffers(network: nn.Module) -> list[tuple[nn.Module, str]]:
    return [
        (layer, name)
        for layer in network.modules()
        for name, _ in layer.named_buffers(recurse=False)
        if name not in layer._non_persistent_buffers_set  # noqa: SLF001
    ]


def _check_pair(online: nn.Module, target: nn.Module) -> None:
    """Refuse a pair whose update would do nothing, mix up weights or undo the training."""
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
    same_buffers = len(_saved_buffers(online)) == len(_saved_buffers(target))
    if not same_buffers or [p.shape for p in ours] != [p.shape for p in theirs]:
        raise ValueError(
            f"A {name} and its target differ in their weights or buffers. Add layers, weight norm "
            "and the like to a network before building the loss."
        )
