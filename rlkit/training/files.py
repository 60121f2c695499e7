"""Naming files."""

from rlkit._disk import unused_path

unused = unused_path
