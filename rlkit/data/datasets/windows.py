"""Labelled windows of episodes, for models of whole trajectories."""

from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from rlkit._keys import Key, show, to_path
from rlkit._numbers import whole
from rlkit._tensordicts import build, flatten, groups_of, holds, own_key, read
from rlkit.data.buffers.checks import claim, fixed, seeded, to_torch_device
from rlkit.data.buffers.storages import Block, Storage
from rlkit.data.columns import tensors, to_device
from rlkit.data.continuity import (
    DONE,
    TERMINATED,
    TRUNCATED,
    is_out_of_order,
    observation_paths,
    unflagged_starts,
)
from rlkit.returns import td1_return


def label_episodes(
    data: TensorDictBase,
    *,
    gamma: float = 0.99,
    truncation: Literal["stop", "extend"] = "stop",
    termination_reward: float = 0.0,
    cost_limits: Iterable[float] = (),
    reward_key: Key = "reward",
    cost_key: Key = "cost",
) -> TensorDictBase:
    """A shallow copy of flat transitions, with labels from each step to its episode's end.

    "return_to_go" is the discounted sum of rewards, and "cost_to_go" that of costs, if there are
    any. With `cost_limits`, "constraint" is one-hot: it marks the first limit that the episode's
    total cost keeps to, or else its last entry. Both keys lie under "next". Observations are
    read in chunks, to find breaks that no flag marks, so the data may be larger than memory.

    Args:
        truncation: What follows a time limit. With "stop", as in the paper, nothing does, so if
            rewards are negative the last steps of a bad episode look as good as any. "extend" goes
            on for ever at the discounted mean of the steps that were left.
        termination_reward: Added to the reward of a terminal step. The paper's code has -100.

    >>> from tensordict import TensorDict
    >>> done = torch.tensor([[False], [True], [True]])
    >>> data = TensorDict(next={"reward": torch.ones(3, 1), "done": done}, batch_size=[3])
    >>> label_episodes(data, gamma=0.5)["return_to_go"].flatten()
    tensor([1.5000, 1.0000, 1.0000])
    """
    if truncation not in ("stop", "extend"):
        raise ValueError(f'truncation must be "stop" or "extend", but got {truncation!r}.')
    if truncation == "extend" and gamma >= 1:
        raise ValueError(f'truncation="extend" needs a gamma below 1, but got {gamma}.')
    ends, limits = _ends(data), list(cost_limits)
    if limits != sorted(set(limits)):
        raise ValueError(f"cost_limits must rise, but got {limits}.")
    terminated = torch.zeros_like(ends)
    if truncation == "extend" or termination_reward:
        terminated = _column(data, TERMINATED).bool()
    episode = _episodes(ends)

    def ahead(signal: Tensor, discount: float) -> Tensor:
        zeros = torch.zeros_like(signal)
        return td1_return(
            reward=signal, next_value=zeros, done=ends, terminated=ends, gamma=discount
        )

    def to_go(signal: Tensor) -> Tensor:
        total = ahead(signal, gamma)
        if truncation == "extend":
            covered = (1 - gamma) * ahead(torch.ones_like(signal), gamma)
            total = total.where(terminated[ends.squeeze(-1)][episode], total / covered)
        return total.float()

    labelled = data.copy()
    reward = _column(data, ("next", *to_path(reward_key))).double()
    labelled[own_key(data, ("return_to_go",))] = to_go(reward + termination_reward * terminated)
    costs = ("next", *to_path(cost_key))
    if limits or cost_key != "cost" or (holds(data, costs) and not holds(data, costs[1:])):
        cost = _column(data, costs).double()
        labelled[own_key(data, ("cost_to_go",))] = to_go(cost)
    if limits:
        total = ahead(cost, 1.0)[_starts(ends)]
        broken = (total > total.new_tensor(limits)).sum(-1, keepdim=True)
        one_hot = broken == torch.arange(len(limits) + 1, device=broken.device)
        labelled[own_key(data, ("constraint",))] = one_hot
    return labelled


