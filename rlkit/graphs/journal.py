"""Undo whatever a call did to tensors, Python values and random generators."""

import random
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlkit._torch import DispatchMode, schema_of, tree_leaves
from rlkit.graphs.schemas import written_by
from rlkit.graphs.state import State

LARGEST_COPY = 1 << 26  # Bytes. A larger tensor is copied only where and when it is written.


def generator_state(generator: Any) -> Any:
    """The state of a torch, NumPy or Python generator."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return (getattr(generator, "get_state", None) or generator.getstate)()


def _rewind(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (getattr(generator, "set_state", None) or generator.setstate)(state)


class Journal(DispatchMode):
    """Remembers `state` and the generators as they are now.

    While it is entered, it also notes the tensors and generators that operators change, so that
    even those that no walk has found can be put back.
    """

    def __init__(self, state: State) -> None:
        super().__init__()
        self._state = state
        self._values: list[tuple[Tensor, Tensor]] = []
        self._fresh: set[int] = set()  # storages that the call itself made, which need no undoing
        self._aliases = [tensor.detach() for tensor in state.tensors]  # to undo `x.data = y`
        self.keep(tensor for tensor in state.tensors if tensor.nbytes <= LARGEST_COPY)
        self.generators = {"torch": torch.default_generator, "numpy.random": np.random}
        self.generators |= {"random": random, **state.generators}
        if torch.cuda.is_initialized():
            self.generators |= {f"cuda:{i}": g for i, g in enumerate(torch.cuda.default_generators)}
        self._starts = [(each, generator_state(each)) for each in self.generators.values()]

    def keep(self, tensors: Iterable[Tensor]) -> None:
        """Remember the values of more tensors."""
        self._values += [(tensor.detach(), tensor.detach().clone()) for tensor in tensors]

    def foreign_draw(self) -> str | None:
        """The name of a NumPy or Python generator that has been drawn from, if any has."""
        for name, (generator, start) in zip(self.generators, self._starts, strict=False):
            if not isinstance(start, Tensor):
                try:
                    np.testing.assert_equal(generator_state(generator), start)
                except AssertionError:
                    return name
        return None

    def undo(self, *, draws: bool = True) -> None:
        """Put everything back, the generators too unless `draws` is false."""
        self._state.guards.restore()
        for tensor, alias in zip(self._state.tensors, self._aliases, strict=True):
            if tensor.data_ptr() != alias.data_ptr() or tensor.shape != alias.shape:
                tensor.data = alias
        for tensor, value in reversed(self._values):
            assign(tensor, value)
        for generator, start in reversed(self._starts if draws else []):
            _rewind(generator, start)

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        self.keep(t for t in written_by(op, args, kwargs) if _address(t) not in self._fresh)
        for argument in (*args, *kwargs.values()):
            if isinstance(argument, torch.Generator):
                self._starts.append((argument, generator_state(argument)))
        result = op(*args, **kwargs)
        if not any(returned.alias_info for returned in schema_of(op).returns):
            made = {_address(t) for t in tree_leaves(result) if isinstance(t, Tensor)}
            self._fresh |= made - {_address(t) for t in args if isinstance(t, Tensor)}
        return result


def assign(tensor: Tensor, value: Tensor) -> None:
    """Give `tensor` a value, without a write if it has it: it may be expanded or read-only."""
    if not tensor.is_meta and not bool(
        ((tensor == value) | ((tensor != tensor) & (value != value))).all()
    ):
        with torch.inference_mode(tensor.is_inference()):
            tensor.detach().copy_(value)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0
