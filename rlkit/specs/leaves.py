"""The specs of single tensors, and the ranges of their values."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor

from rlkit._devices import held, send, widened
from rlkit._numbers import whole

Shape = int | Sequence[int]
Device = torch.device | str | None


def to_size(shape: Shape) -> torch.Size:
    """Spell a shape as a `torch.Size`. A lone number is one dimension."""
    size = torch.Size([int(shape)] if isinstance(shape, int | np.integer) else map(int, shape))
    if any(length < 0 for length in size):
        raise ValueError(f"A shape cannot hold a negative length, but got {tuple(size)}.")
    return size


class Immutable:
    """Refuses assignment, so that envs, transforms and modules can share an instance."""

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"Specs are immutable: build a new one rather than set {name!r}.")

    def __deepcopy__(self, memo: dict[int, object]) -> "Immutable":
        return self


class Spec(Immutable, ABC):
    """The shape, dtype and range of one tensor. Methods accept any leading batch dimensions."""

    shape: torch.Size
    dtype: torch.dtype

    def __init__(self, shape: Shape, dtype: torch.dtype, **fields: Any) -> None:
        if not isinstance(dtype, torch.dtype):
            raise TypeError(f"dtype must be a torch dtype such as torch.float32, not {dtype!r}.")
        vars(self).update(fields, shape=to_size(shape), dtype=dtype)

    def rand(
        self, batch: Shape = (), *, generator: Generator | None = None, device: Device = None
    ) -> Tensor:
        """A random `[*batch, *shape]` value: uniform where the range is finite."""
        if device is None and generator is not None:
            device = generator.device
        return self._rand(to_size(batch) + self.shape, generator=generator, device=device)

    def zero(self, batch: Shape = (), *, device: Device = None) -> Tensor:
        """Zeros of shape `[*batch, *shape]`, whether or not zero is in range."""
        return torch.zeros(
            to_size(batch) + self.shape, dtype=held(self.dtype, device), device=device
        )

    def is_in(self, value: Tensor) -> bool:
        """Whether `value` has this dtype, ends in this shape and is in range. NaN never is."""
        fits = isinstance(value, Tensor) and value.dtype == self.dtype and self.fits_shape(value)
        return fits and bool(self.in_range(value).all())

    def project(self, value: Tensor) -> Tensor:
        """The nearest value in range, as a new tensor of this dtype."""
        if not self.fits_shape(value):
            raise ValueError(f"Shape {tuple(value.shape)} does not end in the shape of {self}.")
        value = self._project(value)
        if value.is_floating_point() and not self.dtype.is_floating_point:
            value = value.round()
        return value.to(self.dtype)

    @abstractmethod
    def in_range(self, value: Tensor) -> Tensor:
        """Which elements of `value` are in range. Unlike `is_in`, it can be traced."""

    @abstractmethod
    def _rand(self, shape: tuple[int, ...], **where: Any) -> Tensor: ...

    @abstractmethod
    def rand_log_prob(self, value: Tensor) -> Tensor:
        """The log-density of `value` under `rand`, as terms that are still to be summed."""

    @abstractmethod
    def _project(self, value: Tensor) -> Tensor: ...

    def fits_shape(self, value: Tensor) -> bool:
        """Whether the shape of `value` ends in this shape."""
        extra = value.ndim - len(self.shape)
        return extra >= 0 and value.shape[extra:] == self.shape

    def __eq__(self, other: object) -> bool:
        return (
            type(other) is type(self)
            and (self.shape, self.dtype) == (other.shape, other.dtype)
            and all(
                torch.equal(mine, theirs) if isinstance(mine, Tensor) else mine == theirs
                for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True)
            )
        )

    def __hash__(self) -> int:
        return hash((type(self), self.shape, self.dtype))

    def __repr__(self) -> str:
        fields = (f"{name.lstrip('_')}={brief(value)}" for name, value in vars(self).items())
        return f"{type(self).__name__}({', '.join(fields)})"


def brief(value: object) -> str:
    """A field of a spec in a message: one number if all its elements are equal."""
    if isinstance(value, Tensor):
        distinct = value.unique()
        if len(distinct) == 1:
            return str(distinct.numpy()[0])
        return np.array2string(value.numpy(), separator=", ", threshold=8).replace("\n", "")
    return str(tuple(value) if isinstance(value, torch.Size) else value)


def _spread(name: str, value: Any, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """A private copy of `value`, broadcast to `shape`."""
    tensor = value.detach().cpu() if isinstance(value, Tensor) else torch.tensor(np.array(value))
    if not dtype.is_floating_point and not tensor.isfinite().all():
        raise ValueError(f"{name} must be finite for {dtype}.")
    try:
        return tensor.to(dtype).expand(shape).clone(memory_format=torch.contiguous_format)
    except RuntimeError:
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}, which does not broadcast to {tuple(shape)}."
        ) from None


class Unbounded(Spec):
    """Any finite value.

    >>> Unbounded(3).zero((2,)).shape
    torch.Size([2, 3])
    """

    def __init__(self, shape: Shape = (), dtype: torch.dtype = torch.float32) -> None:
        super().__init__(shape, dtype)

    def in_range(self, value: Tensor) -> Tensor:
        return value.isfinite()

    def _rand(self, shape: tuple[int, ...], **where: Any) -> Tensor:
        if self.dtype.is_floating_point:
            return torch.randn(shape, dtype=self.dtype, **where)
        return torch.randint(2 if self.dtype == torch.bool else 128, shape, **where).to(self.dtype)

    def rand_log_prob(self, value: Tensor) -> Tensor:
        if self.dtype.is_floating_point:
            return -0.5 * (value.square() + math.log(2 * math.pi))
        return _uniform(2 if self.dtype == torch.bool else 128, value)

    def _project(self, value: Tensor) -> Tensor:
        return value.clone()


class Bounded(Spec):
    """Values from `low` to `high`, both included. A bound may be infinite.

    >>> Bounded(-1.0, 1.0, (2,)).project(torch.tensor([0.5, 3.0]))
    tensor([0.5000, 1.0000])
    """

    _low: Tensor
    _high: Tensor

    def __init__(
        self, low: Any, high: Any, shape: Shape | None = None, dtype: torch.dtype = torch.float32
    ) -> None:
        if shape is None:
            shape = np.broadcast_shapes(np.shape(low), np.shape(high))
        size = to_size(shape)
        low, high = _spread("low", low, size, dtype), _spread("high", high, size, dtype)
        if not (low <= high).all():
            raise ValueError(f"low ({brief(low)}) must not exceed high ({brief(high)}).")
        super().__init__(size, dtype, _low=low, _high=high)

    @property
    def low(self) -> Tensor:
        """The lower bound of each element."""
        return self._low.clone()

    @property
    def high(self) -> Tensor:
        """The upper bound of each element."""
        return self._high.clone()

    def in_range(self, value: Tensor) -> Tensor:
        low, high = send(self._low, value.device), send(self._high, value.device)
        return (value >= low) & (value <= high) & value.isfinite()

    def _rand(self, shape: tuple[int, ...], **where: Any) -> Tensor:
        unit = torch.rand(shape, dtype=held(torch.float64, where["device"]), **where)
        low, high = (bound.to(unit.device, unit.dtype) for bound in (self._low, self._high))
        if not self.dtype.is_floating_point:
            return (low + unit * (high - low + 1)).floor().minimum(high).to(self.dtype)
        value = low * (1 - unit) + high * unit
        if not math.isfinite((high - low).sum()):
            # Along an infinite side, an exponential or logistic tail stands in for the uniform.
            tail = -(-unit).log1p()
            value = torch.where(
                low.isfinite(),
                torch.where(high.isfinite(), value, low + tail),
                torch.where(high.isfinite(), high - tail, unit.logit(1e-12)),
            )
        return value.clamp(low, high).to(self.dtype)

    def rand_log_prob(self, value: Tensor) -> Tensor:
        low, high = (widened(send(bound, value.device)) for bound in (self._low, self._high))
        width = high - low if self.dtype.is_floating_point else high - low + 1
        flat = -width.log()
        logistic = -2 * (2 * (value / 2).cosh()).log()
        return torch.where(
            low.isfinite(),
            torch.where(high.isfinite(), flat.where(high > low, 0.0), low - value),
            torch.where(high.isfinite(), value - high, logistic),
        ).float()

    def _project(self, value: Tensor) -> Tensor:
        return value.maximum(send(self._low, value.device)).minimum(send(self._high, value.device))


class Categorical(Spec):
    """An index from 0 to `n - 1`.

    `start` is the number by which a Gymnasium space knows index 0. Tensors always hold
    indices, and adapters shift them.

    >>> Categorical(3).is_in(torch.tensor([0, 2])), Categorical(3).is_in(torch.tensor(3))
    (True, False)
    """

    n: int
    start: int

    def __init__(
        self, n: int, shape: Shape = (), dtype: torch.dtype = torch.int64, *, start: int = 0
    ) -> None:
        super().__init__(shape, dtype, n=whole("n", n), start=int(start))

    def in_range(self, value: Tensor) -> Tensor:
        return (value >= 0) & (value <= self.n - 1)

    def _rand(self, shape: tuple[int, ...], **where: Any) -> Tensor:
        return torch.randint(self.n, shape, **where).to(self.dtype)

    def rand_log_prob(self, value: Tensor) -> Tensor:
        return _uniform(self.n, value)

    def _project(self, value: Tensor) -> Tensor:
        return value.clamp(0, self.n - 1)


def _uniform(choices: int, like: Tensor) -> Tensor:
    return torch.full(like.shape, -math.log(choices), device=like.device)


class MultiCategorical(Spec):
    """Indices that each have their own number of choices. `start` is as in `Categorical`.

    >>> MultiCategorical([2, 5]).project(torch.tensor([4, 4]))
    tensor([1, 4])
    """

    _nvec: Tensor
    _start: Tensor

    def __init__(
        self,
        nvec: Any,
        shape: Shape | None = None,
        dtype: torch.dtype = torch.int64,
        *,
        start: Any = 0,
    ) -> None:
        size = to_size(np.shape(nvec) if shape is None else shape)
        nvec = _spread("nvec", nvec, size, torch.int64)
        if (nvec < 1).any():
            raise ValueError(f"Every entry of nvec must be at least 1, but got {brief(nvec)}.")
        super().__init__(size, dtype, _nvec=nvec, _start=_spread("start", start, size, torch.int64))

    @property
    def nvec(self) -> Tensor:
        """The number of choices of each element."""
        return self._nvec.clone()

    @property
    def start(self) -> Tensor:
        """The number by which a Gymnasium space knows index 0 of each element."""
        return self._start.clone()

    def in_range(self, value: Tensor) -> Tensor:
        return (value >= 0) & (value < send(self._nvec, value.device))

    def _rand(self, shape: tuple[int, ...], **where: Any) -> Tensor:
        unit = torch.rand(shape, dtype=held(torch.float64, where["device"]), **where)
        return (unit * self._nvec.to(unit.device)).to(self.dtype)

    def rand_log_prob(self, value: Tensor) -> Tensor:
        return -send(self._nvec, value.device).log().expand_as(value)

    def _project(self, value: Tensor) -> Tensor:
        return value.clamp_min(0).minimum(send(self._nvec, value.device) - 1)


class OneHot(Spec):
    """One of `n` choices, as a vector with a single one. `shape` ends in `n`.

    >>> OneHot(3).project(torch.tensor([0.1, 0.7, 0.2]))
    tensor([False,  True, False])
    """

    n: int

    def __init__(self, n: int, shape: Shape | None = None, dtype: torch.dtype = torch.bool) -> None:
        super().__init__(n if shape is None else shape, dtype, n=whole("n", n))
        if self.shape[-1:] != (n,):
            raise ValueError(f"The shape of OneHot({n}) must end in {n}, not {tuple(self.shape)}.")

    def in_range(self, value: Tensor) -> Tensor:
        return ((value == 0) | (value == 1)) & (value.sum(-1, keepdim=True) == 1)

    def _rand(self, shape: tuple[int, ...], **where: Any) -> Tensor:
        return self.encode(torch.randint(self.n, (*shape[:-1], 1), **where))

    def rand_log_prob(self, value: Tensor) -> Tensor:
        return _uniform(self.n, value[..., 0])

    def _project(self, value: Tensor) -> Tensor:
        return self.encode(widened(value).argmax(-1, keepdim=True))

    def encode(self, index: Tensor) -> Tensor:
        """The vectors of `[..., 1]` indices."""
        return (index == torch.arange(self.n, device=index.device)).to(self.dtype)


class Binary(Spec):
    """Independent zeros and ones.

    >>> Binary(2).project(torch.tensor([0.2, 0.9]))
    tensor([False,  True])
    """

    def __init__(self, shape: Shape = (), dtype: torch.dtype = torch.bool) -> None:
        super().__init__(shape, dtype)

    def in_range(self, value: Tensor) -> Tensor:
        return (value == 0) | (value == 1)

    def _rand(self, shape: tuple[int, ...], **where: Any) -> Tensor:
        return torch.randint(2, shape, **where).to(self.dtype)

    def rand_log_prob(self, value: Tensor) -> Tensor:
        return _uniform(2, value)

    def _project(self, value: Tensor) -> Tensor:
        return value.clamp(0, 1)


_HUGE = 1e18  # A bound of this size stands for none, as the limits of float32 and int64 do.


def is_numeric(spec: Spec) -> bool:
    """Whether its values are amounts, as opposed to choices or flags.

    >>> is_numeric(Bounded(0, 9, (), torch.int64)), is_numeric(Categorical(10))
    (True, False)
    """
    return isinstance(spec, Bounded | Unbounded) and spec.dtype != torch.bool


def bounds(spec: Spec) -> tuple[Tensor, Tensor]:
    """The lowest and the highest value of each element. Without bounds, they are infinite floats.

    >>> bounds(Categorical(3))
    (tensor(0), tensor(2))
    """
    zero = spec.zero()
    if isinstance(spec, Bounded):
        return spec.low, spec.high
    if isinstance(spec, Categorical | MultiCategorical):
        return zero, zero + ((spec.n if isinstance(spec, Categorical) else spec.nvec) - 1)
    if is_numeric(spec):
        return zero - math.inf, zero + math.inf
    return zero, torch.ones_like(zero)


def action_bounds(spec: Spec) -> tuple[Tensor, Tensor]:
    """The bounds of a numeric action in float64, infinite where a huge one only stands for none.

    >>> [bound.item() for bound in action_bounds(Bounded(0.0, 3e38))]
    [0.0, inf]
    """
    if not isinstance(spec, Bounded):
        return spec.zero().double() - math.inf, spec.zero().double() + math.inf
    huge = 2**31 - 1 if spec.dtype == torch.int32 else _HUGE
    low, high = spec.low.double(), spec.high.double()
    return low.where(low > -huge, -math.inf), high.where(high < huge, math.inf)


def between(low: Tensor, high: Tensor, dtype: torch.dtype) -> Spec:
    """The spec of values from `low` to `high`, where NaN stands for no bound."""
    if dtype == torch.bool:
        return Binary(low.shape)
    if low.is_floating_point():
        low, high = low.where(~low.isnan(), -math.inf), high.where(~high.isnan(), math.inf)
    finite = torch.stack([low.isfinite(), high.isfinite()])
    if finite.any() if dtype.is_floating_point else finite.all():
        return Bounded(low, high, dtype=dtype)
    return Unbounded(low.shape, dtype)
