"""What `--recurrent` puts before the networks of a recipe."""

from dataclasses import dataclass
from typing import Any, Literal

from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn

from rlkit._keys import ASIDE, Key, KeyPath
from rlkit.collectors import Collector
from rlkit.data import Sampler, SliceSampler
from rlkit.envs import EnvBase, PreviousAction, Transform
from rlkit.modules import GRUModule, LSTMModule
from rlkit.objectives import LossModule, OffPolicyLoss, RecurrentLoss
from rlkit.recipes.common.observations import observed
from rlkit.recipes.common.off_policy import OffPolicyConfig
from rlkit.specs import Spec, Unbounded

# No observation can have these keys.
_ENCODED, _FEATURES = (ASIDE, "encoded"), (ASIDE, "features")


def previous_action(env: EnvBase) -> Transform:
    """A `PreviousAction` whose key `env` does not have."""
    name = "previous_action"
    while any(key[0] == name for key in observed(env)):
        name += "_"
    return PreviousAction(name)


def make_memory(
    env: EnvBase,
    encoder: nn.Module,
    cell: Literal["lstm", "gru"],
    width: int,
    keys: tuple[Any, Any] = ("encoded", "features"),
) -> list[Any]:
    """The stages that write `keys`: the `width` outputs of `encoder`, and those of a memory."""
    kind = LSTMModule if cell == "lstm" else GRUModule
    return [
        TensorDictModule(encoder, list(observed(env)), [keys[0]]),
        kind(width, width, in_key=keys[0], out_key=keys[1], state_key=_state_key(env)),
    ]


def _state_key(env: EnvBase) -> KeyPath:
    taken = any(key[0].startswith("recurrent_state") for key in observed(env))
    return (*[ASIDE] * taken, "recurrent_state")


@dataclass(kw_only=True)
class RecurrentConfig(OffPolicyConfig):
    """The settings of an off-policy recipe that can have a memory.

    `make_collector` puts the memory before the policy. Build the loss on `without_memory` of the
    collector's policy, and train `with_memory` of that loss.
    """

    recurrent: Literal[None, "lstm", "gru"] = None
    """Put a memory of observations and actions, which they share, before the networks."""
    memory_size: int = 64
    """Its width."""
    seq_len: int = 8
    """With a memory, the steps that gradients flow through. It divides batch_size."""
    burn_in: int = 4
    """The steps before those, which bring the state that was stored with them up to date."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_positive("memory_size", "seq_len")
        self.check_positive("burn_in", or_zero=True)
        self.check_needs("recurrent", "memory_size", "seq_len", "burn_in")
        if self.recurrent and (self.her or self.prior_data is not None):
            raise ValueError(
                "A memory learns from slices of episodes as they were played, but --her and "
                "--prior-data give single steps. Leave one out. Prior data takes --frame-stack."
            )
        if self.recurrent and self.batch_size % self.seq_len:
            raise ValueError(f"seq_len={self.seq_len} must divide batch_size={self.batch_size}.")

    def make_transforms(self, env: EnvBase) -> list[Transform]:
        return super().make_transforms(env) + ([previous_action(env)] if self.recurrent else [])

    def network_inputs(self, env: EnvBase) -> dict[Any, Spec]:
        if not self.recurrent:
            return super().network_inputs(env)
        return dict.fromkeys([_ENCODED, _FEATURES], Unbounded(self.memory_size))

    def make_collector(self, env: EnvBase, policy: nn.Module, **options: Any) -> Collector:
        if self.recurrent:
            width = self.memory_size
            encoder = self.make_network(observed(env), width, hidden_sizes=(), activate_last=True)
            stages = make_memory(env, encoder, self.recurrent, width, (_ENCODED, _FEATURES))
            chain: list[Any] = [TensorDictSequential(*stages), policy]
            policy = TensorDictSequential(*chain)
        return super().make_collector(env, policy, **options)

    def without_memory(self, policy: Any) -> Any:
        """The policy as `make_collector` was given it."""
        return policy[1] if self.recurrent else policy

    def with_memory(self, loss: OffPolicyLoss, policy: Any) -> LossModule:
        """The loss that also trains any memory of the collector's `policy`."""
        if not self.recurrent:
            return loss
        return RecurrentLoss(policy[0], loss, burn_in=self.burn_in, n_step=self.n_step)

    def make_sampler(self, env: EnvBase) -> Sampler:
        if not self.recurrent:
            return super().make_sampler(env)
        return SliceSampler(slice_len=self.seq_len, pad=True, burn_in=self.burn_in, **self.priority)

    def stored_keys(self, env: EnvBase) -> list[Key]:
        *group, name = _state_key(env)
        suffixes = {None: [], "gru": [""], "lstm": ["_h", "_c"]}[self.recurrent]
        return [*super().stored_keys(env), *((*group, name + suffix) for suffix in suffixes)]
