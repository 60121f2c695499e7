"""One update: loss, gradients, clipping, optimiser and targets, eagerly or as a graph."""

import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from itertools import repeat
from operator import is_
from typing import Any, Literal

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.optim import Optimizer

from rlkit._keys import KeyPath, show
from rlkit._tensordicts import Leaves, flatten, frame_of, rebuild
from rlkit._tracing import is_rehearsing, is_tracing
from rlkit.graphs import Graph
from rlkit.graphs.adam import AdamStep, Gradients, gradient_norm
from rlkit.modules import ActionBounds
from rlkit.objectives import LossModule, TargetUpdater
from rlkit.objectives.targets import count_updates, losses_in, target_groups

_GRADIENT = "_gradient"
_CHECK_EVERY = 100  # Updates between the looks that are too slow for each: at the wiring, at a GPU.
NORM, FINITE = ("grad_norm",), ("_finite",)
ADVICE = "Look for NaN or infinity in the batch, or lower the learning rate."


class Update:
    """Called on a batch, it updates and returns the loss's outputs.

    An update has two halves, `gradients` and `apply`. A subclass that acts between them overrides
    `eager` and `compiled`.

    Attributes:
        count: How many updates have been applied.
        adopted: Whether the target updater was not given, but found on the loss. It is then stepped
            only until its owner does so by hand, which clears its `adopted_at`.
        graphs: Its graphs. The first one calls the loss.
        all_adam: Whether every optimiser is plain Adam, which a graph can step.
    """

    def __init__(
        self,
        loss: nn.Module,
        optimizers: list[Optimizer],
        target_updater: Any,
        *,
        compile: bool | Literal["strict"],
        cudagraph: bool,
    ) -> None:
        self.loss, self.optimizers = loss, optimizers
        self.target_updater = _built_on(loss) if target_updater is None else target_updater
        self.adopted = self.target_updater is not target_updater
        self.max_grad_norm: float | None = None
        self.count = 0
        self.all_adam = False
        self._adams = [AdamStep(each) for each in optimizers]
        self._is_adam: list[bool] = []
        self._groups: list[list[Tensor]] = []  # Graphs watch this list, so it changes in place.
        self._unchecked: list[tuple[Tensor, Leaves]] = []
        self._checked_at = 0  # The count before the first of those.
        self._inspect()
        if isinstance(self.target_updater, TargetUpdater):
            updater = self.target_updater
            updater.adopted_at = count_updates(updater.loss) if self.adopted else None
        if self.target_updater is not None:
            for each in self.phases.losses:
                each.check_targets = False
        self.graphs = self.make_graphs(compile=compile, cudagraph=cudagraph)

    def make_graphs(self, **options: Any) -> list[Graph]:
        """The graphs that `compiled` calls."""
        watch = [self.loss, self.target_updater, self._groups, self._adams]
        name = "the learner's update"
        return [Graph(self._traced, watch=watch, name=name, commit=FINITE, **options)]

    def __call__(self, td: TensorDictBase) -> Leaves:
        self.refresh()
        graph = self.graphs[0]
        if not graph.eager:
            leaves = flatten(td)
            if not all(map(isinstance, leaves.values(), repeat(Tensor))):
                odd = show(*(key for key, leaf in leaves.items() if not isinstance(leaf, Tensor)))
                graph.give_up(f"the batch holds {odd}, which is not a tensor; exclude it")
        try:
            if not graph.eager:
                outputs = self.compiled(leaves, frame_of(td))
            else:
                if not self.count % _CHECK_EVERY:
                    self._inspect()
                outputs = self.eager(td)
        except Exception:
            for adam in self._adams:
                adam.discard_unused()
            raise
        self.record(1)
        return outputs

    def refresh(self) -> None:
        """Catch up with the optimisers: their schedules, hooks and groups of parameters."""
        self._is_adam, groups = [], []
        for adam in self._adams:
            self._is_adam.append(applies := adam.applies())
            if applies:
                adam.refresh()
            for group in adam.optimizer.param_groups:
                groups.append(group["params"])
        self.all_adam = all(self._is_adam)
        if len(groups) != len(self._groups) or not all(map(is_, groups, self._groups)):
            self._groups[:] = groups

    def record(self, updates: int) -> None:
        """Count updates that have been applied."""
        torch.clear_autocast_cache()  # It may hold casts of the old weights.
        self.count += updates
        for _ in range(updates):
            self.phases.advance()
        if self._unchecked and self.count - self._checked_at >= _CHECK_EVERY:
            self.raise_if_skipped()

    def can_loop(self) -> bool:
        """Whether several updates may run in one native call, with no Python between them."""
        if self.graphs[0].eager or not self.phases.only_count:
            return False
        self.refresh()
        return self.all_adam

    def static(self, frame: Hashable) -> tuple[Hashable, ...]:
        """The graph's arguments beside the tensors. Each value gets its own program."""
        return frame, self.all_adam, self.max_grad_norm, self.phases.now()

    def eager(self, td: TensorDictBase) -> Leaves:
        """The whole update, in plain PyTorch."""
        with self.restoring_buffers():
            outputs, gradients = self.gradients(td)
            raise_unless_finite(outputs)
        self.apply(gradients, float(outputs[NORM]))
        return outputs

    def compiled(self, leaves: Leaves, frame: Hashable) -> Leaves:
        """The whole update, through the graph."""
        outputs = self.graphs[0](leaves, *self.static(frame))
        finite = outputs.pop(FINITE)
        if self.all_adam and not finite.is_cpu:  # To look now would stall a GPU.
            self.check_later(finite, outputs)
        elif not finite:
            raise_unless_finite(outputs)
        elif not self.all_adam:
            numbered = enumerate(self.trained())
            found = {p: outputs.pop((_GRADIENT, str(i)), None) for i, p in numbered}
            self.apply({p: g for p, g in found.items() if g is not None}, float(outputs[NORM]))
        return outputs

    def _traced(
        self, leaves: Leaves, frame: Hashable, all_adam: bool, limit: float | None, phases: Hashable
    ) -> Leaves:
        """The update, which the graph undoes if it is not finite; or else its first half."""
        outputs, gradients = self.gradients(rebuild(leaves, frame))
        outputs[FINITE] = all_finite(outputs)
        if all_adam:
            self.apply_traced(gradients, outputs[NORM], limit)
            return outputs
        numbered = enumerate(self.trained())
        return outputs | {(_GRADIENT, str(i)): gradients[p] for i, p in numbered if p in gradients}

    def trained(self) -> list[Tensor]:
        """The optimisers' parameters that are not frozen, each once."""
        return list({id(p): p for group in self._groups for p in group if p.requires_grad}.values())

    def gradients(self, td: TensorDictBase) -> tuple[Leaves, Gradients]:
        """The first half: the loss's outputs with "grad_norm", and the gradients of their sum."""
        if is_rehearsing() and not is_tracing():  # Any change of the networks makes a new graph.
            self._inspect()
        parameters = self.trained()
        with torch.enable_grad():
            outputs = check_outputs(self.loss(td))
            first, *rest = (outputs[key] for key in terms_of(outputs))
            total = sum(rest, first)
        found: Sequence[Tensor | None] = []
        if total.requires_grad and parameters:
            if not self.count and not is_tracing():
                _check_reports(outputs, total, parameters)
            found = torch.autograd.grad(total, parameters, allow_unused=True)
        gradients = {p: g for p, g in zip(parameters, found, strict=False) if g is not None}
        if not gradients:
            raise ValueError(
                f"No gradient leads from {show(*terms_of(outputs))} to any trained parameter. "
                "Build the optimiser from loss.parameters(), and do not detach the terms."
            )
        # An output may be a view of something that is about to change, such as a multiplier.
        outputs = {key: value.detach().clone() for key, value in outputs.items()}
        return outputs | {NORM: gradient_norm(list(gradients.values()))}, gradients

    def apply(self, gradients: Gradients, norm: float) -> None:
        """The second half: clip, step the optimisers and move the targets."""
        if self.max_grad_norm is not None and norm + 1e-6 > self.max_grad_norm:
            scale = self.max_grad_norm / (norm + 1e-6)
            gradients = {p: gradient * scale for p, gradient in gradients.items()}
        for adam, is_adam in zip(self._adams, self._is_adam, strict=True):
            if is_adam:
                adam.fused(gradients)
            else:
                _step(adam.optimizer, gradients)
        self._move_targets()

    def apply_traced(self, gradients: Gradients, norm: Tensor, limit: float | None) -> None:
        """The second half for Adam, with no value read on the host."""
        if limit is not None:
            scale = (limit / (norm + 1e-6)).clamp(max=1.0)
            gradients = {p: gradient * scale for p, gradient in gradients.items()}
        for adam in self._adams:
            adam.traceable(gradients)
        self._move_targets()

    @contextmanager
    def restoring_buffers(self) -> Iterator[None]:
        """Batch norm takes in a bad batch before the loss shows that it is one, so undo that."""
        saved = [getattr(module, name).clone() for module, name in self._buffers]
        try:
            yield
        except FloatingPointError:
            for (module, name), value in zip(self._buffers, saved, strict=True):
                getattr(module, name).detach().copy_(value)
            raise

    def check_later(self, finite: Tensor, outputs: Leaves) -> None:
        """Keep what `raise_if_skipped` needs of one update, or of a row for each of several."""
        if not self._unchecked:
            self._checked_at = self.count
        self._unchecked.append((finite, {k: outputs[k] for k in (*terms_of(outputs), NORM)}))

    def raise_if_skipped(self) -> None:
        """Report the updates that a GPU has skipped since the last look."""
        unchecked, self._unchecked = self._unchecked, []
        if not unchecked or (applied := torch.hstack([flags for flags, _ in unchecked])).all():
            return
        finite, outputs = next(each for each in unchecked if not each[0].all())
        first = {key: values[~finite][0] for key, values in outputs.items()}
        self.count -= (skipped := int((~applied).sum()))
        raise FloatingPointError(
            f"{show(_first_not_finite(first) or NORM)} was not finite, and {skipped} of the last "
            f"{len(applied)} updates were skipped. {ADVICE}"
        )

    def _move_targets(self) -> None:
        if (updater := self.target_updater) is None:
            return
        with torch.no_grad():
            if not self.adopted:
                updater.step()
            elif (adopted_at := updater.adopted_at) is not None:
                updater.adopted_at = None  # Or it would take this step for its owner's.
                updater.step()
                updater.adopted_at = adopted_at

    def _inspect(self) -> None:
        """Check the parts as they are now, and find the loss's phases and buffers."""
        _check_wiring(self.loss, self.optimizers, self.target_updater)
        self.phases = Phases(self.loss)
        self._buffers = [
            (module, name)
            for module in self.loss.modules()
            if not isinstance(module, ActionBounds)  # They never change, and each copy takes time.
            for name, _ in module.named_buffers(recurse=False)
        ]


