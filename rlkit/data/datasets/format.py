"""Version 1 of the dataset format: a manifest, and one file of raw rows for each key."""

import json
import math
import mmap
import os
import zlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import torch
from tensordict import TensorDict

from rlkit._keys import KeyPath, aside, show, to_path
from rlkit._tensordicts import Groups, Leaves
from rlkit.data.buffers.memory import raw
from rlkit.data.continuity import DONE, EPISODE, IS_INIT, TERMINATED, TRUNCATED
from rlkit.data.datasets.info import DatasetInfo, as_dataset
from rlkit.data.datasets.rows import map_file, memory_budget, view

MANIFEST = "dataset.json"
FORMAT = "rlkit-dataset"
VERSION = 1
_ENV_SETTINGS = ("env", "env_kwargs", "wrappers", "max_episode_steps")
_DTYPES = {
    str(dtype).removeprefix("torch."): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}


def refuse_used(folder: Path) -> None:
    """Raise unless a dataset can be written to `folder`."""
    if folder.suffix.lower() in (".npz", ".h5", ".hdf5"):
        raise ValueError(
            f"A dataset is written as a folder, not as a {folder.suffix} file. Leave the suffix "
            f"out: {folder.with_suffix('')}"
        )
    if os.path.lexists(folder) and (not folder.is_dir() or os.listdir(folder)):
        raise FileExistsError(
            f"{folder} exists and is not an empty folder, and a dataset never overwrites "
            "anything. Choose another path."
        )


def write(
    folder: Path,
    chunks: Iterable[tuple[Leaves, Groups]],
    metadata: Mapping[str, Any],
    info: Callable[[], DatasetInfo],
) -> None:
    """Append chunks to their columns in an empty folder. `info` is asked after the last."""
    columns: dict[KeyPath, dict[str, Any]] = {}
    files: dict[KeyPath, IO[bytes]] = {}
    shapes: dict[KeyPath, tuple[int, ...]] = {}
    manifest: dict[str, Any] = {"format": FORMAT, "version": VERSION, "rows": 0}
    with ExitStack() as stack:
        for chunk, groups in chunks:
            for path, rows in chunk.items():
                if path not in files:
                    name = f"{len(files)}.bin"
                    files[path] = stack.enter_context((folder / name).open("xb"))
                    dtype, shape = str(rows.dtype).removeprefix("torch."), rows.shape[1:]
                    columns[path] = {"key": path, "file": name, "dtype": dtype, "shape": shape}
                content = raw(rows)
                files[path].write(content)
                columns[path]["crc32"] = zlib.crc32(content, columns[path].get("crc32", 0))
            manifest["rows"] += len(chunk.get(DONE, ()))
            shapes |= groups
    manifest["groups"] = [{"key": path, "shape": shape} for path, shape in shapes.items()]
    manifest |= {"columns": list(columns.values()), "metadata": dict(metadata)}
    if (known := info()) != DatasetInfo():
        manifest["info"] = known.to_json()
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n", encoding="utf-8")


def _damaged(folder: Path, why: object) -> ValueError:
    return ValueError(f"The dataset {folder} is damaged: {why}. Use another copy of it.")


def _manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except ValueError as error:
        raise _damaged(folder, f"{MANIFEST} is not valid JSON: {error}") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise ValueError(f"{folder / MANIFEST} is not the manifest of an rlkit dataset.")
    if manifest.get("version") != VERSION:
        raise ValueError(
            f"The dataset {folder} has format version {manifest.get('version')!r}, and this rlkit "
            f"knows only version {VERSION}. Upgrade rlkit."
        )
    return manifest


def _count(value: Any) -> int:
    if type(value) is not int or value < 0:
        raise ValueError(f"{value!r} is not a size")
    return value


def _key(entry: Mapping[str, Any]) -> KeyPath:
    if not isinstance(entry["key"], list) or not entry["key"]:
        raise ValueError(f"{entry['key']!r} is not a list of names")
    return to_path(tuple(entry["key"]))


def _info(manifest: Mapping[str, Any]) -> DatasetInfo:
    if "info" in manifest:
        return DatasetInfo.from_json(manifest["info"])
    notes = manifest.get("metadata", {})
    if not {"env", "sources"} <= notes.keys():  # `rlkit collect` notes both.
        return DatasetInfo()
    return DatasetInfo(env={name: notes[name] for name in _ENV_SETTINGS if name in notes})


def read(folder: Path, *, verify: bool) -> tuple[TensorDict, list[Any]]:
    """The dataset, and the mappings that its tensors are views of."""
    manifest = _manifest(folder)
    try:
        rows, info = _count(manifest["rows"]), _info(manifest)
        groups = {_key(each): tuple(map(_count, each["shape"])) for each in manifest["groups"]}
        columns = {
            _key(each): (
                folder / Path(each["file"]).name,
                (rows, *map(_count, each["shape"])),
                _DTYPES[each["dtype"]],
                each["crc32"],
            )
            for each in manifest["columns"]
        }
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise _damaged(folder, f"{MANIFEST} has a missing or wrong entry: {error}") from None
    leaves, memories = {}, []
    for path, (file, shape, dtype, crc32) in columns.items():
        what, size = f"{file.name}, which holds {show(path)},", math.prod(shape) * dtype.itemsize
        if not file.is_file():
            raise _damaged(folder, f"{what} is missing")
        if file.stat().st_size != size:
            raise _damaged(folder, f"{what} has {file.stat().st_size:,} bytes, not {size:,}")
        if any(path[: len(g)] == g and shape[1 : 1 + len(s)] != s for g, s in groups.items()):
            raise _damaged(folder, f"{what} does not have the shape of its group")
        with file.open("rb") as stream:
            memories.append(map_file(stream))
        if verify and zlib.crc32(memories[-1]) != crc32:
            raise _damaged(folder, f"{what} does not match its checksum")
        leaves[path] = view(memories[-1], shape, dtype)
    for path in (IS_INIT, EPISODE, DONE, TERMINATED, TRUNCATED):
        if path not in leaves and aside(path) not in leaves:
            raise _damaged(folder, f"{MANIFEST} does not list {show(path)}")
    return as_dataset(leaves, groups, info), memories


def expect_random_reads(memories: list[Any]) -> None:
    """Turn read-ahead off if the files cannot stay cached: it reads many pages for each row."""
    if hasattr(mmap, "MADV_RANDOM") and sum(map(len, memories)) > 2 * memory_budget():
        for memory in filter(len, memories):
            memory.madvise(mmap.MADV_RANDOM)
