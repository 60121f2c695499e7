"""Linear layers whose weights are noisy, so that a network learns how much to explore."""

import math
from typing import TypeVar

import torch
from tensordict.nn import interaction_type
from torch import Tensor, nn
from torch.nn import functional as F

from rlkit.modules.actors import is_sampling

Module = TypeVar("Module", bound=nn.Module)


class NoisyLinear(nn.Linear):
    """`y = (μ_W + σ_W ε_W) x + μ_b + σ_b ε_b`, with factorised noise (Fortunato et al., 2018).

    `weight` and `bias` are μ, and `weight_sigma` and `bias_sigma` start at `sigma_init / √inputs`.
    Every call draws anew, so there is no noise to reset or to save.

    - Under the `RANDOM` interaction type, as in a collector, each row has a draw of its own.
    - With no interaction type and in training mode, as in a loss, the rows share a draw.
    - Otherwise, as in `evaluate`, `predict` and `export`, there is no noise.

    >>> layer, x = NoisyLinear(4, 2), torch.ones(4)
    >>> layer(x).equal(layer(x)), layer.eval()(x).equal(layer(x))
    (False, True)
    """

    def __init__(self, in_features: int, out_features: int, *, sigma_init: float = 0.5) -> None:
        if not 0 < sigma_init < math.inf:
            raise ValueError(f"sigma_init must be finite and above 0, but got {sigma_init}.")
        super().__init__(in_features, out_features)
        self.sigma_init = sigma_init
        self.weight_sigma = nn.Parameter(torch.empty_like(self.weight))
        self.bias_sigma = nn.Parameter(torch.empty_like(self.bias))
        self._reset_sigmas()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._reset_sigmas()

    def _reset_sigmas(self) -> None:
        for name, sigma in self.named_parameters():  # `nn.Linear` first asks before they exist.
            if name.endswith("_sigma"):
                nn.init.constant_(sigma, self.sigma_init / math.sqrt(self.in_features))

    def forward(self, input: Tensor) -> Tensor:
        if is_sampling():
            # The noise has rank one, so no row needs a matrix of its own.
            inward, outward = self._draw(input.shape[:-1])
            spread = F.linear(input * inward, self.weight_sigma, self.bias_sigma)
            return super().forward(input) + outward * spread
        if self.training and interaction_type() is None:
            inward, outward = self._draw(())
            weight = self.weight + self.weight_sigma * outward.unsqueeze(-1) * inward
            return F.linear(input, weight, self.bias) + self.bias_sigma * outward
        return super().forward(input)

    def _draw(self, rows: tuple[int, ...]) -> list[Tensor]:
        sizes, like = [self.in_features, self.out_features], self.weight
        unit = torch.randn((*rows, sum(sizes)), dtype=like.dtype, device=like.device)
        return list((unit.sign() * unit.abs().sqrt()).split(sizes, -1))


def make_noisy(network: Module, *, sigma_init: float = 0.5) -> Module:
    """Replace the linear layers in `network` by noisy ones that keep their weights. Returns it.

    >>> from rlkit.modules import MLP
    >>> type(make_noisy(MLP(4, 2)).layers[-1]).__name__
    'NoisyLinear'
    """
    places = [
        (parent, name, layer)
        for parent in network.modules()
        for name, layer in parent.named_children()
        if isinstance(layer, nn.Linear) and not isinstance(layer, NoisyLinear)
    ]
    if not places:
        raise ValueError(f"This {type(network).__name__} holds no nn.Linear to make noisy.")
    for parent, name, layer in places:
        noisy = NoisyLinear(layer.in_features, layer.out_features, sigma_init=sigma_init)
        noisy.to(layer.weight).train(layer.training)
        noisy.weight, noisy.bias = layer.weight, layer.bias
        setattr(parent, name, noisy)
    return network
