"""Policies: a net, and the action spec that says what its output means."""

import math
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import InteractionType, interaction_type
from torch import Tensor, nn
from torch.nn import functional as F

from rlkit._keys import Key, KeyPath, show
from rlkit._tensordicts import own_key, read
from rlkit.modules.actions import (
    ActionBounds,
    MaskKey,
    action_leaves,
    common_group,
    is_continuous,
    single_action,
    suffixed,
)
from rlkit.modules.distributions import (
    Distribution,
    Joint,
    MaskedCategorical,
    Normal,
    TanhNormal,
    squash,
    total,
)
from rlkit.modules.networks import Keys, Operator, store
from rlkit.specs import Binary, Categorical, Composite, MultiCategorical, OneHot, Spec

_NAMES: dict[object, str] = {
    Normal: "normal",
    TanhNormal: "tanh_normal",
    MaskedCategorical: "categorical",
    torch.distributions.Normal: "normal",
    torch.distributions.Categorical: "categorical",
}


def is_sampling() -> bool:
    """Whether tensordict's interaction type asks for random actions."""
    return interaction_type() == InteractionType.RANDOM


class Actor(Operator):
    """A deterministic policy for continuous actions. A tanh keeps them within finite bounds.

    `action_key` renames the action of a leaf spec, or picks one from a `Composite`.

    >>> from tensordict import TensorDict
    >>> from rlkit.modules import MLP
    >>> from rlkit.specs import Bounded
    >>> actor = Actor(MLP(3, 1), Bounded(-2.0, 2.0, (1,)))
    >>> actor(TensorDict(observation=torch.zeros(8, 3), batch_size=[8]))["action"].shape
    torch.Size([8, 1])
    """

    spec: Spec | Composite

    def __init__(
        self,
        net: nn.Module,
        spec: Spec | Composite,
        *,
        in_keys: Keys | None = None,
        action_key: Key | None = None,
    ) -> None:
        key, leaf, group = single_action(self, spec, action_key)
        if not is_continuous(leaf):
            raise TypeError(
                f"Actor needs a continuous action, but {show(key)} is {leaf}. "
                "Use StochasticActor or QValueActor."
            )
        super().__init__(net, in_keys, [key])
        self.register_constants(spec=spec, action_key=action_key)
        self.action_keys, self.group_shape = [key], group
        self._event = leaf.shape[len(group) :]
        self.bounds = ActionBounds(leaf)

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        action, bounds = self._run(td), self.bounds
        self._check_output(action, self.group_shape, self._event.numel(), "one number per element")
        if len(self._event) != 1:
            action = action.reshape(action.shape[:-1] + self._event)
        limit = squash if bounds.finite else torch.clamp
        action = limit(action.to(bounds.low.dtype), bounds.low, bounds.high)
        return store(td, self.action_keys[0], action)


