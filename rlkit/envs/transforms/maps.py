"""Transforms that pass each of some tensors through one function."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor

from rlkit._keys import Key, KeyPath, show, to_paths
from rlkit._tensordicts import flatten, own_key
from rlkit.envs.layout import EnvSpecs, is_cost
from rlkit.envs.transforms.base import Transform, is_trusted
from rlkit.specs import Spec, Unbounded, bounds
from rlkit.specs.leaves import between

Keys = Iterable[Key] | None


class KeyedTransform(Transform):
    """A transform that reads `in_keys` and writes `out_keys`, which default to the same keys."""

    # Without `in_keys`, it takes the first of these that is there. "reward" means every reward.
    _usual_keys: tuple[str, ...] = ("observation",)

    def __init__(self, in_keys: Keys = None, out_keys: Keys = None) -> None:
        super().__init__()
        self.in_keys = None if in_keys is None else to_paths(in_keys)
        self.out_keys = None if out_keys is None else to_paths(out_keys)
        self._pairs = self._pair(self.in_keys) if self.in_keys else []

    @property
    def shareable(self) -> bool:
        return bool(self.in_keys)

    def _default_keys(
        self, entries: Mapping[KeyPath, Any], rewards: Collection[KeyPath]
    ) -> list[KeyPath]:
        """The keys to use if none were given. `entries` are specs, or a sample's tensors."""
        if self._usual_keys == ("reward",):
            return list(rewards)
        present: list[KeyPath] = [(name,) for name in self._usual_keys if (name,) in entries]
        return present[:1] or [self._usual_keys[-1:]]

    def _pair(self, in_keys: list[KeyPath]) -> list[tuple[KeyPath, KeyPath]]:
        out_keys = self.out_keys or in_keys
        if not in_keys:
            raise KeyError(f"{type(self).__name__} finds nothing to work on. Give it in_keys.")
        if len(set(out_keys)) != len(in_keys) or len(out_keys) != len(in_keys):
            raise ValueError(
                f"{type(self).__name__} needs a different out key for each of {show(*in_keys)}, "
                f"but got {show(*out_keys)}."
            )
        return list(zip(in_keys, out_keys, strict=True))

    def _new_spec(self, index: int, spec: Spec) -> Spec:
        raise NotImplementedError

    def transform_specs(self, specs: EnvSpecs) -> EnvSpecs:
        observations, rewards = specs.observation.leaves(), specs.reward.leaves()
        entries, name = {**observations, **rewards}, type(self).__name__
        gains = [path for path in rewards if not is_cost(path)]
        pairs = self._pair(self.in_keys or self._default_keys(entries, gains))
        for index, (source, target) in enumerate(pairs):
            require_keys(self, [source], entries)
            if target != source and target in specs.flat.outcome:
                raise ValueError(f"{name} would overwrite {show(target)}. Give it another out key.")
            try:
                spec = self._new_spec(index, entries[source])
            except (IndexError, RuntimeError, ValueError) as error:
                if isinstance(error, NotImplementedError):
                    raise
                raise ValueError(
                    f"{name} cannot take {show(source)}, which is {entries[source]}: {error}"
                ) from error
            (rewards if source in rewards else observations)[target] = spec
        self._pairs = pairs
        return specs.replace(
            observation=specs.flat.nest(observations), reward=specs.flat.nest(rewards)
        )

    @property
    def key_pairs(self) -> list[tuple[KeyPath, KeyPath]]:
        """Each key that it reads, with the key that it writes. Defaults are known in an env."""
        return list(self._pairs)

    def extra_repr(self) -> str:
        return ", ".join(show(a) if a == b else f"{show(a)} -> {show(b)}" for a, b in self._pairs)


