"""Q-learning for discrete actions: DQN and its distributional forms."""

from typing import ClassVar

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from rlkit._keys import Key, show
from rlkit._tensordicts import align
from rlkit.modules import QValueActor
from rlkit.modules.actions import MaskKey
from rlkit.modules.distributions import pick
from rlkit.modules.q_value import checked_support, greedy
from rlkit.objectives.base import checked, distance
from rlkit.objectives.calls import flat_stages, next_inputs, scratch, value_key
from rlkit.objectives.critics import action_scores, q_value_head
from rlkit.objectives.off_policy import OffPolicyLoss
from rlkit.objectives.rows import Rows


class QLearningLoss(OffPolicyLoss):
    """Finds the scores of the action taken and of the best legal one that follows."""

    default_keys: ClassVar[dict[str, Key]] = {
        **OffPolicyLoss.default_keys,
        "action_value": "action_value",
        "action_mask": "action_mask",
    }
    target_value_network: nn.Module
    _atom_dims = 0

    def __init__(
        self,
        value_network: nn.Module,
        *,
        gamma: float = 0.99,
        double_dqn: bool = False,
        loss_function: str = "l2",
    ) -> None:
        super().__init__(gamma=gamma, loss_function=loss_function)
        self.value_network, self.double_dqn = checked("value_network", value_network), double_dqn
        self._add_targets("value_network")
        head = self._head()
        if head is None:
            if any(hasattr(stage, "action_keys") for stage in flat_stages(value_network)):
                raise TypeError(f"{type(self).__name__} needs a QValueActor, not another actor.")
            self.set_keys(action_value=value_key(value_network, "action_value"))
            return
        suitable = DistributionalDQNLoss if head.support is not None else DQNLoss
        needed = QRDQNLoss if head.num_quantiles else suitable
        if not isinstance(self, needed):
            raise TypeError(
                f"This QValueActor needs {needed.__name__}, not {type(self).__name__}. "
                "Build it with support= for C51, num_quantiles= for QR-DQN and neither for DQN."
            )
        self.set_keys(action=head.action_keys[0])
        if head.mask.in_keys:
            self.set_keys(action_mask=head.mask.key)

    def _head(self) -> QValueActor | None:
        return q_value_head(flat_stages(self.value_network))

    def _taken(self, rows: Rows) -> Tensor:
        """The online scores of the stored action: `[*rows]` or `[*rows, atoms]`."""
        scores = self._scores(rows, self.value_network, scratch(rows.batch))
        return self._select(scores, self._action_index(rows, scores.shape[len(rows.shape)]))

    @torch.no_grad()
    def _best_next(self, rows: Rows) -> Tensor:
        """The target's scores of the greedy action, which double DQN lets the online net pick."""
        target, online = self.target_value_network, self.value_network
        after = next_inputs(target, rows)  # An earlier stage may add the mask to it.
        judged = scores = self._scores(rows, target, after)
        if self.double_dqn:
            judged = self._scores(rows, online, next_inputs(online, rows))
        values = self._expectation(judged)
        return self._select(scores, greedy(values, self._legal(after, values)))

    def _legal(self, td: TensorDictBase, values: Tensor) -> Tensor | None:
        """The mask in `td` of the actions that `values` scores, if there is one."""
        key = self.key("action_mask")
        mask = MaskKey(self.key("action"), None if key == ("action_mask",) else key)
        return mask.read(td, values.shape)

    def _scores(self, rows: Rows, network: nn.Module, inputs: TensorDictBase) -> Tensor:
        key, rank = self.key("action_value"), len(rows.shape)
        scores = action_scores(network, inputs, key)
        if scores.shape[:rank] != rows.shape or scores.ndim != rank + 1 + self._atom_dims:
            raise ValueError(
                f"{show(key)} has shape {tuple(scores.shape)}, but {type(self).__name__} needs "
                f"{tuple(rows.shape)} followed by actions{' and atoms' * self._atom_dims}."
            )
        return scores

    def _select(self, scores: Tensor, index: Tensor) -> Tensor:
        if not self._atom_dims:
            return pick(scores, index)
        spread = index.unsqueeze(-1).expand(*index.shape, scores.shape[-1])
        return pick(scores.transpose(-1, -2), spread)

    def _expectation(self, scores: Tensor) -> Tensor:
        return scores


