"""Ending stored episodes that will not go on."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlkit._keys import KeyPath
from rlkit.data.buffers.keys import RowKeys
from rlkit.data.buffers.ring import Ring
from rlkit.data.buffers.storages import Storage
from rlkit.data.columns import Columns, as_array
from rlkit.data.continuity import FLAGS


def last_steps(
    storage: Storage, paths: list[KeyPath], ring: Ring, keys: RowKeys, traj_ids: Any
) -> list[int]:
    """The slots of the newest step of the episodes with these ids or, without ids, of each env."""
    path = keys["traj_ids"]
    if traj_ids is not None and path in paths:
        slots = ring.by_age(np.arange(ring.size))
        if isinstance(column := storage.read(slots, [path]).get(path), Tensor):
            ids = as_array(column).reshape(ring.size, -1)[:, 0]
            rows = np.flatnonzero(np.isin(ids, as_array(traj_ids)))
            return slots[rows[np.unique(ids[rows], return_index=True)[1]]].tolist()
    return ring.by_age(np.arange(min(ring.num_envs, ring.size))).tolist()


def truncate(storage: Storage, paths: list[KeyPath], keys: RowKeys, slot: int) -> None:
    """Mark the row in `slot` as truncated, with the members of its groups, unless it has ended."""
    slots = np.array([slot])
    row = storage.read(slots, paths)
    if _cut(row, *(keys[name] for name in FLAGS)):
        for group in {path[:-1] for path in row if len(path) > 2 and path[0] == "next"}:
            if _cut(row, *((*group, name) for name in FLAGS)) and (*group, "active") in row:
                row[*group, "active"].zero_()
        storage.write(slots, row)


def _cut(row: Columns, done: KeyPath, terminated: KeyPath, truncated: KeyPath) -> bool:
    """Truncate whatever has not ended. A lone `done` stays, as it would read as a termination."""
    flags = {p: row[p] for p in (done, terminated, truncated) if isinstance(row.get(p), Tensor)}
    if terminated not in flags and truncated not in flags:
        return False
    running = ~torch.stack(torch.broadcast_tensors(*flags.values())).any(0).bool()
    for path in flags.keys() - {terminated}:
        row[path] = row[path].masked_fill(running, True)
    return bool(running.any())
