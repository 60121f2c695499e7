"""Random rows of a dataset, for offline updates."""

from collections.abc import Iterator

import torch
from tensordict import TensorDict, TensorDictBase

from rlkit._numbers import whole
from rlkit._tensordicts import build, groups_of
from rlkit.data.buffers.memory import Block
from rlkit.data.columns import tensors


def random_batches(
    data: TensorDictBase, size: int, *, generator: torch.Generator | None = None
) -> Iterator[TensorDict]:
    """Yield `data[torch.randint(len(data), (size,))]` without end, but faster.

    Only the drawn rows are read, so `data` may be a mapped dataset that is larger than RAM.

    >>> data = TensorDict(reward=torch.zeros(1000, 1), batch_size=[1000])
    >>> next(random_batches(data, 256)).batch_size
    torch.Size([256])
    """
    if not isinstance(data, TensorDictBase):
        raise TypeError(f"random_batches needs a TensorDict, but got {type(data).__name__}.")
    if data.ndim != 1 or not len(data):
        raise ValueError(
            f"random_batches needs a flat batch with rows, but its size is {tuple(data.shape)}. "
            "Flatten a rollout with data.reshape(-1)."
        )
    # NumPy would copy a column that is not contiguous for each draw.
    blocks = {p: Block(leaf.contiguous()) for p, leaf in tensors(data, "random_batches").items()}
    rows, shape = len(data), torch.Size([whole("size", size)])
    groups, device = groups_of(data), data.device
    where = "cpu" if generator is None else generator.device

    def batches() -> Iterator[TensorDict]:
        while True:
            drawn = torch.randint(rows, shape, generator=generator, device=where).numpy(force=True)
            leaves = {path: block.take(drawn) for path, block in blocks.items()}
            yield build(leaves, shape, groups, device)

    return batches()
