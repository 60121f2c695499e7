"""Training a Decision Diffuser."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from rlkit.modules import DecisionDiffuser
from rlkit.objectives.base import LossModule
from rlkit.objectives.rows import Rows

_FOCUS_SHARE = 0.9  # Of the noise levels, how many are drawn around `focus`.
_FOCUS_SPREAD = 0.6  # The standard deviation of their logarithm.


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

    default_keys: ClassVar[dict[str, Any]] = {
        name: name for name in ("observation", "action", "history", "mask", "priority_weight")
    }
    model: DecisionDiffuser
    ema_model: DecisionDiffuser
    padding: str | None
    focus: float | None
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
        if taken := [name for name in model.labels.sizes if name in self.default_keys]:
            raise ValueError(f'A label cannot be named "{taken[0]}", as another input is.')
        rates = (torch.arange(model.horizon) <= model.history).float()
        for row, rate in (pins or {}).items():
            if not 0 <= rate <= 1:
                raise ValueError(f"pins gives probabilities, but row {row} has {rate}.")
            rates[model.row(row)] = rate
        self.add_networks(model=model)
        self.add_targets("model", prefix="ema_")
        self.register_constants(pins=pins)
        self.register_option("padding", padding, ["hold", "ignore", None])
        self.register_option("focus", focus, _optional_share)
        self.register_buffer("pin_rates", rates)
        self.register_settings(condition_dropout=condition_dropout, at_most=1)
        self.register_settings(next_weight=next_weight)
        self.to(model.change_scale.device)
        vars(self)["default_keys"] = self.default_keys | {name: name for name in model.labels.sizes}
        self.set_keys(action=model.inverse.action_key)

    def forward(self, batch: TensorDictBase) -> TensorDict:
        model, now, stride = self.model, self.model.history, self.model.stride
        rows = Rows(self, batch, names=())
        clean, states, action, real = self._window(rows)
        count, device = len(clean), clean.device

        k = self._levels(count, device)
        noise = torch.randn(clean.shape, dtype=clean.dtype, device=device)
        pinned = torch.rand((count, model.horizon), device=device) < self.pin_rates
        noisy, target = model.diffusion.add_noise(clean, k, noise)
        noisy = clean.where(pinned.unsqueeze(-1), noisy)
        level = k.to(clean.dtype) / model.diffusion.steps
        context = self._labels(rows, clean) + model.present(clean[:, now])
        predicted = model.denoiser(noisy, level, context, pinned)
        error = (predicted.to(clean.dtype) - target).square().mean(-1)[:, now + 1 :]

        counted = ~pinned[:, now + 1 :]
        if self.padding == "ignore":
            counted = counted & real[:, ::stride]
        is_next = torch.arange(error.shape[1], device=device) == 0
        weight = counted * self.next_weight.where(is_next, 1.0).to(clean.dtype)
        inputs = model.transition(states[:, :-stride], states[:, stride:])
        missed = model.inverse.loss(*inputs, action.where(real.unsqueeze(-1), 0.0))
        priority = self._optional(rows, "priority_weight")
        if priority is not None:
            error, missed = error * priority[:, :1], missed * priority[:, :1]
        return self.outputs(
            rows,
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

    def _window(self, rows: Rows) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The normalised rows of the plan, and the states of all steps from the present.

        Then, for each state with another a stride later, its action and whether that one is real.
        """
        model, key, stride = self.model, self.key("observation"), self.model.stride
        if rows.shape[-1:] != (model.slice_len,):
            raise ValueError(
                f"The batch has size {tuple(rows.shape)}, but the model needs windows of "
                f"{model.slice_len} steps in the last dimension. Sample with "
                "slice_len=model.slice_len."
            )
        present = self._read(rows, key, model.state_dim)[:, :1]
        later = self._read(rows, ("next", *key), model.state_dim)
        states = model.states(torch.cat([present, later], 1))
        clean = states[:, ::stride]
        if model.history:
            past = self._read(rows, rows.key("history"), model.history, model.state_dim)
            clean = torch.cat([model.states(past[:, 0]), clean], 1)
        action = self._read(rows, self.key("action"), model.inverse.action_dim)
        mask = self._optional(rows, "mask")
        if mask is not None and self.padding is None:
            raise ValueError(
                "The windows are padded, as their mask shows. Say what the padding means with "
                'padding="hold" or padding="ignore".'
            )
        real = (torch.ones_like(later[..., 0]) if mask is None else mask)[:, stride - 1 :].bool()
        return clean, states, action[:, : real.shape[1]].to(clean.dtype), real

    def _labels(self, rows: Rows, like: Tensor) -> Tensor:
        """The embedding of the labels that dropout leaves."""
        model, sizes = self.model, self.model.labels.sizes
        values = [like.new_zeros(len(like), 0)]
        for name, size in sizes.items():
            label = self._read(rows, rows.locate(self.key(name)), size)
            values.append(model.scale_label(name, label[:, 0]))
        kept = torch.rand((len(like), 1 + len(sizes)), device=like.device) >= self.condition_dropout
        given = kept[:, :1] & kept[:, 1:] if len(sizes) > 1 else kept[:, :1]
        return model.labels(torch.cat(values, -1), given)

    def _optional(self, rows: Rows, name: str) -> Tensor | None:
        """One number per step, if the entry is there."""
        return None if rows.optional(name) is None else self._read(rows, rows.key(name))

    def _read(self, rows: Rows, key: tuple[str, ...], *tail: int) -> Tensor:
        """The entry at `key` as `[windows, steps, *tail]`."""
        value = rows.check_shape(rows.get(key), key, *tail)
        return value.detach().reshape(-1, self.model.slice_len, *tail)


def _optional_share(name: str, value: float | None) -> float | None:
    if value is not None and not 0 < value <= 1:
        raise ValueError(f"{name} is a share of the chain, above 0 and up to 1, not {value}.")
    return value
