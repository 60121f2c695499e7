"""The keys by which a buffer finds episodes, and those that it adds to its samples."""

from collections.abc import Callable, Iterable

import numpy as np

from rlkit._keys import Key, KeyPath, own_path, show, to_path
from rlkit.data.buffers.batches import Batch
from rlkit.data.continuity import FLAGS, TRAJ_IDS

_UNDER_NEXT = ("reward", *FLAGS, "discount")
DEFAULT_KEYS: dict[str, Key] = {
    **{name: name for name in (*_UNDER_NEXT, "is_init", "index", "priority_weight", "mask")},
    "traj_ids": TRAJ_IDS,
}


def _in_row(name: str, key: Key) -> KeyPath:
    path = to_path(key)
    return ("next", *path) if name in _UNDER_NEXT and path[0] != "next" else path


class RowKeys(dict[str, KeyPath]):
    """The full key in a row for each name that `set_keys` takes. Other names are root keys."""

    def __init__(self, key: Callable[[str], KeyPath], traj_key: KeyPath | None) -> None:
        super().__init__({name: _in_row(name, key(name)) for name in DEFAULT_KEYS})
        # A default key may be absent, but a mistyped one would silently join episodes.
        self._required = {
            name: f"set_keys({name}=...)"
            for name in (*FLAGS, "is_init", "traj_ids")
            if self[name] != _in_row(name, DEFAULT_KEYS[name])
        }
        if traj_key:
            self._required["traj_ids"] = "The sampler's traj_key"

    def __missing__(self, name: str) -> KeyPath:
        return (name,)

    def check_steps(self, batch: Batch) -> None:
        """Refuse rows in which episodes could not be found."""
        for name, purpose in self._required.items():
            batch.tensor(self[name], purpose)
        if isinstance(batch.groups, np.ndarray) and any(() in g for g in batch.groups.flat):
            raise ValueError("Slices and n-step targets need items that are single steps.")

    def check_free(self, batch: Batch, names: Iterable[str]) -> None:
        """Refuse rows with an entry that samples would overwrite with the one of this name."""
        for name in names:
            inner = self[name][1:] if name in _UNDER_NEXT else self[name]
            if _in_row(name, own_path(batch.columns, inner)) in batch.columns:
                rename = f", or choose another key with buffer.set_keys({name}=...)"
                raise ValueError(
                    f"The data holds {show(self[name])}, which samples would overwrite. "
                    f"Rename it{rename if name in DEFAULT_KEYS else ''}."
                )
