"""The least memory that a run's settings ask for, by the names that recipes give their sizes."""

import os
from itertools import pairwise
from typing import Any

import torch

from rlkit.data.buffers.memory import amount, free_memory
from rlkit.envs.make import check_count

_PER_CORE = 16  # Of threads, and of workers.
_PER_WEIGHT = 16  # Bytes for it, its gradient and Adam's two moments.
_PER_FRAME = 16  # Bytes for the least that a transition has: observation, action, reward, flags.
# Each with the size of its smallest kernel.
_LAYERS = {"hidden_sizes": 1, "critic_sizes": 1, "channels": 9, "widths": 3}
_OUTPUTS = ("num_atoms", "num_quantiles")
_BATCHES = ("num_envs", "batch_size")


def least_memory(config: Any) -> dict[tuple[str, ...], int]:
    """A lower bound, in bytes, on each large thing in a run, by the settings that size it."""

    def size(name: str) -> int:
        value = getattr(config, name, None)
        return value if isinstance(value, int) else 1

    needs: dict[tuple[str, ...], int] = {}
    for name, kernel in _LAYERS.items():
        widths = getattr(config, name, None)
        if isinstance(widths, tuple) and widths and all(isinstance(n, int) for n in widths):
            weights = kernel * sum(a * b for a, b in pairwise((1, *widths, 1)))
            needs[name, "num_critics"] = _PER_WEIGHT * weights * size("num_critics")
            if name == "hidden_sizes":
                needs |= {(rows, name): 4 * size(rows) * sum(widths) for rows in _BATCHES}
                needs |= {(n, name): _PER_WEIGHT * size(n) * widths[-1] for n in _OUTPUTS}
    seen = config.raw_specs.observation.leaves().values() if config.raw_specs else ()
    frame = _PER_FRAME + sum(spec.shape.numel() * spec.dtype.itemsize for spec in seen)
    rollout = "num_envs", "steps", "frame_stack"
    needs[rollout] = frame * size("num_envs") * size("steps") * size("frame_stack")
    kept = size("buffer_size")
    filled = kept if getattr(config, "save_buffer", True) else min(kept, size("frames"))
    needs["buffer_size",] = _PER_FRAME * filled
    return needs


def check_sizes(config: Any) -> None:
    """Raise if a run with these settings cannot fit this machine."""
    check_count(getattr(config, "num_envs", 1), native=True)
    cores = os.cpu_count() or 1
    for name in "threads", "num_workers":
        if (count := getattr(config, name) or 1) > _PER_CORE * cores:
            raise ValueError(
                f"{name}={count:,} is more than the limit of {_PER_CORE} for each of this "
                f"machine's {cores} cores. Lower it."
            )
    needs, free = config.least_memory(), free_memory()
    if (device := torch.device(config.device)).type == "cuda":
        free += torch.cuda.get_device_properties(device).total_memory
    if sum(needs.values()) > free:
        largest = max(needs, key=needs.__getitem__)
        given = [f"{n}={value}" for n in largest if (value := getattr(config, n, 1)) != 1]
        raise ValueError(
            f"With {' and '.join(given)} the run needs at least {amount(sum(needs.values()))} of "
            f"memory, but {amount(free)} is free. Choose smaller sizes."
        )
