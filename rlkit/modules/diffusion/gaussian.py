"""Adding Gaussian noise on a cosine schedule, and taking it away again."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from rlkit._numbers import whole
from rlkit._tensordicts import align
from rlkit._tracing import is_tracing
from rlkit.modules.schedulable import Schedulable

Predict = Callable[[Tensor, Tensor], Tensor]
"""From noisy samples `[B, ...]` and their level `[B]`, which is `k / steps`, to a prediction."""


class WarmStart(NamedTuple):
    """Let the `rows` `[B]` start from a noised `guess`, and take only the last `steps` steps."""

    guess: Tensor
    rows: Tensor
    steps: int


class GaussianDiffusion(Schedulable):
    """The cosine schedule (Nichol and Dhariwal, 2021) with ancestral and DDIM sampling.

    At level `k`, from 1 to `steps`, a sample is `√ᾱ x + √(1 - ᾱ) ε`, where ᾱ is `alpha_bar[k]`.

    Args:
        steps: The length of the full chain.
        prediction: What the denoiser gives: the "noise" ε, as in the paper, or the "velocity"
            `√ᾱ ε - √(1 - ᾱ) x`. Near pure noise ε says nothing about `x`, so sampling in a few
            steps needs the velocity.
        clip: Clamp each estimate of `x` to [-1, 1], where the data must then lie.

    >>> diffusion = GaussianDiffusion(100)
    >>> diffusion.sample(lambda x, level: torch.zeros_like(x), torch.empty(7, 2), steps=5).shape
    torch.Size([7, 2])
    """

    alpha_bar: Tensor
    steps: int
    prediction: str

    def __init__(
        self,
        steps: int = 100,
        *,
        prediction: Literal["noise", "velocity"] = "velocity",
        clip: bool = True,
    ) -> None:
        super().__init__()
        self.register_constants(steps=whole("steps", steps))
        self.register_option("prediction", prediction, ["noise", "velocity"])
        self.clip = clip
        shares = (k / self.steps for k in range(self.steps + 1))
        curve = [math.cos(math.pi / 2 * (share + 0.008) / 1.008) ** 2 for share in shares]
        kept = [1.0]
        for before, after in pairwise(curve):
            kept.append(kept[-1] * max(after / before, 0.001))
        self._kept = tuple(kept)  # Sampling works out its coefficients in double precision.
        self.register_buffer("alpha_bar", torch.tensor(kept), persistent=False)

    def add_noise(self, clean: Tensor, k: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """`clean[B, ...]` at the levels `k[B]`, and what the denoiser should predict from that."""
        kept = align(self.alpha_bar[k], clean)
        signal, spread = kept.sqrt(), (1 - kept).sqrt()
        target = noise if self.prediction == "noise" else signal * noise - spread * clean
        return signal * clean + spread * noise, target

    def levels(self, steps: int | None = None) -> list[int]:
        """Where a chain of `steps` steps calls the denoiser: closer together at low noise."""
        steps = self.steps if steps is None else whole("steps", steps)
        if steps > self.steps:
            raise ValueError(f"The full chain has {self.steps} steps, so it cannot take {steps}.")
        spare = self.steps - steps
        return [index + round(spare * (index / steps) ** 2) for index in range(steps, 0, -1)]

    def sample(
        self,
        predict: Predict,
        known: Tensor,
        pinned: Tensor | None = None,
        *,
        steps: int | None = None,
        eta: float | None = None,
        temperature: float | Tensor = 1.0,
        warm: WarmStart | None = None,
        wanted: Tensor | None = None,
    ) -> Tensor:
        """Draw a tensor like `known[B, ...]`, which equals it wherever `pinned` is true.

        Args:
            steps: Calls of `predict`; by default the full chain.
            eta: The noise that each step adds, from 0 (DDIM) to 1 (ancestral sampling). By
                default it is 0 if `steps` is given, and 1 if not.
            temperature: Scales the standard deviation of all noise, the first draw included.
            warm: Rows that start from a guess.
            wanted: The rows `[B]` whose result will be used; by default, all. Eager code skips
                the steps that none of them needs.
        """
        levels = self.levels(steps)
        eta = float(steps is None) if eta is None else eta
        if not 0 <= eta <= 1:
            raise ValueError(f"eta must be from 0 to 1, but got {eta}.")
        if warm is not None and not 1 <= warm.steps <= len(levels):
            raise ValueError(
                f"A warm start takes 1 to {len(levels)} of the chain's steps, not {warm.steps}."
            )
        join = 0 if warm is None else len(levels) - warm.steps
        first = 0
        if not (is_tracing() or known.is_meta):
            if wanted is not None and not wanted.any():
                first = len(levels)
            elif warm is not None and (warm.rows if wanted is None else warm.rows[wanted]).all():
                first = join

        def draw() -> Tensor:
            return temperature * torch.randn(known.shape, dtype=known.dtype, device=known.device)

        def pin(x: Tensor) -> Tensor:
            return x if pinned is None else known.where(pinned, x)

        x = start = draw()
        for index, (k, to) in enumerate(pairwise([*levels, 0])):
            # Skipped steps draw too, so that eager and compiled code use the same numbers.
            noise = draw() if eta and to else None
            if warm is not None and index == join:
                noised = self._kept[k] ** 0.5 * warm.guess + (1 - self._kept[k]) ** 0.5 * start
                x = noised.where(align(warm.rows, x), x)
            if index >= first:
                x = pin(x)
                predicted = predict(x, x.new_full(x.shape[:1], k / self.steps)).to(x.dtype)
                x = self._step(x, predicted, k, to, eta, noise)
        return pin(x)

    def _step(
        self, x: Tensor, predicted: Tensor, k: int, to: int, eta: float, noise: Tensor | None
    ) -> Tensor:
        """From level `k` to level `to`: equation 12 of Song et al. (2021)."""
        now, then = self._kept[k], self._kept[to]
        signal, spread = math.sqrt(now), math.sqrt(1 - now)
        if self.prediction == "noise":
            clean = (x - spread * predicted) / signal
        else:
            clean = signal * x - spread * predicted
        if self.clip:
            clean = clean.clamp(-1, 1)
        variance = eta**2 * (1 - then) / (1 - now) * (1 - now / then)
        carried = math.sqrt(max(1 - then - variance, 0)) / spread
        mean = (math.sqrt(then) - carried * signal) * clean + carried * x
        return mean if noise is None else mean + math.sqrt(variance) * noise
