"""A policy in one file that runs without rlkit."""
