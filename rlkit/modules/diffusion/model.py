"""The Decision Diffuser's model: its labels and scales, plans from conditions, and actions."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from rlkit._keys import Key, show, suggest, to_path
from rlkit._numbers import whole
from rlkit._tensordicts import read
from rlkit.modules.diffusion.gaussian import GaussianDiffusion, Predict
from rlkit.modules.diffusion.inverse_dynamics import InverseModel
from rlkit.modules.networks import MLP
from rlkit.modules.schedulable import Schedulable

Condition = Mapping[str, Any]
"""Values by the names of labels, as in `{"return_to_go": 0.9}` or `{"constraint": [0, 1]}`."""
_PIECE = 2**20  # Elements that are read at once.


class Range(nn.Module):
    """Maps each feature from the data's lowest and highest value to -1 and 1."""

    low: Tensor
    high: Tensor

    def __init__(self, size: int, low: float = -1.0) -> None:
        super().__init__()
        self.register_buffer("low", torch.full((size,), low))
        self.register_buffer("high", torch.ones(size))

    def fit(self, *columns: Tensor) -> None:
        """Take the range of `[rows, size]` tensors. A constant feature maps to 0."""
        low = torch.stack([column.amin(0) for column in columns]).amin(0)
        high = torch.stack([column.amax(0) for column in columns]).amax(0)
        margin = (low == high) * low.abs().clamp_min(1)
        self.low.copy_(low - margin)
        self.high.copy_(high + margin)

    def forward(self, raw: Tensor) -> Tensor:
        return 2 * (raw.to(self.low.dtype) - self.low) / (self.high - self.low) - 1

    def invert(self, unit: Tensor) -> Tensor:
        """The raw values."""
        return self.low + (unit + 1) / 2 * (self.high - self.low)


class Query(NamedTuple):
    """The null condition and then `n` others, each to be evaluated on its own."""

    values: Tensor  # [1 + n, the sizes of all labels], from 0 to 1
    given: Tensor  # [1 + n, labels]
    signs: Tensor  # [n]: 1 for AND, -1 for NOT


class Labels(nn.Module):
    """Embeds each label apart, and adds up those that are given.

    An absent label has a zero *embedding*, so a label that is zero is a condition like any other.
    """

    def __init__(self, sizes: Mapping[str, int], width: int) -> None:
        super().__init__()
        self.sizes = {name: whole(f"The size of {name!r}", size) for name, size in sizes.items()}
        self.width = width
        self.ranges = nn.ModuleList(Range(size, low=0.0) for size in self.sizes.values())
        self.nets = nn.ModuleList(
            MLP(size, width, [width], activation=nn.SiLU) for size in self.sizes.values()
        )

    def index(self, name: str) -> int:
        """Where a label stands among the others."""
        if name not in self.sizes:
            raise ValueError(
                f"The model has no label {name!r}.{suggest(str(name), self.sizes)} "
                f"Its labels are: {', '.join(self.sizes) or 'none'}."
            )
        return list(self.sizes).index(name)

    def forward(self, values: Tensor, given: Tensor) -> Tensor:
        context, start = values.new_zeros(len(values), self.width), 0
        for index, (net, size) in enumerate(zip(self.nets, self.sizes.values(), strict=True)):
            embedded = net(2 * values[:, start : start + size] - 1)
            context, start = context + embedded * given[:, index : index + 1], start + size
        return context

    def query(self, conditions: Sequence[Condition], negate: Sequence[Condition]) -> Query:
        """The conditions as tensors, in an order of their own so that the caller's cannot count."""
        for name, listed in (("conditions", conditions), ("negate", negate)):
            if isinstance(listed, Mapping) or not all(isinstance(c, Mapping) and c for c in listed):
                raise TypeError(
                    f"{name} is a list of dicts that each give a label, as in "
                    f'[{{"return_to_go": 0.9}}], but got {listed!r}.'
                )
        signed = [(sign, *self._row(c)) for sign, cs in ((1, conditions), (-1, negate)) for c in cs]
        signs, values, given = zip((0, *self._row({})), *sorted(signed), strict=True)
        return Query(
            torch.tensor(values), torch.tensor(given, dtype=torch.bool), torch.tensor(signs[1:])
        )

    def _row(self, condition: Condition) -> tuple[list[float], list[bool]]:
        for name in condition:
            self.index(name)
        values: list[float] = []
        for name, size in self.sizes.items():
            value = torch.as_tensor(condition.get(name, [0] * size), dtype=torch.float64)
            if value.ndim > 1 or value.numel() != size or not value.isfinite().all():
                raise ValueError(
                    f"The label {name!r} takes {size} finite number{'s' * (size > 1)}, but got "
                    f"{condition[name]!r}."
                )
            values += value.flatten().tolist()
        return values, [name in condition for name in self.sizes]


