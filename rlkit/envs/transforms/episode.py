"""Transforms that keep a tally over an episode."""

from collections.abc import Iterable

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlkit._keys import Key, KeyPath, aside, show, to_path, to_paths
from rlkit._tensordicts import align, read, write
from rlkit.envs.layout import DONE, TRUNCATED, EnvSpecs
from rlkit.envs.transforms.base import Transform
from rlkit.specs import Binary, Spec, Unbounded


def add_observation(specs: EnvSpecs, path: KeyPath, spec: Spec, transform: Transform) -> EnvSpecs:
    """`specs` with a new observation, whose key must be free."""
    if path in specs.flat.outcome:
        raise ValueError(
            f"{type(transform).__name__} adds {show(path)}, which the env already has. "
            "Give it another key."
        )
    return specs.replace(observation=specs.flat.nest({**specs.observation.leaves(), path: spec}))


class StepCounter(Transform):
    """Counts an episode's steps in `out_key`, `[*batch, 1]`, and truncates at `max_steps`."""

    native = True
    trusted = True
    count: Tensor

    def __init__(self, max_steps: int | None = None, *, out_key: Key = "step_count") -> None:
        super().__init__()
        if max_steps is not None and max_steps < 1:
            raise ValueError(f"max_steps must be at least 1, but got {max_steps}.")
        self.max_steps, self.out_key = max_steps, to_path(out_key)
        self.register_state("count", Unbounded(1, torch.int64))

    def transform_specs(self, specs: EnvSpecs) -> EnvSpecs:
        return add_observation(specs, self.out_key, Unbounded(1, torch.int64), self)

    def on_reset(self, td: TensorDictBase, mask: Tensor) -> TensorDictBase:
        self.count = torch.zeros_like(self.count)
        return td.set(self.out_key, self.count)

    def on_step(self, next_td: TensorDictBase) -> TensorDictBase:
        self.count = self.count + 1
        if self.max_steps is not None:
            late = self.count >= self.max_steps
            for flag in (TRUNCATED, DONE):
                write(next_td, flag, read(next_td, flag) | late)
        write(next_td, self.out_key, self.count)
        return next_td


class Cutoff(StepCounter):
    """Truncates at `max_steps`. `out_key` tells whether that ended an episode that would go on."""

    native = True
    trusted = True

    def transform_specs(self, specs: EnvSpecs) -> EnvSpecs:
        return add_observation(specs, self.out_key, Binary(1), self)

    def on_reset(self, td: TensorDictBase, mask: Tensor) -> TensorDictBase:
        return super().on_reset(td, mask).set(self.out_key, self.count > 0)

    def on_step(self, next_td: TensorDictBase) -> TensorDictBase:
        running = ~read(next_td, DONE)
        next_td = super().on_step(next_td)
        return next_td.set(self.out_key, running & read(next_td, DONE))


class RewardSum(Transform):
    """Sums an episode's rewards so far. `"reward"` gives `"episode_reward"`, beside it.

    By default it sums every reward. Put it before any transform that scales them.
    """

    native = True
    trusted = True

    def __init__(
        self, in_keys: Iterable[Key] | None = None, out_keys: Iterable[Key] | None = None
    ) -> None:
        super().__init__()
        self.in_keys = [] if in_keys is None else to_paths(in_keys)
        self.out_keys = [] if out_keys is None else to_paths(out_keys)

    def transform_specs(self, specs: EnvSpecs) -> EnvSpecs:
        self.in_keys = self.in_keys or list(specs.reward.leaves())
        usual = [(*path[:-1], f"episode_{path[-1]}") for path in self.in_keys]
        observed = specs.flat.outcome.keys() - specs.reported
        self.out_keys = self.out_keys or [aside(p) if p in observed else p for p in usual]
        if len(self.in_keys) != len(self.out_keys):
            raise ValueError(f"RewardSum needs one out key for each of {show(*self.in_keys)}.")
        self._active: dict[str, KeyPath] = {}  # A member earns nothing once it has ended.
        self._sums = [f"sum_{index}" for index in range(len(self.in_keys))]
        for name, in_key, out_key in zip(self._sums, self.in_keys, self.out_keys, strict=True):
            spec = Unbounded(
                specs.reward[in_key].shape,
                torch.promote_types(specs.reward[in_key].dtype, torch.float32),
            )
            self.register_state(name, spec)
            specs = add_observation(specs, out_key, spec, self)
            if out_key in usual:
                specs = specs.replace(reported=specs.reported | {out_key})
            for group in specs.done_groups:
                if in_key[:-1] == group.key:
                    self._active[name] = group.path("active")
                    self.register_state(f"{name}_on", Binary((*(group.shape or ()), 1)))
        return specs

    def on_reset(self, td: TensorDictBase, mask: Tensor) -> TensorDictBase:
        for name, out_key in zip(self._sums, self.out_keys, strict=True):
            setattr(self, name, torch.zeros_like(getattr(self, name)))
            td.set(out_key, getattr(self, name))
        for name, active in self._active.items():
            setattr(self, f"{name}_on", read(td, active))
        return td

    def on_step(self, next_td: TensorDictBase) -> TensorDictBase:
        for name, in_key, out_key in zip(self._sums, self.in_keys, self.out_keys, strict=True):
            reward = read(next_td, in_key)
            if name in self._active:
                reward = reward.where(align(getattr(self, f"{name}_on").squeeze(-1), reward), 0)
                setattr(self, f"{name}_on", read(next_td, self._active[name]))
            setattr(self, name, total := getattr(self, name) + reward)
            write(next_td, out_key, total)
        return next_td

    def for_inference(self) -> None:
        return None
