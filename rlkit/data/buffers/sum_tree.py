"""The tree from which rows are drawn in proportion to their masses."""

import numpy as np

from rlkit.data.buffers.memory import zeros
from rlkit.data.buffers.ring import kernels


class SumTree:
    """The float64 sum and the smallest of the positive `leaves`, for each subtree.

    A negative leaf holds the mass of a row that cannot be drawn for now.

    >>> tree = SumTree(500)
    >>> tree.put(np.array([3, 7, 9]), np.array([1.0, 2.0, -5.0]))
    >>> tree.total, tree.lowest, tree.find(np.array([0.0, 1.0, 3.0])).tolist()
    (3.0, 1.0, [3, 7, 7])
    """

    def __init__(self, capacity: int) -> None:
        fanout, starts, width = kernels().FANOUT, [0], max(capacity, 2)
        while width > 1:
            width = -(-width // fanout)
            starts.append(starts[-1] + width * fanout)
        self._levels = np.array(starts)  # Where each level starts, from the leaves to the root.
        padded = zeros(starts[-1] + 1 + fanout, np.float64, "the priorities")
        self._sums = padded[-padded.ctypes.data % 64 // 8 :][: starts[-1] + 1]  # On a cache line.
        self._lows = np.full(len(self._sums) - starts[1], np.inf)
        self.leaves = self._sums[:capacity]

    @property
    def total(self) -> float:
        """The sum of the masses that can be drawn."""
        return self._sums.item(-1)

    @property
    def lowest(self) -> float:
        """The smallest mass that can be drawn."""
        return self._lows.item(-1)

    def put(self, slots: np.ndarray, leaves: np.ndarray | float) -> None:
        """Set leaves, sign included."""
        self.leaves[slots] = leaves
        self.refresh(slots)

    def reweigh(self, slots: np.ndarray, masses: np.ndarray) -> None:
        """Change masses, but not which rows can be drawn. Of duplicates the largest counts."""
        kernels().assign(self._sums, slots, masses)
        self.refresh(slots)

    def refresh(self, slots: np.ndarray) -> None:
        """Update the sums above leaves that have changed."""
        kernels().refresh(self._sums, self._lows, self._levels, slots)

    def find(self, targets: np.ndarray) -> np.ndarray:
        """The slots in which these cumulative masses fall."""
        return kernels().descend(self._sums, self._levels, targets)
