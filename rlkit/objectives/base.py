"""What every loss shares, and the two bases for learning from replay and from fresh rollouts."""

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import takewhile
from typing import Any, ClassVar, Self

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torch.nn import functional as F

from rlkit._keys import Key, Keyed, aside
from rlkit._tensordicts import align, holds, unchecked, write
from rlkit.modules import Schedulable
from rlkit.objectives.calls import output_key, state_value
from rlkit.objectives.critics import Critics
from rlkit.objectives.policy import Policy
from rlkit.objectives.rows import ROW_KEYS, STEP_KEYS, Rows
from rlkit.objectives.wiring import (
    ONLINE_OF,
    actor_keys,
    check_memories,
    check_trainable,
    frozen_copy,
)

_TARGETS_DUE = 100  # Updates after which targets that have not moved are taken for a mistake.
_DISTANCES: dict[str, Callable[[Tensor], Tensor]] = {
    "l2": torch.square,
    "l1": torch.abs,
    "smooth_l1": lambda error: F.smooth_l1_loss(error, torch.zeros_like(error), reduction="none"),
}
DISTANCES = tuple(_DISTANCES)
"""The names that `distance` takes."""


def distance(error: Tensor, name: str) -> Tensor:
    """The squared ("l2"), absolute ("l1") or Huber ("smooth_l1") error, element by element."""
    return _DISTANCES[name](error)


def quantile_loss(quantiles: Tensor, targets: Tensor) -> Tensor:
    """The quantile Huber loss of each of `quantiles[..., n]`, averaged over `targets[..., m]`.

    The quantiles are at the middles of n equal shares of the distribution.
    """
    count = quantiles.shape[-1]
    levels = (torch.arange(count, dtype=targets.dtype, device=targets.device) + 0.5) / count
    error = targets.unsqueeze(-2) - quantiles.unsqueeze(-1)  # [..., n, m]
    weight = torch.where(error < 0, 1 - levels[:, None], levels[:, None])
    return (weight * distance(error, "smooth_l1")).mean(-1)


