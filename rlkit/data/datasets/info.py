"""What a dataset knows beyond its rows, and a TensorDict that carries it along."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from rlkit._keys import ASIDE, KeyPath
from rlkit._tensordicts import Groups, Leaves, build, flatten, read
from rlkit.data.buffers.memory import raw
from rlkit.data.continuity import DONE
from rlkit.data.datasets.rows import row_bytes, spans
from rlkit.specs import Composite, Spec
from rlkit.specs.columns import TableColumn, columns_from_json
from rlkit.specs.serial import spec_from_json, spec_to_json

CUT_REWARD: KeyPath = (ASIDE, "cut_reward")
"""In chunks and on disk: the reward of the row after this one, if that gave no transition."""


@dataclass(frozen=True)
class DatasetInfo:
    """What a dataset knows beyond its rows. What it does not know is empty or None.

    Attributes:
        observation_columns: A table's observation columns, in the order in which they were given.
        action_columns: Likewise, its action columns.
        observation_spec: The recorded specs of the observations, by their keys.
        action_spec: The recorded spec of the action.
        env: The env in which a policy is to be scored, in the words of a run's settings: "env",
            and any of "env_kwargs", "wrappers" and "max_episode_steps".
        indices: Whether discrete values count from 0. If not, they are the env's own, which count
            from its space's `start`.
    """

    observation_columns: tuple[TableColumn, ...] = ()
    action_columns: tuple[TableColumn, ...] = ()
    observation_spec: Composite | None = None
    action_spec: Spec | Composite | None = None
    env: Mapping[str, Any] = field(default_factory=dict)
    indices: bool = True

    def to_json(self) -> dict[str, Any]:
        """The fields as JSON values."""
        fields = dict(vars(self))
        for name in ("observation_columns", "action_columns"):
            fields[name] = [vars(column) for column in fields[name]]
        for name in ("observation_spec", "action_spec"):
            fields[name] = None if fields[name] is None else spec_to_json(fields[name])
        return fields

    @classmethod
    def from_json(cls, described: Mapping[str, Any]) -> "DatasetInfo":
        """The inverse of `to_json`."""
        fields = dict(described)
        for name in ("observation_columns", "action_columns"):
            fields[name] = columns_from_json(fields[name])
        for name in ("observation_spec", "action_spec"):
            fields[name] = fields[name] and spec_from_json(fields[name])
        return cls(**fields)


def joined_info(infos: Sequence[DatasetInfo]) -> DatasetInfo:
    """What holds for all of several datasets. Tables with other columns or labels are refused."""
    first, *others = infos
    tables = list({(i.observation_columns, i.action_columns): None for i in infos})
    tables = [table for table in tables if any(table)]
    if len(tables) > 1:
        one, other = ({*seen, *acted} for seen, acted in tables[:2])
        names = sorted({column.name for column in one ^ other})
        raise ValueError(
            f"The tables differ in the places or labels of their columns {', '.join(names)}, so "
            "their rows cannot be joined. Give load_table all the files in one call."
        )
    agreed = {k: v for k, v in vars(first).items() if all(vars(i)[k] == v for i in others)}
    if tables:
        agreed["observation_columns"], agreed["action_columns"] = tables[0]
    return DatasetInfo(**agreed)


def _keeping(method: Callable[..., Any]) -> Callable[..., Any]:
    """A method that leaves the rows as they are, and so what is known of them."""

    def kept(self: "Dataset", *args: Any, **kwargs: Any) -> Any:
        return _describe(method(self, *args, **kwargs), self.info, self.cut_rewards)

    return kept


def _plainly(name: str) -> Callable[..., Any]:
    """A method that writes tensordict's own formats, which can name no other class."""

    def plain(self: "Dataset", *args: Any, **kwargs: Any) -> Any:
        return getattr(_plain(self if name.endswith("_") else self.copy()), name)(*args, **kwargs)

    return plain


