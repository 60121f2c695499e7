"""Reading and copying the state of a buffer, which is version 1 of its format."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlkit._keys import show
from rlkit.data.buffers.batches import Batch, RowLayout
from rlkit.data.buffers.episodes import EpisodeIndex
from rlkit.data.buffers.frames import FramePool, FrameStorage, pool_bytes, without_frames
from rlkit.data.buffers.ring import Ring
from rlkit.data.buffers.storages import Storage
from rlkit.data.columns import as_array, column_bytes

_PARTS = {"settings", "contents", "sampler", "generator", "prefetched", "batch_size"}


def is_buffer_state(state: Any) -> bool:
    """Whether `state` is what a buffer's `state_dict` gives."""
    return isinstance(state, Mapping) and state.keys() == _PARTS


def check_settings(state: Any, settings: Mapping[str, Any]) -> None:
    """Refuse what is not the state of a buffer with these settings."""
    if not is_buffer_state(state):
        raise ValueError("This is not the state of a ReplayBuffer.")
    for name, value in settings.items():
        if (saved := state["settings"].get(name)) != value:
            raise ValueError(
                f"The buffer has {name}: {value}, but the saved one had {saved}. Build it with the "
                "same storage size, sampler and options."
            )


def view_contents(
    ring: Ring, episodes: EpisodeIndex | None, storage: Storage, layout: RowLayout
) -> dict[str, Any]:
    """The "contents" of a state, without a copy."""
    cursor = {"written": ring.written, "lanes": ring.num_envs, "ahead": ring.ahead[: ring.size]}
    inner, paths = without_frames(storage, layout.paths)
    return {
        "ring": cursor | (episodes.state() if episodes else {}),
        "rows": layout.parts(inner, ring.size, paths) if ring.size else [],
        "frames": storage.state() if isinstance(storage, FrameStorage) else {},
    }


class SavedContents:
    """The "contents" of a state, parsed without a copy.

    Attributes:
        ring: The cursor, and `ahead` if the buffer kept track of episodes.
        parts: Slots, and the batch that restores them. Only a `ListStorage` has several.
        pools: The observations that were stored once.
    """

    def __init__(self, state: Mapping[str, Any]) -> None:
        contents, ring = state["contents"], Ring(state["settings"]["max_size"])
        ring.written, ring.num_envs = contents["ring"]["written"], contents["ring"]["lanes"]
        ring.size = min(ring.written, ring.capacity)
        ring.ahead = as_array(contents["ring"]["ahead"])
        self.ring, self._ring_state = ring, contents["ring"]
        self.parts: list[tuple[np.ndarray, Batch]] = []
        for part in contents["rows"]:
            slots = np.arange(ring.size) if part["slots"] is None else as_array(part["slots"])
            for path, column in part["columns"].items():
                if len(column) != len(slots):
                    raise ValueError(
                        f"The state has {len(column)} rows of {show(path)}, not {len(slots)}."
                    )
            self.parts.append((slots, Batch(part["columns"], slots.shape, dict(part["groups"]))))
        self.pools = [
            FramePool.viewing(path, ring.capacity, pool)
            for path, pool in contents["frames"].items()
        ]

    def _with_pools(self, batch: Batch) -> Batch:
        """A part as it was written. Stand-ins that take no memory have the pools' shapes."""
        columns = dict(batch.columns)
        for pool in self.pools:
            stand_in = pool.like.new_empty(()).expand(*batch.shape, *pool.shape)
            columns |= {pool.path: stand_in, ("next", *pool.path): stand_in}
        return Batch(columns, batch.shape, batch.groups)

    def check(self, storage: Storage, layout: RowLayout) -> None:
        """Refuse rows that are unlike those that a buffer holds, or for which it has no room."""
        for _, batch in self.parts:
            layout.check(self._with_pools(batch))
        if self.parts and not layout.paths:
            sizes = column_bytes(self.parts[0][1].columns, 1, storage.max_size)
            storage.check_room(sizes | pool_bytes(self.pools))

    def restore(
        self, ring: Ring, episodes: EpisodeIndex | None, storage: Storage, layout: RowLayout
    ) -> None:
        """Replace the contents of a buffer with these, which have passed `check`."""
        loaded = False
        try:
            if isinstance(storage, FrameStorage):
                storage.load(self.pools)
            for slots, batch in self.parts:
                columns = layout.check(written := self._with_pools(batch))
                inner, paths = without_frames(storage, columns)
                inner.write(slots, {path: columns[path] for path in paths})
                layout.adopt(written)
            loaded = True
        finally:
            if not (self.ring.size if loaded else ring.size):  # An empty buffer fixes no keys.
                storage.clear()
                layout.clear()
        ring.written, ring.size = self.ring.written, self.ring.size
        ring.num_envs = self.ring.num_envs
        if episodes:
            episodes.load(self._ring_state)


def copy_state(value: Any, storage: Storage) -> Any:
    """A copy that outlives the next write, with tensors for arrays."""
    if isinstance(value, dict):
        return {key: copy_state(item, storage) for key, item in value.items()}
    if isinstance(value, list):
        return [copy_state(item, storage) for item in value]
    if not isinstance(value, np.ndarray | Tensor):
        return value
    tensor = torch.as_tensor(value)
    if tensor.nbytes >= 1 << 20 and storage.device == torch.device("cpu"):
        return storage.allocate(tensor.shape, tensor.dtype).copy_(tensor)  # It may exceed RAM.
    return tensor.to("cpu", copy=True)
