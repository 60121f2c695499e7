"""Writing files without losing any: never half written, and never over another."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, TextIO

PARTIAL = ".partial"


@contextmanager
def replacing(path: Path) -> Iterator[TextIO]:
    """A file that takes the place of `path` once it is complete."""
    partial = path.with_name(path.name + PARTIAL)
    try:
        with partial.open("w", newline="", encoding="utf-8") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    """Write `value`, with the text of anything that JSON cannot hold."""
    with replacing(path) as file:
        file.write(json.dumps(value, indent=2, default=str) + "\n")


def unused(path: Path) -> Path:
    """`path`, or if that exists, the first of NAME-2, NAME-3, ... that does not."""
    names = (path.with_stem(f"{path.stem}-{n}") if n > 1 else path for n in count(1))
    return next(name for name in names if not name.exists())
