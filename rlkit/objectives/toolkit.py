"""Calling a user's actors and critics on the rows of a batch, without touching the batch.

A call with `at_next=True` is on the next observations, for a target. Dropout and batch norm then
behave as they do when the network acts, and a recurrent network gets its own next state.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictSequential
from torch import Tensor, nn

from rlkit._keys import Key, KeyPath, aside, show, to_path, to_paths
from rlkit._modes import acting, training_layers
from rlkit._tensordicts import align, flatten, holds, read
from rlkit._tracing import is_tracing
from rlkit.modules import (
    Actor,
    Distribution,
    EnsembleMLP,
    Normal,
    QValueActor,
    StochasticActor,
    TanhNormal,
    ValueOperator,
)
from rlkit.modules.actions import MaskKey
from rlkit.modules.distributions import pick
from rlkit.modules.exploration import Exploration
from rlkit.modules.operators import Operator, has_batch_norm, scratch, single_precision, store
from rlkit.objectives.rows import Rows

# A ratio beyond e^20 means nothing, and an infinite one would turn a zero gradient to NaN.
_LARGEST_LOG_RATIO = 20.0


def act(
    actor: nn.Module, rows: Rows, *, at_next: bool = False, inputs: TensorDictBase | None = None
) -> Tensor:
    """The action of a deterministic `actor`, without its exploration.

    `inputs` are `network_inputs` to call it on, if other networks are to read what it writes.
    """
    if inputs is None:
        inputs = _inputs(actor, rows, at_next)
    stages = stages_of(actor)
    with _mode(actor, at_next):
        inputs = _run(stages, inputs)
    return read(inputs, output_key(stages[-1], "action"))


def state_value(
    critic: nn.Module, rows: Rows, name: str = "value", *, at_next: bool = False
) -> Tensor:
    """V(s) as `[*rows]`: what `critic` writes at the loss's key `name`, or else last."""
    declared = name in rows.owner.default_keys
    key = rows.owner.key(name) if declared else output_key(critic, "state_value")
    return rows.squeeze(call(critic, _inputs(critic, rows, at_next), key, frozen=at_next), key)


def values_now_and_next(critic: nn.Module, rows: Rows, key: KeyPath) -> tuple[Tensor, Tensor]:
    """What `critic` writes at `key` as when it acts, for each row's state and for its next."""
    now, after = _inputs(critic, rows, False), _inputs(critic, rows, True)
    with _mode(critic, True):
        return call(critic, now, key), call(critic, after, key)


def network_inputs(network: nn.Module, rows: Rows, *, at_next: bool = False) -> TensorDict:
    """A TensorDict to call `network` on, which shares the batch's tensors and may be written to."""
    batch, inputs = rows.batch, None
    if memory := _recurrent_stages(network):
        inputs = _recurrent_inputs(memory, rows)
        if at_next and not _has_n_step_state(memory, rows):
            with _mode(network, True):
                batch = _run(memory, inputs)
    if at_next:
        after: Any = read(batch, ("next",))
        return scratch(after, named=False)
    return scratch(batch) if inputs is None else inputs


def call(network: nn.Module, inputs: TensorDictBase, key: Key, *, frozen: bool = False) -> Tensor:
    """What `network` writes at `key` when it is called on `inputs`, in at least single precision.

    If `frozen`, the call leaves the network as it is: gradients reach the inputs but not the
    weights, and dropout and batch norm behave as they do when it acts.
    """
    written = getattr(network, "out_keys", ())
    name = key[0] if type(key) is tuple and len(key) == 1 else key  # As `out_keys` spell it.
    if written and name not in written and to_path(key) not in to_paths(written):
        raise KeyError(
            f"{show(key)} is not among the outputs of {type(network).__name__}, which writes "
            f"{show(*written)}. Make its out_keys and set_keys agree."
        )
    shape = inputs.batch_size
    # An Operator flattens the batch for its batch norm itself.
    flat = len(shape) > 1 and not isinstance(network, Operator) and has_batch_norm(network)
    if flat := flat and not _recurrent_stages(network):
        inputs = inputs.reshape(-1)
    with _mode(network, frozen):
        detach = frozen and torch.is_grad_enabled()
        value = read(_call_detached(network, inputs) if detach else network(inputs), key)
    return single_precision(value.unflatten(0, shape) if flat else value)


