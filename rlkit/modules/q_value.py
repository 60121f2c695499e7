"""The greedy policy of a net that scores every action."""

import math

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from rlkit._keys import Key, to_path
from rlkit.modules.actions import MaskKey, single_choice, suffixed
from rlkit.modules.distributions import choose, to_one_hot
from rlkit.modules.operators import Keys, Operator, store
from rlkit.specs import Composite, OneHot, Spec


class QValueActor(Operator):
    """Takes the legal action of highest value.

    Beside the action it writes "action_value", `[*batch, n]`, and "chosen_action_value",
    `[*batch, 1]`. For a distributional net these are the expected values.

    Args:
        net: Gives `n` values, or the atoms of each action: `[*batch, n, atoms]`, flattened or not.
        spec: A `Categorical` or `OneHot` spec, or a `Composite` that holds one.
        in_keys: The net's inputs, by default `["observation"]`.
        action_key: Renames the action of a leaf spec, or picks one from a `Composite`.
        action_mask_key: As in `StochasticActor`.
        support: For C51, the rising returns for which the net gives logits.
        num_quantiles: For QR-DQN, how many quantiles the net gives.

    >>> from tensordict import TensorDict
    >>> from rlkit.specs import Categorical
    >>> actor = QValueActor(nn.Identity(), Categorical(3))
    >>> actor(TensorDict(observation=torch.tensor([1.0, 5.0, 2.0])))["action"]
    tensor(1)
    """

    spec: Spec | Composite
    support: Tensor | None
    num_quantiles: int | None

    def __init__(
        self,
        net: nn.Module,
        spec: Spec | Composite,
        *,
        in_keys: Keys | None = None,
        action_key: Key | None = None,
        action_mask_key: Key | None = None,
        support: Tensor | None = None,
        num_quantiles: int | None = None,
    ) -> None:
        key, leaf, group = single_choice(self, spec, action_key)
        if num_quantiles is not None and (support is not None or num_quantiles < 1):
            raise ValueError("Pass either support or a positive num_quantiles, not both.")
        chosen, mask = (*key[:-1], f"chosen_{key[-1]}_value"), MaskKey(key, action_mask_key)
        super().__init__(net, in_keys, [key, suffixed(key, "_value"), chosen], mask.in_keys)
        self.action_keys, self.group_shape, self.mask, self._leaf = [key], group, mask, leaf
        self.register_buffer("support", None if support is None else self.check_support(support))
        self._atoms = num_quantiles if support is None else len(support)
        self.register_constants(
            spec=spec,
            action_key=action_key,
            action_mask_key=action_mask_key,
            num_quantiles=num_quantiles,
        )

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        values = self.scores(td)
        if self.support is not None:
            values = (values.softmax(-1) * self.support).sum(-1)
        elif self.num_quantiles is not None:
            values = values.mean(-1)
        mask = self.mask.read(td, values.shape)
        index, best = choose(values if mask is None else values.where(mask, -math.inf), values)
        action = to_one_hot(index, self._leaf.n) if isinstance(self._leaf, OneHot) else index
        results = action.to(self._leaf.dtype), values, best.unsqueeze(-1)
        for key, result in zip(self.out_keys_source, results, strict=True):
            store(td, to_path(key), result)
        return td

    def scores(self, td: TensorDictBase) -> Tensor:
        """The net's output as `[*batch, n]`, or `[*batch, n, atoms]`. `td` is left alone."""
        out, n, atoms = self._run(td), self._leaf.n, self._atoms
        if atoms is None:
            self._check_output(out, self.group_shape, n, "a value per action")
            return out
        if n > 1 and out.shape[-1] == atoms and out.shape[-2:-1] == (n,):
            out = out.flatten(-2)
        self._check_output(
            out, self.group_shape, n * atoms, f"{atoms} atoms for each of {n} actions"
        )
        return out.unflatten(-1, (n, atoms))

    @staticmethod
    def check_support(support: Tensor) -> Tensor:
        """A copy of `support`, unless it is not an evenly spaced, rising row of returns."""
        support = torch.as_tensor(support, dtype=torch.get_default_dtype()).detach().clone()
        gaps = support.flatten().diff()
        even = len(gaps) and gaps[0] > 0 and torch.allclose(gaps, gaps.mean(), rtol=1e-2, atol=0)
        if support.ndim != 1 or not even:
            raise ValueError(
                "support must hold two or more evenly spaced, rising returns, as in "
                f"torch.linspace(-10, 10, 51), but got {support}."
            )
        return support
