"""Running mean and variance."""

import numpy as np
import torch
from torch import Tensor, nn

from rlkit._tensordicts import align
from rlkit._tracing import is_tracing


class RunningMoments(nn.Module):
    """The float64 mean and population variance of all samples seen so far.

    >>> moments = RunningMoments(())
    >>> moments.update(torch.tensor([0.0, 2.0]))
    >>> moments.update(torch.tensor([4.0, 6.0]))
    >>> moments.count.item(), moments.mean.item(), moments.var.item()
    (4.0, 3.0, 5.0)
    """

    count: Tensor
    mean: Tensor
    var: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("var", torch.ones(shape, dtype=torch.float64))

    def update(self, samples: Tensor, mask: Tensor | None = None) -> None:
        """Add `[*batch, *shape]` samples, but none that is non-finite or off in `mask[*batch]`."""
        samples = samples.detach()
        if samples.is_cpu and mask is None and not is_tracing() and self._update_plainly(samples):
            return
        samples = samples.reshape(-1, *self.mean.shape).double()
        keep = samples.isfinite().reshape(len(samples), -1).all(1)
        if mask is not None:
            keep = keep & mask.reshape(-1)
        count = keep.sum()
        keep = align(keep, samples)
        mean = samples.where(keep, 0.0).sum(0) / count.clamp_min(1)
        var = (samples - mean).where(keep, 0.0).square().sum(0) / count.clamp_min(1)
        self.merge(count, mean, var)

    def merge(self, count: Tensor, mean: Tensor, var: Tensor) -> None:
        """Add the moments of another set of samples, by the pairwise update of Chan et al."""
        share = count / self.count.add_(count).clamp_min(1)
        delta = mean - self.mean
        self.var.lerp_(var + (1 - share) * delta.square(), share)
        self.mean.addcmul_(delta, share)

    def _update_plainly(self, samples: Tensor) -> bool:
        """The same update for finite samples. Where values can be read, it takes far fewer calls."""
        total, mean, var = self.count, self.mean, self.var
        delta = samples.double() - mean
        if 0 in np.isfinite(delta.numpy()).tobytes() or not delta.numel():
            return False
        count = delta.numel() // mean.numel()
        total.fill_(new_total := total.item() + count)
        share = count / new_total
        if delta.ndim == mean.ndim:
            var.lerp_(delta.square().mul_(1 - share), share)
        else:
            spread, delta = torch.var_mean(delta.reshape(-1, *mean.shape), 0, correction=0)
            var.lerp_(spread.addcmul_(delta, delta, value=1 - share), share)
        mean.add_(delta, alpha=share)
        return True
