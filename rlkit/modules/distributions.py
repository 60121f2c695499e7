"""Action distributions that cost little eagerly and trace.

They validate nothing, and take their noise from `torch.randn` and `torch.rand` on the global
generator. `event_dims` counts the trailing dimensions of one action, over which log-probabilities
and entropies are summed.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from rlkit._keys import KeyPath

_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
# Finite, so that a probability of zero times its logarithm is zero, in gradients too.
LOG_ZERO = -1e9


class Distribution(torch.distributions.Distribution, ABC):
    """What actors and losses need of a distribution over actions.

    It is one of torch's too, so it serves as a `distribution_class` in tensordict's modules.

    For a distribution of your own, write `draw` and `log_prob`, which sum over the action's last
    dimension, and set `num_params`. `StochasticActor(net, spec, YourClass)` then cuts the net's
    output into that many pieces of the action's shape, and calls `YourClass(*pieces, low, high)`.
    `rlkit.testing.check_distribution` checks it.

    Attributes:
        num_params: How many numbers the net gives for each element of the action.
        has_rsample: Whether draws carry gradients, which SAC needs.
    """

    num_params: ClassVar[int | None] = None
    has_rsample = True

    def __init__(self) -> None:
        """Skips torch's bookkeeping and validation."""

    @abstractmethod
    def draw(self, random: bool = True) -> tuple[Any, Tensor]:
        """A sample, or else the mode, and its log-probability. Continuous ones carry gradients."""

    @abstractmethod
    def log_prob(self, value: Any) -> Tensor:
        """The log-probability of an action."""

    def entropy(self) -> Tensor:
        """The entropy, or an estimate from one sample where it has no closed form."""
        return -self.draw()[1]

    def kl(self, other: Self) -> Tensor:
        """KL(self ‖ other), for a distribution of the same kind."""
        raise NotImplementedError(f"{type(self).__name__} has no closed-form KL divergence.")

    def rsample(self, sample_shape: Sequence[int] = ()) -> Any:
        """Samples, along new first dimensions, that carry gradients if they are continuous."""
        if not sample_shape:
            return self.draw()[0]
        return torch.stack([self.rsample(sample_shape[1:]) for _ in range(sample_shape[0])])

    def sample(self, sample_shape: Sequence[int] = ()) -> Any:
        """Samples without gradients."""
        with torch.no_grad():
            return self.rsample(sample_shape)

    @property
    def batch_shape(self) -> torch.Size:
        """The shape of a log-probability."""
        return self.draw(False)[1].shape

    @property
    def event_shape(self) -> torch.Size:
        """The shape of one action."""
        action, log_prob = self.draw(False)
        return action.shape[log_prob.ndim :]

    def __repr__(self) -> str:
        return f"{type(self).__name__}(batch_shape={tuple(self.batch_shape)})"

    @property
    def mode(self) -> Any:
        """The action to take when not exploring."""
        return self.draw(False)[0]

    @property
    def deterministic_sample(self) -> Any:
        """The mode, under the name that tensordict's probabilistic modules look for."""
        return self.mode


def _sum(x: Tensor, event_dims: int) -> Tensor:
    return x.sum(tuple(range(-event_dims, 0))) if event_dims else x


class Normal(Distribution):
    """Independent Gaussians. A caller that has `log_scale` at hand can spare its computation.

    >>> Normal(torch.zeros(2), torch.ones(2)).log_prob(torch.zeros(2))
    tensor(-1.8379)
    """

    def __init__(
        self, loc: Tensor, scale: Tensor, *, event_dims: int = 1, log_scale: Tensor | None = None
    ) -> None:
        self.loc, self.scale, self.event_dims = loc, scale, event_dims
        self.log_scale = scale.log() if log_scale is None else log_scale

    def draw(self, random: bool = True) -> tuple[Tensor, Tensor]:
        action, each = _draw_each(self, random)
        return action, _sum(each, self.event_dims)

    def log_prob(self, value: Tensor) -> Tensor:
        _check_action(value, self.loc.shape)
        return _sum(_log_density(self, (value - self.loc) / self.scale), self.event_dims)

    def entropy(self) -> Tensor:
        each = self.log_scale + (0.5 + _HALF_LOG_2PI)
        return _sum(each.expand_as(self.loc), self.event_dims)

    @property
    def mean(self) -> Tensor:
        """The same as the mode."""
        return self.loc

    def kl(self, other: "Normal") -> Tensor:
        ratio, shift = self.scale / other.scale, (self.loc - other.loc) / other.scale
        return _sum(0.5 * (ratio.square() + shift.square() - 1) - ratio.log(), self.event_dims)

    def repeat(self, n: int) -> "Normal":
        """`n` independent copies, along a new first dimension."""
        loc = self.loc.expand(n, *self.loc.shape)
        return Normal(loc, self.scale, event_dims=self.event_dims, log_scale=self.log_scale)


