"""A policy as a function from named tensors to named tensors."""

import json
import keyword
import re
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from rlkit._keys import KeyPath, show
from rlkit._tensordicts import Leaves, align, build, flatten, groups_of
from rlkit._tracing import tracing
from rlkit.envs.contract import is_checked, usable
from rlkit.envs.layout import IS_INIT, EnvSpecs, Foreign
from rlkit.envs.transforms.inference import InferencePolicy, Segment
from rlkit.specs.columns import by_key, labels_of
from rlkit.training.export.gamma import PlainGamma
from rlkit.training.export.sources import Sources

Named = dict[str, Tensor]


class Port(NamedTuple):
    """An input or an output. `shape` leaves out the batch."""

    key: KeyPath
    role: Literal["observation", "is_init", "state", "action"]
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def name(self) -> str:
        """The key as an identifier."""
        name = re.sub(r"\W", "_", "_".join(self.key), flags=re.ASCII)
        taken = keyword.iskeyword(name) or name == "self"
        return f"_{name}" if taken or name[0].isdigit() else name

    def zeros(self, batch: int) -> Tensor:
        """A batch of zeros."""
        return torch.zeros((batch, *self.shape), dtype=self.dtype)


class FlatPolicy(nn.Module):
    """Takes observations, `is_init` and state by name, and gives actions and the next state.

    At first it has every input that the policy could read. `prune` drops those that it does not.
    """

    def __init__(self, policy: InferencePolicy) -> None:
        super().__init__()
        self.policy, self.specs = policy, policy.specs
        self.generator = torch.Generator().manual_seed(0)
        self.groups = dict(self.specs.flat.groups)
        self.tables = _table_entries(self.specs)
        # Labels that are numbers pass as themselves, since an index could be mistaken for one.
        self.numbers = {
            key: torch.tensor(entry["labels"])
            for key, entry in self.tables.items()
            if all(type(label) in (int, float) for label in entry.get("labels", [None]))
        }
        self.inputs = [
            *(
                Port(k, "observation", (*s.shape,), self.numbers.get(k, s).dtype)
                for k, s in self.specs.flat.observed.items()
                if k not in self.specs.reported
            ),
            Port(IS_INIT, "is_init", (1,), torch.bool),
        ]
        self.starts: Leaves = {}  # The numbers by which the env knows index 0.
        for key, spec in {**self.specs.flat.observed, **self.specs.flat.actions}.items():
            if (start := torch.as_tensor(getattr(spec, "start", 0))).any():
                self.starts[key] = start
        first = policy(build(self._indexed(self.example(2)), torch.Size([2]), self.groups))
        self.groups |= {k[1:] if k[0] == "next" else k: v for k, v in groups_of(first).items()}
        written = flatten(first)

        def port(key: KeyPath, role: Any) -> Port:
            dtype = self.numbers.get(key, written[key]).dtype
            return Port(key, role, (*written[key].shape[1:],), dtype)

        states = [port(key, "state") for key in written if key[0] == "next"]
        self.outputs = [*(port(key, "action") for key in self.specs.flat.actions), *states]
        self.inputs += [state._replace(key=state.key[1:]) for state in states]
        self.unread: list[Port] = []
        self.checks_inputs = False  # Not before `prune`, where it would look like reading them all.
        names: dict[str, KeyPath] = {}
        for each in (*self.inputs, *self.outputs):
            if names.setdefault(each.name, each.key) != each.key:
                raise ValueError(
                    f"{show(names[each.name], each.key)} would both be named {each.name!r} in the "
                    "file. Rename one of them."
                )

    def example(self, batch: int) -> Named:
        """Random observations at the start of an episode, for all inputs."""
        given = {port.name: port.zeros(batch) for port in self.inputs}
        for port in self.inputs:
            if port.role == "observation":
                spec = self.specs.flat.observed[port.key]
                value = spec.rand((batch,), generator=self.generator)
                if spec.dtype.is_floating_point:  # Bounds may be as wide as the dtype.
                    value = spec.project(torch.randn(value.shape, generator=self.generator))
                if port.key in self.specs.flat.masks:
                    choices, size = self.specs.flat.masks[port.key], torch.Size([batch])
                    value = (value > 0).contiguous()
                    for part in choices.split(value, size):
                        part[..., 0] |= ~part.any(-1)
                given[port.name] = self._outside(port.key, value).to(port.dtype)
        return given | {"is_init": torch.ones(batch, 1, dtype=torch.bool)}

    def _indexed(self, given: Named) -> Leaves:
        """The inputs by key, with discrete values counted from 0."""
        leaves = {port.key: given[port.name] for port in self.inputs}
        for key in self.numbers.keys() & leaves:
            # The place of the label that matches, or -1 if none does.
            matches = leaves[key].unsqueeze(-1) == self.numbers[key]
            leaves[key] = (matches * torch.arange(1, matches.shape[-1] + 1)).sum(-1) - 1
        return leaves | {k: leaves[k] - start for k, start in self.starts.items() if k in leaves}

    def _outside(self, key: KeyPath, value: Tensor) -> Tensor:
        """A value as the env or the table has it."""
        if key in self.numbers:
            return self.numbers[key].index_select(0, value)
        return value + self.starts[key] if key in self.starts else value

    def forward(self, **given: Tensor) -> Named:
        batch = next(iter(given.values())).shape[0]
        leaves: Leaves = {port.key: port.zeros(batch) for port in self.unread}
        leaves |= self._indexed(given)
        for key, role, *_ in self.inputs:
            if role == "state":  # As a collector does at the start of an episode.
                starts = align(leaves[IS_INIT].squeeze(-1), leaves[key])
                leaves[key] = _zero_where(starts, leaves[key])
        unusable = self._clear_unusable(leaves) if self.checks_inputs else None
        with PlainGamma():
            written = flatten(self.policy(build(leaves, torch.Size([batch]), self.groups)))
        for key in self.specs.flat.actions:
            written[key] = self._answer(key, written[key], unusable)
        return {port.name: written[port.key].clone() for port in self.outputs}

    def _clear_unusable(self, leaves: Leaves) -> Tensor | None:
        """Find the rows that `predict` would refuse. A file has no way to raise an error.

        Their bad values become 0, since an index out of range would fail the whole batch.
        """
        flags = []
        for key, role, *_ in self.inputs:
            value = leaves[key]
            if choices := self.specs.flat.masks.get(key):
                if not choices.group:  # An agent that has left has no legal action.
                    flags.append(~choices.offers(value > 0, value.shape[:1]))
                continue
            if role == "observation" and is_checked(spec := self.specs.flat.observed[key]):
                bad = ~usable(spec, value if value.is_floating_point() else value.long())
            elif value.is_floating_point():
                bad = value.isnan()
            else:
                continue
            flags.append(bad)
            leaves[key] = _zero_where(bad, value)
        rows = [flag.unsqueeze(-1).flatten(1) for flag in flags]
        return torch.cat(rows, 1).any(1) if rows else None

    def _answer(self, key: KeyPath, action: Tensor, unusable: Tensor | None) -> Tensor:
        """The action as the env takes it, or in an unusable row one that no env would take."""
        if unusable is None or not action.dtype.is_signed:
            return self._outside(key, action)
        rows = align(unusable, action)
        action = self._outside(key, action.masked_fill(rows, 0))
        none = torch.nan if action.is_floating_point() else torch.iinfo(action.dtype).min
        return action.masked_fill(rows, none)

    def prune(self) -> None:
        """Keep the inputs that the actions depend on, now or through the state."""
        given = self.example(2)
        with tracing(), Sources(given) as sources:
            results = self(**given)
        needed: set[str] = set()
        pending = [port.name for port in self.outputs if port.role == "action"]
        states = {port.name for port in self.inputs if port.role == "state"}
        for name in pending:  # A state that is read adds the output that writes it.
            pending += [f"next_{each}" for each in (sources.of(results[name]) - needed) & states]
            needed |= sources.of(results[name])
        if states and not states & needed and not self._steps_differ():
            # Without state every step is taken as a first one, so `is_init` may be unread too.
            self.inputs = [port for port in self.inputs if port.role != "state"]
            self.outputs = [port for port in self.outputs if port.role != "state"]
            self.prune()
            return
        needed = needed or {self.inputs[0].name}  # Something must tell the size of the batch.
        self.unread = [port for port in self.inputs if port.name not in needed]
        self.inputs = [port for port in self.inputs if port.name in needed]
        self.outputs = [port for port in self.outputs if port.name in pending]
        self.checks_inputs = True

    def _steps_differ(self) -> bool:
        parts = self.policy.modules()
        return any(part.steps_differ for part in parts if isinstance(part, Segment))


def _table_entries(specs: EnvSpecs) -> dict[KeyPath, dict[str, Any]]:
    """For a policy that learned from a table, the columns and labels that each entry holds."""
    table = specs.foreign or Foreign(None)
    entries: dict[KeyPath, dict[str, Any]] = {}
    for key, columns in by_key((*table.observation_columns, *table.action_columns)).items():
        entries[key] = {"columns": [column.name for column in columns]}
        if columns[0].labels:
            entries[key]["labels"] = json.loads(json.dumps(labels_of(columns)))
    return entries


def _zero_where(mask: Tensor, value: Tensor) -> Tensor:
    return value & ~mask if value.dtype is torch.bool else value.masked_fill(mask, 0)
