"""`DataParallelLearner`: one update on the batches of all ranks."""

from collections.abc import Hashable, Iterator
from functools import reduce
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torch import distributed as dist

from rlkit._tensordicts import Leaves, build, flatten, frame_of, own_key, rebuild
from rlkit._timing import timed
from rlkit.data import Stack
from rlkit.data.batching import minibatch_stacks
from rlkit.graphs import Graph
from rlkit.graphs.adam import Gradients, gradient_norm
from rlkit.training.distributed.advantages import can_pool, standardise, without_normalizing
from rlkit.training.distributed.loops import bound_call, outputs_of
from rlkit.training.distributed.ranks import communicate, gather_json, rank, world_size
from rlkit.training.distributed.summing import AllReduce
from rlkit.training.learner.learner import Learner, latest
from rlkit.training.learner.update import (
    ADVICE,
    FINITE,
    NORM,
    Update,
    all_finite,
    raise_unless_finite,
)

_MESSAGE = ("_message",)
_STATISTICS = ("running_mean", "running_var")  # The buffers of batch norm and its kin.


class SharedUpdate(Update):
    """An update whose ranks average their gradients between its two halves.

    The running statistics of batch norm travel like gradients: the first half measures their change
    and takes it back, and the second applies the mean change.
    """

    def __init__(self, loss: torch.nn.Module, *parts: Any, **options: Any) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError(
                "DataParallelLearner needs a process group. Start the program with torchrun and "
                "call torch.distributed.init_process_group(), or use a Learner."
            )
        self._norms = [
            layer
            for layer in loss.modules()
            if dict(layer.named_buffers(recurse=False)).keys() >= {*_STATISTICS}
        ]
        super().__init__(loss, *parts, **options)
        self._rank, self._ranks = rank(), world_size()
        self.all_reduce = AllReduce()
        self._latest: dict[Hashable, tuple[list[float], Tensor]] = {}  # Flags and a message.
        self._copy_first_rank()

    def make_graphs(self, **options: Any) -> list[Graph]:
        watch = [self.loss, self._groups]
        first = Graph(self._first_half, watch=watch, name="the learner's gradients", **options)
        watch = [self.target_updater, self._groups, self._adams, self._norms]
        name = "the learner's optimiser step"
        return [first, Graph(self._second_half, watch=watch, name=name, commit=FINITE, **options)]

    def _copy_first_rank(self) -> None:
        stepped = (p for each in self.optimizers for g in each.param_groups for p in g["params"])
        found = (*self.loss.parameters(), *self.loss.buffers(), *stepped)
        tensors = list({id(tensor): tensor for tensor in found}.values())
        layouts = gather_json([[*t.shape, str(t.dtype), t.requires_grad] for t in tensors])
        if odd := [index for index, layout in enumerate(layouts) if layout != layouts[0]]:
            raise ValueError(
                f"The weights of rank {odd[0]} differ from those of rank 0 in number, shape or "
                "dtype. Build the same loss and optimiser on every rank."
            )
        kinds = [(tensor.dtype, tensor.device) for tensor in tensors]
        for kind in dict.fromkeys(kinds):
            alike = [t.detach() for t, its in zip(tensors, kinds, strict=True) if its == kind]
            communicate(dist.broadcast, flat := torch.cat([t.reshape(-1) for t in alike]), 0)
            for tensor, value in zip(alike, flat.split([t.numel() for t in alike]), strict=True):
                tensor.copy_(value.view(tensor.shape))

    def eager(self, td: TensorDictBase) -> Leaves:
        with self.restoring_buffers():
            return self._apply(self._share(self._pack(td)), compiled=False)

    def compiled(self, leaves: Leaves, frame: Hashable) -> Leaves:
        with self.restoring_buffers():
            outputs = self.graphs[0](leaves, frame, self.phases.now())
            return self._apply(self._share(outputs), compiled=self.all_adam)

    def run_stack(self, stack: Stack) -> Leaves:
        """Update on each batch of `stack`, given `can_loop()`. Returns the latest outputs."""
        if stack.frame.groups:  # Programs go by the order of a rebuilt batch.
            first = stack.at(0)
            stack = Stack({path: stack.leaves[path] for path in flatten(first)}, frame_of(first))
        outputs: Leaves = {}
        start = self.count
        with self.graphs[0].pinned(), self.graphs[1].pinned():
            while (done := self.count - start) < stack.length:
                turns = range(done, done + self.phases.unchanged_for(stack.length - done))
                # A single update makes the programs, if none fit yet.
                outputs |= self._run_bound(stack, turns) or self(stack.at(done))
        return outputs

    def _run_bound(self, stack: Stack, turns: range) -> Leaves | None:
        """Updates on some of those batches, or None if the two halves cannot be bound."""
        if (phases := self.phases.now()) not in self._latest:
            return None
        usual, like = self._latest[phases]
        present = tuple(map(bool, usual[: -self._ranks]))
        # The second comes first, since binding it may replace tensors that the other reads.
        second = bound_call(self.graphs[1], {_MESSAGE: like}, present, self.max_grad_norm, phases)
        first = second and bound_call(self.graphs[0], stack.leaves, stack.frame, phases)
        if not (first and second) or first.program.trace.written or first.program.trace.stores:
            return None  # What the first half changes would have to be restored after a failure.
        wanted = first.inputs.keys() - first.program.unread
        columns = [(first.inputs[key], stack.leaves[key].numpy()) for key in wanted]
        own, total = first.outputs[_MESSAGE][0], second.inputs[_MESSAGE][0]
        message, flags = torch.from_numpy(total), total[-len(usual) - 1 : -1]
        done = 0
        try:
            for turn in turns:
                for row, column in columns:
                    row[0] = column[turn]
                first.draw(0)
                first.run(0)
                total[:] = own
                self.all_reduce(message)
                if flags.tolist() != usual:
                    outputs = self._apply(outputs_of(first) | {_MESSAGE: message}, compiled=True)
                    done += 1
                    return outputs
                second.draw(0)
                second.run(0)
                if not second.outputs[FINITE][0]:
                    break
                done += 1
        finally:
            second.touch_weights()
            for graph in self.graphs:
                graph.calls += done
            self.record(done)
        outputs = outputs_of(first) | outputs_of(second)
        del outputs[_MESSAGE]
        if not outputs.pop(FINITE):
            raise_unless_finite(outputs)
        return outputs

    def _first_half(self, leaves: Leaves, frame: Hashable, phases: Hashable) -> Leaves:
        return self._pack(rebuild(leaves, frame))

    def _statistics(self) -> list[Tensor]:
        return [getattr(layer, name) for layer in self._norms for name in _STATISTICS]

    def _pack(self, td: TensorDictBase) -> Leaves:
        """The outputs, and a message whose layout is the same whatever has a gradient.

        It holds the gradients and the changes of the statistics, times the batch's size; a flag for
        each parameter that has a gradient; a flag for each rank, of which this one sets its own if
        it is not finite; and the size.
        """
        before = [each.clone() for each in self._statistics()]
        outputs, gradients = self.gradients(td)
        trained, size = self.trained(), td.numel()
        dtype = reduce(torch.promote_types, (p.dtype for p in trained), torch.float32)
        pieces = [
            gradients[p].reshape(-1) if p in gradients else p.new_zeros(p.numel()) for p in trained
        ]
        for now, old in zip(self._statistics(), before, strict=True):
            pieces.append((now - old).reshape(-1))
            now.copy_(old)
        flat = torch.cat(pieces).to(dtype) * size
        numbers = [*(float(p in gradients) for p in trained), *[0.0] * self._ranks, size]
        tail = torch.tensor(numbers, dtype=dtype, device=flat.device)
        tail[len(trained) + self._rank] = ~all_finite(outputs)
        return outputs | {_MESSAGE: torch.cat([flat, tail])}

    def _share(self, outputs: Leaves) -> Leaves:
        self.all_reduce(outputs[_MESSAGE])
        return outputs

    def _apply(self, outputs: Leaves, *, compiled: bool) -> Leaves:
        """The second half, for outputs whose message has been summed."""
        message, count = outputs.pop(_MESSAGE), len(self.trained())
        flags = message[-count - self._ranks - 1 : -1].tolist()
        present, failed = tuple(map(bool, flags[:count])), flags[count:]
        if any(failed):
            raise_unless_finite(outputs)
            raise FloatingPointError(
                f"The loss or the gradient of rank {failed.index(1)} is not finite, so nothing "
                f"was updated. {ADVICE}"
            )
        if compiled:
            phases = self.phases.now()
            result = self.graphs[1]({_MESSAGE: message}, present, self.max_grad_norm, phases)
            self._latest[phases] = flags, message[None]
            outputs[NORM] = result[NORM]
            if not result[FINITE]:  # Finite gradients may have a sum that is not.
                raise_unless_finite(outputs)
            return outputs
        gradients = self._unpack(message, present)
        outputs[NORM] = gradient_norm(list(gradients.values()))
        raise_unless_finite(outputs)
        self.apply(gradients, float(outputs[NORM]))
        return outputs

    def _unpack(self, message: Tensor, present: tuple[bool, ...]) -> Gradients:
        """Move the statistics, and return the gradients."""
        trained, statistics = self.trained(), self._statistics()
        sizes = [each.numel() for each in (*trained, *statistics)]
        pieces = (message[: sum(sizes)] / message[-1]).split(sizes)
        for each, change in zip(statistics, pieces[len(trained) :], strict=True):
            each.add_(change.view(each.shape).to(each.dtype))
        return {
            p: piece.view(p.shape).to(p.dtype)
            for p, piece, wanted in zip(trained, pieces, present, strict=False)
            if wanted
        }

    def _second_half(
        self, leaves: Leaves, present: tuple[bool, ...], limit: float | None, phases: Hashable
    ) -> Leaves:
        gradients = self._unpack(leaves[_MESSAGE], present)
        norm = gradient_norm(list(gradients.values()))
        self.apply_traced(gradients, norm, limit)
        return {NORM: norm, FINITE: norm.isfinite()}