class Phases:
    """The phases of a loss and of those that it holds. Any module may have its own `advance()`."""

    def __init__(self, loss: nn.Module) -> None:
        self.losses = losses_in(loss)
        # `torch.compile` passes both attributes on from the loss that it wraps.
        advance: Any = getattr(loss, "advance", None)
        is_own = not isinstance(getattr(advance, "__self__", None), LossModule)
        self._own_advance = advance if is_own else None
        self._phased: list[Any] = [*self.losses, *[loss] * (is_own and hasattr(loss, "phase"))]

    def now(self) -> Hashable:
        """A value that differs between any two phases."""
        return tuple([each.phase for each in self._phased])

    def advance(self) -> None:
        """Count an update once in each loss, whether or not its holder passes the call on."""
        before = [loss.updates for loss in self.losses]
        if self._own_advance is not None:
            self._own_advance()
        for loss, updates in zip(self.losses, before, strict=True):
            if loss.updates == updates:
                loss.advance()

    @property
    def only_count(self) -> bool:
        """Whether `advance` runs no code of a user's, which might change anything."""
        methods = (getattr(loss.advance, "__func__", None) for loss in self.losses)
        return self._own_advance is None and all(each is LossModule.advance for each in methods)

    def unchanged_for(self, most: int) -> int:
        """How many updates from now on, up to `most`, have the present phases."""
        for loss in self.losses:
            most = loss.updates_in_phase(most)
        return most


