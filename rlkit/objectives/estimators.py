"""Modules that add an advantage and a value target to a batch of trajectories."""

from typing import Any, ClassVar

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from rlkit import returns
from rlkit._keys import Key, Keyed, to_paths
from rlkit._modes import acting
from rlkit._tensordicts import align, holds, read
from rlkit.modules import Schedulable
from rlkit.modules.operators import store
from rlkit.modules.sequences import run_starts
from rlkit.objectives.calls import output_key, values_now_and_next
from rlkit.objectives.critics import ActionValues
from rlkit.objectives.dqn import Q_KEYS, q_keys
from rlkit.objectives.policy import Policy
from rlkit.objectives.rows import ROW_KEYS, STEP_KEYS, Rows, time_dim_of
from rlkit.objectives.wiring import actor_keys, check_callable, check_memories


class ValueEstimator(Keyed, Schedulable):
    """Writes "advantage", "value_target" and "state_value" into a batch, and returns it.

    Time is the dimension of the root batch named "time", or else its last. No estimate runs from
    one env, episode or collector into another, and a batch whose steps are out of order is refused.
    Nothing carries a gradient. Inactive and padded rows get an advantage of 0.

    A subclass writes `estimate`. `rlkit.testing.check_estimator` checks it.

    Args:
        gamma: The discount. A stored ("next", "discount") replaces it.
        value_network: The critic, whose dropout and batch norm behave as when a network acts. With
            None, values are read from the batch and from its "next"; if neither has any, they are
            zero.

    Attributes:
        needs_time: Whether an estimate looks at later steps. If not, any batch will do.
    """

    default_keys: ClassVar[dict[str, Key]] = {
        "advantage": "advantage",
        "value_target": "value_target",
        "value": "state_value",
        **STEP_KEYS,
        **ROW_KEYS,
    }
    needs_time: ClassVar[bool] = True
    gamma: Tensor

    def __init__(self, *, gamma: float = 0.99, value_network: nn.Module | None) -> None:
        super().__init__()
        self.register_settings(gamma=gamma, at_most=1)
        if value_network is not None:
            check_callable("value_network", value_network)
            check_memories(None, [value_network])
        self.value_network = value_network
        self.set_keys(value=output_key(value_network, "state_value"))

    def estimate(self, *, value: Tensor, **steps: Any) -> tuple[Tensor, Tensor]:
        """The advantage and the value target, from the arguments of `rlkit.returns.gae`.

        `reward`, `value`, `next_value`, `done` and `terminated` are `[*rows, 1]`. `gamma` is that
        too or a scalar, and `time_dim` counts from the front. `terminated` stops the bootstrap.
        `done` stops the trace, and is also true wherever the next row is not the next step.
        """
        raise NotImplementedError

    def extra_inputs(self, rows: Rows) -> dict[str, Tensor]:
        """Further tensors `[*rows]`, which `estimate` gets as `[*rows, 1]` under these names."""
        return {}

    @torch.no_grad()
    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        names = [name for name in self.default_keys if name != "mask"]
        rows = Rows(self, batch, names)
        if self.needs_time and not batch.ndim:
            raise ValueError(
                f"{type(self).__name__} needs a batch whose last dimension is time, "
                "but its batch size is empty. Set batch_size=[envs, time]."
            )
        time_dim = time_dim_of(batch)
        key, reward = self.key("value"), read(batch, ("next", *self.key("reward")))
        value, next_value = self._values(rows, reward)
        if max(value.ndim, reward.ndim) > len(rows.shape) + 1:
            rows = Rows(self, batch, names, like=(value, reward))
        columns = {
            "reward": rows.read("reward", at_next=True),
            "value": rows.zero_ignored(rows.squeeze(value, key)),
            "next_value": rows.zero_ignored(rows.squeeze(next_value, ("next", *key))),
            "done": self._trace_ends(rows, time_dim) if self.needs_time else rows.flag("done"),
            "terminated": rows.flag("terminated"),
            **self.extra_inputs(rows),
        }
        steps = {name: column.unsqueeze(-1) for name, column in columns.items()}
        gamma = align(rows.discount(self.gamma), steps["reward"])
        results = self.estimate(gamma=gamma, time_dim=time_dim, **steps)
        for name, result in zip(("advantage", "value_target"), results, strict=True):
            store(batch, rows.key(name), rows.zero_ignored(rows.check_shape(result, name, 1)))
        if (mask := rows.key("mask")) != self.key("mask") and not holds(batch, mask):
            # Once "next" is dropped, a loss could take an observation called "mask" for padding.
            # This entry takes the padding's place, in a shape that masks nothing.
            batch.set(mask, steps["done"].new_ones((*batch.batch_size, 1)))
        return batch if self.value_network is None else store(batch, rows.key("value"), value)

    def _values(self, rows: Rows, reward: Tensor) -> tuple[Tensor, Tensor]:
        batch, critic, key = rows.batch, self.value_network, self.key("value")
        if critic is not None:
            return values_now_and_next(critic, rows, key)
        if not (holds(batch, key) or holds(batch, ("next", *key))):
            return torch.zeros_like(reward), torch.zeros_like(reward)
        return read(batch, key), read(batch, ("next", *key))

    def _trace_ends(self, rows: Rows, time_dim: int) -> Tensor:
        """The rows whose episode ends, or whose next row is not their next step."""
        done, rank = rows.flag("done"), rows.batch.ndim
        if rows.valid is not None:
            done = done | ~rows.valid.roll(-1, time_dim)
        inputs = to_paths(list(getattr(self.value_network, "in_keys", ())))
        ended = done.flatten(rank).all(-1) if done.ndim > rank else done
        computed, name = [self.key("value")], type(self).__name__
        starts = run_starts(rows.batch, time_dim, inputs, computed, needed_by=name, ended=ended)
        return done if starts is None else done | align(starts.roll(-1, time_dim), done)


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
        self.register_settings(lmbda=lmbda, at_most=1)

    def estimate(self, *, value: Tensor, **steps: Any) -> tuple[Tensor, Tensor]:
        return returns.gae(value=value, lmbda=self.lmbda, **steps)


