"""Maximum-entropy actor-critics: SAC, its discrete form and REDQ."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from rlkit.modules import ActionBounds, MaskedCategorical, StochasticActor
from rlkit.objectives.base import OffPolicyLoss
from rlkit.objectives.calls import head_of
from rlkit.objectives.critics import Critics
from rlkit.objectives.policy import Policy
from rlkit.objectives.rows import Rows
from rlkit.specs import Bounded, Categorical, OneHot, Spec, Unbounded


class SoftLoss(OffPolicyLoss):
    """A stochastic actor, critics with targets, and the temperature `alpha`."""

    actor: nn.Module
    critics: Critics
    target_critics: Critics
    alpha_init: float
    fixed_alpha: bool
    log_alpha: Tensor
    target_entropy: Tensor | None
    _has_targets = True

    def __init__(
        self,
        actor: nn.Module,
        critics: nn.Module | Sequence[nn.Module],
        *,
        gamma: float = 0.99,
        alpha_init: float = 1.0,
        fixed_alpha: bool = False,
        target_entropy: float | str = "auto",
        loss_function: str = "l2",
    ) -> None:
        super().__init__(gamma=gamma, loss_function=loss_function)
        self.add_actor(actor, stochastic=True)
        self.add_networks(critics=Critics(critics))
        if self._has_targets:
            self.add_targets("critics")
        self.register_constants(alpha_init=alpha_init, fixed_alpha=fixed_alpha)
        if fixed_alpha:
            self.register_buffer("log_alpha", torch.zeros(()))
        else:
            self.log_alpha = nn.Parameter(torch.zeros(()))
        self.reset_parameters()
        if isinstance(target_entropy, str) and target_entropy != "auto":
            raise ValueError(f'target_entropy is a number or "auto", not {target_entropy!r}.')
        head, default = head_of(actor), None
        if isinstance(head, StochasticActor):
            default = self._default_entropy([*head.action_specs.values()], head.group_shape.numel())
        number = default if isinstance(target_entropy, str) else target_entropy
        if number is None:
            self.target_entropy = None
        else:
            self.register_settings(target_entropy=number, at_least=-math.inf)

    def reset_parameters(self) -> None:
        """Put the temperature back to `alpha_init`."""
        self.alpha = self.alpha_init

    @property
    def alpha(self) -> Tensor:
        """The temperature, detached. Assigning to it sets `log_alpha`."""
        return self.log_alpha.detach().exp()

    @alpha.setter
    def alpha(self, value: float | Tensor) -> None:
        if not (0 < value < math.inf or (value == 0 and self.fixed_alpha)):
            raise ValueError(
                f"alpha and alpha_init must be positive, or 0 with fixed_alpha, but got {value}."
            )
        with torch.no_grad():
            self.log_alpha.fill_(math.log(value) if value else -math.inf)

    def _default_entropy(self, specs: list[Spec], agents: int) -> float | None:
        """Check the specs of the actions, and find a target. None leaves that to `forward`."""
        raise NotImplementedError

    def _temperature(self, entropy: Tensor, target: Tensor | float) -> dict[str, Tensor]:
        reports = {"alpha": self.alpha, "entropy": entropy}
        if self.fixed_alpha:
            return reports
        return {"loss_alpha": self.log_alpha * (entropy.detach() - target), **reports}


class SACLoss(SoftLoss):
    """Soft actor-critic (Haarnoja et al., 2018) for continuous actions.

    Gives "loss_qvalue", "loss_actor" and, unless `fixed_alpha`, "loss_alpha", and reports
    "td_error", "alpha" and "entropy". The "auto" `target_entropy` is -1 per action dimension on the
    scale [-1, 1], so it means the same whatever the bounds.

    >>> from rlkit.modules import MLP, ValueOperator
    >>> actor = StochasticActor(MLP(3, 4), Bounded(-1.0, 1.0, (2,)))
    >>> critics = [ValueOperator(MLP(5, 1), in_keys=["observation", "action"]) for _ in range(2)]
    >>> SACLoss(actor, critics).target_entropy
    tensor(-2.)
    """

    default_keys: ClassVar[dict[str, Any]] = {
        **OffPolicyLoss.default_keys,
        "state_action_value": "state_action_value",
    }
    _discrete_loss = "DiscreteSACLoss"  # What errors advise for discrete actions.

    def forward(self, batch: TensorDictBase) -> TensorDict:
        rows, alpha = Rows(self, batch), self.alpha
        with torch.no_grad():
            action, log_prob = self._policy(rows, at_next=True).draw()
            next_q = self._target_q(self.target_critics.score(rows, action, at_next=True))
            target = self.td_target(rows, next_q - alpha * log_prob)
        loss_qvalue, td_error = self.td_loss(rows, self.critics.score(rows), target)
        if self.phase == "critic":
            return self.outputs(rows, td_error, loss_qvalue=loss_qvalue, alpha=alpha)

        actor_terms = self._actor_terms(rows, self._policy(rows), alpha)
        return self.outputs(rows, td_error, loss_qvalue=loss_qvalue, **actor_terms)

    def _actor_terms(self, rows: Rows, policy: Policy, alpha: Tensor) -> dict[str, Tensor]:
        action, log_prob = policy.draw()
        q = self._actor_q(rows, action)
        loss_actor = rows.mean(alpha * log_prob - q)
        wanted: Tensor | int | None = self.target_entropy
        if wanted is None:
            wanted = -action.shape[len(rows.shape) :].numel()
        entropy = -rows.mean(log_prob.detach())
        return {"loss_actor": loss_actor, **self._temperature(entropy, wanted)}

    def _target_q(self, values: Tensor) -> Tensor:
        return values.amin(-1)

    def _actor_q(self, rows: Rows, action: Tensor) -> Tensor:
        return self.critics.score(rows, action, frozen=True).amin(-1)

    def _policy(self, rows: Rows, at_next: bool = False) -> Policy:
        policy = Policy(self.actor, rows, at_next=at_next)
        if not getattr(policy.dist, "has_rsample", True):
            raise TypeError(
                f"{type(self).__name__} needs gradients through the action, which "
                f"{type(policy.dist).__name__} lacks. For discrete actions use "
                f"{self._discrete_loss}."
            )
        return policy

    def _default_entropy(self, specs: list[Spec], agents: int) -> float | None:
        if not all(isinstance(spec, Bounded | Unbounded) for spec in specs):
            raise TypeError(
                f"{type(self).__name__} needs continuous actions, but the actor has {specs}. "
                f"Use {self._discrete_loss}."
            )
        radius = torch.cat([ActionBounds(spec).radius.flatten() for spec in specs])
        # A dimension with equal bounds has no scale, so it counts as an unbounded one does.
        return float((radius.where(radius > 0, 1.0).log() - 1).sum()) / agents


class REDQLoss(SACLoss):
    """REDQ (Chen et al., 2021): SAC with many critics, to be updated about 20 times per frame.

    The target is the minimum of `sub_sample_len` critics, drawn anew on each update, and the actor
    maximises the mean of all. The first of every `actor_delay` updates has the phase "all"; the
    others have the phase "critic" and omit "loss_actor", "loss_alpha" and "entropy". Targets move
    in both.
    """

    sub_sample_len: int
    actor_delay: int

    def __init__(
        self,
        actor: nn.Module,
        critics: nn.Module | Sequence[nn.Module],
        *,
        sub_sample_len: int = 2,
        actor_delay: int = 20,
        gamma: float = 0.99,
        alpha_init: float = 1.0,
        fixed_alpha: bool = False,
        target_entropy: float | str = "auto",
        loss_function: str = "l2",
    ) -> None:
        super().__init__(
            actor,
            critics,
            gamma=gamma,
            alpha_init=alpha_init,
            fixed_alpha=fixed_alpha,
            target_entropy=target_entropy,
            loss_function=loss_function,
        )
        self.register_counts(sub_sample_len=sub_sample_len, at_most=self.critics.count)
        self.register_counts(actor_delay=actor_delay)

    def _target_q(self, values: Tensor) -> Tensor:
        order = torch.rand(values.shape[-1], device=values.device).argsort()
        return values.index_select(-1, order[: self.sub_sample_len]).amin(-1)

    def _actor_q(self, rows: Rows, action: Tensor) -> Tensor:
        return self.critics.score(rows, action, frozen=True).mean(-1)

    def phase_at(self, updates: int) -> str:
        return "critic" if updates % self.actor_delay else "all"


class DiscreteSACLoss(SoftLoss):
    """SAC with exact sums over discrete actions (Christodoulou, 2019). Outputs are `SACLoss`'s.

    Each critic gives a value per action: a `QValueActor`, or a `ValueOperator` of that width. The
    "auto" `target_entropy` is `target_entropy_weight` times the logarithm of the number of legal
    actions. The customary 0.98 asks for a nearly uniform policy, so most tasks want less.
    """

    default_keys: ClassVar[dict[str, Any]] = {
        **OffPolicyLoss.default_keys,
        "action_value": "action_value",
    }
    target_entropy_weight: Tensor

    def __init__(
        self,
        actor: nn.Module,
        critics: nn.Module | Sequence[nn.Module],
        *,
        gamma: float = 0.99,
        alpha_init: float = 1.0,
        fixed_alpha: bool = False,
        target_entropy: float | str = "auto",
        target_entropy_weight: float = 0.98,
        loss_function: str = "l2",
    ) -> None:
        super().__init__(
            actor,
            critics,
            gamma=gamma,
            alpha_init=alpha_init,
            fixed_alpha=fixed_alpha,
            target_entropy=target_entropy,
            loss_function=loss_function,
        )
        self.register_settings(target_entropy_weight=target_entropy_weight, at_most=1)
        if self.target_entropy is not None:  # A number takes the weight's place.
            self.register_constants(target_entropy_weight=self.target_entropy_weight)

    def forward(self, batch: TensorDictBase) -> TensorDict:
        rows, alpha = Rows(self, batch), self.alpha
        log_pi = self._log_probs(rows)
        n = log_pi.shape[-1]
        with torch.no_grad():
            next_log_pi = self._log_probs(rows, at_next=True)
            next_q = self.target_critics.score_all(rows, n, at_next=True).amin(-2)
            next_value = (next_log_pi.exp() * (next_q - alpha * next_log_pi)).sum(-1)
            target = self.td_target(rows, next_value)
        q = self.critics.score_all(rows, n)
        index = rows.action_index(n)[..., None, None].expand(*q.shape[:-1], 1)
        taken = q.gather(-1, index).squeeze(-1)
        loss_qvalue, td_error = self.td_loss(rows, taken, target)

        pi = log_pi.exp()
        entropy = -rows.mean((pi * log_pi).sum(-1))
        loss_actor = -alpha * entropy - rows.mean((pi * q.detach().amin(-2)).sum(-1))
        wanted = self.target_entropy
        if wanted is None:
            legal = (log_pi > MaskedCategorical.LOG_ZERO / 2).sum(-1, dtype=pi.dtype)
            wanted = self.target_entropy_weight * rows.mean(legal.log())
        rest = self._temperature(entropy, wanted)
        return self.outputs(rows, td_error, loss_qvalue=loss_qvalue, loss_actor=loss_actor, **rest)

    def _log_probs(self, rows: Rows, at_next: bool = False) -> Tensor:
        dist = Policy(self.actor, rows, at_next=at_next).dist
        logits = getattr(dist, "logits", None)
        if logits is None:
            raise TypeError(
                "DiscreteSACLoss needs a categorical distribution, but the actor gives a "
                f"{type(dist).__name__}. For continuous actions use SACLoss."
            )
        logits = logits.clamp_min(MaskedCategorical.LOG_ZERO)
        return rows.check_shape(logits, self.key("action"), logits.shape[-1])

    def _default_entropy(self, specs: list[Spec], agents: int) -> float | None:
        if len(specs) > 1 or not isinstance(specs[0], Categorical | OneHot):
            raise TypeError(
                "DiscreteSACLoss needs one Categorical or OneHot action, but the actor has "
                f"{specs}. For continuous actions use SACLoss."
            )
        return None
