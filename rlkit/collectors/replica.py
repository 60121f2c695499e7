"""A worker's copy of the policy: how it is pickled, loaded and kept up to date."""

import io
import pickle
import random
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.spectral_norm import SpectralNorm

from rlkit._modes import acting
from rlkit._seeding import seeded
from rlkit._workers.pickling import Pickler
from rlkit.collectors.snapshot import Snapshot, is_equal, reduce_wrapper

PICKLE = "pickle"
"""The key of the pickled policy in a slot of shared memory. Its tensors have numbers."""

Inherited = Mapping[int, object]
"""Objects that both processes have, by their id in the parent."""


class Edition(NamedTuple):
    """Tells a worker whether the policy in a slot differs from its own."""

    content: int  # It rises with every change.
    structure: int  # It rises when the policy is pickled again.
    identity: int  # It changes when the collector is given another policy.


def pack(snapshot: Snapshot, inherited: Inherited) -> tuple[bytes, set[int]]:
    """The policy pickled without the content of its tensors, and those that it does not name."""
    packer = _Packer(file := io.BytesIO(), snapshot, inherited)
    packer.dump((snapshot.policy, snapshot.variables))
    return file.getvalue(), packer.left_out


class _Packer(Pickler):
    def __init__(self, file: io.BytesIO, snapshot: Snapshot, inherited: Inherited) -> None:
        super().__init__(file)
        self._indices = {id(source): index for index, source in enumerate(snapshot.sources)}
        self._inherited = inherited
        self.left_out = set(self._indices.values())

    def persistent_id(self, value: Any) -> tuple[str, int, bool] | None:
        if (index := self._indices.get(id(value))) is None:
            return ("inherited", id(value), False) if id(value) in self._inherited else None
        self.left_out.discard(index)
        return type(value).__name__, index, type(value) is nn.Parameter and value.requires_grad

    def reducer_override(self, value: Any) -> Any:
        return reduce_wrapper(value) or super().reducer_override(value)


class _Unpacker(pickle.Unpickler):
    """The inverse of `pack`. The policy gets copies of `contents`, on `device`."""

    def __init__(self, pickled: bytes, contents: Any, inherited: Inherited, device: Any) -> None:
        super().__init__(io.BytesIO(pickled))
        self._contents, self._inherited, self._device = contents, inherited, device
        self.made: dict[int, Any] = {}
        self.policy, variables = self.load()
        for variable in variables:
            variable.assign()

    def persistent_load(self, reference: tuple[str, int, bool]) -> Any:
        kind, key, requires_grad = reference
        if kind == "inherited":
            return self._inherited[key]
        if key not in self.made and kind == "ndarray":
            self.made[key] = self._contents[key].numpy().copy()
        elif key not in self.made:
            own = self._contents[key].detach().to(self._device, copy=True)
            self.made[key] = nn.Parameter(own, requires_grad) if kind == "Parameter" else own
        return self.made[key]


class Replica(nn.Module):
    """Acts as the policy that it was last given, so that a collector and its graphs outlast one."""

    policy: Any

    def forward(self, td: TensorDictBase) -> Any:
        return self.policy(td)

    def hold(self, policy: object) -> None:
        """Replace the policy, which may be a module or a function."""
        if hasattr(self, "policy"):
            del self.policy
        self.policy = policy


