"""Maximum-entropy actor-critics: SAC, its discrete form and REDQ."""

import math
from typing import ClassVar

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from rlkit._keys import Key, show
from rlkit._numbers import whole
from rlkit._tensordicts import read
from rlkit.modules import StochasticActor
from rlkit.modules.actions import Bounds, is_continuous, single_action
from rlkit.modules.distributions import LOG_ZERO, pick
from rlkit.objectives.base import checked
from rlkit.objectives.calls import Policy, action_keys, next_inputs, scratch, stochastic_stages
from rlkit.objectives.critics import CriticList, Critics
from rlkit.objectives.off_policy import OffPolicyLoss
from rlkit.objectives.rows import Rows
from rlkit.specs import Categorical, OneHot, Spec


class SoftLoss(OffPolicyLoss):
    """A stochastic actor, critics with targets, and the temperature `alpha`."""

    target_critics: Critics
    log_alpha: Tensor
    target_entropy: Tensor | None

    def __init__(
        self,
        actor: nn.Module,
        critics: CriticList,
        *,
        gamma: float = 0.99,
        alpha_init: float = 1.0,
        fixed_alpha: bool = False,
        target_entropy: float | str = "auto",
        loss_function: str = "l2",
    ) -> None:
        super().__init__(gamma=gamma, loss_function=loss_function)
        self.actor, self.critics = checked("actor", actor), Critics(critics)
        self.set_keys(action=action_keys(actor).get("action", "action"))
        self._add_targets("critics")
        self.fixed_alpha = fixed_alpha
        if fixed_alpha:
            self.register_buffer("log_alpha", torch.zeros(()))
        else:
            self.log_alpha = nn.Parameter(torch.zeros(()))
        self.alpha = alpha_init
        head = stochastic_stages(actor)[-1]
        keys = head.action_keys if isinstance(head, StochasticActor) else []
        default = self._default_entropy([single_action(self, head.spec, key)[1:] for key in keys])
        if isinstance(target_entropy, str) and target_entropy != "auto":
            raise ValueError(f'target_entropy is a number or "auto", not {target_entropy!r}.')
        number = default if isinstance(target_entropy, str) else target_entropy
        if number is None:
            self.target_entropy = None
        else:
            self._schedulable(target_entropy=number, at_least=-math.inf)

    @property
    def alpha(self) -> Tensor:
        """The temperature, detached. Assigning to it sets `log_alpha`."""
        return self.log_alpha.detach().exp()

    @alpha.setter
    def alpha(self, value: float | Tensor) -> None:
        if not (value > 0 or (value == 0 and self.fixed_alpha)):
            raise ValueError(f"alpha must be positive, or 0 with fixed_alpha, but got {value}.")
        with torch.no_grad():
            self.log_alpha.fill_(math.log(value) if value else -math.inf)

    def _default_entropy(self, actions: list[tuple[Spec, torch.Size]]) -> float | None:
        """Check each action's spec, given with the shape of its group, and find a target.

        None leaves the target to `forward`.
        """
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
    >>> from rlkit.specs import Bounded
    >>> actor = StochasticActor(MLP(3, 4), Bounded(-1.0, 1.0, (2,)))
    >>> critics = [ValueOperator(MLP(5, 1), in_keys=["observation", "action"]) for _ in range(2)]
    >>> SACLoss(actor, critics).target_entropy
    tensor(-2.)
    """

    default_keys: ClassVar[dict[str, Key]] = {
        **OffPolicyLoss.default_keys,
        "state_action_value": "state_action_value",
    }
    _discrete = "DiscreteSACLoss"

    def forward(self, batch: TensorDictBase) -> TensorDict:
        rows, alpha = self._rows(batch), self.alpha
        with torch.no_grad():
            action, log_prob = self._draw(rows, self._policy(rows, next_inputs(self.actor, rows)))
            next_q = self._target_q(self.target_critics.score(rows, action, at_next=True))
            target = self._td_target(rows, next_q - alpha * log_prob)
        loss_qvalue, td_error = self._regress(rows, self.critics.score(rows), target)
        if self.phase == "critic":
            return self._outputs(rows, td_error, loss_qvalue=loss_qvalue, alpha=alpha)

        rest = self._actor_terms(rows, self._policy(rows, scratch(batch)), alpha)
        return self._outputs(rows, td_error, loss_qvalue=loss_qvalue, **rest)

    def _actor_terms(self, rows: Rows, policy: Policy, alpha: Tensor) -> dict[str, Tensor]:
        action, log_prob = self._draw(rows, policy)
        q = self._actor_q(self.critics.score(rows, action, frozen=True))
        loss_actor = rows.mean(alpha * log_prob - q)
        wanted: Tensor | int | None = self.target_entropy
        if wanted is None:
            wanted = -read(rows.batch, self.key("action")).shape[len(rows.shape) :].numel()
        rest = self._temperature(-rows.mean(log_prob.detach()), wanted)
        return {"loss_actor": loss_actor, **rest}

    def _target_q(self, values: Tensor) -> Tensor:
        return values.amin(-1)

    def _actor_q(self, values: Tensor) -> Tensor:
        return values.amin(-1)

    def _policy(self, rows: Rows, inputs: TensorDictBase) -> Policy:
        policy = Policy(self.actor, inputs, len(rows.shape))
        if not getattr(policy.dist, "has_rsample", True):
            raise TypeError(
                f"{type(self).__name__} needs gradients through the action, which "
                f"{type(policy.dist).__name__} lacks. For discrete actions use {self._discrete}."
            )
        return policy

    def _draw(self, rows: Rows, policy: Policy) -> tuple[Tensor, Tensor]:
        action, log_prob = policy.draw()
        return action, rows.exact(log_prob, self.key("action"))

    def _default_entropy(self, actions: list[tuple[Spec, torch.Size]]) -> float | None:
        total = 0.0
        for spec, group in actions:
            if not is_continuous(spec):
                raise TypeError(
                    f"{type(self).__name__} needs continuous actions, but the actor's is {spec}. "
                    f"Use {self._discrete}."
                )
            total += float((Bounds(spec).radius.log() - 1).sum()) / group.numel()
        return total if actions else None


class REDQLoss(SACLoss):
    """REDQ (Chen et al., 2021): SAC with many critics, to be updated about 20 times per frame.

    The target is the minimum of `sub_sample_len` critics, drawn anew on each update, and the actor
    maximises the mean of all. The first of every `actor_delay` updates has the phase "all"; the
    others have the phase "critic" and omit "loss_actor", "loss_alpha" and "entropy". Targets move
    in both.
    """

    def __init__(
        self,
        actor: nn.Module,
        critics: CriticList,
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
        if not 1 <= sub_sample_len <= self.critics.count:
            raise ValueError(
                f"sub_sample_len must be from 1 to the number of critics, {self.critics.count}, "
                f"but got {sub_sample_len}."
            )
        self.sub_sample_len, self.actor_delay = (
            sub_sample_len,
            whole("actor_delay", actor_delay),
        )

    def _target_q(self, values: Tensor) -> Tensor:
        order = torch.rand(values.shape[-1], device=values.device).argsort()
        return values.index_select(-1, order[: self.sub_sample_len]).amin(-1)

    def _actor_q(self, values: Tensor) -> Tensor:
        return values.mean(-1)

    def _phase_at(self, updates: int) -> str:
        return "critic" if updates % self.actor_delay else "all"


class DiscreteSACLoss(SoftLoss):
    """SAC with exact sums over discrete actions (Christodoulou, 2019). Outputs are `SACLoss`'s.

    Each critic gives a value per action: a `QValueActor`, or a `ValueOperator` of that width. The
    "auto" `target_entropy` is `target_entropy_weight` times the logarithm of the number of legal
    actions. The customary 0.98 asks for a nearly uniform policy, so most tasks want less.
    """

    default_keys: ClassVar[dict[str, Key]] = {
        **OffPolicyLoss.default_keys,
        "action_value": "action_value",
    }
    target_entropy_weight: Tensor

    def __init__(
        self,
        actor: nn.Module,
        critics: CriticList,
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
        self._schedulable(target_entropy_weight=target_entropy_weight, at_most=1)

    def forward(self, batch: TensorDictBase) -> TensorDict:
        rows, alpha = self._rows(batch), self.alpha
        log_pi = self._log_probs(rows, scratch(batch))
        n = log_pi.shape[-1]
        with torch.no_grad():
            next_log_pi = self._log_probs(rows, next_inputs(self.actor, rows))
            next_q = self.target_critics.tabulate(rows, n, at_next=True).amin(-2)
            next_value = (next_log_pi.exp() * (next_q - alpha * next_log_pi)).sum(-1)
            target = self._td_target(rows, next_value)
        q = self.critics.tabulate(rows, n)
        taken = pick(q, self._action_index(rows, n).unsqueeze(-1).expand(q.shape[:-1]))
        loss_qvalue, td_error = self._regress(rows, taken, target)

        pi = log_pi.exp()
        entropy = -rows.mean((pi * log_pi).sum(-1))
        loss_actor = -alpha * entropy - rows.mean((pi * q.detach().amin(-2)).sum(-1))
        wanted = self.target_entropy
        if wanted is None:
            legal = (log_pi > LOG_ZERO / 2).sum(-1, dtype=pi.dtype)
            wanted = self.target_entropy_weight * rows.mean(legal.log())
        rest = self._temperature(entropy, wanted)
        return self._outputs(rows, td_error, loss_qvalue=loss_qvalue, loss_actor=loss_actor, **rest)

    def _log_probs(self, rows: Rows, inputs: TensorDictBase) -> Tensor:
        dist = Policy(self.actor, inputs, len(rows.shape)).dist
        logits = getattr(dist, "logits", None)
        if logits is None:
            raise TypeError(
                f"DiscreteSACLoss needs a categorical distribution, but {show(self.key('action'))} "
                f"has a {type(dist).__name__}. For continuous actions use SACLoss."
            )
        return rows.exact(logits.clamp_min(LOG_ZERO), self.key("action"), logits.shape[-1])

    def _default_entropy(self, actions: list[tuple[Spec, torch.Size]]) -> float | None:
        if len(actions) > 1 or not all(isinstance(s, Categorical | OneHot) for s, _ in actions):
            raise TypeError(
                "DiscreteSACLoss needs one Categorical or OneHot action, but the actor has "
                f"{[spec for spec, _ in actions]}. For continuous actions use SACLoss."
            )
        return None
