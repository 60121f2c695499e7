"""Replay buffers, with their storages and samplers."""
