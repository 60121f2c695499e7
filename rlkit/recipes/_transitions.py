"""A dataset as the offline recipes use it: checked against an env, summarised and sampled.

It may be mapped from a disk and larger than memory, so it is only ever read in pieces.
"""

from collections.abc import Iterator, Mapping

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from rlkit._keys import Path, show
from rlkit._moments import RunningMoments
from rlkit._tensordicts import Leaves, build, flatten
from rlkit.data import random_batches
from rlkit.specs import Bounded, Categorical, MultiCategorical, Spec, Unbounded

_PIECE = 2**20  # Elements that are read at once.
_ROUNDING = 1e-4  # The share of its range by which a stored action may overstep a bound.
_CLIP = ", or pass --clip-actions if that env clipped them"
_ACTION, _REWARD = ("action",), ("next", "reward")
_DONE, _TERMINATED = ("next", "done"), ("next", "terminated")


class Transitions:
    """The columns of `data` that an env with these specs needs. `name` is the env's."""

    def __init__(
        self,
        data: TensorDictBase,
        observed: Mapping[Path, Spec],
        action: Spec,
        name: str,
        clip_actions: bool = False,
    ) -> None:
        flag = Unbounded((1,), torch.bool)
        self._specs = {**observed, **{("next", *key): spec for key, spec in observed.items()}}
        self._specs |= {_ACTION: action, _REWARD: Unbounded((1,)), _DONE: flag, _TERMINATED: flag}
        self._size, self._name, stored = len(data), name, flatten(data)
        self._columns = {key: self._fitted(stored, key, spec) for key, spec in self._specs.items()}
        self._limits = (action.low, action.high) if isinstance(action, Bounded) else None
        for key, spec in self._specs.items():
            if key == _ACTION and isinstance(spec, Bounded):
                if not clip_actions:
                    self._check_range(key, _ROUNDING * (spec.high - spec.low), _CLIP)
            elif isinstance(spec, Categorical | MultiCategorical):
                self._check_range(key)

    def __len__(self) -> int:
        return self._size

    def batches(
        self, size: int, device: str, reward_shift: float = 0.0, reward_scale: float = 1.0
    ) -> Iterator[TensorDict]:
        """Rows drawn with torch's global generator, which a checkpoint restores."""
        dtypes = {key: spec.dtype for key, spec in self._specs.items()}
        casts = [key for key, column in self._columns.items() if column.dtype != dtypes[key]]
        for batch in random_batches(build(self._columns, torch.Size([self._size]), {}), size):
            for key in casts:
                batch.set(key, batch.get(key).to(dtypes[key]))
            if self._limits is not None:
                batch.get(_ACTION).clamp_(*self._limits)
            if reward_shift or reward_scale != 1:
                batch.get(_REWARD).add_(reward_shift).mul_(reward_scale)
            yield batch if device == "cpu" else batch.to(device)

    def moments(self, key: Path) -> tuple[Tensor, Tensor]:
        """The mean and standard deviation of each element of a column."""
        moments = RunningMoments(self._specs[key].shape)
        for _, piece in self._pieces(key):
            moments.update(piece)
        return moments.mean, moments.var.sqrt()

    def returns(self) -> Tensor:
        """The sum of each episode's rewards."""
        totals = [carried := torch.zeros(1, dtype=torch.float64)]
        for start, piece in self._pieces(_REWARD):
            running = carried + piece.flatten().cumsum(0, dtype=torch.float64)
            totals.append(running[self._columns[_DONE][start : start + len(piece), 0]])
            carried = running[-1:]
        return torch.cat(totals).diff()

    def _pieces(self, key: Path) -> Iterator[tuple[int, Tensor]]:
        rows = max(1, _PIECE // self._specs[key].shape.numel())
        for start in range(0, self._size, rows):
            yield start, self._columns[key][start : start + rows]

    def _fitted(self, stored: Leaves, key: Path, spec: Spec) -> Tensor:
        """A view of the column at `key` in the spec's shape. Only singletons may differ."""
        if key not in stored:
            raise KeyError(
                f"The dataset lacks {show(key)}, which {self._name} needs. It holds "
                f"{show(*stored)}. Name the env that it was recorded in."
            )
        column = stored[key]
        sizes = ([n for n in shape if n != 1] for shape in (column.shape[1:], spec.shape))
        # Categories may be stored as floats: the check of their range also refuses fractions.
        categories = isinstance(spec, Categorical | MultiCategorical)
        alike = categories or column.is_floating_point() == spec.dtype.is_floating_point
        if not alike or next(sizes) != next(sizes):
            raise ValueError(
                f"{show(key)} is {column.dtype} of shape {tuple(column.shape[1:])} in the dataset, "
                f"but {spec} in {self._name}. Name the env that the dataset was recorded in."
            )
        return column.view(self._size, *spec.shape)

    def _check_range(self, key: Path, slack: Tensor | int = 0, advice: str = "") -> None:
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
