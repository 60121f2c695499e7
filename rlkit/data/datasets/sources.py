"""Opening .npz files, HDF5 files and episodes. Only the entries in use are read.

The files of other libraries are recognised by their layout, and shown as plain arrays.
"""

import dataclasses
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rlkit._extras import require
from rlkit.data.columns import as_array
from rlkit.data.datasets.arrays import Entries, StepArrays
from rlkit.data.datasets.ends import LoadOptions
from rlkit.data.datasets.rows import Chunks, Scratch


def unreadable(what: object, error: object) -> ValueError:
    """The error for a file that was cut short or altered."""
    return ValueError(f"{what} is truncated or damaged: {error}. Use another copy of it.")


def pickled(what: object) -> ValueError:
    """The error for objects, which could run any code as they are loaded."""
    return ValueError(
        f"{what} holds pickled objects, which rlkit never loads. If you trust the file, load it "
        "yourself and pass its arrays to from_episodes."
    )


def npz_chunks(file: Path, options: LoadOptions) -> Chunks:
    """The transitions in a `.npz` file."""
    with ExitStack() as stack:
        try:
            archive = stack.enter_context(zipfile.ZipFile(file))
        except zipfile.BadZipFile as error:
            raise unreadable(file, "its list of entries is missing") from error
        members = archive.namelist()
        if any(name.endswith("data.pkl") for name in members):
            raise pickled(file)

        def fetch(name: str) -> np.ndarray:
            what = f"{name!r} in {file}"
            try:
                return _read_member(archive, f"{name}.npy", what, options.scratch, stack)
            except MemoryError as error:  # The entry fits, so its header is wrong.
                raise unreadable(what, "it is smaller than its shape") from error
            except (ValueError, EOFError, NotImplementedError, zipfile.BadZipFile, zlib.error) as e:
                raise pickled(what) if "object" in str(e).lower() else unreadable(what, e) from e

        names = [name.removesuffix(".npy") for name in members if name.endswith(".npy")]
        yield from _file_chunks(Entries(names, fetch, str(file)), {}, options)


def _read_member(
    archive: zipfile.ZipFile, member: str, what: str, scratch: Scratch, stack: ExitStack
) -> np.ndarray:
    """An array of the archive. One that is too large for RAM is unpacked, and then mapped."""
    with archive.open(member) as stream:
        if scratch.reserve(what, archive.getinfo(member).file_size):
            return np.lib.format.read_array(stream, allow_pickle=False)
        folder = tempfile.TemporaryDirectory(
            prefix="rlkit-", dir=scratch.folder, ignore_cleanup_errors=True
        )
        unpacked = Path(stack.enter_context(folder), "array.npy")
        with unpacked.open("wb") as file:
            shutil.copyfileobj(stream, file)
    return np.load(unpacked, mmap_mode="r", allow_pickle=False)


class _Hdf5Array:
    """An HDF5 dataset whose read errors name it."""

    def __init__(self, dataset: Any, what: str) -> None:
        self.dataset, self.what = dataset, what
        self.shape, self.dtype = dataset.shape, dataset.dtype

    def __getitem__(self, index: Any) -> np.ndarray:
        try:
            return self.dataset[index]
        except OSError as error:
            raise unreadable(self.what, error) from error


def hdf5_chunks(file: Path, options: LoadOptions) -> Chunks:
    """The transitions in an HDF5 file that is laid out like D4RL's, d3rlpy's or Tianshou's."""
    h5py = require("h5py", "Reading an HDF5 file", "offline")
    names: list[str] = []

    def note(name: str, link: Any) -> None:
        if isinstance(source.get(name), h5py.Dataset):
            names.append(name)

    try:
        source = h5py.File(file, "r")
    except OSError as error:
        if error.errno:  # The system refused, as for a file that is locked by its writer.
            raise
        raise unreadable(file, error) from error
    with source:
        try:
            source.visititems_links(note)
        except (OSError, RuntimeError, KeyError) as error:
            raise unreadable(file, error) from error

        def fetch(name: str) -> _Hdf5Array:
            return _Hdf5Array(source[name], f"{name!r} in {file}")

        yield from _file_chunks(Entries(names, fetch, str(file)), source.attrs, options)


def by_name(value: Any, prefix: str = "") -> dict[str, Any]:
    """The leaves of nested mappings by their paths. A list of dicts counts as a dict of lists."""
    if isinstance(value, list | tuple) and value and isinstance(value[0], Mapping):
        steps = [step if isinstance(step, Mapping) else {} for step in value]
        keys = dict.fromkeys(key for step in steps for key in step.keys())  # noqa: SIM118
        value = {key: [step[key] for step in steps if key in step] for key in keys}
    if not isinstance(value, Mapping):
        return {prefix[:-1]: value}
    return {
        name: leaf
        for key, inner in value.items()
        for name, leaf in by_name(inner, f"{prefix}{key}/").items()
    }


