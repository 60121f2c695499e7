"""Writing files without losing any: never half written, and never over another by accident."""

import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any


@contextmanager
def atomic_write(path: Path, *, suffix: str = "", durable: bool = True) -> Iterator[Path]:
    """A draft path beside `path`, at which the block creates a file or a folder.

    When the block ends, the draft becomes `path` in one step. A file replaces a file, and a folder
    replaces only an empty folder. If the block raises, the draft is removed and `path` stays as it
    was. A killed process leaves its draft, `NAME.<hex digits>.partial`.

    Args:
        path: The file or folder to write. Its parent folders are made.
        suffix: Ends the draft's name, for a writer that chooses its format by the name.
        durable: Wait for the disk, so that the result also survives a power cut.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name[:100]}.{secrets.token_hex(4)}.partial{suffix}")
    try:
        yield draft
        if durable:
            for part in (*draft.rglob("*"), draft):
                sync(part)
        if not draft.is_dir():
            draft.replace(path)
    except BaseException:
        with suppress(OSError):
            if draft.is_dir():
                shutil.rmtree(draft)
            else:
                draft.unlink()
        raise
    if draft.is_dir():
        _rename_folder(draft, path)
    if durable:
        sync(path.parent)


def _rename_folder(draft: Path, path: Path) -> None:
    """A folder may hold hours of work, so it is kept if another writer has taken `path`."""
    with suppress(OSError):  # Not every system can rename onto an empty folder.
        path.rmdir()
    try:
        draft.rename(path)
    except OSError as error:
        raise OSError(
            error.errno,
            f"The folder is complete in {draft}, but could not be renamed to {path}: "
            f"{error.strerror}. Rename it yourself.",
        ) from error


def is_draft(name: str, of: str) -> bool:
    """Whether `name` is what an unfinished `atomic_write` of the file named `of` left."""
    return name.startswith(f"{of}.") and name.endswith(".partial")


def sync(path: Path) -> None:
    """Wait until a closed file, or the list of names in a folder, has reached the disk."""
    if path.is_dir():
        with suppress(OSError):  # Not every system can flush a folder.
            _fsync(path, os.O_RDONLY)
    else:
        _fsync(path, os.O_RDWR)  # Windows flushes only what is open for writing.


def _fsync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_json(path: Path, value: Any, *, durable: bool = True) -> None:
    """Write `value` atomically, with the text of anything that JSON cannot hold."""
    with atomic_write(path, durable=durable) as draft:
        draft.write_text(json.dumps(value, indent=2, default=str) + "\n", encoding="utf-8")


def unused_path(path: Path) -> Path:
    """`path`, or if that exists, the first of NAME-2, NAME-3, ... that does not."""
    names = (path.with_stem(f"{path.stem}-{n}") if n > 1 else path for n in count(1))
    return next(name for name in names if not name.exists())
