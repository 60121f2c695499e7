"""The keys by which a buffer finds episodes, and those that it adds to its samples."""

from collections.abc import Callable

import numpy as np

from rlkit._keys import Key, Path, own_path, show, to_path
from rlkit.data.buffers.n_step import NStep
from rlkit.data.buffers.samplers import Sampler, SliceSampler
from rlkit.data.columns import Batch
from rlkit.data.datasets.rows import FLAGS, TRAJ_IDS

_UNDER_NEXT = ("reward", *FLAGS, "discount")
DEFAULT_KEYS: dict[str, Key] = {
    **{name: name for name in (*_UNDER_NEXT, "is_init", "index", "priority_weight", "mask")},
    "traj_ids": TRAJ_IDS,
}


def _in_row(name: str, key: Key) -> Path:
    path = to_path(key)
    return ("next", *path) if name in _UNDER_NEXT and path[0] != "next" else path


class StepKeys:
    """Called with a name that `set_keys` takes, it gives the full key in a row."""

    def __init__(self, key: Callable[[str], Path], sampler: Sampler, n_step: NStep | None) -> None:
        self._paths = {name: _in_row(name, key(name)) for name in DEFAULT_KEYS}
        self._n_step = n_step
        slices = sampler if isinstance(sampler, SliceSampler) else None
        # A default key may be absent, but a mistyped one would silently join episodes.
        self._required = {
            name: f"set_keys({name}=...)"
            for name in (*FLAGS, "is_init", "traj_ids", *(["reward"] if n_step else []))
            if self._paths[name] != _in_row(name, DEFAULT_KEYS[name])
        }
        if slices and slices._traj_key:
            self._required["traj_ids"] = "SliceSampler's traj_key"
        self._added = ["discount"] * bool(n_step) + ["mask"] * bool(slices and slices._pad)

    def __call__(self, name: str) -> Path:
        return self._paths[name]

    def check(self, batch: Batch) -> None:
        """Refuse rows that slices or n-step targets could not be made of."""
        for name, purpose in self._required.items():
            batch.tensor(self(name), purpose)
        if self._n_step:
            self._n_step.check(batch, self)
        if isinstance(batch.groups, np.ndarray) and any(() in g for g in batch.groups.flat):
            raise ValueError("Slices and n-step targets need items that are single steps.")
        for name in self._added:
            usual = self(name)[name in _UNDER_NEXT :]
            if _in_row(name, own_path(batch.columns, usual)) in batch.columns:
                raise ValueError(
                    f"The data holds {show(self(name))}, which samples would overwrite. "
                    f"Rename it, or choose another key with buffer.set_keys({name}=...)."
                )
