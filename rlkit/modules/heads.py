"""From a net's output to a distribution, for each kind of action spec."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rlkit._keys import KeyPath, show
from rlkit.modules.actions import ActionBounds, is_continuous
from rlkit.modules.distributions import Distribution, MaskedCategorical, Normal, TanhNormal
from rlkit.specs import Binary, Categorical, MultiCategorical, OneHot, Spec

_NAMES: dict[object, str] = {
    Normal: "normal",
    TanhNormal: "tanh_normal",
    MaskedCategorical: "categorical",
    torch.distributions.Normal: "normal",
    torch.distributions.Categorical: "categorical",
}


class Head(nn.Module):
    """From a piece of a net's output, and of the mask, to the distribution of one action key.

    It takes `width` numbers, which `layout` puts into words, and `choices` mask entries. An actor
    writes its `extras` beside the action, and its `params` on request.
    """

    width: int
    layout: str
    choices: int = 0
    extras: tuple[str, ...] = ()
    params: tuple[str, ...] = ("logits",)


class GaussianHead(Head):
    """Means, then log-stds unless those are learned apart from the state."""

    def __init__(
        self,
        event: torch.Size,
        bounds: ActionBounds | None,
        log_std_init: float | None,
        log_std_range: tuple[float, float],
    ) -> None:
        super().__init__()
        self.event, self.bounds, self.log_std_range = event, bounds, log_std_range
        self.params, self.extras = ("loc", "scale"), () if bounds is None else ("pre_tanh",)
        self.log_std_init, size = log_std_init, event.numel()
        if log_std_init is None:
            self.log_std, self.width = None, 2 * size
            self.layout = f"{size} means, then {size} log-stds; with log_std_init=, means only"
        else:
            self.log_std, self.width = nn.Parameter(torch.full(event, float(log_std_init))), size
            self.layout = f"{size} means; without log_std_init=, log-stds too"

    def reset_parameters(self) -> None:
        if self.log_std is not None and self.log_std_init is not None:
            nn.init.constant_(self.log_std, self.log_std_init)

    def forward(self, params: Tensor, mask: Tensor | None) -> Distribution:
        log_std: Tensor | None = self.log_std
        if log_std is None:
            params, raw = params.chunk(2, -1)
            log_std = self._shaped(raw).clamp(*self.log_std_range)
        loc, scale, dims, bounds = self._shaped(params), log_std.exp(), len(self.event), self.bounds
        if bounds is None:
            return Normal(loc, scale, event_dims=dims, log_scale=log_std)
        return TanhNormal(loc, scale, bounds.low, bounds.high, event_dims=dims, log_scale=log_std)

    def _shaped(self, flat: Tensor) -> Tensor:
        return flat if len(self.event) == 1 else flat.reshape(flat.shape[:-1] + self.event)


class CustomHead(Head):
    """A piece of the output for each parameter of a user's distribution."""

    params = ()

    def __init__(self, kind: Any, size: int, bounds: ActionBounds) -> None:
        super().__init__()
        self.kind, self.bounds, self.width = kind, bounds, kind.num_params * size
        self.layout = f"{size} for each of the {kind.num_params} parameters of {kind.__name__}"

    def forward(self, params: Tensor, mask: Tensor | None) -> Distribution:
        pieces = params.chunk(self.kind.num_params, -1)
        return self.kind(*pieces, self.bounds.low, self.bounds.high)


class CategoricalHead(Head):
    """`n` logits for each element of the action."""

    def __init__(self, event: torch.Size, n: int, dtype: torch.dtype, one_hot: bool) -> None:
        super().__init__()
        self.event, self.n, self.dtype, self.one_hot = event, n, dtype, one_hot
        self.width = self.choices = event.numel() * n
        self.layout = f"{self.width} logits"

    def forward(self, params: Tensor, mask: Tensor | None) -> Distribution:
        if self.event:
            params = params.unflatten(-1, (*self.event, self.n))
            mask = None if mask is None else mask.reshape(params.shape)
        return MaskedCategorical(
            params, mask, event_dims=len(self.event), one_hot=self.one_hot, dtype=self.dtype
        )


