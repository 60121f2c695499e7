"""Q-learning from fresh rollouts, with no replay buffer and no target network."""

from typing import Any, ClassVar

from tensordict import TensorDict, TensorDictBase
from torch import nn

from rlkit.objectives.base import LossModule
from rlkit.objectives.critics import ActionValues
from rlkit.objectives.dqn import Q_KEYS, q_keys
from rlkit.objectives.rows import ROW_KEYS, STEP_KEYS, Rows


class PQNLoss(LossModule):
    """PQN (Gallici et al., 2025). Gives "loss", `½ (Q(s, a) - G)²`, and the mean Q as "q_value".

    G is the "value_target" that `QLambdaEstimator` wrote. `value_network` is as in `DQNLoss`, and
    needs layer norm to be stable without a target.

    >>> from rlkit.envs import CartPoleEnv
    >>> from rlkit.modules import MLP, QValueActor
    >>> from rlkit.objectives import QLambdaEstimator
    >>> env = CartPoleEnv()
    >>> actor = QValueActor(MLP(4, 2, layer_norm=True), env.action_spec)
    >>> batch = QLambdaEstimator(value_network=actor)(env.rollout(5))
    >>> sorted(PQNLoss(actor)(batch).keys())
    ['loss', 'q_value']
    """

    default_keys: ClassVar[dict[str, Any]] = {
        "value_target": "value_target",
        **Q_KEYS,
        **STEP_KEYS,  # Not read, but accepted so that one set of keys serves the estimator too.
        **ROW_KEYS,
    }
    value_network: nn.Module

    def __init__(self, value_network: nn.Module) -> None:
        super().__init__()
        self.add_actor(value_network, "value_network")
        self.set_keys(**q_keys(value_network, "PQNLoss"))

    def forward(self, batch: TensorDictBase) -> TensorDict:
        rows = Rows(self, batch)
        target = rows.read("value_target", advice="pass the batch through QLambdaEstimator first")
        value = ActionValues(self.value_network, rows).taken()
        loss = 0.5 * rows.mean((value - target).square())
        return self.outputs(rows, loss=loss, q_value=rows.mean(value))
