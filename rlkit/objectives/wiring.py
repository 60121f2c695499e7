"""What a loss's constructor finds out about its networks, and what it demands of them."""

from collections.abc import Iterable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from tensordict.nn import CompositeDistribution, TensorDictSequential
from torch import nn
from torch.nn.utils.spectral_norm import SpectralNorm

from rlkit._keys import Key, KeyPath, show
from rlkit._modes import copy_of
from rlkit.modules import ActionBounds, ConvNet, QValueActor, StochasticActor
from rlkit.modules.actions import action_leaves, is_continuous
from rlkit.modules.recurrent import Recurrent
from rlkit.objectives.calls import head_of, out_keys, output_key, stages_of
from rlkit.specs import Composite, Spec

ModuleType = TypeVar("ModuleType", bound=nn.Module)
ONLINE_OF: WeakKeyDictionary[nn.Module, nn.Module] = WeakKeyDictionary()
"""The network that each live target follows, so that `load` can refresh the target."""
_POWER_ITERATIONS = 15  # As many as the newer spectral norm starts with.


def bounds_of(actor: nn.Module, action_spec: Spec | Composite | None = None) -> ActionBounds:
    """The bounds of an actor's one continuous action, on its device.

    `action_spec` is needed only for a module of your own, which does not hold its spec.
    """
    head = head_of(actor)
    spec = getattr(head, "spec", None) if action_spec is None else action_spec
    if len(getattr(head, "action_keys", ())) > 1:
        raise TypeError(f"This loss handles one action, but the actor has {spec}.")
    key = actor_keys(actor, None, "")["action"]
    leaves = [] if spec is None else list(action_leaves(spec, key)[0].values())
    if len(leaves) != 1 or not is_continuous(leaves[0]):
        raise TypeError(
            f"This loss keeps actions within the bounds of one continuous action, but the spec is "
            f"{spec}. Use an Actor or a StochasticActor, or pass action_spec=env.action_spec."
        )
    weight = next(actor.parameters(), None)
    return ActionBounds(leaves[0]).to(None if weight is None else weight.device)


def actor_keys(actor: nn.Module, stochastic: bool | None, who: str) -> dict[str, Key]:
    """The keys "action", "sample_log_prob" and "action_mask", as far as an actor tells them."""
    head, stages = head_of(actor), stages_of(actor)
    samples, scores = hasattr(head, "get_dist"), isinstance(head, QValueActor)
    if stochastic and not samples:
        raise TypeError(
            f"The actor must be stochastic, but this {type(actor).__name__} has no get_dist. "
            "Use a StochasticActor or a ProbabilisticTensorDictSequential."
        )
    if stochastic is False and (samples or scores):
        raise TypeError(
            f"{who} needs a deterministic actor of continuous actions, such as Actor, but got a "
            f"{type(head).__name__}."
        )
    if samples:
        return _stochastic_keys(head, stages)
    if not scores:
        return {"action": output_key(head, "action")}
    if sum(isinstance(stage, QValueActor) for stage in stages) > 1:
        raise ValueError("The chain has several QValueActors. Build a loss for each.")
    return {"action": head.action_keys[0]} | (
        {"action_mask": head.mask.key} if head.mask.in_keys else {}
    )


def _stochastic_keys(head: Any, stages: list[Any]) -> dict[str, Key]:
    place = stages.index(head)
    if any(isinstance(stage, StochasticActor) for stage in stages[:place]):
        raise ValueError(
            "The actor chains several StochasticActors, but a loss trains one. Give one of them a "
            "Composite spec of all the actions, or build a loss for each."
        )
    last = head[-1] if isinstance(head, TensorDictSequential) else head
    if getattr(last, "distribution_class", None) is CompositeDistribution:
        raise TypeError(
            "Losses do not take a CompositeDistribution. For several actions, give a "
            "StochasticActor their Composite spec."
        )
    written = out_keys(last) or [("action",)]
    keys: dict[str, Key] = {"action": written[0]}
    if isinstance(head, StochasticActor):
        keys = {"action": head.action_keys[0], "sample_log_prob": head.log_prob_key}
    elif len(written) > 1 and getattr(last, "return_log_prob", False):
        keys["sample_log_prob"] = written[-1]
    for stage in stages[place + 1 :]:
        for key in getattr(head, "action_keys", written[:1]):
            if key in out_keys(stage):
                raise ValueError(
                    f"A {type(stage).__name__} changes {show(key)} after it was drawn, so the "
                    "stored action would not be the distribution's. Let a bounded spec squash "
                    "it, or change it in a transform of the env, such as ClipAction."
                )
    return keys


def check_callable(role: str, module: nn.Module) -> None:
    """Refuse what is no TensorDict module, or has no weights yet."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"The {role} must be a TensorDict module, but got {type(module).__name__}.")
    if isinstance(module, nn.Sequential | ConvNet) or "in_features" in vars(module):
        raise TypeError(
            f"The {role} must take a TensorDict, but this {type(module).__name__} takes tensors. "
            "Wrap it in an actor or a ValueOperator."
        )
    for name, parameter in module.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise ValueError(
                f"The {role} has the uninitialised lazy parameter {name!r}. "
                "Call it once on a sample, such as env.fake_tensordict(), before building the loss."
            )


def check_trainable(role: str, module: nn.Module) -> None:
    """As `check_callable`, and refuse a network that arrives wholly frozen."""
    check_callable(role, module)
    trains = [parameter.requires_grad for parameter in module.parameters()]
    if trains and not any(trains):
        raise ValueError(
            f"Every weight of the {role} is frozen, as those of a loaded policy are, so it would "
            "never learn. Call requires_grad_(True) on it. To hold it fixed on purpose, freeze it "
            "after building the loss."
        )


def check_memories(actor: nn.Module | None, networks: Iterable[nn.Module]) -> None:
    """Refuse a recurrent module that would read the state of another in its chain or in `actor`."""
    stored = {} if actor is None else _memories(actor, {})
    for network in networks:
        for member in network if isinstance(network, nn.ModuleList) else [network]:
            if member is not actor and hasattr(member, "in_keys"):
                _memories(member, dict(stored))


def _memories(network: nn.Module, writers: dict[KeyPath, nn.Module]) -> dict[KeyPath, nn.Module]:
    """`writers`, with the module that writes each state of `network`. A state has only one."""
    for module in network.modules():
        for key in out_keys(module)[1:] if isinstance(module, Recurrent) else ():
            if writers.setdefault(key, module) is not module:
                raise ValueError(
                    f"Two recurrent modules keep their state at {show(key[1:])}, so one would "
                    "start from the other's. Give each its own state_key, or share one module."
                )
    return writers


def frozen_copy(module: ModuleType) -> ModuleType:
    """A copy in eval mode whose weights get no gradients."""
    copy = copy_of(module)
    copy.zero_grad()
    # The older spectral norm starts from random vectors, and refines them in training mode only.
    for layer in copy.modules():
        for hook in layer._forward_pre_hooks.values():  # noqa: SLF001
            if isinstance(hook, SpectralNorm):
                for _ in range(_POWER_ITERATIONS):
                    hook.compute_weight(layer, do_power_iteration=True)
    return copy.requires_grad_(False).eval()
