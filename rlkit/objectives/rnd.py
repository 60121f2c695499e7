"""Exploration by random network distillation (Burda et al., 2018)."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from rlkit._devices import send, widened
from rlkit._keys import Key, show, to_path
from rlkit._modes import acting
from rlkit._moments import MomentSync, RunningMoments
from rlkit._tensordicts import holds, read
from rlkit.modules import Schedulable
from rlkit.objectives.base import LossModule, PolicyGradientLoss
from rlkit.objectives.calls import output_key, state_value
from rlkit.objectives.estimators import GAE
from rlkit.objectives.rows import ROW_KEYS, Rows, time_dim_of
from rlkit.specs import Categorical, MultiCategorical, Spec

_LIMIT = 5.0  # The standard deviations at which an observation is clipped.
_LEAST_SPREAD = 0.01  # Of the discounted sums of the bonus, as a share of their mean.
_TINY = 1e-30  # Added to a variance. The usual ε would drown what has a small unit.


class Novelty(nn.Module):
    """How badly `predictor` imitates the frozen, random `target` on each step's next observation.

    Both networks take one tensor for each entry of `inputs`. All but categories are standardised by
    the statistics that `observe` gathers, and clipped to ±5.

    >>> from rlkit.modules import MLP
    >>> from rlkit.specs import Unbounded
    >>> novelty = Novelty(MLP(3, 16), MLP(3, 16), {"observation": Unbounded(3)})
    >>> novelty(TensorDict(next={"observation": torch.zeros(8, 3)}, batch_size=[8])).shape
    torch.Size([8])
    """

    def __init__(self, predictor: nn.Module, target: nn.Module, inputs: Mapping[Any, Spec]) -> None:
        super().__init__()
        if {*predictor.parameters()} & {*target.parameters()}:
            raise ValueError("The predictor and the target share weights. Build each anew.")
        self.predictor, self.target = predictor, target.requires_grad_(False)
        self._keys = [("next", *to_path(key)) for key in inputs]
        self.moments = nn.ModuleDict()
        for place, spec in enumerate(inputs.values()):
            if not isinstance(spec, Categorical | MultiCategorical):
                self.moments[str(place)] = RunningMoments(tuple(spec.shape))

    def observe(self, batch: TensorDictBase) -> None:
        """Add the next observations of `batch` to the statistics."""
        moments: Any
        for place, moments in self.moments.items():
            moments.update(widened(read(batch, self._keys[int(place)])))

    def forward(self, batch: TensorDictBase) -> Tensor:
        """The mean squared error `[*batch]`."""
        inputs = [read(batch, key) for key in self._keys]
        moments: Any
        for place, moments in self.moments.items():
            inputs[int(place)] = moments.standardise(inputs[int(place)].float(), _TINY, _LIMIT)
        with acting(self.target):
            wanted = self.target(*inputs)
        return (self.predictor(*inputs) - wanted).square().mean(-1)


class RNDLoss(LossModule):
    """Adds to an on-policy `loss` the terms that train `novelty` and the critic of its bonus.

    They are "loss_predictor", over a random `share` of the rows, and "loss_bonus_critic". Pass each
    rollout through the usual estimator and then through an `RNDBonus`.

    Args:
        loss: Such as a `ClipPPOLoss`.
        novelty: The networks whose error is the bonus.
        bonus_critic: A second critic, which writes a key of its own, such as "bonus_value".
        share: Fewer rows keep the predictor from learning faster than the policy can explore.
    """

    default_keys: ClassVar[dict[str, Key]] = {
        "bonus_value": "bonus_value",
        "bonus_value_target": "bonus_value_target",
        **ROW_KEYS,
    }
    bonus_critic: nn.Module
    share: Tensor

    def __init__(
        self,
        loss: PolicyGradientLoss,
        novelty: Novelty,
        bonus_critic: nn.Module,
        *,
        share: float = 0.25,
    ) -> None:
        super().__init__()
        if not isinstance(loss, PolicyGradientLoss):
            raise TypeError(f"RNDLoss takes a PolicyGradientLoss, not a {type(loss).__name__}.")
        if (key := output_key(bonus_critic, "bonus_value")) == loss.key("value"):
            raise ValueError(
                f"The critic and the bonus critic both write {show(key)}. Give the bonus critic a "
                'network of its own and out_keys=["bonus_value"].'
            )
        self.loss, self.novelty = loss, novelty
        self.add_networks(bonus_critic=bonus_critic)
        self.set_keys(bonus_value=key)
        self.register_settings(share=share, at_most=1)

    def forward(self, batch: TensorDictBase) -> TensorDict:
        rows = Rows(self, batch, names=())
        errors = self.novelty(batch)
        chosen = (torch.rand_like(errors) < self.share).to(errors.dtype)
        loss_predictor = rows.mean(errors * chosen) / rows.mean(chosen).clamp_min(1e-8)
        advice = "pass the batch through an RNDBonus first"
        target = rows.read("bonus_value_target", advice=advice)
        error = state_value(self.bonus_critic, rows, "bonus_value") - target
        loss_critic = self.loss.critic_coeff * rows.mean(error.square())
        terms = {"loss_predictor": loss_predictor, "loss_bonus_critic": loss_critic}
        return self.loss(batch).update(self.outputs(rows, **terms))


class RNDBonus(Schedulable):
    """Adds `coeff` times the bonus's advantage to the "advantage" of a rollout `[*envs, time]`.

    The bonus, at `("next", "bonus")`, is the novelty over the standard deviation of its discounted
    sum. That sum and the advantage go on across the ends of episodes, or the policy would shun any
    risk of one. Call it once for each rollout, and save it beside the learner.

    Args:
        loss: It has the networks and the keys.
        gamma: The discount of the bonus.
        lmbda: Its GAE's λ.
        coeff: The paper's two parts of reward to one of bonus.
        decay: The weight that earlier rollouts keep in that deviation with each new one. The paper
            has 1. But a small predictor's error falls a thousandfold within its first rollout,
            beside which every later bonus would vanish.
        gather: `rlkit.training.all_gather`, to give all ranks the same statistics.
    """

    coeff: Tensor
    decay: Tensor
    loss: RNDLoss
    gamma: float
    _estimator: GAE
    _gather: Callable[[Tensor], Sequence[Tensor]] | None

    def __init__(
        self,
        loss: RNDLoss,
        *,
        gamma: float = 0.99,
        lmbda: float = 0.95,
        coeff: float = 0.5,
        decay: float = 0.0,
        gather: Callable[[Tensor], Sequence[Tensor]] | None = None,
    ) -> None:
        super().__init__()
        self.register_constants(loss=loss)  # Not a submodule, or its weights would be saved twice.
        self.register_settings(coeff=coeff)
        self.register_settings(decay=decay, at_most=1)
        estimator = _EndlessGAE(gamma=gamma, lmbda=lmbda, value_network=loss.bonus_critic)
        self.register_constants(gamma=gamma, lmbda=lmbda, _estimator=estimator, _gather=gather)
        self.moments = RunningMoments(())
        self._sums = torch.zeros(0, dtype=torch.float64)  # One for each env, once they are known.

    @torch.no_grad()
    def forward(self, batch: TensorDictBase, *, learn: bool = True) -> TensorDictBase:
        """Without `learn` the statistics stay as they are, for a rollout that it has had before."""
        loss, inner = self.loss, Rows(self.loss.loss, batch)
        advantage = inner.read("advantage", advice="pass the batch through GAE first")
        if learn:
            self._shared(loss.novelty, lambda: loss.novelty.observe(batch))
        with acting(loss.novelty):
            novelty = loss.novelty(batch)
        if learn:
            time = time_dim_of(batch)
            self.moments.count.mul_(self.decay)
            self._shared(self.moments, lambda: self._add_sums(novelty.movedim(time, 0)))
        # Where nothing is newer than the rest, the sums barely vary.
        variance = self.moments.var.maximum((_LEAST_SPREAD * self.moments.mean).square())
        bonus = novelty / (variance + _TINY).sqrt().to(novelty)
        key = ("rlkit", "bonus") if holds(batch, ("bonus",)) else ("bonus",)
        batch.set(("next", *key), bonus.unsqueeze(-1))
        estimator = self._estimator.set_keys(
            reward=key,
            advantage="bonus_advantage",
            value=loss.key("bonus_value"),
            value_target=loss.key("bonus_value_target"),
            **{name: loss.loss.key(name) for name in ("done", "terminated", "mask")},
        )
        extra = Rows(estimator, estimator(batch)).read("advantage")
        return batch.set(inner.key("advantage"), (advantage + self.coeff * extra).unsqueeze(-1))

    def _shared(self, owner: nn.Module, update: Callable[[], None]) -> None:
        """Update the statistics in `owner`, with what the other ranks have seen too."""
        sync = MomentSync(owner)
        update()
        if self._gather and len(increments := self._gather(sync.increment())) > 1:
            sync.adopt(increments)

    def _add_sums(self, steps: Tensor) -> None:
        """Add each env's running discounted sum of `steps[time, ...]` to the statistics."""
        sums = steps.cpu().double().clone()
        latest = self._sums if self._sums.shape == sums.shape[1:] else torch.zeros_like(sums[0])
        for step in sums:
            latest = step.add_(latest, alpha=self.gamma)
        self._sums = latest.clone()
        self.moments.update(send(sums, self.moments.var.device))

    def get_extra_state(self) -> Tensor:
        return self._sums

    def set_extra_state(self, state: Tensor) -> None:
        self._sums = state.cpu().clone()


class _EndlessGAE(GAE):
    """GAE for which the first step of an episode follows the last of the one before."""

    def estimate(self, *, value: Tensor, **steps: Any) -> tuple[Tensor, Tensor]:
        time, never = steps["time_dim"], torch.zeros_like(steps["done"])
        later, last = value.tensor_split([1], time)[1], steps["next_value"].narrow(time, -1, 1)
        steps |= {"next_value": torch.cat([later, last], time), "done": never, "terminated": never}
        return super().estimate(value=value, **steps)
