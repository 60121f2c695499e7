"""The `rlkit` command."""

from rlkit.cli.entry import main

__all__ = ["main"]
