"""Registered state: per-env tensors that are saved, moved, traced and merged on reset."""

import copy
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from rlkit._tensordicts import Leaves, align
from rlkit._tracing import is_tracing
from rlkit.specs import Spec

T = TypeVar("T")


def merge(mask: Tensor, new: Leaves, old: Leaves) -> Leaves:
    """The rows of `new` where `mask[*batch]` is set, and those of `old` elsewhere."""
    return {path: value.where(align(mask, value), old[path]) for path, value in new.items()}


def seeded_by_entropy(device: torch.device) -> torch.Generator:
    """A new generator whose stream no other shares."""
    generator = torch.Generator("cpu" if device.type == "meta" else device)
    generator.seed()
    return generator


@contextmanager
def scoring(root: object) -> Iterator[None]:
    """Put an env or a policy in evaluation mode, and afterwards each part back as it was."""
    modes = [(p, p.training) for p in root.modules()] if isinstance(root, nn.Module) else []

    def switch(on: bool) -> None:
        for part, mode in modes:
            part.training = mode and not on
            if isinstance(part, Stateful):
                part._scoring(on)

    try:
        switch(True)
        yield
    finally:
        switch(False)


_SPARED: ContextVar[list[object] | None] = ContextVar("spared", default=None)


@contextmanager
def rehearsal() -> Iterator[list[object]]:
    """Within it a load only checks the state of simulators, whose change could not be undone.

    It gives a list that grows by each object that must be loaded again afterwards.
    """
    spared: list[object] = []
    token = _SPARED.set(spared)
    try:
        yield spared
    finally:
        _SPARED.reset(token)


def check_fits(env: nn.Module, state: dict[str, Any]) -> None:
    """Raise if `env.load_state_dict(state)` would, and change nothing."""
    before = copy.deepcopy(env.state_dict())
    with rehearsal():
        try:
            env.load_state_dict(state)
        finally:
            env.load_state_dict(before)


def is_spared(part: object) -> bool:
    """Whether this is a `rehearsal`, which is then told of `part`."""
    if (spared := _SPARED.get()) is not None:
        spared.append(part)
    return spared is not None


class Stateful(nn.Module):
    """What envs and transforms have in common: a batch, a device, a generator and state."""

    native: bool | None = None
    """True declares that all state is registered and that a reset has no other effect, so that
    one can follow every step, by mask, inside a graph. False declares the opposite. A subclass
    that overrides a step or a reset must declare it anew."""

    _graph_ignore: tuple[str, ...] = ("_hooks_checked",)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "native" not in vars(cls) and vars(cls).keys() & {"_reset", "_step", "on_reset"}:
            cls.native = None

    def __init__(self, batch_size: torch.Size, device: torch.device) -> None:
        super().__init__()
        self._state_specs: dict[str, Spec] = {}
        self._hooks_checked: set[str] = set()  # The hooks that have left the state in shape.
        self.batch_size = batch_size
        self.device = device
        self.rng = seeded_by_entropy(device)

    def register_state(self, name: str, spec: Spec) -> None:
        """Declare the attribute `name` as state of shape `[*batch, *spec.shape]`, at first zero.

        Assign to it or change it in place. A partial reset keeps its other rows as they were.
        """
        if not isinstance(spec, Spec):
            raise TypeError(f"The state {name!r} needs the spec of one tensor, but got {spec!r}.")
        if name not in self._state_specs and hasattr(self, name):
            raise ValueError(f"{type(self).__name__} already has an attribute named {name!r}.")
        self._state_specs[name] = spec
        setattr(self, name, spec.zero(self.batch_size, device=self.device))

    def __setattr__(self, name: str, value: Any) -> None:
        fields = vars(self)
        if name in fields.get("_state_specs", ()):
            fields[name] = value
            return
        if "_tracked_settings" in fields:
            fields["_tracked_settings"].note(self, name, value)
        super().__setattr__(name, value)

    def _masked(self, mask: Tensor | None, function: Callable[..., T], *args: Any) -> T:
        """Call `function`, then undo what it did to the state of the rows outside `mask`."""
        if mask is None:
            return function(*args)
        fields = vars(self)
        before = {name: fields[name].clone() for name in self._state_specs}
        result = function(*args)
        for name, old in before.items():
            fields[name] = fields[name].where(align(mask, old), old)
        return result

    def _run_hook(self, name: str, method: Callable[..., T], *args: Any) -> T:
        """Call a user's method. The first time, check what it has made of the state."""
        result = method(*args)
        if name not in self._hooks_checked and not is_tracing():
            for field, spec in self._state_specs.items():
                value, shape = getattr(self, field), self.batch_size + spec.shape
                if getattr(value, "shape", None) != shape:
                    raise ValueError(
                        f"The state {field!r} of {type(self).__name__} must stay a tensor of shape "
                        f"{tuple(shape)}, but became {value!r}."
                    )
            self._hooks_checked.add(name)
        return result

    def _scoring(self, on: bool) -> None:
        """Told when `scoring` starts and ends."""

    def _move(self, device: torch.device) -> None:
        if device.type != self.rng.device.type and device.type != "meta":
            self.rng = torch.Generator(device).manual_seed(self.rng.initial_seed())
        self.device = device
        for name in self._state_specs:
            setattr(self, name, getattr(self, name).to(device))

    def get_extra_state(self) -> dict[str, Any]:
        """What `state_dict` holds beside parameters and buffers."""
        return {
            "state": {name: getattr(self, name).clone() for name in self._state_specs},
            "rng": self.rng.get_state(),
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        """The inverse of `get_extra_state`."""
        saved = {name: tuple(value.shape) for name, value in state["state"].items()}
        own = {name: (*self.batch_size, *spec.shape) for name, spec in self._state_specs.items()}
        if saved != own:
            raise ValueError(f"{type(self).__name__} has the state {own}, but {saved} was saved.")
        for name, value in state["state"].items():
            setattr(self, name, value.to(self.device, copy=True))
        restore_generator(self.rng, state["rng"])


def restore_generator(generator: torch.Generator, state: Tensor) -> None:
    """Set a generator's state. That of another kind of device only seeds a new stream."""
    if state.shape == generator.get_state().shape:
        generator.set_state(state.cpu().clone())
    else:
        generator.manual_seed(zlib.crc32(state.numpy(force=True).tobytes()))
