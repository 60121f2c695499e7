"""`init_from`: the weights and normalisers of one run, as the start of another."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from rlkit._keys import KeyPath, show
from rlkit._moments import RunningMoments
from rlkit.envs import EnvSpecs, NormalizeAction, VecNorm
from rlkit.envs.base import stepper_of
from rlkit.envs.layout import Foreign
from rlkit.modules import EGreedyModule, Schedulable
from rlkit.objectives import LossModule
from rlkit.objectives.lagrangian import Multiplier
from rlkit.objectives.targets import losses_in
from rlkit.specs import choice_counts
from rlkit.training.checkpoints.folder import read_manifest
from rlkit.training.checkpoints.saving import read_checkpoint
from rlkit.training.runs.config import RunConfig
from rlkit.training.runs.origin import other_behaviour
from rlkit.training.runs.parts import Parts
from rlkit.training.runs.pretrained import network_settings, open_source
from rlkit.training.runs.reporter import say
from rlkit.training.runs.saved import as_json, settings_of

# An actor is held back for this many updates, or this share of the run if that ends sooner.
_HOLD_UPDATES, _HOLD_SHARE = 20_000, 0.6
_STILL, _FIRST_SHARE = 0.25, 0.003  # The part of that in which it stays, and its first pace after.
_BURST, _BURST_EVERY, _BURSTS_END = 64, 256, 0.75  # In steps of an env, and as a part of the hold.
_INHERITED_ROWS = 1e6  # What statistics count for, if they come without their count.
_LOG_STD = -1.5  # Of a policy that had none.
_ALPHA = 0.02  # The temperature of a policy that comes from another algorithm.
_TASK = ("algorithm", "env", "env_kwargs", "wrappers", "gamma", "normalize_rewards", "clip_rewards")

Tensors = dict[str, Tensor]


class _Misfit(ValueError):
    """Says what does not fit."""


def explore_gently(collector: Any) -> float:
    """Let the policy gather the frames before the first update, and ε start at its last value.

    Returns the share of the run that those frames are.
    """
    frames, collector.init_random_frames = collector.init_random_frames, 0
    for module in collector.policy.modules():
        if isinstance(module, EGreedyModule):
            module.eps_init = module.eps_end
    return min(1.0, frames / collector.total_frames)


class ActorHold:
    """Holds the actor back while a critic that does not know it catches up, and would mislead it.

    The actor keeps only a share of what each turn has moved it: none at first, and then more and
    more. A critic that has only seen good actions cannot tell what the others cost, so a run that
    learns from replay takes bursts of random ones meanwhile. These are long enough to reach states
    of failure, which the critic would otherwise overrate.
    """

    def __init__(self, parts: Parts, total: int, warm_up: float) -> None:
        self._learner, self._first = parts.learner, total * warm_up
        self._length = max(1.0, _HOLD_SHARE * (total - self._first))
        # A temperature would drift without end, chasing an entropy that cannot change.
        scalars = [weight for weight in parts.learner.loss.parameters() if not weight.ndim]
        self._weights = [w.detach() for w in (*parts.collector.policy.parameters(), *scalars)]
        self._before = [weight.clone() for weight in self._weights]
        self._collector = parts.collector

    def follow(self, done: int) -> Self | None:
        """End the turn that has led to `done` frames. Returns None once the actor is free."""
        progress = max((done - self._first) / self._length, self._learner.updates / _HOLD_UPDATES)
        collector = self._collector
        envs = collector.env.batch_size.numel()
        burst_end = (collector.frames // envs // _BURST_EVERY * _BURST_EVERY + _BURST) * envs
        collector.init_random_frames = (
            burst_end if self._first and 0 < progress < _BURSTS_END else 0
        )
        if progress >= 1:
            return None
        share = _FIRST_SHARE ** ((1 - progress) / (1 - _STILL)) if progress > _STILL else 0.0
        for weight, before in zip(self._weights, self._before, strict=True):
            weight.copy_(before.lerp_(weight, share))
        return self


@torch.no_grad()
def take_weights(config: RunConfig, parts: Parts) -> bool:
    """Fill the parts from the run `config.init_from`. Returns whether the actor must wait."""
    source, loss = open_source(config), parts.learner.loss
    others = {n: part for n, part in parts.others.items() if isinstance(part, nn.Module)}
    present = read_manifest(source.checkpoint)["objects"].keys() & others.keys()
    saved = read_checkpoint(source.checkpoint, "policy", "learner", *present)
    acting = _acting_modules(parts)
    old, new = as_json({"algorithm": source.algorithm, **source.settings}), settings_of(config)
    try:
        _check_spaces(source.specs(), config.raw_specs)
        _check_method(saved["learner"]["loss"], loss.state_dict())
        _take_policy(saved["policy"], acting)
        _check_behaviour(source.state.get("behaviour"), parts.policy(), config.raw_specs)
    except _Misfit as misfit:
        wanted = network_settings(source, config).items()
        advice = "".join(f" It has {n}={v!r}, not {new[n]!r}." for n, v in wanted if v != new[n])
        raise ValueError(
            f"--init-from {source.folder} does not fit this run: {misfit}.{advice} Start from a "
            "run with the same spaces and networks."
        ) from None

    pairs = [pair for each in losses_in(loss) for pair in each.target_pairs()]
    # The policy has been filled, and the targets will copy their networks.
    settled = [*acting, *(target for _, target in pairs)]
    skipped = {id(t) for module in settled for t in module.state_dict(keep_vars=True).values()}
    rest = {name: t for name, t in _learned(loss).items() if id(t) not in skipped}
    untrained = _take_by_name(saved["learner"]["loss"], rest)
    if "log_alpha" in untrained and hasattr(loss, "alpha_init") and not loss.fixed_alpha:
        loss.alpha = min(loss.alpha_init, _ALPHA)
    for name, part in others.items():
        _take_by_name(saved.get(name, {}), _learned(part))
        part.load_state_dict(part.state_dict())  # It may derive something from its state.
    for online, target in pairs:
        target.load_state_dict(online.state_dict())

    has_critic = any(tensor.requires_grad and tensor.ndim for tensor in rest.values())
    misled = bool(untrained) or any(old.get(name) != new.get(name) for name in _TASK)
    holds = bool(parts.collector) and has_critic and misled
    fresh = f" It has nothing that fits {', '.join(untrained)}." if untrained else ""
    length = f"{_HOLD_UPDATES:,} updates or {_HOLD_SHARE:.0%} of the run"
    held = f" While the critic learns, the actor is held back for up to {length}." if holds else ""
    say(f"starting from {source.folder}.{fresh}{held}")
    return holds


def _acting_modules(parts: Parts) -> list[nn.Module]:
    """The live modules between raw observations and actions, in the order of a saved policy."""
    if not parts.collector:
        return [parts.policy()]
    placed = stepper_of(parts.collector.env).transforms()
    return [*(t for t, _ in placed if t.for_inference() is not None), parts.collector.policy]


def _learned(root: nn.Module) -> Tensors:
    """The live tensors that come from training, as opposed to settings, counters and schedules."""
    found = {}
    for name, value in root.state_dict(keep_vars=True).items():
        owner, _, kind = name.rpartition(".")
        if not (isinstance(value, Tensor) and value.is_floating_point()):
            continue
        module, learned = root.get_submodule(owner), True
        if isinstance(module, Multiplier):
            learned = kind in ("value", "integral")
        elif isinstance(module, LossModule):
            learned = kind == "support"
        elif isinstance(module, Schedulable | NormalizeAction):
            learned = isinstance(module, Schedulable) and value.ndim > 0
        if learned or isinstance(value, nn.Parameter):
            found[name] = value
    return found


def _take_by_name(saved: Mapping[str, Any], own: Tensors) -> list[str]:
    """Copy each network that fits as a whole. Returns the names of the others."""
    networks: dict[str, Tensors] = defaultdict(dict)
    for name, tensor in own.items():
        networks[name.partition(".")[0]][name] = tensor
    untrained = []
    for network, tensors in networks.items():
        if all(name in saved and saved[name].shape == t.shape for name, t in tensors.items()):
            for name, tensor in tensors.items():
                tensor.copy_(saved[name])
        else:
            untrained.append(network)
    return untrained


def _take_policy(saved: Mapping[str, Any], acting: list[nn.Module]) -> None:
    """Copy the policy layer by layer, since two algorithms wrap the same network differently."""
    statistics, prefixes = _saved_statistics(saved)
    normalizers = [part for module in acting for part in module.modules() if _normalizes(part)]
    _take_statistics(statistics, normalizers)
    taken = {id(tensor) for part in normalizers for tensor in part.buffers()}
    theirs = _by_kind((n, t) for n, t in saved.items() if not n.startswith(prefixes))
    ours = _by_kind(
        (n, t) for module in acting for n, t in _learned(module).items() if id(t) not in taken
    )
    for kind, tensors in ours.items():
        if len(tensors) == len(theirs[kind]):
            for tensor, value in zip(tensors, theirs[kind], strict=True):
                is_head = tensor is tensors[-1] and kind in ("weight", "bias")
                _take_tensor(tensor, value, kind, is_head)
        elif kind == "log_std" and not theirs[kind]:
            for tensor in tensors:
                tensor.clamp_(max=_LOG_STD)
        elif isinstance(tensors[0], nn.Parameter) and not kind.endswith("_sigma"):
            raise _Misfit(
                f"its policy has {len(theirs[kind])} tensors named {kind}, and this one has "
                f"{len(tensors)}"
            )


def _take_tensor(tensor: Tensor, value: Tensor, kind: str, is_head: bool) -> None:
    """The last layer gives means, and for some algorithms as many log-stds after them."""
    if is_head and tensor.ndim and tensor.shape[1:] == value.shape[1:]:
        if len(value) == 2 * len(tensor):
            value = value[: len(tensor)]
        elif len(tensor) == 2 * len(value):
            value = torch.cat([value, torch.full_like(value, _LOG_STD if kind == "bias" else 0)])
    if value.shape != tensor.shape:
        raise _Misfit(
            f"its policy has a {kind} of shape {tuple(value.shape)} where this one has "
            f"{tuple(tensor.shape)}"
        )
    tensor.copy_(value)


def _by_kind(named: Iterable[tuple[str, Any]]) -> dict[str, list[Tensor]]:
    found = defaultdict(list)
    for name, value in named:
        found[name.rpartition(".")[2]].append(value)
    return found


class _Statistics(NamedTuple):
    reward: KeyPath | None  # None for an observation.
    rows: Tensor
    mean: Tensor
    var: Tensor


def _normalizes(module: nn.Module) -> bool:
    """Whether it is a `VecNorm`, or the layer that does its job inside a recipe's network."""
    return isinstance(module, VecNorm) or all(hasattr(module, n) for n in ("fit", "mean", "std"))


