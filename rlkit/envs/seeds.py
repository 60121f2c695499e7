"""Independent random streams from one seed."""

from typing import Any

import numpy as np

# The first spawn key of each kind of stream. Those below 2^31 are the members of a batch. The last
# two differ in that `later_seed` adds a second key.
_OWN, PARALLEL_WORKER, COLLECTOR_WORKER, _LATER = 2**31, 2**31 + 1, 2**31 + 2, 2**31 + 2


def check_seed(seed: int) -> int:
    """`seed` as a Python int, if it is a valid seed."""
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise ValueError(f"A seed is a whole number, zero or more, but got {seed!r}.")
    return int(seed)


def spawn_seeds(seed: int, n: int) -> list[int]:
    """The seeds that a batch of `n` envs gives its members for `set_seed(seed)`.

    They come from `numpy.random.SeedSequence`, so batches seeded 0 and 1 share no stream, and
    they fit an int32, which some simulators require.

    >>> set(spawn_seeds(0, 4)) & set(spawn_seeds(1, 4))
    set()
    """
    children = np.random.SeedSequence(check_seed(seed)).spawn(n)
    return [int(child.generate_state(1)[0]) >> 1 for child in children]


def stream_seed(seed: int, stream: int) -> int:
    """The seed of one of an env's own generators, apart from those of its members."""
    return int(np.random.SeedSequence(seed, spawn_key=(_OWN, stream)).generate_state(1)[0])


def later_seed(seed: Any, progress: int) -> Any:
    """What replaces a seed, or a list of them, when a run that got this far starts new episodes."""
    if isinstance(seed, list):
        return [later_seed(each, progress) for each in seed]
    sequence = np.random.SeedSequence(seed, spawn_key=(_LATER, progress))
    return int(sequence.generate_state(1)[0]) >> 1
