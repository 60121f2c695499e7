"""Datasets: one flat TensorDict of transitions, with its episodes back to back."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from rlkit._disk import atomic_write
from rlkit._keys import own_path, show
from rlkit._tensordicts import Groups, Leaves, flatten, own_key
from rlkit.data.buffers.buffer import ReplayBuffer
from rlkit.data.continuity import EPISODE, IS_INIT
from rlkit.data.datasets import format as own_format
from rlkit.data.datasets import minari, sources
from rlkit.data.datasets.ends import EpisodeEnd, LoadOptions
from rlkit.data.datasets.info import (
    CUT_REWARD,
    DatasetInfo,
    as_dataset,
    cut_rewards,
    dataset_info,
    joined_info,
)
from rlkit.data.datasets.rows import Chunks, Scratch, check_disk, not_finite, row_bytes, spans
from rlkit.data.datasets.saving import EpisodeWriter
from rlkit.data.datasets.streams import Stream, of_tensordict, streams_of

_FORMATS = "a folder from save_dataset, a Minari folder or id, an HDF5 file or a .npz file"


def load_dataset(
    path: str | os.PathLike[str],
    *,
    keys: Mapping[str, str] | None = None,
    max_episode_steps: int | None = None,
    episode_end: EpisodeEnd | None = None,
    check: bool = True,
    scratch_dir: str | os.PathLike[str] | None = None,
) -> TensorDict:
    """Read a dataset: rlkit's own, a Minari folder or local id, HDF5 or `.npz`.

    rlkit's format is mapped, not read, and edits of the result never reach the files. The others
    are converted chunk by chunk. Nothing is unpickled or downloaded.

    Args:
        path: The file, folder or Minari id.
        keys: Which entry plays a role, as in `{"terminated": "dones"}`, where its name does not
            settle that. Any other role keeps an entry at the root: `{"goal": "infos/goal"}`.
        max_episode_steps: The time limit, for a file that does not mark it.
        episode_end: Why episodes end, for a file that does not say: "terminated" if the task ended
            them, and "truncated" if they were cut off. Such a file is refused without it.
        check: Verify checksums, refuse values that are not finite or the loss of every reward,
            and end episodes at jumps in the observations. That reads all the data.
        scratch_dir: Where a converted dataset goes if it needs over half of the free memory.
    """
    options = LoadOptions(keys or {}, max_episode_steps, episode_end, check, Scratch(scratch_dir))
    return read_dataset(Path(path).expanduser(), options)


def read_dataset(source: Path, options: LoadOptions) -> TensorDict:
    """As `load_dataset`. It notes in `options` which rows it leaves out."""
    if not (source / own_format.MANIFEST).is_file():
        return convert(source, options)
    if options.keys or options.max_episode_steps or options.episode_end:
        raise ValueError(
            f"{source} is in rlkit's format, which settles its keys and episodes. Leave keys, "
            "max_episode_steps and episode_end out."
        )
    data, memories = own_format.read(source, verify=options.check)
    if options.check:
        _check_finite(data, source)
    own_format.expect_random_reads(memories)
    return data


def from_episodes(
    episodes: Iterable[Any],
    *,
    keys: Mapping[str, str] | None = None,
    max_episode_steps: int | None = None,
    episode_end: EpisodeEnd | None = None,
    check: bool = True,
    scratch_dir: str | os.PathLike[str] | None = None,
) -> TensorDict:
    """Build a dataset from episodes, each a dict of arrays, tensors or lists.

    An episode of T steps has T + 1 `observations` (or T, and T `next_observations`), and T
    `actions` and `rewards`. It counts as truncated unless it has `terminated`, as one flag or as
    T, or `episode_end` says otherwise. Other spellings and the options are those of
    `load_dataset`.

    >>> data = from_episodes([{"obs": [0.0, 1, 2], "actions": [1, 0], "rewards": [5, 7]}])
    >>> data["next", "observation"].tolist(), data["next", "truncated"].tolist()
    ([[1.0], [2.0]], [[False], [True]])
    """
    if isinstance(episodes, Mapping | str) or not isinstance(episodes, Iterable):
        raise TypeError(
            f"from_episodes takes a list with a dict for each episode, but got a "
            f"{type(episodes).__name__}. Pass a single episode as [episode]."
        )
    options = LoadOptions(keys or {}, max_episode_steps, episode_end, check, Scratch(scratch_dir))
    each = (sources.episode_arrays(e, options, f"Episode {n}") for n, e in enumerate(episodes))
    chunks = (chunk for arrays in each for chunk in arrays.chunks())
    return numbered(options.scratch.gather(chunks), "the episodes", DatasetInfo(), options)


def save_dataset(
    data: TensorDictBase | ReplayBuffer | Iterable[TensorDictBase],
    path: str | os.PathLike[str],
    *,
    format: Literal["rlkit", "minari"] = "rlkit",
    metadata: Mapping[str, Any] | None = None,
    info: DatasetInfo | None = None,
) -> None:
    """Write transitions to the new folder `path`, chunk by chunk: all of them, or nothing.

    `data` is `[*envs, time]`, a buffer, or batches in which each env continues, such as a
    collector's. Episodes are laid back to back, one that is cut is marked truncated, and
    each gets `is_init` and an `episode` id of its own. `metadata` goes into the manifest, and
    so does `info`, which by default is the `dataset_info` of `data`.

    >>> import tempfile
    >>> data = from_episodes([{"obs": [0.0, 1, 2], "actions": [1, 0], "rewards": [5, 7]}])
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save_dataset(data, f"{folder}/tiny")
    ...     (load_dataset(f"{folder}/tiny") == data).all()
    True
    """
    if format not in ("rlkit", "minari"):
        raise ValueError(f'format must be "rlkit" or "minari", but got {format!r}.')
    if metadata and format == "minari":
        raise ValueError("metadata goes with rlkit's format only. Leave it out.")
    one_batch = isinstance(data, TensorDictBase | ReplayBuffer)
    if not one_batch and (isinstance(data, Mapping | str) or not isinstance(data, Iterable)):
        raise TypeError(
            "save_dataset(data, path) takes a TensorDict, a buffer or batches first, but got a "
            f"{type(data).__name__}. For plain arrays, use from_episodes."
        )
    try:
        metadata = json.loads(json.dumps(dict(metadata or {})))
    except (TypeError, ValueError) as error:
        raise TypeError(f"metadata must be a dict that JSON can hold: {error}.") from None
    target = Path(path).expanduser()
    own_format.refuse_used(target)
    with atomic_write(target.resolve()) as folder, ExitStack() as stack:
        folder.mkdir()
        batches: Any = [stack.enter_context(streams_of(data))] if one_batch else None
        if batches and (streams := batches[0]):
            steps, row = sum(stream.steps for stream in streams), streams[0].read(0, 1)
            sizes = {show(key): steps * values.nbytes for key, values in row.items()}
            check_disk(sizes, folder.parent, "Choose a path on a larger disk.")
        notes = _Notes()
        if isinstance(data, TensorDictBase):
            notes.take(data)
        chunks = EpisodeWriter().chunks(batches or map(notes.streams, data), one_batch=one_batch)
        if format == "minari":
            minari.write(folder, chunks, target.resolve())
        else:
            own_format.write(folder, notes.after(chunks), metadata, lambda: info or notes.info)


class _Notes:
    """What the batches that pass by know beyond their rows."""

    def __init__(self) -> None:
        self.info = DatasetInfo()
        self._rows = 0
        self._cuts: dict[int, Tensor] = {}

    def take(self, batch: TensorDictBase) -> None:
        """Note the next batch."""
        info = dataset_info(batch)
        self.info = joined_info([self.info, info]) if self._rows else info
        if batch.ndim == 1 and (cut := cut_rewards(batch)).any():
            self._cuts[self._rows] = cut
        self._rows += batch.batch_size.numel()

    def streams(self, batch: Any) -> list[Stream]:
        """The streams of the next batch."""
        streams = of_tensordict(batch)
        self.take(batch)
        return streams

    def after(self, chunks: Iterator[tuple[Leaves, Groups]]) -> Iterator[tuple[Leaves, Groups]]:
        """The chunks, and then the cut rewards. Flat batches are written in their order."""
        yield from chunks
        if self._cuts:
            column = torch.zeros(self._rows, device="cpu")
            for start, cut in self._cuts.items():
                column[start : start + len(cut)] = cut
            yield {CUT_REWARD: column}, {}


def convert(source: Path, options: LoadOptions) -> TensorDict:
    """The transitions in a file or folder that is not in rlkit's own format."""
    if folder := minari.find(source):
        dataset = minari.open_dataset(folder)
        chunks, info = minari.chunks(dataset, folder, options), minari.info(dataset, options)
    else:
        chunks, info = _chunks_in(source, options), DatasetInfo(indices=False)
    return numbered(options.scratch.gather(chunks), str(source), info, options)


