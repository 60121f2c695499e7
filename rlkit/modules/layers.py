"""Layers that steady a critic: batch renormalisation, and dropout that stays on."""

import torch
from torch import Tensor, nn

from rlkit._numbers import whole

_MOST_STRETCH, _MOST_SHIFT = 3.0, 5.0


class BatchRenorm(nn.Module):
    """Batch renormalisation (Ioffe, 2017) of the last dimension, over all the others.

    In training mode it is batch norm for the first `warmup` calls. Later it stretches the result by
    up to 3 and shifts it by up to 5, to where the running statistics would put it, while gradients
    still pass through those of the batch. In evaluation mode it uses the running statistics alone.
    They move a share `momentum` of the way in each call, as in torch: Flax's 0.99 is 0.01 here.

    >>> BatchRenorm(1, eps=1e-12)(torch.tensor([[2.0], [6.0]])).flatten().tolist()
    [-1.0, 1.0]
    """

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor

    def __init__(
        self, num_features: int, *, eps: float = 1e-3, momentum: float = 0.01, warmup: int = 100_000
    ) -> None:
        if not (eps > 0 and 0 < momentum <= 1):
            raise ValueError(
                f"eps must be positive, and momentum above 0 and at most 1, but got {eps} and "
                f"{momentum}."
            )
        super().__init__()
        self.num_features = size = whole("num_features", num_features)
        self.eps, self.momentum, self.warmup = eps, momentum, whole("warmup", warmup, 0)
        self.weight, self.bias = nn.Parameter(torch.ones(size)), nn.Parameter(torch.zeros(size))
        self.register_buffer("running_mean", torch.zeros(size))
        self.register_buffer("running_var", torch.ones(size))
        self.register_buffer("num_batches_tracked", torch.tensor(0))

    def reset_parameters(self) -> None:
        """Start afresh, as torch's layers do."""
        self.load_state_dict(BatchRenorm(self.num_features).state_dict())

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1:] != (self.num_features,):
            raise ValueError(
                f"This BatchRenorm takes {self.num_features} features in the last dimension, but "
                f"got shape {tuple(x.shape)}."
            )
        x = x.to(self.weight.dtype)  # Statistics need more digits than autocast leaves.
        running_scale = (self.running_var + self.eps).rsqrt()
        if not self.training:
            return (x - self.running_mean) * (running_scale * self.weight) + self.bias
        if x.numel() < 2 * self.num_features:
            raise ValueError(
                f"In training mode a BatchRenorm needs at least two rows, but got shape "
                f"{tuple(x.shape)}. Call eval() to act on one."
            )
        rows = tuple(range(x.ndim - 1))
        mean = x.mean(rows)
        # The mean's share of the variance's gradient is zero.
        var = (x - mean.detach()).square().mean(rows)
        scale = (var + self.eps).rsqrt()
        with torch.no_grad():
            warm = self.num_batches_tracked >= self.warmup
            stretch = (running_scale / scale).clamp(1 / _MOST_STRETCH, _MOST_STRETCH)
            shift = ((mean - self.running_mean) * running_scale).clamp(-_MOST_SHIFT, _MOST_SHIFT)
            stretch, shift = stretch.where(warm, 1.0), shift.where(warm, 0.0)
            self.running_mean.lerp_(mean, self.momentum)
            self.running_var.lerp_(var, self.momentum)
            self.num_batches_tracked.add_(1)
        return (x - mean) * (scale * stretch * self.weight) + (shift * self.weight + self.bias)


class MonteCarloDropout(nn.Module):
    """Dropout with probability `p` in every mode, so also in a target and in the actor's term.

    DroQ (Hiraoka et al., 2022) lets its noise stand in for an ensemble of critics. Within a row
    each unit is dropped independently, and so is one unit in different rows.
    """

    def __init__(self, p: float) -> None:
        super().__init__()
        if not 0 <= p < 1:
            raise ValueError(f"The rate of dropout must be at least 0 and below 1, but got {p}.")
        self.p = p

    def forward(self, x: Tensor) -> Tensor:
        # A draw for every element would take longer than the rest of a compiled update. The
        # fraction of a row's draw plus a unit's is uniform whatever either of them is.
        rows = torch.rand((*x.shape[:-1], 1), device=x.device)
        units = torch.rand(x.shape[-1], device=x.device)
        total = rows + units
        kept = torch.where(total < 1, total, total - 1) >= self.p
        return (x * (1 / (1 - self.p))).where(kept, 0.0)

    def extra_repr(self) -> str:
        return f"p={self.p}"