def terms_of(outputs: Leaves) -> list[KeyPath]:
    """The keys of the entries to minimise."""
    return [key for key in outputs if key[0].startswith("loss") or key[-1].startswith("loss")]


def _check_reports(outputs: Leaves, total: Tensor, parameters: list[Tensor]) -> None:
    """Refuse an output that was meant as a term: no term reaches some of its weights."""

    def reached(value: Tensor) -> set[int]:
        found = torch.autograd.grad(value, parameters, retain_graph=True, allow_unused=True)
        return {place for place, gradient in enumerate(found) if gradient is not None}

    terms = terms_of(outputs)
    reports = [k for k, v in outputs.items() if k not in terms and v.requires_grad and not v.ndim]
    trained = reached(total) if reports else set()
    for key in reports:
        if reached(outputs[key]) - trained:
            raise ValueError(
                f"{show(key)} would not be minimised, and no term trains some of its weights. To "
                'train on it, start its name with "loss". To only report it, detach it.'
            )


def all_finite(outputs: Leaves) -> Tensor:
    """Whether all terms and the gradient are finite, with no value read on the host."""
    return torch.stack([outputs[key].isfinite() for key in (*terms_of(outputs), NORM)]).all()


def _first_not_finite(outputs: Leaves) -> KeyPath | None:
    """The key of the first term that is not finite, or else of such a gradient, or None."""
    return next((k for k in (*terms_of(outputs), NORM) if not math.isfinite(outputs[k])), None)