class Dataset(TensorDict):
    """Transitions whose description lasts through indexing, copying and `torch.cat`.

    The description is no entry, so whatever takes transitions sees nothing but tensors.
    """

    info = DatasetInfo()
    cut_rewards: Tensor | None = None

    clone = _keeping(TensorDict.clone)
    select = _keeping(TensorDict.select)
    exclude = _keeping(TensorDict.exclude)
    to = _keeping(TensorDict.to)
    memmap, memmap_, memmap_like = map(_plainly, ("memmap", "memmap_", "memmap_like"))
    save, dumps, consolidate = map(_plainly, ("save", "dumps", "consolidate"))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _restore, (_plain(self.copy()), self.info.to_json(), self.cut_rewards)

    def __getitem__(self, index: Any) -> Any:
        found, cut = super().__getitem__(index), self.cut_rewards
        first = index[0] if isinstance(index, tuple) and index else index
        if isinstance(first, str) or not isinstance(found, TensorDict):
            return found
        index = index.cpu() if isinstance(index, Tensor) else index
        return _describe(found, self.info, None if cut is None else cut[index])

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.cat or not args or args[0][0].ndim != 1:
            return super().__torch_function__(func, types, args, kwargs)
        info = joined_info([dataset_info(part) for part in args[0]])
        cut = torch.cat([cut_rewards(part) for part in args[0]])
        joined = super().__torch_function__(func, types, args, kwargs)
        return _describe(joined, info, cut if cut.any() else None)


def _describe(data: Any, info: DatasetInfo, cut: Tensor | None) -> Any:
    if isinstance(data, TensorDict):
        data.__class__ = Dataset
        data.info, data.cut_rewards = info, cut
    return data


def _plain(data: Any) -> Any:
    data.__class__ = TensorDict
    for name in ("info", "cut_rewards"):
        vars(data).pop(name, None)
    return data


def _restore(data: TensorDict, info: Mapping[str, Any], cut: Tensor | None) -> Any:
    return _describe(data, DatasetInfo.from_json(info), cut)


torch.serialization.add_safe_globals([_restore])


def as_dataset(leaves: Leaves, groups: Groups, info: DatasetInfo) -> TensorDict:
    """The dataset of these columns, which may include `CUT_REWARD`."""
    cut = leaves.pop(CUT_REWARD, None)
    data = build(leaves, leaves[DONE].shape[:1], groups)
    cut = cut if cut is not None and cut.any() else None
    return data if cut is None and info == Dataset.info else _describe(data, info, cut)


def dataset_info(data: object) -> DatasetInfo:
    """What a dataset knows beyond its rows: column names, labels, specs and its env.

    The loaders supply it. Indexing, `clone`, `select`, `exclude`, `to`, `torch.cat` and
    `save_dataset` keep it. Other transitions have an empty one.
    """
    return data.info if isinstance(data, Dataset) else Dataset.info


def cut_rewards(data: TensorDictBase) -> Tensor:
    """For each row, the reward of the logged row after it, where that gave no transition."""
    cut = data.cut_rewards if isinstance(data, Dataset) else None
    return torch.zeros((), device="cpu").expand(data.batch_size) if cut is None else cut


def episode_returns(data: TensorDictBase, gamma: float = 1.0) -> Tensor:
    """The return of each episode of a dataset, discounted from its start, as float64.

    A cut episode's last logged row may have given no transition. Its reward counts here.

    >>> from rlkit.data import from_episodes
    >>> log = {"obs": [0.0, 1, 2], "actions": [1, 0, 1], "rewards": [1, 0, 8], "truncated": True}
    >>> data = from_episodes([log])
    >>> len(data), episode_returns(data).tolist(), episode_returns(data, gamma=0.5).tolist()
    (2, [9.0], [3.0])
    """
    rewards, done, cut = read(data, ("next", "reward")), read(data, DONE), cut_rewards(data)
    lasts = done[:-1, 0].nonzero()[:, 0].cpu()
    firsts = torch.cat([lasts.new_zeros(1), lasts + 1])
    returns = torch.zeros(len(firsts), dtype=torch.float64, device="cpu")
    for start, stop in spans(len(data), 64):
        rows = torch.arange(start, stop, device="cpu")
        episodes = torch.searchsorted(lasts, rows)
        paid = rewards[start:stop, 0].cpu().double() + gamma * cut[start:stop].double()
        if gamma != 1:
            paid *= gamma ** (rows - firsts[episodes]).double()
        returns.index_add_(0, episodes, paid)
    return returns


def fingerprint(data: TensorDictBase) -> str:
    """A checksum of a dataset's content, whatever file it came from. It reads all the rows."""
    info = dataset_info(data)
    total = zlib.crc32(repr((info.observation_columns, info.action_columns)).encode())
    for path, column in sorted(flatten(data).items()):
        total = zlib.crc32(repr((path, column.dtype, tuple(column.shape))).encode(), total)
        for start, stop in spans(len(column), row_bytes([column])):
            total = zlib.crc32(raw(column[start:stop]), total)
    return f"{total:08x}"