class DataParallelLearner(Learner):
    """A `Learner` of which every rank of a `torch.distributed` job has one.

    It takes the same arguments, and starts by giving every rank the weights and buffers of rank 0.
    All ranks call `step` equally often, each on its own batch. Gradients are averaged, weighted by
    the batches' sizes, in one all-reduce between two compiled halves of the update. So are the
    running statistics of batch norm. `grad_norm` is that of the average, and the other outputs are
    the rank's own. A loss that is not finite on one rank changes nothing on any, and raises on all.
    """

    _update_type = SharedUpdate
    _update: SharedUpdate

    def epochs(
        self, batch: TensorDictBase, size: int, epochs: int = 1, *, seq_len: int | None = None
    ) -> TensorDict:
        """As in `Learner`, with the advantages that `pool_advantages` would give."""
        # One key of advantages can be pooled, for a loss that is wrapped too.
        losses: Any = [m for m in self.loss.modules() if vars(m).get("normalize_advantage")]
        if len(losses) != 1 or not can_pool(losses[0], batch):
            return super().epochs(batch, size, epochs, seq_len=seq_len)
        key, gather = own_key(batch, losses[0].key("advantage")), self._update.all_reduce.gather

        def pooled() -> Iterator[Stack]:
            for stack in minibatch_stacks(batch, size, epochs, ahead=True, seq_len=seq_len):
                (stack.leaves[key],) = standardise([stack.leaves[key]], gather)
                yield stack

        with without_normalizing(losses[0]):
            return latest(map(self._steps, pooled()))

    @timed("update")
    def _steps(self, stack: Stack) -> TensorDict:
        # An override of `step` must see every batch.
        if getattr(self.step, "__func__", None) is Learner.step and self._update.can_loop():
            return build(self._update.run_stack(stack), torch.Size(), {})
        return latest(map(self.step, stack.unstacked()))
