"""Real networks: the mode of their layers while they act or give targets, and copies of them."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from torch import Tensor, nn

Module = TypeVar("Module", bound=nn.Module)

_RANDOM_IN_TRAINING = (
    *(nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout),
    *(nn.FeatureAlphaDropout, nn.RReLU, nn.MultiheadAttention),
)
# The buffers of batch norm and its kin, and of both kinds of spectral norm.
_UPDATED_IN_TRAINING = {"num_batches_tracked", "weight_u", "_u"}


def training_layers(network: object) -> list[nn.Module]:
    """The layers of `network` that now drop units, or use and update running statistics.

    A method stands for the module that it belongs to.
    """
    network = getattr(network, "__self__", network)
    pending: list[nn.Module | None] = [network] if isinstance(network, nn.Module) else []
    found = []
    # Every eager update comes here, so no call is made for each layer, as in `modules()`.
    while pending:
        if (layer := pending.pop()) is None:
            continue
        pending += layer._modules.values()  # noqa: SLF001
        updates = not _UPDATED_IN_TRAINING.isdisjoint(layer._buffers)  # noqa: SLF001
        differs = updates or isinstance(layer, _RANDOM_IN_TRAINING)
        if layer.training and (differs or (isinstance(layer, nn.RNNBase) and layer.dropout)):
            found.append(layer)
    return found


@contextmanager
def acting(network: object) -> Iterator[None]:
    """Put the `training_layers` in evaluation mode, and back afterwards.

    Other modules keep their mode, since a policy may read it to decide whether to explore.
    """
    layers = training_layers(network)
    try:
        for layer in layers:
            layer.training = False
        yield
    finally:
        for layer in layers:
            layer.training = True


def copy_of(module: Module) -> Module:
    """A deep copy, also under torch's older weight and spectral norms.

    Those leave a computed weight on their layer, which `deepcopy` refuses.
    """
    values = [value for layer in module.modules() for value in vars(layer).values()]
    computed = [value for value in values if isinstance(value, Tensor) and not value.is_leaf]
    return copy.deepcopy(module, {id(value): value.detach().clone() for value in computed})
