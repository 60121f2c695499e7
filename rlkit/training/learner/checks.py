"""What a `Learner` demands of its parts and of a loss's outputs."""

import math
import warnings
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.optim import Optimizer

from rlkit._keys import Path, show
from rlkit._tensordicts import Leaves, flatten

NORM = ("grad_norm",)
ADVICE = "Look for NaN or infinity in the batch, or lower the learning rate."


def terms_of(outputs: Leaves) -> list[Path]:
    """The keys of the entries to minimise."""
    return [key for key in outputs if key[0].startswith("loss") or key[-1].startswith("loss")]


def raise_unless_finite(outputs: Leaves) -> None:
    """Raise an error that names the first term that is not finite, or else the gradient."""
    for key in (*terms_of(outputs), NORM):
        if not math.isfinite(value := float(outputs[key])):
            culprit = show(key)
            if key == NORM:
                culprit = f"The norm of the gradient of {show(*terms_of(outputs))}"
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


def check_parts(loss: Any, optimizers: list[Any], limit: float | None, updater: Any) -> None:
    """Raise for parts that cannot work together, and warn of parameters that nothing trains."""
    if not isinstance(loss, nn.Module):
        raise TypeError(f"loss must be an nn.Module, but got a {type(loss).__name__}.")
    if not optimizers or not all(isinstance(each, Optimizer) for each in optimizers):
        raise TypeError(
            f"optimizer must be a torch optimiser or a list of them, but got {optimizers!r}. "
            "Pass, for example, torch.optim.Adam(loss.parameters())."
        )
    if limit is not None and not limit > 0:
        raise ValueError(f"max_grad_norm must be positive, or None not to clip, but got {limit}.")
    if updater is not None and not callable(getattr(updater, "step", None)):
        raise TypeError(f"target_updater needs a step() method, which {updater!r} lacks.")
    named = dict(loss.named_parameters())
    if lazy := [name for name, p in named.items() if nn.parameter.is_lazy(p)]:
        raise ValueError(
            f"{', '.join(lazy)} belong to lazy layers that have not been initialised. Run the "
            "networks on one batch before building the loss and the optimiser."
        )
    stepped = {p for each in optimizers for group in each.param_groups for p in group["params"]}
    if missed := [name for name, p in named.items() if p.requires_grad and p not in stepped]:
        warnings.warn(
            f"The optimiser does not hold {', '.join(missed)}, which will not be trained. Build "
            "it from loss.parameters(), or freeze them with requires_grad_(False).",
            stacklevel=3,
        )