def stages_of(module: Any) -> list[Any]:
    """The modules of a chain, but for exploration. One that gives a distribution stays whole."""
    if isinstance(module, Operator):  # The usual case, on every eager call.
        return [module]
    module = vars(module).get("_modules", {}).get("_orig_mod", module)  # Under `torch.compile`.
    if isinstance(module, TensorDictSequential) and not hasattr(type(module), "get_dist"):
        inner = module.module
        listed = inner.values() if isinstance(inner, nn.ModuleDict) else inner
        return [stage for each in listed for stage in stages_of(each)]
    return [] if isinstance(module, Exploration) else [module]


def head_of(actor: nn.Module) -> Any:
    """The module of a chain that chooses the action, as a `StochasticActor` or `QValueActor` does.

    That is the last one that gives a distribution or scores actions, or else the last of all.
    Exploration modules do not count.
    """
    stages = stages_of(actor)
    heads = [each for each in stages if isinstance(each, QValueActor) or hasattr(each, "get_dist")]
    return (heads or stages)[-1]


def out_keys(module: Any) -> list[KeyPath]:
    """The keys that a module says it writes."""
    return [to_path(key) for key in getattr(module, "out_keys", ())]


def output_key(module: nn.Module | None, default: Key) -> KeyPath:
    """Where a module writes its result: at `default`, or else at its last output."""
    written: Any = getattr(module, "out_keys", ())
    if len(written) == 1 and type(written[0]) is str:  # The usual case, on every eager call.
        return (written[0],)
    keys = [key for key in out_keys(module) if key[0] != "next"]
    return to_path(default) if not keys or to_path(default) in keys else keys[-1]


