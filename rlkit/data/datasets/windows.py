"""Labelled windows of episodes, for models of whole trajectories."""

from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from rlkit._keys import Key, show, to_path, to_paths
from rlkit._numbers import whole
from rlkit._tensordicts import build, flatten, groups_of, holds, own_key, read
from rlkit.data.buffers.buffer import ReplayBuffer
from rlkit.data.buffers.memory import Block
from rlkit.data.buffers.samplers import SliceSampler
from rlkit.data.buffers.storages import LazyTensorStorage, Storage
from rlkit.data.columns import moved, tensors
from rlkit.returns import td1_return

_END = ("next", "done")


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
    total cost keeps to, or else its last entry. Both keys lie under "next". Only the rewards,
    costs, flags and episode ids are read, so the data may be larger than memory.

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
        terminated = _column(data, ("next", "terminated")).bool()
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
    """Draws `[batch_size, slice_len]` runs of steps from a dataset, with a `SliceSampler`.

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
        ends, history = _ends(data), whole("history", history, 0)
        rows = data.copy().set(_END, ends)
        self._groups, self._in_place = groups_of(rows), {}
        if storage is None:
            # The buffer only chooses the rows. It gets "mask" so that it can refuse a clash.
            storage, held = LazyTensorStorage(len(data)), (_END, own_key(data, ("mask",)))
            columns = tensors(rows.exclude(*held), "Windows")
            self._in_place = {path: Block(leaf.contiguous()) for path, leaf in columns.items()}
            rows = rows.select(*held, strict=False)
        if storage.max_size < len(data):
            raise ValueError(f"The data has {len(data)} rows, but the storage {storage.max_size}.")
        sampler = SliceSampler(slice_len=slice_len, pad=pad)
        frames = whole("batch_size", batch_size) * sampler.slice_len
        self._buffer = ReplayBuffer(storage, sampler, frames, seed=seed)
        self._keys = {name: own_key(data, (name,)) for name in ("index", "mask", "history")}
        self._buffer.set_keys(index=self._keys["index"], mask=self._keys["mask"]).extend(rows)
        self._device = storage.device if device is None else torch.empty(0, device=device).device
        self._back = whole("stride", stride) * np.arange(history, 0, -1)
        if history:
            self._observations = Block(read(data, observation_key).contiguous())
            self._starts = _starts(ends).numpy(force=True)

    def sample(self) -> TensorDict:
        """A batch of windows, each within one episode."""
        drawn = self._buffer.sample()
        rows = drawn[self._keys["index"]].numpy(force=True)
        leaves = {path: block.take(rows) for path, block in self._in_place.items()} | flatten(drawn)
        if len(self._back):
            earlier = np.maximum(rows[..., None] - self._back, self._starts[rows][..., None])
            leaves[self._keys["history"]] = self._observations.take(earlier)
        if self._device is not None:
            leaves = moved(leaves, self._device)
        return build(leaves, drawn.batch_size, self._groups, self._device, drawn.names)

    def state_dict(self) -> dict[str, Any]:
        """The state of the generator."""
        return {"generator": self._buffer._rng.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The inverse of `state_dict`."""
        self._buffer._rng.bit_generator.state = state["generator"]


def _column(data: TensorDictBase, key: Key) -> Tensor:
    value = read(data, key)
    if value.shape != (len(data), 1):
        raise ValueError(f"{show(key)} has shape {tuple(value.shape)}, but needs {(len(data), 1)}.")
    return value


def _ends(data: TensorDictBase) -> Tensor:
    """`[rows, 1]`: where a flag is set, the episode's id changes, or the data stops."""
    if not isinstance(data, TensorDictBase) or data.ndim != 1 or not len(data):
        raise ValueError(
            "The data must be one flat TensorDict of transitions, and not empty, but got "
            f"{getattr(data, 'batch_size', type(data))}. Flatten [envs, time] with reshape(-1), "
            'once each env\'s last step is flagged or the episodes have ids under "episode".'
        )
    ends = _column(data, _END).bool().clone()
    for key in to_paths(["episode", ("collector", "traj_ids")]):
        if (ids := data.get(own_key(data, key), None)) is not None:
            ends[:-1] |= (ids[1:] != ids[:-1]).reshape(len(data) - 1, ids[0].numel()).any(-1, True)
    if (is_init := data.get("is_init", None)) is not None:
        ends[:-1] |= is_init[1:].reshape(len(data) - 1, 1).bool()
    ends[-1] = True
    return ends


def _episodes(ends: Tensor) -> Tensor:
    """For each row, the number of its episode."""
    return (ends.cumsum(0) - ends.long()).squeeze(-1)


def _starts(ends: Tensor) -> Tensor:
    """For each row, the first row of its episode."""
    return ends.squeeze(-1).roll(1).nonzero().squeeze(-1)[_episodes(ends)]
