"""Running mean and variance.

A step's observations are a few numbers, on which a NumPy call costs a fraction of a torch call. So
the formulas use operators alone, and run on NumPy views wherever values can be read.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlkit._devices import WideModule, send, widened
from rlkit._tensordicts import align
from rlkit._tracing import is_tracing


class RunningMoments(WideModule):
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

    def __init__(self, shape: tuple[int, ...], member_dims: int = 0) -> None:
        """The first `member_dims` dimensions are agents, each of which has its own count."""
        super().__init__()
        counts = (*shape[:member_dims], *[1] * (len(shape) - member_dims)) if member_dims else ()
        self.register_buffer("count", torch.zeros(counts, dtype=torch.float64))
        self.register_load_state_dict_pre_hook(_spread_count)
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("var", torch.ones(shape, dtype=torch.float64))

    def update(self, samples: Tensor, mask: Tensor | None = None) -> None:
        """Add `[*batch, *shape]` samples, but none that is non-finite or off in `mask[*batch]`.

        Where agents have their own counts, the mask is `[*batch, *agents]`.
        """
        if arrays := self._arrays(samples):
            _update(*arrays, samples.numpy(), mask)
            return
        samples = widened(samples.detach().reshape(-1, *self.mean.shape))
        keep = align(samples.isfinite().reshape(len(samples), -1).all(1), samples)
        keep = keep.expand(len(samples), *self.count.shape) if self.count.ndim else keep
        if mask is not None:
            keep = keep & mask.reshape(keep.shape)
        count = keep.sum(0).reshape(self.count.shape)
        mean = samples.where(keep, 0.0).sum(0) / count.clamp_min(1)
        var = (samples - mean).where(keep, 0.0).square().sum(0) / count.clamp_min(1)
        self.merge(count, mean, var)

    def merge(self, count: Tensor, mean: Tensor, var: Tensor) -> None:
        """Add the moments of another set of samples."""
        count, mean, var = (send(each, self.mean.device) for each in (count, mean, var))
        _merge(self.mean, self.var, mean, var, count / self.count.add_(count).clamp_min(1))

    def standardise(
        self,
        value: Tensor,
        eps: float,
        limit: float,
        *,
        centre: bool = True,
        learn: bool = False,
        mask: Tensor | None = None,
    ) -> Tensor:
        """`(value - mean) / sqrt(var + eps)` within `±limit`, after an `update` if `learn`."""
        if arrays := self._arrays(value):
            array, (count, mean, var) = value.numpy(), arrays
            if learn:
                _update(count, mean, var, array, mask)
            scaled = (array - mean if centre else array) / np.sqrt(var + eps)
            dtype = array.dtype if array.dtype.kind == "f" else np.float32
            clipped = np.minimum(np.maximum(scaled, -limit), limit)  # `clip` takes twice as long.
            return torch.from_numpy(np.asarray(clipped, dtype))
        if learn:
            self.update(value, mask)
        centred = widened(value) - self.mean if centre else widened(value)
        result = centred / (self.var + eps).sqrt()
        kind = value.dtype if value.is_floating_point() else torch.float32
        return result.clamp(-limit, limit).to(kind)

    def _arrays(self, samples: Tensor) -> tuple[Any, Any, Any] | None:
        """Views of the count, the mean and the variance, if NumPy can work on these samples."""
        buffers: Any = self._buffers  # A module's attributes are slow to find.
        if buffers["count"].ndim or not _readable(samples):
            return None
        return buffers["count"].numpy(), buffers["mean"].numpy(), buffers["var"].numpy()


class MomentSync:
    """Makes one estimate out of several copies of the `RunningMoments` in `modules`.

    The copies must be equal when this is made, and at every `mark`. Each gives its `increment`, and
    then each `adopt`s those of all, its own included. Given them in the same order, the copies
    end up equal bit for bit. The statistics change in place, so compiled graphs see it.

    >>> copies = [RunningMoments(()), RunningMoments(())]
    >>> syncs = [MomentSync(copy) for copy in copies]
    >>> copies[0].update(torch.zeros(1000)), copies[1].update(torch.full([1000], 2.0))
    (None, None)
    >>> increments = [sync.increment() for sync in syncs]
    >>> for sync in syncs:
    ...     sync.adopt(increments)
    >>> copies[0].count.item(), copies[0].mean.item(), copies[0].var.item()
    (2000.0, 1.0, 1.0)
    """

    def __init__(self, *modules: nn.Module) -> None:
        parts = (part for module in modules for part in module.modules())
        self.moments = list(dict.fromkeys(p for p in parts if isinstance(p, RunningMoments)))
        self._sizes = [
            n for m in self.moments for n in (m.count.numel(), m.mean.numel(), m.var.numel())
        ]
        self.size = sum(self._sizes)
        """The length of an `increment`, which is 0 if there are no statistics."""
        self.mark()

    def mark(self) -> None:
        """Take the present statistics as known to all copies. Call it after loading any."""
        self._known = [(m.count.clone(), m.mean.clone(), m.var.clone()) for m in self.moments]

    def increment(self) -> Tensor:
        """What this copy has seen since `mark` or `adopt`: a flat float64 tensor on the CPU.

        It holds a count, a mean and a variance for each statistic. They come from undoing the
        merge, so a step pays nothing for them, and their rounding errors cancel in the next one.
        """
        parts = [torch.zeros(0, dtype=torch.float64)]
        for moments, known in zip(self.moments, self._known, strict=True):
            both = moments.count, moments.mean, moments.var, *known
            total, mean, var, old_count, old_mean, old_var = (x.cpu().double() for x in both)
            if ((count := total - old_count) < 0).any():
                raise RuntimeError("Statistics were replaced since the last sync: call mark().")
            scale = total / count.clamp_min(1)
            delta = (mean - old_mean) * scale
            spread = var * scale - old_var * (scale - 1)
            spread -= delta.square() * (old_count / total.clamp_min(1))
            parts += [count.flatten(), (old_mean + delta).flatten(), spread.flatten()]
        return torch.cat(parts)

    def add(self, increment: Tensor) -> None:
        """Merge the `increment` of one other copy into the present statistics."""
        parts = increment.split(self._sizes) if self.size else ()
        for index, moments in enumerate(self.moments):
            count, mean, var = parts[3 * index : 3 * index + 3]
            if count.any():
                count = count.view_as(moments.count)
                moments.merge(count, mean.view_as(moments.mean), var.view_as(moments.var))
                moments.var.clamp_min_(0)

    def adopt(self, increments: Iterable[Tensor]) -> None:
        """Become what was known, plus the `increment` of every copy, this one included."""
        for moments, known in zip(self.moments, self._known, strict=True):
            for own, value in zip((moments.count, moments.mean, moments.var), known, strict=True):
                own.copy_(value)
        for increment in increments:
            self.add(increment)
        self.mark()


def _spread_count(moments: RunningMoments, state: dict[str, Any], prefix: str, *_: object) -> None:
    """Let one saved count stand for every agent's."""
    if (count := state.get(f"{prefix}count")) is not None and not count.ndim:
        state[f"{prefix}count"] = count.expand_as(moments.count)


