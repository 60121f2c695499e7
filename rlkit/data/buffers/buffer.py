"""The replay buffer: a storage and a sampler behind one lock."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar, Self

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from rlkit._keys import Key, Keyed, own_path, show, to_paths
from rlkit._numbers import whole
from rlkit._tensordicts import Frame
from rlkit.data import columns as _columns
from rlkit.data.batching import Stack
from rlkit.data.buffers.checks import as_array, check_priorities, check_slots
from rlkit.data.buffers.contents import Contents
from rlkit.data.buffers.cuts import truncate
from rlkit.data.buffers.n_step import NStep
from rlkit.data.buffers.prefetch import Prefetcher, Sample
from rlkit.data.buffers.ring import Ring
from rlkit.data.buffers.samplers import Draw, RandomSampler, Sampler, SliceSampler
from rlkit.data.buffers.step_keys import DEFAULT_KEYS, StepKeys
from rlkit.data.buffers.storages import ListStorage, Storage

_CPU = torch.device("cpu")


class ReplayBuffer(Keyed):
    """Keeps the newest `storage.max_size` rows and draws batches of them.

    A sample carries `index`, the slots of its rows. If an observation has that key, or another
    that the buffer adds, the buffer's entry is in the group `"rlkit"`. All methods may be called
    from any thread, and one that refuses its input leaves the buffer as it was.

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

    >>> from rlkit.data import LazyTensorStorage
    >>> buffer = ReplayBuffer(LazyTensorStorage(4), batch_size=8)
    >>> buffer.extend(TensorDict(step=torch.arange(6), batch_size=[6])).tolist()
    [0, 1, 2, 3, 0, 1]
    >>> buffer[:]["step"].tolist(), tuple(buffer.sample().shape)
    ([4, 5, 2, 3], (8,))
    """

    default_keys: ClassVar[Mapping[str, Key]] = DEFAULT_KEYS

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
    ) -> None:
        sampler = RandomSampler() if sampler is None else sampler
        _check_parts(storage, sampler)
        if whole("n_step", n_step) > 1 and gamma is None:
            raise ValueError(f"n_step={n_step} needs gamma: pass the discount that the loss uses.")
        if transform is not None and not callable(transform):
            raise TypeError(f"transform must be callable, but got {type(transform).__name__}.")
        if prefetch and batch_size is None:
            raise ValueError("prefetch needs to know what to read ahead: give batch_size too.")
        if seed is not None and not isinstance(seed, int | np.integer):
            raise TypeError(f"seed must be an int, but got {type(seed).__name__}.")
        once = sorted({path for path in to_paths(store_once) if path})
        if any(path[0] == "next" for path in once):
            raise ValueError(f'store_once takes keys without "next", but got {show(*once)}.')
        self.storage, self.sampler, self.transform = storage, sampler, transform
        self.batch_size = None if batch_size is None else sampler._check_batch_size(batch_size)
        self.device = storage.device if device is None else torch.empty(0, device=device).device
        self._n_step = None if gamma is None else NStep(n_step, gamma)
        self._prefetcher = Prefetcher(whole("prefetch", prefetch)) if prefetch else None
        self._rng = np.random.default_rng(
            int(torch.randint(2**62, ())) if seed is None else int(seed) % 2**64
        )
        linked = gamma is not None or isinstance(sampler, SliceSampler)
        self._ring = Ring(storage.max_size, linked=linked)
        self._contents = Contents(storage, self._ring, once)
        self._lock, self._closed, self._sample_bytes = threading.RLock(), False, 0
        traj_key = sampler._traj_key if isinstance(sampler, SliceSampler) else None
        self.set_keys(**({"traj_ids": traj_key} if traj_key else {}))
        sampler._attach(self._ring)
        storage._in_use = True

    def set_keys(self, **keys: Key) -> Self:
        """Use other keys. Those of the reward, the flags and the discount lie under `"next"`."""
        if len(self):
            raise ValueError("The buffer has indexed its rows. Call set_keys before writing.")
        super().set_keys(**keys)
        self._keys = StepKeys(self.key, self.sampler, self._n_step)
        return self

    def __len__(self) -> int:
        return self._ring.size

    def _stack(self, most: int, most_bytes: int) -> Stack | None:
        """The next samples, up to `most` of them, if they can be read in one go."""
        plain = type(self.sampler) is RandomSampler and not (self.transform or self._prefetcher)
        size, on_cpu = self.batch_size, self.device == self.storage.device == _CPU
        with self._lock:
            if not (plain and on_cpu and size and len(self) and self.storage._holds_steps()):
                return None
            count = max(1, min(most, most_bytes // (self._sample_bytes or most_bytes)))
            draw = self.sampler._draw(count * size, self._rng)
            if self._n_step:
                columns, groups = self._gather(draw)
                columns = {path: rows.unflatten(0, (count, size)) for path, rows in columns.items()}
            else:
                columns, groups = self._gather(draw._replace(slots=draw.slots.reshape(count, size)))
        slots = torch.from_numpy(draw.slots.reshape(count, size))
        columns[own_path(columns, self._keys("index"))] = slots
        self._sample_bytes = self._sample_bytes or sum(rows.nbytes for rows in columns.values())
        return Stack(columns, Frame(torch.Size([size]), tuple(groups.items()), _CPU, None))

    def add(self, item: Any) -> int:
        """Write one step, or one item of a `ListStorage`, and return its slot."""
        slot = self._write_step(item) if type(item) is TensorDict and not item.ndim else None
        return int(self._write(_columns.one(item)) if slot is None else slot)

    def extend(self, data: Any) -> Tensor:
        """Write a batch and return the slots of its rows, in the batch's shape.

        A flat batch or a list is one env's steps in order, and `[*envs, time]` those of several.
        Each env continues its episode of the last call, unless the number of envs has changed.
        """
        slots = self._write_step(data) if type(data) is TensorDict and data.batch_size else None
        return torch.from_numpy(self._write(_columns.many(data)) if slots is None else slots)

    def _write_step(self, data: TensorDict) -> np.ndarray | None:
        with self._lock:
            self._settle()
            if (slots := self._contents.write_step(data)) is not None:
                self.sampler._written(slots.size)
        return slots

    def _write(self, batch: _columns.Batch) -> np.ndarray:
        if 0 in batch.shape:
            return np.moveaxis(np.zeros(batch.shape, np.int64), -1, batch.time)
        if not batch.columns:
            raise ValueError("The data holds no tensor, so there is nothing to store.")
        if self._ring.linked:
            self._keys.check(batch)
        with self._lock:
            self._settle()
            slots = self._ring.slots_for(batch.shape)
            self.sampler._written(self._contents.write(batch, slots, self._keys))
        return slots if batch.time == -1 else np.moveaxis(slots, -1, batch.time)

    def sample(self, batch_size: int | None = None, *, return_info: bool = False) -> Any:
        """Draw a batch. With `return_info`, also a dict of `index` and what the sampler adds."""
        sample, _ = self._next(batch_size)
        return sample if return_info else sample[0]

    def __iter__(self) -> Iterator[Any]:
        """Yield samples to the end of the epoch, or for ever if the sampler has no epochs."""
        last = False
        while not last:
            (data, _), last = self._next(None)
            yield data

    def _next(self, batch_size: int | None) -> tuple[Sample, bool]:
        size = self.batch_size if batch_size is None else batch_size
        if size is None:
            raise ValueError("Give batch_size to ReplayBuffer(...) or to sample().")
        if self._prefetcher and size != self.batch_size:
            raise ValueError(
                f"A prefetching buffer draws only the batch_size that it was built with, which "
                f"is {self.batch_size}, but got {size}."
            )
        size = self.sampler._check_batch_size(size)
        with self._lock:
            if not self._ring.size:
                self._settle()
                raise ValueError("The buffer is empty. Call extend() before sampling.")
            if self._prefetcher:
                future, last = self._prefetcher.next(
                    lambda: self.sampler._draw(size, self._rng),
                    lambda drawn: self._deliver(drawn, *self._gather(drawn)),
                )
                return future.result(), last
            draw = self.sampler._draw(size, self._rng)
            rows = self._gather(draw)
        return self._deliver(draw, *rows), draw.last

    def _gather(self, draw: Draw) -> tuple[_columns.Columns, Any]:
        if self._n_step:
            columns = self._n_step.take(self._contents, draw.slots, self._keys)
        else:
            columns = self._contents.take(draw.slots)
        return columns, self.storage._groups_at(draw.slots, columns)

    def _deliver(self, draw: Draw, columns: _columns.Columns, groups: Any) -> Sample:
        extras = {"index": torch.from_numpy(draw.slots)}
        for name, extra in draw.extras.items():
            extras[name] = torch.from_numpy(extra)
        if self.device is not None and not (self.device == self.storage.device == _CPU):
            columns, extras = (_columns.moved(each, self.device) for each in (columns, extras))
        named = {own_path(columns, self._keys(name)): extra for name, extra in extras.items()}
        names = (None, "time") if draw.slots.ndim == 2 else None
        data = _columns.assemble(columns, named, draw.slots.shape, groups, self.device, names)
        if self.transform is not None and (data := self.transform(data)) is None:
            raise TypeError("The buffer's transform returned None. It must return the sample.")
        return data, extras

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
            # Reading no rows still gives their keys, which one row supplies.
            each = np.atleast_1d(slots) if slots.size or not len(self) else np.zeros(1, np.int64)
            columns = self._contents.take(each)
            groups = self.storage._groups_at(each, columns)
        rows = _columns.assemble(columns, {}, each.shape, groups, self.storage.device)
        if each.size > slots.size:
            return [] if isinstance(rows, list) else rows[torch.tensor(slots)]
        return rows if slots.ndim else rows[0]

    def update_priority(self, index: Any, priority: Any) -> None:
        """Set raw priorities, such as absolute TD errors. Of duplicates the largest counts.

        `priority` has the shape of `index`, or is one number. Samplers without priorities
        ignore the call, so one loop serves them all.
        """
        with self._lock:
            if self._closed:
                self._settle()
            slots = check_slots(index, len(self), from_end=False)
            priorities = check_priorities(priority, slots)
            if slots.size:
                self.sampler._reprioritize(slots.ravel(), priorities.ravel())

    def truncate_episodes(self, traj_ids: Any = None) -> None:
        """Mark the newest step of each running episode as truncated, since none will follow.

        Episodes are those with these ids, if the rows have ids, or else the latest of each env.
        `rlkit.training.load` calls it when the episodes of an env could not be restored.
        """
        with self._lock:
            self._settle()
            truncate(self._contents, traj_ids, self._keys)

    def _settle(self) -> None:
        """Make sure, under the lock, that rows may be changed."""
        if self._closed:
            raise ValueError("The buffer is closed, and its rows are gone.")
        if self._prefetcher:
            self._prefetcher.settle()

    def close(self) -> None:
        """Free the rows and any scratch files, and end the prefetching thread."""
        with self._lock:
            if self._prefetcher:
                self._prefetcher.close()
            self._contents.clear()
            self._closed = True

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
            **self.sampler._settings(),
            "episodes indexed for slices or n_step": self._ring.linked,
            "store_once": show(*self._contents.once),
        }

    @contextmanager
    def held_state(self) -> Iterator[dict[str, Any]]:
        """The state without a copy, for `rlkit.training.save`. Other threads wait meanwhile."""
        with self._lock:
            self._settle()
            yield {
                "settings": self._settings(),
                "contents": self._contents.state(),
                "sampler": self.sampler._state(),
                "generator": self._rng.bit_generator.state,
                "prefetched": self._prefetcher.state() if self._prefetcher else [],
                "batch_size": self.batch_size,
            }

    def state_dict(self) -> dict[str, Any]:
        """A copy of the rows, the cursor, the sampler's state and the generator."""

        def copy(value: Any) -> Any:
            if isinstance(value, np.ndarray | Tensor):
                return self.storage._copy(torch.as_tensor(value))
            if isinstance(value, dict):
                return {key: copy(item) for key, item in value.items()}
            return [copy(item) for item in value] if isinstance(value, list) else value

        with self.held_state() as state:
            return copy(state)

    def check_state(self, state: dict[str, Any]) -> None:
        with self._lock:
            self._settle()
            parts = {"settings", "contents", "sampler", "generator", "prefetched", "batch_size"}
            if not isinstance(state, Mapping) or state.keys() != parts:
                raise ValueError("This is not the state of a ReplayBuffer.")
            for name, value in self._settings().items():
                if (saved := state["settings"].get(name)) != value:
                    raise ValueError(
                        f"The buffer has {name}: {value}, but the saved one had {saved}. Build "
                        "it with the same storage size, sampler and options."
                    )
            self._contents.check(state["contents"])

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a state of a buffer that was built the same way."""
        with self._lock:
            self.check_state(state)
            self._contents.load(state["contents"])
            self.sampler._load(state["sampler"])
            self._rng.bit_generator.state = state["generator"]
            queued = state["prefetched"]
            if queued and not (self._prefetcher and self.batch_size == state["batch_size"]):
                # This buffer cannot deliver them, so their rows are still due in the epoch.
                _, extras, _ = queued[0]
                self.sampler._rewind(as_array(extras["index"]))
                queued = []
            if self._prefetcher:
                self._prefetcher.load(queued, self.device)


def _check_parts(storage: Storage, sampler: Sampler) -> None:
    if not isinstance(storage, Storage) or not isinstance(sampler, Sampler):
        raise TypeError(
            "A ReplayBuffer takes a storage and a sampler, as in ReplayBuffer(LazyTensorStorage("
            f"100_000), RandomSampler()), but got {storage!r} and {sampler!r}."
        )
    if storage._in_use or hasattr(sampler, "_ring"):
        part = storage if storage._in_use else sampler
        raise ValueError(f"This {type(part).__name__} belongs to another buffer. Make a new one.")
