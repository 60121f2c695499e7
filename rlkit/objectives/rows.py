"""A batch as losses and estimators see it: one number per row, and which rows count."""

from collections.abc import Sequence

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlkit._keys import Key, Keyed, Path, show
from rlkit._tensordicts import align, groups_of, holds, own_key, read

ROW_KEYS: dict[str, Key] = {"active": "active", "mask": "mask"}
STEP_KEYS: dict[str, Key] = {name: name for name in ("reward", "done", "terminated", "discount")}
# No observation can have these names, and a root may repeat them from the step before.
_FIXED = ("action", "reward", "cost", "done", "terminated", "active")


class Rows:
    """Reads a batch through the keys of its `owner`.

    A row is one step of one agent. If any of the keys `names` lies in a group of agents, `shape`
    is that group's batch size, and what the team shares is expanded along the agents, never
    broadcast from the right. `valid` is None if every row counts.
    """

    def __init__(
        self, owner: Keyed, batch: TensorDictBase, names: Sequence[str], like: Sequence[Tensor] = ()
    ) -> None:
        if not isinstance(batch, TensorDictBase):
            raise TypeError(f"{type(owner).__name__} takes a TensorDict, not {type(batch)}.")
        self.owner, self.batch = owner, batch
        self.shape = batch.batch_size
        self.group: Path = ()
        for name in names:
            path = owner.key(name)
            for depth in range(1, len(path)):
                node = batch.get(path[:depth], None)
                if node is None:
                    node = batch.get(("next", *path[:depth]), None)
                if node is not None and len(node.batch_size) > len(self.shape):
                    self.shape, self.group = node.batch_size, path[:depth]
        for column in like:
            if column.ndim - 1 > len(self.shape) and column.shape[-1] == 1:
                self.shape = column.shape[:-1]
                # Per-agent values under a root key still obey their group's flags.
                tail, groups = self.shape[batch.ndim :], groups_of(batch).items()
                fitting = [p for p, dims in groups if dims == tail and p[0] != "next"]
                tops = [p for p in fitting if p[:-1] not in fitting]
                self.group = tops[0] if len(tops) == 1 else self.group
        self.valid = self._valid()

    def key(self, name: str) -> Path:
        """The owner's key for `name`, or the one aside if an observation has that."""
        key = self.owner.key(name)
        # A step's own discount or mask may well be an observation, if `set_keys` names it.
        chosen = name in ("discount", "mask", "priority_weight") and key != (name,)
        return key if chosen or name in _FIXED else own_key(self.batch, key)

    def _valid(self) -> Tensor | None:
        valid = None
        for name in ("mask", "active"):
            key, renamed = self.key(name), self.owner.key(name) != (name,)
            if name == "active" and not renamed:
                if not self.group:
                    continue
                key = (*self.group, name)
            flags = read(self.batch, key) if renamed else self.batch.get(key, None)
            if flags is None:
                continue
            # Without "next", only its shape tells an observation called "mask" from padding.
            per_step = flags.shape == self.batch.batch_size and flags.dtype == torch.bool
            if name == "active" or renamed or per_step:
                flags = self.fit(flags.unsqueeze(-1) if per_step else flags, key).bool()
                valid = flags if valid is None else valid & flags
        return valid

    def fit(self, column: Tensor, key: Key) -> Tensor:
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

    def exact(self, values: Tensor, key: Key, *tail: int) -> Tensor:
        """`values`, which came from `key`, after a check that they are `[*rows, *tail]`."""
        if values.shape != (*self.shape, *tail):
            raise ValueError(
                f"{show(key)} has shape {tuple(values.shape)}, but the batch needs "
                f"{(*self.shape, *tail)}. Check the batch size of the TensorDict and of its groups."
            )
        return values

    def action(self, like: Tensor) -> Tensor:
        """The stored continuous action, after a check that it has the shape of `like`."""
        key = self.owner.key("action")
        stored = read(self.batch, key)
        if stored.shape != like.shape:
            raise ValueError(
                f"{show(key)} has shape {tuple(stored.shape)}, but the actor's actions have shape "
                f"{tuple(like.shape)}. Store actions as the action spec describes them."
            )
        return stored.detach()

    def column(self, name: str, prefix: Path = ()) -> Tensor:
        """The stored `[*rows, 1]` entry `name` as a constant `[*rows]`, zero in ignored rows."""
        return self.column_at(prefix + self.key(name))

    def column_at(self, key: Path) -> Tensor:
        """As `column`, for a full key."""
        return self.clean(self.fit(read(self.batch, key).detach(), key))

    def flag(self, name: str) -> Tensor:
        """The next "done" or "terminated": the group's own if it has one, or else the root's."""
        key = self.owner.key(name)
        if key in ((name,), (*self.group, name)):
            own = self.batch.get(("next", *self.group, name), None) is not None
            key = (*self.group, name) if own else (name,)
        key = ("next", *key)
        flag = read(self.batch, key)
        if flag.dtype != torch.bool:
            raise TypeError(f"{show(key)} must be boolean, but is {flag.dtype}.")
        return self.fit(flag, key)

    def optional(self, name: str, prefix: Path = ()) -> Tensor | None:
        """The entry `name` if it is there. Once renamed, it must be."""
        key = prefix + self.key(name)
        required = self.owner.key(name) != (name,)
        return read(self.batch, key) if required or holds(self.batch, key) else None

    def discount(self, gamma: Tensor) -> Tensor:
        """The stored discount `[*rows]` of an n-step sample, or else `gamma`."""
        stored = self.optional("discount", ("next",))
        return gamma if stored is None else self.column("discount", ("next",))

    def per_step(self, x: Tensor) -> Tensor:
        """`x[*rows]` as `[*batch]`: the mean over the agents that count."""
        x, rank = self.clean(x), self.batch.ndim
        if x.ndim == rank:
            return x
        if self.valid is None:
            return x.flatten(rank).mean(-1)
        return x.flatten(rank).sum(-1) / self.valid.flatten(rank).sum(-1).clamp_min(1)

    def clean(self, x: Tensor) -> Tensor:
        """`x[*rows, ...]` with zeros in the rows that are ignored, whatever they held."""
        return x if self.valid is None else x.where(align(self.valid, x), x.new_zeros(()))

    def mean(self, x: Tensor) -> Tensor:
        """The mean of `x[*rows]` over the rows that count, and 0 if none does."""
        if self.valid is None:
            return x.mean()
        return self.clean(x).sum() / self.valid.sum().clamp_min(1)

    def standardize(self, x: Tensor) -> Tensor:
        """`x[*rows]` with mean 0 and standard deviation 1. A lone row stays as it is."""
        if self.valid is None:
            return (x - x.mean()) / x.std().clamp_min(1e-8) if x.numel() > 1 else x
        count, centred = self.valid.sum(), self.clean(x - self.mean(x))
        std = (centred.square().sum() / (count - 1).clamp_min(1)).sqrt()
        return torch.where(count > 1, centred / std.clamp_min(1e-8), x)
