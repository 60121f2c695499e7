"""Checks for your own simulators."""

__all__: list[str] = []
