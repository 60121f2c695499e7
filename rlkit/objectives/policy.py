"""A stochastic actor's distribution over the rows of a batch."""

from typing import Any

import torch
from tensordict.nn import TensorDictSequential
from torch import Tensor, nn

from rlkit._keys import show
from rlkit._tensordicts import read
from rlkit.modules import (
    Distribution,
    Normal,
    StochasticActor,
    TanhNormal,
)
from rlkit.modules.operators import scratch
from rlkit.objectives.calls import acting_if, quick_inputs, run_stages, stages_of
from rlkit.objectives.rows import Rows

# A ratio beyond e^20 means nothing, and an infinite one would turn a zero gradient to NaN.
_LARGEST_LOG_RATIO = 20.0


class Policy:
    """π(· | s) for each row, from a `StochasticActor` or any module with `get_dist`.

    Log-probabilities and entropies are `[*rows]`, whoever wrote the distribution.

    Args:
        actor: The actor, or a chain that holds it.
        rows: The batch.
        at_next: Take π(· | s′), for a target. It implies `as_acting`.
        as_acting: Dropout and batch norm behave as they did when the action was drawn, which a
            ratio to the stored log-probability needs.

    Attributes:
        dist: The distribution itself.
    """

    def __init__(
        self, actor: nn.Module, rows: Rows, *, at_next: bool = False, as_acting: bool = False
    ) -> None:
        stages = stages_of(actor)
        while stages and not hasattr(stages[-1], "get_dist"):
            stages.pop()
        if not stages:
            raise TypeError(f"A Policy needs a stochastic actor, not a {type(actor).__name__}.")
        self._head, self._rows, self._key = stages[-1], rows, rows.declared("action")
        inputs = quick_inputs(actor, rows, at_next, writes=False)
        with acting_if(actor, at_next or as_acting):
            self.dist = self._head.get_dist(run_stages(stages[:-1], inputs))

    def draw(self) -> tuple[Any, Tensor]:
        """An action, reparameterised where possible, and its log-probability."""
        dist = self.dist
        if isinstance(dist, Distribution):
            action, log_prob = dist.draw()
        else:
            action = dist.rsample() if dist.has_rsample else dist.sample()
            log_prob = dist.log_prob(action)
        return action, self._checked(log_prob)

    def draw_many(self, n: int) -> tuple[Tensor, Tensor]:
        """`n` continuous actions per row and their log-probabilities, along a new first axis."""
        dist = self.dist
        if type(dist) in (Normal, TanhNormal):
            action, log_prob = dist.repeat(n).draw()
        elif isinstance(dist, Distribution):
            action, log_prob = map(torch.stack, zip(*[dist.draw() for _ in range(n)], strict=True))
        else:
            action = dist.rsample((n,))
            log_prob = dist.log_prob(action)
        return action, self._summed(log_prob, leading=1)

    def log_prob(self) -> Tensor:
        """The log-probability of the stored action."""
        if isinstance(self._head, StochasticActor):
            return self._checked(self._head.score(self.dist, self._rows.batch, self._key))
        action, dist = self._rows.get(self._key), self.dist
        if isinstance(dist, torch.distributions.Distribution):
            shape = dist.batch_shape + dist.event_shape
            if action.shape != shape:
                raise ValueError(
                    f"{show(self._key)} has shape {tuple(action.shape)}, but the actor's actions "
                    f"have shape {tuple(shape)}."
                )
        return self._checked(dist.log_prob(action))

    def old_log_prob(self) -> Tensor:
        """The log-probability that was stored with the action."""
        key = self._rows.locate(self._rows.declared("sample_log_prob", "action_log_prob"))
        return self._rows.check_shape(self._summed(read(self._rows.batch, key).detach()), key)

    def log_ratio(self) -> Tensor:
        """log π(a | s) - log π_old(a | s) of the stored action. It is zero in ignored rows."""
        log_ratio = self._rows.zero_ignored(self.log_prob() - self.old_log_prob())
        return log_ratio.clamp_max(_LARGEST_LOG_RATIO)

    def entropy(self) -> Tensor:
        """The entropy, or an estimate from one sample where it has no closed form."""
        if type(self.dist).entropy is torch.distributions.Distribution.entropy:
            return -self.draw()[1]
        try:
            return self._checked(self.dist.entropy())
        except NotImplementedError:
            return -self.draw()[1]

    def kl_from_old(self) -> Tensor | None:
        """KL(π_old ‖ π) in closed form, or None if the batch lacks the old parameters."""
        head, batch = self._head, self._rows.batch
        if isinstance(head, StochasticActor):
            return head.stored_kl(self.dist, batch) if head.return_params else None
        last: Any = head[-1] if isinstance(head, TensorDictSequential) else head
        if any(batch.get(key, None) is None for key in last.in_keys):
            return None
        old = last.get_dist(scratch(batch).select(*last.in_keys).detach())
        try:
            if isinstance(old, Distribution):
                return self._summed(old.kl(self.dist))
            return self._summed(torch.distributions.kl_divergence(old, self.dist))
        except NotImplementedError:
            return None

    def _checked(self, x: Tensor) -> Tensor:
        return self._rows.check_shape(self._summed(x), self._key)

    def _summed(self, x: Tensor, leading: int = 0) -> Tensor:
        """Sum over the action dimensions that a bare `torch.distributions.Normal` leaves."""
        rank = leading + len(self._rows.shape)
        if x.ndim <= rank or isinstance(self._head, StochasticActor):
            return x
        return x.flatten(rank).sum(-1)