def _readable(value: Tensor) -> bool:
    plain = value.is_cpu and not value.requires_grad and value.dtype is not torch.bfloat16
    return plain and not is_tracing()


def _update(count: Any, mean: Any, var: Any, samples: Any, mask: Tensor | None) -> None:
    """`RunningMoments.update`, on arrays."""
    # On a small array, a search of its bytes is far quicker than `all`.
    if mask is not None or 0 in np.isfinite(samples).tobytes():
        samples = samples.reshape(-1, *mean.shape)
        keep = np.isfinite(samples).reshape(len(samples), -1).all(1)
        samples = samples[keep if mask is None else keep & mask.numpy().reshape(-1)]
    if not samples.size:
        return
    added = samples.size // mean.size
    count[()] = new_total = count.item() + added
    if samples.ndim == mean.ndim:
        _merge(mean, var, samples, 0.0, added / new_total)
    else:
        samples = samples.reshape(-1, *mean.shape).astype(np.float64)
        centre = samples.sum(0) / added
        _merge(mean, var, centre, np.square(samples - centre).sum(0) / added, added / new_total)


def _merge(mean: Any, var: Any, other_mean: Any, other_var: Any, share: Any) -> None:
    """The pairwise update of Chan et al., in place. `share` is the others' part of all samples."""
    delta = other_mean - mean
    step = delta * share
    mean += step
    var += delta * step
    var *= 1 - share
    if type(other_var) is not float:  # A lone sample has the variance 0.0, which adds nothing.
        var += other_var * share
