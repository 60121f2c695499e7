"""Training a Decision Diffuser, and averaging its weights."""

import copy
from collections.abc import Mapping
from typing import ClassVar, Literal

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from rlkit._keys import Key, Path, show
from rlkit._tensordicts import holds, own_key, read
from rlkit.modules import DecisionDiffuser
from rlkit.objectives.base import LossModule, outputs
from rlkit.objectives.targets import SoftUpdate

_FOCUS_SHARE, _FOCUS_SPREAD = 0.9, 0.6


class DecisionDiffuserLoss(LossModule):
    """Decision Diffuser (Ajay et al., 2023). Gives "loss_diffusion" and "loss_inverse".

    A batch is `[*windows, model.slice_len]` transitions, as `Windows` or a `SliceSampler` draws
    them. Labels and "history" are read from a window's first step, each label from the key of its
    name. The inverse model learns from every pair of states that are a stride apart, since a
    planner that follows a plan asks it between rows too, but never from padding.

    Args:
        model: The model to train. `ema_model` is its frozen copy, which an `EMAUpdate` moves.
        condition_dropout: How often a window loses all its labels. Of several labels, each is
            also dropped on its own as often, so that each can be asked for alone.
        next_weight: The weight of the row after the present one, which decides the action.
        pins: For later rows, how often each is pinned, as in `{-1: 0.5}` for an optional goal.
        padding: For windows that outlast their episode: "hold" learns that the last state repeats,
            which is how a plan can end, and "ignore" gives those rows no weight.
        focus: Draw nine in ten noise levels log-normally around this share of the chain. By
            default they are uniform, and most are then too noisy to show a constraint's edge.
    """

    default_keys: ClassVar[dict[str, Key]] = {
        name: name for name in ("observation", "action", "history", "mask", "priority_weight")
    }
    condition_dropout: Tensor
    next_weight: Tensor
    pin_rates: Tensor

    def __init__(
        self,
        model: DecisionDiffuser,
        *,
        condition_dropout: float = 0.25,
        next_weight: float = 1.0,
        pins: Mapping[int, float] | None = None,
        padding: Literal["hold", "ignore"] | None = None,
        focus: float | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(model, DecisionDiffuser):
            raise TypeError(f"model must be a DecisionDiffuser, but got a {type(model).__name__}.")
        if padding not in ("hold", "ignore", None):
            raise ValueError(f'padding must be "hold", "ignore" or None, but got {padding!r}.')
        if focus is not None and not 0 < focus <= 1:
            raise ValueError(f"focus is a share of the chain, above 0 and up to 1, not {focus}.")
        if taken := [name for name in model.labels.sizes if name in self.default_keys]:
            raise ValueError(f"A label cannot be named {show(*taken)}, as another input is.")
        rates = (torch.arange(model.horizon) <= model.history).float()
        for row, rate in (pins or {}).items():
            if not 0 <= rate <= 1:
                raise ValueError(f"pins gives probabilities, but row {row} has {rate}.")
            rates[model.row(row)] = rate
        self.model, self.padding, self.focus = model, padding, focus
        self.ema_model = copy.deepcopy(model).requires_grad_(False).eval()
        self.register_buffer("pin_rates", rates)
        self._schedulable(condition_dropout=condition_dropout, at_most=1)
        self._schedulable(next_weight=next_weight)
        self.to(model.change_scale.device)
        vars(self)["default_keys"] = self.default_keys | {name: name for name in model.labels.sizes}
        self.set_keys(action=model.inverse.action_key)

    def target_pairs(self) -> list[tuple[nn.Module, nn.Module]]:
        return [(self.model, self.ema_model)]

    def train(self, mode: bool = True) -> "DecisionDiffuserLoss":
        super().train(mode)
        self.ema_model.eval()
        return self

    def forward(self, batch: TensorDictBase) -> TensorDict:
        model, now, stride = self.model, self.model.history, self.model.stride
        clean, states, action, real = self._window(batch)
        count, device = len(clean), clean.device

        k = self._levels(count, device)
        noise = torch.randn(clean.shape, dtype=clean.dtype, device=device)
        pinned = torch.rand((count, model.horizon), device=device) < self.pin_rates
        noisy, target = model.diffusion.add_noise(clean, k, noise)
        noisy = clean.where(pinned.unsqueeze(-1), noisy)
        level = k.to(clean.dtype) / model.diffusion.steps
        context = self._labels(batch, clean) + model.present(clean[:, now])
        predicted = model.denoiser(noisy, level, context, pinned)
        error = (predicted.to(clean.dtype) - target).square().mean(-1)[:, now + 1 :]

        counted = ~pinned[:, now + 1 :]
        if self.padding == "ignore":
            counted = counted & real[:, ::stride]
        is_next = torch.arange(error.shape[1], device=device) == 0
        weight = counted * self.next_weight.where(is_next, 1.0).to(clean.dtype)
        inputs = model.transition(states[:, :-stride], states[:, stride:])
        missed = model.inverse.loss(*inputs, action.where(real.unsqueeze(-1), 0.0))
        priority = self._optional(batch, "priority_weight")
        if priority is not None:
            error, missed = error * priority[:, :1], missed * priority[:, :1]
        return outputs(
            loss_diffusion=(weight * error).sum() / weight.sum().clamp_min(1e-8),
            loss_inverse=(real * missed).sum() / real.sum().clamp_min(1),
        )

    def _levels(self, count: int, device: torch.device) -> Tensor:
        steps = self.model.diffusion.steps
        k = torch.randint(1, steps + 1, (count,), device=device)
        if self.focus is None:
            return k
        near = steps * self.focus * (_FOCUS_SPREAD * torch.randn(count, device=device)).exp()
        focused = torch.rand(count, device=device) < _FOCUS_SHARE
        return near.round().clamp(1, steps).long().where(focused, k)

    def _window(self, batch: TensorDictBase) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The normalised rows of the plan, and the states of all steps from the present.

        Then, for each state with another a stride later, its action and whether that one is real.
        """
        model, key, stride = self.model, self.key("observation"), self.model.stride
        if not isinstance(batch, TensorDictBase):
            raise TypeError(f"{type(self).__name__} takes a TensorDict, not {type(batch)}.")
        if batch.batch_size[-1:] != (model.slice_len,):
            raise ValueError(
                f"The batch has size {tuple(batch.batch_size)}, but the model needs windows of "
                f"{model.slice_len} steps in the last dimension. Sample with "
                "slice_len=model.slice_len."
            )
        present = self._read(batch, key, model.state_dim)[:, :1]
        later = self._read(batch, ("next", *key), model.state_dim)
        states = model.states(torch.cat([present, later], 1))
        clean = states[:, ::stride]
        if model.history:
            past = self._read(
                batch, own_key(batch, self.key("history")), model.history, model.state_dim
            )
            clean = torch.cat([model.states(past[:, 0]), clean], 1)
        action = self._read(batch, self.key("action"), model.inverse.action_dim)
        mask = self._optional(batch, "mask")
        if mask is not None and self.padding is None:
            raise ValueError(
                f"The windows are padded, as {show(self.key('mask'))} shows. Say what the padding "
                'means with padding="hold" or padding="ignore".'
            )
        real = (torch.ones_like(later[..., 0]) if mask is None else mask)[:, stride - 1 :].bool()
        return clean, states, action[:, : real.shape[1]].to(clean.dtype), real

    def _labels(self, batch: TensorDictBase, like: Tensor) -> Tensor:
        """The embedding of the labels that dropout leaves."""
        model, sizes = self.model, self.model.labels.sizes
        values = [like.new_zeros(len(like), 0)]
        for name, size in sizes.items():
            label = self._read(batch, own_key(batch, self.key(name)), size)
            values.append(model.scale_label(name, label[:, 0]))
        kept = torch.rand((len(like), 1 + len(sizes)), device=like.device) >= self.condition_dropout
        given = kept[:, :1] & kept[:, 1:] if len(sizes) > 1 else kept[:, :1]
        return model.labels(torch.cat(values, -1), given)

    def _optional(self, batch: TensorDictBase, name: str) -> Tensor | None:
        """One number per step, if the entry is there. Once renamed, it must be."""
        key = self.key(name)
        if key != (name,):
            return self._read(batch, key)
        key = own_key(batch, key)
        return self._read(batch, key) if holds(batch, key) else None

    def _read(self, batch: TensorDictBase, key: Path, *tail: int) -> Tensor:
        value, shape = read(batch, key), (*batch.batch_size, *tail)
        if value.shape != shape:
            raise ValueError(
                f"{show(key)} has shape {tuple(value.shape)}, but the batch and the model need "
                f"{shape}."
            )
        return value.detach().reshape(-1, self.model.slice_len, *tail)


class EMAUpdate(SoftUpdate):
    """An exponential moving average of the weights after each update, as a `target_updater`.

    It is corrected for its start as Adam's moments are, so the initial weights never count and no
    warm-up is needed.
    """

    decay: Tensor
    total: Tensor

    def __init__(self, loss: LossModule, *, decay: float = 0.995) -> None:
        super().__init__(loss, tau=1.0)
        if not 0 <= decay < 1:
            raise ValueError(f"decay must be at least 0 and below 1, but got {decay}.")
        self._schedulable(decay=decay, at_most=1)
        self.register_buffer("total", torch.zeros(()))
        self._join_targets()

    def _move(self) -> None:
        self.tau.copy_(self.total.mul_(self.decay).add_(1).reciprocal())
        super()._move()
