"""Several actions for each state, along a new first dimension."""

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from rlkit._tensordicts import entries, unchecked
from rlkit.modules.distributions import Normal, TanhNormal


def repeated(td: TensorDictBase, n: int, named: bool = True) -> TensorDict:
    """The tensors of `td` as views of shape `[n, ...]`. Only the root keeps its "time"."""
    content: dict[str, Any] = {}
    for name, value in entries(td).items():
        if isinstance(value, Tensor):
            content[name] = value.expand(n, *value.shape)
        elif isinstance(value, TensorDictBase):
            content[name] = repeated(value, n, named=False)
    shape = torch.Size((n, *td.batch_size))
    names: Any = [None, *td.names] if named and "time" in td.names else None
    if names and torch.compiler.is_dynamo_compiling():
        return TensorDict(content, shape, device=td.device, names=names)
    return unchecked(content, shape, td.device, names)


def widened(dist: Normal | TanhNormal, n: int) -> Any:
    """`n` independent copies of a distribution."""
    normal = dist.normal if isinstance(dist, TanhNormal) else dist
    loc = normal.loc.expand(n, *normal.loc.shape)
    options: dict[str, Any] = {"event_dims": normal.event_dims, "log_scale": normal.log_scale}
    if isinstance(dist, TanhNormal):
        return TanhNormal(loc, normal.scale, dist.low, dist.high, **options)
    return Normal(loc, normal.scale, **options)
