"""Small networks and batches for the tests of off-policy losses."""

import torch
from tensordict import TensorDict
from torch import nn

from rlkit.modules import MLP, ValueOperator
from rlkit.specs import Bounded, Categorical

BOX, CHOICE, BOTH = Bounded(-2.0, 2.0, (2,)), Categorical(3), ["observation", "action"]


def net(inputs, outputs):
    return MLP(inputs, outputs, [8], activation=nn.Tanh)


def critics(count=2):
    return [ValueOperator(net(5, 1), BOTH) for _ in range(count)]


def transitions(spec, n=16):
    ended = torch.rand(n, 1)
    after = {
        "observation": torch.randn(n, 3),
        "reward": torch.randn(n, 1),
        "done": ended < 0.5,
        "terminated": ended < 0.25,
    }
    return TensorDict(observation=torch.randn(n, 3), action=spec.rand(n), next=after, batch_size=n)


def nudge(module):
    """Move the online weights away from their targets."""
    with torch.no_grad():
        for parameter in module.parameters():
            if parameter.requires_grad and parameter.ndim:
                parameter.add_(0.3 * torch.randn_like(parameter))


def total(out):
    return sum(value for name, value in out.items() if name.startswith("loss"))


def trained(module):
    return [p for p in module.parameters() if p.requires_grad]
