"""`Compiled`: a module that adds entries to a batch, run as a graph."""

from collections.abc import Callable, Hashable
from typing import Any, Literal

import torch
from tensordict import TensorDictBase

from rlkit._tensordicts import Leaves, flatten, frame_of, rebuild, write
from rlkit._timing import timed
from rlkit.graphs.graph import Graph


class Compiled:
    """Calls `module`, such as a value estimator, without gradients, and sets the entries it wrote.

    `compile` is as in `Graph`, which `graph` holds.

    >>> from tensordict import TensorDict
    >>> double = Compiled(lambda td: td.set("y", 2 * td["x"]))
    >>> double(TensorDict(x=torch.ones(2), batch_size=[2]))["y"].tolist()
    [2.0, 2.0]
    """

    __slots__ = ("_module", "graph")  # So that assigning one of the module's settings here raises.

    def __init__(
        self, module: Callable[[Any], Any], *, compile: bool | Literal["strict"] = True
    ) -> None:
        self._module, name = module, getattr(module, "__name__", type(module).__name__)
        self.graph = Graph(self._written, watch=[module], name=name, compile=compile)

    @timed("update")
    def __call__(self, batch: TensorDictBase) -> TensorDictBase:
        with torch.no_grad():
            try:
                written = self.graph(flatten(batch), frame_of(batch))
            except IndexError:  # Compiled code cannot say what is wrong with a batch. Eager can.
                self._module(batch.copy())
                raise
        for path, value in written.items():
            write(batch, path, value)
        return batch

    def _written(self, leaves: Leaves, frame: Hashable) -> Leaves:
        result = flatten(self._module(rebuild(leaves, frame)))
        return {path: value for path, value in result.items() if value is not leaves.get(path)}
