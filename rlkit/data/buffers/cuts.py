"""Ending stored episodes that will not go on."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlkit._keys import Path
from rlkit.data.buffers.checks import as_array
from rlkit.data.buffers.contents import Contents
from rlkit.data.columns import Batch, Columns
from rlkit.data.datasets.rows import FLAGS


def truncate(contents: Contents, traj_ids: Any, key: Callable[[str], Path]) -> None:
    """As `ReplayBuffer.truncate_episodes`."""
    storage, ring = contents.storage, contents.ring
    for slot in _last_steps(contents, traj_ids, key("traj_ids")):
        slots = np.array([slot])
        row = storage._take(slots)
        if _cut(row, *map(key, FLAGS)):
            for group in {path[:-1] for path in row if len(path) > 2 and path[0] == "next"}:
                if _cut(row, *((*group, name) for name in FLAGS)) and (*group, "active") in row:
                    row[*group, "active"].zero_()
            batch = Batch(row, (1,), storage._groups_at(slots, row))
            storage._put(slots, storage._stage(batch))
        # The newest rows are the ones that the next write would be joined to.
        lane = ring.lanes - 1 - (ring.written - 1 - slot) % ring.capacity
        if ring.linked and lane >= 0:
            ring.running[lane - ring.lanes] = False


def _last_steps(contents: Contents, traj_ids: Any, path: Path) -> list[int]:
    ring = contents.ring
    slots = ring.slots(ring.written - ring.size, ring.size)[::-1]
    if traj_ids is not None and ring.size:
        ids = contents.storage._take(slots.copy(), path.__eq__).get(path)
        if isinstance(ids, Tensor):
            each = as_array(ids).reshape(ring.size, -1)[:, 0]
            rows = np.flatnonzero(np.isin(each, as_array(traj_ids)))
            return slots[rows[np.unique(each[rows], return_index=True)[1]]].tolist()
    return slots[: ring.lanes].tolist()


def _cut(row: Columns, done: Path, terminated: Path, truncated: Path) -> bool:
    """Truncate whatever has not ended. A lone `done` stays, as it would read as a termination."""
    flags = {p: row[p] for p in (done, terminated, truncated) if isinstance(row.get(p), Tensor)}
    if terminated not in flags and truncated not in flags:
        return False
    running = ~torch.stack(torch.broadcast_tensors(*flags.values())).any(0).bool()
    for path in flags.keys() - {terminated}:
        row[path] = row[path].masked_fill(running, True)
    return bool(running.any())
