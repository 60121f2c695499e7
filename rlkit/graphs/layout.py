"""Checks that tensors look like those that a graph was made for, cheap enough for every call."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rlkit._torch import TensorGuards, identity

Strides = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Geometry:
    """Where the elements of a traced tensor lie. Tensors that alias have the same `storage`."""

    storage: int
    offset: int
    shape: tuple[int, ...]
    strides: Strides
    dtype: torch.dtype
    is_plain: bool
    """Whether it is an array of real numbers on the CPU."""

    @classmethod
    def of(cls, tensor: Tensor) -> "Geometry":
        if tensor.layout != torch.strided:
            return cls(0, 0, tuple(tensor.shape), (0,) * tensor.ndim, tensor.dtype, False)
        plain = tensor.device.type == "cpu" and not (tensor.is_complex() or tensor.is_neg())
        storage, offset = identity(tensor.untyped_storage()), int(tensor.storage_offset())
        return cls(storage, offset, tuple(tensor.shape), tensor.stride(), tensor.dtype, plain)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


def is_weight(tensor: Tensor) -> bool:
    """Whether autograd and optimisers know this tensor by its identity."""
    return isinstance(tensor, nn.Parameter) or (tensor.requires_grad and tensor.is_leaf)


def describe(tensor: Tensor) -> tuple[Any, ...]:
    """All that a trace may depend on, short of the values."""
    return tensor.shape, tensor.dtype, tensor.device, tensor.requires_grad and tensor.is_leaf


def dense_strides(tensor: Tensor) -> Strides:
    """The strides of a copy: those of `tensor` itself, unless it has gaps or is expanded."""
    return tensor.stride() if tensor.is_contiguous() else torch.empty_like(tensor).stride()


def with_strides(tensor: Tensor, strides: Strides) -> Tensor:
    """`tensor` if its memory is laid out that way, or else a copy that is."""
    if tensor.stride() == strides or all(
        size == 1 or a == b
        for size, a, b in zip(tensor.shape, tensor.stride(), strides, strict=True)
    ):
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor.detach())


def overlap(a: Tensor, b: Tensor) -> bool:
    """Whether the stretches of memory that two tensors span have a byte in common."""

    def end(tensor: Tensor) -> int:
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        return tensor.data_ptr() + (last + 1) * tensor.element_size()

    if a.is_meta or a.device != b.device or not (a.numel() and b.numel()):
        return False
    return a.data_ptr() < end(b) and b.data_ptr() < end(a)


class Layout:
    """The shapes, dtypes and devices of a list of tensors, and their strides if asked.

    `exact(*tensors)` is one call into C++. It is true only if they fit and none is listed twice.
    """

    def __init__(self, examples: Sequence[Tensor], *, strided: bool = False) -> None:
        self._descriptions = [describe(example) for example in examples]
        self._strides = [example.stride() for example in examples]
        self.exact = TensorGuards(
            *examples,
            dynamic_dims_sizes=[list(example.shape) for example in examples],
            dynamic_dims_strides=[
                [
                    step if strided and size > 1 else None
                    for size, step in zip(example.shape, example.stride(), strict=True)
                ]
                for example in examples
            ],
        ).check

    def fits(self, tensors: Sequence[Any]) -> bool:
        """Whether `tensors` are like the examples, strides aside."""
        return self.exact(*tensors) or self._descriptions == [
            isinstance(tensor, Tensor) and describe(tensor) for tensor in tensors
        ]

    def conform(self, tensors: Sequence[Any]) -> Sequence[Tensor] | None:
        """`tensors`, copied where their strides differ, or None if they do not fit."""
        if self.exact(*tensors):
            return tensors
        return list(map(with_strides, tensors, self._strides)) if self.fits(tensors) else None
