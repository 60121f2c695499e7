"""The specs that a dataset implies, and a dataset in the terms of specs that are given."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlkit._keys import ASIDE, KeyPath, show
from rlkit._tensordicts import Leaves, flatten
from rlkit.data import dataset_info
from rlkit.envs import EnvSpecs
from rlkit.envs.layout import Foreign, nest
from rlkit.specs import (
    Binary,
    Bounded,
    Categorical,
    Composite,
    Spec,
    Unbounded,
    action_bounds,
    to_gymnasium,
)
from rlkit.specs.columns import TableColumn, by_key, labels_of
from rlkit.training.estimation.steps import ACTION, observation_keys

_MOST_CHOICES = 256  # A whole number that spans more is an amount.
# A saved rollout may hold these, but no policy could be given them.
_BOOKKEEPING = {ASIDE, "episode_reward", "episode_cost", "step_count", "recurrent_state"}


def specs_of(data: TensorDictBase, low: Sequence[float], high: Sequence[float]) -> EnvSpecs:
    """The recorded specs, or else those that the values suggest. `low` and `high` bound actions."""
    info, stored = dataset_info(data), flatten(data)
    keys = [key for key in observation_keys(stored) if not _BOOKKEEPING & {*key}]
    if ACTION not in stored or not keys:
        raise KeyError(
            f'Training with no env needs "action" and observations before and after each step, but '
            f"the dataset holds {show(*stored)}."
        )
    columns = by_key((*info.observation_columns, *info.action_columns))

    def inferred(key: KeyPath, *values: Tensor) -> Spec:
        if key in columns and columns[key][0].labels:
            return Categorical(len(labels_of(columns[key])))
        return _suggested(values, info.indices)

    seen = {key: inferred(key, stored[key], stored["next", *key]) for key in keys}
    observation = nest(seen, {}) if info.observation_spec is None else info.observation_spec
    action = inferred(ACTION, stored[ACTION]) if info.action_spec is None else info.action_spec
    if isinstance(action, Bounded | Unbounded):
        action = _bounded(action, stored[ACTION], low, high)
    elif low or high:
        raise ValueError(f"action_low and action_high bound amounts, but the action is {action}.")
    found_mask = ("action_mask",) in observation
    foreign = Foreign(
        to_gymnasium(action), None, found_mask, {}, info.observation_columns, info.action_columns
    )
    return EnvSpecs.of(observation, action).replace(foreign=foreign)


def _suggested(columns: Sequence[Tensor], indices: bool) -> Spec:
    shape, dtype = columns[0].shape[1:], columns[0].dtype
    if dtype.is_floating_point:
        return Unbounded(shape or (1,))
    if dtype == torch.uint8 and len(shape) > 1:
        return Bounded(0, 255, shape, dtype)
    if shape.numel() == 1:
        least, most = min(int(x.min()) for x in columns), max(int(x.max()) for x in columns)
        start = min(least, 0) if indices else least
        if most - start < _MOST_CHOICES:
            return Categorical(most - start + 1, start=start)
    return Binary(shape) if dtype == torch.bool else Unbounded(shape or (1,), torch.int64)


def _bounded(spec: Spec, actions: Tensor, low: Sequence[float], high: Sequence[float]) -> Bounded:
    """`spec` with the bounds that are given. The logged extremes stand in for any that it lacks."""
    logged = actions.view(-1, *spec.shape).aminmax(dim=0)
    bounds = []
    for given, own, extreme in zip((low, high), action_bounds(spec), logged, strict=True):
        if len(given) not in (0, 1, own.numel()):
            raise ValueError(
                f"action_low and action_high take one number, or one for each of the action's "
                f"{own.numel()} elements, but got {given}."
            )
        if given:
            own = torch.tensor(given, dtype=torch.float64).expand(own.numel()).view(spec.shape)
        bounds.append(own.double().where(own.isfinite(), extreme.double()).to(spec.dtype))
    if (bounds[0] > bounds[1]).any():
        raise ValueError(
            f"action_low must not exceed action_high, but they are {bounds[0].tolist()} and "
            f"{bounds[1].tolist()}. One that is not given is the logged extreme."
        )
    return Bounded(bounds[0], bounds[1], spec.shape, spec.dtype)


def in_terms_of(data: TensorDictBase, specs: EnvSpecs) -> Leaves:
    """The dataset's columns, with the places of a table's and the indices that `specs` expect."""
    info, stored, foreign = dataset_info(data), flatten(data), specs.foreign
    theirs = (*info.observation_columns, *info.action_columns)
    ours = (*foreign.observation_columns, *foreign.action_columns) if foreign else ()
    if theirs and ours:
        return stored if theirs == ours else stored | _rearranged(stored, theirs, ours)
    labelled = {key: labels_of(each) for key, each in by_key(theirs).items() if each[0].labels}
    for key, spec in (specs.flat.observed | specs.flat.actions).items():
        start = torch.as_tensor(getattr(spec, "start", 0))
        own = {path: stored[path] for path in (key, ("next", *key)) if path in stored}
        if key in labelled:
            numbers = _numbers(labelled[key], key, spec)
            stored |= {path: numbers[column] - start for path, column in own.items()}
        elif start.any() and (not info.indices or any(x.min() < 0 for x in own.values())):
            stored |= {path: column - start for path, column in own.items()}
    return stored


def _numbers(labels: list[Any], key: KeyPath, spec: Spec | Composite) -> Tensor:
    if np.asarray(labels).dtype.kind not in "bif":
        raise ValueError(
            f"{show(key)} has the labels {labels!r:.200} in the dataset, and nothing says which "
            f"values of the env's {spec} they stand for. Leave the env out, or log its numbers."
        )
    return torch.tensor(labels) * 1  # The product makes booleans whole numbers.


def _rearranged(
    stored: Leaves, theirs: Sequence[TableColumn], ours: Sequence[TableColumn]
) -> Leaves:
    """The entries of another table, whose columns may have other places and other labels."""
    named, entries = {column.name: column for column in theirs}, by_key(theirs)

    def values(wanted: TableColumn, prefix: KeyPath) -> Tensor:
        found = named.get(wanted.name)
        if found is None or bool(found.labels) != bool(wanted.labels):
            raise ValueError(
                f"The policy needs the column {wanted.name!r}, as "
                f"{'a category' if wanted.labels else 'an amount'}, but the dataset has "
                f"{[*named]}. Convert the table as the one that the policy learned from."
            )
        column = stored[*prefix, *found.key]
        if not wanted.labels:
            return column[:, found.position]
        together = entries[found.key]
        indices = torch.unravel_index(column, [len(each.labels) for each in together])
        return torch.tensor([*map(wanted.index, found.labels)])[indices[together.index(found)]]

    leaves = {}
    for key, columns in by_key(ours).items():
        for prefix in [()] if key == ACTION else [(), ("next",)]:
            parts = [values(column, prefix) for column in columns]
            if sizes := [len(column.labels) for column in columns if column.labels]:
                leaves[*prefix, *key] = torch.as_tensor(np.ravel_multi_index(parts, sizes))
            else:
                leaves[*prefix, *key] = torch.stack(parts, 1)
    return leaves
