"""Recurrent layers that step in a collector and run over sequences in a loss."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torch.nn import functional as F

from rlkit._keys import Key, KeyPath, aside, show, to_path
from rlkit._numbers import whole
from rlkit._tensordicts import align, holds, read
from rlkit.modules.actions import suffixed
from rlkit.modules.networks import concatenate
from rlkit.modules.operators import key_list
from rlkit.modules.schedulable import Schedulable
from rlkit.modules.sequences import run_starts


class Recurrent(Schedulable, TensorDictModuleBase):
    """Reads its state from the root, zero if absent, and writes the new one under "next".

    If a dimension of the batch is named "time", it runs along that dimension from the state
    stored at its start, and restarts from zero wherever "is_init" is set. A row that does not
    continue the one before starts from its own stored state. Without that dimension, every row
    takes one step. States are `[*batch, num_layers, hidden_size]`.

    Args:
        input_size: The width of the entry at `in_key`.
        hidden_size: The width of the state and of the entry written at `out_key`.
        state_key: By default "recurrent_state", beside `out_key`. Give each module its own.
    """

    input_size: int
    hidden_size: int
    num_layers: int
    _cell_type: type[nn.LSTMCell | nn.GRUCell]
    _state_suffixes: Sequence[str]

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        *,
        num_layers: int = 1,
        in_key: Key = "observation",
        out_key: Key = "features",
        state_key: Key | None = None,
    ) -> None:
        super().__init__()
        self.register_constants(
            input_size=whole("input_size", input_size),
            hidden_size=whole("hidden_size", hidden_size),
            num_layers=whole("num_layers", num_layers),
            in_key=in_key,
            out_key=out_key,
            state_key=state_key,
        )
        # torch's cells hold the weights, but their fused kernels do not trace on every device.
        widths = [self.input_size, *[self.hidden_size] * (self.num_layers - 1)]
        self.cells = nn.ModuleList(self._cell_type(width, self.hidden_size) for width in widths)
        self._in, self._out = to_path(in_key), to_path(out_key)
        state = to_path(state_key or (*self._out[:-1], "recurrent_state"))
        self._states = [suffixed(state, suffix) for suffix in self._state_suffixes]
        self.in_keys = key_list([self._in, *self._states, "is_init"])
        self.out_keys = key_list([self._out, *[("next", *key) for key in self._states]])

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        cells: list[Any] = list(self.cells)
        x = concatenate([read(td, self._in)], self.input_size, cells[0].weight_ih.dtype)
        time = td.names.index("time") if "time" in td.names else None
        is_init: Any = td.get("is_init", None) if time is None else read(td, "is_init")
        stored = [self._stored(td, key, x) for key in self._states]
        if is_init is not None:
            is_init = is_init.squeeze(-1) if is_init.ndim > td.ndim else is_init
            stored = [part.masked_fill(align(is_init, part), 0.0) for part in stored]
        restart = None if time is None else align(self._restarts(td, time, is_init), x)
        layers = []
        for depth, cell in enumerate(cells):
            if cell._forward_pre_hooks:  # noqa: SLF001
                raise TypeError(
                    f"{type(self).__name__} reads its cells' weights and never calls the cells, so "
                    "their hooks would not run. Use the norms in torch.nn.utils.parametrizations."
                )
            state = [part.select(-2, depth) for part in stored]
            gates = F.linear(x, cell.weight_ih, cell.bias_ih)
            if time is None or restart is None:
                state = self._step(cell, gates, state)
            else:
                state = self._scan(cell, gates, state, restart, time)
            x = state[0]
            layers.append(state)
        for key, parts in zip(self._states, zip(*layers, strict=True), strict=True):
            td.set(("next", *key), torch.stack(parts, -2))
        return td.set(self._out, x)

    def _restarts(self, td: TensorDictBase, time: int, is_init: Tensor) -> Tensor:
        """The rows `[*batch]` that do not take over the state of the row before."""
        # The "next" of an n-step sample lies several steps ahead, so it says nothing of the order.
        n_step = holds(td, ("next", "discount")) or holds(td, aside(("next", "discount")))
        inputs, state = None if n_step else [self._in], self._states[0]
        # With its own state, a row is right in any order.
        name = None if holds(td, state) else f"Without {show(state)}, {type(self).__name__}"
        computed = [self._out, *self._states]
        starts = run_starts(td, time, inputs, computed, needed_by=name, augmented=True)
        return is_init if starts is None else is_init | starts

    def _scan(
        self, cell: Any, gates: Tensor, stored: list[Tensor], restart: Tensor, time: int
    ) -> list[Tensor]:
        """The state after each step along `time`."""
        steps: list[list[Tensor]] = []
        columns = (x.unbind(time) for x in (gates, restart, *stored))
        for now, fresh, *state in zip(*columns, strict=True):
            if steps:
                state = [own.where(fresh, last) for own, last in zip(state, steps[-1], strict=True)]
            steps.append(self._step(cell, now, state))
        return [torch.stack(part, time) for part in zip(*steps, strict=True)]

    def _stored(self, td: TensorDictBase, key: KeyPath, x: Tensor) -> Tensor:
        shape = (*x.shape[:-1], len(self.cells), self.hidden_size)
        state = td.get(key, None)
        if state is None:
            return x.new_zeros(()).expand(shape)
        if state.shape != shape:
            raise ValueError(
                f"{show(key)} has shape {tuple(state.shape)}, but this module's state has {shape}. "
                "If two recurrent modules write it, give each its own state_key."
            )
        return state.to(x.dtype)

    def _step(self, cell: Any, gates: Tensor, state: list[Tensor]) -> list[Tensor]:
        return self._update(gates, F.linear(state[0], cell.weight_hh, cell.bias_hh), state)

    def _update(self, from_input: Tensor, from_state: Tensor, state: list[Tensor]) -> list[Tensor]:
        raise NotImplementedError


class LSTMModule(Recurrent):
    """An LSTM whose state is "recurrent_state_h" and "recurrent_state_c".

    It runs along a dimension named "time" if the batch has one, and else takes one step.

    >>> from tensordict import TensorDict
    >>> td = LSTMModule(3, 16)(TensorDict(observation=torch.zeros(8, 3), batch_size=[8]))
    >>> td["features"].shape, td["next", "recurrent_state_h"].shape
    (torch.Size([8, 16]), torch.Size([8, 1, 16]))
    """

    _cell_type, _state_suffixes = nn.LSTMCell, ("_h", "_c")

    def _update(self, from_input: Tensor, from_state: Tensor, state: list[Tensor]) -> list[Tensor]:
        write, keep, candidate, emit = (from_input + from_state).chunk(4, -1)
        memory = keep.sigmoid() * state[1] + write.sigmoid() * candidate.tanh()
        return [emit.sigmoid() * memory.tanh(), memory]


class GRUModule(Recurrent):
    """A GRU whose state is "recurrent_state". It is used like `LSTMModule`."""

    _cell_type, _state_suffixes = nn.GRUCell, ("",)

    def _update(self, from_input: Tensor, from_state: Tensor, state: list[Tensor]) -> list[Tensor]:
        x, h = from_input.chunk(3, -1), from_state.chunk(3, -1)
        reset, keep = (x[0] + h[0]).sigmoid(), (x[1] + h[1]).sigmoid()
        candidate = (x[2] + reset * h[2]).tanh()
        return [candidate + keep * (state[0] - candidate)]
