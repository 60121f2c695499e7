"""A replay buffer whose samples are half prior data."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from tensordict import TensorDictBase

from rlkit._keys import own_path, show
from rlkit._tensordicts import Frame, Leaves, flatten, frame_of, rebuild
from rlkit.data.batching import Stack, random_batches
from rlkit.data.buffers.buffer import ReplayBuffer
from rlkit.data.buffers.samplers import Sampler
from rlkit.data.buffers.storages import Storage

_NO_SLOT = -1


class MixedReplayBuffer(ReplayBuffer):
    """Follows the `batch_size` rows of each sample with as many of prior data, as in RLPD.

    Prior rows are drawn uniformly and are never overwritten. They are single steps whatever
    `n_step` is, since a longer target would value the policy that made them. Their `index` is -1,
    they take no priority, and their `priority_weight` is the mean of the other half's. They are no
    part of the buffer's length or state. Its `transform` is called on each half.

    Args:
        storage: As in `ReplayBuffer`, like `sampler`, `batch_size` and `options`.
        sampler: One that draws single steps.
        batch_size: The rows in each half of a sample.
        prior: Transitions with the keys of the stored ones, which torch's global generator draws
            from. Or a function that draws the number of such rows that it is given.
        fingerprint: Any text that identifies that data. A state with another is refused.

    >>> from tensordict import TensorDict
    >>> from rlkit.data import LazyTensorStorage
    >>> prior = TensorDict(reward=torch.ones(100), batch_size=[100])
    >>> buffer = MixedReplayBuffer(LazyTensorStorage(10), batch_size=2, prior=prior)
    >>> slots = buffer.extend(TensorDict(reward=torch.zeros(3), batch_size=[3]))
    >>> buffer.sample()["reward"].tolist()
    [0.0, 0.0, 1.0, 1.0]
    """

    def __init__(
        self,
        storage: Storage,
        sampler: Sampler | None = None,
        batch_size: int | None = None,
        *,
        prior: TensorDictBase | Callable[[int], TensorDictBase],
        fingerprint: str = "",
        **options: Any,
    ) -> None:
        self._prior, self._fingerprint = prior, fingerprint
        self.sample_prior(1)  # Data that cannot be drawn from is refused before any is collected.
        super().__init__(storage, sampler, batch_size, **options)

    def sample_prior(self, count: int) -> TensorDictBase:
        """So many random rows of the prior data alone."""
        prior: Any = self._prior
        return prior(count) if callable(prior) else next(random_batches(prior, count))

    def sample(self, batch_size: int | None = None, *, return_info: bool = False) -> Any:
        own, info = super().sample(batch_size, return_info=True)
        sample = self._mixed(own)
        if not return_info:
            return sample
        leaves = flatten(sample)
        return sample, {name: leaves[own_path(leaves, self._keys[name])] for name in info}

    def __iter__(self) -> Iterator[Any]:
        return map(self._mixed, super().__iter__())

    def sample_stacks(self, most: int) -> list[Stack]:
        return [self._joined(stack) for stack in super().sample_stacks(most)]

    def update_priority(self, index: Any, priority: Any) -> None:
        index, priority = torch.as_tensor(index).cpu(), torch.as_tensor(priority).cpu()
        if priority.shape == index.shape:
            priority = priority[index != _NO_SLOT]
        super().update_priority(index[index != _NO_SLOT], priority)

    def _settings(self) -> dict[str, Any]:
        return super()._settings() | {"prior data with the fingerprint": self._fingerprint}

    def _mixed(self, own: TensorDictBase) -> TensorDictBase:
        leaves = {path: leaf[None] for path, leaf in flatten(own).items()}
        joined = self._joined(Stack(leaves, frame_of(own)))
        return rebuild({path: leaf[0] for path, leaf in joined.leaves.items()}, joined.frame)

    def _joined(self, stack: Stack) -> Stack:
        """Every batch of `stack` gets its own half of prior rows."""
        frame: Frame = stack.frame
        if len(frame.batch_size) != 1:
            raise ValueError(
                f"Prior data is drawn step by step, but the {type(self.sampler).__name__} gives "
                f"samples of shape {tuple(frame.batch_size)}. Use a sampler of single steps."
            )
        count, (size,) = stack.length, frame.batch_size
        drawn = self.sample_prior(count * size)
        if self.transform is not None:
            drawn = self.transform(drawn.to(self.device))
        prior = {path: leaf.unflatten(0, (count, size)) for path, leaf in flatten(drawn).items()}
        prior |= self._added(stack.leaves)
        leaves = {}
        for path, own in stack.leaves.items():
            if path not in prior or prior[path].shape != own.shape:
                held = f"shape {tuple(prior[path].shape[2:])}" if path in prior else "no such entry"
                raise ValueError(
                    f"The buffer's rows have {show(path)} of shape {tuple(own.shape[2:])}, but the "
                    f"prior data has {held}. Store only what both have, with extend(batch, keys)."
                )
            leaves[path] = torch.cat([own, prior[path].to(own)], 1)
        return Stack(leaves, frame._replace(batch_size=torch.Size([2 * size])))

    def _added(self, own: Leaves) -> Leaves:
        """For the prior rows, the entries that the buffer has added to its `own`."""
        index, weight = (own_path(own, self._keys[name]) for name in ("index", "priority_weight"))
        discount, added = ("next", *own_path(own, self._keys["discount"][1:])), {}
        extras = {own_path(own, self._keys[name]) for name in self.sampler.reserved_keys}
        for path in own.keys() & {index, *extras}:
            if own[path].dtype == torch.int64:  # Slots, such as those of hindsight's goals.
                added[path] = torch.full_like(own[path], _NO_SLOT)
        if weight in own:
            added[weight] = own[weight].mean(1, keepdim=True).expand_as(own[weight])
        if self.gamma is not None and discount in own:
            added[discount] = torch.full_like(own[discount], self.gamma)
        return added
