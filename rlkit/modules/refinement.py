"""Policies that improve on a proposed action: by choosing among several, or by a small shift."""

from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from rlkit._keys import Key, show, to_path, to_paths
from rlkit._numbers import whole
from rlkit._tensordicts import align, read
from rlkit.modules.actions import bounded_action
from rlkit.modules.actors import StochasticActor, is_sampling
from rlkit.modules.distributions import squash
from rlkit.modules.operators import Keys, Operator, key_list, repeated
from rlkit.modules.schedulable import Schedulable
from rlkit.specs import Composite, Spec


class BestSampleActor(Schedulable, TensorDictModuleBase):
    """Takes the action that `critic` values most among `num_samples` of `actor`'s, as BEAR does.

    The samples are fresh under the `RANDOM` interaction type. Otherwise they are the mode and
    samples from noise that was drawn once and is saved, so that evaluation is repeatable. The
    actor is a tanh-Normal. Of a critic on an `EnsembleMLP`, the first member judges.

    >>> from tensordict import TensorDict
    >>> from rlkit.modules import MLP, ValueOperator
    >>> from rlkit.specs import Bounded
    >>> actor = StochasticActor(MLP(3, 2), Bounded(-2.0, 2.0, (1,)))
    >>> policy = BestSampleActor(actor, ValueOperator(MLP(4, 1), ["observation", "action"]))
    >>> policy(TensorDict(observation=torch.zeros(8, 3), batch_size=[8]))["action"].shape
    torch.Size([8, 1])
    """

    noise: Tensor
    num_samples: int

    def __init__(
        self, actor: StochasticActor, critic: TensorDictModuleBase, *, num_samples: int = 10
    ) -> None:
        super().__init__()
        bounds = actor.tanh_bounds if isinstance(actor, StochasticActor) else None
        if bounds is None:
            raise TypeError(
                "BestSampleActor needs a StochasticActor with a tanh-Normal over one action, the "
                f"default within finite bounds, but got another {type(actor).__name__}."
            )
        key, written = actor.action_keys[0], to_paths(critic.out_keys)
        if key not in to_paths(critic.in_keys) or any(path[0] == "next" for path in written):
            raise TypeError(
                f"BestSampleActor needs a critic that reads {show(key)} and has no recurrent "
                f"state, but this one reads {show(*critic.in_keys)} and writes {show(*written)}."
            )
        self.actor, self.critic, self._value_key = actor, critic, written[-1]
        self.spec, self.action_keys = actor.spec, [key]
        inputs = dict.fromkeys(map(to_path, [*actor.in_keys, *critic.in_keys]))
        self.in_keys = key_list([path for path in inputs if path != key])
        self.out_keys = key_list([key])
        self.register_constants(num_samples=whole("num_samples", num_samples))
        noise = torch.randn(self.num_samples, *bounds.low.shape[len(actor.group_shape) :])
        noise[0] = 0
        self.register_buffer("noise", noise.to(bounds.low))

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        dist: Any = self.actor.get_dist(td)
        loc, n, event = dist.normal.loc, len(self.noise), self.noise.shape[1:]
        rows = loc.shape[: loc.ndim - len(event)]
        if is_sampling():
            noise = torch.randn((n, *loc.shape), dtype=loc.dtype, device=loc.device)
        else:
            noise = self.noise.reshape(n, *(1,) * len(rows), *event)
        actions = squash(loc + dist.normal.scale * noise, dist.low, dist.high)
        values = read(self.critic(repeated(td, n).set(self.out_keys[0], actions)), self._value_key)
        if values.shape[: 1 + len(rows)] != (n, *rows):
            raise ValueError(
                f"BestSampleActor needs a value for each action, {(n, *rows, 1)}, but the critic "
                f"gave {tuple(values.shape)}."
            )
        best = values.reshape(n, *rows, -1)[..., 0].argmax(0, keepdim=True)
        chosen = actions.gather(0, align(best, actions).expand(1, *loc.shape))
        return td.set(self.out_keys[0], chosen.squeeze(0))


class ActionPerturbation(Operator):
    """Shifts the action by `limit * tanh(net(state, action))` and clips it, as PLAS may.

    `limit` is relative to half the action's range. `net` takes the entries at `in_keys` and then
    the action, and gives one number per element.
    """

    limit: Tensor

    def __init__(
        self,
        net: nn.Module,
        spec: Spec | Composite,
        *,
        limit: float = 0.05,
        in_keys: Keys | None = None,
        action_key: Key | None = None,
    ) -> None:
        key, bounds, group = bounded_action(self, spec, action_key)
        state = [path for path in to_paths(in_keys or "observation") if path != key]
        super().__init__(net, [*state, key], [key])
        self.register_constants(spec=spec, action_key=action_key)
        self.action_keys, self.bounds, self.group_shape = [key], bounds, group
        self._width = bounds.low.shape[len(group) :].numel()
        self.register_settings(limit=limit)

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        key, shift = self.action_keys[0], self._run(td)
        self._check_output(shift, self.group_shape, self._width, "one number per element")
        action = read(td, key)
        return td.set(key, self.bounds.shift(action, self.limit * shift.tanh().view_as(action)))
