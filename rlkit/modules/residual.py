"""SimBa's network, which keeps learning well as it grows."""

from collections.abc import Callable, Sequence

from torch import Tensor, nn

from rlkit.modules.layers import BatchRenorm
from rlkit.modules.networks import concatenate, layer_sizes

_EXPANSION = 4


class ResidualMLP(nn.Module):
    """A linear layer, residual blocks, a layer norm and a linear head (Lee et al., 2025).

    There is a block `x + W₂ activation(W₁ norm(x))` for each of `hidden_sizes`, which are all one
    width, and it is four times as wide inside. The inputs are concatenated, and should be
    standardised. `batch_renorm` puts a `BatchRenorm` on them and in place of each layer norm.

    >>> import torch
    >>> ResidualMLP(4, 1, [64, 64])(torch.zeros(8, 3), torch.zeros(8, 1)).shape
    torch.Size([8, 1])
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        hidden_sizes: Sequence[int] = (64, 64),
        *,
        activation: Callable[[], nn.Module] = nn.ReLU,
        batch_renorm: bool = False,
        activate_last: bool = False,
    ) -> None:
        super().__init__()
        sizes = layer_sizes(in_features, hidden_sizes, out_features)
        if len(set(hidden_sizes)) > 1:
            raise ValueError(
                f"Residual blocks all have one width, but their sizes are {tuple(hidden_sizes)}. "
                "List that width once for each block."
            )
        self.in_features, self.out_features, width = sizes[0], sizes[-1], sizes[1]
        norm, inner = BatchRenorm if batch_renorm else nn.LayerNorm, _EXPANSION * width
        self.input_norm = BatchRenorm(self.in_features) if batch_renorm else nn.Identity()
        self.embedding = nn.Linear(self.in_features, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                norm(width), nn.Linear(width, inner), activation(), nn.Linear(inner, width)
            )
            for _ in hidden_sizes
        )
        self.head = nn.Sequential(norm(width), nn.Linear(width, self.out_features))
        if activate_last:
            self.head.append(activation())

    def forward(self, *inputs: Tensor) -> Tensor:
        x = concatenate(inputs, self.in_features, self.embedding.bias.dtype)
        x = self.embedding(self.input_norm(x))
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)