class LossModule(Keyed, Schedulable):
    """The base of all losses: `loss(batch)` returns a TensorDict and leaves `batch` alone.

    Entries whose names start with "loss" are the terms to minimise, by one backward pass on their
    sum. The rest are detached. Call `advance()` after each update, as the `Learner` does.

    A loss may hold other losses as submodules. Their phases advance with it, and their targets
    count as its own.

    Attributes:
        updates: How many times `advance` was called. It is saved in the `state_dict`.
        phase: Which terms `forward` computes now. Most losses have only the phase "all".
        check_targets: Whether `advance` raises if the targets have not moved in 100 updates. A
            target updater clears it. Clear it yourself if your own code moves them less often.
        last_updater: The `TargetUpdater` that was last built on it, or None.
    """

    updates: int
    phase: str
    check_targets: bool
    last_updater: Any
    # `forward` reads none of these, so a graph need not be traced again when they change.
    _graph_ignore = (
        "updates",
        "check_targets",
        "last_updater",
        "_inner",
        "_watched",
        "_first_sums",
    )

    def __init__(self) -> None:
        super().__init__()
        vars(self).update(updates=0, phase="all", check_targets=True, last_updater=None)
        self._targets: dict[str, str] = {}  # The name of each target, by its network's.
        self._actor_name: str | None = None
        self._inner: list[LossModule] | None = None  # The losses that it holds, once looked up.
        self._watched = 0  # For how many updates it has watched its targets.
        self._first_sums: list[float] = []

    def add_networks(self, **networks: nn.Module) -> None:
        """Hold these TensorDict modules under these names, after checking that they can learn."""
        for name, network in networks.items():
            for member in network if isinstance(network, Critics) else [network]:
                check_trainable(name if member is network else "critic", member)
            setattr(self, name, network)
        trained = {k: v for k, v in self.named_children() if k not in self._targets.values()}
        check_memories(trained.get(self._actor_name or ""), trained.values())

    def add_actor(
        self, actor: nn.Module, name: str = "actor", *, stochastic: bool | None = None
    ) -> None:
        """As `add_networks`, for the network that acts. The keys of its action become the loss's.

        With `stochastic` true it must give a distribution, and with false a continuous action.
        """
        self._actor_name = name
        self.add_networks(**{name: actor})
        keys = actor_keys(actor, stochastic, type(self).__name__)
        super().set_keys(**{k: key for k, key in keys.items() if k in self.default_keys})

    def add_targets(self, *names: str, prefix: str = "target_") -> None:
        """Give these submodules frozen copies in eval mode, such as `target_critics`.

        A layer that they share is shared by their copies too.
        """
        copies = frozen_copy(nn.ModuleList(getattr(self, name) for name in names))
        for name, copy in zip(names, copies, strict=True):
            self._targets[name] = prefix + name
            self.add_module(prefix + name, copy)
            ONLINE_OF[copy] = getattr(self, name)

    def target_pairs(self) -> list[tuple[nn.Module, nn.Module]]:
        """Each network that has a target, with that target. Target updaters work on these."""
        own = [(getattr(self, name), getattr(self, copy)) for name, copy in self._targets.items()]
        return own + [pair for loss in _losses_within(self) for pair in loss.target_pairs()]

    @property
    def moves_targets(self) -> bool:
        """Whether target updaters act in the present phase."""
        return True

    def phase_at(self, updates: int) -> str:
        """The phase of the update that follows this many. Override it to delay or stage terms."""
        return self.phase

    def advance(self) -> None:
        """Count one update, and set the phase of the next, in the losses that it holds too."""
        self._set_updates(self.updates + 1)
        if self._inner is None:
            self._inner = list(_losses_within(self))
        # An override may pass the call on itself, and a second call would skip phases.
        if self._inner and type(self).advance is LossModule.advance:
            for loss in self._inner:
                loss.advance()
        if self.check_targets and self.moves_targets:
            self._check_targets_move()

    def updates_in_phase(self, most: int) -> int:
        """How many updates from now on, up to `most`, have the present phase."""
        if type(self).phase_at is LossModule.phase_at:
            return most
        later = (self.phase_at(self.updates + ahead) for ahead in range(1, most))
        return 1 + sum(1 for _ in takewhile(lambda phase: phase == self.phase, later))

    def outputs(self, rows: Rows, td_error: Tensor | None = None, **entries: Tensor) -> TensorDict:
        """What `forward` returns: `entries`, with all but the terms to minimise detached.

        `td_error[*rows]` becomes one priority for each step, under the loss's key "priority".
        """
        content = {}
        for name, value in entries.items():
            is_term = name.startswith("loss")
            if not is_term and name.endswith("loss") and value.requires_grad:
                raise ValueError(
                    f'"{name}" would not be minimised. To train on it, start its name with "loss". '
                    "To only report it, detach it."
                )
            content[name] = value if is_term else value.detach()
        result = unchecked(content, torch.Size())
        if td_error is not None:
            write(result, rows.declared("priority", "td_error"), rows.per_step(td_error.detach()))
        return result

    def set_keys(self, **keys: Key) -> Self:
        """Use other keys, as in `set_keys(reward=("agents", "reward"))`.

        A name that this loss does not declare goes to the losses that it holds.
        """
        for name, key in keys.items():
            losses = [m for m in self.modules() if isinstance(m, Keyed) and name in m.default_keys]
            for loss in [self] if self in losses or not losses else losses:
                Keyed.set_keys(loss, **{name: key})
        return self

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for name in self._targets.values():
            getattr(self, name).eval()
        return self

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.updates)

    def set_extra_state(self, state: Tensor) -> None:
        self._set_updates(int(state))

    def __setattr__(self, name: str, value: Any) -> None:
        """Refuse an assignment that would have no effect, and keep `phase` up to date."""
        kind = type(self)
        scheduled = kind.phase_at is not LossModule.phase_at and kind.advance is LossModule.advance
        if name == "phase" and scheduled and value != self.phase:
            raise AttributeError(
                f"The phase of a {kind.__name__} follows from its count of updates, so the next "
                "update would undo this. Override phase_at(updates)."
            )
        # A wrapper's own methods, such as its constructor, may give it attributes of any name.
        is_new = "_modules" in vars(self) and name[0] != "_" and not hasattr(self, name)
        is_new = is_new and not isinstance(value, nn.Module)
        if is_new and sys._getframe(1).f_locals.get("self") is not self:  # noqa: SLF001
            self._refuse_inner_setting(name)
        super().__setattr__(name, value)
        if isinstance(value, nn.Module):
            self._inner = None
        if scheduled:
            with suppress(AttributeError):  # The constructor has yet to set what phase_at reads.
                self._set_updates(self.updates)

    def _refuse_inner_setting(self, name: str) -> None:
        for path, loss in self.named_modules():
            if isinstance(loss, LossModule) and hasattr(loss, name):
                raise AttributeError(
                    f"Assigning to {name} would have no effect on this {type(self).__name__}. It "
                    f"belongs to the {type(loss).__name__} within: assign to loss.{path}.{name}."
                )

    def _set_updates(self, updates: int) -> None:
        # nn.Module's own assignment is slow for something that runs on every update.
        vars(self).update(updates=updates, phase=self.phase_at(updates))

    def _check_targets_move(self) -> None:
        """Compare the sums of the targets' weights after the first update and when they are due."""
        vars(self)["_watched"] += 1
        if 1 < self._watched < _TARGETS_DUE:
            return
        weights = [weight for _, target in self.target_pairs() for weight in target.parameters()]
        sums = [float(weight.detach().sum()) for weight in weights if not weight.is_meta]
        if self._watched == 1:
            self._first_sums, self.check_targets = sums, bool(sums)
        elif sums != self._first_sums:
            self.check_targets = False
        else:
            raise RuntimeError(
                f"This {type(self).__name__} has target networks, but they have not moved in "
                f"{self._watched} updates. Pass target_updater=SoftUpdate(loss) to the Learner, or "
                "call an updater's step() in your own loop. If other code moves them less often, "
                "set loss.check_targets = False."
            )


