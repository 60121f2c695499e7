"""Keeping target networks in step with networks that are loaded without them."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from rlkit.objectives.wiring import ONLINE_OF


@contextmanager
def refreshing_targets() -> Iterator[None]:
    """Afterwards, copy each layer that the block has changed to a target that it did not write."""
    watched = []
    for target, online in list(ONLINE_OF.items()):
        for ours, theirs in zip(online.modules(), target.modules(), strict=False):
            own, copies = (_tensors(layer) for layer in (ours, theirs))
            for name in own.keys() & copies.keys():
                tensor, copy = own[name], copies[name]
                # A load may leave a target's values as they were, but it raises the version.
                watched.append((tensor, tensor.clone(), copy, copy._version))  # noqa: SLF001
    yield
    for tensor, before, copy, version in watched:
        if copy._version == version and not tensor.equal(before):  # noqa: SLF001
            copy.copy_(tensor)


def _tensors(layer: nn.Module) -> dict[str, Tensor]:
    found = [*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)]
    usable = ((n, t) for n, t in found if not (nn.parameter.is_lazy(t) or t.is_meta))
    return {name: tensor.detach() for name, tensor in usable if not tensor.is_inference()}
