"""The values of actions in the rows of a batch, from critics and from Q-networks."""

import math
from collections.abc import Mapping, Sequence

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from rlkit._keys import KeyPath, show, to_path
from rlkit._tensordicts import align, flatten, read
from rlkit.modules import (
    EnsembleMLP,
    QValueActor,
)
from rlkit.modules.actions import MaskKey
from rlkit.modules.distributions import pick
from rlkit.modules.operators import scratch, store
from rlkit.objectives.calls import (
    acting_if,
    call,
    output_key,
    quick_inputs,
    recurrent_stages,
    run_stages,
    stages_of,
)
from rlkit.objectives.rows import Rows


class Critics(nn.ModuleList):
    """One critic or a list of them. One that is built on an `EnsembleMLP` counts as many.

    Attributes:
        count: How many critics that makes.
    """

    def __init__(self, critics: nn.Module | Sequence[nn.Module]) -> None:
        listed = list(critics) if isinstance(critics, Sequence | nn.ModuleList) else [critics]
        if not listed:
            raise ValueError("The list of critics is empty. Pass at least one.")
        owners: dict[frozenset[int], int] = {}
        for place, critic in enumerate(listed):
            if not isinstance(critic, nn.Module):
                raise TypeError(f"A critic is a TensorDict module, not a {type(critic).__name__}.")
            weights = frozenset(map(id, critic.parameters())) or frozenset([id(critic)])
            if owners.setdefault(weights, place) != place:
                raise ValueError(
                    f"Critics {owners[weights]} and {place} are one network listed twice. "
                    "Build each anew, as in [make_critic() for _ in range(2)]."
                )
        super().__init__(listed)
        self._members = [_ensemble_size(critic) for critic in listed]  # 0 for a single critic
        self.count = sum(members or 1 for members in self._members)

    def score(
        self,
        rows: Rows,
        action: Tensor | Mapping[KeyPath, Tensor] | None = None,
        *,
        at_next: bool = False,
        frozen: bool = False,
        first: bool = False,
        atoms: int | None = None,
    ) -> Tensor:
        """Q(s, a) as `[*rows, critics]`.

        Args:
            rows: The batch.
            action: Replaces the stored action.
            at_next: Score at the next observation, for a target. It implies `frozen`.
            frozen: Let gradients reach the action but not the critics, as an actor's term needs.
            first: Use the first critic alone.
            atoms: Each critic gives this many numbers, and the result is `[*rows, critics, atoms]`.
        """
        given = _actions(rows, action)
        columns, usual_key = [], rows.declared("state_action_value")
        for critic, members in zip(self, self._members, strict=True):
            inputs = quick_inputs(critic, rows, at_next)
            for key, value in given.items():
                store(inputs, key, value)
            if given and frozen:
                _check_reads(critic, list(given))
            key = output_key(critic, usual_key)
            value = call(critic, inputs, key, frozen=frozen or at_next)
            if atoms is not None:
                column = _as_table(rows, value, key, members, atoms)
            else:
                column = _as_column(rows, value, key, members)
            if first:
                return column.narrow(len(rows.shape), 0, 1) if members else column
            columns.append(column)
        return torch.cat(columns, len(rows.shape)) if len(columns) > 1 else columns[0]

    def score_with_next(
        self, rows: Rows, next_action: Tensor | Mapping[KeyPath, Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Q(s, a) and the constant Q(s′, `next_action`), each as `[*rows, critics]`.

        Each critic gets them as one batch in its own mode, so batch norm treats both alike.
        """
        ended = rows.flag("terminated").reshape(*rows.batch.shape, -1).all(-1)
        values, next_values = [], []
        for critic, members in zip(self, self._members, strict=True):
            now, after = quick_inputs(critic, rows, False), quick_inputs(critic, rows, True)
            for key, action in _actions(rows, next_action).items():
                store(after, key, action)
            memory = recurrent_stages(critic)  # It runs along time, so the halves stay apart.
            both = _paired(run_stages(memory, now), run_stages(memory, after), ended)
            key = output_key(critic, rows.declared("state_action_value"))
            if memory:
                pair = read(run_stages(stages_of(critic)[len(memory) :], both), key)
            else:
                pair = call(critic, both, key)
            values.append(_as_column(rows, pair[0], key, members))
            next_values.append(_as_column(rows, pair[1].detach(), key, members))
        return torch.cat(values, -1), torch.cat(next_values, -1)

    def score_all(self, rows: Rows, n: int, *, at_next: bool = False) -> Tensor:
        """The values of all `n` discrete actions, as `[*rows, critics, n]`."""
        tables = []
        for critic, members in zip(self, self._members, strict=True):
            scores, _, key = _scores(critic, rows, at_next)
            tables.append(_as_table(rows, scores, key, members, n))
        return torch.cat(tables, -2)


class ActionValues:
    """Q(s, ·) for each row, from a `QValueActor` or any module that writes "action_value".

    Args:
        network: That module, or a chain that holds it.
        rows: The batch.
        at_next: Take Q(s′, ·), for a target.
        has_atoms: Whether each action has several numbers, as in C51 and QR-DQN.

    Attributes:
        scores: The network's output: `[*rows, actions]`, or `[*rows, actions, atoms]`.
    """

    def __init__(
        self, network: nn.Module, rows: Rows, *, at_next: bool = False, has_atoms: bool = False
    ) -> None:
        self.scores, self._inputs, key = _scores(network, rows, at_next)
        self._rows, self._has_atoms, rank = rows, has_atoms, len(rows.shape)
        tail = ("actions", "atoms") if has_atoms else ("actions",)
        if self.scores.shape[:rank] != rows.shape or self.scores.ndim != rank + len(tail):
            raise ValueError(
                f"{show(key)} has shape {tuple(self.scores.shape)}, but "
                f"{type(rows.owner).__name__} needs {tuple(rows.shape)} followed by "
                f"{' and '.join(tail)}."
            )
        self._shape = self.scores.shape[: rank + 1]

    def of(self, index: Tensor) -> Tensor:
        """The scores of one action `[*rows]` in each row: `[*rows]`, or `[*rows, atoms]`."""
        if not self._has_atoms:
            return pick(self.scores, index)
        each = index.unsqueeze(-1).expand(*index.shape, self.scores.shape[-1])
        return pick(self.scores.transpose(-1, -2), each)

    def taken(self) -> Tensor:
        """The scores of the stored action."""
        return self.of(self._rows.action_index(self._shape[-1]))

    def legal(self, values: Tensor | None = None, fill: float = -math.inf) -> Tensor:
        """`values[*rows, actions]`, by default the scores, with `fill` for illegal actions."""
        values, key = self.scores if values is None else values, self._rows.declared("action_mask")
        # The mask is read after the call, since an earlier stage of the network may have made it.
        where = MaskKey(self._rows.declared("action"), None if key == ("action_mask",) else key)
        mask = where.read(self._inputs, self._shape)
        return values if mask is None else values.where(mask, fill)


def _scores(
    network: nn.Module, rows: Rows, at_next: bool
) -> tuple[Tensor, TensorDictBase, KeyPath]:
    """The raw scores of a `QValueActor` or of another module, its inputs, and the scores' key."""
    inputs = quick_inputs(network, rows, at_next, writes=not isinstance(network, QValueActor))
    stages, key = stages_of(network), rows.declared("action_value")
    for place, stage in enumerate(stages):
        if isinstance(stage, QValueActor):
            with acting_if(network, at_next):
                inputs = run_stages(stages[:place], inputs)
                return stage.scores(inputs), inputs, key
    key = output_key(network, key)
    return call(network, inputs, key, frozen=at_next), inputs, key


def _actions(rows: Rows, action: Tensor | Mapping[KeyPath, Tensor] | None) -> dict[KeyPath, Tensor]:
    if isinstance(action, Tensor):
        return {rows.declared("action"): action}
    return {to_path(key): value for key, value in action.items()} if action else {}


def _paired(now: TensorDictBase, after: TensorDictBase, ended: Tensor) -> TensorDict:
    """Both along a new first dimension. A step that has `ended` stands in for what follows it.

    So a terminal observation, which no target reads, has no say in batch statistics either.
    """
    both, present = scratch(now, repeats=2, named=False), flatten(now)
    for key, later in flatten(after).items():
        if key in present and isinstance(value := present[key], Tensor):
            store(both, key, torch.stack([value, value.where(align(ended, value), later)]))
    return both


def _as_column(rows: Rows, values: Tensor, key: KeyPath, members: int) -> Tensor:
    """One critic's output as `[*rows, members]`."""
    values = values.squeeze(-1) if members and values.shape[-1] == 1 else values
    return rows.spread(values, key, members or 1)


def _as_table(rows: Rows, values: Tensor, key: KeyPath, members: int, width: int) -> Tensor:
    """One critic's output as `[*rows, members, width]`."""
    if members:
        return rows.check_shape(values, key, members, width)
    return rows.check_shape(values, key, width).unsqueeze(-2)


def _check_reads(critic: nn.Module, actions: list[KeyPath]) -> None:
    """Refuse a critic that would give the actor no gradient."""
    inputs = [to_path(key) for key in getattr(critic, "in_keys", ())]
    if inputs and not any(action[: len(key)] == key for action in actions for key in inputs):
        raise ValueError(
            f"A critic reads {show(*inputs)} but not {show(*actions)}, so the actor could not "
            "learn from it. Add the action to its in_keys."
        )


def _ensemble_size(critic: nn.Module) -> int:
    """The size of the ensemble inside `critic`, or 0."""
    return next((m.num_members for m in critic.modules() if isinstance(m, EnsembleMLP)), 0)