class Policy:
    """π(· | s) for each row, from a `StochasticActor` or any module with `get_dist`.

    Log-probabilities and entropies are `[*rows]`, whoever wrote the distribution.

    Args:
        actor: The actor, or a chain that holds it.
        rows: The batch.
        at_next: Take π(· | s′), for a target. It implies `as_acting`.
        as_acting: Dropout and batch norm behave as they did when the action was drawn, which a
            ratio to the stored log-probability needs.

    Attributes:
        dist: The distribution itself.
    """

    def __init__(
        self, actor: nn.Module, rows: Rows, *, at_next: bool = False, as_acting: bool = False
    ) -> None:
        stages = stages_of(actor)
        while stages and not hasattr(stages[-1], "get_dist"):
            stages.pop()
        if not stages:
            raise TypeError(f"A Policy needs a stochastic actor, not a {type(actor).__name__}.")
        self._head, self._rows, self._key = stages[-1], rows, rows.declared("action")
        inputs = _inputs(actor, rows, at_next, writes=False)
        with _mode(actor, at_next or as_acting):
            self.dist = self._head.get_dist(_run(stages[:-1], inputs))

    def draw(self) -> tuple[Any, Tensor]:
        """An action, reparameterised where possible, and its log-probability."""
        dist = self.dist
        if isinstance(dist, Distribution):
            action, log_prob = dist.draw()
        else:
            action = dist.rsample() if dist.has_rsample else dist.sample()
            log_prob = dist.log_prob(action)
        return action, self._checked(log_prob)

    def draw_many(self, n: int) -> tuple[Tensor, Tensor]:
        """`n` continuous actions per row and their log-probabilities, along a new first axis."""
        dist = self.dist
        if type(dist) in (Normal, TanhNormal):
            action, log_prob = dist.repeat(n).draw()
        elif isinstance(dist, Distribution):
            action, log_prob = map(torch.stack, zip(*[dist.draw() for _ in range(n)], strict=True))
        else:
            action = dist.rsample((n,))
            log_prob = dist.log_prob(action)
        return action, self._summed(log_prob, leading=1)

    def log_prob(self) -> Tensor:
        """The log-probability of the stored action."""
        if isinstance(self._head, StochasticActor):
            return self._checked(self._head.score(self.dist, self._rows.batch, self._key))
        action, dist = self._rows.get(self._key), self.dist
        if isinstance(dist, torch.distributions.Distribution):
            shape = dist.batch_shape + dist.event_shape
            if action.shape != shape:
                raise ValueError(
                    f"{show(self._key)} has shape {tuple(action.shape)}, but the actor's actions "
                    f"have shape {tuple(shape)}."
                )
        return self._checked(dist.log_prob(action))

    def old_log_prob(self) -> Tensor:
        """The log-probability that was stored with the action."""
        key = self._rows.locate(self._rows.declared("sample_log_prob", "action_log_prob"))
        return self._rows.check_shape(self._summed(read(self._rows.batch, key).detach()), key)

    def log_ratio(self) -> Tensor:
        """log π(a | s) - log π_old(a | s) of the stored action. It is zero in ignored rows."""
        log_ratio = self._rows.zero_ignored(self.log_prob() - self.old_log_prob())
        return log_ratio.clamp_max(_LARGEST_LOG_RATIO)

    def entropy(self) -> Tensor:
        """The entropy, or an estimate from one sample where it has no closed form."""
        if type(self.dist).entropy is torch.distributions.Distribution.entropy:
            return -self.draw()[1]
        try:
            return self._checked(self.dist.entropy())
        except NotImplementedError:
            return -self.draw()[1]

    def kl_from_old(self) -> Tensor | None:
        """KL(π_old ‖ π) in closed form, or None if the batch lacks the old parameters."""
        head, batch = self._head, self._rows.batch
        if isinstance(head, StochasticActor):
            return head.stored_kl(self.dist, batch) if head.return_params else None
        last: Any = head[-1] if isinstance(head, TensorDictSequential) else head
        if any(batch.get(key, None) is None for key in last.in_keys):
            return None
        old = last.get_dist(scratch(batch).select(*last.in_keys).detach())
        try:
            if isinstance(old, Distribution):
                return self._summed(old.kl(self.dist))
            return self._summed(torch.distributions.kl_divergence(old, self.dist))
        except NotImplementedError:
            return None

    def _checked(self, x: Tensor) -> Tensor:
        return self._rows.check_shape(self._summed(x), self._key)

    def _summed(self, x: Tensor, leading: int = 0) -> Tensor:
        """Sum over the action dimensions that a bare `torch.distributions.Normal` leaves."""
        rank = leading + len(self._rows.shape)
        if x.ndim <= rank or isinstance(self._head, StochasticActor):
            return x
        return x.flatten(rank).sum(-1)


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
        self._members = [_ensemble_size(critic) for critic in listed]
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
            inputs = _inputs(critic, rows, at_next)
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
            now, after = _inputs(critic, rows, False), _inputs(critic, rows, True)
            for key, action in _actions(rows, next_action).items():
                store(after, key, action)
            memory = _recurrent_stages(critic)  # It runs along time, so the halves stay apart.
            both = _paired(_run(memory, now), _run(memory, after), ended)
            key = output_key(critic, rows.declared("state_action_value"))
            if memory:
                pair = read(_run(stages_of(critic)[len(memory) :], both), key)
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
        if self.scores.shape[:rank] != rows.shape or self.scores.ndim != rank + 1 + has_atoms:
            raise ValueError(
                f"{show(key)} has shape {tuple(self.scores.shape)}, but "
                f"{type(rows.owner).__name__} needs {tuple(rows.shape)} followed by actions"
                f"{' and atoms' * has_atoms}."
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
    inputs = _inputs(network, rows, at_next, writes=not isinstance(network, QValueActor))
    stages, key = stages_of(network), rows.declared("action_value")
    for place, stage in enumerate(stages):
        if isinstance(stage, QValueActor):
            with _mode(network, at_next):
                inputs = _run(stages[:place], inputs)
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


def _inputs(network: nn.Module, rows: Rows, at_next: bool, writes: bool = True) -> TensorDictBase:
    """As `network_inputs`, whose copy is a good part of a small network's eager call.

    A built-in module never writes under "next", and `get_dist` and `scores` write nothing at all.
    """
    if type(network) not in (Actor, ValueOperator, StochasticActor, QValueActor):
        return network_inputs(network, rows, at_next=at_next)
    batch: Any = read(rows.batch, ("next",)) if at_next else rows.batch
    return scratch(batch, named=False, shared="next") if writes else batch


def _mode(network: nn.Module, as_acting: bool) -> AbstractContextManager[None]:
    """A context in which the network is as when it acts, if asked. A target is so already."""
    differs = as_acting and network.training and training_layers(network)
    return acting(network) if differs else nullcontext()


def _run(stages: list[Any], inputs: TensorDictBase) -> TensorDictBase:
    for stage in stages:
        inputs = stage(inputs)
    return inputs


def _call_detached(network: nn.Module, inputs: TensorDictBase) -> TensorDictBase:
    weights = [] if is_tracing() else _trained_weights(network)
    if is_tracing() or not all(weight.is_leaf for weight in weights):
        detached = {name: w.detach() for name, w in network.named_parameters() if w.requires_grad}
        return torch.func.functional_call(network, detached, (inputs,))
    # Eagerly, swapping the weights out would cost as much as a small network's whole call.
    try:
        for weight in weights:
            weight.requires_grad = False
        return network(inputs)
    finally:
        for weight in weights:
            weight.requires_grad = True


def _trained_weights(network: nn.Module) -> list[Tensor]:
    """Those of `network.parameters()` that are not frozen, without naming each on the way."""
    layers: list[Any] = [network]
    weights: list[Any] = []
    for layer in layers:
        if layer is not None:
            layers += layer._modules.values()  # noqa: SLF001
            weights += layer._parameters.values()  # noqa: SLF001
    return [weight for weight in weights if weight is not None and weight.requires_grad]


def _recurrent_stages(network: nn.Module) -> list[Any]:
    """The stages of `network` up to the last that has a state."""
    stages = stages_of(network) if _carried(network) else []
    while stages and not _carried(stages[-1]):
        stages.pop()
    return stages


def _carried(stage: Any) -> list[KeyPath]:
    """The keys of the state that a stage passes on under "next"."""
    written = getattr(stage, "out_keys", ())
    return [key[1:] for key in written if type(key) is tuple and key[0] == "next"]


def _recurrent_inputs(stages: list[Any], rows: Rows) -> TensorDict:
    """A scratch copy of the batch, unless every row would start from an empty memory."""
    inputs = scratch(rows.batch)
    for stage in () if "time" in inputs.names else stages:
        for key in _carried(stage):
            if key in to_paths(stage.in_keys) and not holds(inputs, key):
                raise ValueError(
                    f'The batch has no dimension named "time" and no {show(key)}, so a '
                    f"{type(stage).__name__} would forget all before each step. Train on "
                    "sequences, from minibatches(seq_len=) or a SliceSampler, or keep that entry."
                )
    if rows.declared("discount") != ("discount",):
        # Recurrent modules know an n-step sample by its discount, which they look for here.
        discount = inputs.get(("next", *rows.key("discount")), None)
        if discount is not None:
            inputs.set(aside(("next", "discount")), discount)
    return inputs


def _has_n_step_state(stages: list[Any], rows: Rows) -> bool:
    """Whether "next" may lie several steps ahead, and holds the state that has seen them all."""
    keys = [rows.key("discount"), *(key for stage in stages for key in _carried(stage))]
    return all(holds(rows.batch, ("next", *key)) for key in keys)
