"""Checks for your own objectives."""

__all__: list[str] = []
