"""What the specs of single tensors have in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor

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
        return torch.zeros(to_size(batch) + self.shape, dtype=self.dtype, device=device)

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
