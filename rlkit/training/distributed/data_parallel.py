"""`DataParallelLearner`: one update on the batches of all ranks."""

from collections.abc import Hashable
from functools import reduce
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torch import distributed as dist

from rlkit._tensordicts import Leaves, rebuild
from rlkit.data import minibatches
from rlkit.graphs import Graph
from rlkit.graphs.adam import Gradients, gradient_norm
from rlkit.training.distributed.ranks import (
    communicate,
    gather_json,
    pool_advantages,
    rank,
    world_size,
)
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


class SharedUpdate(Update):
    """An update whose ranks average their gradients between its two halves."""

    def __init__(self, *parts: Any, **options: Any) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError(
                "DataParallelLearner needs a process group. Start the program with torchrun and "
                "call torch.distributed.init_process_group(), or use a Learner."
            )
        super().__init__(*parts, **options)
        self._rank, self._ranks = rank(), world_size()
        self._all_reduce = AllReduce()
        self._copy_first_rank()

    def make_graphs(self, **options: Any) -> list[Graph]:
        watch = [self.loss, self._groups]
        first = Graph(self._first_half, watch=watch, name="the learner's gradients", **options)
        watch = [self.target_updater, self._groups, self._adams]
        name = "the learner's optimiser step"
        return [first, Graph(self._second_half, watch=watch, name=name, commit=FINITE, **options)]

    def can_loop(self) -> bool:
        return False  # The ranks meet in every update.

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
        for tensor in tensors:
            value = tensor.detach().contiguous()
            communicate(dist.broadcast, value, 0)
            tensor.detach().copy_(value)

    def eager(self, td: TensorDictBase) -> Leaves:
        with self.restoring_buffers():
            return self._share_and_apply(self._pack(td), compiled=False)

    def compiled(self, leaves: Leaves, frame: Hashable) -> Leaves:
        with self.restoring_buffers():
            outputs = self.graphs[0](leaves, frame, self.phases.now())
            return self._share_and_apply(outputs, compiled=self.all_adam)

    def _first_half(self, leaves: Leaves, frame: Hashable, phases: Hashable) -> Leaves:
        return self._pack(rebuild(leaves, frame))

    def _pack(self, td: TensorDictBase) -> Leaves:
        """The outputs, and a message whose layout is the same whatever has a gradient.

        It holds the gradients times the batch's size; a flag for each parameter that has one; a
        flag for each rank, of which this one sets its own if it is not finite; and the size.
        """
        outputs, gradients = self.gradients(td)
        trained, size = self.trained(), td.numel()
        dtype = reduce(torch.promote_types, (p.dtype for p in trained), torch.float32)
        pieces = [
            gradients[p].reshape(-1) if p in gradients else p.new_zeros(p.numel()) for p in trained
        ]
        flat = torch.cat(pieces).to(dtype) * size
        numbers = [*(float(p in gradients) for p in trained), *[0.0] * self._ranks, size]
        tail = torch.tensor(numbers, dtype=dtype, device=flat.device)
        tail[len(trained) + self._rank] = ~all_finite(outputs)
        return outputs | {_MESSAGE: torch.cat([flat, tail])}

    def _share_and_apply(self, outputs: Leaves, *, compiled: bool) -> Leaves:
        message = outputs.pop(_MESSAGE)
        self._all_reduce(message)
        count = len(self.trained())
        flags = message[-count - self._ranks - 1 : -1].tolist()
        present, failed = tuple(map(bool, flags[:count])), flags[count:]
        if any(failed):
            raise_unless_finite(outputs)
            raise FloatingPointError(
                f"The loss or the gradient of rank {failed.index(1)} is not finite, so nothing "
                f"was updated. {ADVICE}"
            )
        if compiled:
            static = present, self.max_grad_norm, self.phases.now()
            result = self.graphs[1]({_MESSAGE: message}, *static)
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
        trained = self.trained()
        sizes = [p.numel() for p in trained]
        pieces = (message[: sum(sizes)] / message[-1]).split(sizes)
        return {
            p: piece.view(p.shape).to(p.dtype)
            for p, piece, wanted in zip(trained, pieces, present, strict=True)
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
    the batches' sizes, in one all-reduce between two compiled halves of the update. `grad_norm` is
    that of the average, and the other outputs are the rank's own. A loss that is not finite on one
    rank changes nothing on any, and raises on all.
    """

    _update_type = SharedUpdate

    def epochs(
        self, batch: TensorDictBase, size: int, epochs: int = 1, *, seq_len: int | None = None
    ) -> TensorDict:
        """As in `Learner`. A loss that standardises advantages does it over all ranks."""
        passes = minibatches(batch, size, epochs, seq_len=seq_len)
        # One key of advantages can be pooled, for a loss that is wrapped too.
        losses = [m for m in self.loss.modules() if vars(m).get("normalize_advantage")]
        pooled = pool_advantages(losses[0], passes) if len(losses) == 1 else passes
        return latest(map(self.step, pooled))
