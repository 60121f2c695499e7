"""What a Decision Diffuser is conditioned on, and the ranges of its data."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rlkit._keys import suggest
from rlkit._numbers import whole
from rlkit.modules.networks import MLP

Condition = Mapping[str, Any]
"""Values by the names of labels, as in `{"return_to_go": 0.9}` or `{"constraint": [0, 1]}`."""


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
