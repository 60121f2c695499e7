"""The folder of a checkpoint. Renaming its manifest into place is the one step that commits."""

import json
import re
import secrets
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from rlkit._disk import atomic_write, is_draft, sync

MANIFEST = "checkpoint.json"
FORMAT = "rlkit-checkpoint"
VERSION = 1
LOCK = "checkpoint.lock"
# Tensors, and a draft of the manifest by release 0.1.
_WRITTEN = re.compile(r"rlkit-[0-9a-f]{16}\.(safetensors|pending)")


def new_file(folder: Path) -> Path:
    """A name that no earlier save has used, so that tensors are never written in place."""
    return folder / f"rlkit-{secrets.token_hex(8)}.safetensors"


def _is_from_a_save(name: str) -> bool:
    return bool(_WRITTEN.fullmatch(name)) or is_draft(name, of=MANIFEST)


def damaged(folder: Path, why: object) -> ValueError:
    """The error for a checkpoint that was truncated or altered."""
    return ValueError(
        f"The checkpoint {folder} is damaged: {why}. Nothing was loaded. Use another copy of it."
    )


def _checksum(content: Any) -> int:
    return zlib.crc32(json.dumps(content, separators=(",", ":")).encode())


def _parse(folder: Path) -> dict[str, Any] | None:
    """The manifest, unverified, or None if it is not one of rlkit's."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except (FileNotFoundError, IsADirectoryError, ValueError):
        return None
    return manifest if isinstance(manifest, dict) and manifest.get("format") == FORMAT else None


def _check_version(folder: Path, manifest: dict[str, Any]) -> None:
    version = manifest.get("version")
    if isinstance(version, int) and version > VERSION:
        raise ValueError(
            f"The checkpoint {folder} has format version {version}, and this rlkit knows only "
            f"version {VERSION}. Upgrade rlkit."
        )


def read_manifest(folder: Path) -> dict[str, Any]:
    """The verified manifest."""
    file = folder / MANIFEST
    if not file.is_file():
        raise FileNotFoundError(
            f"There is no checkpoint at {folder}: {MANIFEST} is missing. Pass the folder that "
            "was given to save()."
        )
    manifest = _parse(folder)
    if manifest is None:
        raise damaged(folder, f"{file} is cut short or is not the manifest of an rlkit checkpoint")
    _check_version(folder, manifest)
    if manifest.pop("crc32", None) != _checksum(manifest):
        raise damaged(folder, f"{file} does not match its checksum")
    return manifest


def check_replaceable(folder: Path) -> None:
    """Refuse a folder unless it is empty, a checkpoint or what an interrupted save left."""
    manifest = _parse(folder)
    if manifest is not None:
        _check_version(folder, manifest)
        return
    names = {file.name for file in folder.iterdir()} - {LOCK}
    foreign = {name for name in names if not _is_from_a_save(name)}
    if foreign != names:  # Beside our own files, an unreadable manifest is a damaged one of ours.
        foreign.discard(MANIFEST)
    if foreign:
        raise FileExistsError(
            f"{folder} is not a checkpoint and holds other files, such as {min(foreign)!r}. "
            "Save to a new or empty folder."
        )


def commit(folder: Path, content: dict[str, Any]) -> None:
    """Make the files that `content` names the checkpoint, in one atomic step."""
    manifest = {"format": FORMAT, "version": VERSION, **content}
    sync(folder)  # The names of the files must reach the disk before the manifest that lists them.
    with atomic_write(folder / MANIFEST) as draft:
        draft.write_bytes(json.dumps({**manifest, "crc32": _checksum(manifest)}).encode())
    sync(folder.parent)


def sweep(folder: Path) -> None:
    """Remove the files of earlier and interrupted saves, as judged by the manifest on disk."""
    try:
        manifest = read_manifest(folder)
        used = {entry["file"] for entry in (manifest["random"], *manifest["objects"].values())}
    except FileNotFoundError:
        used = set()
    except ValueError:  # Until a save replaces a damaged manifest, its tensors may be of use.
        return
    for file in folder.iterdir():
        if _is_from_a_save(file.name) and file.name not in used:
            with suppress(OSError):
                file.unlink()


@contextmanager
def locked(file: Path, *, wait: bool = True) -> Iterator[None]:
    """Hold a lock on `file`, which dies with the process. Without `wait`, it may raise Timeout."""
    lock = FileLock(file, thread_local=False)
    try:
        with suppress(NotImplementedError):  # Some network file systems have no locks.
            lock.acquire(timeout=-1 if wait else 0)
        yield
    finally:
        lock.release()