class Subscriber:
    """Keeps a `replica` equal to what the parent publishes, and refuses a policy with a memory."""

    def __init__(self, inherited: Inherited, device: torch.device) -> None:
        self.replica = Replica()
        self._inherited, self._device = inherited, device
        self._edition = Edition(-1, -1, -1)
        self._batches = 0  # Since the structure changed.
        self._step: TensorDictBase | None = None  # The input of the last probe.
        self._goes_stale = False  # Whether it holds more than the tensors that are written to.
        self._keeps_values = False  # Whether it carries Python values from step to step.

    def update(self, edition: Edition, slot: Mapping[Any, Tensor]) -> None:
        """Become the policy in `slot`."""
        restructured = edition.structure != self._edition.structure
        if restructured or (self._goes_stale and edition.content != self._edition.content):
            if self._keeps_values and edition.identity == self._edition.identity:
                raise ValueError(
                    "The policy changes a Python value of its own as it acts, such as a counter, "
                    "and now it has also changed outside the workers. Their values would be lost. "
                    'Keep such state under "next", or change it in the training loop only.'
                )
            if restructured:
                self._batches, self._step = 0, None
                self._goes_stale = self._keeps_values = False
            self._load(slot)
            if self._step is not None:  # A graph would trace again to see scratch values appear.
                self._act(self._step)
        else:
            _copy(self._tensors, slot)
        self._edition = edition

    def reseed(self) -> None:
        """Seed the policy's own generators, whose copies would all draw alike, from torch's."""
        _reseed(self._generators)

    def check(self, batch: TensorDictBase, slot: Mapping[Any, Tensor]) -> None:
        """Raise if the policy has carried a tensor of its own from step to step in `batch`.

        The parent would never see it, and would overwrite it.
        """
        self._batches += 1
        _copy(self._power_vectors, slot)
        # Weights take long to compare and a probe longer, so both are done ever more rarely. But
        # a user's code may start to change the policy at any time, and that must be seen at once.
        thorough = self._batches.bit_count() == 1
        watched = self._tensors if thorough else self._buffers
        unchanged = all(is_equal(own, slot[index]) for index, own in watched.items())
        may_start = self._loaded.variables and not (self._goes_stale or self._keeps_values)
        if unchanged and not (thorough or may_start):
            return
        used = Snapshot(self.replica.policy)
        same = list(map(id, used.sources)) == list(map(id, self._loaded.sources))
        if not (unchanged and same and used.structure == self._loaded.structure):
            self._probe(used, batch, slot)

    def _probe(self, used: Snapshot, batch: TensorDictBase, slot: Mapping[Any, Tensor]) -> None:
        """Tell a memory from a cache or a scratch value, such as the last logits.

        After one more step, a policy without a memory equals a new copy that made that step only.
        """
        self._step = step = batch[..., -1].exclude("next", "collector").clone()
        step["is_init"].fill_(False)
        own = {**used.code, **used.unpicklable}
        saved, contents = pack(used, own)[0], [t.detach().clone() for t in used.tensors]
        places = {id(source): index for index, source in self._sources.items()}
        after_many = self._act(step)
        many = [tensor.detach().clone() for tensor in after_many.tensors]
        self._load(slot)
        after_one = self._act(step)
        one = after_one.tensors
        for index, tensor in enumerate(many):
            if index >= len(one) or not is_equal(tensor, one[index]):
                self._load(slot)
                self._batches = 0  # If the caller goes on, the next batch is refused too.
                raise ValueError(
                    f"The policy changes {after_many.name_of(index)} as it acts, and what workers "
                    'change never reaches your process. Keep such state under "next", use VecNorm '
                    "for running statistics, or put the layer in eval mode."
                )
        self._keeps_values = after_many.structure != after_one.structure
        if self._keeps_values:  # It goes on from where it was, as it would in a `Collector`.
            restored = _Unpacker(saved, contents, own, self._device)
            made = ((id(used.sources[i]), source) for i, source in restored.made.items())
            self._adopt(restored, {places[key]: source for key, source in made if key in places})
        else:
            self._goes_stale = True  # A cache may be of old weights.

    def _act(self, step: TensorDictBase) -> Snapshot:
        """Run the policy once, always with the same noise, and see what it holds then."""
        gpus = [self._device] if self._device.type == "cuda" else []
        with seeded(0, gpus), torch.no_grad(), acting(self.replica):
            self.reseed()
            self.replica(step.clone())
        after = Snapshot(self.replica.policy)
        self._generators = after.generators  # It may make them on first use.
        return after

    def _load(self, slot: Mapping[Any, Tensor]) -> None:
        loaded = _Unpacker(slot[PICKLE].numpy().tobytes(), slot, self._inherited, self._device)
        self._adopt(loaded, loaded.made)

    def _adopt(self, loaded: _Unpacker, sources: dict[int, Any]) -> None:
        """Act with this policy, whose `sources` follow the parent's tensors of those numbers."""
        self.replica.hold(loaded.policy)
        self._unpacker = loaded  # Its memo keeps alive what the policy refers to only weakly.
        self._loaded, self._sources = Snapshot(loaded.policy), sources
        self._generators: list[Any] = self._loaded.generators
        if not set(map(id, sources.values())) <= set(map(id, self._loaded.sources)):
            self._goes_stale = True  # A `__setstate__` has made copies.
        self._tensors = {
            index: torch.from_numpy(source) if isinstance(source, np.ndarray) else source
            for index, source in sources.items()
        }
        vectors = set(map(id, _power_vectors(self._loaded.modules)))
        self._power_vectors = {i: t for i, t in self._tensors.items() if id(t) in vectors}
        self._buffers = {i: t for i, t in self._tensors.items() if type(t) is not nn.Parameter}


def _copy(tensors: Mapping[int, Tensor], slot: Mapping[Any, Tensor]) -> None:
    with torch.no_grad():
        for index, own in tensors.items():
            own.copy_(slot[index])


def _reseed(generators: Sequence[Any]) -> None:
    for generator in generators:
        seed = int(torch.randint(2**32, ()))
        if isinstance(generator, torch.Generator):
            generator.manual_seed(seed)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        elif isinstance(generator, np.random.RandomState | random.Random):
            generator.seed(seed)


def _power_vectors(modules: Sequence[nn.Module]) -> list[Tensor]:
    """The vectors of spectral norm. They only converge, so each batch may start them over."""
    vectors: list[Tensor] = []
    for module in modules:
        if isinstance(module, _SpectralNorm):
            vectors += module.buffers()
        for hook in module._forward_pre_hooks.values():  # noqa: SLF001, RUF100
            if isinstance(hook, SpectralNorm):
                vectors += [getattr(module, hook.name + ending) for ending in ("_u", "_v")]
    return vectors