def raise_unless_finite(outputs: Leaves) -> None:
    """Raise an error that names the first term that is not finite, or else the gradient."""
    if key := _first_not_finite(outputs):
        culprit = show(key)
        if key == NORM:
            culprit = f"The norm of the gradient of {show(*terms_of(outputs))}"
        value = float(outputs[key])
        raise FloatingPointError(f"{culprit} is {value}, so nothing was updated. {ADVICE}")


def check_outputs(returned: object) -> Leaves:
    """The tensors that a loss returned, if there are scalar terms among them."""
    if not isinstance(returned, TensorDictBase | dict):
        raise TypeError(
            f"A loss returns a TensorDict, but this one returned a {type(returned).__name__}. "
            "Return TensorDict(loss=value)."
        )
    outputs = {key: value for key, value in flatten(returned).items() if isinstance(value, Tensor)}
    terms = terms_of(outputs)
    if not terms:
        raise KeyError(
            f'The loss returned {show(*outputs)}, but no entry whose name starts with "loss". '
            "Those are the terms to minimise."
        )
    for key in terms:
        if outputs[key].ndim:
            raise ValueError(
                f"{show(key)} has shape {tuple(outputs[key].shape)}, but a term to minimise is a "
                'scalar. Take its mean, or give it a name that does not start with "loss".'
            )
    return outputs


def _check_wiring(loss: nn.Module, optimizers: Sequence[Optimizer], updater: Any) -> None:
    """Raise for a weight that would not be trained, or a target that would not follow it."""
    for name, module in loss.named_modules():
        if isinstance(module, nn.parallel.DistributedDataParallel):
            raise TypeError(
                f"{name or 'The loss'} is a DistributedDataParallel, which averages gradients in "
                "backward(). A Learner never calls that, so each rank would train apart. Take the "
                "wrapper off, and use a DataParallelLearner."
            )
    named = dict(loss.named_parameters())
    if lazy := [name for name, p in named.items() if nn.parameter.is_lazy(p)]:
        raise ValueError(
            f"{', '.join(lazy)} belong to lazy layers that have not been initialised. Run the "
            "networks on one batch before building the loss and the optimiser."
        )
    pairs = [pair for each in losses_in(loss) for pair in each.target_pairs()]
    moved = {p for _, target in pairs for p in target.parameters()}
    moved |= {p for each in optimizers for group in each.param_groups for p in group["params"]}
    if missed := [name for name, p in named.items() if p.requires_grad and p not in moved]:
        raise ValueError(
            f"The optimiser does not hold {', '.join(missed)}, which would not be trained. Build "
            "it from loss.parameters(), or freeze them with requires_grad_(False)."
        )
    if isinstance(updater, TargetUpdater):
        followed = {(id(online), id(target)) for online, target in updater.weights}
        needed = (pair for group in target_groups(loss) for pair in group.weights)
        if any((id(online), id(target)) not in followed for online, target in needed):
            raise ValueError(
                f"This {type(updater).__name__} does not move all targets of the "
                f"{type(loss).__name__}. Build it on the loss that the Learner gets, after any "
                "change of its networks."
            )


def _built_on(loss: nn.Module) -> TargetUpdater | None:
    """The updater that was last built on all losses with targets, if that is one and the same."""
    built = {each.last_updater for each in losses_in(loss) if each.target_pairs()}
    return built.pop() if len(built) == 1 else None


def _step(optimizer: Optimizer, gradients: Gradients) -> None:
    for parameter in (p for group in optimizer.param_groups for p in group["params"]):
        found = gradients.get(parameter)  # Copied, as the optimiser may write to it.
        parameter.grad = None if found is None else torch.empty_like(parameter).copy_(found)
    optimizer.step()
    optimizer.zero_grad()
