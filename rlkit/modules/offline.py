"""What BEAR and PLAS act with: a model of the data's actions, and ways to refine an action."""

from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from rlkit._keys import Key, show, to_path, to_paths
from rlkit._numbers import whole
from rlkit._tensordicts import align, read
from rlkit.modules.actions import bounded_action, suffixed
from rlkit.modules.actors import StochasticActor, is_sampling
from rlkit.modules.distributions import Normal, squash
from rlkit.modules.operators import Keys, Operator, key_list, scratch, single_precision
from rlkit.modules.schedulable import Schedulable
from rlkit.specs import Bounded, Composite, Spec

_LOG_STD_RANGE = (-4.0, 15.0)


class ConditionalVAE(Operator):
    """A variational autoencoder of actions given the state, which BEAR and PLAS train.

    Called on a TensorDict it decodes: it reads "action_latent", beside the action, and writes the
    action. So `TensorDictSequential(Actor(net, vae.latent_spec()), vae)` is the policy of PLAS.

    Args:
        encoder: From the entries at `in_keys` and the flattened action, scaled to [-1, 1], to
            `latent_size` means and then as many log-stds.
        decoder: From the entries at `in_keys` and a latent to one number per element of the
            action, which a tanh then brings within the bounds.
        spec: A continuous action with finite bounds, or a `Composite` that holds one.
        latent_size: By default, twice the number of elements of the action.

    >>> import torch
    >>> from tensordict import TensorDict
    >>> from rlkit.modules import MLP
    >>> vae = ConditionalVAE(MLP(3 + 1, 4), MLP(3 + 2, 1), Bounded(-2.0, 2.0, (1,)))
    >>> td = TensorDict(observation=torch.zeros(8, 3), action_latent=torch.randn(8, 2))
    >>> vae(td)["action"].shape
    torch.Size([8, 1])
    """

    spec: Spec | Composite
    latent_size: int

    def __init__(
        self,
        encoder: nn.Module,
        decoder: nn.Module,
        spec: Spec | Composite,
        *,
        latent_size: int | None = None,
        in_keys: Keys | None = None,
        action_key: Key | None = None,
    ) -> None:
        key, bounds, group = bounded_action(self, spec, action_key)
        latent_key = suffixed(key, "_latent")
        super().__init__(decoder, [*to_paths(in_keys or "observation"), latent_key], [key])
        self.encoder, self.bounds = encoder, bounds
        self.action_keys, self.latent_key = [key], latent_key
        self.group_shape, self._event = group, bounds.low.shape[len(group) :]
        size = 2 * self._event.numel() if latent_size is None else latent_size
        self.register_constants(
            spec=spec, latent_size=whole("latent_size", size), action_key=action_key
        )

    def latent_spec(self, limit: float = 2.0) -> Composite:
        """The spec of latents within `±limit`, for an `Actor` that chooses them."""
        *parents, name = self.latent_key
        leaf = Bounded(-limit, limit, (*self.group_shape, self.latent_size))
        group = Composite({name: leaf}, shape=self.group_shape)
        return Composite({tuple(parents): group}) if parents else group

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        low, high = self.bounds.low, self.bounds.high
        pre_tanh = self.decode(td, read(td, self.latent_key))
        return td.set(self.action_keys[0], squash(pre_tanh.to(low.dtype), low, high))

    def encode(self, td: TensorDictBase, action: Tensor) -> Normal:
        """The distribution of the latents that explain `action` in the states of `td`."""
        out = single_precision(self.encoder(*self._state(td), self._flat(self._unit(action))))
        layout = f"the encoder gives {self.latent_size} means, then as many log-stds"
        self._check_output(out, self.group_shape, 2 * self.latent_size, layout)
        loc, log_std = out.chunk(2, -1)
        log_std = log_std.clamp(*_LOG_STD_RANGE)
        return Normal(loc, log_std.exp(), log_scale=log_std)

    def decode(self, td: TensorDictBase, latent: Tensor) -> Tensor:
        """The action that `latent` stands for, before the tanh."""
        out = single_precision(self.net(*self._state(td), latent))
        layout = "the decoder gives one number per element"
        self._check_output(out, self.group_shape, self._event.numel(), layout)
        return out.reshape(out.shape[:-1] + self._event)

    def errors(self, td: TensorDictBase, action: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's squared reconstruction error, and its KL divergence from the prior.

        Both are means over elements, and the error is on the scale [-1, 1].
        """
        posterior = self.encode(td, action)
        error = self.decode(td, posterior.rsample()).tanh() - self._unit(action)
        kl = 0.5 * (posterior.loc.square() + posterior.scale.square() - 1) - posterior.log_scale
        return self._flat(error).square().mean(-1), kl.mean(-1)

    def _state(self, td: TensorDictBase) -> list[Tensor]:
        return [read(td, key) for key in self._inputs[:-1]]

    def _unit(self, action: Tensor) -> Tensor:
        shape = self.bounds.low.shape
        if action.shape[action.ndim - len(shape) :] != shape:
            raise ValueError(
                f"The action has shape {tuple(action.shape)}, but the spec of the ConditionalVAE "
                f"needs one that ends in {tuple(shape)}."
            )
        return (action - self.bounds.low) / self.bounds.radius - 1

    def _flat(self, action: Tensor) -> Tensor:
        return action.reshape(*action.shape[: action.ndim - len(self._event)], self._event.numel())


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
        inputs = scratch(td, repeats=n).set(self.out_keys[0], actions)
        values = read(self.critic(inputs), self._value_key)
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
