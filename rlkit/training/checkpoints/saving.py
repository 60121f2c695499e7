"""Save and load everything that has state, in one way.

Beside `state_dict` and `load_state_dict`, an object may have these hooks:

- `held_state()` is a context in which its state is a view that stays unchanged, so that a large
  object is saved without a copy.
- `check_state(state)` raises if `load_state_dict` would, and changes nothing. Such an object is
  verified first and loaded last, so it needs no copy to roll back to.
- `lost_episodes()` gives the ids of the episodes that a load could not continue, or None. They go
  to `truncate_episodes(ids)` of every object that has that.
"""

import copy
import os
import warnings
import zlib
from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlkit._keys import suggest
from rlkit._seeding import get_globals, set_globals
from rlkit.collectors import Collector
from rlkit.data import ReplayBuffer
from rlkit.envs import EnvBase
from rlkit.training.checkpoints import folder as folders
from rlkit.training.checkpoints.format import decode, encode, read_tensors, write_tensors
from rlkit.training.checkpoints.targets import refreshing_targets

# The attributes in which `torch.compile` and `DistributedDataParallel` hold their network.
_WRAPPERS = frozenset({"_orig_mod", "module"})


class _Generator:
    """A `torch.Generator` with the methods that everything else has."""

    def __init__(self, generator: torch.Generator) -> None:
        self.generator = generator

    def state_dict(self) -> dict[str, Any]:
        return {"device": self.generator.device.type, "state": self.generator.get_state()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["device"] == self.generator.device.type:
            self.generator.set_state(state["state"])
        else:
            warnings.warn(
                f"A {state['device']} generator cannot continue on {self.generator.device}: "
                "it starts a new stream, seeded from the saved state.",
                stacklevel=3,
            )
            self.generator.manual_seed(zlib.crc32(state["state"].numpy().data))


class _GlobalGenerators:
    """The generators that torch, NumPy and `random` draw from by default."""

    def state_dict(self) -> dict[str, Any]:
        cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        state = get_globals()
        return {"cpu": state.pop("torch"), "cuda": cuda, **state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        set_globals({**get_globals(), **state, "torch": state["cpu"]})  # Some hold only torch's.
        torch.cuda.set_rng_state_all(state["cuda"][: torch.cuda.device_count()])


def _stateful(objects: dict[str, Any], verb: str) -> dict[str, Any]:
    if not objects:
        raise ValueError(
            f"There is nothing to {verb}. Name the objects: {verb}(path, actor=actor)."
        )
    objects = {
        n: _Generator(o) if isinstance(o, torch.Generator) else o for n, o in objects.items()
    }
    for name, value in objects.items():
        if not (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")):
            raise TypeError(
                f"{name!r} is a {type(value).__name__}, but {verb}() takes torch generators and "
                "objects that have state_dict() and load_state_dict()."
            )
    return objects


def _parameter_shapes(value: Any) -> list[list[int]] | None:
    """What an optimiser was built for. Its own `load_state_dict` takes moments of any shape."""
    if not isinstance(value, torch.optim.Optimizer):
        return None
    parameters = [p for group in value.param_groups for p in group["params"]]
    if any(map(torch.nn.parameter.is_lazy, parameters)):
        return None
    return [list(parameter.shape) for parameter in parameters]


def save(path: str | os.PathLike[str], **objects: Any) -> None:
    """Write the state of `objects`, and of the global generators, to the folder `path`.

    Each object is a `torch.Generator` or has `state_dict` and `load_state_dict`. A checkpoint
    already at `path` is replaced as a whole, and stays loadable until the new one is complete.

    >>> import tempfile
    >>> trained, fresh = torch.nn.Linear(2, 1), torch.nn.Linear(2, 1)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(folder, critic=trained)
    ...     load(folder, critic=fresh)
    >>> torch.equal(fresh.weight, trained.weight)
    True
    """
    write_checkpoint(Path(path), objects)


def write_checkpoint(folder: Path, objects: dict[str, Any], carried: Collection[str] = ()) -> None:
    """`save`. The objects named in `carried` stay as any earlier checkpoint has them."""
    objects = _stateful(objects, "save")
    if folder.exists() and not folder.is_dir():
        raise FileExistsError(f"{folder} is a file, but a checkpoint is a folder. Save elsewhere.")

    def write(tree: Any, tensors: dict[str, Tensor]) -> dict[str, Any]:
        file = folders.new_file(folder)
        return {"file": file.name, **write_tensors(file, tensors), "state": tree}

    with ExitStack() as stack:
        encoded = {}
        for name, value in objects.items():
            held = hasattr(value, "held_state")
            state = stack.enter_context(value.held_state()) if held else value.state_dict()
            encoded[name] = encode(state, name)
        folder.mkdir(parents=True, exist_ok=True)
        folders.check_replaceable(folder)
        stack.enter_context(folders.locked(folder / folders.LOCK))  # Or one save sweeps another's.
        folders.sweep(folder)
        stack.callback(folders.sweep, folder)
        try:
            entries = {
                name: {**write(*encoded[name]), "parameters": _parameter_shapes(value)}
                for name, value in objects.items()
            }
            if carried and (folder / folders.MANIFEST).exists():
                earlier = folders.read_manifest(folder)["objects"]
                entries |= {name: earlier[name] for name in carried if name in earlier}
            random = write(*encode(_GlobalGenerators().state_dict(), "random"))
            folders.commit(folder, {"objects": entries, "random": random})
        except OSError as error:
            raise OSError(
                error.errno,
                f"Could not save to {folder}: {error.strerror or error}. "
                "An earlier checkpoint there is unharmed.",
            ) from error


def _snapshot(state: Any) -> Any:
    """A copy of a state that loading into its object cannot change."""
    if isinstance(state, Tensor):
        return state if torch.nn.parameter.is_lazy(state) else state.detach().clone()
    if isinstance(state, np.ndarray):
        return state.copy()
    if isinstance(state, dict):
        copied = copy.copy(state)
        for key, value in state.items():
            copied[key] = _snapshot(value)
        return copied
    return type(state)(map(_snapshot, state)) if type(state) in (list, tuple) else state


@contextmanager
def _blaming(name: str, folder: Path) -> Iterator[None]:
    try:
        yield
    except (MemoryError, OSError) as error:
        error.add_note(f"Raised while loading {name!r} from the checkpoint {folder}.")
        raise
    except Exception as error:
        raise ValueError(
            f"{name!r} does not fit the checkpoint {folder}, so nothing was loaded. Build it as "
            f"it was when saved. {type(error).__name__}: {' '.join(str(error).split())}"
        ) from error


def _read_state(folder: Path, entry: dict[str, Any], name: str) -> Any:
    try:
        tensors = read_tensors(folder / Path(entry["file"]).name, entry["bytes"], entry["crc32"])
    except ValueError as error:
        raise folders.damaged(folder, f"for {name!r}, {error}") from None
    return decode(entry["state"], tensors)


def _read(folder: Path, names: Collection[str]) -> tuple[dict[str, Any], dict[str, Any], Any]:
    """The manifest's entries, the states of `names` or of all, and the generators' if that is all.

    Reading takes no lock, so a checkpoint may be read-only. If a save replaces the files meanwhile,
    the new ones are read.
    """
    while True:
        manifest = folders.read_manifest(folder)
        saved = manifest["objects"]
        for name in names:
            if name not in saved:
                raise KeyError(
                    f"The checkpoint {folder} has no {name!r}.{suggest(name, saved)} "
                    f"It holds {', '.join(saved)}."
                )
        try:
            states = {name: _read_state(folder, saved[name], name) for name in names or saved}
            if len(states) < len(saved):
                return saved, states, None
            return saved, states, _read_state(folder, manifest["random"], "the global generators")
        except (ValueError, OSError, RuntimeError):
            if folders.read_manifest(folder) == manifest:
                raise


def read_checkpoint(path: str | os.PathLike[str], *names: str) -> dict[str, Any]:
    """The saved states by name, with no object to load them into: those of `names`, or all."""
    return _read(Path(path), names)[1]


def _is_training_loop(objects: Iterable[Any]) -> bool:
    """Whether the objects are more than weights and data, which programs of any seed start from."""
    return any(
        isinstance(value, EnvBase) or not isinstance(value, nn.Module | ReplayBuffer)
        for value in objects
    )


def load(path: str | os.PathLike[str], **objects: Any) -> None:
    """Restore `objects` from the checkpoint in the folder `path`: all of them, or none.

    They may be a subset of those saved. Networks may have gained or lost a `torch.compile` or
    `DistributedDataParallel` wrapper. If the episodes of an env cannot go on, the buffers among
    `objects` mark them as truncated. That is so if it has another number of envs than was saved.
    A network that is loaded without its target network gives the target its new weights too.

    The global generators are restored only when a training loop resumes: `objects` are all that
    were saved, and include something other than networks and replay buffers, such as an optimiser,
    a learner, a collector or an env.
    """
    folder = Path(path)
    resumes = _is_training_loop(objects.values())
    named_global = [name for name, value in objects.items() if value is torch.default_generator]
    objects = _stateful(objects, "load")
    saved, states, random = _read(folder, objects)

    generators = _GlobalGenerators()
    drawn = generators.state_dict()
    verified = [name for name, value in objects.items() if hasattr(value, "check_state")]
    # Objects may share parts, so every snapshot is taken before anything is loaded.
    before = {n: _snapshot(value.state_dict()) for n, value in objects.items() if n not in verified}
    with refreshing_targets(), ExitStack() as undo:
        undo.callback(generators.load_state_dict, drawn)
        for name, value in objects.items():
            with _blaming(name, folder):
                if name in before:
                    states[name] = _match_wrappers(states[name], before[name])
                elif isinstance(value, nn.Module | Collector):
                    states[name] = _match_wrappers(states[name], value.state_dict())
                _verify(value, states[name], saved[name]["parameters"])
        for name in (*before, *sorted(verified, key=lambda name: _load_order(objects[name]))):
            if name in before:
                undo.callback(objects[name].load_state_dict, before[name])
            with _blaming(name, folder):
                objects[name].load_state_dict(states[name])
        undo.pop_all()
    _truncate_lost_episodes(list(objects.values()))
    generators.load_state_dict(random if resumes and random is not None else drawn)
    for name in named_global:
        objects[name].load_state_dict(states[name])


def _verify(value: Any, state: Any, parameters: list[list[int]] | None) -> None:
    """Raise for all that can be known not to fit without loading it."""
    if hasattr(value, "check_state"):
        value.check_state(state)
    found = _parameter_shapes(value)
    if found and parameters and found != parameters:
        raise ValueError(f"Its parameters have shapes {found}, the saved ones {parameters}.")


def _load_order(value: Any) -> int:
    """When a verified object is loaded. What is done to a simulator cannot be undone, so envs wait.

    A collector comes last: it takes up its episodes only if nothing loads its env afterwards.
    """
    return 2 if isinstance(value, Collector) else int(isinstance(value, EnvBase))


def _truncate_lost_episodes(objects: list[Any]) -> None:
    """Tell the buffers about episodes that the collectors and envs could not restore."""
    for source in objects:
        if hasattr(source, "lost_episodes") and (ids := source.lost_episodes()) is not None:
            for buffer in objects:
                if hasattr(buffer, "truncate_episodes"):
                    buffer.truncate_episodes(ids or None)


def _match_wrappers(saved: Any, current: Any) -> Any:
    """`saved`, with the keys that the weights have in `current`, the state that it is to replace.

    Keys are renamed only where nothing but wrappers sets them apart. Any other difference is left
    for `load_state_dict` to refuse.
    """
    if type(saved) in (list, tuple) and type(current) is type(saved) and len(saved) == len(current):
        return type(saved)(map(_match_wrappers, saved, current))
    if type(saved) not in (dict, OrderedDict) or not isinstance(current, dict):
        return saved
    names, like = {key: key for key in saved}, saved
    if saved.keys() != current.keys() and all(type(key) is str for key in (*saved, *current)):
        # The sort is stable, so keys that are equal without wrappers keep the network's order.
        old, new = sorted(saved, key=_unwrapped), sorted(current, key=_unwrapped)
        if list(map(_unwrapped, old)) == list(map(_unwrapped, new)):
            names, like = dict(zip(old, new, strict=True)), current
    matched = type(saved)(
        (names[key], _match_wrappers(value, current.get(names[key])))
        for key, value in saved.items()
    )
    if hasattr(saved, "_metadata") and hasattr(like, "_metadata"):  # The layers' versions, by key.
        matched._metadata = like._metadata  # noqa: SLF001
    return matched


def _unwrapped(key: str) -> list[str]:
    *path, name = key.split(".")
    return [*(part for part in path if part not in _WRAPPERS), name]