def episode_arrays(
    episode: Any, options: LoadOptions, where: str, *, typed: bool = False
) -> StepArrays:
    """One episode, given as a mapping or a dataclass."""
    if dataclasses.is_dataclass(episode):
        episode = {each.name: getattr(episode, each.name) for each in dataclasses.fields(episode)}
    if not isinstance(episode, Mapping):
        raise TypeError(
            f"{where} is a {type(episode).__name__}, but from_episodes takes a list of dicts, as "
            "in [{'observations': ..., 'actions': ..., 'rewards': ...}]."
        )
    values = {name: value for name, value in by_name(episode).items() if value is not None}

    def fetch(name: str) -> np.ndarray:
        value = values[name]
        try:
            if isinstance(value, list | tuple) and value and isinstance(value[0], torch.Tensor):
                value = [as_array(step) for step in value]
            return as_array(value)
        except ValueError as error:
            raise ValueError(f"{where} has {name!r} whose steps differ in shape.") from error

    return StepArrays(Entries(list(values), fetch, where, one_episode=True), options, typed=typed)


def _file_chunks(file: Entries, attributes: Mapping[str, Any], options: LoadOptions) -> Chunks:
    names, parts = set(file.names), [file]
    if {"num_episodes", "actions_0"} <= names:
        parts = list(_d3rlpy_episodes(file))
    elif {"indices", "terminal", "acts"} <= names:
        parts = [_imitation(file)]
    elif "maxsize" in attributes and "_meta/act" in names:
        parts = list(_tianshou(file, attributes))
    for entries in parts:
        yield from StepArrays(entries, options).chunks()


def _d3rlpy_episodes(file: Entries) -> Iterator[Entries]:
    """d3rlpy 2 has `actions_0` and so on for each episode, and `observations_0_1` for a tuple."""
    episodes: dict[int, dict[str, str]] = {}
    for name in file.names:
        if found := re.fullmatch(r"(\D+)_(\d+)(?:_(\d+))?", name):
            stem, episode, part = found.groups()
            entry = stem if part is None else f"{stem}/observation/{part}"
            episodes.setdefault(int(episode), {})[entry] = name
    for episode in range(int(file.fetch("num_episodes")[()])):
        names = episodes.get(episode, {})

        def fetch(name: str, names: dict[str, str] = names) -> Any:
            return file.fetch(names[name])

        yield Entries(list(names), fetch, f"Episode {episode} of {file.where}", one_episode=True)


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
    # It also sets that flag at a time limit, so the file has no word on truncations.
    flags = {"terminal": np.zeros(steps, bool), "is_init": np.zeros(steps, bool)}
    flags["terminal"][ends], flags["is_init"][(ends + 1) % steps] = terminal, True
    names = [name for name in file.names if name not in flags]
    return Entries(
        [*names, *flags], lambda n: flags[n] if n in flags else file.fetch(n), file.where
    )


class _Unrolled:
    """The filled `rows` of a ring, oldest first. It is read by slices, like the array under it."""

    def __init__(self, array: Any, rows: range, oldest: int) -> None:
        self._array, self._parts = array, (rows[oldest:], rows[:oldest])
        self.shape, self.dtype = (len(rows), *array.shape[1:]), array.dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        older, newer = self._parts
        parts = older[start:stop], newer[max(0, start - len(older)) : max(0, stop - len(older))]
        return np.concatenate([self._array[part.start : part.start + len(part)] for part in parts])


def _tianshou(file: Entries, attributes: Mapping[str, Any]) -> Iterator[Entries]:
    """Tianshou saves a ring for each env under `_meta`, with the rows that it never filled."""
    cursor = attributes.get("_insertion_idx", attributes.get("_index"))  # Version 2, or earlier.
    if {"_offset", "_lengths", "last_index"} <= {*file.names}:
        firsts, sizes, lasts = (file.fetch(n)[:] for n in ("_offset", "_lengths", "last_index"))
        rings = list(zip(firsts, sizes, lasts + 1 - firsts, strict=True))
    elif "_size" in attributes and "buffer_num" not in attributes:
        rings = [(0, attributes["_size"], cursor or 0)]
    else:
        raise ValueError(
            f"{file.where} holds the buffers of several envs, and does not say which rows are "
            "filled. Load it with Tianshou, and pass its episodes to from_episodes."
        )
    stored = [name for name in file.names if name.startswith("_meta/")]
    names = [*(name.removeprefix("_meta/") for name in stored), *stored]
    for number, (first, size, oldest) in enumerate(rings):
        ring = range(first, first + size), oldest

        def fetch(name: str, ring: Any = ring) -> _Unrolled:
            return _Unrolled(file.fetch(f"_meta/{name.removeprefix('_meta/')}"), *ring)

        if size:
            yield Entries(
                names, fetch, f"Env {number} of {file.where}" if rings[1:] else file.where
            )
