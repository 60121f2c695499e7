"""`Learner`: loss, backward, clipping, optimiser and targets as one step."""

import copy
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from operator import attrgetter, is_
from typing import Any, Literal

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torch.optim import Optimizer

from rlkit._keys import Path, show
from rlkit._numbers import whole
from rlkit._tensordicts import Leaves, build, flatten, frame_of, read, rebuild, write
from rlkit.data import PrioritizedSampler, ReplayBuffer
from rlkit.data.batching import Stack, minibatch_stacks
from rlkit.graphs import Graph
from rlkit.graphs.adam import AdamStep, Gradients, gradient_norm
from rlkit.objectives import LossModule
from rlkit.training.learner.checks import (
    ADVICE,
    NORM,
    check_outputs,
    check_parts,
    raise_unless_finite,
    terms_of,
)
from rlkit.training.learner.loops import UpdateLoops
from rlkit.training.learner.optimizer_state import check_like, optimizer_state, to_torch_format

_FINITE, _TERMS, _GRADIENT = ("_finite",), ("_terms",), "_gradient"
_REWARD = ("next", "reward")
STACK_BYTES = 1 << 22  # Batches are gathered ahead up to this size, which stays in the caches.
_CHECK_EVERY = 100  # Updates between looks at the losses, where each look would stall a GPU.


