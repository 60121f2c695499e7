"""An env and a policy whose actions show which weights a worker has."""

from itertools import islice

import torch
from torch import nn

from rlkit.specs import Unbounded
from rlkit.testing import CountingEnv


def take(collector, batches=1):
    return torch.cat(list(islice(collector, batches)), -1)


def dial(length=3, **options):
    return CountingEnv(length, action_spec=Unbounded(()), **options)


def act(td, value):
    return td.set("action", torch.zeros(td.batch_size) + value)


class Constant(nn.Module):
    def __init__(self, size=1):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.register_buffer("shift", torch.zeros(()), persistent=False)
        self.scale = 1.0

    def forward(self, td):
        value = (self.weight[0] + self.shift) * self.scale
        return act(td, value if self.training else -value)


def actions(collector):
    return take(collector)["action"].unique().tolist()
