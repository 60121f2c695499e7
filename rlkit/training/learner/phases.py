"""The phases of a loss and of the losses that it holds."""

from collections.abc import Hashable
from typing import Any

from torch import nn

from rlkit.objectives import LossModule
from rlkit.objectives.targets import losses_in


class Phases:
    """Reads and advances them. Any module may have a `phase` and an `advance()` of its own."""

    def __init__(self, loss: nn.Module) -> None:
        self.losses = losses_in(loss)
        # `torch.compile` passes both attributes on from the loss that it wraps.
        advance: Any = getattr(loss, "advance", None)
        is_own = not isinstance(getattr(advance, "__self__", None), LossModule)
        self._own_advance = advance if is_own else None
        self._phased: list[Any] = [*self.losses, *[loss] * (is_own and hasattr(loss, "phase"))]

    def now(self) -> Hashable:
        """A value that differs between any two phases."""
        return tuple([each.phase for each in self._phased])

    def advance(self) -> None:
        """Count an update once in each loss, whether or not its holder passes the call on."""
        before = [loss.updates for loss in self.losses]
        if self._own_advance is not None:
            self._own_advance()
        for loss, updates in zip(self.losses, before, strict=True):
            if loss.updates == updates:
                loss.advance()

    @property
    def only_count(self) -> bool:
        """Whether `advance` runs no code of a user's, which might change anything."""
        methods = (getattr(loss.advance, "__func__", None) for loss in self.losses)
        return self._own_advance is None and all(each is LossModule.advance for each in methods)

    def unchanged_for(self, most: int) -> int:
        """How many updates from now on, up to `most`, have the present phases."""
        for loss in self.losses:
            most = loss.updates_in_phase(most)
        return most