class OffPolicyLoss(LossModule):
    """Learns from replayed transitions, and reports each one's absolute error as "td_error".

    A subclass registers its networks with `add_actor`, `add_networks` and `add_targets`. Its
    `forward` makes `Rows(self, batch)`, calls `td_target` and `td_loss`, and returns
    `self.outputs(rows, td_error, loss=...)`. It then handles time limits, n-step discounts,
    priority weights, padding and groups of agents. `rlkit.testing.check_loss` checks it.

    Args:
        gamma: The discount. A ("next", "discount") `[*batch, 1]`, as n-step samples have, replaces
            it.
        loss_function: How `td_loss` measures an error: "l2", "l1" or "smooth_l1" (Huber).
    """

    default_keys: ClassVar[dict[str, Key]] = {
        "action": "action",
        "priority": "td_error",
        "priority_weight": "priority_weight",
        **STEP_KEYS,
        **ROW_KEYS,
    }
    gamma: Tensor
    loss_function: str

    def __init__(self, *, gamma: float = 0.99, loss_function: str = "l2") -> None:
        super().__init__()
        self.register_settings(gamma=gamma, at_most=1)
        self.register_option("loss_function", loss_function, DISTANCES)

    def td_target(self, rows: Rows, next_value: Tensor) -> Tensor:
        """`r + γ next_value`, or `r` alone after a termination, for `next_value[*rows, ...]`."""
        reward, ended = rows.read("reward", at_next=True), rows.flag("terminated")
        discount = rows.discount(self.gamma)
        if next_value.shape[: reward.ndim] != reward.shape:
            raise ValueError(
                f"next_value has shape {tuple(next_value.shape)}, but needs one that starts with "
                f"the rows' {tuple(rows.shape)}."
            )
        if next_value.ndim > reward.ndim:
            reward, ended, discount = (align(x, next_value) for x in (reward, ended, discount))
        target = torch.where(ended, reward, torch.addcmul(reward, discount, next_value))
        return rows.zero_ignored(target)

    def td_loss(self, rows: Rows, values: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """The term that moves `values` to `target[*rows]`, and each row's absolute error.

        `values` is `[*rows]` or `[*rows, critics]`. The term is summed over critics and weighted by
        "priority_weight", and the error is averaged over critics.
        """
        values = values.unsqueeze(-1) if values.shape == rows.shape else values
        if target.shape != rows.shape or values.shape[:-1] != rows.shape:
            raise ValueError(
                f"The values have shape {tuple(values.shape)} and the target "
                f"{tuple(target.shape)}, but the rows are {tuple(rows.shape)}. Only the values "
                "may add a dimension, of critics. Drop a trailing singleton with squeeze(-1)."
            )
        error = rows.zero_ignored(values - target.unsqueeze(-1))
        loss = rows.weighted_mean(distance(error, self.loss_function).sum(-1))
        return loss, error.detach().abs().mean(-1)


class PolicyGradientLoss(LossModule):
    """Reads the "advantage" and "value_target" that an estimator such as `GAE` wrote.

    A subclass writes `objective`. This class adds "loss_critic" and "loss_entropy", and reports
    "entropy". The actor's dropout and batch norm behave as they did when it acted, so the first
    ratio is 1. `rlkit.testing.check_loss` checks a subclass.

    Args:
        actor: A stochastic actor.
        critic: A module that writes the value of a state, or None.
        normalize_advantage: Standardise the advantages of each batch.
        entropy_coeff: The weight of the entropy bonus.
        critic_coeff: The weight of the critic's term.
        loss_critic_type: How that term measures an error: "l2", "l1" or "smooth_l1" (Huber).
    """

    default_keys: ClassVar[dict[str, Key]] = {
        "advantage": "advantage",
        "value_target": "value_target",
        "value": "state_value",
        "action": "action",
        "sample_log_prob": "action_log_prob",
        **STEP_KEYS,  # Not read, but accepted so that one set of keys serves the estimator too.
        **ROW_KEYS,
    }
    actor: nn.Module
    critic: nn.Module | None
    entropy_coeff: Tensor
    critic_coeff: Tensor
    loss_critic_type: str
    _critic_term = "loss_critic"

    def __init__(
        self,
        actor: nn.Module,
        critic: nn.Module | None,
        *,
        normalize_advantage: bool = False,
        entropy_coeff: float = 0.01,
        critic_coeff: float = 1.0,
        loss_critic_type: str = "l2",
    ) -> None:
        super().__init__()
        self.add_actor(actor, stochastic=True)
        self.critic = None
        if critic is not None:
            self.add_networks(critic=critic)
        self.set_keys(value=output_key(critic, "state_value"))
        self.normalize_advantage = normalize_advantage
        self.register_settings(entropy_coeff=entropy_coeff, critic_coeff=critic_coeff)
        self.register_option("loss_critic_type", loss_critic_type, DISTANCES)

    def forward(self, batch: TensorDictBase) -> TensorDict:
        rows = Rows(self, batch)
        policy = Policy(self.actor, rows, as_acting=True)
        terms = self.objective(rows, policy, self.advantage(rows))
        entropy = rows.mean(policy.entropy())
        if self.critic is not None:
            errors = self.value_errors(rows, state_value(self.critic, rows))
            terms[self._critic_term] = self.critic_coeff * rows.mean(errors)
        loss_entropy = -self.entropy_coeff * entropy
        return self.outputs(rows, **terms, loss_entropy=loss_entropy, entropy=entropy)

    def objective(self, rows: Rows, policy: Policy, advantage: Tensor) -> dict[str, Tensor]:
        """The actor's term, whose name starts with "loss", and any figures to report."""
        raise NotImplementedError

    def advantage(self, rows: Rows) -> Tensor:
        """The advantage `[*rows]` that `objective` gets."""
        advice = "pass the batch through an estimator such as GAE first"
        advantage = rows.read("advantage", advice=advice)
        return rows.standardize(advantage) if self.normalize_advantage else advantage

    def value_errors(self, rows: Rows, value: Tensor) -> Tensor:
        """How far each row's `value` is from its "value_target"."""
        return distance(value - rows.read("value_target"), self.loss_critic_type)

    def old_value(self, rows: Rows) -> Tensor:
        """The value `[*rows]` that the estimator stored."""
        # Not `rows.read`: an estimator without a network has values under "next" too, which would
        # make them look like an observation.
        key = self.key("value")
        key = aside(key) if holds(rows.batch, aside(key)) else key
        return rows.zero_ignored(rows.squeeze(rows.get(key).detach(), key))


def _losses_within(module: nn.Module) -> Iterator[LossModule]:
    """The outermost losses among the submodules of `module`."""
    for child in module.children():
        yield from [child] if isinstance(child, LossModule) else _losses_within(child)