class TD0Estimator(ValueEstimator):
    """One-step targets. The batch needs no time dimension."""

    needs_time = False

    def estimate(self, *, value: Tensor, **steps: Any) -> tuple[Tensor, Tensor]:
        target = returns.td0_return(**steps)
        return target - value, target


class TD1Estimator(ValueEstimator):
    """The discounted reward-to-go, bootstrapped at truncations and at the end of the batch."""

    def estimate(self, *, value: Tensor, **steps: Any) -> tuple[Tensor, Tensor]:
        target = returns.td1_return(**steps)
        return target - value, target


class TDLambdaEstimator(ValueEstimator):
    """The λ-return."""

    lmbda: Tensor

    def __init__(
        self, *, gamma: float = 0.99, lmbda: float = 0.95, value_network: nn.Module | None
    ) -> None:
        super().__init__(gamma=gamma, value_network=value_network)
        self.register_settings(lmbda=lmbda, at_most=1)

    def estimate(self, *, value: Tensor, **steps: Any) -> tuple[Tensor, Tensor]:
        target = returns.td_lambda_return(lmbda=self.lmbda, **steps)
        return target - value, target


class QLambdaEstimator(TDLambdaEstimator):
    """Peng's Q(λ): the λ-return, with a state's value being that of its best legal action.

    `value_network` is a Q-network, as in `DQNLoss`. Exploratory actions do not cut the trace, so
    with λ above 0 the targets count what exploration costs.
    """

    default_keys: ClassVar[dict[str, Key]] = {**ValueEstimator.default_keys, **Q_KEYS}
    value_network: nn.Module

    def __init__(
        self, *, gamma: float = 0.99, lmbda: float = 0.65, value_network: nn.Module
    ) -> None:
        super().__init__(gamma=gamma, lmbda=lmbda, value_network=value_network)
        self.set_keys(**q_keys(value_network, type(self).__name__))
        self.set_keys(value=(*self.key("action")[:-1], "state_value"))

    def _values(self, rows: Rows, reward: Tensor) -> tuple[Tensor, Tensor]:
        def best(at_next: bool) -> Tensor:
            values = ActionValues(self.value_network, rows, at_next=at_next)
            return values.of(values.legal().argmax(-1)).unsqueeze(-1)

        with acting(self.value_network):
            return best(False), best(True)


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
        check_callable("actor_network", actor_network)
        check_memories(actor_network, [] if value_network is None else [value_network])
        self.actor_network = actor_network
        self.register_settings(rho_thresh=rho_thresh, c_thresh=c_thresh)
        self.set_keys(**actor_keys(actor_network, True, "VTrace"))

    def extra_inputs(self, rows: Rows) -> dict[str, Tensor]:
        policy = Policy(self.actor_network, rows, as_acting=True)
        return {
            "log_pi": rows.zero_ignored(policy.log_prob()),
            "log_mu": rows.zero_ignored(policy.old_log_prob()),
        }

    def estimate(self, *, value: Tensor, **steps: Any) -> tuple[Tensor, Tensor]:
        return returns.vtrace(
            value=value, rho_thresh=self.rho_thresh, c_thresh=self.c_thresh, **steps
        )
