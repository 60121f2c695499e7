"""A dataset as the offline recipes use it: checked against an env, summarised and sampled.

It may be mapped from a disk and larger than memory, so it is only ever read in pieces.
"""

from collections.abc import Collection, Iterator
from functools import cached_property
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.nn import functional as F

from rlkit._keys import ASIDE, KeyPath, show
from rlkit._tensordicts import Leaves, build, flatten, holds
from rlkit.data import random_batches
from rlkit.envs import ActionMask, CatFrames, NormalizeAction, RunningMoments, TransformedEnv
from rlkit.recipes.common.observations import observed
from rlkit.specs import Bounded, Categorical, MultiCategorical, Spec, Unbounded

_PIECE = 2**20  # Elements that are read at once.
_ROUNDING = 1e-4  # The share of its range by which a stored action may overstep a bound.
_CLIP = ", or pass --clip-actions if that env clipped them"
_ACTION, _REWARD = ("action",), ("next", "reward")
_ROW = (ASIDE, "row")
_DONE, _TERMINATED = ("next", "done"), ("next", "terminated")


class Transitions:
    """The columns of `data` that the env inside `env` needs, sampled as `env` would give them.

    `name` is the env's. The data may lack the `optional` observations. `frames` is the length of
    the stacks that `env` makes.

    Attributes:
        dataset: `data`, as it was given.
    """

    def __init__(
        self,
        data: TensorDictBase,
        env: TransformedEnv,
        name: str,
        clip_actions: bool = False,
        optional: Collection[KeyPath] = (),
        frames: int = 1,
    ) -> None:
        self.dataset = data
        self._size, self._name, stored = len(data), name, flatten(data)
        raw, flag = env.base_env, Unbounded((1,), torch.bool)
        seen = {k: spec for k, spec in observed(raw).items() if k in stored or k not in optional}
        self._specs = {**seen, **{("next", *key): spec for key, spec in seen.items()}}
        self._specs |= {_ACTION: raw.action_spec, _REWARD: Unbounded((1,))}
        self._specs |= {_DONE: flag, _TERMINATED: flag}
        self._columns = {key: self._fitted(stored, key, spec) for key, spec in self._specs.items()}
        action = raw.action_spec
        self._limits = (action.low, action.high) if isinstance(action, Bounded) else None
        for key, spec in self._specs.items():
            if key == _ACTION and isinstance(spec, Bounded):
                if not clip_actions:
                    span = (spec.high.double() - spec.low).nan_to_num(posinf=0)
                    self._check_range(key, _ROUNDING * span, _CLIP)
            elif isinstance(spec, Categorical | MultiCategorical):
                self._check_range(key)
        self._frames, self._dims = frames, {}
        self._transforms = []
        for transform in env.transform:
            if isinstance(transform, CatFrames):
                self._dims[transform.key_pairs[0][0]] = transform.dim
            elif not isinstance(transform, ActionMask) or transform.mask_key in seen:
                self._transforms.append(transform)
            if isinstance(transform, NormalizeAction) and transform.from_data:
                pieces = (piece.double().aminmax(dim=0) for _, piece in self._pieces(_ACTION))
                lowest, highest = map(torch.stack, zip(*pieces, strict=True))
                transform.fit(lowest.amin(0), highest.amax(0))

    def __len__(self) -> int:
        return self._size

    def batches(
        self, size: int, device: str, reward_shift: float = 0.0, reward_scale: float = 1.0
    ) -> Iterator[TensorDictBase]:
        """Rows drawn with torch's global generator, which a checkpoint restores."""
        columns = dict(self._columns)
        if self._dims:
            columns[_ROW] = torch.arange(self._size)
        for batch in random_batches(build(columns, torch.Size([self._size]), {}), size):
            batch = self._stacked(batch) if self._dims else self.transformed(batch)
            if reward_shift or reward_scale != 1:
                batch.get(_REWARD).add_(reward_shift).mul_(reward_scale)
            yield batch if device == "cpu" else batch.to(device)

    def transformed(self, batch: Any) -> Any:
        """Stored rows in the dtypes of the env, and behind its transforms but for the stacks."""
        for key in self._casts:
            if holds(batch, key):
                batch.set(key, batch.get(key).to(self._specs[key].dtype))
        if self._limits is not None and holds(batch, _ACTION):
            batch.get(_ACTION).clamp_(*self._limits)
        for transform in self._transforms:
            batch = transform(batch)
        return batch

    @cached_property
    def _casts(self) -> list[KeyPath]:
        return [
            key for key, column in self._columns.items() if column.dtype != self._specs[key].dtype
        ]

    @cached_property
    def _ends(self) -> Tensor:
        """The last row of each episode, after a -1."""
        return F.pad(self._columns[_DONE][:, 0].nonzero()[:, 0], (1, 0), value=-1)

    def _stacked(self, batch: Any) -> Any:
        """With the observations of earlier rows, which before an episode's start are its first."""
        rows = batch.pop(_ROW)
        starts = self._ends[torch.searchsorted(self._ends, rows) - 1] + 1
        earlier = [(rows - back).maximum(starts) for back in range(self._frames - 1, 0, -1)]
        stored = build(self._columns, torch.Size([self._size]), {})
        *past, batch = map(self.transformed, [*(stored[each] for each in earlier), batch])
        for key, dim in self._dims.items():
            frames = [*(each[key] for each in past), batch[key], batch["next", *key]]
            batch[key], batch["next", *key] = (
                torch.cat(frames[:-1], dim),
                torch.cat(frames[1:], dim),
            )
        return batch

    def moments(self, key: KeyPath) -> tuple[Tensor, Tensor]:
        """The mean and standard deviation of each element of a column, stacked as in a batch."""
        moments = RunningMoments(self._specs[key].shape)
        for _, piece in self._pieces(key):
            moments.update(piece)
        mean, std = moments.mean, moments.var.sqrt()
        if key in self._dims:
            return mean.tile(self._frames), std.tile(self._frames)
        return mean, std

    def longest(self) -> int:
        """The steps of the longest episode."""
        return int(self._ends.diff().max())

    @cached_property
    def returns(self) -> Tensor:
        """The sum of each episode's rewards."""
        totals = [carried := torch.zeros(1, dtype=torch.float64)]
        for start, piece in self._pieces(_REWARD):
            running = carried + piece.flatten().cumsum(0, dtype=torch.float64)
            totals.append(running[self._columns[_DONE][start : start + len(piece), 0]])
            carried = running[-1:]
        return torch.cat(totals).diff()

    def summary(self) -> dict[str, Any]:
        """What a run's summary says of its dataset."""
        return {"dataset_frames": len(self), "dataset_return": self.returns.mean().item()}

    def _pieces(self, key: KeyPath) -> Iterator[tuple[int, Tensor]]:
        rows = max(1, _PIECE // max(1, self._specs[key].shape.numel()))
        for start in range(0, self._size, rows):
            yield start, self._columns[key][start : start + rows]

    def _fitted(self, stored: Leaves, key: KeyPath, spec: Spec) -> Tensor:
        """A view of the column at `key` in the spec's shape. Only singletons may differ."""
        if key not in stored:
            raise KeyError(
                f"The dataset lacks {show(key)}, which {self._name} needs. It holds "
                f"{show(*stored)}. Name the env that it was recorded in."
            )
        column = stored[key]
        sizes = ([n for n in shape if n != 1] for shape in (column.shape[1:], spec.shape))
        # Choices and amounts may be stored as floats: the check of their range refuses fractions.
        categories = isinstance(spec, Categorical | MultiCategorical) or (
            key == _ACTION and not spec.dtype.is_floating_point
        )
        alike = categories or column.is_floating_point() == spec.dtype.is_floating_point
        if not alike or next(sizes) != next(sizes):
            raise ValueError(
                f"{show(key)} is {column.dtype} of shape {tuple(column.shape[1:])} in the dataset, "
                f"but {spec} in {self._name}. Name the env that the dataset was recorded in."
            )
        return column.view(self._size, *spec.shape)

    def _check_range(self, key: KeyPath, slack: Tensor | int = 0, advice: str = "") -> None:
        spec = self._specs[key]
        for start, piece in self._pieces(key):
            outside = (spec.project(piece).double() - piece).abs() > slack
            if outside.any():
                row = start + int(outside.nonzero()[0, 0])
                raise ValueError(
                    f"{show(key)} is {self._columns[key][row].tolist()} in row {row} of the "
                    f"dataset, but {spec} in {self._name}. Name the env that the dataset was "
                    f"recorded in{advice}."
                )
