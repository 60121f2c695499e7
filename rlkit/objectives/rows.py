"""A batch as losses and estimators see it: one number per row, and which rows count."""

from collections.abc import Sequence

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlkit._keys import ASIDE, Key, Keyed, KeyPath, show, to_path
from rlkit._tensordicts import align, entries, flatten, groups_of, holds, own_key, read
from rlkit.modules.operators import scratch

ROW_KEYS: dict[str, Key] = {"active": "active", "mask": "mask"}
STEP_KEYS: dict[str, Key] = {name: name for name in ("reward", "done", "terminated", "discount")}
# No observation can have these names, and a root may repeat them from the step before.
_RESERVED = ("action", "reward", "cost", "done", "terminated", "active")
# If `set_keys` names one of these, it may well mean an observation.
_MAY_BE_OBSERVED = ("discount", "mask", "priority_weight")


def time_dim_of(batch: TensorDictBase) -> int:
    """The dimension that is named "time", or else the last."""
    names = batch.names
    return names.index("time") if "time" in names else len(names) - 1


class Rows:
    """Reads a batch through the keys of a loss or an estimator, and averages over it.

    A row is one step of one agent. Rewards, flags and values are stored as `[*rows, 1]` and read as
    `[*rows]`, with their shapes checked, so nothing is ever broadcast by mistake. What a team
    shares is repeated for its agents. Padding and inactive agents are left out of every mean.

    Args:
        owner: The loss or estimator. A name that it does not declare stands for itself.
        batch: The transitions.
        names: If the key of any of these lies in a group of agents, each agent is a row.
        like: `[*rows, 1]` tensors that make each agent a row too, if they have one entry per agent.

    Attributes:
        shape: The shape `[*rows]`: that of the batch, or of its group of agents.
        valid: Which rows count, or None if all do.

    >>> from tensordict import TensorDict
    >>> from rlkit.objectives import LossModule
    >>> batch = TensorDict(next={"reward": [[1.0], [9.0]]}, mask=[True, False], batch_size=[2])
    >>> rows = Rows(LossModule(), batch)
    >>> rows.mean(rows.read("reward", at_next=True))
    tensor(1.)
    """

    def __init__(
        self,
        owner: Keyed,
        batch: TensorDictBase,
        names: Sequence[str] = ("action",),
        like: Sequence[Tensor] = (),
    ) -> None:
        if not isinstance(batch, TensorDictBase):
            raise TypeError(f"{type(owner).__name__} takes a TensorDict, not {type(batch)}.")
        self.owner, self.batch = owner, batch
        self.shape = batch.batch_size
        self._group: KeyPath = ()
        self._root = root = entries(batch)
        self._next = entries(root["next"]) if "next" in root else {}
        for name in names:
            if len(key := self.declared(name)) > 1:
                self._enter_groups(key)
        for column in like:
            if column.ndim - 1 > len(self.shape) and column.shape[-1] == 1:
                self._enter_group_of(column.shape[:-1])
        self.valid = self._valid()

    @property
    def time_dim(self) -> int:
        """The batch's dimension that is named "time", or else its last."""
        return time_dim_of(self.batch)

    def _enter_groups(self, key: KeyPath) -> None:
        """Make each agent a row, if `key` lies in a group with a batch size of its own."""
        for depth in range(1, len(key)):
            group = self.batch.get(key[:depth], None)
            if group is None:
                group = self.batch.get(("next", *key[:depth]), None)
            if group is not None and len(group.batch_size) > len(self.shape):
                self.shape, self._group = group.batch_size, key[:depth]

    def _enter_group_of(self, shape: torch.Size) -> None:
        """Values per agent obey their group's flags, even under a key at the root."""
        agents, groups = shape[self.batch.ndim :], groups_of(self.batch).items()
        fitting = [key for key, dims in groups if dims == agents and key[0] != "next"]
        outermost = [key for key in fitting if key[:-1] not in fitting]
        self.shape, self._group = shape, outermost[0] if len(outermost) == 1 else self._group

    def _valid(self) -> Tensor | None:
        """The rows that are neither padding nor an inactive agent's, or None without such flags."""
        valid = None
        for name in ("mask", "active"):
            renamed = self.declared(name) != (name,)
            if name == "active" and not (renamed or self._group):
                continue
            key = (*self._group, name) if name == "active" and not renamed else self.key(name)
            if not (renamed or holds(self.batch, key)):
                continue
            flags = read(self.batch, key)
            per_step = flags.shape == self.batch.batch_size
            # Without "next", only its shape tells an observation called "mask" from padding.
            if name == "active" or renamed or (per_step and flags.dtype == torch.bool):
                flags = self.squeeze(flags.unsqueeze(-1) if per_step else flags, key).bool()
                valid = flags if valid is None else valid & flags
        return valid

    def declared(self, name: str, default: Key | None = None) -> KeyPath:
        """The owner's key for `name`, or `default`, or else the name itself."""
        return self.owner.key(name) if name in self.owner.default_keys else to_path(default or name)

    def key(self, name: str) -> KeyPath:
        """The owner's key for `name`, or the one in the group "rlkit" if it was displaced."""
        key = self.declared(name)
        stays = name in _RESERVED or (name in _MAY_BE_OBSERVED and key != (name,))
        return key if stays else self.locate(key)

    def locate(self, key: Key) -> KeyPath:
        """`key`, or the one in the group "rlkit" beside it if an observation has displaced it."""
        displaced = ASIDE in self._root or key[0] in self._next
        if type(key) is tuple and len(key) == 1 and not displaced:
            return key  # The usual case, which every eager update meets a dozen times.
        return own_key(self.batch, to_path(key))

    def get(self, key: Key, advice: str | None = None) -> Tensor:
        """The entry at `key`, as it is stored. The error for a missing one gives the `advice`."""
        try:
            return read(self.batch, key)
        except KeyError:
            if advice is None:
                raise
            held = show(*flatten(self.batch))
            raise KeyError(f"{show(key)} is missing: {advice}. The data holds {held}.") from None

    def optional(self, name: str, *, at_next: bool = False) -> Tensor | None:
        """The entry `name` as it is stored, or None. Once renamed, it must be there."""
        key = ("next", *self.key(name)) if at_next else self.key(name)
        required = self.declared(name) != (name,)
        return read(self.batch, key) if required or holds(self.batch, key) else None

    def read(self, name: str, *, at_next: bool = False, advice: str | None = None) -> Tensor:
        """The stored `[*rows, 1]` entry `name` as a constant `[*rows]`, zero in ignored rows."""
        key = ("next", *self.key(name)) if at_next else self.key(name)
        if key[0] not in self._root and key[0] in self._next:
            advice = 'it is under "next", so pass at_next=True'
        return self.zero_ignored(self.squeeze(self.get(key, advice).detach(), key))

    def flag(self, name: str) -> Tensor:
        """The next "done" or "terminated": the group's own if it has one, or else the root's."""
        key, own = self.declared(name), (*self._group, name)
        if key in ((name,), own):
            key = own if holds(self.batch, ("next", *own)) else (name,)
        key = ("next", *key)
        flag = read(self.batch, key)
        if flag.dtype != torch.bool:
            raise TypeError(f"{show(key)} must be boolean, but is {flag.dtype}.")
        return self.squeeze(flag, key)

    def discount(self, gamma: Tensor) -> Tensor:
        """The stored discount `[*rows]` of an n-step sample, or else `gamma`."""
        if self.optional("discount", at_next=True) is not None:
            return self.read("discount", at_next=True)
        if "steps_to_next_obs" in self._root:
            raise ValueError(
                'The batch holds "steps_to_next_obs", as TorchRL\'s n-step samples do, but no '
                '("next", "discount"). Sample from rlkit\'s ReplayBuffer(n_step=). Or store '
                '"gamma" there, and make ("next", "terminated") that of the last step summed.'
            )
        return gamma

    def action(self, like: Tensor) -> Tensor:
        """The stored continuous action, after a check that it has the shape of `like`."""
        key = self.declared("action")
        stored = read(self.batch, key)
        if stored.shape != like.shape:
            raise ValueError(
                f"{show(key)} has shape {tuple(stored.shape)}, but the actor's actions have shape "
                f"{tuple(like.shape)}. Store actions as the action spec describes them."
            )
        return stored.detach()

    def action_index(self, n: int) -> Tensor:
        """The stored choice `[*rows]` among `n` actions, whether or not it is stored one-hot."""
        key = self.declared("action")
        action = read(self.batch, key)
        if action.shape == (*self.shape, n):
            return action.long().argmax(-1)
        if action.is_floating_point():
            raise TypeError(
                f"{type(self.owner).__name__} needs discrete actions, but {show(key)} is "
                f"{action.dtype} of shape {tuple(action.shape)}."
            )
        return self.zero_ignored(self.check_shape(action, key).long())

    def squeeze(self, column: Tensor, key: Key) -> Tensor:
        """A `[*rows, 1]` or `[*batch, 1]` tensor that came from `key`, as `[*rows]`."""
        return self.spread(column, key, 1).squeeze(-1)

    def spread(self, column: Tensor, key: Key, width: int) -> Tensor:
        """A `[*rows, width]` or `[*batch, width]` tensor that came from `key`, as the former."""
        lead = column.shape[:-1]
        if column.shape[-1:] == (width,):
            if lead == self.shape:
                return column
            if len(lead) >= self.batch.ndim and lead == self.shape[: len(lead)]:
                ones = (1,) * (len(self.shape) - len(lead))
                return column.reshape((*lead, *ones, width)).expand((*self.shape, width))
        raise ValueError(
            f"{show(key)} has shape {tuple(column.shape)}, but the batch needs "
            f"{(*self.shape, width)}. Rewards, flags, values and advantages end in a singleton "
            "dimension, and agents live in a group with its own batch size, named by set_keys."
        )

    def check_shape(self, values: Tensor, key: Key, *tail: int) -> Tensor:
        """`values`, which came from `key`, after a check that they are `[*rows, *tail]`."""
        if values.shape != (*self.shape, *tail):
            raise ValueError(
                f"{show(key)} has shape {tuple(values.shape)}, but the batch needs "
                f"{(*self.shape, *tail)}. Check the batch size of the TensorDict and of its groups."
            )
        return values

    def repeat(self, n: int) -> "Rows":
        """The same rows `n` times along a new first dimension, to score `n` actions in each."""
        return Rows(self.owner, scratch(self.batch, repeats=n))

    def zero_ignored(self, x: Tensor) -> Tensor:
        """`x[*rows, ...]` with zeros in the rows that are ignored, whatever they held."""
        return x if self.valid is None else x.where(align(self.valid, x), x.new_zeros(()))

    def mean(self, x: Tensor) -> Tensor:
        """The mean of `x[*rows]` over the rows that count, and 0 if none does."""
        if x.shape != self.shape and x.shape != (*self.shape, 1):
            raise ValueError(
                f"A mean needs one number per row, {tuple(self.shape)}, but got {tuple(x.shape)}. "
                "If a network's [*rows, 1] was broadcast with a [*rows], squeeze(-1) it first. "
                "Sum or average any other last dimension."
            )
        if self.valid is None:
            return x.mean()
        return self.zero_ignored(x).sum() / self.valid.sum().clamp_min(1)

    def weighted_mean(self, x: Tensor) -> Tensor:
        """As `mean`, with each step times its "priority_weight" if the batch has one."""
        weight = self.optional("priority_weight")
        if weight is None:
            return self.mean(x)
        if weight.shape != self.batch.batch_size:
            raise ValueError(
                f"{show(self.declared('priority_weight'))} has shape {tuple(weight.shape)}, but "
                f"needs one weight per transition, {tuple(self.batch.batch_size)}, without a "
                "trailing singleton."
            )
        return self.mean(x * align(weight, x).to(x.dtype))

    def per_step(self, x: Tensor) -> Tensor:
        """`x[*rows]` as `[*batch]`: the mean over the agents that count."""
        x, rank = self.zero_ignored(x), self.batch.ndim
        if x.ndim == rank:
            return x
        if self.valid is None:
            return x.flatten(rank).mean(-1)
        return x.flatten(rank).sum(-1) / self.valid.flatten(rank).sum(-1).clamp_min(1)

    def standardize(self, x: Tensor) -> Tensor:
        """`x[*rows]` with mean 0 and standard deviation 1. A lone row stays as it is."""
        if self.valid is None:
            return (x - x.mean()) / x.std().clamp_min(1e-8) if x.numel() > 1 else x
        count, centred = self.valid.sum(), self.zero_ignored(x - self.mean(x))
        std = (centred.square().sum() / (count - 1).clamp_min(1)).sqrt()
        return torch.where(count > 1, centred / std.clamp_min(1e-8), x)