def _saved_statistics(saved: Mapping[str, Any]) -> tuple[list[_Statistics], tuple[str, ...]]:
    """Those in the state of a policy, and the prefixes of their keys."""
    found, prefixes = [], []
    for name, value in saved.items():
        prefix = name[: name.rfind(".") + 1]
        if name == f"{prefix}_extra_state" and f"{prefix}moments.0.mean" in saved:
            for index, key in enumerate(value["keys"]):
                moments = (saved[f"{prefix}moments.{index}.{n}"] for n in ("count", "mean", "var"))
                is_reward = key[-1] in ("reward", "cost")
                found.append(_Statistics(tuple(key) if is_reward else None, *moments))
            prefixes.append(prefix)
        elif name == f"{prefix}std" and ".scalers." in name:
            count, var = torch.tensor(_INHERITED_ROWS), value.double().square()
            found.append(_Statistics(None, count, saved[f"{prefix}mean"], var))
            prefixes.append(prefix)
    return found, tuple(prefixes)


def _take_statistics(saved: list[_Statistics], normalizers: list[Any]) -> None:
    rewards = {each.reward: each for each in saved}
    pairs, observers = [], []
    for part in normalizers:
        for key in part.in_keys if isinstance(part, VecNorm) else [None]:
            holder = part if key is None else part.statistics(key)
            if key is None or key[-1] not in ("reward", "cost"):
                observers.append(holder)
            elif key in rewards:
                pairs.append((holder, rewards[key]))
    observed = [each for each in saved if each.reward is None]
    theirs, ours = ([tuple(each.mean.shape) for each in side] for side in (observed, observers))
    if theirs != ours:
        raise _Misfit(f"it normalises observations of shapes {theirs}, and this run {ours}")
    for holder, (_, count, mean, var) in [*pairs, *zip(observers, observed, strict=True)]:
        if isinstance(holder, RunningMoments):
            # An infinite deviation stands for an element that has never varied, and is ignored.
            holder.load_state_dict({"count": count, "mean": mean, "var": var.clamp_max(1e30)})
        else:
            holder.fit(mean, var.sqrt())


