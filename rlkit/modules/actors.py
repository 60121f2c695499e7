"""Policies: a net, and the action spec that says what its output means."""

import math
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import InteractionType, interaction_type
from torch import Tensor, nn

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
    TanhNormal,
    squash,
    total,
)
from rlkit.modules.heads import GaussianHead, distribution_kind, make_head
from rlkit.modules.operators import Keys, Operator, store
from rlkit.specs import Composite, Spec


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
        kind, keys = distribution_kind(distribution), list(leaves)
        _check_suits(kind, spec, list(leaves.values()), log_std_init, return_params)
        if not log_std_range[0] <= log_std_range[1] or not math.isfinite(log_std_init or 0):
            raise ValueError(
                "log_std_range must be (lowest, highest) and log_std_init finite, but got "
                f"{log_std_range} and {log_std_init}."
            )
        heads = [
            make_head(key, leaf, len(group), kind, log_std_init, log_std_range)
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
