"""`DataParallelLearner`: one update on the batches of all ranks."""

from collections.abc import Hashable, Sequence
from functools import reduce
from typing import Any, Literal

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torch import distributed as dist
from torch.optim import Optimizer

from rlkit._tensordicts import Leaves, rebuild
from rlkit.data.batching import Stack, minibatches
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
from rlkit.training.learner.checks import ADVICE, NORM, raise_unless_finite, terms_of
from rlkit.training.learner.learner import _FINITE, Learner

_MESSAGE = ("_message",)


class DataParallelLearner(Learner):
    """A `Learner` of which every rank of a `torch.distributed` job has one.

    It takes the same arguments, and starts by giving every rank the weights and buffers of rank 0.
    All ranks call `step` equally often, each on its own batch. Gradients are averaged, weighted by
    the batches' sizes, in one all-reduce between two compiled halves of the update. `grad_norm` is
    that of the average, and the other outputs are the rank's own. A loss that is not finite on one
    rank changes nothing on any, and raises on all.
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
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError(
                "DataParallelLearner needs a process group. Start the program with torchrun and "
                "call torch.distributed.init_process_group(), or use a Learner."
            )
        options: dict[str, Any] = {"compile": compile, "cudagraph": cudagraph}
        super().__init__(
            loss, optimizer, max_grad_norm=max_grad_norm, target_updater=target_updater, **options
        )
        self._rank, self._ranks = rank(), world_size()
        self._all_reduce = AllReduce()
        self._graph = Graph(
            self._first_half, watch=[loss, self._groups], name="the learner's gradients", **options
        )
        self._second_graph = Graph(
            self._second_half,
            watch=[target_updater, self._groups, self._adams],
            name="the learner's optimiser step",
            commit=_FINITE,
            **options,
        )
        self._copy_first_rank()

    @property
    def compile_seconds(self) -> float:
        """The time spent on tracing, compiling and checking."""
        return self._graph.compile_seconds + self._second_graph.compile_seconds

    @property
    def compiled(self) -> bool:
        """Whether updates have run as compiled code, and still do."""
        return self._graph.compiled and not self._second_graph.eager

    @property
    def captured(self) -> bool:
        """Whether both halves run as CUDA graphs."""
        return self._graph.captured and self._second_graph.captured

    def epochs(
        self, batch: TensorDictBase, size: int, epochs: int = 1, *, seq_len: int | None = None
    ) -> TensorDict:
        """As in `Learner`. A loss that standardises advantages does it over all ranks."""
        passes = minibatches(batch, size, epochs, seq_len=seq_len)
        pooled = getattr(self.loss, "normalize_advantage", False)
        for minibatch in pool_advantages(self.loss, passes) if pooled else passes:
            outputs = self.step(minibatch)
        return outputs

    def _steps(self, stack: Stack) -> TensorDict:
        return [self.step(batch) for batch in stack.unstacked()][-1]  # Ranks meet in each.

    def _copy_first_rank(self) -> None:
        stepped = (p for each in self._optimizers for g in each.param_groups for p in g["params"])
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

    def _eager_step(self, td: TensorDictBase, plain: list[bool]) -> Leaves:
        with self._buffers_guarded():
            return self._share_and_apply(self._pack(td), plain, compiled=False)

    def _compiled_step(self, leaves: Leaves, frame: Hashable, plain: list[bool]) -> Leaves:
        with self._buffers_guarded():
            outputs = self._graph(leaves, frame, getattr(self.loss, "phase", None))
            return self._share_and_apply(outputs, plain, compiled=all(plain))

    def _first_half(self, leaves: Leaves, frame: Hashable, phase: Hashable) -> Leaves:
        return self._pack(rebuild(leaves, frame))

    def _pack(self, td: TensorDictBase) -> Leaves:
        """The outputs, and a message whose layout is the same whatever has a gradient.

        It holds the gradients times the batch's size; a flag for each parameter that has one; a
        flag for each rank, of which this one sets its own if it is not finite; and the size.
        """
        outputs, gradients = self._gradients(td)
        trained, size = self._trained(), td.numel()
        dtype = reduce(torch.promote_types, (p.dtype for p in trained), torch.float32)
        pieces = [
            gradients[p].reshape(-1) if p in gradients else p.new_zeros(p.numel()) for p in trained
        ]
        flat = torch.cat(pieces).to(dtype) * size
        numbers = [*(float(p in gradients) for p in trained), *[0.0] * self._ranks, size]
        tail = torch.tensor(numbers, dtype=dtype, device=flat.device)
        terms = torch.stack([outputs[key] for key in (*terms_of(outputs), NORM)])
        tail[len(trained) + self._rank] = ~terms.isfinite().all()
        return outputs | {_MESSAGE: torch.cat([flat, tail])}

    def _share_and_apply(self, outputs: Leaves, plain: list[bool], *, compiled: bool) -> Leaves:
        message = outputs.pop(_MESSAGE)
        self._all_reduce(message)
        count = len(self._trained())
        flags = message[-count - self._ranks - 1 : -1].tolist()
        present, failed = tuple(map(bool, flags[:count])), flags[count:]
        if any(failed):
            raise_unless_finite(outputs)
            raise FloatingPointError(
                f"The loss or the gradient of rank {failed.index(1)} is not finite, so nothing "
                f"was updated. {ADVICE}"
            )
        if compiled:
            phase = getattr(self.loss, "phase", None)
            result = self._second_graph({_MESSAGE: message}, present, self.max_grad_norm, phase)
            outputs[NORM] = result[NORM]
            if not result[_FINITE]:  # Finite gradients may have a sum that is not.
                raise_unless_finite(outputs)
            return outputs
        gradients = self._unpack(message, present)
        outputs[NORM] = gradient_norm(list(gradients.values()))
        raise_unless_finite(outputs)
        self._apply(gradients, float(outputs[NORM]), plain)
        return outputs

    def _unpack(self, message: Tensor, present: tuple[bool, ...]) -> Gradients:
        trained = self._trained()
        sizes = [p.numel() for p in trained]
        pieces = (message[: sum(sizes)] / message[-1]).split(sizes)
        return {
            p: piece.view(p.shape).to(p.dtype)
            for p, piece, wanted in zip(trained, pieces, present, strict=True)
            if wanted
        }

    def _second_half(
        self, leaves: Leaves, present: tuple[bool, ...], limit: float | None, phase: Hashable
    ) -> Leaves:
        gradients = self._unpack(leaves[_MESSAGE], present)
        norm = gradient_norm(list(gradients.values()))
        self._traceable_apply(gradients, norm, limit)
        return {NORM: norm, _FINITE: norm.isfinite()}