def _draw_each(normal: Normal, random: bool) -> tuple[Tensor, Tensor]:
    """A draw, and the log-density of each of its elements."""
    loc = normal.loc
    make = torch.randn if random else torch.zeros
    noise = make(loc.shape, dtype=loc.dtype, device=loc.device)
    return torch.addcmul(loc, normal.scale, noise), _log_density(normal, noise)


def _log_density(normal: Normal, noise: Tensor) -> Tensor:
    """The log-density of each element, from its standardised value."""
    return torch.addcmul(-_HALF_LOG_2PI - normal.log_scale, noise, noise, value=-0.5)


class TanhNormal(Distribution):
    """Gaussians squashed by tanh and rescaled to lie between `low` and `high`.

    A draw is scored from its value before the tanh, which stays exact where the tanh saturates.

    >>> action, log_prob = TanhNormal(torch.tensor([20.0]), torch.tensor([0.1])).draw(False)
    >>> action, round(log_prob.item(), 3)
    (tensor([1.]), 39.997)
    """

    def __init__(
        self,
        loc: Tensor,
        scale: Tensor,
        low: float | Tensor = -1.0,
        high: float | Tensor = 1.0,
        *,
        event_dims: int = 1,
        log_scale: Tensor | None = None,
    ) -> None:
        self.normal = Normal(loc, scale, event_dims=event_dims, log_scale=log_scale)
        self.low, self.high = (
            bound.to(loc.dtype) if isinstance(bound, Tensor) else loc.new_full((), bound)
            for bound in (low, high)
        )

    def draw(self, random: bool = True) -> tuple[Tensor, Tensor]:
        return self.draw_with_pre_tanh(random)[:2]

    def draw_with_pre_tanh(self, random: bool = True) -> tuple[Tensor, Tensor, Tensor]:
        """As `draw`, followed by the value before the tanh."""
        pre_tanh, each = _draw_each(self.normal, random)
        return squash(pre_tanh, self.low, self.high), self._correct(each, pre_tanh), pre_tanh

    def log_prob(self, value: Tensor, pre_tanh: Tensor | None = None) -> Tensor:
        """The log-probability of an action, which is finite at the bounds too.

        `pre_tanh` is used wherever it does lead to `value`. Elsewhere the tanh is inverted.
        """
        _check_action(value, self.normal.loc.shape)
        span = self.high - self.low
        inverted = 0.5 * ((value - self.low) / span).logit(1e-6)
        if pre_tanh is not None:
            error = (squash(pre_tanh.to(span.dtype), self.low, self.high) - value).abs()
            inverted = pre_tanh.where(error <= 1e-5 * span + 1e-6 * value.abs(), inverted)
        normal = self.normal
        return self._correct(_log_density(normal, (inverted - normal.loc) / normal.scale), inverted)

    def kl(self, other: "TanhNormal") -> Tensor:
        return self.normal.kl(other.normal)

    def repeat(self, n: int) -> "TanhNormal":
        """`n` independent copies, along a new first dimension."""
        many = self.normal.repeat(n)
        options: dict[str, Any] = {"event_dims": many.event_dims, "log_scale": many.log_scale}
        return TanhNormal(many.loc, many.scale, self.low, self.high, **options)

    def _correct(self, each: Tensor, u: Tensor) -> Tensor:
        """Subtract the logarithm of the slope: `log(2 span) + 2 u - 2 softplus(2 u)`."""
        span = self.high - self.low
        each = (each - (span + span).log()).add(u, alpha=-2).add(F.softplus(u, beta=2), alpha=4)
        return _sum(each, self.normal.event_dims)