def _check_spaces(theirs: EnvSpecs | None, ours: EnvSpecs | None) -> None:
    """Bounds may differ, and are left to the comparison of what the two policies do."""

    def layout(specs: EnvSpecs) -> list[str]:
        seen = specs.observation.exclude(*specs.reported).leaves()
        leaves = {key: spec for key, spec in seen.items() if key[-1] != "action_mask"}
        table = specs.foreign or Foreign(None)
        columns = (*table.observation_columns, *table.action_columns)
        return [f"the column {each.name!r}{each.labels or ''}" for each in columns] or [
            f"{show(key)} of shape {tuple(spec.shape)}"
            + (f" with {math.prod(counts)} choices" if (counts := choice_counts(spec)) else "")
            for key, spec in (leaves | specs.action.leaves()).items()
        ]

    if theirs is not None and ours is not None and layout(theirs) != layout(ours):
        raise _Misfit(
            f"its env has {', '.join(layout(theirs))}, and this one has {', '.join(layout(ours))}"
        )


def _check_method(theirs: Iterable[str], ours: Iterable[str]) -> None:
    """Values and logits have one shape and one mode, but neither can be trained as the other."""

    def method(keys: Iterable[str]) -> str | None:
        names = {name for key in keys for name in key.split(".")}
        if "actor" in names:
            return "an actor"
        return "a Q-network" if "value_network" in names else None

    if (old := method(theirs)) and (new := method(ours)) and old != new:
        raise _Misfit(f"its policy is {old}, and this one is {new}")


def _check_behaviour(sample: Any, policy: nn.Module, specs: EnvSpecs | None) -> None:
    """Weights of the right shapes may still compute something else, as under another activation."""
    if sample and specs is not None:
        actions = [entry for entry in sample["outputs"] if tuple(entry[0]) in specs.flat.actions]
        if key := other_behaviour(policy, specs, {**sample, "outputs": actions}, on_cpus=False):
            raise _Misfit(f"with its weights, this run's policy gives another {key} than it did")
