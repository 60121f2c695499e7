"""A team's value from the values of its agents."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rlkit._numbers import whole
from rlkit.modules.networks import MLP


class QMixer(nn.Module):
    """`|w₂(s)|ᵀ ELU(|W₁(s)|ᵀ q + b₁(s)) + v(s)` (Rashid et al., 2018), as `[*batch, 1]`.

    It takes the state and then the agents' values `[*batch, num_agents]`. The state may be several
    tensors of any shape `[*batch, ...]`, with `state_features` numbers in all. The result never
    falls when a value rises, so the agents' best actions are also the team's. It starts close to
    an ELU of VDN's sum, from which it learns faster than from random weights.

    Args:
        state_features: The size of the state.
        num_agents: The agents of the team.
        width: The units of the mixing layer.
        hyper_sizes: The hidden layers of the networks that give `W₁` and `w₂`.
        layer_norm: Normalise all hidden layers. Without it, values diverge over long horizons.

    >>> QMixer(5, 3)(torch.zeros(8, 5), torch.zeros(8, 3)).shape
    torch.Size([8, 1])
    """

    def __init__(
        self,
        state_features: int,
        num_agents: int,
        *,
        width: int = 32,
        hyper_sizes: Sequence[int] = (64,),
        layer_norm: bool = True,
    ) -> None:
        super().__init__()
        self.num_agents, self.width = whole("num_agents", num_agents), whole("width", width)

        def hyper(outputs: int, hidden_sizes: Sequence[int], start: float) -> MLP:
            net = MLP(state_features, outputs, hidden_sizes, layer_norm=layer_norm)
            net.layers[-1] = _NearlyConstant([state_features, *hidden_sizes][-1], outputs, start)
            return net

        self.first_weight = hyper(num_agents * width, hyper_sizes, width**-0.5)
        self.first_bias = hyper(width, (), 0.0)
        self.second_weight = hyper(width, hyper_sizes, width**-0.5)
        self.state_value = hyper(1, (width,), 0.0)

    def forward(self, *inputs: Tensor) -> Tensor:
        *parts, values = inputs
        if not parts or values.shape[-1] != self.num_agents:
            raise ValueError(
                f"This QMixer takes a state and then the values of {self.num_agents} agents, but "
                f"got shapes {[tuple(x.shape) for x in inputs]}. Count the agents of all groups."
            )
        state = torch.cat([part.reshape(*values.shape[:-1], -1) for part in parts], -1)
        weight = self.first_weight(state).abs().unflatten(-1, (self.num_agents, self.width))
        hidden = F.elu((values.unsqueeze(-1) * weight).sum(-2) + self.first_bias(state))
        mixed = (hidden * self.second_weight(state).abs()).sum(-1, keepdim=True)
        return mixed + self.state_value(state)


class _NearlyConstant(nn.Linear):
    """A layer whose outputs all start near `start`, also when it is reset."""

    def __init__(self, in_features: int, out_features: int, start: float) -> None:
        self.start = start
        super().__init__(in_features, out_features)

    def reset_parameters(self) -> None:
        limit = 0.01 * self.in_features**-0.5  # At zero, all units would stay alike.
        nn.init.uniform_(self.weight, -limit, limit)
        nn.init.constant_(self.bias, self.start)