class MultiCategoricalHead(Head):
    """The logits of each element in turn. They are padded to one length, and the padding masked."""

    columns: Tensor
    real: Tensor

    def __init__(self, nvec: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self.width = self.choices = int(nvec.sum())
        self.layout = f"logits for {nvec.flatten().tolist()} choices in turn"
        real = torch.arange(int(nvec.max())) < nvec.unsqueeze(-1)
        columns = real.flatten().cumsum(0).reshape(real.shape) - 1
        self.register_buffer("real", real, persistent=False)
        self.register_buffer("columns", columns, persistent=False)

    def forward(self, params: Tensor, mask: Tensor | None) -> Distribution:
        # The padding lies below masked logits, so that even an all-false mask gives a real choice.
        logits = params if mask is None else params.where(mask, -1e8)
        return MaskedCategorical(
            logits[..., self.columns], self.real, event_dims=self.real.ndim - 1, dtype=self.dtype
        )


class BinaryHead(Head):
    """The log-odds of a one, for each element. A mask has an entry for its 0 and one for its 1."""

    def __init__(self, event: torch.Size, dtype: torch.dtype) -> None:
        super().__init__()
        self.event, self.dtype, self.width = event, dtype, event.numel()
        self.layout, self.choices = f"{self.width} log-odds", 2 * self.width

    def forward(self, params: Tensor, mask: Tensor | None) -> Distribution:
        logits = F.pad(params.reshape(*params.shape[:-1], *self.event, 1), (1, 0))
        mask = None if mask is None else mask.reshape(logits.shape)
        return MaskedCategorical(logits, mask, event_dims=len(self.event), dtype=self.dtype)


def distribution_kind(distribution: str | type | None) -> str | type | None:
    """The name of a built-in distribution, however it was given, or a user's class."""
    kind = _NAMES.get(distribution, distribution)
    if kind is None or (isinstance(kind, str) and kind in _NAMES.values()):
        return kind
    if isinstance(kind, type) and issubclass(kind, Distribution) and kind.num_params:
        return kind
    raise ValueError(
        'distribution must be "normal", "tanh_normal", "categorical" or a subclass of '
        f"rlkit.modules.Distribution that sets num_params, but got {distribution!r}."
    )


def make_head(
    key: KeyPath,
    spec: Spec,
    group_dims: int,
    kind: str | type | None,
    log_std_init: float | None,
    log_std_range: tuple[float, float],
) -> Head:
    """The head that suits `spec`, whose first `group_dims` dimensions count agents."""
    event = spec.shape[group_dims:]
    if is_continuous(spec):
        limits = ActionBounds(spec)
        if isinstance(kind, type):
            if len(event) != 1:
                raise TypeError(
                    f"{kind.__name__} needs an action that is a vector, but {show(key)} is {spec}. "
                    "Give the spec one dimension."
                )
            return CustomHead(kind, event[0], limits)
        bounds = limits if limits.finite and kind != "normal" else None
        if bounds is None and kind == "tanh_normal":
            raise TypeError(f"tanh_normal needs finite bounds, but {show(key)} is {spec}.")
        if bounds is not None and (bounds.low == bounds.high).any():
            raise ValueError(
                f"A tanh-Normal has no density where low equals high, as in {show(key)}: {spec}. "
                'Pass distribution="normal" and clip the actions.'
            )
        return GaussianHead(event, bounds, log_std_init, log_std_range)
    if isinstance(spec, Categorical):
        return CategoricalHead(event, spec.n, spec.dtype, one_hot=False)
    if isinstance(spec, OneHot):
        return CategoricalHead(event[:-1], spec.n, spec.dtype, one_hot=True)
    if isinstance(spec, Binary):
        return BinaryHead(event, spec.dtype)
    if isinstance(spec, MultiCategorical):
        nvec = spec.nvec[(0,) * group_dims]
        if (spec.nvec != nvec).any():
            raise ValueError(f"Agents that share a net need equal choices, but got {spec}.")
        return MultiCategoricalHead(nvec, spec.dtype)
    raise TypeError(
        f"No distribution suits {show(key)}, which is {spec}. "
        "Describe whole numbers with Categorical or MultiCategorical."
    )
