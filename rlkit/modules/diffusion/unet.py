"""The denoiser of trajectories."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rlkit._numbers import whole
from rlkit.modules.networks import MLP

_FREQUENCIES = 8


class TemporalUNet(nn.Module):
    """A U-Net of residual convolutions over time (Janner et al., 2022).

    Each entry of `widths` after the first halves the rows, so the horizon must be a multiple of
    `2 ** (len(widths) - 1)`. The noise level, the context and the mean of the rows scale and shift
    every block. The net is told which rows are pinned, so it can plan with and without a goal.
    With `octaves`, it also sees each feature's sine and cosine at that many doubling frequencies,
    from which it learns the sharp edge of a constraint far sooner.

    >>> net = TemporalUNet(3, widths=(8, 16), context_dim=4)
    >>> states, pinned = torch.zeros(5, 6, 3), torch.zeros(5, 6, dtype=torch.bool)
    >>> net(states, torch.rand(5), torch.zeros(5, 4), pinned).shape
    torch.Size([5, 6, 3])
    """

    def __init__(
        self,
        state_dim: int,
        widths: Sequence[int] = (32, 64, 128),
        *,
        context_dim: int = 32,
        kernel_size: int = 5,
        blocks: int = 1,
        octaves: int = 0,
    ) -> None:
        super().__init__()
        self.octaves = whole("octaves", octaves, 0)
        self.state_dim = whole("state_dim", state_dim)
        self.context_dim = size = whole("context_dim", context_dim)
        widths, blocks = [whole("A width", width) for width in widths], whole("blocks", blocks)
        if not widths:
            raise ValueError("widths is empty. List the width of at least one level.")
        if whole("kernel_size", kernel_size) % 2 == 0:
            raise ValueError(f"kernel_size must be odd, but got {kernel_size}.")

        def stages() -> nn.ModuleList:
            return nn.ModuleList(_Stage(width, size, kernel_size, blocks) for width in widths)

        self.horizon_multiple = 2 ** (len(widths) - 1)
        self.mix = MLP(2 * _FREQUENCIES + 2 * self.state_dim + size, size, [4 * size, 2 * size])
        self.enter = nn.Linear((1 + 2 * self.octaves) * self.state_dim + 1, widths[0])
        self.down, self.up = stages(), stages()
        self.merge = nn.ModuleList(nn.Linear(2 * a, b) for a, b in pairwise(widths))
        self.split = nn.ModuleList(nn.Linear(b, 2 * a) for a, b in pairwise(widths))
        self.leave = nn.Linear(widths[0], self.state_dim)

    def forward(self, states: Tensor, level: Tensor, context: Tensor, pinned: Tensor) -> Tensor:
        """From noisy `[B, H, D]`, a level `[B]` up to 1, `[B, context_dim]` and flags `[B, H]`."""
        batch, horizon, _ = states.shape
        if horizon % self.horizon_multiple:
            raise ValueError(
                f"A U-Net of {len(self.down)} levels needs a horizon that is a multiple of "
                f"{self.horizon_multiple}, but got {horizon}."
            )
        indices = torch.arange(_FREQUENCIES, dtype=states.dtype, device=states.device)
        angles = level.unsqueeze(-1) * (0.75 * indices).exp2()
        angles = torch.cat([angles, math.pi * states.mean(1)], -1)
        context = self.mix(angles.sin(), angles.cos(), context).unsqueeze(1)

        rows = [states, pinned.unsqueeze(-1).to(states.dtype)]
        if self.octaves:
            phases = torch.cat([math.pi * 2**i * states for i in range(self.octaves)], -1)
            rows += [phases.sin(), phases.cos()]
        x = self.enter(torch.cat(rows, -1))
        skips = []
        for depth, stage in enumerate(self.down):
            if depth:
                skips.append(x)
                x = self.merge[depth - 1](x.reshape(batch, x.shape[1] // 2, 2 * x.shape[2]))
            x = stage(x, context)
        for depth in reversed(range(len(self.up))):
            x = self.up[depth](x, context)
            if depth:
                skip = skips.pop()
                x = skip + self.split[depth - 1](x).reshape(skip.shape)
        return self.leave(x)


class _Conv(nn.Linear):
    """A convolution over `[B, H, C]`. For short plans one matmul beats `Conv1d`, and fuses."""

    def __init__(self, width: int, kernel_size: int) -> None:
        super().__init__(kernel_size * width, width)
        self.kernel_size = kernel_size

    def forward(self, input: Tensor) -> Tensor:
        reach, rows = self.kernel_size // 2, input.shape[1]
        padded = F.pad(input, (0, 0, reach, reach))
        shifted = [padded[:, shift : shift + rows] for shift in range(self.kernel_size)]
        return super().forward(torch.cat(shifted, -1))


class _Block(nn.Module):
    def __init__(self, width: int, context_dim: int, kernel_size: int) -> None:
        super().__init__()
        self.norm, self.film = nn.LayerNorm(width), nn.Linear(context_dim, 2 * width)
        self.first, self.second = _Conv(width, kernel_size), _Conv(width, kernel_size)

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        scale, shift = self.film(context).chunk(2, -1)
        return x + self.second(F.silu(torch.addcmul(shift, self.first(self.norm(x)), 1 + scale)))


class _Stage(nn.ModuleList):
    def __init__(self, width: int, context_dim: int, kernel_size: int, blocks: int) -> None:
        super().__init__(_Block(width, context_dim, kernel_size) for _ in range(blocks))

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        for block in self:
            x = block(x, context)
        return x
