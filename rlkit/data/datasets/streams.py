"""The steps of each env in order, wherever they are kept: a TensorDict, a buffer or its state."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from tensordict import TensorDictBase

from rlkit._tensordicts import Groups, Leaves, groups_of
from rlkit.data.buffers.batches import ITEM
from rlkit.data.buffers.buffer import ReplayBuffer
from rlkit.data.buffers.ring import Ring
from rlkit.data.buffers.state import SavedContents, is_buffer_state
from rlkit.data.buffers.storages import Block
from rlkit.data.columns import tensors, time_last
from rlkit.data.datasets.rows import row_bytes, spans


@dataclass
class Stream:
    """One env's steps. `read(start, stop)` gives them as `[steps, ...]` tensors on the CPU."""

    steps: int
    read: Callable[[int, int], Leaves]
    index: Callable[[np.ndarray], np.ndarray]
    """For step numbers, where the user finds them: `[steps, batch dimensions]`."""
    groups: Groups
    in_buffer: bool = False

    def spans(self) -> list[tuple[int, int]]:
        """Starts and stops of chunks."""
        return spans(self.steps, row_bytes(self.read(0, 1).values()))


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
    saved = SavedContents(state)
    if not saved.parts:
        return []
    (_, rows), *others = saved.parts
    if others or ITEM in rows.columns or () in rows.groups:
        raise ValueError(
            "The buffer's items are not single steps with the same keys and shapes, so they "
            "cannot be read as transitions."
        )
    blocks = {path: Block(column) for path, column in rows.columns.items()}

    def stream(slots: np.ndarray) -> Stream:
        def read(start: int, stop: int) -> Leaves:
            leaves = {path: block.take(slots[start:stop]) for path, block in blocks.items()}
            for pool in saved.pools:
                for key in (pool.path, ("next", *pool.path)):
                    leaves[key] = pool.read(slots[start:stop], key)
            return {path: leaf.cpu() for path, leaf in leaves.items()}

        return Stream(len(slots), read, lambda steps: slots[steps, None], rows.groups, True)

    return [stream(slots) for slots in _slots_by_env(saved.ring)]


def _slots_by_env(ring: Ring) -> list[np.ndarray]:
    """The slots of each env's rows, oldest first."""
    slots, envs = ring.slots(ring.written - ring.size, ring.size), ring.num_envs
    if not ((ring.ahead != 0) & (ring.ahead != envs)).any():
        firsts = (np.arange(envs) + ring.size) % envs
        return [slots[first::envs] for first in firsts if first < ring.size]
    # Writers took turns, or the number of envs changed. Each row gets the row before it in its
    # episode. At an episode's start it gets the end that lies where the env's last step would.
    rows, ahead = np.arange(ring.size), ring.ahead[slots]
    previous = rows.copy()
    previous[(rows + ahead)[ahead > 0]] = rows[ahead > 0]
    ends = rows[:-envs][(ahead[:-envs] == 0) & np.isin((rows - previous)[:-envs], (0, envs))]
    ends = ends[previous[ends + envs] == ends + envs]
    previous[ends + envs] = ends
    while (previous != (earlier := previous[previous])).any():  # Until it is the stream's first.
        previous = earlier
    order = np.argsort(previous, kind="stable")
    return np.split(slots[order], np.flatnonzero(np.diff(previous[order])) + 1)
