"""Implicit Q-learning, continuous or discrete: `rlkit train iql ENV --dataset PATH`."""

from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor, nn

from rlkit.modules import StochasticActor, ValueOperator
from rlkit.objectives import IQLLoss, SoftUpdate
from rlkit.recipes import OfflineValueConfig, policy_width
from rlkit.specs import Bounded
from rlkit.training import Callback, Run


@dataclass(kw_only=True)
class Config(OfflineValueConfig):
    """IQL. The defaults depend on the env."""

    algorithm = "iql"

    anneal_lr: bool = True
    """Let the learning rates decay linearly to zero."""
    reward_scale: float | Literal["auto"] | None = None
    """A factor on stored rewards. With auto their root mean square is 1, and with None the best
    and worst episodes are 1000 apart."""
    expectile: float = 0.7
    """Which expectile of Q the state's value is. Nearer to 1 is nearer to the best action."""
    temperature: float = 3.0
    """The factor on advantages before they weight the imitation. 0 is behaviour cloning."""


_TUNED: dict[str, dict[str, Any]] = {"Pendulum": {"updates": 8000, "expectile": 0.8}}


def defaults(env: Any, **changes: Any) -> Config:
    """The settings that are tuned for `env`, with `changes`."""
    return Config.tuned(env, _TUNED, **changes)


class WithinBounds(nn.Module):
    """Passes the outputs of `net` through a tanh that spans the bounds of `spec`."""

    low: Tensor
    high: Tensor

    def __init__(self, net: nn.Module, spec: Bounded) -> None:
        super().__init__()
        self.net = net
        self.register_buffer("low", spec.low.flatten(), persistent=False)
        self.register_buffer("high", spec.high.flatten(), persistent=False)

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.low.lerp(self.high, (1 + self.net(*inputs).tanh()) / 2)


def make_policy(config: Config) -> StochasticActor:
    """An untrained actor. A continuous one is a Gaussian whose mean a tanh keeps within bounds."""
    spec, keys = config.action_spec, config.in_keys
    net = config.make_network(policy_width(spec, log_std=False))
    if not isinstance(spec, Bounded):
        return StochasticActor(net, spec, in_keys=keys)
    # Under a tanh-Normal, stored actions on the bounds would outweigh all others.
    return StochasticActor(WithinBounds(net, spec), spec, "normal", in_keys=keys, log_std_init=0.0)


def train(config: Config, callback: Callback | None = None) -> dict[str, Any]:
    """Train, fill the run folder and return its summary."""
    with Run(config, callback=callback) as run:
        actor = make_policy(config)
        critics = [config.make_critic() for _ in range(2)]
        value = ValueOperator(config.make_network(1, layer_norm=config.layer_norm), config.in_keys)
        data = config.load_transitions()
        loss = IQLLoss(
            actor,
            critics,
            value,
            expectile=config.expectile,
            temperature=config.temperature,
            gamma=config.gamma,
        )
        config.standardize(data, loss)
        learner = config.make_learner(loss, target_updater=SoftUpdate(loss, tau=config.tau))
        batches = config.make_batches(data)

        run.note_longest(data.longest())
        for _ in run.updates(config.updates, learner, config.acting(actor)):
            config.schedule_lr(learner, run.remaining)
            run.log(learner.step(next(batches)))
        return run.finish(**data.summary())
