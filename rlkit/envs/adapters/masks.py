"""Action masks as simulators give them, made into one flat `"action_mask"`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rlkit.envs.adapters.codec import leaf_spaces
from rlkit.specs import Composite
from rlkit.specs.choices import MASK, choice_counts

_OFF = "If it is no mask of these actions, pass masks=False, or --no-masks."


def declares_mask(observation_space: Any) -> bool:
    """Whether the space has a mask that is one array, and so an observation like any other."""
    return (MASK,) in leaf_spaces(observation_space)


def shows_mask(*sources: Any) -> bool:
    """Whether any of these observations and infos has a mask."""
    return any(isinstance(source, Mapping) and MASK in source for source in sources)


def _flat_mask(mask: Any, space: Any) -> Any:
    """A mask of any nesting as one row, in the order of the action `space`."""
    parts: Any = getattr(space, "spaces", None)
    if isinstance(mask, Mapping) and isinstance(parts, Mapping):
        pieces = [_flat_mask(mask.get(name), part) for name, part in parts.items()]
    elif isinstance(mask, list | tuple) and not all(map(np.isscalar, mask)):
        listed = list(parts.values() if isinstance(parts, Mapping) else parts or ())
        listed = listed if len(listed) == len(mask) else [None] * len(mask)
        pieces = list(map(_flat_mask, mask, listed))
    elif mask is None:  # Gymnasium's way to say that all is allowed.
        return np.ones(sum(map(_width, leaf_spaces(space).values())), bool)
    else:
        return np.ravel(np.asarray(mask))
    return np.concatenate(pieces)


def _width(space: Any) -> int:
    if hasattr(space, "nvec"):
        return int(space.nvec.sum())
    if hasattr(space, "start"):
        return int(space.n)
    return 2 * int(np.prod(space.shape)) if hasattr(space, "n") else 0


def mask_width(actions: Composite) -> int:
    """The entries of a mask of these actions, or 0 if none is discrete."""
    return sum(sum(choice_counts(spec)) for spec in actions.leaves().values())


class MaskReader:
    """Reads one agent's mask for the action `space`, which has `width` choices."""

    def __init__(self, space: Any, width: int, who: str) -> None:
        self.space, self.width, self.who = space, width, who

    def check_size(self, size: int) -> None:
        """Refuse a mask that has not one entry for each choice."""
        if size != self.width:
            raise ValueError(
                f'"{MASK}" from {self.who} has {size} entries, but the action {self.space} has '
                f"{self.width} choices. A mask has an entry for each choice of each discrete "
                "action, in turn, and two for a bit: whether it may be 0, and whether it may be "
                f"1. {_OFF}"
            )

    def read(self, observation: Any, info: Any, *, ended: bool = False) -> Any:
        """The flat mask. Once the episode has `ended` it may be absent, and then allows all."""
        if shows_mask(observation):
            mask = observation[MASK]
        elif shows_mask(info):
            mask = info[MASK]
        elif ended:
            return True
        else:
            raise KeyError(
                f'{self.who} gave an "{MASK}" at its first reset, but none now. Give one with '
                "every observation."
            )
        flat = _flat_mask(mask, self.space)
        self.check_size(flat.size)
        if flat.dtype != bool and (flat.dtype.kind not in "iuf" or not (flat >= 0).all()):
            raise ValueError(
                f'"{MASK}" from {self.who} is {mask!r}, but a mask holds 1 for each legal choice '
                f"and 0 for the others. {_OFF}"
            )
        return flat


def late_mask(who: str) -> ValueError:
    """The error for a mask that the first reset did not show."""
    return ValueError(
        f'A step of {who} gave an "{MASK}", but its first reset gave none, so the first action '
        f"could not honour it. Return it from reset too. {_OFF}"
    )
