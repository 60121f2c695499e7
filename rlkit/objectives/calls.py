"""Calling a user's actors and critics on the rows of a batch, without touching the batch.

A call with `at_next=True` is on the next observations, for a target. Dropout and batch norm then
behave as they do when the network acts, and a recurrent network gets its own next state.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictSequential
from torch import Tensor, nn

from rlkit._keys import Key, KeyPath, aside, show, to_path, to_paths
from rlkit._modes import acting, training_layers
from rlkit._tensordicts import holds, read
from rlkit._tracing import is_tracing
from rlkit.modules import (
    Actor,
    QValueActor,
    StochasticActor,
    ValueOperator,
)
from rlkit.modules.exploration import Exploration
from rlkit.modules.operators import Operator, has_batch_norm, scratch, single_precision
from rlkit.objectives.rows import Rows


def act(
    actor: nn.Module, rows: Rows, *, at_next: bool = False, inputs: TensorDictBase | None = None
) -> Tensor:
    """The action of a deterministic `actor`, without its exploration.

    `inputs` are `network_inputs` to call it on, if other networks are to read what it writes.
    """
    if inputs is None:
        inputs = quick_inputs(actor, rows, at_next)
    stages = stages_of(actor)
    with acting_if(actor, at_next):
        inputs = run_stages(stages, inputs)
    return read(inputs, output_key(stages[-1], "action"))


def state_value(
    critic: nn.Module, rows: Rows, name: str = "value", *, at_next: bool = False
) -> Tensor:
    """V(s) as `[*rows]`: what `critic` writes at the loss's key `name`, or else last."""
    declared = name in rows.owner.default_keys
    key = rows.owner.key(name) if declared else output_key(critic, "state_value")
    return rows.squeeze(call(critic, quick_inputs(critic, rows, at_next), key, frozen=at_next), key)


def values_now_and_next(critic: nn.Module, rows: Rows, key: KeyPath) -> tuple[Tensor, Tensor]:
    """What `critic` writes at `key` as when it acts, for each row's state and for its next."""
    now, after = quick_inputs(critic, rows, False), quick_inputs(critic, rows, True)
    with acting_if(critic, True):
        return call(critic, now, key), call(critic, after, key)


def network_inputs(network: nn.Module, rows: Rows, *, at_next: bool = False) -> TensorDict:
    """A TensorDict to call `network` on, which shares the batch's tensors and may be written to."""
    batch, inputs = rows.batch, None
    if memory := recurrent_stages(network):
        inputs = _recurrent_inputs(memory, rows)
        if at_next and not _has_n_step_state(memory, rows):
            with acting_if(network, True):
                batch = run_stages(memory, inputs)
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
    normalises = len(shape) > 1 and not isinstance(network, Operator) and has_batch_norm(network)
    flat = normalises and not recurrent_stages(network)
    if flat:
        inputs = inputs.reshape(-1)
    with acting_if(network, frozen):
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


def quick_inputs(
    network: nn.Module, rows: Rows, at_next: bool, writes: bool = True
) -> TensorDictBase:
    """As `network_inputs`, with less copying, which is a good part of a small network's call.

    A built-in module never writes under "next", and `get_dist` and `scores` write nothing at all.
    """
    if type(network) not in (Actor, ValueOperator, StochasticActor, QValueActor):
        return network_inputs(network, rows, at_next=at_next)
    batch: Any = read(rows.batch, ("next",)) if at_next else rows.batch
    return scratch(batch, named=False, shared="next") if writes else batch


def acting_if(network: nn.Module, as_acting: bool) -> AbstractContextManager[None]:
    """A context in which the network is as when it acts, if asked. A target is so already."""
    differs = as_acting and network.training and training_layers(network)
    return acting(network) if differs else nullcontext()


def run_stages(stages: list[Any], inputs: TensorDictBase) -> TensorDictBase:
    """Call each stage on what the one before returned."""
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
    for layer in layers:  # It grows on the way.
        if layer is not None:
            layers += layer._modules.values()  # noqa: SLF001
            weights += layer._parameters.values()  # noqa: SLF001
    return [weight for weight in weights if weight is not None and weight.requires_grad]


def recurrent_stages(network: nn.Module) -> list[Any]:
    """The stages of `network` up to the last that has a state."""
    stages = stages_of(network) if _state_keys(network) else []
    while stages and not _state_keys(stages[-1]):
        stages.pop()
    return stages


def _state_keys(stage: Any) -> list[KeyPath]:
    """The keys of the state that a stage passes on under "next"."""
    written = getattr(stage, "out_keys", ())
    return [key[1:] for key in written if type(key) is tuple and key[0] == "next"]


def _recurrent_inputs(stages: list[Any], rows: Rows) -> TensorDict:
    """A scratch copy of the batch, unless every row would start from an empty memory."""
    inputs = scratch(rows.batch)
    for stage in () if "time" in inputs.names else stages:
        for key in _state_keys(stage):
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
    keys = [rows.key("discount"), *(key for stage in stages for key in _state_keys(stage))]
    return all(holds(rows.batch, ("next", *key)) for key in keys)
