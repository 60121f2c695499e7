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

from rlkit._keys import KeyPath, own_path, show
from rlkit._tensordicts import Groups, Leaves, groups_of
from rlkit.data.buffers.batches import ITEM
from rlkit.data.buffers.buffer import ReplayBuffer
from rlkit.data.buffers.memory import Block
from rlkit.data.buffers.ring import Ring
from rlkit.data.buffers.state import SavedContents, is_buffer_state
from rlkit.data.columns import as_array, tensors, time_last
from rlkit.data.continuity import EPISODE, IS_INIT, TRAJ_IDS, differ, observation_paths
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


def unflagged_starts(leaves: Leaves, running: Tensor, *more_ids: KeyPath) -> Tensor:
    """Which of the `running` rows, of all but the last, are not continued by the following row.

    That row has `is_init`, another id, or an observation that is not the one that was reached.
    """

    def rows(path: KeyPath) -> np.ndarray:
        return as_array(leaves[path]).reshape(len(running) + 1, -1)

    where = running.numpy(force=True)
    given = flag(leaves, IS_INIT)
    starts = np.zeros_like(where) if given is None else given[1:].numpy(force=True) & where
    ids = [own_path(leaves, path) for path in (EPISODE, TRAJ_IDS, *more_ids)]
    for path in filter(leaves.__contains__, ids):
        starts |= (rows(path)[:-1] != rows(path)[1:]).any(1) & where
    for path in observation_paths(tuple(leaves)):
        now, after = leaves[path], leaves["next", *path]
        if isinstance(now, Tensor) and now.shape == after.shape and now.numel():
            starts |= differ(rows(("next", *path))[:-1], rows(path)[1:], where)
    return torch.from_numpy(starts).to(running.device)


def flag(leaves: Leaves, path: KeyPath) -> Tensor | None:
    """A flag of the root as `[steps]` booleans, if it is there."""
    values = leaves.get(path)
    if values is not None and values.numel() != len(values):
        raise ValueError(
            f"{show(path)} has shape {tuple(values.shape[1:])} in each step, but the root has one "
            "flag for each. Give the TensorDict a batch_size that covers envs and time."
        )
    return None if values is None else values.reshape(-1).to(torch.bool)