class Windows:
    """Draws `[batch_size, slice_len]` runs of steps from a dataset, as a `SliceSampler` would.

    A terminal step whose next observation is its own is never drawn: that is how a dataset holds
    a step whose outcome was not logged, and a model would learn it as a standstill.

    Its `state_dict` is its generator, so a checkpoint does not repeat the data.

    Args:
        data: Episodes one after another, as `load_dataset` and `label_episodes` give them. It is
            read in place, so it may be mapped from a disk and larger than memory. Every key is
            drawn, so select those that the loss reads.
        slice_len: Steps in a window: `model.slice_len`.
        batch_size: Windows in a sample.
        pad: Let windows outlast their episode, as in `SliceSampler`. Without it, no window starts
            in an episode's last `slice_len - 1` steps.
        history: Add "history" to each step: this many earlier observations, `stride` steps apart,
            oldest first. Before an episode's start, they repeat its first.
        storage: Copy the data into this, and draw from there: a GPU's memory, or a faster disk.
        seed: Of the generator. By default it is drawn from torch's global one.
        device: Where samples are delivered.
    """

    slice_len: int = fixed()
    batch_size: int = fixed()
    pad: bool = fixed()
    history: int = fixed()
    stride: int = fixed()

    def __init__(
        self,
        data: TensorDictBase,
        slice_len: int,
        batch_size: int,
        *,
        pad: bool = False,
        history: int = 0,
        stride: int = 1,
        observation_key: Key = "observation",
        storage: Storage | None = None,
        seed: int | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        self.slice_len, self.pad = whole("slice_len", slice_len), pad
        self.batch_size = whole("batch_size", batch_size)
        self.history, self.stride = whole("history", history, 0), whole("stride", stride)
        ends = _ends(data)
        self._keys = {name: own_key(data, (name,)) for name in ("index", "mask", "history")}
        if pad and holds(data, self._keys["mask"]):
            raise ValueError(
                'The data holds "mask", which padded windows would overwrite. Rename it.'
            )
        columns = tensors(data, "Windows") | {DONE: ends}
        self._paths, self._groups, self._storage = list(columns), groups_of(data), storage
        if storage is None:
            self._blocks = {path: Block(leaf.contiguous()) for path, leaf in columns.items()}
        elif storage.max_size < len(data):
            raise ValueError(f"The data has {len(data)} rows, but the storage {storage.max_size}.")
        else:
            claim(storage)
            storage.write(np.arange(len(data)), columns)
        home = torch.device("cpu") if storage is None else storage.device
        self._device = home if device is None else to_torch_device(device)

        # For each row, the first row of its episode and the last that may be drawn.
        lasts = ends.squeeze(-1).nonzero().squeeze(-1)
        self._first = _starts(ends).numpy(force=True)
        self._last = (lasts - _stands_still(data, lasts).long())[_episodes(ends)].numpy(force=True)
        room = self._last - np.arange(len(data)) + 1
        self._starts = np.flatnonzero(room >= (1 if pad else self.slice_len))
        self._back = self.stride * np.arange(self.history, 0, -1)
        if history:
            self._observations = Block(read(data, observation_key).contiguous())
        self._rng = seeded(seed)

    def sample(self) -> TensorDict:
        """A batch of windows, each within one episode."""
        if not len(self._starts):
            raise ValueError(
                f"None of the episodes in the data's {len(self._last)} rows has slice_len="
                f"{self.slice_len} steps. Lower slice_len, or pass pad=True."
            )
        chosen = (self._rng.random(self.batch_size) * len(self._starts)).astype(np.int64)
        starts = self._starts[chosen, None]
        wanted = starts + np.arange(self.slice_len)
        rows = np.minimum(wanted, self._last[starts])
        if self._storage is None:
            leaves = {path: block.take(rows) for path, block in self._blocks.items()}
        else:
            leaves = self._storage.read(rows, self._paths)
        leaves[self._keys["index"]] = torch.from_numpy(rows)
        if self.pad:
            leaves[self._keys["mask"]] = torch.from_numpy(rows == wanted)
        if self.history:
            earlier = np.maximum(rows[..., None] - self._back, self._first[starts][..., None])
            leaves[self._keys["history"]] = self._observations.take(earlier)
        if self._device is not None:
            leaves = to_device(leaves, self._device)
        return build(leaves, torch.Size(rows.shape), self._groups, self._device, (None, "time"))

    def state_dict(self) -> dict[str, Any]:
        """The state of the generator."""
        return {"generator": self._rng.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The inverse of `state_dict`."""
        self._rng.bit_generator.state = state["generator"]


def _column(data: TensorDictBase, key: Key) -> Tensor:
    value = read(data, key)
    if value.shape != (len(data), 1):
        raise ValueError(f"{show(key)} has shape {tuple(value.shape)}, but needs {(len(data), 1)}.")
    return value


def _ends(data: TensorDictBase) -> Tensor:
    """`[rows, 1]`: where a flag is set, the following row does not continue, or the data stops."""
    if not isinstance(data, TensorDictBase) or data.ndim != 1 or not len(data):
        raise ValueError(
            "The data must be one flat TensorDict of transitions, and not empty, but got "
            f"{getattr(data, 'batch_size', type(data))}. Flatten [envs, time] with reshape(-1), "
            'once each env\'s last step is flagged or the episodes have ids under "episode".'
        )
    ends = _column(data, DONE).bool().clone()
    for path in (TERMINATED, TRUNCATED):
        if holds(data, path):
            ends |= _column(data, path).bool()
    running = ~ends[:-1, 0]
    breaks = unflagged_starts(flatten(data), running)
    if is_out_of_order(lost := int(breaks.sum()), count := int(running.sum())):
        raise ValueError(
            f"The rows are not in the order of time: after {lost:,} of {count:,} steps that end no "
            "episode comes another id, a start, or an observation other than the one under "
            '"next". Pass the episodes one after another, not shuffled or interleaved. If you have '
            'changed the observations, change those under "next" too, or leave them out.'
        )
    ends[:-1, 0] |= breaks
    ends[-1] = True
    return ends


def _stands_still(data: TensorDictBase, lasts: Tensor) -> Tensor:
    """Which of the episodes' last rows may be terminal, and repeat their own observations."""
    leaves = flatten(data)
    observed = observation_paths(tuple(leaves))
    still = leaves[TERMINATED if TERMINATED in leaves else DONE][lasts, 0].bool() & bool(observed)
    for path in observed:
        now, after = (leaves[key][lasts].reshape(len(lasts), -1) for key in (path, ("next", *path)))
        still &= (now == after).all(1) if now.shape == after.shape else False
    return still


def _episodes(ends: Tensor) -> Tensor:
    """For each row, the number of its episode."""
    return (ends.cumsum(0) - ends.long()).squeeze(-1)


def _starts(ends: Tensor) -> Tensor:
    """For each row, the first row of its episode."""
    return ends.squeeze(-1).roll(1).nonzero().squeeze(-1)[_episodes(ends)]
