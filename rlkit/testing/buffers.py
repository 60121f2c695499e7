"""Checks that a sampler or a storage keeps to its interface, run through real buffers."""

import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from rlkit._keys import KeyPath, show
from rlkit._tensordicts import flatten
from rlkit.data import LazyTensorStorage, ReplayBuffer, Sampler, Storage
from rlkit.testing.assertions import require
from rlkit.training import load, save

_EPISODE = 50  # Steps.
_SECOND_ENV = 1000  # The id of its first row.


def _check_maker(make: object, example: str) -> None:
    if not callable(make):
        raise TypeError(
            f"The check needs several fresh parts, so it takes a class or a function that makes "
            f"one, as in {example}, but got a {type(make).__name__} object."
        )


@contextmanager
def _trying(what: str) -> Iterator[None]:
    """Report a refusal by the buffer or by a checkpoint as a failed check."""
    try:
        yield
    except (TypeError, ValueError, LookupError, RuntimeError) as error:
        raise AssertionError(f"{what} failed with {type(error).__name__}: {error}") from error


def _rows(ids: Tensor) -> TensorDict:
    """Transitions in which every value follows from the row's id, and fits into 16 bits."""
    value = ids[..., None].float()
    after = {"observation": (value + 1).expand(*ids.shape, 3), "reward": value % 4}
    after["done"] = value % _EPISODE == _EPISODE - 1
    pixels = (ids % 256).byte()[..., None, None].expand(*ids.shape, 2, 2)
    rows = {"id": ids, "observation": value.expand(*ids.shape, 3), "pixels": pixels}
    return TensorDict({**rows, "next": after}, ids.shape).clone()


def _steps(start: int, stop: int) -> TensorDict:
    """Those steps of two envs."""
    return _rows(torch.arange(start, stop) + torch.tensor([[0], [_SECOND_ENV]]))


def _restored(saved: ReplayBuffer, fresh: ReplayBuffer) -> ReplayBuffer:
    with tempfile.TemporaryDirectory() as folder:
        save(folder, buffer=saved)
        load(folder, buffer=fresh)
    return fresh


def check_sampler(make_sampler: Callable[[], Sampler], *, batch_size: int = 16) -> None:
    """Assert that the samplers from `make_sampler` work in a buffer as the built-in ones do.

    They draw filled slots while the buffer fills and wraps around, use no randomness but the
    buffer's, leave earlier samples alone, keep sequences within an episode, heed priorities if
    they take any, and go on from a checkpoint with the same draws, also when prefetching.

    >>> from rlkit.data import PrioritizedSampler
    >>> check_sampler(PrioritizedSampler)
    """
    _check_maker(make_sampler, "check_sampler(lambda: MySampler(...))")

    def filled(**options: Any) -> ReplayBuffer:
        storage = LazyTensorStorage(131)
        buffer = ReplayBuffer(storage, make_sampler(), batch_size, seed=0, **options)
        buffer.extend(_steps(0, 40))
        return buffer

    def run(buffer: ReplayBuffer, turns: range, power: int = 1) -> list[Any]:
        samples, copies = [], []
        for turn in turns:
            buffer.extend(_steps(40 + 7 * turn, 47 + 7 * turn))
            samples.append(sample := buffer.sample())
            copies.append({key: value.tolist() for key, value in flatten(sample).items()})
            buffer.update_priority(sample["index"], (1.0 + sample["id"] % 5) ** power)
        for sample, copy in zip(samples, copies, strict=True):
            for key, value in flatten(sample).items():
                require(
                    value.tolist() == copy[key],
                    f"{show(key)} of a sample changed later. Return new arrays from draw.",
                )
            if sample.ndim == 2:
                real = sample.get("mask", torch.ones_like(sample["id"], dtype=torch.bool))[:, 1:]
                follows = (sample["id"].diff() == 1) & ~sample["next", "done"][:, :-1, 0]
                require(
                    follows[real].all(),
                    "A sequence leaves its episode or its env. Find its steps with ring.follow.",
                )
        return copies

    with _trying("Drawing"):
        draws = run(filled(), range(12))
        require(
            run(filled(), range(12)) == draws,
            "Two buffers with one seed drew different rows. Use only the rng that draw is given.",
        )
        if make_sampler().uses_priorities:
            require(
                run(filled(), range(12), power=-3) != draws,
                "Other priorities gave the same samples, although the sampler takes priorities.",
            )
    for prefetch in (0, 2):
        with _trying("Saving and loading"), filled(prefetch=prefetch) as saved:
            run(saved, range(7))
            with _restored(saved, filled(prefetch=prefetch)) as restored:
                require(
                    run(restored, range(7, 14)) == run(saved, range(7, 14)),
                    "A restored buffer drew other rows than the saved one. Put all that draws "
                    "depend on into state_dict, and take it back in load_state_dict.",
                )


