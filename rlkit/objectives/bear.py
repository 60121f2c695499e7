"""BEAR: the actor stays within the support of the data, as a kernel distance measures it."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from rlkit.modules import ConditionalVAE, StochasticActor
from rlkit.objectives.base import OffPolicyLoss, distance
from rlkit.objectives.calls import head_of
from rlkit.objectives.critics import Critics
from rlkit.objectives.offline import VAELoss, dual_ascent
from rlkit.objectives.policy import Policy
from rlkit.objectives.rows import Rows

_KERNELS = {"laplacian": "l1", "gaussian": "l2"}  # The distance within each.
_LOG_ALPHA_RANGE = (-5.0, 10.0)


class BEARLoss(VAELoss):
    """BEAR (Kumar et al., 2019). The actor is a tanh-Normal, and acts through `BestSampleActor`.

    "loss_vae" fits the VAE to the data throughout. "loss_qvalue" backs up the best of
    `num_target_samples` actions of the target actor, under `lmbda min Q + (1 - lmbda) max Q`.

    For the first `warmup_updates`, in the phase "warmup", "loss_actor" is the MMD between
    `num_mmd_samples` pre-tanh actions of the actor and of the VAE. Then, in the phase "all", it is
    `alpha (MMD - mmd_threshold) - min Q`, and "loss_alpha" raises the multiplier `alpha` while the
    MMD exceeds the threshold. It reports "td_error", "mmd", "reconstruction", "kl" and "alpha".

    Args:
        kernel: "laplacian", `exp(-|x|₁ / 2σ)`, or "gaussian", `exp(-|x|₂² / 2σ)`.
        mmd_sigma: That σ, which is not squared.
        latent_clip: The limit of the latents from which the VAE's actions are decoded.
        kl_weight: Of the KL divergence in "loss_vae".
    """

    default_keys: ClassVar[dict[str, Any]] = {
        **OffPolicyLoss.default_keys,
        "state_action_value": "state_action_value",
    }
    actor: nn.Module
    critics: Critics
    target_actor: nn.Module
    target_critics: Critics
    alpha_init: float
    kernel: str
    num_mmd_samples: int
    num_target_samples: int
    mmd_threshold: Tensor
    mmd_sigma: Tensor
    latent_clip: Tensor
    _warmup_phase = "warmup"

    def __init__(
        self,
        actor: nn.Module,
        critics: nn.Module | Sequence[nn.Module],
        vae: ConditionalVAE,
        *,
        warmup_updates: int = 40_000,
        mmd_threshold: float = 0.05,
        kernel: str = "laplacian",
        mmd_sigma: float = 20.0,
        num_mmd_samples: int = 4,
        num_target_samples: int = 10,
        latent_clip: float = 0.5,
        kl_weight: float = 0.5,
        lmbda: float = 0.75,
        alpha_init: float = 1.0,
        gamma: float = 0.99,
        loss_function: str = "l2",
    ) -> None:
        super().__init__(gamma=gamma, loss_function=loss_function)
        self.add_actor(actor, stochastic=True)
        self.add_networks(critics=Critics(critics))
        self._add_vae(vae, warmup_updates, kl_weight, lmbda)
        head = head_of(actor)
        bounds = head.tanh_bounds if isinstance(head, StochasticActor) else None
        if bounds is None:
            raise TypeError(
                "BEARLoss needs a StochasticActor with a tanh-Normal over one action, the default "
                f"within finite bounds, but got another {type(head).__name__}."
            )
        if not (bounds.low.equal(vae.bounds.low) and bounds.high.equal(vae.bounds.high)):
            raise ValueError("The actor and the VAE differ in their bounds. Give both one spec.")
        if not alpha_init > 0:
            raise ValueError(f"alpha_init must be positive, but got {alpha_init}.")
        self.add_targets("actor", "critics")
        self.log_alpha = nn.Parameter(torch.tensor(math.log(alpha_init)))
        self.register_constants(alpha_init=alpha_init)
        self.register_option("kernel", kernel, _KERNELS)
        self.register_counts(num_mmd_samples=num_mmd_samples, num_target_samples=num_target_samples)
        self.register_settings(mmd_threshold=mmd_threshold, latent_clip=latent_clip)
        self.register_settings(mmd_sigma=mmd_sigma, at_least=1e-6)

    def reset_parameters(self) -> None:
        """Put the multiplier back to `alpha_init`."""
        nn.init.constant_(self.log_alpha, math.log(self.alpha_init))

    @property
    def alpha(self) -> Tensor:
        """The multiplier, which is learned."""
        return self.log_alpha.detach().clamp(*_LOG_ALPHA_RANGE).exp()

    def forward(self, batch: TensorDictBase) -> TensorDict:
        rows, n = Rows(self, batch), self.num_target_samples
        with torch.no_grad():
            actions, _ = Policy(self.target_actor, rows, at_next=True).draw_many(n)
            next_q = self.target_critics.score(rows.repeat(n), actions, at_next=True)
            target = self.td_target(rows, self._mixed(next_q).amax(0))
        loss_qvalue, td_error = self.td_loss(rows, self.critics.score(rows), target)
        terms = {"loss_qvalue": loss_qvalue, **self._vae_terms(rows)}

        dist = Policy(self.actor, rows).dist.repeat(self.num_mmd_samples)
        actions, _, pre_tanh = dist.draw_with_pre_tanh()
        mmd = rows.mean(self._mmd(rows, pre_tanh, self._behaviour(rows, pre_tanh)))
        if self.phase == "warmup":
            return self.outputs(rows, td_error, loss_actor=mmd, mmd=mmd, **terms)

        violation = mmd - self.mmd_threshold
        alpha, terms["loss_alpha"] = dual_ascent(self.log_alpha, violation, *_LOG_ALPHA_RANGE)
        q = self.critics.score(rows, actions[0], frozen=True).amin(-1)
        loss_actor = alpha * violation - rows.mean(q)
        return self.outputs(rows, td_error, loss_actor=loss_actor, mmd=mmd, alpha=alpha, **terms)

    @torch.no_grad()
    def _behaviour(self, rows: Rows, like: Tensor) -> Tensor:
        """As many pre-tanh actions of the VAE as `like` holds of the actor."""
        shape, limit = (len(like), *rows.shape, self.vae.latent_size), self.latent_clip
        latent = torch.randn(shape, dtype=like.dtype, device=like.device).clamp(-limit, limit)
        return self.vae.decode(rows.repeat(len(like)).batch, latent)

    def _mmd(self, rows: Rows, ours: Tensor, theirs: Tensor) -> Tensor:
        """The biased estimate `[*rows]`, from two sets of samples `[n, *rows, ...]`."""

        def similarity(x: Tensor, y: Tensor) -> Tensor:
            gaps = distance(x.unsqueeze(0) - y.unsqueeze(1), _KERNELS[self.kernel]).sum(-1)
            # The kernel less 1, since the ones would cancel and take the precision with them.
            return (gaps / (-2 * self.mmd_sigma)).expm1().mean((0, 1))

        x, y = (samples.reshape(len(samples), *rows.shape, -1) for samples in (ours, theirs))
        square = similarity(x, x) + similarity(y, y) - 2 * similarity(x, y)
        return (square.clamp_min(0) + 1e-6).sqrt()
