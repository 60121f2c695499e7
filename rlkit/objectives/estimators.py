"""Modules that add an advantage and a value target to a batch of trajectories."""

from typing import Any, ClassVar

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from rlkit import returns
from rlkit._keys import Key, Keyed
from rlkit._tensordicts import align, holds, read
from rlkit.modules.schedulable import Schedulable
from rlkit.objectives.base import checked
from rlkit.objectives.calls import Policy, action_keys, evaluate, next_inputs, scratch, value_key
from rlkit.objectives.rows import ROW_KEYS, STEP_KEYS, Rows


class ValueEstimator(Keyed, Schedulable):
    """Writes "advantage", "value_target" and "state_value" into a batch, and returns it.

    Time is the dimension of the root batch named "time", or else its last. Nothing carries a
    gradient. With `value_network=None`, values are read from the batch and from its "next"; if
    neither has any, they are zero. Inactive and padded rows get an advantage of 0.
    """

    default_keys: ClassVar[dict[str, Key]] = {
        "advantage": "advantage",
        "value_target": "value_target",
        "value": "state_value",
        **STEP_KEYS,
        **ROW_KEYS,
    }
    gamma: Tensor
    _needs_time = True

    def __init__(self, *, gamma: float = 0.99, value_network: nn.Module | None) -> None:
        super().__init__()
        self._schedulable(gamma=gamma, at_most=1)
        if value_network is not None:
            checked("value_network", value_network)
        self.value_network = value_network
        self.set_keys(value=value_key(value_network, "state_value"))

    @torch.no_grad()
    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        if self._needs_time and not batch.ndim:
            raise ValueError(
                f"{type(self).__name__} needs a batch whose last dimension is time, "
                "but its batch size is empty. Set batch_size=[envs, time]."
            )
        time_dim = batch.names.index("time") if "time" in batch.names else batch.ndim - 1
        reward = read(batch, ("next", *self.key("reward")))
        names = [name for name in self.default_keys if name != "mask"]
        value, next_value = self._values(Rows(self, batch, names), reward)
        rows = Rows(self, batch, names, like=(value, reward))
        done = rows.flag("done")
        if rows.valid is not None and self._needs_time:
            done = done | ~rows.valid.roll(-1, time_dim)
        if self._needs_time and (breaks := _breaks(batch, time_dim)) is not None:
            done = done | align(breaks, done)
        columns = {
            "reward": rows.column("reward", ("next",)),
            "value": rows.clean(rows.fit(value, self.key("value"))),
            "next_value": rows.clean(rows.fit(next_value, ("next", *self.key("value")))),
            "done": done,
            "terminated": rows.flag("terminated"),
            **self._more_columns(rows),
        }
        inputs = {name: column.unsqueeze(-1) for name, column in columns.items()}
        gamma = align(rows.discount(self.gamma), inputs["reward"])
        advantage, target = self._estimate(gamma=gamma, time_dim=time_dim, **inputs)
        batch.set(rows.key("advantage"), rows.clean(advantage))
        batch.set(rows.key("value_target"), rows.clean(target))
        if (mask := rows.key("mask")) != self.key("mask") and not holds(batch, mask):
            # Once "next" is dropped, a loss could take an observation called "mask" for padding.
            # This entry takes the padding's place, in a shape that masks nothing.
            batch.set(mask, done.new_ones((*batch.batch_size, 1)))
        return batch if self.value_network is None else batch.set(rows.key("value"), value)

    def _values(self, rows: Rows, reward: Tensor) -> tuple[Tensor, Tensor]:
        batch, critic, key = rows.batch, self.value_network, self.key("value")
        if critic is not None:
            value = evaluate(critic, scratch(batch), key)
            return value, evaluate(critic, next_inputs(critic, rows), key)
        if batch.get(key, None) is None and batch.get(("next", *key), None) is None:
            return torch.zeros_like(reward), torch.zeros_like(reward)
        return read(batch, key), read(batch, ("next", *key))

    def _more_columns(self, rows: Rows) -> dict[str, Tensor]:
        return {}

    def _estimate(self, *, value: Tensor, **inputs: Any) -> tuple[Tensor, Tensor]:
        raise NotImplementedError


