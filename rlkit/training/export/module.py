"""A policy as a function of named tensors, which is what an exported file holds."""

import keyword
import re
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rlkit._keys import KeyPath, show
from rlkit._tensordicts import Leaves, align, build, flatten, groups_of
from rlkit._tracing import tracing
from rlkit.envs.layout import IS_INIT
from rlkit.envs.transforms.inference import InferencePolicy, Segment

Named = dict[str, Tensor]
_ESCAPES = ("numpy", "item", "tolist", "__array__", "__bool__", "__int__", "__float__", "__index__")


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
        self.inputs = [
            *(
                Port(k, "observation", (*s.shape,), s.dtype)
                for k, s in self.specs.flat.observed.items()
                if k not in self.specs.reported
            ),
            Port(IS_INIT, "is_init", (1,), torch.bool),
        ]
        self.starts: Leaves = {}  # The numbers by which the env knows index 0.
        for key, spec in {**self.specs.flat.observed, **self.specs.flat.actions}.items():
            if (start := torch.as_tensor(getattr(spec, "start", 0))).any():
                self.starts[key] = start
        first = policy(build(self._indexed(self.example(2)), _size(2), self.groups))
        self.groups |= {k[1:] if k[0] == "next" else k: v for k, v in groups_of(first).items()}
        written = flatten(first)

        def port(key: KeyPath, role: Any) -> Port:
            return Port(key, role, (*written[key].shape[1:],), written[key].dtype)

        states = [port(key, "state") for key in written if key[0] == "next"]
        self.outputs = [*(port(key, "action") for key in self.specs.flat.actions), *states]
        self.inputs += [state._replace(key=state.key[1:]) for state in states]
        self.unread: list[Port] = []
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
                if port.dtype.is_floating_point:  # Bounds may be as wide as the dtype.
                    value = spec.project(torch.randn(value.shape, generator=self.generator))
                if port.key in self.specs.flat.masks:
                    choices, size = self.specs.flat.masks[port.key], _size(batch)
                    value = (value > 0).contiguous()
                    for part in choices.split(value, size):
                        part[..., 0] |= ~part.any(-1)
                given[port.name] = (value + self.starts.get(port.key, 0)).to(port.dtype)
        return given | {"is_init": torch.ones(batch, 1, dtype=torch.bool)}

    def _indexed(self, given: Named) -> Leaves:
        """The inputs by key, with discrete values counted from 0."""
        leaves = {port.key: given[port.name] for port in self.inputs}
        return leaves | {k: leaves[k] - start for k, start in self.starts.items() if k in leaves}

    def forward(self, **given: Tensor) -> Named:
        batch = next(iter(given.values())).shape[0]
        leaves: Leaves = {port.key: port.zeros(batch) for port in self.unread}
        leaves |= self._indexed(given)
        for key, role, *_ in self.inputs:
            if role == "state":  # As a collector does at the start of an episode.
                starts = align(leaves[IS_INIT].squeeze(-1), leaves[key])
                leaves[key] = _unless(starts, leaves[key])
        written = flatten(self.policy(build(leaves, _size(batch), self.groups)))
        written |= {
            k: written[k] + self.starts[k] for k in self.starts.keys() & self.specs.flat.actions
        }
        return {port.name: written[port.key].clone() for port in self.outputs}

    def prune(self) -> None:
        """Keep the inputs that the actions depend on, now or through the state."""
        given = self.example(2)
        with tracing(), _Sources(given) as sources:
            results = self(**given)
        needed: set[str] = set()
        pending = [port.name for port in self.outputs if port.role == "action"]
        states = {port.name for port in self.inputs if port.role == "state"}
        for name in pending:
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

    def _steps_differ(self) -> bool:
        parts = self.policy.modules()
        return any(part.steps_differ for part in parts if isinstance(part, Segment))


def _size(batch: int) -> torch.Size:
    return torch.Size((batch,))


def _unless(mask: Tensor, value: Tensor) -> Tensor:
    return value & ~mask if value.dtype is torch.bool else value.masked_fill(mask, 0)


class _Sources(TorchFunctionMode):
    """Follows which of some tensors each block of memory was computed from."""

    def __init__(self, given: Named) -> None:
        super().__init__()
        # The tensor is kept so that its address is not used again.
        self.blocks = {_address(value): ({name}, value) for name, value in given.items()}
        self.escaped: set[str] = set()  # What went to Python or NumPy may be in any result.

    def of(self, tensor: Tensor) -> set[str]:
        return self.blocks.get(_address(tensor), (set(), None))[0] | self.escaped

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        names = set().union(*map(self.of, _tensors([args, list((kwargs or {}).values())])))
        if func.__name__ in _ESCAPES:
            self.escaped |= names
        for tensor in _tensors(args[0] if func.__name__ == "__setitem__" else result):
            self.blocks[_address(tensor)] = names | self.of(tensor), tensor
        return result


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)
