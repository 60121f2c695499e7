"""Calling a user's actor or critic without touching the batch."""

from collections.abc import Iterator
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import CompositeDistribution, TensorDictSequential
from torch import Tensor, nn

from rlkit._keys import Key, Path, show, to_path
from rlkit._tensordicts import entries, read, unchecked
from rlkit._tracing import is_tracing
from rlkit.modules import Distribution, Normal, StochasticActor, TanhNormal
from rlkit.modules.exploration import Exploration
from rlkit.modules.samples import widened
from rlkit.objectives.rows import Rows


def scratch(td: TensorDictBase, named: bool = True) -> TensorDict:
    """A copy of `td` that shares its tensors, for a module to write into.

    Only the root keeps its dimension names. Without them, a recurrent module takes one step.
    """
    content = dict(entries(td))
    for name, value in entries(td).items():
        if type(value) is not Tensor and isinstance(value, TensorDictBase):
            content[name] = scratch(value, named=False)
    names = td.names if named and "time" in td.names else None
    if names and torch.compiler.is_dynamo_compiling():
        return TensorDict(content, td.batch_size, device=td.device, names=names)
    return unchecked(content, td.batch_size, td.device, names)


def next_inputs(module: nn.Module, rows: Rows) -> TensorDict:
    """A scratch copy of "next" to call `module` on, with its own recurrent state if it has one."""
    batch = rows.batch
    stages = list(flat_stages(module))
    while stages and not any(key[0] == "next" for key in out_keys(stages[-1])):
        stages.pop()
    if stages and not _keeps_stored_state(stages, rows):
        batch = scratch(batch)
        for stage in stages:
            batch = stage(batch)
    after: Any = read(batch, "next")
    return scratch(after, named=False)


def _keeps_stored_state(stages: list[Any], rows: Rows) -> bool:
    """Whether "next" may lie several steps ahead, and holds the state that has seen them all."""
    states = [key for stage in stages for key in out_keys(stage) if key[0] == "next"]
    discount = ("next", *rows.key("discount"))
    return all(rows.batch.get(key, None) is not None for key in [discount, *states])


def out_keys(module: Any) -> list[Path]:
    """The keys that a module says it writes."""
    return [to_path(key) for key in getattr(module, "out_keys", ())]


def value_key(critic: nn.Module | None, default: Key) -> Path:
    """Where a critic writes its value: at `default`, or else at its last output."""
    keys = [key for key in out_keys(critic) if key[0] != "next"]
    return to_path(default) if not keys or to_path(default) in keys else keys[-1]


def evaluate(module: nn.Module, inputs: TensorDictBase, key: Path, frozen: bool = False) -> Tensor:
    """What `module` writes at `key` into the scratch copy `inputs`.

    If `frozen`, gradients reach the inputs but not the module's weights.
    """
    written = out_keys(module)
    if written and key not in written:
        raise KeyError(
            f"{show(key)} is not among the outputs of {type(module).__name__}, which writes "
            f"{show(*written)}. Make its out_keys and set_keys agree."
        )
    value = read(_call_frozen(module, inputs) if frozen else module(inputs), key)
    return value.float() if value.dtype in (torch.bfloat16, torch.float16) else value


def _call_frozen(module: nn.Module, inputs: TensorDictBase) -> TensorDictBase:
    weights = {name: w for name, w in module.named_parameters() if w.requires_grad}
    if is_tracing() or not all(weight.is_leaf for weight in weights.values()):
        detached = {name: weight.detach() for name, weight in weights.items()}
        return torch.func.functional_call(module, detached, (inputs,))
    # Eagerly, swapping the weights out would cost as much as a small network's whole call.
    try:
        for weight in weights.values():
            weight.requires_grad = False
        return module(inputs)
    finally:
        for weight in weights.values():
            weight.requires_grad = True


def flat_stages(module: Any) -> Iterator[Any]:
    """The modules of a chain, but for exploration. One that gives a distribution stays whole."""
    if isinstance(module, TensorDictSequential) and not hasattr(type(module), "get_dist"):
        inner = module.module
        for stage in inner.values() if isinstance(inner, nn.ModuleDict) else inner:
            yield from flat_stages(stage)
    elif not isinstance(module, Exploration):
        yield module


def deterministic_action(actor: nn.Module, inputs: TensorDictBase, key: Path) -> Tensor:
    """What `actor`, less its exploration, writes at `key` into the scratch copy `inputs`."""
    for stage in flat_stages(actor):
        inputs = stage(inputs)
    return read(inputs, key)


def stochastic_stages(actor: nn.Module) -> list[Any]:
    """The stages of `actor` up to the last that gives a distribution."""
    stages = list(flat_stages(actor))
    while stages and not hasattr(stages[-1], "get_dist"):
        stages.pop()
    if not stages:
        raise TypeError(
            f"The actor must be stochastic, but this {type(actor).__name__} has no get_dist. "
            "Use a StochasticActor or a ProbabilisticTensorDictSequential."
        )
    return stages


