"""Place the values between kernels in one block of memory, which those that are dead give back."""

from collections.abc import Iterable, Sequence

from rlkit.graphs.cpu.values import Value

_LINE = 64  # The bytes of a cache line, and of the widest vector.


def lifetimes(touched: Sequence[Iterable[Value]]) -> dict[Value, tuple[int, int]]:
    """The first and the last kernel that touches each value, given the values of each kernel."""
    spans: dict[Value, tuple[int, int]] = {}
    for i, values in enumerate(touched):
        for value in values:
            spans[value] = spans.get(value, (i,))[0], i
    return spans


def plan(spans: dict[Value, tuple[int, int]]) -> tuple[dict[Value, int], int]:
    """The first byte of each value, and the size of the block. `spans` is in order of birth.

    Each takes the lowest gap that fits, which keeps the block small enough for the caches.
    """
    starts: dict[Value, int] = {}
    alive: list[tuple[int, int, int]] = []  # a first byte, the byte after the last, and the death
    size = 0
    for value, (birth, death) in spans.items():
        length, start = -(-value.size * value.dtype.itemsize // _LINE) * _LINE, 0
        alive = sorted(each for each in alive if each[2] >= birth)
        for begin, end, _ in alive:
            if begin - start >= length:
                break
            start = max(start, end)
        alive.append((start, start + length, death))
        starts[value], size = start, max(size, start + length)
    return starts, size
