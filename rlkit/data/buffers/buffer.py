"""The replay buffer: a storage and a sampler behind one lock."""

import copy
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar, Self

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from rlkit._keys import Key, Keyed, KeyPath, show
from rlkit._numbers import whole
from rlkit._tensordicts import build
from rlkit._timing import timed
from rlkit.data.batching import Stack, stack_bytes
from rlkit.data.buffers.batches import ITEM, Batch, RepeatedWrite, RowLayout, of_data, of_item
from rlkit.data.buffers.checks import check_slots, claim, fixed, root_paths, seeded, to_torch_device
from rlkit.data.buffers.episodes import DEFAULT_KEYS, EpisodeIndex, RowKeys, last_steps
from rlkit.data.buffers.frames import FrameStorage, without_frames
from rlkit.data.buffers.list_storage import ListStorage, RaggedLayout
from rlkit.data.buffers.n_step import NStep
from rlkit.data.buffers.prefetch import Prefetcher, Sample
from rlkit.data.buffers.priorities import AwaitedPriorities, check_priorities
from rlkit.data.buffers.reader import SampleReader
from rlkit.data.buffers.ring import Ring
from rlkit.data.buffers.samplers import RandomSampler, Sampler, checked_draw, stacked_draws
from rlkit.data.buffers.state import SavedContents, check_settings, copy_state, view_contents
from rlkit.data.buffers.storages import Storage
from rlkit.data.continuity import FLAGS, truncate

_ADJUSTABLE = ("batch_size", "transform", "n_step", "gamma", "device")


