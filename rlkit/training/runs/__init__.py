"""A run: its folder, settings, logs, scores and plots."""
