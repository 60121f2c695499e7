"""Maths that several offline losses share."""

import torch
from torch import Tensor, nn

from rlkit._tensordicts import read
from rlkit.modules.vae import ConditionalVAE
from rlkit.objectives._rows import Rows
from rlkit.objectives.base import checked


def dual_ascent(
    log_multiplier: Tensor, violation: Tensor, low: float, high: float
) -> tuple[Tensor, Tensor]:
    """A Lagrange multiplier, detached, and the term that raises it while `violation` is positive.

    The logarithm counts as clamped to `[low, high]`. A plain clamp has no gradient outside, where
    the multiplier would stay for ever, so only the gradient that leads further out is dropped.
    """
    violation, log = violation.detach(), log_multiplier.detach()
    outwards = torch.where(violation > 0, log >= high, log <= low)
    moving = log.clamp(low, high) + (log_multiplier - log).masked_fill(outwards, 0.0)
    multiplier = moving.exp()
    return multiplier.detach(), -multiplier * violation


def mixed(values: Tensor, lmbda: Tensor) -> Tensor:
    """`λ min + (1 - λ) max` of `values[..., critics]` (Fujimoto et al., 2019)."""
    return lmbda * values.amin(-1) + (1 - lmbda) * values.amax(-1)


def checked_vae(vae: nn.Module) -> ConditionalVAE:
    """`vae`, unless it is something else."""
    if not isinstance(vae, ConditionalVAE):
        raise TypeError(f"vae must be a ConditionalVAE, but got a {type(vae).__name__}.")
    checked("vae", vae)
    return vae


def vae_terms(rows: Rows, vae: ConditionalVAE, kl_weight: Tensor) -> dict[str, Tensor]:
    """The term that fits `vae` to the stored actions, and its two parts."""
    key = rows.owner.key("action")
    errors = vae.errors(rows.batch, read(rows.batch, key).detach())
    reconstruction, kl = (rows.mean(rows.exact(error, key)) for error in errors)
    return {"loss_vae": reconstruction + kl_weight * kl, "reconstruction": reconstruction, "kl": kl}
