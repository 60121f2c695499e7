"""A dataset as the offline recipes use it: checked against an env, summarised and sampled.

It may be mapped from a disk and larger than memory, so it is only ever read in pieces.
"""

from collections.abc import Collection, Iterator
from functools import cached_property
from typing import Any, Literal

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.nn import functional as F

from rlkit._keys import ASIDE, KeyPath, show
from rlkit._tensordicts import Leaves, build, flatten, holds
from rlkit.data import dataset_info, episode_returns, random_batches
from rlkit.data.continuity import DONE, TERMINATED
from rlkit.data.datasets.info import fingerprint
from rlkit.envs import ActionMask, CatFrames, NormalizeAction, RunningMoments, TransformedEnv
from rlkit.recipes.common.dataset_specs import in_terms_of
from rlkit.recipes.common.observations import observed
from rlkit.specs import Bounded, Categorical, MultiCategorical, Spec, Unbounded
from rlkit.training.estimation.steps import ACTION, REWARD

_PIECE = 2**20  # Elements that are read at once.
_ROUNDING = 1e-4  # The share of its range by which a stored action may overstep a bound.
_CLIP = (
    ", or pass --clip-actions to clip them, or --action-scale unit if -1 and 1 stand for the bounds"
)
_OTHER_DATA = "Use data that fits"
_ROW = (ASIDE, "row")


