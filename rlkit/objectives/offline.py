"""What several offline losses share: a bounded multiplier, and a model of the data."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from rlkit.modules import ConditionalVAE
from rlkit.objectives.base import OffPolicyLoss
from rlkit.objectives.rows import Rows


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


class VAELoss(OffPolicyLoss):
    """Models the stored actions with a VAE, and starts with `warmup_updates` of another phase.

    That number is saved beside `updates`, so a restored loss never falls back into its warm-up.
    """

    warmup_updates: int
    kl_weight: Tensor
    lmbda: Tensor
    _warmup_phase: ClassVar[str]

    def get_extra_state(self) -> Tensor:
        return torch.tensor([self.updates, self.warmup_updates])

    def set_extra_state(self, state: Tensor) -> None:
        self.warmup_updates = int(state[1])
        super().set_extra_state(state[0])

    def _add_vae(self, vae: nn.Module, warmup_updates: int, kl_weight: float, lmbda: float) -> None:
        if not isinstance(vae, ConditionalVAE):
            raise TypeError(f"vae must be a ConditionalVAE, but got a {type(vae).__name__}.")
        self.vae = vae  # Not by `add_networks`, since one that was trained before may be frozen.
        self.register_counts(warmup_updates=warmup_updates, at_least=0)
        self.register_settings(kl_weight=kl_weight)
        self.register_settings(lmbda=lmbda, at_most=1)

    def _vae_terms(self, rows: Rows) -> dict[str, Tensor]:
        """The term that fits the VAE to the stored actions, and its two parts."""
        key = self.key("action")
        errors = self.vae.errors(rows.batch, rows.get(key).detach())
        error, kl = (rows.mean(rows.check_shape(each, key)) for each in errors)
        return {"loss_vae": error + self.kl_weight * kl, "reconstruction": error, "kl": kl}

    def _mixed(self, values: Tensor) -> Tensor:
        """`λ min + (1 - λ) max` of `values[..., critics]` (Fujimoto et al., 2019)."""
        return self.lmbda * values.amin(-1) + (1 - self.lmbda) * values.amax(-1)

    def phase_at(self, updates: int) -> str:
        return self._warmup_phase if updates < self.warmup_updates else "all"
