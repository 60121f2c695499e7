"""What the ranks of a run tell each other in every turn of its loop."""

from collections.abc import Sequence

import torch

from rlkit._moments import MomentSync
from rlkit.training.distributed.ranks import rank, world_size
from rlkit.training.distributed.summing import AllReduce


class Team:
    """Keeps the ranks in step, so that they save and stop together. They share `statistics`."""

    def __init__(self, statistics: MomentSync) -> None:
        self._statistics, self._sum = statistics, AllReduce()

    def who_failed(self, *, failed: bool) -> int | None:
        """The first rank that has no batch, if any. Otherwise the others would wait for it."""
        flags = torch.zeros(world_size())
        flags[rank()] = failed
        self._sum(flags)
        return int(flags.argmax()) if flags.any() else None

    def meet(self, orders: Sequence[int]) -> list[int]:
        """In one message, merge the statistics and find the largest of each of these numbers."""
        own = torch.cat([torch.tensor(orders, dtype=torch.float64), self._statistics.increment()])
        everyone = torch.stack(self._sum.gather(own))
        self._statistics.adopt(everyone[:, len(orders) :])
        return everyone[:, : len(orders)].amax(0).int().tolist()
