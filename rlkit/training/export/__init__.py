"""A policy in one file that runs without rlkit."""

from rlkit.training.export.exporting import export_policy

__all__ = ["export_policy"]