class DQNLoss(QLearningLoss):
    """DQN (Mnih et al., 2015). Gives "loss" and "td_error".

    `value_network` is a `QValueActor`, a chain that holds one, or any module that writes
    "action_value". `loss_function` is "l2", "l1" or "smooth_l1" (Huber).

    >>> from rlkit.modules import MLP
    >>> from rlkit.specs import Categorical
    >>> loss = DQNLoss(QValueActor(MLP(4, 2), Categorical(2)), double_dqn=True)
    >>> seen, no = torch.zeros(8, 4), torch.zeros(8, 1, dtype=torch.bool)
    >>> after = dict(observation=seen, reward=torch.ones(8, 1), terminated=no)
    >>> batch = TensorDict(observation=seen, action=torch.zeros(8).long(), next=after, batch_size=8)
    >>> loss(batch)["td_error"].shape
    torch.Size([8])
    """

    def forward(self, batch: TensorDictBase) -> TensorDict:
        rows = self._rows(batch)
        value = self._taken(rows)
        target = self._td_target(rows, self._best_next(rows))
        loss, td_error = self._regress(rows, value.unsqueeze(-1), target)
        return self._outputs(rows, td_error, loss=loss)


class DistributionalDQNLoss(QLearningLoss):
    """C51 (Bellemare et al., 2017). Gives "loss", the cross-entropy, and the KL as "td_error".

    The support is that of the `QValueActor`. For a module of your own, pass `support` and write
    logits `[*batch, actions, atoms]` at "action_value".
    """

    support: Tensor
    _atom_dims = 1

    def __init__(
        self,
        value_network: nn.Module,
        *,
        gamma: float = 0.99,
        double_dqn: bool = False,
        support: Tensor | None = None,
    ) -> None:
        super().__init__(value_network, gamma=gamma, double_dqn=double_dqn)
        head = self._head()
        if (head is None) == (support is None):
            raise ValueError("Give the support once: to the QValueActor, or else to the loss.")
        support = support if head is None else head.support
        assert support is not None
        self.register_buffer("support", checked_support(support).to(support.device))

    def forward(self, batch: TensorDictBase) -> TensorDict:
        rows = self._rows(batch)
        log_probs = self._taken(rows).log_softmax(-1)
        # After a termination all atoms land on the reward, so any finite logits will do.
        ended = align(rows.flag("terminated"), log_probs)
        next_probs = rows.clean(self._best_next(rows).masked_fill(ended, 0.0)).softmax(-1)
        atoms = self._td_target(rows, self.support.expand_as(next_probs))
        target = _project(atoms, next_probs, self.support)
        cross_entropy = -(target * log_probs).sum(-1)
        kl = (cross_entropy + torch.xlogy(target, target).sum(-1)).clamp_min(0)
        return self._outputs(rows, kl, loss=self._weighted_mean(rows, cross_entropy))

    def _expectation(self, scores: Tensor) -> Tensor:
        if scores.shape[-1] != len(self.support):
            raise ValueError(f"The support has {len(self.support)} atoms, not {scores.shape[-1]}.")
        return (scores.softmax(-1) * self.support).sum(-1)


def _project(atoms: Tensor, probs: Tensor, support: Tensor) -> Tensor:
    """Split each atom's probability between its two neighbours on the support."""
    last = len(support) - 1
    position = ((atoms - support[0]) * (last / (support[-1] - support[0]))).clamp(0, last)
    # Clamped as an integer, so that a NaN reward gives a NaN loss and not a wild index.
    below = position.long().clamp(0, last - 1)
    above = probs * (position - below)
    empty = torch.zeros_like(above)
    return empty.scatter_add(-1, below, probs - above).scatter_add(-1, below + 1, above)


class QRDQNLoss(QLearningLoss):
    """QR-DQN (Dabney et al., 2018). Gives "loss", and each row's share of it as "td_error".

    The quantile Huber loss is summed over predicted quantiles and averaged over target ones.
    A module of your own writes `[*batch, actions, quantiles]` at "action_value".
    """

    _atom_dims = 1

    def __init__(
        self, value_network: nn.Module, *, gamma: float = 0.99, double_dqn: bool = False
    ) -> None:
        super().__init__(value_network, gamma=gamma, double_dqn=double_dqn)

    def forward(self, batch: TensorDictBase) -> TensorDict:
        rows = self._rows(batch)
        quantiles = self._taken(rows)
        target = self._td_target(rows, self._best_next(rows))
        count = quantiles.shape[-1]
        levels = (torch.arange(count, dtype=target.dtype, device=target.device) + 0.5) / count
        error = target.unsqueeze(-2) - quantiles.unsqueeze(-1)  # [*rows, predicted, target]
        weight = torch.where(error < 0, 1 - levels[:, None], levels[:, None])
        losses = (weight * distance(error, "smooth_l1")).mean(-1).sum(-1)
        return self._outputs(rows, losses, loss=self._weighted_mean(rows, losses))

    def _expectation(self, scores: Tensor) -> Tensor:
        return scores.mean(-1)
