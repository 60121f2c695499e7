"""Laying the steps of several envs and batches out as episodes, back to back."""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from rlkit._keys import own_path, show
from rlkit._tensordicts import Groups, Leaves
from rlkit.data.columns import ColumnTypes, types_of
from rlkit.data.continuity import (
    DONE,
    EPISODE,
    IS_INIT,
    TERMINATED,
    TRAJ_IDS,
    TRUNCATED,
    flag,
    is_out_of_order,
    truncate,
    unflagged_starts,
)
from rlkit.data.datasets.rows import check_alike, memory_budget, not_finite
from rlkit.data.datasets.streams import Stream


def _with_flags(leaves: Leaves) -> Leaves:
    """Rows with all three flags, as booleans. Those that are given keep their values."""
    done, terminated, truncated = (flag(leaves, path) for path in (DONE, TERMINATED, TRUNCATED))
    if terminated is None and truncated is None and (done is None or done.any()):
        raise KeyError(
            f"A dataset needs {show(TERMINATED)} or {show(TRUNCATED)} to tell how its episodes "
            f"end. The data holds {show(*leaves)}. For plain arrays, use from_episodes."
        )
    given = [each for each in (terminated, truncated, done) if each is not None]
    done = given[0] | given[-1] if done is None else done
    if terminated is None:
        terminated = done if truncated is None else done & ~truncated
    truncated = done & ~terminated if truncated is None else truncated
    flags = {DONE: done, TERMINATED: terminated, TRUNCATED: truncated}
    return leaves | {path: values[:, None] for path, values in flags.items()}


def _starts(leaves: Leaves) -> Tensor:
    """For all rows but the first, whether anything but a flag says that an episode starts."""
    running = ~leaves[DONE][:-1, 0]
    starts = unflagged_starts(leaves, running, ("source",))
    if not is_out_of_order(int(starts.sum()), int(running.sum())):
        return starts
    # The observations may differ on purpose, as when only the root's were normalised. Then the
    # ids hold from row to row, or `is_init` follows every end, which shuffled rows do not manage.
    marks = {path: leaf for path, leaf in leaves.items() if path[0] != "next"}
    declared, given = unflagged_starts(marks, running, ("source",)), flag(leaves, IS_INIT)
    has_ids = any(own_path(leaves, path) in leaves for path in (EPISODE, TRAJ_IDS))
    follows_ends = given is not None and not running.all() and given[1:].equal(~running)
    if follows_ends or (has_ids and not is_out_of_order(int(declared.sum()), int(running.sum()))):
        return declared
    return running  # Among shuffled rows, one that seems to continue another does so by chance.


def _part(leaves: Leaves, rows: slice, *, copy: bool = False) -> Leaves:
    return {path: leaf[rows].clone() if copy else leaf[rows] for path, leaf in leaves.items()}


@dataclass
class _Env:
    """The rows of an env that are not yet written. The last waits to see what follows it."""

    waiting: list[Leaves] = field(default_factory=list)
    last: Leaves | None = None
    size: int = 0

    def push(self, leaves: Leaves, *, alone: bool) -> list[Leaves]:
        """Take rows, and release those that can be written. Unless `alone`: whole episodes."""
        if self.last is not None:
            leaves = {path: torch.cat([self.last[path], leaf]) for path, leaf in leaves.items()}
        self.last = _part(leaves, slice(-1, None), copy=True)
        rows = truncate(_part(leaves, slice(-1)), _starts(leaves))
        ends = rows[DONE][:, 0].nonzero()
        ready = []
        if alone or len(ends):
            stop = len(rows[DONE]) if alone else int(ends[-1]) + 1
            ready, self.waiting, self.size = [*self.waiting, _part(rows, slice(stop))], [], 0
            rows = _part(rows, slice(stop, None))
        self.waiting.append(_part(rows, slice(None), copy=True))
        self.size += sum(leaf.nbytes for leaf in rows.values())
        return ready

    def end(self) -> list[Leaves]:
        """Release everything, with the running episode cut."""
        ready = [*self.waiting, truncate(self.last, torch.tensor([True]))] if self.last else []
        self.waiting, self.last, self.size = [], None, 0
        return ready


class EpisodeWriter:
    """Turns batches, in which each env continues, into chunks of a dataset."""

    def __init__(self) -> None:
        self._types: ColumnTypes = {}
        self._groups: Groups = {}
        self._ended, self._warned = True, False
        self._ids: set[int] = set()
        self._running_id = self._largest_id = -1

    def chunks(
        self, batches: Iterable[list[Stream]], *, one_batch: bool
    ) -> Iterator[tuple[Leaves, Groups]]:
        """The chunks. Nothing of `one_batch` is held back, and its envs come one after another."""
        envs: list[_Env] = []
        budget = memory_budget()
        for number, streams in enumerate(batches):
            if streams and len(streams) != len(envs):
                for env in envs:
                    yield from self._number(env.end())
                envs = [_Env() for _ in streams]
            for env, stream in zip(envs, streams, strict=False):
                for span in stream.spans():
                    leaves = _with_flags(stream.read(*span))
                    if not self._types:
                        self._types, self._groups = types_of(leaves, 1), stream.groups
                    check_alike(types_of(leaves, 1), self._types, f"Batch {number}")
                    yield from self._number(env.push(leaves, alone=one_batch or len(envs) == 1))
                if one_batch or env.size * len(envs) > budget:
                    yield from self._number(env.end())
        for env in envs:
            yield from self._number(env.end())
        if not self._types:
            raise ValueError("There are no transitions to save.")

    def _number(self, parts: list[Leaves]) -> Iterator[tuple[Leaves, Groups]]:
        """Set `is_init` and `episode`."""
        for leaves in parts:
            if not len(done := leaves[DONE][:, 0]):
                continue
            starts = torch.cat([torch.tensor([self._ended]), done[:-1]])
            given, self._ended = flag(leaves, IS_INIT), bool(done[-1])
            leaves[IS_INIT] = (starts if given is None else starts | given)[:, None]
            key = own_path(leaves, EPISODE)
            ids = leaves[key] = self._distinct(
                leaves.get(key, torch.zeros(len(done)).long()), starts
            )
            for path, rows in leaves.items():
                if not self._warned and len(bad := not_finite(path, rows)):
                    self._warned, episode = True, ids[bad[0]].tolist()
                    warnings.warn(
                        f"{show(path)} is not finite in episode {episode}. It is saved as it is, "
                        "and load_dataset will refuse it unless check=False.",
                        stacklevel=6,
                    )
            yield leaves, self._groups

    def _distinct(self, ids: Tensor, starts: Tensor) -> Tensor:
        """`ids`, with a new one for each episode whose own is taken, as in joined datasets."""
        if ids.numel() != len(ids):
            return ids
        chosen = [self._running_id]
        for given in ids.reshape(-1)[starts].tolist():
            chosen.append(self._largest_id + 1 if given in self._ids else given)
            self._ids.add(chosen[-1])
            self._largest_id = max(self._largest_id, chosen[-1])
        self._running_id = chosen[-1]
        dtype = ids.dtype if ids.is_floating_point() else torch.int64
        return torch.tensor(chosen, dtype=dtype)[starts.cumsum(0)].view(ids.shape).to(ids.dtype)