class ReplayBuffer(Keyed):
    """Keeps the newest `storage.max_size` rows and draws batches of them.

    A sample carries `index`, the slots of its rows. If an observation has that key, or another
    that the buffer adds, the buffer's entry is in the group `"rlkit"`. All methods may be called
    from any thread, and one that refuses its input leaves the buffer as it was. `batch_size`,
    `transform`, `n_step`, `gamma` and `device` may be assigned later, and the others may not.

    Args:
        storage: Where the rows live.
        sampler: Which rows are drawn; a `RandomSampler` by default.
        batch_size: Frames in a sample.
        transform: Applied to each sample, once it is on `device`.
        seed: Of the buffer's own generator. By default it is drawn from torch's global one.
        n_step: With `gamma`, samples hold the discounted sum of up to this many rewards, the
            `"next"` of the last step taken and `("next", "discount")`, which is `gamma ** steps`.
        gamma: The discount of one step.
        store_once: Keys whose values, successors under `"next"` and stacked frames are kept once.
        device: Where samples are delivered; by default they stay on the storage's device.
        prefetch: Samples to read and transform ahead on a thread.
        continuity_keys: Slices and n-step targets stop where one of these keys is not what the
            step before had under `"next"`. By default they are all the observations.

    >>> from tensordict import TensorDict
    >>> from rlkit.data import LazyTensorStorage
    >>> buffer = ReplayBuffer(LazyTensorStorage(4), batch_size=8)
    >>> buffer.extend(TensorDict(step=torch.arange(6), batch_size=[6])).tolist()
    [0, 1, 2, 3, 0, 1]
    >>> buffer[:]["step"].tolist(), tuple(buffer.sample().shape)
    ([4, 5, 2, 3], (8,))
    """

    default_keys: ClassVar[Mapping[str, Key]] = DEFAULT_KEYS
    storage: Storage = fixed()
    sampler: Sampler = fixed()
    seed: int | None = fixed()
    store_once: list[KeyPath] = fixed()
    prefetch: int = fixed()
    continuity_keys: list[KeyPath] | None = fixed()
    batch_size: int | None
    transform: Callable[[Any], Any] | None
    n_step: int
    gamma: float | None
    device: torch.device | None

    def __init__(
        self,
        storage: Storage,
        sampler: Sampler | None = None,
        batch_size: int | None = None,
        *,
        transform: Callable[[Any], Any] | None = None,
        seed: int | None = None,
        n_step: int = 1,
        gamma: float | None = None,
        store_once: Key | Iterable[Key] = (),
        device: torch.device | str | None = None,
        prefetch: int = 0,
        continuity_keys: Key | Iterable[Key] | None = None,
    ) -> None:
        sampler = RandomSampler() if sampler is None else sampler
        _check_parts(storage, sampler)
        self.storage, self.sampler, self.seed = storage, sampler, seed
        self.store_once = root_paths("store_once", store_once)
        self.prefetch = whole("prefetch", prefetch or 0, 0)
        if continuity_keys is not None:
            continuity_keys = root_paths("continuity_keys", continuity_keys)
        self.continuity_keys = continuity_keys
        self._lock, self._closed = threading.RLock(), False
        self._ring = ring = Ring(storage.max_size)
        self._layout = RaggedLayout() if isinstance(storage, ListStorage) else RowLayout()
        self._rows = FrameStorage(storage, self.store_once, ring) if self.store_once else storage
        self._repeat = RepeatedWrite(self._rows)
        self._episodes: EpisodeIndex | None = None
        self._awaited = AwaitedPriorities(ring) if sampler.uses_priorities else None
        self._reader = SampleReader(self._rows, self._layout, sampler)
        self._shows_rows = type(sampler).check_rows is not Sampler.check_rows
        self._prefetcher = Prefetcher(self.prefetch) if self.prefetch else None
        self.set_keys(**({"traj_ids": sampler.traj_key} if sampler.traj_key else {}))
        self._configure(batch_size, transform, n_step, gamma, device)
        self._rng = seeded(seed)
        claim(storage, sampler)
        sampler.ring = self._ring
        sampler.setup()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _ADJUSTABLE:
            with self._lock:
                settings = {each: getattr(self, each) for each in _ADJUSTABLE}
                self._configure(**settings | {name: value})
        else:
            super().__setattr__(name, value)

    def _configure(
        self, batch_size: Any, transform: Any, n_step: Any, gamma: Any, device: Any
    ) -> None:
        """Check the adjustable settings, and make them count from the next sample on."""
        if (n_step := whole("n_step", n_step)) > 1 and gamma is None:
            raise ValueError(f"n_step={n_step} needs gamma: pass the discount that the loss uses.")
        if n_step > 1 and (why := self.sampler.why_single_steps):
            raise ValueError(f"This sampler takes n_step=1, but got {n_step}: {why}.")
        if transform is not None and not callable(transform):
            raise TypeError(f"transform must be callable, but got {type(transform).__name__}.")
        if batch_size is not None:
            self.sampler.check_batch_size(batch_size := whole("batch_size", batch_size))
        elif self.prefetch:
            raise ValueError("prefetch needs to know what to read ahead: give batch_size too.")
        device = self.storage.device if device is None else to_torch_device(device)
        targets = None if gamma is None else NStep(self._ring, n_step, gamma)
        if targets and len(self):
            if not self._episodes:
                raise ValueError(
                    "The buffer has not kept track of episodes, so it cannot give n-step targets "
                    "for the rows that it holds. Give it gamma before the first write."
                )
            targets.check(of_data(self[:1]), self._keys)
        if (targets or self.sampler.needs_episodes) and not self._episodes:
            self._episodes = EpisodeIndex(self._ring, self.continuity_keys)
        if self._prefetcher:
            self._prefetcher.discard(self.sampler)
        self._reader.configure(targets, device, transform)
        one_by_one = transform or self._prefetcher or self._awaited
        self._stackable = self.storage.device is not None and not one_by_one
        values = batch_size, transform, n_step, gamma, device
        vars(self).update(zip(_ADJUSTABLE, values, strict=True))

    def set_keys(self, **keys: Key) -> Self:
        """Use other keys. Those of the reward, the flags and the discount lie under `"next"`."""
        if len(self):
            raise ValueError("The buffer has indexed its rows. Call set_keys before writing.")
        super().set_keys(**keys)
        self._keys = self._reader.keys = RowKeys(self.key, self.sampler.traj_key)
        return self

    def __len__(self) -> int:
        return self._ring.size

    # Writing

    @timed("buffer")
    def add(self, item: Any) -> int:
        """Write one step, or one item of a `ListStorage`, and return its slot."""
        return self._write(item, None, True).item()

    @timed("buffer")
    def extend(self, data: Any, keys: Key | Iterable[Key] | None = None) -> Tensor:
        """Write a batch and return the slots of its rows, in the batch's shape.

        A flat batch or a list is one env's steps in order, and `[*envs, time]` those of several.
        With `keys`, only those are stored. The batch's flags and ids still tell episodes apart.
        """
        return torch.from_numpy(self._write(data, keys, False))

    def _write(self, data: Any, keys: Any, one_item: bool) -> np.ndarray:
        with self._lock:
            self._settle()
            ring = self._ring
            first = ring.written % ring.capacity
            repeated = self._repeat.put(data, keys, one_item, first)
            batch = repeated or (of_item(data) if one_item else of_data(data))
            newest = ring.slots(first, count := batch.count)
            slots = newest if len(batch.shape) == 1 else batch.as_given(batch.in_shape(newest))
            if not count:
                return slots
            if not repeated:
                self._store(batch, stored := batch if keys is None else batch.select(keys), newest)
                if type(data) is TensorDict and not (self._episodes or self._shows_rows):
                    self._repeat.observe(stored, keys, first)
            ring.written += count
            ring.size, ring.num_envs = min(ring.written, ring.capacity), batch.envs
            self.sampler.on_write(newest if count <= ring.capacity else newest[-ring.capacity :])
            if self._awaited:
                self._awaited.wrote(slots, batch)
            return slots

    def _store(self, batch: Batch, stored: Batch, slots: np.ndarray) -> None:
        """Store that part of `batch`. All that can be refused comes before any change."""
        ring, episodes = self._ring, self._episodes
        if not stored.columns:
            raise ValueError("The data holds no tensor, so there is nothing to store.")
        if new_keys := not ring.size or type(self._layout) is RaggedLayout:
            self._keys.check_free(stored, self.sampler.reserved_keys)
            if targets := self._reader.targets:
                targets.check(stored, self._keys)
        if episodes:
            links = episodes.find(batch, stored, self._keys)
        if len(slots) > ring.capacity:
            stored, slots = stored.newest(ring.capacity), slots[-ring.capacity :]
        slots, columns = stored.in_shape(slots), self._layout.check(stored)
        self.sampler.check_rows(slots, stored.columns, self._keys)
        try:
            self._rows.write(slots, columns)
        except BaseException:
            if not ring.size:  # A first write that fails must fix no keys.
                self._rows.clear()
            raise
        if new_keys:
            self._layout.adopt(stored)
        if episodes:
            episodes.record(links)

    @timed("buffer")
    def update_priority(self, index: Any, priority: Any) -> None:
        """Set raw priorities, such as absolute TD errors. Of duplicates the largest counts.

        `priority` has the shape of `index`, or is one number. The priority of a sampled row that
        has since been overwritten is dropped. Samplers without priorities ignore the call, so one
        loop serves them all.
        """
        with self._lock:
            self._settle(wait=False)
            slots = check_slots(index, self._ring.size, from_end=False)
            slots, priorities = slots.ravel(), check_priorities(priority, slots).ravel()
            if self._awaited and slots.size:
                if (replaced := self._awaited.replaced(slots)) is not None:
                    slots, priorities = slots[~replaced], priorities[~replaced]
                if slots.size:
                    self.sampler.update_priority(slots, priorities)

    def truncate_episodes(self, traj_ids: Any = None) -> None:
        """Mark the newest step of each running episode as truncated, since none will follow.

        Episodes are those with these ids, if the rows have ids, or else the latest of each env.
        `rlkit.training.load` calls it when the episodes of an env could not be restored.
        """
        with self._lock:
            self._settle()
            storage, paths = without_frames(self._rows, self._layout.paths)
            slots = last_steps(storage, paths, self._ring, self._keys, traj_ids)
            flags = [self._keys[name] for name in FLAGS]
            for slot in slots:
                # An item of a list may be no step, but a whole episode or any other object.
                if getattr(self[slot], "batch_size", None) == ():
                    row = storage.read(np.array([slot]), paths)
                    storage.write(np.array([slot]), truncate(row, torch.tensor([True]), flags))
            if self._episodes:
                self._episodes.end(slots)

    # Reading

    def sample(self, batch_size: int | None = None, *, return_info: bool = False) -> Any:
        """Draw a batch. With `return_info`, also a dict of `index` and what the sampler adds."""
        sample, _ = self._next_sample(batch_size)
        return sample if return_info else sample[0]

    def __iter__(self) -> Iterator[Any]:
        """Yield samples to the end of the epoch, or for ever if the sampler has no epochs."""
        ends_epoch = False
        while not ends_epoch:
            (data, _), ends_epoch = self._next_sample(None)
            yield data

    @timed("buffer")
    def sample_stacks(self, most: int) -> list[Stack]:
        """The next samples, from one up to `most`, read together for a learner's native loop.

        They are those that `sample` would give in turn. The list is empty if samples must come
        one at a time: with priorities, a transform, prefetching or a `ListStorage`.
        """
        most = most if type(most) is int and most > 0 else whole("most", most)
        with self._lock:
            size, layout = self.batch_size, self._layout
            if not (self._stackable and size and self._ring.size) or ITEM in layout.paths:
                return []
            fitting = stack_bytes(self.storage.device) // (size * layout.row_bytes or 1)
            draws = stacked_draws(self.sampler, max(1, min(most, fitting)), size, self._rng)
            return [self._reader.stack(draw) for draw in draws]

    @timed("buffer")
    def _next_sample(self, batch_size: int | None) -> tuple[Sample, bool]:
        if batch_size is None:
            if (batch_size := self.batch_size) is None:
                raise ValueError("Give batch_size to ReplayBuffer(...) or to sample().")
        elif self._prefetcher and batch_size != self.batch_size:
            raise ValueError(
                f"A prefetching buffer draws only the batch_size that it was built with, which "
                f"is {self.batch_size}, but got {batch_size}."
            )
        else:
            self.sampler.check_batch_size(batch_size := whole("batch_size", batch_size))
        with self._lock:
            if not self._ring.size:
                self._settle(wait=False)
                raise ValueError("The buffer is empty. Call extend() before sampling.")
            future, written, reader = None, self._ring.written, self._reader
            if self._prefetcher:
                future, draw, written = self._prefetcher.next(
                    lambda: checked_draw(self.sampler, batch_size, self._rng),
                    lambda drawn: reader.deliver(drawn, reader.read(drawn)),
                    written,
                )
            else:
                draw = checked_draw(self.sampler, batch_size, self._rng)
                columns = reader.read(draw)
            if self._awaited:
                self._awaited.sampled(draw.extras.get("index", draw.slots), written)
        # The move and the transform run outside the lock, so that they hold up no writer.
        return future.result() if future else reader.deliver(draw, columns), draw.ends_epoch

    def __getitem__(self, index: Any) -> Any:
        """Copies of the rows in these slots as they were written: no n-step sum or transform."""
        if isinstance(index, str | tuple):
            raise TypeError(
                f"A buffer is indexed by slots, in one dimension, but got {index!r}. Pass an int, "
                "a list or a tensor of slots, and read keys from the result: buffer[:][key]."
            )
        with self._lock:
            self._settle()
            if isinstance(index, slice):
                index = np.arange(*index.indices(len(self)))
            slots = check_slots(index, len(self), from_end=True)
            if not len(self):
                return build({}, torch.Size(slots.shape), {}, self.storage.device)
            # Reading no rows still gives their keys, which one row supplies.
            each = np.atleast_1d(slots) if slots.size else np.zeros(1, np.int64)
            columns = self._rows.read(each, self._layout.paths)
        rows = self._layout.assemble(columns, {}, each.shape, self.storage.device)
        if not slots.size:
            return [] if isinstance(rows, list) else rows[torch.tensor(slots)]
        return rows if slots.ndim else rows[0]

    def newest(self, count: int) -> Any:
        """Copies of the newest `count` rows, or of all if there are fewer, in the order written.

        That order is step by step and, within a step, env by env.
        """
        with self._lock:
            count = min(whole("count", count, 0), len(self))
            return self[self._ring.slots(self._ring.written - count, count)]

    # Closing and saving

    def _settle(self, wait: bool = True) -> None:
        """Make sure, under the lock, that the buffer is open and no thread reads ahead."""
        if self._closed:
            raise ValueError("The buffer is closed, and its rows are gone.")
        if wait and self._prefetcher:
            self._prefetcher.wait()

    def close(self) -> None:
        """Free the rows and any scratch files, and end the prefetching thread.

        That also happens when a buffer is garbage-collected.
        """
        with self._lock:
            if self._prefetcher:
                self._prefetcher.close()
            self._rows.clear()
            self._repeat = RepeatedWrite(self._rows)  # The old one holds on to the rows.
            self._ring.size, self._closed = 0, True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _settings(self) -> dict[str, Any]:
        """What a buffer must have in common with the one whose state it loads."""
        return {
            "version": 1,
            "max_size": self.storage.max_size,
            "storage": "list" if isinstance(self.storage, ListStorage) else "tensors",
            "sampler": type(self.sampler).__name__,
            **self.sampler.settings(),
            "episodes indexed for slices or n_step": self._episodes is not None,
            "store_once": show(*self.store_once),
        }

    @contextmanager
    def held_state(self) -> Iterator[dict[str, Any]]:
        """The state without a copy, for `rlkit.training.save`. Other threads wait meanwhile."""
        with self._lock:
            self._settle()
            yield {
                "settings": self._settings(),
                "contents": view_contents(self._ring, self._episodes, self._rows, self._layout),
                "sampler": self.sampler.state_dict(),
                "generator": self._rng.bit_generator.state,
                "prefetched": self._prefetcher.state() if self._prefetcher else [],
                "batch_size": self.batch_size,
            }

    def state_dict(self) -> dict[str, Any]:
        """A copy of the rows, the cursor, the sampler's state and the generator."""
        with self.held_state() as state:
            sampler = copy.deepcopy(state.pop("sampler"))
            return copy_state(state, self.storage) | {"sampler": sampler}

    def check_state(self, state: dict[str, Any]) -> None:
        """Raise if `load_state_dict` would refuse `state`."""
        with self._lock:
            self._settle()
            check_settings(state, self._settings())
            SavedContents(state).check(self.storage, self._layout)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a state of a buffer that was built the same way."""
        with self._lock:
            self.check_state(state)
            self._repeat = RepeatedWrite(self._rows)
            SavedContents(state).restore(self._ring, self._episodes, self._rows, self._layout)
            self._awaited = self._awaited and AwaitedPriorities(self._ring)
            self.sampler.load_state_dict(copy.deepcopy(state["sampler"]))
            self._rng.bit_generator.state = state["generator"]
            queue = self._prefetcher or Prefetcher(0)
            queue.load(state["prefetched"], self.device, self._ring.written)
            if not (self._prefetcher and self.batch_size == state["batch_size"]):
                queue.discard(self.sampler)


def _check_parts(storage: Storage, sampler: Sampler) -> None:
    if not isinstance(storage, Storage) or not isinstance(sampler, Sampler):
        raise TypeError(
            "A ReplayBuffer takes a storage and a sampler, as in ReplayBuffer(LazyTensorStorage("
            f"100_000), RandomSampler()), but got {storage!r} and {sampler!r}."
        )
    if "max_size" not in vars(storage):
        raise TypeError(f"{type(storage).__name__} must call super().__init__(max_size).")
