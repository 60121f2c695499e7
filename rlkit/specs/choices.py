"""What an action mask stands for: an entry for each choice of each discrete action, in turn."""

from rlkit._keys import KeyPath
from rlkit.specs.base import Spec
from rlkit.specs.leaves import Binary, Categorical, MultiCategorical, OneHot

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
