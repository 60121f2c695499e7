"""Which action takes a state where a plan wants it."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rlkit._numbers import whole
from rlkit.modules.actions import ActionBounds, is_continuous, single_action
from rlkit.modules.networks import MLP
from rlkit.specs import Composite, Spec


class InverseModel(nn.Module):
    """Maps a state and its change, both `[*batch, state_dim]`, to an action within the spec.

    `loss(state, change, action)` gives one number per row.
    """

    def __init__(self, spec: Spec | Composite) -> None:
        super().__init__()
        self.action_key, leaf, group = single_action(self, spec, None)
        if not is_continuous(leaf) or len(leaf.shape) != 1 or group:
            raise TypeError(
                f"{type(self).__name__} needs one agent's vector of continuous actions, but the "
                f"action is {leaf}."
            )
        self.action_dim, self.bounds = leaf.shape[0], ActionBounds(leaf)

    def loss(self, state: Tensor, change: Tensor, action: Tensor) -> Tensor:
        raise NotImplementedError


class InverseDynamics(InverseModel):
    """Regresses the action. The error is measured in halves of the action's range.

    >>> from rlkit.specs import Bounded
    >>> InverseDynamics(3, Bounded(-2.0, 2.0, 1))(torch.zeros(8, 3), torch.zeros(8, 3)).shape
    torch.Size([8, 1])
    """

    def __init__(
        self, state_dim: int, spec: Spec | Composite, hidden_sizes: Sequence[int] = (256, 256)
    ) -> None:
        super().__init__(spec)
        self.net = MLP(2 * state_dim, self.action_dim, hidden_sizes)

    def _unclipped(self, state: Tensor, change: Tensor) -> Tensor:
        bounds = self.bounds
        centre = ((bounds.low + bounds.high) / 2).nan_to_num(0.0, 0.0, 0.0)
        return centre + bounds.radius * self.net(state, change)

    def forward(self, state: Tensor, change: Tensor) -> Tensor:
        return self._unclipped(state, change).clamp(self.bounds.low, self.bounds.high)

    def loss(self, state: Tensor, change: Tensor, action: Tensor) -> Tensor:
        """The mean squared error."""
        return ((self._unclipped(state, change) - action) / self.bounds.radius).square().mean(-1)


class AutoregressiveInverseDynamics(InverseModel):
    """Classifies each dimension of the action into `bins`, given the dimensions before it.

    Where several actions lead to the same state, it takes one of them and not their mean. It acts
    with the centre of the likeliest bin.
    """

    def __init__(
        self,
        state_dim: int,
        spec: Spec | Composite,
        hidden_sizes: Sequence[int] = (256, 256),
        *,
        bins: int = 80,
    ) -> None:
        super().__init__(spec)
        if not self.bounds.finite:
            raise ValueError(
                "Bins need finite bounds. Give a Bounded spec, or use InverseDynamics."
            )
        if not hidden_sizes:
            raise ValueError("hidden_sizes is empty. List the width of at least one layer.")
        self.bins, (*hidden, width) = whole("bins", bins, 2), hidden_sizes
        self.trunk = MLP(2 * state_dim, width, hidden, activate_last=True)
        self.heads = nn.ModuleList(
            MLP(width + earlier, self.bins, [width]) for earlier in range(self.action_dim)
        )

    def forward(self, state: Tensor, change: Tensor) -> Tensor:
        features, chosen = self.trunk(state, change).to(state.dtype), state[..., :0]
        for head in self.heads:
            index = head(features, chosen).argmax(-1, keepdim=True).to(state.dtype)
            chosen = torch.cat([chosen, (2 * index + 1) / self.bins - 1], -1)
        return self.bounds.low + self.bounds.radius * (chosen + 1)

    def loss(self, state: Tensor, change: Tensor, action: Tensor) -> Tensor:
        """The mean cross-entropy, with the true values of the earlier dimensions."""
        unit = (action - self.bounds.low) / self.bounds.radius - 1
        index = ((unit + 1) * (self.bins / 2)).long().clamp(0, self.bins - 1)
        features = self.trunk(state, change).to(unit.dtype)
        logits = torch.stack(
            [head(features, unit[..., :i]) for i, head in enumerate(self.heads)], -2
        )
        picked = logits.to(unit.dtype).log_softmax(-1).gather(-1, index.unsqueeze(-1))
        # An index hides a NaN in the data, which must stop the update as it does elsewhere.
        return -picked.squeeze(-1).where(~unit.isnan(), unit).mean(-1)
