"""Showing a policy what it did on the step before."""

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlkit._keys import Key, to_path
from rlkit._tensordicts import read
from rlkit.envs.layout import EnvSpecs
from rlkit.envs.transforms.base import Transform
from rlkit.envs.transforms.episode import add_observation
from rlkit.specs import Bounded, Categorical, MultiCategorical, Spec, Unbounded, choice_counts


class PreviousAction(Transform):
    """Adds the actions of the step before as one vector, which is zero at an episode's start.

    Categories are one-hot, and numbers are clipped to their bounds. A memory needs this beside the
    observations: it cannot work out which action was drawn at random, and so what will follow.

    >>> from rlkit.envs import CartPoleEnv, TransformedEnv
    >>> env = TransformedEnv(CartPoleEnv(), PreviousAction())
    >>> env.rollout(2, lambda td: td.set("action", torch.tensor(1)))["previous_action"].tolist()
    [[0.0, 0.0], [0.0, 1.0]]
    """

    native = True
    trusted = True
    previous: Tensor

    def __init__(self, out_key: Key = "previous_action") -> None:
        super().__init__()
        self.out_key = to_path(out_key)

    def transform_specs(self, specs: EnvSpecs) -> EnvSpecs:
        self._actions = specs.flat.actions
        vector = Unbounded(sum(len(_vector(spec, spec.zero())) for spec in self._actions.values()))
        self.register_state("previous", vector)
        return add_observation(specs, self.out_key, vector, self)

    def on_action(self, td: TensorDictBase) -> TensorDictBase:
        parts = [_vector(spec, read(td, path)) for path, spec in self._actions.items()]
        self.previous = torch.cat(parts, -1)
        return td

    def on_reset(self, td: TensorDictBase, mask: Tensor) -> TensorDictBase:
        self.previous = torch.zeros_like(self.previous)
        return td.set(self.out_key, self.previous)

    def on_step(self, next_td: TensorDictBase) -> TensorDictBase:
        return next_td.set(self.out_key, self.previous)


def _vector(spec: Spec, action: Tensor) -> Tensor:
    rank = action.ndim - len(spec.shape)
    if isinstance(spec, Bounded):
        action = spec.project(action)
    elif isinstance(spec, Categorical | MultiCategorical):
        classes = spec.n if isinstance(spec, Categorical) else max(choice_counts(spec))
        action = action.unsqueeze(-1) == torch.arange(classes, device=action.device)
    return action.unsqueeze(-1).flatten(rank).float()
