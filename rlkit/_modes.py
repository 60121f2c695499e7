"""The mode that dropout and normalisation layers are in while a network acts or gives targets."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.dropout import _DropoutNd

_DIFFER_IN_TRAINING = (_NormBase, _DropoutNd, nn.RReLU, nn.MultiheadAttention)


def training_layers(network: object) -> list[nn.Module]:
    """The layers of `network` that now drop units, or use and update a batch's statistics."""
    layers = network.modules() if isinstance(network, nn.Module) else ()
    return [
        layer
        for layer in layers
        if layer.training
        and (
            isinstance(layer, _DIFFER_IN_TRAINING)
            or (isinstance(layer, nn.RNNBase) and layer.dropout)
        )
    ]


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
