"""Take the steps of a user's Adam or AdamW: as traceable maths, or eagerly in one fused call."""

from collections.abc import Mapping
from operator import is_
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.nn.utils import get_total_norm
from torch.optim import Optimizer
from torch.optim.adam import adam

from rlkit._devices import held
from rlkit._torch import mark_stepped, steps_plainly
from rlkit._tracing import is_tracing
from rlkit.graphs.layout import dense_strides, with_strides

Gradients = Mapping[Tensor, Tensor]
"""Gradients by their parameter."""


def gradient_norm(gradients: list[Tensor]) -> Tensor:
    """The Euclidean norm of all the gradients together."""
    if is_tracing():  # These fuse with the steps that make the gradients.
        return torch.stack([gradient.square().sum() for gradient in gradients]).sum().sqrt()
    return get_total_norm(gradients)


class AdamStep:
    """Steps an optimiser, whose state stays in it and in torch's own format.

    Call `refresh` before each step. What a scheduler may change goes into a tensor then, so that
    a graph that watches this object follows it without being traced again.
    """

    _graph_ignore = ("optimizer", "_numbers", "_state", "_new", "_frozen")

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self._moments: list[Any] = []  # the values of `_state`, which are quicker to guard so
        self._new: list[Tensor] = []  # the parameters whose state the last `refresh` created
        self._frozen: list[Tensor] = []  # those that have no state
        self._state: Any = None
        # Each group's parameters, amsgrad, maximize, decoupled decay, and whether it decays at all.
        self._groups: list[tuple[list[Tensor], bool, bool, bool, bool]] = []
        self._table = torch.empty(0)  # [group, (lr, beta1, beta2, eps, weight decay)]
        self._numbers: list[list[Any]] = []  # what the table holds, so that only changes are sent

    def applies(self) -> bool:
        """Whether `optimizer.step()` would be plain Adam, with nothing added by the user."""
        optimizer = self.optimizer
        return type(optimizer) in (torch.optim.Adam, torch.optim.AdamW) and steps_plainly(optimizer)

    def refresh(self) -> None:
        """Catch up with schedulers, `load_state_dict` and `add_param_group`."""
        groups, state = self.optimizer.param_groups, self.optimizer.state
        kinds = [
            (
                group["params"],
                group["amsgrad"],
                group["maximize"],
                group["decoupled_weight_decay"],
                isinstance(group["weight_decay"], Tensor) or group["weight_decay"] != 0,
            )
            for group in groups
        ]
        same = len(kinds) == len(self._groups) and all(
            new[0] is old[0] and new[1:] == old[1:]
            for new, old in zip(kinds, self._groups, strict=True)
        )
        self._new = []
        same = same and state is self._state and len(state) == len(self._moments)
        same = same and not any(parameter.requires_grad for parameter in self._frozen)
        if not (same and all(map(is_, state.values(), self._moments))):
            self._state, self._groups = state, kinds
            for parameters, amsgrad, *_ in kinds:
                for parameter in parameters:
                    if parameter in state or parameter.requires_grad:
                        self._new += [] if parameter in state else [parameter]
                        self._prepare(parameter, amsgrad)
            self._moments = list(state.values())
            self._frozen = [p for parameters, *_ in kinds for p in parameters if p not in state]
            device = next((p.device for kind in kinds for p in kind[0]), None)
            self._table = torch.zeros(
                len(groups), 5, dtype=held(torch.float64, device), device=device
            )
            self._numbers = [[None] * 5 for _ in groups]
        for row, group in enumerate(groups):
            numbers = self._numbers[row]
            for i, value in enumerate(
                (group["lr"], *group["betas"], group["eps"], group["weight_decay"])
            ):
                if isinstance(value, Tensor):
                    self._table[row, i].copy_(value.reshape(()))
                    numbers[i] = None
                elif value != numbers[i]:
                    self._table[row, i].fill_(value)  # Unlike a copy, this never waits for a GPU.
                    numbers[i] = value
        mark_stepped(self.optimizer)

    def discard_unused(self) -> None:
        """After a step that failed, remove the blank state that was made for it."""
        for parameter in self._new:
            if not self._state[parameter]["step"]:
                del self._state[parameter]
        self._new = []

    def _prepare(self, parameter: Tensor, amsgrad: bool) -> dict[str, Tensor]:
        if parameter.is_complex():
            raise TypeError("Complex parameters are not supported: store real and imaginary parts.")
        state = self._state[parameter]
        step = torch.as_tensor(state.get("step", 0.0), dtype=torch.float32, device=parameter.device)
        state["step"] = step
        names = ["exp_avg", "exp_avg_sq"]
        if amsgrad:
            names.append("max_exp_avg_sq")
        for name in names:
            moment = state[name] if name in state else torch.zeros_like(parameter)
            state[name] = with_strides(moment, dense_strides(parameter))
        return state

    def _select(self, parameters: list[Tensor], gradients: Gradients, amsgrad: bool) -> Any:
        """The parameters that have a gradient, those gradients, and their states."""
        found = [(p, g) for p in parameters if (g := gradients.get(p)) is not None]
        states = [self._state.get(p) or self._prepare(p, amsgrad) for p, _ in found]
        return [p for p, _ in found], [g for _, g in found], states

    @torch.no_grad()
    def traceable(self, gradients: Gradients) -> None:
        """One step in plain tensor maths (Kingma and Ba, 2015), with no value read on the host."""
        for row, (group, amsgrad, maximize, decoupled, decays) in enumerate(self._groups):
            parameters, grads, states = self._select(group, gradients, amsgrad)
            if not parameters:
                continue
            lr, beta1, beta2, eps, decay = self._table[row].unbind()
            steps = torch.stack([state["step"].add_(1) for state in states]).to(lr.dtype)
            sizes, corrections = lr / (1 - beta1**steps), (1 - beta2**steps).rsqrt()
            # A row per parameter, worked out in float64 once and not in every loop over weights.
            shared = [1 - beta1, beta2, 1 - beta2, eps, 1 - lr * decay if decoupled else decay]
            table = torch.stack([sizes, corrections, *(x.expand_as(steps) for x in shared)])
            tables = {dtype: table.to(dtype) for dtype in (torch.float32, table.dtype)}
            for i, (p, grad, state) in enumerate(zip(parameters, grads, states, strict=True)):
                numbers = tables.get(p.dtype, tables[torch.float32])
                size, correction = numbers[0, i], numbers[1, i]
                if i == 0 or p.dtype != parameters[i - 1].dtype:
                    gain1, keep2, gain2, floor, shrink = numbers[2:, 0].unbind()
                grad = -grad if maximize else grad
                if decays and decoupled:
                    p.mul_(shrink)
                elif decays:
                    grad = grad + shrink * p
                mean = state["exp_avg"].add_(gain1 * (grad - state["exp_avg"]))
                square = state["exp_avg_sq"].mul_(keep2).add_(gain2 * grad * grad)
                if amsgrad:
                    square = state["max_exp_avg_sq"].clamp_(min=square)
                p.sub_(size * mean / (square.sqrt() * correction + floor))

    @torch.no_grad()
    def fused(self, gradients: Gradients) -> None:
        """The same step through torch's fused kernel."""
        # The kernel walks through memory and takes no notice of strides.
        if not all(map(Tensor.is_contiguous, gradients)):
            self.traceable(gradients)
            return
        for group in self.optimizer.param_groups:
            parameters, grads, states = self._select(group["params"], gradients, group["amsgrad"])
            largest = "max_exp_avg_sq" if group["amsgrad"] else None
            names = "exp_avg", "exp_avg_sq", largest, "step"
            columns: list[Any] = [[s[name] for s in states] if name else [] for name in names]
            options: dict[str, Any] = {"fused": True}
            options |= {n: group[n] for n in ("amsgrad", "maximize", "decoupled_weight_decay")}
            options |= {n: float(group[n]) for n in ("lr", "weight_decay", "eps")}
            options |= {"beta1": float(group["betas"][0]), "beta2": float(group["betas"][1])}
            adam(parameters, [g.contiguous() for g in grads], *columns, **options)
            increment_version(parameters)
