"""A policy as a function from a simulator's own observation to its own action."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from tensordict.nn import InteractionType, set_interaction_type

from rlkit._devices import numpy_dtype
from rlkit._keys import KeyPath, show
from rlkit._tensordicts import Leaves, build, flatten, groups_of
from rlkit.envs.adapters.codec import OBSERVED, Codec, put
from rlkit.envs.adapters.masks import MaskReader, shows_mask
from rlkit.envs.base import scoring
from rlkit.envs.contract import is_checked, unusable, usable
from rlkit.envs.layout import IS_INIT, EnvSpecs
from rlkit.envs.rollout import Policy
from rlkit.specs import Spec
from rlkit.specs.choices import MASK
from rlkit.specs.columns import TableColumn, folded, labels_of

_WHO = "the caller of predict"
_LARGEST = float(np.finfo(np.float32).max)
_ONE = torch.Size([1])
MODE, SAMPLING = "mode", "sampling"


def interaction_of(policy: object, deterministic: bool | None = None) -> InteractionType:
    """How a trained policy is to act: as asked, or else as its `act_by` says, or by its mode."""
    if deterministic is None:
        act_by = getattr(getattr(policy, "__self__", policy), "act_by", MODE)
        if act_by not in (MODE, SAMPLING):
            raise ValueError(f'A policy\'s act_by is "{MODE}" or "{SAMPLING}", not {act_by!r}.')
        deterministic = act_by == MODE
    return InteractionType.DETERMINISTIC if deterministic else InteractionType.RANDOM


class Predictor:
    """Runs `policy`, which takes the raw observations of an env with `specs`, one step a call."""

    _graph_opaque = True

    def __init__(self, policy: Policy, specs: EnvSpecs) -> None:
        self.policy, self.specs = policy, specs
        self.agents = specs.foreign.agents if specs.foreign else None
        self.from_info = specs.foreign.from_info if specs.foreign else {}
        self.columns = specs.foreign.observation_columns if specs.foreign else ()
        self.groups = dict(specs.flat.groups)
        self.carried: Leaves | None = None

    def reset(self) -> None:
        """Start an episode: forget what memories and frame stacks hold."""
        self.carried = None

    def predict(self, observation: Any, info: Any = None) -> Any:
        """The action that `evaluate` would take. `info` is needed for a mask or `info_keys`.

        A policy that learned from a table takes a row of it, and answers a category by its label.
        """
        specs = self.specs
        arrays = {
            path: np.zeros(spec.shape, numpy_dtype(spec.dtype))
            for path, spec in specs.flat.observed.items()
            if path not in specs.reported
        }
        if self.columns:
            _read_row(arrays, self.columns, observation)
        elif self.agents is None:
            self._read(arrays, (), observation, info)
        else:
            self._read_agents(arrays, observation, info or {})
        parameters: Any = getattr(self.policy, "parameters", tuple)()
        device = next((weight.device for weight in parameters), torch.device("cpu"))
        leaves = {path: torch.from_numpy(array)[None].to(device) for path, array in arrays.items()}
        leaves[IS_INIT] = torch.tensor([[self.carried is None]], device=device)
        with (
            torch.no_grad(),
            scoring(self.policy),
            set_interaction_type(interaction_of(self.policy)),
        ):
            result = self.policy(build(leaves | (self.carried or {}), _ONE, self.groups))
        written = flatten(result)
        self.groups |= {p[1:]: shape for p, shape in groups_of(result).items() if p[0] == "next"}
        self.carried = {path[1:]: value for path, value in written.items() if path[0] == "next"}
        actions = {path: written[path][0].numpy(force=True) for path in specs.flat.actions}
        return self._action(actions, observation)

    def _read(
        self, arrays: dict[KeyPath, Any], group: KeyPath, observation: Any, info: Any
    ) -> None:
        """Fill one agent's `arrays`, whose keys are those within `group`."""
        for path, array in arrays.items():
            spec = self.specs.flat.observed[*group, *path]
            choices = self.specs.flat.masks.get((*group, *path))
            if choices is not None and path == (MASK,):
                if not shows_mask(observation, info):
                    raise KeyError(
                        "This policy was trained with an action mask. Pass the env's info, or "
                        f'predict(observation, {{"{MASK}": env.action_masks()}}).'
                    )
                reader = MaskReader(self._space(group), choices.width, _WHO)
                array[...] = reader.read(observation, info).reshape(array.shape)
                if not group and not choices.offers_array(array, ()).all():
                    raise choices.error(_WHO)
            elif path in self.from_info and info is not None:
                # An entry that is absent stays zero, as it was in training.
                if (value := info.get(self.from_info[path])) is not None:
                    _write(array, value, spec, path, 0)
            else:
                _write(array, _entry(observation, info, path), spec, path, len(group))

    def _read_agents(self, arrays: dict[KeyPath, Any], observations: Any, infos: Any) -> None:
        for group, names in (self.agents or {}).items():
            own = {path[1:]: array for path, array in arrays.items() if path[0] == group}
            active = own.pop(("active",), np.zeros(len(names)))  # Agents that end together lack it.
            for row, agent in enumerate(names):
                rows = {path: array[row, ...] for path, array in own.items()}
                active[row] = agent in observations
                if agent in observations:
                    self._read(rows, (group,), observations[agent], infos.get(agent))
                elif (MASK,) in rows:
                    rows[MASK,][...] = True

    def _space(self, group: KeyPath) -> Any:
        space: Any = self.specs.foreign and self.specs.foreign.action_space
        return space[group[0]] if group else space

    def _action(self, actions: dict[KeyPath, Any], observation: Any) -> Any:
        if self.specs.foreign is None:  # An rlkit env takes arrays by key.
            if list(actions) == [("action",)]:
                return actions["action",][()]
            return {path[0] if len(path) == 1 else path: value for path, value in actions.items()}
        if (columns := self.specs.foreign.action_columns) and columns[0].labels:
            return labels_of(columns)[actions["action",]]
        if self.agents is None:
            return Codec(self._space(()), ("action",), torch.float32, _WHO).reader(actions)()
        chosen = {}
        for group, names in self.agents.items():
            codec = Codec(self._space((group,)), (group, "action"), torch.float32, _WHO)
            for row, agent in enumerate(names):
                if agent in observation:
                    own = {
                        path: each[row, ...] for path, each in actions.items() if path[0] == group
                    }
                    chosen[agent] = codec.reader(own)()
        return chosen


