"""A loss's outputs as a `Learner` reads them: terms, priorities and whether they are finite."""

import math

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlkit._keys import KeyPath, show
from rlkit._tensordicts import Leaves, flatten
from rlkit.objectives import LossModule

NORM, FINITE = ("grad_norm",), ("_finite",)
ADVICE = "Look for NaN or infinity in the batch, or lower the learning rate."


def terms_of(outputs: Leaves) -> list[KeyPath]:
    """The keys of the entries to minimise."""
    return [key for key in outputs if key[0].startswith("loss") or key[-1].startswith("loss")]


def all_finite(outputs: Leaves) -> Tensor:
    """Whether all terms and the gradient are finite, with no value read on the host."""
    return torch.stack([outputs[key].isfinite() for key in (*terms_of(outputs), NORM)]).all()


def first_not_finite(outputs: Leaves) -> KeyPath | None:
    """The key of the first term that is not finite, or else of such a gradient, or None."""
    return next((k for k in (*terms_of(outputs), NORM) if not math.isfinite(outputs[k])), None)


def raise_unless_finite(outputs: Leaves) -> None:
    """Raise an error that names the first term that is not finite, or else the gradient."""
    if key := first_not_finite(outputs):
        culprit = show(key)
        if key == NORM:
            culprit = f"The norm of the gradient of {show(*terms_of(outputs))}"
        value = float(outputs[key])
        raise FloatingPointError(f"{culprit} is {value}, so nothing was updated. {ADVICE}")


def check_outputs(returned: object) -> Leaves:
    """The tensors that a loss returned, if there are scalar terms among them."""
    if not isinstance(returned, TensorDictBase | dict):
        raise TypeError(
            f"A loss returns a TensorDict, but this one returned a {type(returned).__name__}. "
            "Return TensorDict(loss=value)."
        )
    outputs = {key: value for key, value in flatten(returned).items() if isinstance(value, Tensor)}
    terms = terms_of(outputs)
    if not terms:
        raise KeyError(
            f'The loss returned {show(*outputs)}, but no entry whose name starts with "loss". '
            "Those are the terms to minimise."
        )
    for key in terms:
        if outputs[key].ndim:
            raise ValueError(
                f"{show(key)} has shape {tuple(outputs[key].shape)}, but a term to minimise is a "
                'scalar. Take its mean, or give it a name that does not start with "loss".'
            )
    return outputs


def priorities_in(outputs: Leaves, losses: list[LossModule]) -> Tensor:
    """The TD errors among `outputs`: those at the root, or else the mean of the nested ones."""
    keys = [loss.key("priority") for loss in losses if "priority" in loss.default_keys]
    keys.append(("td_error",))
    for key in keys:
        if key in outputs:
            return outputs[key]
    nested = [value for path, value in outputs.items() if any(path[-len(k) :] == k for k in keys)]
    if not nested:
        raise KeyError(
            'A prioritized buffer needs the loss to return "td_error", with a priority for each '
            f"row, but it returns {show(*outputs)}."
        )
    return torch.stack(nested).mean(0)
