"""Modules that follow an actor in a `TensorDictSequential` and perturb its action.

They act only under the `RANDOM` interaction type, so collectors explore and `evaluate` does not.
"""

import math
from functools import partial
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from rlkit._keys import Key, KeyPath, show
from rlkit._tensordicts import align, read
from rlkit.modules.actions import (
    ActionBounds,
    MaskKey,
    is_continuous,
    single_action,
    single_choice,
    suffixed,
)
from rlkit.modules.actors import is_sampling
from rlkit.modules.distributions import MaskedCategorical, to_one_hot, with_gumbel_noise
from rlkit.modules.operators import key_list
from rlkit.modules.schedulable import Schedulable, number_between
from rlkit.specs import Composite, OneHot, Spec


class Exploration(Schedulable, TensorDictModuleBase):
    """Holds one setting, which `step` moves in a straight line from its first value to its last.

    A value that is assigned to the setting goes on from there to the last one, or stays if the
    schedule is constant or over.
    """

    frames: Tensor
    annealing_num_steps: int
    _graph_ignore = ("_line",)  # Only `step` reads it.

    def __init__(
        self, key: KeyPath, name: str, first: float, last: float | None, steps: int, at_most: float
    ) -> None:
        super().__init__()
        self._key, self._name = key, name
        self.register_option(f"{name}_init", first, partial(number_between, 0, at_most))
        self.register_option(f"{name}_end", last, partial(_optional_number, at_most))
        self.register_counts(annealing_num_steps=steps)
        self.register_settings(at_most=at_most, **{name: first})
        self.register_buffer("frames", torch.zeros((), dtype=torch.int64))
        self.in_keys, self.out_keys = key_list([key]), key_list([key])
        self._line = self._schedule()

    def step(self, frames: int = 1) -> None:
        """Anneal by this many frames. Call it once for each batch that a collector yields."""
        start, length, first, last = self._line
        progress = ((self.frames.add_(frames) - start) / length).clamp(0, 1)
        getattr(self, self._name).fill_(first * (1 - progress) + last * progress)

    def _schedule(self) -> tuple[int, int, float, float]:
        """The frame at which the line starts, its length, and its first and last values."""
        first, last = getattr(self, f"{self._name}_init"), getattr(self, f"{self._name}_end")
        return 0, self.annealing_num_steps, first, first if last is None else last

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if "_line" not in vars(self):
            return
        if name == self._name:
            (_, end, first, last), now, value = self._schedule(), int(self.frames), float(value)
            anneals = first != last and now < end
            self._line = (now, end - now, value, last) if anneals else (now, 1, value, value)
        elif name in (f"{self._name}_init", f"{self._name}_end", "annealing_num_steps"):
            self._line = self._schedule()
            self.step(0)

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        return td.set(self._key, self._perturb(td, read(td, self._key))) if is_sampling() else td

    def _perturb(self, td: TensorDictBase, action: Tensor) -> Tensor:
        raise NotImplementedError


class EGreedyModule(Exploration):
    """With probability `eps`, replaces each row's action by a uniform choice among the legal ones.

    >>> from rlkit.specs import Categorical
    >>> explore = EGreedyModule(Categorical(2), eps_end=0.0, annealing_num_steps=100)
    >>> explore.step(75)
    >>> explore.eps
    tensor(0.2500)
    """

    eps: Tensor

    def __init__(
        self,
        spec: Spec | Composite,
        *,
        eps_init: float = 1.0,
        eps_end: float = 0.1,
        annealing_num_steps: int = 1000,
        action_key: Key | None = None,
        action_mask_key: Key | None = None,
    ) -> None:
        key, leaf, _ = single_choice(self, spec, action_key)
        super().__init__(key, "eps", eps_init, eps_end, annealing_num_steps, at_most=1)
        self._n, self._one_hot = leaf.n, isinstance(leaf, OneHot)
        self.mask = MaskKey(key, action_mask_key)
        self.in_keys = key_list([key, *self.mask.in_keys])
        self.register_constants(action_key=action_key, action_mask_key=action_mask_key)

    def _perturb(self, td: TensorDictBase, action: Tensor) -> Tensor:
        rows = action.shape[:-1] if self._one_hot else action.shape
        logits = torch.zeros((*rows, self._n), device=action.device)
        mask = self.mask.read(td, logits.shape)
        index = with_gumbel_noise(MaskedCategorical(logits, mask).logits).argmax(-1)
        other = (to_one_hot(index, self._n) if self._one_hot else index).to(action.dtype)
        explores = torch.rand(rows, device=action.device) < self.eps
        return other.where(align(explores, action), action)


class AdditiveGaussianModule(Exploration):
    """Adds Gaussian noise, `sigma` times half the action's range, and clips to the bounds.

    `sigma` stays at `sigma_init` unless `sigma_end` is given. Where the range is infinite, the
    noise has standard deviation `sigma`.
    """

    sigma: Tensor

    def __init__(
        self,
        spec: Spec | Composite,
        *,
        sigma_init: float = 0.1,
        sigma_end: float | None = None,
        annealing_num_steps: int = 1000,
        action_key: Key | None = None,
    ) -> None:
        key, leaf, _ = single_action(self, spec, action_key)
        if not is_continuous(leaf):
            raise TypeError(
                f"{type(self).__name__} needs a continuous action, but {show(key)} is {leaf}. "
                "Use EGreedyModule."
            )
        super().__init__(key, "sigma", sigma_init, sigma_end, annealing_num_steps, math.inf)
        self.register_constants(action_key=action_key)
        self.bounds = ActionBounds(leaf)

    def _perturb(self, td: TensorDictBase, action: Tensor) -> Tensor:
        unit = torch.randn(action.shape, dtype=action.dtype, device=action.device)
        return self.bounds.shift(action, self._noise(td, self.sigma * unit))

    def _noise(self, td: TensorDictBase, fresh: Tensor) -> Tensor:
        return fresh


class OrnsteinUhlenbeckProcessModule(AdditiveGaussianModule):
    """Adds noise that drifts: `x ← x - θ x dt + σ √dt ε`, from 0 at the start of each episode.

    The noise is carried as ("next", "action_noise"), and is relative to half the action's range.
    """

    def __init__(
        self,
        spec: Spec | Composite,
        *,
        theta: float = 0.15,
        dt: float = 1.0,
        sigma_init: float = 0.2,
        sigma_end: float | None = None,
        annealing_num_steps: int = 1000,
        action_key: Key | None = None,
    ) -> None:
        super().__init__(
            spec,
            sigma_init=sigma_init,
            sigma_end=sigma_end,
            annealing_num_steps=annealing_num_steps,
            action_key=action_key,
        )
        if not (dt > 0 and 0 <= theta * dt <= 1):
            raise ValueError(f"dt must be positive and theta * dt at most 1, not {dt}, {theta}.")
        self.theta, self.dt, self._state = theta, dt, suffixed(self._key, "_noise")
        self.out_keys = key_list([self._key, ("next", *self._state)])

    def _noise(self, td: TensorDictBase, fresh: Tensor) -> Tensor:
        noise = math.sqrt(self.dt) * fresh
        last, is_init = td.get(self._state, None), td.get("is_init", None)
        if last is not None:
            if is_init is not None:
                last = last.masked_fill(align(is_init.reshape(td.batch_size), last), 0.0)
            noise = noise + (1 - self.theta * self.dt) * last
        td.set(("next", *self._state), noise)
        return noise


def _optional_number(at_most: float, name: str, value: Any) -> Any:
    return None if value is None else number_between(0, at_most, name, value)
