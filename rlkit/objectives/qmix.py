"""Q-learning for a team, whose value is put together from those of its agents."""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from rlkit._keys import Key, Keyed, KeyPath, show, to_paths
from rlkit._tensordicts import holds, read
from rlkit.objectives.base import OffPolicyLoss
from rlkit.objectives.critics import ActionValues
from rlkit.objectives.dqn import Q_KEYS, q_keys
from rlkit.objectives.rows import ROW_KEYS, Rows
from rlkit.objectives.wiring import check_trainable


def team_reward(batch: TensorDictBase, reward_keys: Iterable[Key]) -> TensorDictBase:
    """Sets ("next", "reward") to each group's mean reward, summed over groups. Returns `batch`.

    That is what `evaluate` adds up to a return. An agent that has left earns zero, and still counts
    in the mean. `reward_keys` are as in `env.reward_keys`, and costs among them are left out.

    >>> agents = TensorDict(reward=torch.tensor([[[1.0], [3.0]]]), batch_size=[1, 2])
    >>> batch = TensorDict(next={"agents": agents}, batch_size=[1])
    >>> team_reward(batch, [("agents", "reward")])["next", "reward"]
    tensor([[2.]])
    """
    means = []
    for key in (key for key in to_paths(list(reward_keys)) if key[-1] != "cost"):
        reward = read(batch, ("next", *key))
        if len(key) > 1 and holds(batch, active := (*key[:-1], "active")):
            reward = reward.where(read(batch, active), 0.0)
        means.append(reward.reshape(*batch.batch_size, -1).mean(-1, keepdim=True))
    return batch.set(("next", "reward"), torch.stack(means).sum(0))


class _Group(Keyed):
    """The keys of one network's agents."""

    default_keys: ClassVar[dict[str, Key]] = {**Q_KEYS, **ROW_KEYS}

    @property
    def terminated(self) -> KeyPath:
        return ("next", *self.key("action")[:-1], "terminated")


class QMixLoss(OffPolicyLoss):
    """QMIX (Rashid et al., 2018), or VDN (Sunehag et al., 2018). Gives "loss" and "td_error".

    A row is one step of the whole team, with the root's reward and flags: see `team_reward`. An
    agent that has left, or whose own flag says that it has just terminated, has a value of zero.

    Args:
        value_networks: For each group of the team, a `QValueActor` or a chain that holds one.
        mixer: A `QMixer`, or any module from the state and all agents' values to `[*batch, 1]`. It
            gets a target too. With None, the team's value is the sum, as in VDN.
        state_keys: The entries that the mixer takes as the state.
        gamma: The discount.
        double_dqn: Let the online networks choose the next actions, which the targets score.
        loss_function: "l2", "l1" or "smooth_l1" (Huber).
    """

    value_networks: nn.ModuleList
    target_value_networks: nn.ModuleList
    mixer: nn.Module
    target_mixer: nn.Module
    state_keys: list[KeyPath]

    def __init__(
        self,
        value_networks: nn.Module | Sequence[nn.Module],
        mixer: nn.Module | None = None,
        *,
        state_keys: Key | Sequence[Key] = "state",
        gamma: float = 0.99,
        double_dqn: bool = True,
        loss_function: str = "l2",
    ) -> None:
        super().__init__(gamma=gamma, loss_function=loss_function)
        many = isinstance(value_networks, Sequence | nn.ModuleList)
        networks: Any = value_networks if many else [value_networks]
        for network in networks:
            check_trainable("value_network", network)
        self._groups = [_Group().set_keys(**q_keys(each, "QMixLoss")) for each in networks]
        actions = [group.key("action") for group in self._groups]
        if not actions or len(set(actions)) < len(actions):
            raise ValueError(
                f"QMixLoss needs one network for each group, but they act at {show(*actions)}. "
                "Give each QValueActor the action_key of its own group."
            )
        self.double_dqn = double_dqn
        self.register_constants(state_keys=[] if mixer is None else to_paths(state_keys))
        self.add_networks(value_networks=nn.ModuleList(networks))
        self.mixer = _Sum() if mixer is None else mixer
        self.add_targets("value_networks", "mixer")

    def forward(self, batch: TensorDictBase) -> TensorDict:
        rows = Rows(self, batch, names=())
        taken, best, remain = zip(
            *(self._group_values(batch, place) for place in range(len(self._groups))), strict=True
        )
        value = self._mix(self.mixer, rows, (), taken)
        with torch.no_grad():
            next_value = self._mix(self.target_mixer, rows, ("next",), best)
            # A mixer never learns what a team of nobody is worth.
            next_value = next_value.where(torch.cat(remain, -1).any(-1), 0.0)
        loss, td_error = self.td_loss(rows, value, self.td_target(rows, next_value))
        return self.outputs(rows, td_error, loss=loss)

    def _group_values(self, batch: TensorDictBase, place: int) -> list[Tensor]:
        """Q of the actions taken, Q̄ of the best next ones, and who goes on: `[*batch, agents]`."""
        group, online = self._groups[place], self.value_networks[place]
        rows = Rows(group, batch)
        taken = rows.zero_ignored(ActionValues(online, rows).taken())
        with torch.no_grad():
            target = ActionValues(self.target_value_networks[place], rows, at_next=True)
            judge = ActionValues(online, rows, at_next=True) if self.double_dqn else target
            best = target.of(target.legal(judge.scores).argmax(-1))
        remain = rows.zero_ignored(torch.ones_like(best, dtype=torch.bool))
        if holds(batch, group.terminated):
            remain = remain & ~rows.squeeze(read(batch, group.terminated), group.terminated)
        return [x.reshape(*batch.batch_size, -1) for x in (taken, best.where(remain, 0.0), remain)]

    def _mix(self, mixer: nn.Module, rows: Rows, at: KeyPath, values: Sequence[Tensor]) -> Tensor:
        advice = "name the state with state_keys, or use VDN, which needs none"
        state = [rows.get((*at, *key), advice) for key in self.state_keys]
        return rows.squeeze(mixer(*state, torch.cat(tuple(values), -1)), "the mixer's output")


class _Sum(nn.Module):
    def forward(self, values: Tensor) -> Tensor:
        return values.sum(-1, keepdim=True)