def _breaks(batch: TensorDictBase, time_dim: int) -> Tensor | None:
    """The steps whose next row is not their next step, as where a batch of envs was flattened."""
    ids, starts = batch.get(("collector", "traj_ids"), None), batch.get("is_init", None)
    if ids is not None:
        return ids != ids.roll(-1, time_dim)
    return None if starts is None else starts.reshape(batch.batch_size).roll(-1, time_dim)


class GAE(ValueEstimator):
    """Generalised advantage estimation.

    >>> from tensordict import TensorDict
    >>> from rlkit.modules import MLP, ValueOperator
    >>> seen, no = torch.zeros(2, 5, 3), torch.zeros(2, 5, 1, dtype=torch.bool)
    >>> after = dict(observation=seen, reward=torch.ones(2, 5, 1), done=no, terminated=no)
    >>> batch = TensorDict(observation=seen, next=after, batch_size=[2, 5])
    >>> gae = GAE(gamma=0.99, lmbda=0.95, value_network=ValueOperator(MLP(3, 1)))
    >>> gae(batch)["advantage"].shape
    torch.Size([2, 5, 1])
    """

    lmbda: Tensor

    def __init__(
        self, *, gamma: float = 0.99, lmbda: float = 0.95, value_network: nn.Module | None
    ) -> None:
        super().__init__(gamma=gamma, value_network=value_network)
        self._schedulable(lmbda=lmbda, at_most=1)

    def _estimate(self, *, value: Tensor, **inputs: Any) -> tuple[Tensor, Tensor]:
        return returns.gae(value=value, lmbda=self.lmbda, **inputs)


class TD0Estimator(ValueEstimator):
    """One-step targets. The batch needs no time dimension."""

    _needs_time = False

    def _estimate(self, *, value: Tensor, **inputs: Any) -> tuple[Tensor, Tensor]:
        target = returns.td0_return(**inputs)
        return target - value, target


class TD1Estimator(ValueEstimator):
    """The discounted reward-to-go, bootstrapped at truncations and at the end of the batch."""

    def _estimate(self, *, value: Tensor, **inputs: Any) -> tuple[Tensor, Tensor]:
        target = returns.td1_return(**inputs)
        return target - value, target


class TDLambdaEstimator(ValueEstimator):
    """The λ-return."""

    lmbda: Tensor

    def __init__(
        self, *, gamma: float = 0.99, lmbda: float = 0.95, value_network: nn.Module | None
    ) -> None:
        super().__init__(gamma=gamma, value_network=value_network)
        self._schedulable(lmbda=lmbda, at_most=1)

    def _estimate(self, *, value: Tensor, **inputs: Any) -> tuple[Tensor, Tensor]:
        target = returns.td_lambda_return(lmbda=self.lmbda, **inputs)
        return target - value, target


class VTrace(ValueEstimator):
    """V-trace, for a batch that an older policy than `actor_network` collected.

    The advantage already includes the clipped importance ratio, so it suits `A2CLoss`.
    """

    default_keys: ClassVar[dict[str, Key]] = {
        **ValueEstimator.default_keys,
        "action": "action",
        "sample_log_prob": "action_log_prob",
    }
    rho_thresh: Tensor
    c_thresh: Tensor

    def __init__(
        self,
        *,
        gamma: float = 0.99,
        value_network: nn.Module | None,
        actor_network: nn.Module,
        rho_thresh: float = 1.0,
        c_thresh: float = 1.0,
    ) -> None:
        super().__init__(gamma=gamma, value_network=value_network)
        self.actor_network = checked("actor_network", actor_network)
        self._schedulable(rho_thresh=rho_thresh, c_thresh=c_thresh)
        self.set_keys(**action_keys(actor_network))

    def _more_columns(self, rows: Rows) -> dict[str, Tensor]:
        policy = Policy(self.actor_network, scratch(rows.batch), len(rows.shape))
        log_pi, key = policy.log_prob(rows.batch, self.key("action")), rows.key("sample_log_prob")
        return {
            "log_pi": rows.clean(rows.exact(log_pi, self.key("action"))),
            "log_mu": rows.clean(rows.exact(policy.per_row(read(rows.batch, key)), key)),
        }

    def _estimate(self, *, value: Tensor, **inputs: Any) -> tuple[Tensor, Tensor]:
        return returns.vtrace(
            value=value, rho_thresh=self.rho_thresh, c_thresh=self.c_thresh, **inputs
        )