class DecisionDiffuser(Schedulable):
    """A denoiser of state sequences and an inverse model (Ajay et al., 2023), with their scales.

    `DecisionDiffuserLoss` trains it, and a `DiffusionPlanner` acts with it. Call `fit` first.

    Args:
        denoiser: A `TemporalUNet`, or a module with its signature, `state_dim` and `context_dim`.
        inverse: `InverseDynamics` or `AutoregressiveInverseDynamics`.
        horizon: The rows of a plan.
        stride: Env steps from one row to the next. Over several steps an action's effect stands
            out from the denoiser's error, and a short plan sees far.
        history: Rows before the present one, which hold past states.
        labels: The names and sizes of what plans can be conditioned on.
        diffusion: By default `GaussianDiffusion()`.
    """

    change_scale: Tensor
    horizon: int
    stride: int
    history: int

    def __init__(
        self,
        denoiser: nn.Module,
        inverse: InverseModel,
        *,
        horizon: int,
        stride: int = 1,
        history: int = 0,
        labels: Mapping[str, int] | None = None,
        diffusion: GaussianDiffusion | None = None,
    ) -> None:
        super().__init__()
        sizes: list[Any] = [getattr(denoiser, name, None) for name in ("state_dim", "context_dim")]
        if None in sizes:
            raise TypeError(
                "The denoiser needs the attributes state_dim and context_dim, as a TemporalUNet "
                f"has, but got a {type(denoiser).__name__}."
            )
        self.register_constants(
            stride=whole("stride", stride),
            history=whole("history", history, 0),
            horizon=whole("horizon (history + 2 or more)", horizon, int(history) + 2),
        )
        if self.horizon % (multiple := getattr(denoiser, "horizon_multiple", 1)):
            raise ValueError(
                f"The denoiser needs a horizon that is a multiple of {multiple}, but got "
                f"{horizon}. Change the horizon, or list fewer widths."
            )
        self.state_dim: int = sizes[0]
        self.denoiser, self.inverse = denoiser, inverse
        self.diffusion = diffusion or GaussianDiffusion()
        self.labels, self.states = Labels(labels or {}, sizes[1]), Range(self.state_dim)
        # The present is a pinned row too, but in the context every block sees it at once.
        self.present = nn.Linear(self.state_dim, sizes[1])
        self.register_buffer("change_scale", torch.ones(self.state_dim))

    @property
    def slice_len(self) -> int:
        """The transitions from a plan's present row to its last."""
        return (self.horizon - self.history - 1) * self.stride

    @torch.no_grad()
    def fit(self, data: TensorDictBase, observation: Key = "observation", **labels: Key) -> None:
        """Take the ranges of states and labels from labelled transitions. They are saved.

        A label is read from the key of its name, unless a keyword gives another. The data is not
        copied, so it may be mapped from a disk and larger than memory.
        """

        def column(key: Key, size: int) -> Tensor:
            value = read(data, key)
            if value.shape != (*data.batch_size, size) or not value.numel():
                raise ValueError(
                    f"{show(key)} has shape {tuple(value.shape)}, but the model needs at least "
                    f"one row, and the shape {(*data.batch_size, size)}."
                )
            return value.reshape(-1, size)

        def extremes(key: Key, size: int) -> Tensor:
            rows = column(key, size)
            found = torch.stack([rows.amin(0), rows.amax(0)])  # A NaN carries over to both.
            if not found.isfinite().all():
                raise ValueError(f"{show(key)} holds NaN or infinity, so it has no range.")
            return found

        for name in labels:
            self.labels.index(name)
        keys = observation, ("next", *to_path(observation))
        states = [extremes(key, self.state_dim).float() for key in keys]
        values = [extremes(labels.get(name, name), n) for name, n in self.labels.sizes.items()]
        self.states.fit(*states)
        step = _typical_step(*(column(key, self.state_dim) for key in keys)).to(self.change_scale)
        step = 2 * step / (self.states.high - self.states.low)
        self.change_scale.copy_((self.stride * step).clamp_max(1).where(step > 0, 1.0))
        ranges: list[Any] = list(self.labels.ranges)
        for scale, value in zip(ranges, values, strict=True):
            if value.dtype != torch.bool:
                scale.fit(value.float())

    def scale_label(self, name: str, value: Tensor | float) -> Tensor:
        """A label's value as conditions give it: 0 is the data's lowest and 1 its highest."""
        scale: Any = self.labels.ranges[self.labels.index(name)]
        return (scale(torch.as_tensor(value, device=scale.low.device)) + 1) / 2

    def row(self, index: int) -> int:
        """`index` counted from the first row, if it is a row after the present one."""
        if not isinstance(index, int) or not (
            self.history < index < self.horizon
            or self.history < index + self.horizon < self.horizon
        ):
            raise ValueError(
                f"Row {index!r} cannot be pinned. Rows 0 to {self.history} always hold the "
                f"history and the present, and the last is {self.horizon - 1}, or -1."
            )
        return index % self.horizon

    def guided(
        self, query: Query, present: Tensor, pinned: Tensor, guidance: Tensor | float
    ) -> Predict:
        """The denoiser `e₀ + w Σ ±(eᵢ - e₀)`, with all conditions in one batch."""
        count, batch = len(query.values), len(pinned)
        context = self.labels(query.values, query.given)
        context = (context.unsqueeze(1) + self.present(present)).flatten(0, 1)
        flags, signs = pinned.repeat(count, 1), query.signs.reshape(-1, 1, 1, 1)

        def predict(x: Tensor, level: Tensor) -> Tensor:
            each = self.denoiser(x.repeat(count, 1, 1), level.repeat(count), context, flags)
            each = each.to(x.dtype).unflatten(0, (count, batch))
            return each[0] + guidance * (signs * (each[1:] - each[0])).sum(0)

        return predict

    def transition(self, state: Tensor, later: Tensor) -> tuple[Tensor, Tensor]:
        """The inverse model's inputs, from normalised states that are one row apart."""
        return state, (later - state) / self.change_scale


def _typical_step(before: Tensor, after: Tensor) -> Tensor:
    """The root mean square of each feature's change."""
    rows = max(1, _PIECE // before.shape[1])
    total = before.new_zeros(before.shape[1], dtype=torch.float64)
    for first, second in zip(before.split(rows), after.split(rows), strict=True):
        total += (second.float() - first.float()).square().sum(0)
    return (total / len(before)).sqrt()
