"""Imitating the stored actions: alone, and as a regulariser of TD3."""

from collections.abc import Sequence
from typing import Any, ClassVar

from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from rlkit.modules import QValueActor
from rlkit.objectives.base import DISTANCES, LossModule, distance
from rlkit.objectives.calls import act, head_of
from rlkit.objectives.policy import Policy
from rlkit.objectives.rows import Rows
from rlkit.objectives.td3 import TD3Loss
from rlkit.specs import Composite, Spec


class BCLoss(LossModule):
    """Behaviour cloning. Gives "loss_bc", and reads nothing under "next".

    For a stochastic actor that is the negative log-likelihood of the stored action, which for a
    discrete one is the cross-entropy. For a deterministic actor it is the mean error over the
    action's elements: squared, unless `loss_function` is "l1" or "smooth_l1".

    >>> import torch
    >>> from rlkit.modules import StochasticActor
    >>> from rlkit.specs import Categorical
    >>> loss = BCLoss(StochasticActor(nn.Identity(), Categorical(4)))
    >>> batch = TensorDict(observation=torch.zeros(8, 4), action=[0] * 8, batch_size=[8])
    >>> loss(batch)["loss_bc"].exp()
    tensor(4.)
    """

    default_keys: ClassVar[dict[str, Any]] = {name: name for name in ("action", "active", "mask")}
    actor: nn.Module
    loss_function: str | None

    def __init__(self, actor: nn.Module, *, loss_function: str | None = None) -> None:
        super().__init__()
        self.add_actor(actor)
        if isinstance(head := head_of(actor), QValueActor):
            raise TypeError(
                "No gradient passes through the choice of a QValueActor. To clone discrete "
                "actions, give BCLoss a StochasticActor."
            )
        if not hasattr(head, "get_dist"):
            self.register_option("loss_function", loss_function or "l2", DISTANCES)
        elif loss_function is None:
            self.register_constants(loss_function=None)
        else:
            raise ValueError(
                f"A stochastic actor is fitted by its likelihood, not by {loss_function!r}. "
                "Leave loss_function out, or use an Actor."
            )

    def forward(self, batch: TensorDictBase) -> TensorDict:
        rows = Rows(self, batch)
        if self.loss_function is None:
            return self.outputs(rows, loss_bc=-rows.mean(Policy(self.actor, rows).log_prob()))
        error = _action_error(rows, act(self.actor, rows), self.loss_function)
        return self.outputs(rows, loss_bc=error)


class TD3BCLoss(TD3Loss):
    """TD3+BC (Fujimoto and Gu, 2021): TD3 whose actor also imitates the stored actions.

    "loss_actor" is `-λ Q₁(s, π(s)) + mean (π(s) - a)²` with `λ = alpha / mean |Q₁|`, and comes
    with the reports "bc_loss" and "lmbd". All else is as in `TD3Loss`.

    Where rewards are costs, the best data has values near 0, and so the largest λ although it
    needs the smallest. `min_q_scale` is a floor under `mean |Q₁|` that prevents this.
    """

    alpha: Tensor
    min_q_scale: Tensor

    def __init__(
        self,
        actor: nn.Module,
        critics: nn.Module | Sequence[nn.Module],
        *,
        alpha: float = 2.5,
        min_q_scale: float = 1e-8,
        gamma: float = 0.99,
        policy_noise: float = 0.2,
        noise_clip: float = 0.5,
        actor_delay: int = 2,
        action_spec: Spec | Composite | None = None,
        loss_function: str = "l2",
    ) -> None:
        super().__init__(
            actor,
            critics,
            gamma=gamma,
            policy_noise=policy_noise,
            noise_clip=noise_clip,
            actor_delay=actor_delay,
            action_spec=action_spec,
            loss_function=loss_function,
        )
        self.register_settings(alpha=alpha)
        self.register_settings(min_q_scale=min_q_scale, at_least=1e-8)

    def _actor_terms(self, rows: Rows, action: Tensor) -> dict[str, Tensor]:
        error, q = _action_error(rows, action, "l2"), self._first_q(rows, action)
        lmbd = self.alpha / rows.mean(q.detach().abs()).maximum(self.min_q_scale)
        loss_actor = error - lmbd * rows.mean(q)
        return {"loss_actor": loss_actor, "bc_loss": error.detach(), "lmbd": lmbd}


def _action_error(rows: Rows, action: Tensor, loss_function: str) -> Tensor:
    """The mean distance of `action` from the stored one, over rows and elements."""
    error = rows.zero_ignored(action - rows.action(action))
    return rows.mean(distance(error, loss_function).reshape(*rows.shape, -1).mean(-1))