class MapTransform(KeyedTransform):
    """Passes observations or rewards through `map`, at steps, at resets and in replay samples.

    `in_keys` defaults to `"observation"`. Results replace their inputs, unless `out_keys` gives
    them keys of their own.

    >>> from rlkit.envs import GymEnv, TransformedEnv
    >>> class Positions(MapTransform):
    ...     def map(self, value):
    ...         return value[..., ::2]
    >>> TransformedEnv(GymEnv("CartPole-v1"), Positions()).observation_spec["observation"]
    Unbounded(shape=(2,), dtype=torch.float32)
    """

    native = True
    trusted = True

    def map(self, value: Tensor) -> Tensor:
        """The new value. It must take any leading batch dimensions."""
        raise NotImplementedError(f"{type(self).__name__} must define map(self, value).")

    def map_spec(self, spec: Spec) -> Spec:
        """The new spec. By default it is unbounded, with the shape and dtype that `map` gives."""
        result = self.to(self.device).map(spec.zero(self.batch_size, device=self.device))
        rank = len(self.batch_size)
        if not isinstance(result, Tensor) or result.shape[:rank] != self.batch_size:
            raise ValueError("map must return a tensor that keeps the batch dimensions.")
        return Unbounded(result.shape[rank:], result.dtype)

    def _new_spec(self, index: int, spec: Spec) -> Spec:
        return self.map_spec(spec)

    def on_step(self, next_td: TensorDictBase) -> TensorDictBase:
        return self._map_keys(next_td, self._pairs)

    def on_reset(self, td: TensorDictBase, mask: Tensor) -> TensorDictBase:
        return self._map_keys(td, self._pairs)

    def _map_keys(self, td: TensorDictBase, pairs: list[tuple[KeyPath, KeyPath]]) -> TensorDictBase:
        for source, target in pairs:
            value = td.get(source, None)
            if value is not None:  # A reset has no rewards.
                td.set(target, self.map(value if is_trusted(self, "map") else value.clone()))
        return td

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        if self.registered_state:
            return super().forward(data)
        entries = sample_entries(data)
        rewards = [path for path in entries if path[-1] == "reward"]
        pairs = self._pairs or self._pair(self._default_keys(entries, rewards))
        require_keys(self, [source for source, _ in pairs], entries)
        summed = [p for p, _ in pairs if p[-1] in ("reward", "cost")]
        if summed and own_key(data, ("discount",)) in entries and not self._is_linear():
            raise ValueError(
                f"{show(*summed)} is an n-step sum, and {type(self).__name__} of a sum is not the "
                "sum of the transformed rewards. Put this transform in the env instead."
            )
        return self._map_sample(data, pairs)

    def _is_linear(self) -> bool:
        return False

    def _map_sample(
        self, data: TensorDictBase, pairs: list[tuple[KeyPath, KeyPath]]
    ) -> TensorDictBase:
        return self._map_keys(data.copy(), pairs + [(("next", *a), ("next", *b)) for a, b in pairs])


class MonotonicMap(MapTransform):
    """A map whose results lie between those for the lowest and the highest input."""

    def map_spec(self, spec: Spec) -> Spec:
        dtype = self.map(spec.zero()).dtype
        low, high = (self.map(bound) for bound in bounds(spec))
        return between(low.minimum(high), low.maximum(high), dtype)


def sample_entries(data: TensorDictBase) -> dict[KeyPath, Tensor]:
    """The tensors of a sample's root and `"next"` together, by their keys in a step."""
    leaves = flatten(data).items()
    return {p[1:] if p[0] == "next" else p: v for p, v in leaves if isinstance(v, Tensor)}


def require_keys(transform: Transform, keys: Iterable[KeyPath], known: Collection[KeyPath]) -> None:
    """Refuse keys that are not among the known ones."""
    if missing := [path for path in keys if path not in known]:
        raise KeyError(
            f"{type(transform).__name__} finds no {show(*missing)} among {show(*known)}."
        )


def as_float(value: Tensor) -> Tensor:
    """`value`, as float32 if it holds whole numbers."""
    return value if value.is_floating_point() else value.float()
