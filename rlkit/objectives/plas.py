"""PLAS: the actor chooses in the latent space of a model of the data."""

from collections.abc import Sequence

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from rlkit.modules import ConditionalVAE
from rlkit.objectives.calls import act, call, network_inputs
from rlkit.objectives.offline import VAELoss
from rlkit.objectives.rows import Rows
from rlkit.objectives.td3 import DeterministicLoss


class PLASLoss(VAELoss, DeterministicLoss):
    """PLAS (Zhou et al., 2020). It acts as `TensorDictSequential(actor, vae[, perturbation])`.

    The first `warmup_updates` have the phase "vae": they give "loss_vae", report "reconstruction"
    and "kl", and leave the targets alone. From then on the VAE is fixed, and the phase "all" gives
    "loss_qvalue", "loss_actor" and "td_error". The target is `lmbda min Q + (1 - lmbda) max Q`.

    Args:
        actor: Chooses the latent, as `Actor(net, vae.latent_spec())` does.
        perturbation: An `ActionPerturbation`, which is trained with the actor and has a target.
        kl_weight: Of the KL divergence in "loss_vae".
    """

    perturbation: nn.Module | None
    target_perturbation: nn.Module
    _warmup_phase = "vae"

    def __init__(
        self,
        actor: nn.Module,
        critics: nn.Module | Sequence[nn.Module],
        vae: ConditionalVAE,
        *,
        perturbation: nn.Module | None = None,
        warmup_updates: int = 500_000,
        kl_weight: float = 0.5,
        lmbda: float = 0.75,
        gamma: float = 0.99,
        loss_function: str = "l2",
    ) -> None:
        super().__init__(actor, critics, gamma=gamma, loss_function=loss_function)
        self._add_vae(vae, warmup_updates, kl_weight, lmbda)
        if self.key("action") != vae.latent_key:
            raise ValueError(
                f"The actor of PLAS chooses the latent {vae.latent_key}, but this one writes "
                f"{self.key('action')}. Build it as Actor(net, vae.latent_spec())."
            )
        self.set_keys(action=vae.action_keys[0])
        self.perturbation = None
        if perturbation is not None:
            self.add_networks(perturbation=perturbation)
            self.add_targets("actor", "critics", "perturbation")

    def forward(self, batch: TensorDictBase) -> TensorDict:
        rows = Rows(self, batch)
        if self.phase == "vae":
            return self.outputs(rows, **self._vae_terms(rows))

        with torch.no_grad():
            next_q = self.target_critics.score(rows, self._action(rows, at_next=True), at_next=True)
            target = self.td_target(rows, self._mixed(next_q))
        loss_qvalue, td_error = self.td_loss(rows, self.critics.score(rows), target)
        loss_actor = -rows.mean(self._first_q(rows, self._action(rows)))
        return self.outputs(rows, td_error, loss_qvalue=loss_qvalue, loss_actor=loss_actor)

    def _action(self, rows: Rows, at_next: bool = False) -> Tensor:
        """The action of the whole policy. Gradients pass through the decoder, not into it."""
        actor, key = self.target_actor if at_next else self.actor, self.vae.action_keys[0]
        inputs = network_inputs(actor, rows, at_next=at_next)
        inputs.set(self.vae.latent_key, act(actor, rows, inputs=inputs))
        action = call(self.vae, inputs, key, frozen=True)
        if self.perturbation is None:
            return action
        shift = self.target_perturbation if at_next else self.perturbation
        return call(shift, inputs.set(key, action), key)

    @property
    def moves_targets(self) -> bool:
        return self.phase == "all"
