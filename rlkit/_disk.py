"""Waiting until what was written has reached the disk."""

import os
from contextlib import suppress
from pathlib import Path


def sync_file(file: Path) -> None:
    """Flush a file that has been closed."""
    _sync(file, os.O_RDWR)  # Windows flushes only what is open for writing.


def sync_folder(folder: Path) -> None:
    """Flush the names in a folder, on the systems that can."""
    with suppress(OSError):
        _sync(folder, os.O_RDONLY)


def _sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