def _read_row(arrays: dict[KeyPath, Any], columns: Sequence[TableColumn], row: Any) -> None:
    """Fill `arrays` from a table's row: by its names, or else from its values in their order."""
    names = [column.name for column in columns]
    if hasattr(row, "keys"):  # A data frame's row is no Mapping.
        keys = {folded(key): key for key in row.keys()}  # noqa: SIM118
        found = [name if name in row else keys.get(folded(name)) for name in names]
        if None in found:
            raise KeyError(
                f"The row lacks {names[found.index(None)]!r}. It has {[*keys.values()]}, and the "
                f"policy needs {names}."
            )
        cells = [np.asarray(row[key], object).ravel() for key in found]
        if sizes := {len(cell) for cell in cells} - {1}:
            raise ValueError(
                f"predict takes one row at a time, but got {max(sizes)}. Loop over them, or export "
                "the policy: that file takes batches."
            )
        row = [cell[0] for cell in cells]
    values = np.asarray(row, object).squeeze()
    if values.size != len(names) or values.ndim > 1:
        raise ValueError(
            f"predict takes one row with the columns {names}, by name or in that order, but got "
            f"values of shape {values.shape}."
        )
    for column, value in zip(columns, values.flat, strict=True):
        place = ... if column.position is None else column.position
        arrays[column.key][place] = column.index(value) if column.labels else _amount(column, value)


def _amount(column: TableColumn, value: Any) -> float:
    with suppress(TypeError, ValueError):
        # Whether "1.300" is about one or over a thousand depends on where it was written.
        if not isinstance(value, str | bytes) and abs(number := float(value)) <= _LARGEST:
            return number
    raise ValueError(
        f"The column {column.name!r} needs a finite number, and no text, but is {value!r:.80}."
    )


def _entry(observation: Any, info: Any, path: KeyPath) -> Any:
    """The part of an observation, or else of `info`, that has the key `path` in a transition."""
    bare = path[0] == "observation" and not isinstance(observation, Mapping)
    for value in ({"observation": observation} if bare else observation, info):
        for name in path:
            parts = enumerate(value) if isinstance(value, tuple | list) else ()
            named = {str(k): v for k, v in (value.items() if isinstance(value, Mapping) else parts)}
            value = named.get(name, named.get(name.removeprefix(OBSERVED)))
        if value is not None:
            return value
    raise KeyError(
        f"The policy needs {show(path)}, which is in neither the observation nor the info. Pass "
        "one observation, such as the first of the values that the env's reset or step returns."
    )


def _write(array: Any, value: Any, spec: Spec, path: KeyPath, group_dims: int) -> None:
    start = np.asarray(getattr(spec, "start", 0))
    start = start[(0,) * group_dims] if start.ndim else start
    put(array, np.asarray(value) - start if start.any() else value, _WHO, path)
    held = torch.from_numpy(array).expand(spec.shape)
    if is_checked(spec) and not usable(spec, held).all():
        if spec.dtype.is_floating_point:
            raise ValueError(f"predict was given {show(path)} that is not finite: {value!r:.80}.")
        raise unusable(_WHO, path, spec, held, "")
