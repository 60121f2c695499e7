"""Checks for your own buffers."""

__all__: list[str] = []