class StochasticActor(Operator):
    """A policy that samples under the `RANDOM` interaction type and takes the mode otherwise.

    It writes the action and, beside it, "action_log_prob" of shape `[*batch]`. A tanh-Normal adds
    "action_pre_tanh", from which losses score the action exactly even where the tanh saturated.

    Args:
        net: Gives logits for a discrete action; means and then log-stds for a continuous one.
            For several actions it gives their parameters in the order of the spec.
        spec: The action's spec, or a `Composite` that holds the actions of one group.
        distribution: "tanh_normal" (the default within finite bounds), "normal", "categorical", or
            for continuous actions a subclass of `Distribution`.
        in_keys: The net's inputs, by default `["observation"]`.
        action_key: Renames the action of a leaf spec, or picks an action or group of a `Composite`.
        log_std_init: Learn log-stds that ignore the state, from this value. The net gives means.
        log_std_range: The limits of log-stds that come from the net.
        action_mask_key: A boolean entry with one element per logit. By default "action_mask",
            beside the action, is used whenever it is present.
        return_params: Also write "action_loc" and "action_scale", or "action_logits", from which
            `KLPENPPOLoss` gets an exact KL divergence.

    >>> from tensordict import TensorDict
    >>> from rlkit.modules import MLP
    >>> from rlkit.specs import Categorical
    >>> actor = StochasticActor(MLP(4, 2), Categorical(2))
    >>> actor(TensorDict(observation=torch.zeros(8, 4), batch_size=[8]))["action_log_prob"].shape
    torch.Size([8])
    """

    spec: Spec | Composite
    action_key: Key | None
    return_params: bool

    def __init__(
        self,
        net: nn.Module,
        spec: Spec | Composite,
        distribution: str | type | None = None,
        *,
        in_keys: Keys | None = None,
        action_key: Key | None = None,
        log_std_init: float | None = None,
        log_std_range: tuple[float, float] = (-20.0, 2.0),
        action_mask_key: Key | None = None,
        return_params: bool = False,
    ) -> None:
        leaves, group = action_leaves(spec, action_key)
        kind, keys = _distribution_kind(distribution), list(leaves)
        _check_suits(kind, spec, list(leaves.values()), log_std_init, return_params)
        if not log_std_range[0] <= log_std_range[1] or not math.isfinite(log_std_init or 0):
            raise ValueError(
                "log_std_range must be (lowest, highest) and log_std_init finite, but got "
                f"{log_std_range} and {log_std_init}."
            )
        heads = [
            _make_head(key, leaf, len(group), kind, log_std_init, log_std_range)
            for key, leaf in leaves.items()
        ]
        stem = keys[0] if len(keys) == 1 else (*common_group(keys), "action")
        log_prob_key, mask = suffixed(stem, "_log_prob"), MaskKey(stem, action_mask_key)
        extras = [
            suffixed(key, f"_{name}")
            for key, head in zip(keys, heads, strict=True)
            for name in (*head.extras, *(head.params if return_params else ()))
        ]
        super().__init__(net, in_keys, [*keys, log_prob_key, *extras], mask.in_keys)
        self.action_keys, self.group_shape = keys, group
        self.log_prob_key, self.mask = log_prob_key, mask
        self.heads = nn.ModuleList(heads)
        self._pre_tanh_keys = {key: suffixed(key, "_pre_tanh") for key in keys}
        self._widths = [head.width for head in heads]
        self._choices = [head.choices for head in heads]
        self._layout = "; ".join(head.layout for head in heads)
        if action_mask_key is not None and not any(self._choices):
            raise TypeError(f"action_mask_key needs a categorical action, but got {spec}.")
        self.register_constants(
            spec=spec,
            distribution=distribution,
            action_key=action_key,
            log_std_init=log_std_init,
            log_std_range=log_std_range,
            action_mask_key=action_mask_key,
            return_params=return_params,
        )

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        random, log_probs = is_sampling(), []
        for key, part in self._parts(self.get_dist(td)):
            if isinstance(part, TanhNormal):
                action, log_prob, pre_tanh = part.draw_with_pre_tanh(random)
                store(td, self._pre_tanh_keys[key], pre_tanh)
            else:
                action, log_prob = part.draw(random)
            store(td, key, action)
            if self.return_params:
                for name, param in _params(part).items():
                    store(td, suffixed(key, f"_{name}"), param)
            log_probs.append(log_prob)
        return store(td, self.log_prob_key, total(log_probs))

    def get_dist(self, td: TensorDictBase) -> Distribution:
        """The distribution over actions. `td` is left alone."""
        params, mask = self._run(td), None
        self._check_output(params, self.group_shape, sum(self._widths), self._layout)
        if any(self._choices):
            mask = self.mask.read(td, (*params.shape[:-1], sum(self._choices)))
        if len(self._widths) == 1:
            return next(iter(self.heads))(params, mask)
        masks = [None] * len(self._widths) if mask is None else mask.split(self._choices, -1)
        split = params.split(self._widths, -1)
        pieces = zip(self.action_keys, self.heads, split, masks, strict=True)
        return Joint({key: head(piece, mask) for key, head, piece, mask in pieces})

    def score(self, dist: Distribution, td: TensorDictBase, key: Key | None = None) -> Tensor:
        """The log-probability under `dist` of the actions in `td`, or of a lone one at `key`."""
        log_probs = []
        for path, part in self._parts(dist):
            action = read(td, path if key is None or isinstance(dist, Joint) else key)
            if isinstance(part, TanhNormal):
                pre_tanh = td.get(own_key(td, self._pre_tanh_keys[path]), None)
                log_probs.append(part.log_prob(action, pre_tanh))
            else:
                log_probs.append(part.log_prob(action))
        return total(log_probs)

    def stored_kl(self, dist: Distribution, td: TensorDictBase) -> Tensor:
        """KL(old ‖ `dist`), where old is the distribution that `return_params` left in `td`."""
        divergences = []
        for key, part in self._parts(dist):
            new: Any = part.normal if isinstance(part, TanhNormal) else part
            keys = {name: own_key(td, suffixed(key, f"_{name}")) for name in _params(new)}
            stored = {name: read(td, path).detach() for name, path in keys.items()}
            divergences.append(type(new)(**stored, event_dims=new.event_dims).kl(new))
        return total(divergences)

    @property
    def action_specs(self) -> dict[KeyPath, Spec]:
        """The spec of each action that it draws. Their first dimensions are `group_shape`."""
        return action_leaves(self.spec, self.action_key)[0]

    @property
    def num_outputs(self) -> int:
        """How many numbers the net must give."""
        return sum(self._widths)

    @property
    def tanh_bounds(self) -> ActionBounds | None:
        """The bounds of its action, if it has just one and that is a tanh-Normal."""
        first, *others = self.heads
        return first.bounds if isinstance(first, GaussianHead) and not others else None

    def _parts(self, dist: Distribution) -> list[tuple[KeyPath, Distribution]]:
        if isinstance(dist, Joint):
            return list(dist.parts.items())
        return [(self.action_keys[0], dist)]


def _check_suits(
    kind: str | type | None,
    spec: Spec | Composite,
    leaves: list[Spec],
    log_std_init: float | None,
    return_params: bool,
) -> None:
    """Refuse options that the distribution of these actions would ignore."""
    if isinstance(kind, type) and (log_std_init is not None or return_params):
        raise TypeError(
            f"log_std_init and return_params are for the built-in distributions, not for "
            f"{kind.__name__}. Leave them out."
        )
    continuous = any(map(is_continuous, leaves))
    needs_continuous = kind not in (None, "categorical") or log_std_init is not None
    if (needs_continuous and not continuous) or (kind == "categorical" and continuous):
        raise TypeError(
            f"distribution={kind!r} with log_std_init={log_std_init} does not suit {spec}. "
            "Leave both out to get the distribution that does."
        )


def _params(dist: Any) -> dict[str, Tensor]:
    if isinstance(dist, MaskedCategorical):
        return {"logits": dist.logits}
    normal = dist.normal if isinstance(dist, TanhNormal) else dist
    return {"loc": normal.loc, "scale": normal.scale.expand_as(normal.loc).contiguous()}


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


def _distribution_kind(distribution: str | type | None) -> str | type | None:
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


def _make_head(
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