def action_keys(actor: nn.Module) -> dict[str, Key]:
    """The keys "action" and "sample_log_prob" as far as a stochastic actor tells them."""
    *before, head = stochastic_stages(actor)
    if any(isinstance(stage, StochasticActor) for stage in before):
        raise ValueError(
            "The actor chains several StochasticActors, but a loss trains one. Give one of them a "
            "Composite spec of all the actions, or build a loss for each."
        )
    keys = _head_keys(head)
    for stage in list(flat_stages(actor))[len(before) + 1 :]:
        for key in getattr(head, "action_keys", [keys.get("action")]):
            if key in out_keys(stage):
                raise ValueError(
                    f"A {type(stage).__name__} changes {show(key)} after it was drawn, so the "
                    "stored action would not be the distribution's. Let a bounded spec squash "
                    "it, or change it in a transform of the env, such as ClipAction."
                )
    return keys


def _head_keys(head: Any) -> dict[str, Key]:
    if isinstance(head, StochasticActor):
        return {"action": head.action_keys[0], "sample_log_prob": head.log_prob_key}
    last = head[-1] if isinstance(head, TensorDictSequential) else head
    if getattr(last, "distribution_class", None) is CompositeDistribution:
        raise TypeError(
            "Losses do not take a CompositeDistribution. For several actions, give a "
            "StochasticActor their Composite spec."
        )
    written = out_keys(last)
    if len(written) > 1 and getattr(last, "return_log_prob", False):
        return {"action": written[0], "sample_log_prob": written[-1]}
    return {"action": written[0]} if written else {}


class Policy:
    """The distribution of a stochastic actor on the scratch copy `inputs`.

    Log-probabilities and entropies have `row_dims` dimensions, whoever wrote the distribution.
    """

    def __init__(self, actor: nn.Module, inputs: TensorDictBase, row_dims: int) -> None:
        *stages, self.head = stochastic_stages(actor)
        for stage in stages:
            inputs = stage(inputs)
        self.dist, self.row_dims = self.head.get_dist(inputs), row_dims

    def draw(self) -> tuple[Any, Tensor]:
        """An action, reparameterised where possible, and its log-probability."""
        dist = self.dist
        if isinstance(dist, Distribution):
            action, log_prob = dist.draw()
        else:
            action = dist.rsample() if dist.has_rsample else dist.sample()
            log_prob = dist.log_prob(action)
        return action, self.per_row(log_prob)

    def sample(self, n: int) -> tuple[Tensor, Tensor]:
        """`n` continuous actions per row and their log-probabilities, along a new first axis."""
        dist = self.dist
        if isinstance(dist, Normal | TanhNormal):
            action, log_prob = widened(dist, n).draw()
        elif isinstance(dist, Distribution):
            action, log_prob = map(torch.stack, zip(*[dist.draw() for _ in range(n)], strict=True))
        else:
            action = dist.rsample((n,))
            log_prob = dist.log_prob(action)
        return action, self.per_row(log_prob, leading=1)

    def log_prob(self, batch: TensorDictBase, key: Path) -> Tensor:
        """The log-probability of the action stored in `batch`."""
        if isinstance(self.head, StochasticActor):
            return self.head.score(self.dist, batch, key)
        action, dist = read(batch, key), self.dist
        if isinstance(dist, torch.distributions.Distribution):
            shape = dist.batch_shape + dist.event_shape
            if action.shape != shape:
                raise ValueError(
                    f"{show(key)} has shape {tuple(action.shape)}, but the actor's actions have "
                    f"shape {tuple(shape)}."
                )
        return self.per_row(dist.log_prob(action))

    def entropy(self) -> Tensor:
        """The entropy, or an estimate from one sample where it has no closed form."""
        if type(self.dist).entropy is torch.distributions.Distribution.entropy:
            return -self.draw()[1]
        try:
            return self.per_row(self.dist.entropy())
        except NotImplementedError:
            return -self.draw()[1]

    def stored_kl(self, batch: TensorDictBase) -> Tensor | None:
        """KL(old ‖ new) in closed form, or None if the batch lacks the old parameters."""
        head = self.head
        if isinstance(head, StochasticActor):
            return head.stored_kl(self.dist, batch) if head.return_params else None
        last: Any = head[-1] if isinstance(head, TensorDictSequential) else head
        if any(batch.get(key, None) is None for key in last.in_keys):
            return None
        old = last.get_dist(scratch(batch).select(*last.in_keys).detach())
        if isinstance(old, Distribution):
            return self.per_row(old.kl(self.dist))
        try:
            return self.per_row(torch.distributions.kl_divergence(old, self.dist))
        except NotImplementedError:
            return None

    def per_row(self, x: Tensor, leading: int = 0) -> Tensor:
        """Sum over the action dimensions that a bare `torch.distributions.Normal` leaves."""
        if isinstance(self.head, StochasticActor) or x.ndim <= leading + self.row_dims:
            return x
        return x.flatten(leading + self.row_dims).sum(-1)