def check_storage(make_storage: Callable[[int], Storage], *, tolerance: float = 0.0) -> None:
    """Assert that `make_storage(max_size)` works in a buffer as the built-in storages do.

    It gives back what was written, for slots of any shape and any of the keys, shares no memory
    with its caller, can be cleared, and serves n-step targets, `store_once` and checkpoints. One
    that compresses floats may be off by the relative `tolerance`.

    >>> from rlkit.data import LazyMemmapStorage
    >>> check_storage(LazyMemmapStorage)
    """
    _check_maker(make_storage, "check_storage(lambda max_size: MyStorage(max_size, ...))")

    def compare(found: Mapping[KeyPath, Tensor], expected: TensorDict, what: str) -> None:
        wanted = flatten(expected)
        require(found.keys() == wanted.keys(), f"{what} gave {show(*found)}, not {show(*wanted)}.")
        for key, values in wanted.items():
            torch.testing.assert_close(
                found[key].cpu(),
                values,
                rtol=tolerance if values.is_floating_point() else 0,
                atol=0,
                msg=lambda why, key=key: f"{what} gave a wrong {show(key)}. {why}",  # type: ignore[misc]
            )

    with _trying("Writing and reading"):
        storage, held = make_storage(8), torch.zeros(8, dtype=torch.int64)
        for turn, where in enumerate([[0, 1, 2], [[3, 5, 7], [4, 6, 0]], 2, [[7], [1]]]):
            slots = np.array(where)
            held[slots] = torch.arange(slots.size).view(slots.shape) + 10 * turn
            storage.write(slots, flatten(written := _rows(held[slots])))
            written.zero_()  # The storage must have its own copy.
        keys = list(flatten(written))
        for where in ([5], list(range(8)), [7, 7, 0], [[1, 2], [6, 1]], [[[4, 3]]]):
            for _ in range(2):
                slots = np.array(where)
                compare(found := storage.read(slots, keys), _rows(held[slots]), f"read({where})")
                for values in found.values():
                    values.zero_()  # And so must the caller.
        some = storage.read(np.array([3]), [("id",)])
        compare(some, _rows(held[[3]]).select("id"), "Reading one key")
        compare(storage.view(6, keys), _rows(held[:6]), "view(6)")
        devices = {values.device for values in storage.read(np.array([0]), keys).values()}
        require(
            storage.device is None or devices == {storage.device},
            f"read gave tensors on {devices}, but the storage's device is {storage.device}.",
        )
        storage.clear()
        other = TensorDict(id=torch.ones(2, 5), batch_size=[2])
        storage.write(np.arange(2), flatten(other))
        compare(storage.read(np.arange(2), [("id",)]), other, "Reading after clear")

    for once in ([], ["observation"]):
        options: dict[str, Any] = {"n_step": 2, "gamma": 0.5, "store_once": once}
        with _trying("Saving and loading"):
            saved = ReplayBuffer(make_storage(20), **options)
            saved.extend(_steps(0, 13))
            restored = _restored(saved, ReplayBuffer(make_storage(20), **options))
            restored.extend(_steps(13, 15))
            sample = restored.sample(64).cpu()
        ids = sample["id"]
        two_steps = (ids % _SECOND_ENV < 14)[:, None]
        expected = _rows(ids).set("next", _rows(ids + two_steps[:, 0])["next"])
        expected["next", "reward"] = ids[:, None] % 4 + two_steps * 0.5 * ((ids[:, None] + 1) % 4)
        expected["next", "discount"] = torch.where(two_steps, 0.25, 0.5)
        compare(flatten(sample.exclude("index")), expected, "A restored n-step buffer")