class Learner:
    """Minimises a loss, one batch at a time.

    Args:
        loss: A module from a TensorDict to a TensorDict. The scalar entries whose names start
            with `loss` are summed and minimised. If it has a `phase`, each phase is compiled
            apart, and if it has `advance()`, that is called after each update.
        optimizer: An optimiser, or a list of them. Parameters that get no gradient in an update
            are not stepped. Schedulers work as usual. `.grad` is left empty.
        max_grad_norm: Scale the gradients down to this norm, taken over all of them together.
        target_updater: An object whose `step()` is called after the optimiser's.
        compile: Run the update as one compiled graph. If that is impossible, `True` warns and
            runs eagerly, and `"strict"` raises.
        cudagraph: On a GPU, capture the compiled update as a CUDA graph.

    Attributes:
        updates: How many updates have been applied.

    >>> class Fit(nn.Linear):
    ...     def forward(self, td):
    ...         return TensorDict(loss=(super().forward(td["x"]) - 1).square().mean())
    >>> loss = Fit(2, 1)
    >>> learner = Learner(loss, torch.optim.Adam(loss.parameters(), 0.1))
    >>> for _ in range(100):
    ...     out = learner.step(TensorDict(x=torch.randn(8, 2), batch_size=[8]))
    >>> bool(out["loss"] < 0.01), learner.updates
    (True, 100)
    """

    def __init__(
        self,
        loss: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        *,
        max_grad_norm: float | None = None,
        target_updater: Any = None,
        compile: bool | Literal["strict"] = False,
        cudagraph: bool = True,
    ) -> None:
        optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
        check_parts(loss, optimizers, max_grad_norm, target_updater)
        self._loss, self._optimizer, self._target_updater = loss, optimizer, target_updater
        self.max_grad_norm = max_grad_norm
        self.updates = 0
        self._optimizers = optimizers
        self._adams = [AdamStep(each) for each in optimizers]
        self._groups: list[list[Tensor]] = []
        self._buffers = [
            (module, name)
            for module in loss.modules()
            for name, _ in module.named_buffers(recurse=False)
        ]
        self._unchecked: list[tuple[list[Path], Tensor]] = []
        self._loops = UpdateLoops(_FINITE)
        self._graph = Graph(
            self._traceable_step,
            watch=[loss, target_updater, self._groups, self._adams],
            name="the learner's update",
            compile=compile,
            cudagraph=cudagraph,
            commit=_FINITE,
        )

    # A graph is built on these three, so they cannot be replaced: make a new Learner.
    loss = property(attrgetter("_loss"))
    optimizer = property(attrgetter("_optimizer"))
    target_updater = property(attrgetter("_target_updater"))

    @property
    def compiled(self) -> bool:
        """Whether updates have run as compiled code, and still do."""
        return self._graph.compiled

    @property
    def captured(self) -> bool:
        """Whether they run as CUDA graphs."""
        return self._graph.captured

    @property
    def compile_seconds(self) -> float:
        """The time spent on tracing, compiling and checking."""
        return self._graph.compile_seconds

    def step(self, td: TensorDictBase) -> TensorDict:
        """Update on one batch. Returns the loss's outputs, detached, and the unclipped `grad_norm`.

        A non-finite loss or gradient changes nothing and raises `FloatingPointError`: at once,
        or within 100 updates when they run compiled on a GPU.
        """
        if not isinstance(td, TensorDictBase):
            raise TypeError(f"A batch is a TensorDict, but got a {type(td).__name__}.")
        plain = self._refresh()
        leaves = {} if self._graph.eager else flatten(td)
        if odd := [key for key, value in leaves.items() if not isinstance(value, Tensor)]:
            self._graph.give_up(f"the batch holds {show(*odd)}, which is not a tensor; exclude it")
        try:
            if self._graph.eager:
                outputs = self._eager_step(td, plain)
            else:
                outputs = self._compiled_step(leaves, frame_of(td), plain)
        except Exception:
            for adam in self._adams:
                adam.discard_unused()
            raise
        self._count(1)
        if len(self._unchecked) >= _CHECK_EVERY:
            self._check_skipped()
        return build(outputs, torch.Size(), {})

    def steps(self, batches: TensorDictBase) -> TensorDict:
        """`step` on `batches[0]`, `batches[1]` and so on. Returns the outputs of the last.

        Compiled on a CPU, the updates are a loop inside the program.
        """
        if not isinstance(batches, TensorDictBase) or not (batches.ndim and len(batches)):
            raise ValueError("steps takes a TensorDict whose first dimension counts the batches.")
        leaves, frame = flatten(batches), frame_of(batches)
        if not all(isinstance(leaf, Tensor) for leaf in leaves.values()):
            return [self.step(batch) for batch in batches.unbind(0)][-1]
        names = frame.names[1:] if frame.names and any(frame.names[1:]) else None
        return self._steps(Stack(leaves, frame._replace(batch_size=frame[0][1:], names=names)))

    def epochs(
        self, batch: TensorDictBase, size: int, epochs: int = 1, *, seq_len: int | None = None
    ) -> TensorDict:
        """`steps` on `minibatches(batch, size, epochs, seq_len=seq_len)`."""
        for stack in minibatch_stacks(batch, size, epochs, STACK_BYTES, seq_len=seq_len):
            outputs = self._steps(stack)
        return outputs

    def replay(self, buffer: ReplayBuffer, updates: int, *, reward_scale: float = 1) -> TensorDict:
        """`steps` on samples of `buffer`, whose `("next", "reward")` is times `reward_scale`.

        A prioritized buffer gets the loss's `td_error` as priorities after each update.
        """
        left = whole("updates", updates)
        while left:
            if stack := buffer._stack(left, STACK_BYTES):
                if reward_scale != 1:
                    stack.leaves[_REWARD] = stack.leaves[_REWARD] * reward_scale
                outputs, left = self._steps(stack), left - stack.length
                continue
            sample, drawn = buffer.sample(return_info=True)
            if reward_scale != 1:
                write(sample, _REWARD, read(sample, _REWARD) * reward_scale)
            outputs, left = self.step(sample), left - 1
            if isinstance(buffer.sampler, PrioritizedSampler):
                if "td_error" not in outputs:
                    raise KeyError(
                        'A prioritized buffer needs the loss to return "td_error", with a '
                        f"priority for each row, but it returns {show(*flatten(outputs))}."
                    )
                buffer.update_priority(drawn["index"], read(outputs, "td_error"))
        return outputs

    def _steps(self, stack: Stack) -> TensorDict:
        advance = getattr(self._loss, "advance", None)
        counts = advance is None or getattr(advance, "__func__", None) is LossModule.advance
        ours = getattr(self.step, "__func__", None) is Learner.step
        # Otherwise other code runs between two updates, and may change anything.
        if self._graph.eager or not (counts and ours and all(self._refresh())):
            return [self.step(batch) for batch in stack.unstacked()][-1]
        done = 0
        with self._graph.pinned() if stack.length > 1 else nullcontext():
            while left := stack.length - done:
                alike = self._loss.updates_in_phase(left) if advance and left > 1 else left  # type: ignore[operator]
                before = self.updates
                looped = self._loop(stack, done, alike)
                outputs = self.step(stack.at(done)) if looped is None else looped
                done += max(1, self.updates - before)
        return outputs

    def _loop(self, stack: Stack, start: int, count: int) -> TensorDict | None:
        """Up to `count` updates in one native call, if there is such a program."""
        static = stack.frame, True, self.max_grad_norm, getattr(self._loss, "phase", None)
        outputs = self._loops.run(self._graph, static, stack.leaves, start, count, self._count)
        if outputs is None:
            return None
        finite, _ = outputs.pop(_FINITE), outputs.pop(_TERMS)
        if not finite:
            raise_unless_finite(outputs)
        return build(outputs, torch.Size(), {})

    def _refresh(self) -> list[bool]:
        """Catch up with the optimisers. Returns which of them are plain Adam."""
        plain = [adam.applies() for adam in self._adams]
        for adam, applies in zip(self._adams, plain, strict=True):
            if applies:
                adam.refresh()
        groups = [group["params"] for each in self._optimizers for group in each.param_groups]
        if len(groups) != len(self._groups) or not all(map(is_, groups, self._groups)):
            self._groups[:] = groups
        return plain

    def _count(self, updates: int) -> None:
        torch.clear_autocast_cache()  # It may hold casts of the old weights.
        advance = getattr(self.loss, "advance", None)
        for _ in range(updates):
            self.updates += 1
            if advance is not None:
                advance()

    @contextmanager
    def _buffers_guarded(self) -> Iterator[None]:
        """Batch norm takes in a bad batch before the loss shows that it is one, so undo that."""
        buffers = [getattr(module, name).clone() for module, name in self._buffers]
        try:
            yield
        except FloatingPointError:
            for (module, name), value in zip(self._buffers, buffers, strict=True):
                getattr(module, name).detach().copy_(value)
            raise

    def _eager_step(self, td: TensorDictBase, plain: list[bool]) -> Leaves:
        with self._buffers_guarded():
            outputs, gradients = self._gradients(td)
            raise_unless_finite(outputs)
        self._apply(gradients, float(outputs[NORM]), plain)
        return outputs

    def _compiled_step(self, leaves: Leaves, frame: Hashable, plain: list[bool]) -> Leaves:
        phase = getattr(self.loss, "phase", None)
        outputs = self._graph(leaves, frame, all(plain), self.max_grad_norm, phase)
        finite, terms = outputs.pop(_FINITE), outputs.pop(_TERMS)
        if all(plain) and not finite.is_cpu:
            self._unchecked.append((terms_of(outputs), terms))
        elif not finite:
            raise_unless_finite(outputs)
        elif not all(plain):
            found = (
                (p, outputs.pop((_GRADIENT, str(i)), None)) for i, p in enumerate(self._trained())
            )
            gradients = {p: gradient for p, gradient in found if gradient is not None}
            self._apply(gradients, float(outputs[NORM]), plain)
        return outputs

    def _traceable_step(
        self, leaves: Leaves, frame: Hashable, whole: bool, limit: float | None, phase: Hashable
    ) -> Leaves:
        """The update, which the graph undoes if it is not finite; or else its first half."""
        outputs, gradients = self._gradients(rebuild(leaves, frame))
        terms = torch.stack([outputs[key].isfinite() for key in (*terms_of(outputs), NORM)])
        outputs |= {_TERMS: terms, _FINITE: terms.all()}
        if not whole:
            numbered = enumerate(self._trained())
            return outputs | {
                (_GRADIENT, str(i)): gradients[p] for i, p in numbered if p in gradients
            }
        self._traceable_apply(gradients, outputs[NORM], limit)
        return outputs

    def _traceable_apply(self, gradients: Gradients, norm: Tensor, limit: float | None) -> None:
        if limit is not None:
            scale = (limit / (norm + 1e-6)).clamp(max=1.0)
            gradients = {p: gradient * scale for p, gradient in gradients.items()}
        for adam in self._adams:
            adam.traceable(gradients)
        self._update_targets()

    def _trained(self) -> list[Tensor]:
        return list({id(p): p for group in self._groups for p in group if p.requires_grad}.values())

    def _gradients(self, td: TensorDictBase) -> tuple[Leaves, Gradients]:
        """The first half of an update: the loss's outputs, and the gradients of their sum."""
        parameters = self._trained()
        with torch.enable_grad():
            outputs = check_outputs(self.loss(td))
            first, *rest = (outputs[key] for key in terms_of(outputs))
            total = sum(rest, first)
        found: Sequence[Tensor | None] = []
        if total.requires_grad and parameters:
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

    def _apply(self, gradients: Gradients, norm: float, plain: list[bool]) -> None:
        """The second half, eagerly."""
        if self.max_grad_norm is not None and norm + 1e-6 > self.max_grad_norm:
            scale = self.max_grad_norm / (norm + 1e-6)
            gradients = {p: gradient * scale for p, gradient in gradients.items()}
        for adam, applies in zip(self._adams, plain, strict=True):
            if applies:
                adam.fused(gradients)
                continue
            for parameter in (p for group in adam.optimizer.param_groups for p in group["params"]):
                found = gradients.get(parameter)  # Copied, as the optimiser may write to it.
                parameter.grad = None if found is None else torch.empty_like(parameter).copy_(found)
            adam.optimizer.step()
            adam.optimizer.zero_grad()
        self._update_targets()

    def _update_targets(self) -> None:
        if self.target_updater is not None:
            with torch.no_grad():
                self.target_updater.step()

    def _check_skipped(self) -> None:
        """Report the updates that a GPU has skipped since the last look."""
        unchecked, self._unchecked = self._unchecked, []
        if not unchecked or torch.cat([finite for _, finite in unchecked]).all():
            return
        skipped = [(keys, finite.tolist()) for keys, finite in unchecked if not finite.all()]
        keys, finite = skipped[0]
        self.updates -= len(skipped)
        raise FloatingPointError(
            f"{show([*keys, NORM][finite.index(False)])} was not finite, and {len(skipped)} of "
            f"the last {len(unchecked)} updates were skipped. {ADVICE}"
        )

    def state_dict(self) -> dict[str, Any]:
        """A copy of the loss, the optimiser and the target updater, as tensors and JSON values."""
        self._check_skipped()
        updater = getattr(self.target_updater, "state_dict", dict)
        return copy.deepcopy(
            {
                "updates": self.updates,
                "loss": dict(self.loss.state_dict()),
                "optimizers": [optimizer_state(each) for each in self._optimizers],
                "target_updater": dict(updater()),
            }
        )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take over what `state_dict` gave. If it does not fit, raise and change nothing."""
        before = self.state_dict()
        check_like(state, before | {"optimizers": [None] * len(self._optimizers)}, "state")
        try:
            self._load(copy.deepcopy(state))
        except Exception:
            self._load(before)
            raise

    def _load(self, state: Mapping[str, Any]) -> None:
        converted = list(map(to_torch_format, state["optimizers"], self._optimizers))
        self.loss.load_state_dict(state["loss"])
        for optimizer, saved in zip(self._optimizers, converted, strict=True):
            optimizer.load_state_dict(saved)
        if hasattr(self.target_updater, "load_state_dict"):
            self.target_updater.load_state_dict(state["target_updater"])
        self.updates = int(state["updates"])
