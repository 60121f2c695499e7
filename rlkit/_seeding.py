"""Seed, save and restore the global generators of torch, NumPy and `random`."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def seed_globals(sequence: np.random.SeedSequence) -> None:
    """Seed the global generators of torch, NumPy and `random`."""
    for_torch, for_numpy, for_random = sequence.generate_state(3).tolist()
    torch.manual_seed(for_torch)
    np.random.seed(for_numpy)
    random.seed(for_random)


def seed_simulators(seed: int) -> None:
    """Seed the global generators of NumPy and `random`, which hand-written envs draw from."""
    for_numpy, for_random = np.random.SeedSequence(seed).generate_state(2).tolist()
    np.random.seed(for_numpy)
    random.seed(for_random)


@contextmanager
def seeded(seed: int | None, gpus: Sequence[Any] = ()) -> Iterator[None]:
    """Seed the global generators, unless `seed` is None, and afterwards put them back."""
    before = np.random.get_state(), random.getstate()
    try:
        with torch.random.fork_rng(gpus):
            if seed is not None:
                # `torch.manual_seed` also seeds the GPUs, which only `gpus` would put back.
                seed_torch = torch.manual_seed if gpus else torch.default_generator.manual_seed
                seed_torch(seed)
                seed_simulators(seed)
            yield
    finally:
        np.random.set_state(before[0])
        random.setstate(before[1])


def get_globals() -> dict[str, Any]:
    """The state of the global generators, as tensors and JSON values."""
    _, key, *rest = np.random.get_state()
    version, words, gauss = random.getstate()
    return {
        "torch": torch.get_rng_state(),
        "numpy": [torch.from_numpy(np.asarray(key, np.int64)), *rest],
        "random": [version, torch.tensor(words), gauss],
    }


def set_globals(state: dict[str, Any]) -> None:
    """The inverse of `get_globals`."""
    torch.set_rng_state(state["torch"].cpu().clone())
    key, position, has_gauss, cached = state["numpy"]
    np.random.set_state(("MT19937", key.tolist(), position, has_gauss, cached))
    version, words, gauss = state["random"]
    random.setstate((version, tuple(words.tolist()), gauss))
