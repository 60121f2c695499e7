"""A chunk of one env's steps, with what the checks must know of the steps around it."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlkit._keys import KeyPath, own_path
from rlkit.data.columns import as_array
from rlkit.data.continuity import (
    DONE,
    EPISODE,
    IS_INIT,
    TERMINATED,
    TRAJ_IDS,
    TRUNCATED,
    observation_paths,
)
from rlkit.data.datasets.streams import Stream, flag


@dataclass
class Chunk:
    """Steps `start` to `start + size`. The first `linked` of them have a successor in `arrays`."""

    stream: Stream
    start: int
    size: int
    linked: int
    arrays: dict[KeyPath, np.ndarray]
    end: np.ndarray
    """Whether a flag of the root ends the episode."""
    cut: np.ndarray
    """Whether the successor belongs to another episode although no flag says so."""
    age: np.ndarray
    """The steps of the episode up to and with this one, as far as they are in the data."""
    whole: np.ndarray
    """Whether the episode's start is in the data."""

    def __getitem__(self, path: KeyPath) -> np.ndarray:
        """The chunk's own rows, each flattened."""
        return self.arrays[path][: self.size]

    def after(self, path: KeyPath) -> np.ndarray:
        """The successors of the first `linked` rows."""
        return self.arrays[path][1 : self.linked + 1]

    def flag(self, path: KeyPath) -> np.ndarray:
        """A flag of the root, which is false if it is absent."""
        return self[path][:, 0] != 0 if path in self.arrays else np.zeros(self.size, bool)

    def steps(self, mask: np.ndarray) -> np.ndarray:
        """The numbers in the stream of the rows in `mask`."""
        return self.start + np.flatnonzero(mask)

    @functools.cached_property
    def observed(self) -> list[KeyPath]:
        """The keys that have a counterpart under `"next"`."""
        arrays, paths = self.arrays, observation_paths(tuple(self.arrays))
        return [p for p in paths if arrays[p].size and arrays[p].shape == arrays["next", *p].shape]


def chunks(streams: list[Stream]) -> Iterator[Chunk]:
    """All the steps, env by env."""
    for stream in streams:
        age, whole = 0, False
        for start, stop in stream.spans():
            leaves = stream.read(start, min(stop + 1, stream.steps))
            count = len(next(iter(leaves.values())))
            arrays = {p: as_array(v.reshape(count, v[0].numel())) for p, v in leaves.items()}
            size, linked = stop - start, count - 1
            end, cut, init = np.zeros((3, count), bool)
            for path in (DONE, TERMINATED, TRUNCATED):
                end |= as_array(flag(leaves, path)) if path in leaves else False
            init |= as_array(flag(leaves, IS_INIT)) if IS_INIT in leaves else False
            cut[:-1] = init[1:]
            for path in (own_path(arrays, EPISODE), TRAJ_IDS):
                if path in arrays:
                    cut[:-1] |= (arrays[path][:-1] != arrays[path][1:]).any(1)
            cut &= ~end
            if not start:
                whole = bool(init[0]) or not (IS_INIT in leaves or stream.in_buffer)
            # For each row, the row that began its episode, or 0 if that lies before the chunk.
            rows = np.arange(count)
            began = np.maximum.accumulate(rows * np.append(False, (end | cut)[:-1]))
            ages = rows - began + 1 + age * (began == 0)
            wholes = np.where(
                began == 0, whole, (init if IS_INIT in leaves else end[rows - 1])[began]
            )
            yield Chunk(
                stream,
                start,
                size,
                linked,
                arrays,
                end[:size],
                cut[:size],
                ages[:size],
                wholes[:size],
            )
            age, whole = ages[-1] - 1, wholes[-1]


@functools.lru_cache(maxsize=64)
def _weights(count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(2**64, size=count, dtype=np.uint64) | np.uint64(1)


def mix(one: Any, other: Any) -> np.ndarray:
    """A hash of two arrays of hashes, in which their order counts."""
    mixed = (one * _weights(2)[0]) ^ other.astype(np.uint64)
    return (mixed ^ (mixed >> np.uint64(29))) * _weights(2)[1]


def digest(rows: np.ndarray) -> np.ndarray:
    """A 64-bit hash of each row."""
    content = np.ascontiguousarray(rows).view(np.uint8)
    words = content if content.shape[1] % 4 else content.view(np.uint32)
    return np.einsum("rw,w->r", words, _weights(words.shape[1]), dtype=np.uint64)
