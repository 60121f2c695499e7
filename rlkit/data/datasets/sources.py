"""Opening .npz files, HDF5 files and episodes. Only the entries in use are read."""

import dataclasses
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rlkit._extras import require
from rlkit.data.columns import as_array
from rlkit.data.datasets.arrays import StepArrays
from rlkit.data.datasets.libraries import Entries, as_plain_arrays
from rlkit.data.datasets.options import LoadOptions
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


def _file_chunks(file: Entries, attributes: Mapping[str, Any], options: LoadOptions) -> Chunks:
    for entries in as_plain_arrays(file, attributes):
        yield from StepArrays(entries, options).chunks()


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


def episode_chunks(episodes: Iterable[Any], options: LoadOptions) -> Chunks:
    """The transitions of episodes, which are taken one at a time."""
    for number, episode in enumerate(episodes):
        yield from episode_arrays(episode, options, f"Episode {number}").chunks()
