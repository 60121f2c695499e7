"""Saving and loading state."""
