"""Transforms. `rlkit.envs` exports them."""