class Transitions:
    """The columns of `data` that the env inside `env` needs, sampled as `env` would give them.

    `name` is the env's, or "". The data may lack the `optional` observations. `frames` is the
    length of the stacks that `env` makes. With the `action_scale` "unit", -1 and 1 stand for the
    env's bounds, and with None, actions that may be meant so are refused. In a checkpoint it is a
    fingerprint, by which a resumed run notices other data.

    Attributes:
        dataset: `data`, as it was given.
    """

    optional = True  # Older checkpoints lack it.

    def __init__(
        self,
        data: TensorDictBase,
        env: TransformedEnv,
        name: str,
        clip_actions: bool = False,
        optional: Collection[KeyPath] = (),
        frames: int = 1,
        action_scale: Literal[None, "env", "unit"] = None,
    ) -> None:
        self.dataset = data
        raw, flag = env.base_env, Unbounded((1,), torch.bool)
        self._size, self._name, stored = len(data), name or "the run", in_terms_of(data, raw.specs)
        self._advice = "Name the env that the dataset was recorded in" if name else _OTHER_DATA
        seen = {k: spec for k, spec in observed(raw).items() if k in stored or k not in optional}
        self._specs = {**seen, **{("next", *key): spec for key, spec in seen.items()}}
        self._specs |= {ACTION: raw.action_spec, REWARD: Unbounded((1,))}
        self._specs |= {DONE: flag, TERMINATED: flag}
        self._columns = {key: self._fitted(stored, key, spec) for key, spec in self._specs.items()}
        action = raw.action_spec
        self._limits = (action.low, action.high) if isinstance(action, Bounded) else None
        if action_scale == "unit":
            self._columns[ACTION] = _from_unit_scale(self._columns[ACTION], action)
        elif name and action_scale is None:
            self._check_scale(action)
        for key, spec in self._specs.items():
            if key == ACTION and isinstance(spec, Bounded):
                if not clip_actions:
                    span = (spec.high.double() - spec.low).nan_to_num(posinf=0)
                    self._check_range(key, _ROUNDING * span, _CLIP)
            elif isinstance(spec, Categorical | MultiCategorical):
                self._check_range(key)
        self._frames, self._stack_dims = frames, {}
        self._transforms = []
        for transform in env.transform:
            if isinstance(transform, CatFrames):
                self._stack_dims[transform.key_pairs[0][0]] = transform.dim
            elif not isinstance(transform, ActionMask) or transform.mask_key in seen:
                self._transforms.append(transform)
            if isinstance(transform, NormalizeAction) and transform.from_data:
                transform.fit(*self._columns[ACTION].aminmax(dim=0))

    def __len__(self) -> int:
        return self._size

    def state_dict(self) -> dict[str, Any]:
        """What tells this dataset from another."""
        return {"rows": len(self), "fingerprint": self.fingerprint}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Raise unless `state` is that of the same data."""
        if state != self.state_dict():
            raise ValueError(
                f"The dataset has been replaced: the run learned from {state['rows']:,} rows with "
                f"the checksum {state['fingerprint']}, and this one has {len(self):,} with "
                f"{self.fingerprint}. Put the old one back, or start a new run, which can take "
                "this one's weights with --init-from."
            )

    @cached_property
    def fingerprint(self) -> str:
        """A checksum of the dataset's content."""
        return fingerprint(self.dataset)

    def in_env_terms(self) -> TensorDictBase:
        """The dataset as the env would have given it, before any transform."""
        data = self.dataset.select()
        for key, column in self._columns.items():
            data.set(key, column.to(self._specs[key].dtype))
        if self._limits is not None:
            data.set(ACTION, data.get(ACTION).clamp(*self._limits))
        return data

    def column(self, key: KeyPath) -> Tensor:
        """One entry of all rows, in the env's units."""
        return self._columns[key]

    def batches(
        self, size: int, device: str, reward_shift: float = 0.0, reward_scale: float = 1.0
    ) -> Iterator[TensorDictBase]:
        """Rows drawn with torch's global generator, which a checkpoint restores."""
        for batch in random_batches(self._table, size):
            batch = self._stacked(batch) if self._stack_dims else self.transformed(batch)
            if reward_shift or reward_scale != 1:
                batch.get(REWARD).add_(reward_shift).mul_(reward_scale)
            yield batch if device == "cpu" else batch.to(device)

    def stacks(self, count: int, size: int, **options: Any) -> TensorDictBase:
        """`count` of the `batches` at once, as `[count, size]`."""
        rows = next(self.batches(count * size, **options))
        leaves = {key: leaf.unflatten(0, (count, size)) for key, leaf in flatten(rows).items()}
        return build(leaves, torch.Size([count, size]), {})

    def transformed(self, batch: Any) -> Any:
        """Stored rows in the dtypes of the env, and behind its transforms but for the stacks."""
        for key in self._casts:
            if holds(batch, key):
                batch.set(key, batch.get(key).to(self._specs[key].dtype))
        if self._limits is not None and holds(batch, ACTION):
            batch.get(ACTION).clamp_(*self._limits)
        for transform in self._transforms:
            batch = transform(batch)
        return batch

    @cached_property
    def _table(self) -> TensorDictBase:
        columns = {key: column.contiguous() for key, column in self._columns.items()}
        if self._stack_dims:
            columns[_ROW] = torch.arange(self._size)
        return build(columns, torch.Size([self._size]), {})

    @cached_property
    def _casts(self) -> list[KeyPath]:
        return [
            key for key, column in self._columns.items() if column.dtype != self._specs[key].dtype
        ]

    @cached_property
    def _ends(self) -> Tensor:
        """The last row of each episode, after a -1."""
        return F.pad(self._columns[DONE][:, 0].nonzero()[:, 0], (1, 0), value=-1)

    def _stacked(self, batch: Any) -> Any:
        """With the observations of earlier rows, which before an episode's start are its first."""
        rows = batch.pop(_ROW)
        starts = self._ends[torch.searchsorted(self._ends, rows) - 1] + 1
        earlier = [(rows - back).maximum(starts) for back in range(self._frames - 1, 0, -1)]
        stored = build(self._columns, torch.Size([self._size]), {})
        *past, batch = map(self.transformed, [*(stored[each] for each in earlier), batch])
        for key, dim in self._stack_dims.items():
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
        if key in self._stack_dims:
            return mean.tile(self._frames), std.tile(self._frames)
        return mean, std

    def longest(self) -> int:
        """The steps of the longest episode."""
        return int(self._ends.diff().max())

    @cached_property
    def returns(self) -> Tensor:
        """The sum of each episode's rewards."""
        return episode_returns(self.dataset)

    def has_fixed_length(self) -> bool:
        """Whether actions cannot be seen to end an episode: none terminates, or all last alike."""
        lengths = self._ends.diff()
        ended = lengths[self._columns[TERMINATED][self._ends[1:], 0]]
        return bool((ended == lengths.max()).all())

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
                f"{show(*stored)}. {self._advice}."
            )
        column = stored[key]
        found, wanted = ([n for n in shape if n != 1] for shape in (column.shape[1:], spec.shape))
        # Choices and amounts may be stored as floats: the check of their range refuses fractions.
        categories = isinstance(spec, Categorical | MultiCategorical) or (
            key == ACTION and not spec.dtype.is_floating_point
        )
        alike = categories or column.is_floating_point() == spec.dtype.is_floating_point
        if not alike or found != wanted:
            raise ValueError(
                f"{show(key)} is {column.dtype} of shape {tuple(column.shape[1:])} in the dataset, "
                f"but {spec} in {self._name}. {self._advice}."
            )
        return column.view(self._size, *spec.shape)

    def _check_scale(self, spec: Spec) -> None:
        """Refuse actions that fill much of [-1, 1] and no more, if the env's bounds are others."""
        info = dataset_info(self.dataset)
        recorded = info.action_spec == spec or info.env.get("env") == self._name
        is_other = _has_finite_bounds(spec) and NormalizeAction.normalized_spec(spec) != spec
        if recorded or not is_other:
            return
        lowest, highest = map(float, self._columns[ACTION].aminmax())
        if -1 - _ROUNDING <= lowest < -0.5 and 0.5 < highest <= 1 + _ROUNDING:
            raise ValueError(
                f"The dataset's actions run from {lowest:.3g} to {highest:.3g}, but the action of "
                f"{self._name} is {spec}. Pass --action-scale unit if -1 and 1 stand for those "
                "bounds, or --action-scale env if the env took them as they are."
            )

    def _check_range(self, key: KeyPath, slack: Tensor | int = 0, advice: str = "") -> None:
        spec = self._specs[key]
        for start, piece in self._pieces(key):
            outside = (spec.project(piece).double() - piece).abs() > slack
            if outside.any():
                row = start + int(outside.nonzero()[0, 0])
                raise ValueError(
                    f"{show(key)} is {self._columns[key][row].tolist()} in row {row} of the "
                    f"dataset, but {spec} in {self._name}. {self._advice}{advice}."
                )


def _has_finite_bounds(spec: Spec) -> bool:
    real = isinstance(spec, Bounded) and spec.dtype.is_floating_point
    return real and bool((spec.high - spec.low).isfinite().all())  # type: ignore[attr-defined]


def _from_unit_scale(actions: Tensor, spec: Any) -> Tensor:
    if not _has_finite_bounds(spec):
        raise ValueError(f"action_scale='unit' needs real actions with bounds, but got {spec}.")
    return spec.low.lerp(spec.high, (actions.to(spec.dtype) + 1) / 2)