def _chunks_in(source: Path, options: LoadOptions) -> Chunks:
    """Choose by a file's first bytes, since its suffix may be anything."""
    if not source.exists():
        raise FileNotFoundError(f"There is no dataset at {source}. Name {_FORMATS}.")
    if source.is_dir():
        raise ValueError(f"{source} has no {own_format.MANIFEST}. Name {_FORMATS}.")
    with source.open("rb") as file:
        start = file.read(4)
    suffix = source.suffix.lower()
    if start[:1] == b"\x80":
        raise sources.pickled(source)
    if start[:2] == b"PK" or (suffix == ".npz" and start != b"\x89HDF"):
        return sources.npz_chunks(source, options)
    if start == b"\x89HDF" or suffix in (".h5", ".hdf5"):
        return sources.hdf5_chunks(source, options)
    raise ValueError(
        f"{source} is not in a format that rlkit reads. Name {_FORMATS}. "
        "Make a dataset of a table with `rlkit convert` or load_table."
    )


def numbered(leaves: Leaves, where: str, info: DatasetInfo, options: LoadOptions) -> TensorDict:
    """The dataset of these transitions, with its episodes numbered."""
    if not leaves:
        raise ValueError(
            f"There are no transitions in {where}. A step counts if it terminates or if the "
            "observation after it is known."
        )
    cut = leaves.get(CUT_REWARD)
    if options.check and cut is not None and cut.any() and not leaves["next", "reward"].any():
        raise ValueError(
            f"No transition of {where} would have a reward: all rewards stand in the last rows of "
            "truncated episodes, which have no next observation. If the task ended there, pass "
            "episode_end='terminated', or flag those rows as terminated. If it was cut off, add "
            "each episode's final observation."
        )
    starts = leaves[IS_INIT][:, 0]
    leaves[own_path(leaves, EPISODE)] = starts.cumsum(0).sub_(1)
    return as_dataset(dict(sorted(leaves.items())), {}, info)


def _check_finite(data: TensorDict, source: Path) -> None:
    for path, column in flatten(data).items():
        for start, stop in spans(len(column), row_bytes([column])):
            if len(bad := not_finite(path, column[start:stop])):
                row = start + int(bad[0])
                raise ValueError(
                    f"{source} has a NaN or an infinity in {show(path)} at row {row} (episode "
                    f"{data[own_key(data, EPISODE)][row].tolist()}). Pass check=False to "
                    "load it anyway, and audit it to list all such rows."
                )
