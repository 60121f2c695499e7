"""The files of other libraries, each recognised by its layout and shown as plain arrays."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np


class Entries(NamedTuple):
    """Arrays that are opened by name, and the words for their origin."""

    names: list[str]
    fetch: Callable[[str], Any]
    where: str
    one_episode: bool = False


def as_plain_arrays(file: Entries, attributes: Mapping[str, Any]) -> Iterator[Entries]:
    """The file as arrays with a row for each step, or such arrays for each of its episodes."""
    names = set(file.names)
    if {"num_episodes", "actions_0"} <= names:
        yield from _d3rlpy_episodes(file)
    elif {"indices", "terminal", "acts"} <= names:
        yield _imitation(file)
    elif "maxsize" in attributes and "_meta/act" in names:
        yield _tianshou(file, attributes)
    else:
        yield file


def _d3rlpy_episodes(file: Entries) -> Iterator[Entries]:
    """d3rlpy 2 has `observations_0`, `actions_0` and so on for each episode."""
    numbered: dict[str, list[str]] = {}
    for name in file.names:
        stem, _, number = name.rpartition("_")
        numbered.setdefault(number, []).append(stem)
    for episode in range(int(file.fetch("num_episodes")[()])):

        def fetch(name: str, episode: int = episode) -> Any:
            return file.fetch(f"{name}_{episode}")

        names = numbered.get(str(episode), [])
        yield Entries(names, fetch, f"Episode {episode} of {file.where}", one_episode=True)


def _imitation(file: Entries) -> Entries:
    """imitation has the rows at which to split its arrays, and one flag for each episode."""
    steps = file.fetch("acts").shape[0]
    starts, terminal = (np.asarray(file.fetch(name)[:]) for name in ("indices", "terminal"))
    ends = np.append(starts, steps).astype(np.int64) - 1
    if terminal.shape != ends.shape or (np.diff(ends, prepend=-1) <= 0).any():
        raise ValueError(
            f"{file.where} has 'indices' and 'terminal' that do not split its {steps:,} steps into "
            "episodes with one flag each. Pass its episodes to from_episodes."
        )
    flags = {"terminals": np.zeros(steps, bool), "timeouts": np.zeros(steps, bool)}
    flags["terminals"][ends], flags["timeouts"][ends] = terminal, np.logical_not(terminal)
    names = [name for name in file.names if name not in ("terminal", *flags)]
    return Entries(
        [*names, *flags], lambda n: flags[n] if n in flags else file.fetch(n), file.where
    )


class _Unrolled:
    """The filled rows of a ring, oldest first. It is read by slices, like the array under it."""

    def __init__(self, array: Any, size: int, oldest: int) -> None:
        self._array, self._oldest = array, oldest
        self.shape, self.dtype = (size, *array.shape[1:]), array.dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        size = self.shape[0]
        start, stop = (row + self._oldest for row in rows.indices(size)[:2])
        older = self._array[min(start, size) : min(stop, size)]
        return np.concatenate([older, self._array[max(0, start - size) : max(0, stop - size)]])


def _tianshou(file: Entries, attributes: Mapping[str, Any]) -> Entries:
    """Tianshou saves a buffer whole, under `_meta`, with the rows that it never filled."""
    if "_size" not in attributes or "buffer_num" in attributes:
        raise ValueError(
            f"{file.where} holds the buffers of several envs, and does not say which rows are "
            "filled. Load it with Tianshou, and pass its episodes to from_episodes."
        )
    size = int(attributes["_size"])
    oldest = int(attributes.get("_index", 0)) if size == attributes["maxsize"] else 0
    stored = [name for name in file.names if name.startswith("_meta/")]
    short = [name.removeprefix("_meta/") for name in stored]

    def fetch(name: str) -> _Unrolled:
        return _Unrolled(file.fetch(f"_meta/{name.removeprefix('_meta/')}"), size, oldest)

    return Entries([*short, *stored], fetch, file.where)