def squash(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """`tanh(x)` rescaled to the bounds, in a form that rounding cannot push beyond them."""
    return torch.lerp(low, high, (x + x).sigmoid())


class MaskedCategorical(Distribution):
    """A choice among the last dimension of `logits`, and only where `mask` is true if given.

    Actions are indices of type `dtype`, or one-hot vectors with `one_hot`. `event_dims` counts the
    dimensions before the last that hold separate choices of one action. Drawing from logits that
    are NaN raises.

    Attributes:
        LOG_ZERO: The logit of a choice that is masked.

    >>> MaskedCategorical(torch.tensor([9.0, 1.0, 2.0]), torch.tensor([False, True, True])).mode
    tensor(2)
    """

    LOG_ZERO: ClassVar[float] = LOG_ZERO
    has_rsample = False

    def __init__(
        self,
        logits: Tensor,
        mask: Tensor | None = None,
        *,
        event_dims: int = 0,
        one_hot: bool = False,
        dtype: torch.dtype = torch.int64,
    ) -> None:
        if mask is not None:
            logits = logits.where(mask.bool(), LOG_ZERO)
        self.logits = logits.log_softmax(-1).clamp_min(LOG_ZERO)
        self.event_dims, self.one_hot, self.dtype = event_dims, one_hot, dtype

    @property
    def probs(self) -> Tensor:
        """The probability of each choice. `logits` holds their logarithms."""
        return self.logits.exp()

    def draw(self, random: bool = True) -> tuple[Tensor, Tensor]:
        scores = self.logits.detach()
        index, log_prob = choose(with_gumbel_noise(scores) if random else scores, self.logits)
        action = to_one_hot(index, scores.shape[-1]) if self.one_hot else index
        return action.to(self.dtype), _sum(log_prob, self.event_dims)

    def log_prob(self, value: Tensor) -> Tensor:
        _check_action(value, self.logits.shape if self.one_hot else self.logits.shape[:-1])
        index = value.long().argmax(-1) if self.one_hot else value.long()
        return _sum(pick(self.logits, index), self.event_dims)

    def entropy(self) -> Tensor:
        return -_sum(self.probs * self.logits, self.event_dims + 1)

    def kl(self, other: "MaskedCategorical") -> Tensor:
        return _sum(self.probs * (self.logits - other.logits), self.event_dims + 1)


def with_gumbel_noise(logits: Tensor) -> Tensor:
    """Scores whose highest is a sample from `logits`."""
    unit = torch.rand(logits.shape, dtype=logits.dtype, device=logits.device)
    return logits - unit.clamp_min(1e-30).log().neg().log()  # An exact 0 would veto a choice.


def choose(scores: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """The index of each row's highest score, and `values` there. A NaN among the scores raises."""
    best, index = scores.max(-1)
    # An index out of range fails in compiled code too, and needs no look at a value on the host.
    index = index.masked_fill(best.isnan(), scores.shape[-1])
    try:
        return index, pick(values, index)
    except RuntimeError as error:
        raise ValueError(
            "The scores of the actions are NaN. The policy's weights or inputs are not finite."
        ) from error


def to_one_hot(index: Tensor, n: int) -> Tensor:
    """Boolean one-hot vectors. Unlike `F.one_hot`, it reads no value on the host."""
    return index.unsqueeze(-1) == torch.arange(n, device=index.device)


def pick(values: Tensor, index: Tensor) -> Tensor:
    """`values[..., index]`, row by row."""
    return values.gather(-1, index.unsqueeze(-1)).squeeze(-1)


class Joint(Distribution):
    """Independent distributions over several keys. An action is a mapping from those keys."""

    def __init__(self, parts: Mapping[KeyPath, Distribution]) -> None:
        self.parts = parts

    def rsample(self, sample_shape: Sequence[int] = ()) -> Any:
        return {key: part.rsample(sample_shape) for key, part in self.parts.items()}

    def draw(self, random: bool = True) -> tuple[dict[KeyPath, Tensor], Tensor]:
        draws = {key: part.draw(random) for key, part in self.parts.items()}
        log_prob = total([log_prob for _, log_prob in draws.values()])
        return {key: action for key, (action, _) in draws.items()}, log_prob

    def log_prob(self, value: Any) -> Tensor:
        return total([part.log_prob(value[key]) for key, part in self.parts.items()])

    def entropy(self) -> Tensor:
        return total([part.entropy() for part in self.parts.values()])

    def kl(self, other: "Joint") -> Tensor:
        return total([part.kl(other.parts[key]) for key, part in self.parts.items()])


def total(terms: list[Tensor]) -> Tensor:
    """The sum of one or more tensors."""
    return sum(terms[1:], terms[0])


def _check_action(action: Tensor, shape: torch.Size) -> None:
    if action.shape != shape:
        raise ValueError(
            f"The action has shape {tuple(action.shape)}, but the policy's actions have shape "
            f"{tuple(shape)}. Store actions as the action spec describes them."
        )
