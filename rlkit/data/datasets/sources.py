"""Opening .npz files, HDF5 files and episodes as tables. Only the entries in use are read."""

import dataclasses
import math
import pathlib
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.lib import format as npy

from rlkit._extras import require
from rlkit._tensordicts import Leaves
from rlkit.data.buffers.checks import as_array
from rlkit.data.datasets import rows as _rows
from rlkit.data.datasets.reading import Reader
from rlkit.data.datasets.tables import Table

Chunks = Iterator[tuple[str, Leaves]]


def unreadable(what: object, error: object) -> ValueError:
    """The error for a file that was cut short or altered."""
    return ValueError(f"{what} is truncated or damaged: {error}. Use another copy of it.")


def npz_chunks(file: pathlib.Path, reader: Reader) -> Chunks:
    """The transitions in a `.npz` file."""
    try:
        archive = zipfile.ZipFile(file)
    except zipfile.BadZipFile as error:
        raise unreadable(file, "its list of entries is missing") from error
    with archive:
        members = {m.filename[:-4]: m for m in archive.infolist() if m.filename.endswith(".npy")}
        if any(name.endswith("data.pkl") for name in archive.namelist()):
            raise pickled(file)

        def fetch(name: str) -> np.ndarray:
            return _read_npy(archive, members[name], f"{name!r} in {file}", reader.scratch)

        table = Table(list(members), fetch, reader, str(file))
    yield from table.chunks()


def pickled(what: object) -> ValueError:
    """The error for objects, which could run any code as they are loaded."""
    return ValueError(
        f"{what} holds pickled objects, which rlkit never loads. If you trust the file, load it "
        "yourself and pass its arrays to from_episodes."
    )


def _read_npy(
    archive: zipfile.ZipFile, member: zipfile.ZipInfo, what: str, scratch: _rows.Scratch
) -> np.ndarray:
    """Unlike `np.load`, it knows the size before it allocates, and can fill a scratch file."""
    faults = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError)
    try:
        with archive.open(member) as stream:
            try:
                old = npy.read_magic(stream) == (1, 0)
                read_header = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
                shape, fortran, dtype = read_header(stream)
            except ValueError as error:
                raise unreadable(what, error) from error
            if dtype.hasobject:
                raise pickled(what)
            size, held = math.prod(shape) * dtype.itemsize, member.file_size - stream.tell()
            if size != held:
                why = f"its shape {shape} takes {size:,} bytes, but it has {held:,}"
                raise unreadable(what, why)
            memory = scratch.bytes(what, size)
            for start, stop in _rows.spans(size, 1):
                part = stream.read(stop - start)
                if len(part) != stop - start:
                    raise unreadable(what, "it ends early")
                memory[start:stop] = np.frombuffer(part, np.uint8)
    except faults as error:
        raise unreadable(what, error) from error
    return np.ndarray(shape, dtype, memory, order="F" if fortran else "C")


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


def hdf5_chunks(file: pathlib.Path, reader: Reader) -> Chunks:
    """The transitions in an HDF5 file that is laid out like D4RL's."""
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

        yield from Table(names, fetch, reader, str(file)).chunks()


def named(value: Any, prefix: str = "") -> dict[str, Any]:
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
        for name, leaf in named(inner, f"{prefix}{key}/").items()
    }


def episode_table(episode: Any, reader: Reader, where: str, *, typed: bool = False) -> Table:
    """One episode, given as a mapping or a dataclass."""
    if dataclasses.is_dataclass(episode):
        episode = {each.name: getattr(episode, each.name) for each in dataclasses.fields(episode)}
    if not isinstance(episode, Mapping):
        raise TypeError(
            f"{where} is a {type(episode).__name__}, but from_episodes takes a list of dicts, as "
            "in [{'observations': ..., 'actions': ..., 'rewards': ...}]."
        )
    values = {name: value for name, value in named(episode).items() if value is not None}

    def fetch(name: str) -> np.ndarray:
        value = values[name]
        try:
            if isinstance(value, list | tuple) and value and isinstance(value[0], torch.Tensor):
                value = [as_array(step) for step in value]
            return as_array(value)
        except ValueError as error:
            raise ValueError(f"{where} has {name!r} whose steps differ in shape.") from error

    return Table(list(values), fetch, reader, where, single=True, typed=typed)


def episode_chunks(episodes: Iterable[Any], reader: Reader) -> Chunks:
    """The transitions of episodes, which are taken one at a time."""
    for number, episode in enumerate(episodes):
        yield from episode_table(episode, reader, f"Episode {number}").chunks()
