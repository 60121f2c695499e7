"""PLAS: the actor chooses in the latent space of a model of the data."""

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from rlkit._keys import show
from rlkit.modules.vae import ConditionalVAE
from rlkit.objectives.base import checked, outputs
from rlkit.objectives.calls import evaluate, next_inputs, scratch
from rlkit.objectives.critics import CriticList
from rlkit.objectives.offline import VAELoss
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

    target_perturbation: nn.Module
    _warmup_phase = "vae"

    def __init__(
        self,
        actor: nn.Module,
        critics: CriticList,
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
        if self._actor_writes != vae.latent_key:
            raise ValueError(
                f"The actor of PLAS chooses the latent {show(vae.latent_key)}, but this one writes "
                f"{show(self._actor_writes)}. Build it as Actor(net, vae.latent_spec())."
            )
        self.set_keys(action=vae.action_keys[0])
        self.perturbation = None if perturbation is None else checked("perturbation", perturbation)
        if perturbation is not None:
            self._add_targets("actor", "critics", "perturbation")

    def forward(self, batch: TensorDictBase) -> TensorDict:
        rows = self._rows(batch)
        if self.phase == "vae":
            return outputs(**self._vae_terms(rows))

        with torch.no_grad():
            action = self._decoded(next_inputs(self.target_actor, rows), target=True)
            next_q = self.target_critics.score(rows, action, at_next=True)
            target = self._td_target(rows, self._mixed(next_q))
        loss_qvalue, td_error = self._regress(rows, self.critics.score(rows), target)
        loss_actor = -rows.mean(self._judge(rows, self._decoded(scratch(batch), target=False)))
        return self._outputs(rows, td_error, loss_qvalue=loss_qvalue, loss_actor=loss_actor)

    def _decoded(self, inputs: TensorDictBase, target: bool) -> Tensor:
        """The action of the whole policy. Gradients pass through the decoder, not into it."""
        key, latent = self.vae.action_keys[0], self.vae.latent_key
        inputs.set(latent, self._act(self.target_actor if target else self.actor, inputs))
        action = evaluate(self.vae, inputs, key, frozen=not target)
        if self.perturbation is None:
            return action
        shift = self.target_perturbation if target else self.perturbation
        return evaluate(shift, inputs.set(key, action), key)

    @property
    def moves_targets(self) -> bool:
        return self.phase == "all"
