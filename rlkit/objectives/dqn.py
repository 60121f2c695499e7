"""Q-learning for discrete actions: DQN and its distributional forms."""

from typing import Any, ClassVar, Self

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from rlkit.modules import NoisyLinear, QValueActor
from rlkit.objectives.base import OffPolicyLoss, quantile_loss
from rlkit.objectives.calls import head_of, output_key
from rlkit.objectives.critics import ActionValues
from rlkit.objectives.rows import Rows
from rlkit.objectives.wiring import actor_keys

Q_KEYS: dict[str, Any] = {name: name for name in ("action", "action_value", "action_mask")}


def q_keys(network: nn.Module, who: str, kind: str = "DQNLoss") -> dict[str, Any]:
    """A Q-network's `Q_KEYS`, as far as it tells them. It must suit the loss called `kind`."""
    head = head_of(network)
    if isinstance(head, QValueActor):
        suitable = "DQNLoss" if head.support is None else "DistributionalDQNLoss"
        if (needed := "QRDQNLoss" if head.num_quantiles else suitable) != kind:
            raise TypeError(
                f"This QValueActor needs {needed}, not {who}. Build it with support= for C51, "
                "num_quantiles= for QR-DQN and neither for DQN."
            )
        return actor_keys(network, None, who)
    if hasattr(head, "action_keys"):
        raise TypeError(f"{who} needs a QValueActor, not another actor.")
    return {"action": "action", "action_value": output_key(network, "action_value")}


class QLearningLoss(OffPolicyLoss):
    """Finds the scores of the action taken and of the best legal one that follows."""

    default_keys: ClassVar[dict[str, Any]] = {**OffPolicyLoss.default_keys, **Q_KEYS}
    value_network: nn.Module
    target_value_network: nn.Module
    _kind = "DQNLoss"  # The built-in loss whose kind of Q-network it takes.

    def __init__(
        self,
        value_network: nn.Module,
        *,
        gamma: float = 0.99,
        double_dqn: bool = False,
        loss_function: str = "l2",
    ) -> None:
        super().__init__(gamma=gamma, loss_function=loss_function)
        self.double_dqn = double_dqn
        self.add_actor(value_network, "value_network")
        self.add_targets("value_network")
        self._set_target_noise(value_network.training)
        self.set_keys(**q_keys(value_network, type(self).__name__, self._kind))

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self._set_target_noise(mode)
        return self

    def _set_target_noise(self, on: bool) -> None:
        """A target is in eval mode, but its noisy layers draw noise of their own."""
        for layer in self.target_value_network.modules():
            if isinstance(layer, NoisyLinear):
                layer.train(on)

    def _values(self, network: nn.Module, rows: Rows, at_next: bool = False) -> ActionValues:
        return ActionValues(network, rows, at_next=at_next, has_atoms=self._kind != "DQNLoss")

    @torch.no_grad()
    def _best_next(self, rows: Rows) -> Tensor:
        """The target's scores of the greedy action, which double DQN lets the online net pick."""
        judge = target = self._values(self.target_value_network, rows, at_next=True)
        if self.double_dqn:
            judge = self._values(self.value_network, rows, at_next=True)
        return target.of(target.legal(self._expectation(judge.scores)).argmax(-1))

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
        rows = Rows(self, batch)
        value = self._values(self.value_network, rows).taken()
        target = self.td_target(rows, self._best_next(rows))
        loss, td_error = self.td_loss(rows, value, target)
        return self.outputs(rows, td_error, loss=loss)


class DistributionalDQNLoss(QLearningLoss):
    """C51 (Bellemare et al., 2017). Gives "loss", the cross-entropy, and the KL as "td_error".

    The support is that of the `QValueActor`. For a module of your own, pass `support` and write
    logits `[*batch, actions, atoms]` at "action_value".
    """

    support: Tensor
    _kind = "DistributionalDQNLoss"

    def __init__(
        self,
        value_network: nn.Module,
        *,
        gamma: float = 0.99,
        double_dqn: bool = False,
        support: Tensor | None = None,
    ) -> None:
        super().__init__(value_network, gamma=gamma, double_dqn=double_dqn)
        own = getattr(head_of(value_network), "support", None)
        if (own is None) == (support is None):
            raise ValueError("Give the support once: to the QValueActor, or else to the loss.")
        given: Any = support if own is None else own
        self.register_buffer("support", QValueActor.check_support(given).to(given.device))
        self.register_constants(loss_function=self.loss_function)
        if own is not None:  # The actor's is the one that counts.
            self.register_constants(support=self.support)

    def forward(self, batch: TensorDictBase) -> TensorDict:
        rows, support = Rows(self, batch), self._support()
        log_probs = self._values(self.value_network, rows).taken().log_softmax(-1)
        # After a termination all atoms land on the reward, so any finite logits will do.
        next_logits = self._best_next(rows).masked_fill(rows.flag("terminated").unsqueeze(-1), 0.0)
        next_probs = rows.zero_ignored(next_logits).softmax(-1)
        target = _project(self.td_target(rows, support.expand_as(next_probs)), next_probs, support)
        cross_entropy = -(target * log_probs).sum(-1)
        kl = (cross_entropy + torch.xlogy(target, target).sum(-1)).clamp_min(0)
        return self.outputs(rows, kl, loss=rows.weighted_mean(cross_entropy))

    def _support(self) -> Tensor:
        return getattr(head_of(self.value_network), "support", self.support)

    def _expectation(self, scores: Tensor) -> Tensor:
        if scores.shape[-1] != len(support := self._support()):
            raise ValueError(f"The support has {len(support)} atoms, not {scores.shape[-1]}.")
        return (scores.softmax(-1) * support).sum(-1)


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

    _kind = "QRDQNLoss"

    def __init__(
        self, value_network: nn.Module, *, gamma: float = 0.99, double_dqn: bool = False
    ) -> None:
        super().__init__(value_network, gamma=gamma, double_dqn=double_dqn)
        self.register_constants(loss_function="smooth_l1")

    def forward(self, batch: TensorDictBase) -> TensorDict:
        rows = Rows(self, batch)
        quantiles = self._values(self.value_network, rows).taken()
        target = self.td_target(rows, self._best_next(rows))
        losses = quantile_loss(quantiles, target).sum(-1)
        return self.outputs(rows, losses, loss=rows.weighted_mean(losses))

    def _expectation(self, scores: Tensor) -> Tensor:
        return scores.mean(-1)
