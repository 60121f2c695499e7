"""The state of envs and transforms: how it is registered, merged on a reset, moved and loaded."""

import copy
import zlib
from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from rlkit._devices import WideModule, send
from rlkit._tensordicts import Leaves, align
from rlkit._tracing import is_tracing
from rlkit.specs import Spec

T = TypeVar("T")


class Stateful(WideModule):
    """What envs and transforms have in common: a batch, a device, a generator and state."""

    native: bool | None = None
    """True declares that all state is registered and that a reset has no other effect, so that
    one can follow every step, by mask, inside a graph. False declares the opposite. A subclass
    that overrides a step or a reset must declare it anew."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        hooks = {"_reset", "_step", "on_reset"}
        if cls.native is not declared(map(vars, cls.__mro__), "native", hooks):
            cls.native = None

    def __init__(self, batch_size: torch.Size, device: torch.device) -> None:
        super().__init__()
        self.registered_state: dict[str, Spec] = {}
        self.batch_size = batch_size
        self.device = device
        self.rng = seeded_by_entropy(device)

    def register_state(self, name: str, spec: Spec) -> None:
        """Declare the attribute `name` as state of shape `[*batch, *spec.shape]`, at first zero.

        Assign to it or change it in place. A partial reset keeps its other rows as they were.
        """
        if not isinstance(spec, Spec):
            raise TypeError(f"The state {name!r} needs the spec of one tensor, but got {spec!r}.")
        if name not in self.registered_state and hasattr(self, name):
            raise ValueError(f"{type(self).__name__} already has an attribute named {name!r}.")
        self.registered_state[name] = spec
        setattr(self, name, spec.zero(self.batch_size, device=self.device))

    def __setattr__(self, name: str, value: Any) -> None:
        fields = vars(self)
        if name in fields.get("registered_state", ()):
            fields[name] = value  # A module's own assignment costs as much as a small step.
        else:
            self._set_attribute(name, value)

    def _set_attribute(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)

    def get_extra_state(self) -> dict[str, Any]:
        """What `state_dict` holds beside parameters and buffers."""
        return {
            "state": {name: getattr(self, name).clone() for name in self.registered_state},
            "rng": self.rng.get_state(),
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        """The inverse of `get_extra_state`."""
        check_saved_shapes(self, state["state"])
        for name, value in state["state"].items():
            setattr(self, name, send(value, self.device).clone())
        restore_generator(self.rng, state["rng"])


def declared(namespaces: Iterable[Mapping[str, Any]], name: str, hooks: set[str]) -> Any:
    """The first value of `name`, or None if one of `hooks` was overridden since it was declared."""
    for namespace in namespaces:
        if name in namespace:
            return namespace[name]
        if not hooks.isdisjoint(namespace):
            break
    return None


def merge(mask: Tensor, new: Leaves, old: Leaves) -> Leaves:
    """The rows of `new` where `mask[*batch]` is set, and those of `old` elsewhere."""
    return {path: value.where(align(mask, value), old[path]) for path, value in new.items()}


def only_rows(part: Stateful, mask: Tensor | None, function: Callable[..., T], *args: Any) -> T:
    """Call `function`, then undo what it did to the state of the rows outside `mask`."""
    if mask is None:
        return function(*args)
    fields = vars(part)
    before = {name: fields[name].clone() for name in part.registered_state}
    result = function(*args)
    for name, old in before.items():
        fields[name] = fields[name].where(align(mask, old), old)
    return result


def check_shapes(part: Stateful) -> None:
    """Refuse state that a hook has left in another shape."""
    for name, spec in () if is_tracing() else part.registered_state.items():
        value, shape = getattr(part, name), part.batch_size + spec.shape
        if getattr(value, "shape", None) != shape:
            raise ValueError(
                f"The state {name!r} of {type(part).__name__} must stay a tensor of shape "
                f"{tuple(shape)}, but became {value!r}."
            )


def check_saved_shapes(part: Stateful, saved: Mapping[str, Tensor]) -> None:
    """Refuse saved state of other names or shapes."""
    found = {name: tuple(value.shape) for name, value in saved.items()}
    own = {name: (*part.batch_size, *spec.shape) for name, spec in part.registered_state.items()}
    if found != own:
        raise ValueError(f"{type(part).__name__} has the state {own}, but {found} was saved.")


def move(part: Stateful, device: torch.device) -> None:
    """Move the registered state and the generator, which `nn.Module.to` knows nothing of."""
    if device.type != part.rng.device.type and device.type != "meta":
        part.rng = torch.Generator(device).manual_seed(part.rng.initial_seed())
    vars(part)["device"] = device  # An inference policy does this on every step.
    for name in part.registered_state:
        setattr(part, name, send(getattr(part, name), device))


def resize(part: Stateful, batch_size: torch.Size, device: torch.device) -> None:
    """Give every row of a new batch the state of the first row."""
    for name, spec in part.registered_state.items():
        first = getattr(part, name).reshape(-1, *spec.shape)[0]
        setattr(part, name, first.expand(batch_size + spec.shape).clone())
    vars(part)["batch_size"] = batch_size
    move(part, device)


def seeded_by_entropy(device: torch.device) -> torch.Generator:
    """A new generator whose stream no other shares."""
    generator = torch.Generator("cpu" if device.type == "meta" else device)
    generator.seed()
    return generator


def restore_generator(generator: torch.Generator, state: Tensor) -> None:
    """Set a generator's state. That of another kind of device only seeds a new stream."""
    if state.shape == generator.get_state().shape:
        generator.set_state(state.cpu().clone())
    else:
        generator.manual_seed(zlib.crc32(state.numpy(force=True).tobytes()))


def extra_state_key(module_name: str) -> str:
    """Where `state_dict` keeps the `get_extra_state` of the submodule with this name."""
    return f"{module_name}._extra_state".lstrip(".")


def try_load(module: nn.Module, state: Mapping[str, Any], skipped: Set[str] = frozenset()) -> None:
    """Raise if `module.load_state_dict(state)` would, and leave the module as it was.

    The extra states at the keys `skipped` are neither read from the module nor loaded.
    """
    before = state_without(module, skipped) if skipped else module.state_dict()
    for key, value in list(before.items()):
        if nn.parameter.is_lazy(value):
            del before[key]
        else:
            before[key] = copy.deepcopy(value)
    tried: Any = copy.copy(state)  # It keeps the versions of the layers.
    for key in skipped:
        tried.pop(key, None)
    try:
        missing, unexpected = module.load_state_dict(tried, strict=False)
    finally:
        module.load_state_dict(before, strict=False)
    missing = [key for key in missing if key not in skipped]
    if missing or unexpected:
        raise RuntimeError(
            f"The state does not fit this {type(module).__name__}. Missing keys: {missing}. "
            f"Unexpected keys: {unexpected}."
        )


def state_without(module: nn.Module, skipped: Set[str]) -> dict[str, Any]:
    """`module.state_dict()`, less the extra states at the keys `skipped`, which are not read."""
    state: dict[str, Any] = dict(module.named_parameters(remove_duplicate=False))
    for name, part in module.named_modules(remove_duplicate=False):
        for key, buffer in part.named_buffers(recurse=False, remove_duplicate=False):
            if key not in part._non_persistent_buffers_set:  # noqa: SLF001
                state[f"{name}.{key}".lstrip(".")] = buffer
        has_extra = type(part).get_extra_state is not nn.Module.get_extra_state
        if has_extra and extra_state_key(name) not in skipped:
            state[extra_state_key(name)] = part.get_extra_state()
    return state
