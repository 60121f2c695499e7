"""Real networks: the mode of their layers while they act or give targets, and copies of them."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.dropout import _DropoutNd
from torch.nn.utils.parametrizations import _SpectralNorm

Module = TypeVar("Module", bound=nn.Module)

_DIFFER_IN_TRAINING = (_NormBase, _DropoutNd, _SpectralNorm, nn.RReLU, nn.MultiheadAttention)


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
        # The older spectral norm is a hook, which reads the mode of the layer with its vectors.
        differs = isinstance(layer, _DIFFER_IN_TRAINING) or "weight_u" in layer._buffers  # noqa: SLF001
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
