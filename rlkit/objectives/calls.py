"""Calling a user's network on the rows of a batch, without touching the batch.

A call with `at_next=True` is on the next observations, for a target. Dropout and batch norm then
behave as they do when the network acts, and a recurrent network gets its own next state.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from rlkit._keys import Key, KeyPath, aside, show, to_key, to_path, to_paths
from rlkit._modes import acting
from rlkit._tensordicts import entries, holds, read, unchecked
from rlkit._tracing import is_tracing
from rlkit.modules.operators import Operator, has_batch_norm, single_precision
from rlkit.objectives.networks import output_key, stages_of
from rlkit.objectives.rows import Rows


def act(
    actor: nn.Module, rows: Rows, *, at_next: bool = False, inputs: TensorDictBase | None = None
) -> Tensor:
    """The action of a deterministic `actor`, without its exploration.

    `inputs` are `network_inputs` to call it on, if other networks are to read what it writes.
    """
    inputs = network_inputs(actor, rows, at_next=at_next) if inputs is None else inputs
    stages = stages_of(actor)
    with mode(actor, at_next):
        inputs = run_stages(stages, inputs)
    return read(inputs, output_key(stages[-1], "action"))


def state_value(
    critic: nn.Module, rows: Rows, name: str = "value", *, at_next: bool = False
) -> Tensor:
    """V(s) as `[*rows]`: what `critic` writes at the loss's key `name`, or else last."""
    declared = name in rows.owner.default_keys
    key = rows.owner.key(name) if declared else output_key(critic, "state_value")
    inputs = network_inputs(critic, rows, at_next=at_next)
    return rows.squeeze(call(critic, inputs, key, frozen=at_next), key)


def network_inputs(network: nn.Module, rows: Rows, *, at_next: bool = False) -> TensorDict:
    """A TensorDict to call `network` on, which shares the batch's tensors and may be written to."""
    batch, inputs = rows.batch, None
    if memory := _recurrent_stages(network):
        inputs = _recurrent_inputs(memory, rows)
        if at_next and not _has_n_step_state(memory, rows):
            with mode(network, True):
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
    if written and to_key(key) not in written and to_path(key) not in to_paths(written):
        raise KeyError(
            f"{show(key)} is not among the outputs of {type(network).__name__}, which writes "
            f"{show(*written)}. Make its out_keys and set_keys agree."
        )
    shape = inputs.batch_size
    # An Operator flattens the batch for its batch norm itself.
    flat = len(shape) > 1 and not isinstance(network, Operator) and has_batch_norm(network)
    if flat := flat and not _recurrent_stages(network):
        inputs = inputs.reshape(-1)
    with mode(network, frozen):
        detach = frozen and torch.is_grad_enabled()
        value = read(_call_detached(network, inputs) if detach else network(inputs), key)
    return single_precision(value.unflatten(0, shape) if flat else value)


def mode(network: nn.Module, as_acting: bool) -> AbstractContextManager[None]:
    """A context in which the network is as when it acts, if asked. A target is so already."""
    return acting(network) if as_acting and network.training else nullcontext()


def run_stages(stages: list[Any], inputs: TensorDictBase) -> TensorDictBase:
    """`inputs` after each of `stages` in turn."""
    for stage in stages:
        inputs = stage(inputs)
    return inputs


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
    for layer in layers:
        layers += [child for child in layer._modules.values() if child is not None]  # noqa: SLF001
    found = [weight for layer in layers for weight in layer._parameters.values()]  # noqa: SLF001
    return [weight for weight in found if weight is not None and weight.requires_grad]


def _carried(stage: Any) -> list[KeyPath]:
    """The keys of the state that a stage passes on under "next"."""
    written = getattr(stage, "out_keys", ())
    return [key[1:] for key in written if type(key) is tuple and key[0] == "next"]


def _recurrent_stages(network: nn.Module) -> list[Any]:
    """The stages of `network` up to the last that has a state."""
    stages = stages_of(network) if _carried(network) else []
    while stages and not _carried(stages[-1]):
        stages.pop()
    return stages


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
