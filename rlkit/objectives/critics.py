"""Ensembles of critics: checking them, and scoring actions with them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from rlkit._keys import Path, show, to_path
from rlkit.modules import EnsembleMLP, QValueActor
from rlkit.modules.samples import repeated
from rlkit.objectives.base import checked
from rlkit.objectives.calls import (
    evaluate,
    flat_stages,
    next_inputs,
    scratch,
    value_key,
)
from rlkit.objectives.rows import Rows

CriticList = nn.Module | Sequence[nn.Module]


class Critics(nn.ModuleList):
    """A list of critics, in which one that is built on an `EnsembleMLP` counts as many."""

    def __init__(self, critics: CriticList) -> None:
        listed = list(critics) if isinstance(critics, Sequence | nn.ModuleList) else [critics]
        super().__init__(checked("critic", critic) for critic in listed)
        if not listed:
            raise ValueError("The list of critics is empty. Pass at least one.")
        owners: dict[frozenset[int], int] = {}
        for place, critic in enumerate(listed):
            weights = frozenset(map(id, critic.parameters())) or frozenset([id(critic)])
            if owners.setdefault(weights, place) != place:
                raise ValueError(
                    f"Critics {owners[weights]} and {place} are one network listed twice. "
                    "Build each anew, as in [make_critic() for _ in range(2)]."
                )
        self._stacked = [_members(critic) for critic in listed]
        self.count = sum(members or 1 for members in self._stacked)

    def score(
        self,
        rows: Rows,
        action: Tensor | Mapping[Path, Tensor] | None = None,
        *,
        at_next: bool = False,
        frozen: bool = False,
        first: bool = False,
    ) -> Tensor:
        """Q(s, a) as `[*rows, critics]`.

        Args:
            action: Replaces the stored action.
            at_next: Score at the next observation.
            frozen: Let gradients reach the action but not the critics' weights.
            first: Use the first critic alone.
        """
        if isinstance(action, Tensor):
            action = {rows.owner.key("action"): action}
        columns = []
        for critic, members in zip(self, self._stacked, strict=True):
            inputs = next_inputs(critic, rows) if at_next else scratch(rows.batch)
            for key, value in (action or {}).items():
                inputs.set(key, value)
            if action and frozen:
                _check_reads(critic, list(action))
            key = value_key(critic, rows.owner.key("state_action_value"))
            value = evaluate(critic, inputs, key, frozen)
            if members and value.shape[-1] == 1:
                value = value.squeeze(-1)
            columns.append(rows.spread(value, key, members or 1))
            if first:
                return columns[0][..., :1] if members else columns[0]
        return torch.cat(columns, -1) if len(columns) > 1 else columns[0]

    def score_each(self, rows: Rows, actions: Tensor, *, at_next: bool = False) -> Tensor:
        """Q(s, a) for several `actions[n, *rows, ...]` in each state, as `[n, *rows, critics]`."""
        many = Rows(rows.owner, repeated(rows.batch, len(actions)), ["action"])
        return self.score(many, actions, at_next=at_next)

    def tabulate(self, rows: Rows, n: int, *, at_next: bool = False) -> Tensor:
        """The values of all `n` discrete actions, as `[*rows, critics, n]`."""
        tables = []
        for critic, members in zip(self, self._stacked, strict=True):
            inputs = next_inputs(critic, rows) if at_next else scratch(rows.batch)
            key = value_key(critic, rows.owner.key("action_value"))
            table = action_scores(critic, inputs, key)
            if members:
                tables.append(rows.exact(table, key, members, n))
            else:
                tables.append(rows.exact(table, key, n).unsqueeze(-2))
        return torch.cat(tables, -2)


def _check_reads(critic: nn.Module, actions: list[Path]) -> None:
    """Refuse a critic that would give the actor no gradient."""
    read = [to_path(key) for key in getattr(critic, "in_keys", ())]
    if read and not any(action[: len(key)] == key for action in actions for key in read):
        raise ValueError(
            f"A critic reads {show(*read)} but not {show(*actions)}, so the actor could not "
            "learn from it. Add the action to its in_keys."
        )


def _members(critic: nn.Module) -> int:
    """The size of the ensemble inside `critic`, or 0."""
    return next((m.num_members for m in critic.modules() if isinstance(m, EnsembleMLP)), 0)


def q_value_head(stages: Iterable[Any]) -> QValueActor | None:
    """The `QValueActor` among the stages of a chain."""
    heads = [stage for stage in stages if isinstance(stage, QValueActor)]
    if len(heads) > 1:
        raise ValueError("The chain has several QValueActors. Build a loss for each.")
    return heads[-1] if heads else None


def action_scores(network: nn.Module, inputs: TensorDictBase, key: Path) -> Tensor:
    """The raw scores of a `QValueActor`, or what any other module writes at `key`."""
    stages = list(flat_stages(network))
    head = q_value_head(stages)
    if head is None:
        return evaluate(network, inputs, key)
    for stage in stages:
        if stage is head:
            break
        inputs = stage(inputs)
    return head.scores(inputs)
