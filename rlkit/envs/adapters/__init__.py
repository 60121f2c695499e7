"""Simulators of other libraries as rlkit envs."""
