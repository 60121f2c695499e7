"""The steps of each env in order, wherever they are kept: a TensorDict, a buffer or its state."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlkit._keys import show
from rlkit._tensordicts import Groups, Leaves, groups_of
from rlkit.data.buffers.buffer import ReplayBuffer
from rlkit.data.buffers.checks import as_array
from rlkit.data.buffers.frames import Frames
from rlkit.data.buffers.memory import Block
from rlkit.data.buffers.storages import ListStorage
from rlkit.data.columns import ITEM, tensors, time_last
from rlkit.data.datasets import rows as _rows


@dataclass
class Stream:
    """One env's steps. `read(start, stop)` gives them as `[steps, ...]` tensors on the CPU."""

    steps: int
    read: Callable[[int, int], Leaves]
    index: Callable[[np.ndarray], np.ndarray]
    """For step numbers, where the user finds them: `[steps, batch dimensions]`."""
    groups: Groups
    in_buffer: bool = False
    ordered: bool = True
    """Whether a row is known to follow the one before it."""

    def spans(self) -> list[tuple[int, int]]:
        """Starts and stops of chunks."""
        return _rows.spans(self.steps, _rows.row_bytes(self.read(0, 1).values()))


def is_buffer_state(data: Any) -> bool:
    """Whether `data` is what a buffer's `state_dict` gives."""
    return isinstance(data, dict) and {"settings", "contents", "sampler"} <= data.keys()


@contextmanager
def streams_of(data: Any) -> Iterator[list[Stream]]:
    """The streams in `data`. Other threads wait for a buffer while they are in use."""
    if isinstance(data, ReplayBuffer):
        with data.held_state() as state:
            yield _of_buffer(state)
    else:
        yield _of_buffer(data) if is_buffer_state(data) else of_tensordict(data)


def of_tensordict(data: Any) -> list[Stream]:
    """The streams of `[*envs, time]` transitions."""
    if not isinstance(data, TensorDictBase):
        raise TypeError(f"Transitions come in a TensorDict, but got a {type(data).__name__}.")
    if not data.ndim:
        raise ValueError(
            "The TensorDict has no batch dimension. Give it a batch_size, [steps] or [envs, time]."
        )
    data, time = time_last(data)
    leaves, groups = tensors(data, "a dataset or an audit"), groups_of(data)

    def stream(env: tuple[int, ...]) -> Stream:
        def read(start: int, stop: int) -> Leaves:
            return {p: leaf[env][start:stop].detach().cpu() for p, leaf in leaves.items()}

        def index(steps: np.ndarray) -> np.ndarray:
            places = np.tile(np.array(env, np.int64), (len(steps), 1))
            return np.insert(places, len(env) if time == -1 else time, steps, 1)

        return Stream(data.shape[-1], read, index, groups)

    return [stream(env) for env in np.ndindex(*data.shape[:-1])] if math.prod(data.shape) else []


def _of_buffer(state: Mapping[str, Any]) -> list[Stream]:
    capacity, contents = state["settings"]["max_size"], state["contents"]
    written, lanes = contents["ring"]["written"], contents["ring"]["lanes"]
    if not contents["rows"]:
        return []
    part, *others = contents["rows"]
    if others or ITEM in part["columns"] or () in part["groups"]:
        raise ValueError(
            "The buffer's items are not single steps with the same keys and shapes, so they "
            "cannot be read as transitions."
        )
    blocks = {path: Block(column) for path, column in part["columns"].items()}
    pools = []
    for path, saved in contents["frames"].items():
        ids = as_array(saved["ids"])
        pool = Frames(path, ListStorage(capacity), saved["like"], saved["dim"], ids.shape[-1])
        pool.main, pool.aside, pool.ids = Block(saved["main"]), Block(saved["aside"]), ids
        pools.append(pool)

    def stream(rows: range, *, ordered: bool = True) -> Stream:
        def slots(steps: np.ndarray) -> np.ndarray:
            return (rows.start + steps * rows.step) % capacity

        def read(start: int, stop: int) -> Leaves:
            where = slots(np.arange(start, stop))
            leaves = {path: block.take(where) for path, block in blocks.items()}
            for pool in pools:
                leaves[pool.path] = pool.take(where, 0)
                leaves["next", *pool.path] = pool.take(where, 1)
            return {path: leaf.cpu() for path, leaf in leaves.items()}

        def index(steps: np.ndarray) -> np.ndarray:
            return slots(steps)[:, None]

        return Stream(len(rows), read, index, dict(part["groups"]), in_buffer=True, ordered=ordered)

    # The ring knows only the latest number of envs. Its index of episodes, if it keeps one, shows
    # up to which row there was another.
    oldest = first = written - min(written, capacity)
    ahead = as_array(contents["ring"]["ahead"])
    if len(other := np.flatnonzero((ahead != 0) & (ahead != lanes))):
        first = int((oldest + (other - oldest) % capacity + ahead[other]).max()) + 1
    starts = (first + (lane + written - first) % lanes for lane in range(lanes))
    streams = [stream(range(start, written, lanes)) for start in starts]
    return [s for s in (stream(range(oldest, first), ordered=False), *streams) if s.steps]


def flag(leaves: Leaves, path: tuple[str, ...]) -> Tensor | None:
    """A flag of the root as `[steps]` booleans, if it is there."""
    values = leaves.get(path)
    if values is not None and values.numel() != len(values):
        raise ValueError(
            f"{show(path)} has shape {tuple(values.shape[1:])} in each step, but the root has one "
            "flag for each. Give the TensorDict a batch_size that covers envs and time."
        )
    return None if values is None else values.reshape(-1).to(torch.bool)
