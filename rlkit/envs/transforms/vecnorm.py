"""Normalisation by running statistics."""

import math
from collections.abc import Iterable
from typing import Any, cast

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from rlkit._keys import Key, KeyPath, show, to_path, to_paths
from rlkit._moments import RunningMoments
from rlkit._numbers import whole
from rlkit._tensordicts import align, read, write
from rlkit.envs.layout import EnvSpecs
from rlkit.envs.transforms.base import Transform
from rlkit.specs import Binary, Unbounded


class VecNorm(Transform):
    """Standardises observations, and scales rewards, by statistics gathered as the env runs.

    An observation in `in_keys` becomes `(x - mean) / sqrt(var + eps)`. A reward is divided by the
    standard deviation of the return discounted by `gamma`, and keeps its mean. Both are clipped
    to `±clip`. The statistics are float64, and `.eval()` freezes them. It is for on-policy data:
    what a replay buffer stored under earlier statistics would go stale. Agents that have left
    their episode add nothing to them.

    An observation's statistics stay as they are once they have `until` samples. Each change of them
    also changes the policy, and no trust region or learning rate holds that back.

    >>> from rlkit.envs import GymEnv, TransformedEnv
    >>> norm = VecNorm(["observation", "reward"])
    >>> _ = TransformedEnv(GymEnv("Pendulum-v1"), norm).rollout(9)
    >>> norm.statistics("observation").count.item()
    10.0
    """

    native = True
    trusted = True

    def __init__(
        self,
        in_keys: Iterable[Key] = "observation",
        *,
        gamma: float = 0.99,
        clip: float | None = 10.0,
        eps: float = 1e-8,
        until: int | None = None,
    ) -> None:
        super().__init__()
        self.in_keys = list(dict.fromkeys(to_paths(in_keys)))
        self.gamma, self.clip, self.eps = gamma, clip, eps
        self.until = None if until is None else whole("until", until)
        self.moments = nn.ModuleDict()  # By position in `in_keys`, once the shapes are known.
        self._observations: dict[KeyPath, RunningMoments] = {}
        self._rewards: dict[KeyPath, tuple[str, RunningMoments]] = {}
        # For a key in a done group: the state that says who has left, and the group's "active".
        self._teams: dict[KeyPath, tuple[str, KeyPath]] = {}
        self.scales_rewards = True  # `evaluate` turns it off.
        self.register_load_state_dict_pre_hook(_adopt_shapes)

    @property
    def shareable(self) -> bool:
        return True

    def statistics(self, key: Key = "observation") -> RunningMoments:
        """The `count`, `mean` and `var` of an observation, or of a reward's discounted return."""
        if to_path(key) not in self.in_keys or not self.moments:
            raise KeyError(
                f"VecNorm has no statistics of {show(key)}: it needs that key and an env."
            )
        return cast(RunningMoments, self.moments[str(self.in_keys.index(to_path(key)))])

    def transform_specs(self, specs: EnvSpecs) -> EnvSpecs:
        observations, rewards = specs.observation.leaves(), specs.reward.leaves()
        for index, path in enumerate(self.in_keys):
            name, spec = str(index), observations.get(path) or rewards.get(path)
            if spec is None:
                raise KeyError(
                    f"VecNorm finds no {show(path)} among {show(*observations, *rewards)}."
                )
            shape = () if path in rewards else tuple(spec.shape)
            team = next(
                (g for g in specs.done_groups if path[: len(g.key)] == g.key and g.shape), None
            )
            members = () if team is None else team.shape or ()
            if name not in self.moments:
                self.moments[name] = RunningMoments(shape, len(members) if shape else 0)
            if team is not None:
                self._teams[path] = f"left_{name}", team.path("active")
                self.register_state(f"left_{name}", Binary(members))
            moments = self.statistics(path)
            if moments.mean.shape != shape:
                raise ValueError(
                    f"VecNorm has statistics of shape {tuple(moments.mean.shape)} for "
                    f"{show(path)}, which has shape {shape} in this env."
                )
            scaled = Unbounded(
                spec.shape, spec.dtype if spec.dtype.is_floating_point else torch.float32
            )
            if path in rewards:
                self._rewards[path] = f"return_{name}", moments
                self.register_state(f"return_{name}", Unbounded(spec.shape, torch.float64))
                specs = specs.replace(reward=specs.reward.set(path, scaled))
            else:
                self._observations[path] = moments
                specs = specs.replace(observation=specs.observation.set(path, scaled))
        return specs

    def on_reset(self, td: TensorDictBase, mask: Tensor) -> TensorDictBase:
        for name, _ in (*self._rewards.values(), *self._teams.values()):
            setattr(self, name, torch.zeros_like(getattr(self, name)))
        return self._standardise(td, mask)

    def on_step(self, next_td: TensorDictBase) -> TensorDictBase:
        for path, (name, moments) in self._rewards.items():
            reward = read(next_td, path)
            setattr(self, name, torch.add(reward, getattr(self, name), alpha=self.gamma))
            if self.training:
                moments.update(getattr(self, name), self._counted(path, None, reward))
            if self.scales_rewards:
                write(
                    next_td, path, moments.standardise(reward, self.eps, self._limit, centre=False)
                )
        next_td = self._standardise(next_td, None)
        for name, active in self._teams.values():
            setattr(self, name, ~read(next_td, active).squeeze(-1))
        return next_td

    def _counted(self, path: KeyPath, mask: Tensor | None, like: Tensor | None = None) -> Any:
        """Which samples count: the rows in `mask`, and in a group those who had not left."""
        if path not in self._teams:
            return mask
        present = ~getattr(self, self._teams[path][0])
        present = present if mask is None else present & align(mask, present)
        return present if like is None else align(present, like).expand_as(like)

    def _standardise(self, td: TensorDictBase, mask: Tensor | None) -> TensorDictBase:
        if self.in_keys and self.input_specs is None:
            raise RuntimeError("VecNorm has no statistics yet: put it in a TransformedEnv.")
        for path, moments in self._observations.items():
            value, rows = read(td, path), mask
            if self.until is not None and self.training:
                early = moments.count.amax() < self.until
                rows = early.expand(td.batch_size) if mask is None else mask & early
            value = moments.standardise(
                value, self.eps, self._limit, learn=self.training, mask=self._counted(path, rows)
            )
            write(td, path, value)
        return td

    @property
    def _limit(self) -> float:
        return math.inf if self.clip is None else self.clip

    def for_inference(self) -> Transform:
        frozen: Any = super().for_inference()
        for name in frozen.registered_state:
            delattr(frozen, name)
        vars(frozen).update(registered_state={}, _rewards={}, _teams={})
        return frozen

    def get_extra_state(self) -> dict[str, Any]:
        return {**super().get_extra_state(), "keys": [list(path) for path in self.in_keys]}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        if (saved := [tuple(path) for path in state["keys"]]) != self.in_keys:
            raise ValueError(f"VecNorm has {show(*self.in_keys)}, but {show(*saved)} was saved.")
        # Statistics fit any batch of envs, whereas running returns fit only their own.
        own = super().get_extra_state()["state"]
        fitting = {n: v for n, v in state["state"].items() if n in own and v.shape == own[n].shape}
        super().set_extra_state({**state, "state": own | fitting})


def _adopt_shapes(norm: VecNorm, state: dict[str, Any], prefix: str, *_: object) -> None:
    """Let a `VecNorm` that has not joined an env load statistics."""
    for index in range(len(norm.in_keys)):
        mean = state.get(f"{prefix}moments.{index}.mean")
        if mean is not None and str(index) not in norm.moments:
            norm.moments[str(index)] = moments = RunningMoments(mean.shape)
            moments.count = moments.count.new_zeros(state[f"{prefix}moments.{index}.count"].shape)
