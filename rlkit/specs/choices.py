"""What an action mask stands for: an entry for each choice of each discrete action, in turn."""

from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlkit._keys import KeyPath, show
from rlkit.specs.leaves import Binary, Categorical, MultiCategorical, OneHot, Spec

MASK = "action_mask"


def choice_counts(spec: Spec, group_dims: int = 0) -> list[int]:
    """How many choices each element of one agent's action has. A bit has two, a number none.

    >>> choice_counts(MultiCategorical([2, 5])), choice_counts(Binary(3))
    ([2, 5], [2, 2, 2])
    """
    shape = spec.shape[group_dims:]
    if isinstance(spec, MultiCategorical):
        return spec.nvec[(0,) * group_dims].flatten().tolist()
    if isinstance(spec, OneHot):
        return [spec.n] * shape[:-1].numel()
    if isinstance(spec, Categorical | Binary):
        return [spec.n if isinstance(spec, Categorical) else 2] * shape.numel()
    return []


def usual_mask_key(action: KeyPath) -> KeyPath:
    """Where the mask of an action is: beside it, or beside the `"action"` that it is part of."""
    group = action[: action.index("action")] if "action" in action else action[:-1]
    return (*group, MASK)


class Choices:
    """The discrete `actions` that the mask at `key` covers, in a group of the shape `group`."""

    _graph_opaque = True

    def __init__(self, key: KeyPath, actions: dict[KeyPath, Spec], group: tuple[int, ...]) -> None:
        self.key, self.group, self.actions = key, group, actions
        self.counts = {path: choice_counts(spec, len(group)) for path, spec in actions.items()}
        self.sizes = [n for counts in self.counts.values() for n in counts]
        self.width = sum(self.sizes)
        self._starts = np.array([0, *accumulate(self.sizes[:-1])])

    def fits(self, shape: tuple[int, ...]) -> bool:
        """Whether a mask of this shape has one entry for each choice of each agent."""
        rank = len(self.group)
        return tuple(shape[:rank]) == self.group and torch.Size(shape[rank:]).numel() == self.width

    def split(self, mask: Tensor, batch: torch.Size) -> list[Tensor]:
        """For each element of the actions, its `[*batch, *group, choices]` entries."""
        return list(mask.reshape(*batch, *self.group, self.width).split(self.sizes, -1))

    def best(self, scores: Tensor, batch: torch.Size) -> dict[KeyPath, Tensor]:
        """The actions whose choices score highest."""
        indices = iter(part.argmax(-1) for part in self.split(scores, batch))
        actions = {}
        for path, spec in self.actions.items():
            chosen = torch.stack([next(indices) for _ in self.counts[path]], -1)
            if isinstance(spec, OneHot):
                actions[path] = spec.encode(chosen.reshape(*batch, *spec.shape[:-1], 1))
            else:
                actions[path] = chosen.reshape(batch + spec.shape).to(spec.dtype)
        return actions

    def offers(self, mask: Tensor, batch: torch.Size) -> Tensor:
        """`[*batch, *group]`: whether every element has a legal choice."""
        return torch.stack([part.bool().any(-1) for part in self.split(mask, batch)]).all(0)

    def offers_array(self, mask: Any, batch: tuple[int, ...]) -> Any:
        """As `offers`, in NumPy. A negative entry is no answer to whether a choice is legal."""
        flat = mask.reshape(*batch, *self.group, self.width)
        return np.logical_or.reduceat(flat > 0, self._starts, -1).all(-1) & (flat >= 0).all(-1)

    def error(self, who: str, where: str = "") -> ValueError:
        """The error for a mask that leaves no legal action."""
        return ValueError(
            f"{show(self.key)} from {who} allows no action{where}, and the episode goes on. A mask "
            "holds 1 for each legal choice and 0 for the others. End the episode there, or keep "
            "one choice legal, such as waiting."
        )
